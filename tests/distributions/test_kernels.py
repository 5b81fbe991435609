"""The hand-written kernels give what plain torch does."""

import pytest
import torch
from torch import nn

import pyro_ib as ib
from pyro_ib.distributions import kernels
from tests.cases import CASES, communities


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("gib", "dgi", "vib-mixture"))])
def test_the_kernels_give_the_plain_loss_and_gradients(name, monkeypatch):
    """One seed gives both paths the same noise."""
    pair, inputs = CASES[name].build().double(), CASES[name].inputs()
    if name.startswith(("gib", "dgi")):
        x = inputs[0].x * (torch.rand(60, 4) < 0.2)
        inputs = [communities(x=x.abs(), train_mask=torch.arange(60) < 6)]

    results = []
    for least in (10**9, 0):
        monkeypatch.setattr(kernels, "LEAST", least)
        monkeypatch.setattr(kernels, "BLOCK", 64)
        torch.manual_seed(0)
        loss = ib.BetaELBO(0.3).differentiable_loss(pair.model, pair.guide, *inputs)
        results.append([loss, *torch.autograd.grad(loss, list(pair.parameters()))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("weights", [torch.ones(50), torch.arange(50.0)], ids=["even", "uneven"])
def test_the_mixtures_kernel_takes_any_upstream_gradient(weights, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK", 64)
    parts = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((50, 4), (3, 4), (3,))]
    both = kernels.LogSumExpOfProduct.apply(*parts, True), nn.functional.linear(*parts).logsumexp(-1)
    torch.testing.assert_close(
        *([each, *torch.autograd.grad(each, parts, 3 * weights.double())] for each in both)
    )
