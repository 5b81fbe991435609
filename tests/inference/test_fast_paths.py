"""Every fast path gives what the plain one does."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from pyro_ib.inference import replay as steps
from tests.cases import (
    ALL,
    CASES,
    Case,
    blobs,
    both_ways,
    fit,
    one_line_error,
    small_vib,
)


@pytest.mark.parametrize("name", ["vib", "dgi"])
def test_the_comparison_notices_a_scaled_gradient(name, monkeypatch):
    def scaled(graph, _):
        def run(*given):
            *rest, last = graph.forward(*given)
            return [*rest, 5 * last]

        return run

    monkeypatch.setattr(steps, "_compiled", scaled)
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
    recorded, original = [], steps.Recording
    monkeypatch.setattr(steps, "Recording", lambda *given: recorded.append(1) or original(*given))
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


@pytest.mark.slow
def test_the_device_checks_need_only_the_core_libraries():
    absent = ["safetensors", "arviz", "xarray", "matplotlib", "duckdb", "typer", "pytest", "h5py"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "from benchmarks import cuda\n"
        "assert len(cuda.agreement('cpu')) == len(cuda.cases()) > 12"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
