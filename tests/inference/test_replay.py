"""A replayed step is the plain one, and a step whose Python matters is never replayed."""

import itertools
import random
import warnings
from contextlib import contextmanager, nullcontext

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import distributions as dist
from pyro import set_rng_seed
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from torch import nn

import pyro_ib as ib
from pyro_ib.inference import capture, defaults, recording, writers
from pyro_ib.inference.adam import Adam
from pyro_ib.inference.tape import Tape
from tests.cases import ALL, Case, assert_same_state, blobs, both_ways, ceb, fit, small_vib, snapshot


@pytest.fixture
def replays(monkeypatch):
    """Let the shortest run be recorded, and count the replays of a pair's step."""
    counted, call = [], Tape.__call__
    monkeypatch.setattr(defaults, "WORTH_RECORDING", 0)
    monkeypatch.setattr(
        Tape, "__call__", lambda tape, *x: counted.extend([1] * bool(x[0].ndim)) or call(tape, *x)
    )
    return counted


class Regression(PyroModule):
    def __init__(self):
        super().__init__()
        self.weight = PyroSample(dist.Normal(torch.zeros(4), 1.0).to_event(1))

    def forward(self, x, y=None):
        mean = x @ self.weight.to(x)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def regression():
    return ib.Pair(model := Regression(), AutoNormal(model))


TABLES = {
    name: case
    for name, case in ALL.items()
    if not name.startswith(("gib", "dgi", "discrete")) and not name.endswith(("conv", "images"))
} | {
    "own-PyroModule": Case(lambda: ceb(PyroModule), blobs),
    "own-nn.Module": Case(lambda: ceb(nn.Module), blobs),
    "batch-norm": Case(lambda: small_vib(encoder=nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5))), blobs),
}


@pytest.mark.filterwarnings("ignore:the critic is at chance|the rate ended")
@pytest.mark.parametrize("name", TABLES)
def test_a_replayed_fit_is_the_plain_one(name, replays):
    both_ways(TABLES[name], replay=True)
    assert len(replays) >= 24


def test_global_latents_under_an_autoguide_are_replayed(replays):
    (x, _), states = blobs(), []
    for replay in (True, False):
        torch.manual_seed(0)
        fit(pair := regression(), (x, x[:, 0]), epochs=8, batch_size=20, replay=replay)
        states.append(snapshot(pair))
    torch.testing.assert_close(*states)
    assert len(replays) == 24


STEPS, CLOCK, NOISE = [0], itertools.count(), np.random.default_rng(0)


