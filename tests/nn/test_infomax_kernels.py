"""DGI's hand-written passes give the values and the gradients of their plain twins."""

import pytest
import torch
from torch.distributions import kl_divergence

import pyro_ib as ib
from pyro_ib.distributions import kernels
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.nn import infomax_kernels
from pyro_ib.nn.spherical import Spherical
from tests.cases import communities, snapshot, train


@pytest.fixture
def used(monkeypatch):
    """The names of the kernels that have run."""
    names = set()
    monkeypatch.setattr(infomax_kernels, "COLUMNS", 4)
    monkeypatch.setattr(kernels, "uniform", lambda shape, dtype: torch.rand(shape, dtype=dtype))
    for kind in (infomax_kernels.CleanAndShuffled, infomax_kernels.AgainstSummary):

        def forward(*arguments, name=kind.__name__, original=kind.forward):
            names.add(name)
            return original(*arguments)

        monkeypatch.setattr(kind, "forward", staticmethod(forward))
    return names


def problem(slope=0.3, signed=False, **options):
    """A directed, weighted graph of sparse features, and a pair with no parameter at its first value."""
    torch.manual_seed(0)
    data = communities(x=(torch.randn if signed else torch.rand)(60, 30) * (torch.rand(60, 30) < 0.1))
    data.edge_index = data.edge_index[:, ::2]
    data.edge_weight, pair = torch.rand(data.num_edges), ib.DGI(30, 10, **options).double()
    pair.adapt(*pair.prepare(data))
    with torch.no_grad():
        for parameter in pair.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
        pair.guide.encoder.activation.weight.fill_(slope)
    return pair, data


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"slope": -0.4}, {"slope": 0}, {"signed": True}, {"dropout": 0.3}, {"preset": "tuned"}],
    ids=str,
)
def test_the_kernels_give_the_plain_loss_and_gradients(options, sampled, used, monkeypatch):
    (pair, data), results = problem(**options), []
    data = pair.sampler(data, None).batch(torch.arange(0, 60, 5)) if sampled else data
    for least, expected in ((10**9, 0), (0, 2)):
        monkeypatch.setattr(kernels, "LEAST", least)
        torch.manual_seed(1)
        loss = ib.BetaELBO(0.3).differentiable_loss(pair.model, pair.guide, data)
        results.append([loss, *torch.autograd.grad(loss, list(pair.parameters()))])
        assert len(used) == expected
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("particles", [1, 2])
def test_stock_svi_takes_the_same_steps_through_the_kernels(particles, used, monkeypatch):
    results = []
    for least in (10**9, 0):
        monkeypatch.setattr(kernels, "LEAST", least)
        pair, data = problem()
        results.append((train(pair, [data], particles=particles), snapshot(pair)))
    assert "CleanAndShuffled" in used
    torch.testing.assert_close(*results)


def test_a_spherical_gaussian_has_the_draws_and_the_kl_of_the_diagonal_one():
    parts = [torch.rand(shape, dtype=torch.float64) + 0.1 for shape in ((5, 3), (5, 1), (3,), (1,))]
    parts, results = [each.requires_grad_() for each in parts], []
    for kind in (diagonal_normal, Spherical):
        torch.manual_seed(0)
        law, prior = kind(*parts[:2]).expand([2, 5]), kind(*parts[2:]).expand([2, 5])
        draw, rate = law.rsample(), kl_divergence(law, prior)
        results.append([draw, rate, *torch.autograd.grad((draw.sum(-1) * rate).sum(), parts)])
    torch.testing.assert_close(*results)
