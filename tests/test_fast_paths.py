"""Every fast path gives what the plain one does."""

import copy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from scipy import stats
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import pyro_ib as ib
from pyro_ib.distributions import kernels
from pyro_ib.inference import gradients as steps
from tests.helpers import blobs, communities, fit, one_line_error, small_vib, snapshot
from tests.test_contract import CASES, Case, as_data
from tests.test_pair import ceb

ALL = {
    **{name: case for name, case in CASES.items() if name != "subgraph"},  # Its batches differ in shape.
    "vgan": Case(lambda: ib.VGAN(4, hidden=(8,), gradient_penalty=0.1), lambda: blobs()[:1]),
    "vib-budget": Case(lambda: small_vib(max_rate=1.0, dropout=0.2), blobs),
    "own": Case(ceb, blobs),
    "discrete": Case(lambda: ib.DiscreteIB([[3, 1], [1, 3]]), lambda: [None]),
}


def gradients_of(pair, data, **options):
    """Return the history, and what Adam is given at each step. Its weights would hide a gradient's scale."""
    seen = []

    def keep(optimizer, *_):
        seen.append([each.grad.clone() for each in pair.parameters() if each.grad is not None])

    with register_optimizer_step_pre_hook(keep):
        return torch.tensor(fit(pair, data, **options).to_numpy()), seen


def both_ways(case, **fast):
    plain, data = case.build().double(), as_data(case.inputs())
    # Seven rows a batch leave batches of two sizes, and the schedule moves β at every step.
    options = {"epochs": 3, **({"batch_size": 7} if isinstance(case.inputs()[0], torch.Tensor) else {})}
    options |= {} if plain.max_rate or plain.recipe.beta == 0 else {"beta": ib.Anneal(0.01, 0.3)}
    other = copy.deepcopy(plain)
    found = gradients_of(other, data, **options, **fast)
    expected = gradients_of(plain, data, **options, replay=False)
    torch.testing.assert_close((found, snapshot(other)), (expected, snapshot(plain)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["vib", "dgi"])
def test_the_comparison_notices_a_scaled_gradient(name, monkeypatch):
    monkeypatch.setattr(steps, "_compiled", lambda graph, _: graph.forward)
    monkeypatch.setattr(steps, "_laid_out", lambda gradient, _: 5 * gradient.contiguous())
    with pytest.raises(AssertionError, match="not close"), warnings.catch_warnings(action="ignore"):
        both_ways(ALL[name], compile=True)


@pytest.mark.parametrize("name", ALL)
def test_a_recorded_step_is_the_plain_one(name, monkeypatch):
    graphs = []
    monkeypatch.setattr(steps, "_compiled", lambda graph, _: graphs.append(graph) or graph.forward)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the critic is at chance|the rate ended")
        both_ways(ALL[name], compile=True)
    assert 1 <= len(graphs) <= 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.filterwarnings("ignore:the critic is at chance")
@pytest.mark.parametrize("case", [Case(small_vib, lambda: blobs(14)), CASES["dgi"]], ids=["vib", "dgi"])
def test_a_compiled_step_is_the_plain_one(case):
    both_ways(case, compile=True)


def test_a_long_fit_is_replayed_unless_told_not_to(monkeypatch):
    recorded, original = [], steps.replayer
    monkeypatch.setattr(steps, "replayer", lambda *given: recorded.append(1) or original(*given))
    for options, count in (({"epochs": 19}, 0), ({"epochs": 20, "replay": False}, 0), ({"epochs": 20}, 1)):
        fit(small_vib(), blobs(), batch_size=3, **options)
        assert len(recorded) == count


def test_a_replayed_step_that_is_not_finite_is_never_applied():
    pair = small_vib(None)
    with pytest.raises(FloatingPointError):
        fit(pair, blobs(), epochs=400, learning_rate=1e12)
    assert all(parameter.isfinite().all() for parameter in pair.parameters())


def test_a_module_that_branches_on_values_is_named():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    with one_line_error("cannot be recorded"):
        fit(small_vib(encoder=Branching(4, 4)), blobs(), compile=True)


def test_bfloat16_reaches_the_layers_and_not_the_rate():
    plain, low, seen = small_vib(), small_vib(), set()
    for name, layer in (("body", low.guide.encoder.body[1]), ("head", low.guide.encoder.head)):
        layer.register_forward_hook(
            lambda m, _, out, name=name: seen.add((name, out.dtype)) if m.training else None
        )
    histories = fit(plain, blobs(), epochs=20), fit(low, blobs(), epochs=20, bfloat16=True)
    assert seen == {("body", torch.bfloat16), ("head", torch.float32)}
    torch.testing.assert_close(*(torch.tensor(each.to_numpy()) for each in histories), rtol=0.02, atol=0)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("gib", "dgi", "vib-mixture"))])
def test_the_kernels_give_the_plain_loss_and_gradients(name, monkeypatch):
    """Both paths are handed one noise: that of SoftDraws is the plain one's, with heads last."""
    pair, inputs = CASES[name].build().double(), CASES[name].inputs()
    if name.startswith(("gib", "dgi")):
        x = inputs[0].x * (torch.rand(60, 4) < 0.2)
        inputs = [communities(x=x.abs(), train_mask=torch.arange(60) < 6)]

    def noise(shape, dtype):
        return torch.rand(shape[::-1], dtype=dtype).t().contiguous()

    results = []
    for least in (10**9, 0):
        monkeypatch.setattr(kernels, "LEAST", least)
        monkeypatch.setattr(kernels, "BLOCK", 64)
        monkeypatch.setattr(kernels, "uniform", noise)
        torch.manual_seed(0)
        loss = ib.BetaELBO(0.3).differentiable_loss(pair.model, pair.guide, *inputs)
        results.append([loss, *torch.autograd.grad(loss, list(pair.parameters()))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("chance", [0.001, 0.4, 0.95])
def test_the_quick_noise_is_uniform(chance):
    torch.manual_seed(0)
    noise, error = kernels.uniform((999, 501), torch.float32), (chance * (1 - chance) / 500_000) ** 0.5
    assert 0 < noise.min() < noise.max() < 1
    assert (noise < chance).float().mean().item() == pytest.approx(chance, abs=4 * error)


@pytest.mark.parametrize("weights", [torch.ones(50), torch.arange(50.0)], ids=["even", "uneven"])
def test_the_mixtures_kernel_takes_any_upstream_gradient(weights, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK", 64)
    parts = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((50, 4), (3, 4), (3,))]
    both = kernels.LogSumExpOfProduct.apply(*parts, True), nn.functional.linear(*parts).logsumexp(-1)
    torch.testing.assert_close(
        *([each, *torch.autograd.grad(each, parts, 3 * weights.double())] for each in both)
    )


def test_the_quick_noise_is_uniform_inside_its_ends_and_follows_the_seed():
    torch.manual_seed(0)
    noise = kernels.uniform((3, 100_001), torch.float32)
    assert 0 < noise.min() < noise.max() < 1
    assert stats.kstest(noise.ravel().numpy(), "uniform").pvalue > 0.01
    torch.manual_seed(0)
    assert torch.equal(noise, kernels.uniform((3, 100_001), torch.float32))


def test_the_device_checks_need_only_the_core_libraries():
    absent = ["safetensors", "arviz", "xarray", "matplotlib", "duckdb", "typer", "pytest", "h5py"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "from benchmarks import cuda\n"
        "assert len(cuda.agreement('cpu')) == len(cuda.cases()) > 12"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[1])