def counts_on_itself(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x


def counts_in_an_attribute(self, x):
    self.count += 1
    return x


def counts_in_a_global(self, x):
    STEPS[0] += 1
    return x


def counts_in_a_tensor(self, x):
    self.tally += 1
    return x


def keeps_its_input(self, x):
    self.last = x
    return x


def imports_its_noise(self, x):
    from random import random

    return x + random()


class Jittery(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + random.random()


def reseeds(self, x):
    set_rng_seed(0)
    return x


LONG = list(range(200_000))
IMPURE = [
    reseeds,
    lambda self, x: x + len(LONG) * 0,
    lambda self, x: x + Jittery(x, 1.0).mean,
    counts_on_itself,
    counts_in_an_attribute,
    counts_in_a_global,
    counts_in_a_tensor,
    keeps_its_input,
    imports_its_noise,
    lambda self, x: counts_in_a_global(self, x),
    lambda self, x: x + next(CLOCK) % 2,
    lambda self, x: x + random.random(),
    lambda self, x: x + np.random.rand(),
    lambda self, x: x + NOISE.normal(),
    lambda self, x: x if x.sum() > 0 else -x,
    lambda self, x: x - float(x.numpy().mean()),
    lambda self, x: x - x[0].tolist()[0],
    lambda self, x: x + len(x[x > 0]),
    lambda self, x: x + len(x.round().unique()),
]


def encoder_with(change):
    class Encoder(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.count, self.tally = 0, torch.zeros(())

        def forward(self, x):
            return super().forward(change(self, x))

    return small_vib(encoder=Encoder())


@pytest.mark.parametrize("change", IMPURE)
def test_python_that_may_differ_between_steps_runs_at_every_step(change, replays):
    assert len(fit(encoder_with(change), blobs(), epochs=6)) == 6
    assert not replays


def test_a_replay_ends_when_a_callback_changes_a_module(replays):
    def raise_dropout(row):
        for layer in pair.modules():
            if isinstance(layer, nn.Dropout) and row["epoch"] == 4:
                layer.p = 0.5

    states = []
    for replay in (None, False):
        pair = small_vib(dropout=0.1)
        fit(pair, blobs(), epochs=8, replay=replay, callback=raise_dropout)
        states.append(snapshot(pair))
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)
    assert len(replays) == 4


def test_reading_a_buffer_is_an_error_once_a_replay_is_asked_for():
    with pytest.raises(ValueError, match="reads a tensor's values"):
        fit(encoder_with(lambda self, x: x + self.tally.item()), blobs(), epochs=3, replay=True)


def test_recording_does_not_move_what_a_step_writes_into(replays):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.steps = nn.Parameter(torch.zeros(()), requires_grad=False)

        def forward(self, x):
            self.steps.add_(self.training)
            return super().forward(x)

    fit(small_vib(encoder=(encoder := Counting())), blobs(), epochs=5, replay=True)
    assert (encoder.steps.item(), len(replays)) == (5, 5)


def test_a_tape_that_disagrees_with_its_graph_is_not_used(replays, monkeypatch):
    monkeypatch.setitem(writers.ARITHMETIC, torch.ops.aten.neg, np.abs)
    both_ways(ALL["vib"], replay=True)
    assert len(replays) == 2, "one check for each size of batch"


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b.sum(),
    lambda a, b: 1 - a * 1 + 0,
    lambda a, b: a**2 / (b.abs() + 1),
    lambda a, b: a.T.contiguous() @ b,
    lambda a, b: a.clone().add_(b).relu_(),
    lambda a, b: torch.zeros_like(a).index_add_(0, torch.tensor([1, 1, 0]), b),
    lambda a, b: a.where(b > 0, 2.0),
    lambda a, b: (a > 0).float() * (b <= 0.5),
    lambda a, b: torch.cat([a[:1], b[1:]]),
    lambda a, b: torch.stack([a[0], b[1], a[2]], -1),
    lambda a, b: a.sort(0).values + b.max(1, keepdim=True).values,
    lambda a, b: a + torch.randn_like(b) - torch.randn_like(b),
    lambda a, b: a / (b > 0).sum().clamp(min=1),
    lambda a, b: torch.add(a, b, alpha=3).tanh(),
    lambda a, b: (a.double() * b).float(),
    lambda a, b: b[0].expand(3, 3) * 1,
]


@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99)), max_size=12))
def test_a_tape_computes_what_its_function_does_on_other_inputs(program):
    owner = nn.Linear(3, 3).requires_grad_(False)

    def function(x):
        values = [x, owner.weight, torch.ones(3, 3)]
        for operation, first, second in program:
            values.append(operation(values[first % len(values)], values[second % len(values)]).sin())
        return [values[-1], values[len(values) // 2]]

    tape = Tape(recording.recorded(function, [torch.rand(3, 3)], owner), [torch.rand(3, 3)])
    for seed in range(3):
        x, results = torch.randn(3, 3), []
        owner.weight.normal_()
        for run in (tape, function):
            torch.manual_seed(seed)
            results.append(run(x))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("extra", [{}, {"weight_decay": 0.1, "amsgrad": True}, {"betas": (0.0, 0.9)}])
def test_our_adam_is_torchs(extra):
    def steps(make):
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2).double()])
        adam = make([{"params": list(layers.parameters()), "lr": 0.1, **extra}])
        for step in range(6):
            adam.zero_grad()
            for layer in layers[: 1 + step % 2]:
                layer(torch.randn(3, 2).to(layer.weight)).square().sum().backward()
            adam.step()
        return layers

    theirs = steps(lambda groups: torch.optim.Adam(groups, fused=True))
    assert_same_state(steps(lambda groups: Adam(groups, torch.zeros(()))), snapshot(theirs))


class Card:
    """Stands in for ``torch.cuda``. As on a card, a replay runs on the very tensors that were captured."""

    def __init__(self, function, fails=False):
        self.function, self.fails, self.capturing, self.uncaptured = function, fails, False, 0
        self.wait_stream = lambda _: None
        self.device = self.stream = lambda _: nullcontext()
        self.Stream = self.current_stream = self.CUDAGraph = lambda: self

    @contextmanager
    def graph(self, *_, **__):
        self.capturing = True
        yield
        self.capturing = False

    def step(self, *inputs):
        if not self.capturing:
            self.uncaptured += 1
            return self.function(*inputs)
        if self.fails:
            self.capturing = False
            raise RuntimeError("operation not permitted when stream is capturing")
        self.inputs, self.output = inputs, torch.empty_like(inputs[0])
        return self.output

    def replay(self):
        self.output.copy_(self.function(*self.inputs))


@pytest.mark.parametrize("fails", [False, True])
def test_a_captured_step_sees_each_batch_or_says_that_it_is_not_captured(fails, monkeypatch):
    card = Card(torch.exp, fails)
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True, action="always") as said:
        patch.setattr(torch, "cuda", card)
        run = capture.captured(card.step, [torch.zeros(3)], torch.device("cpu"))
    for batch in torch.randn(4, 3):
        assert run(batch).equal(batch.exp())
    assert card.uncaptured == capture.WARM_UPS + 4 * fails
    assert ["without a CUDA graph" in str(each.message) for each in said] == [True] * fails


def test_deterministic_algorithms_are_on_for_the_fit_alone():
    seen = []
    for wanted in (True, False):
        look = lambda _: seen.append(torch.are_deterministic_algorithms_enabled())  # noqa: E731
        fit(small_vib(), blobs(), epochs=1, deterministic=wanted, callback=look)
        look(None)
    assert seen == [True, False, False, False]
