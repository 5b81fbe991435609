"""A replayed step is the plain one, and a step whose Python matters is never replayed."""

import itertools
import random
import warnings
from contextlib import contextmanager, nullcontext

import numpy as np
import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro import set_rng_seed
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyro_ib as ib
from pyro_ib.inference import capture, recording, replay
from tests.cases import (
    ALL,
    Case,
    blobs,
    both_ways,
    ceb,
    fit,
    one_line_error,
    small_vib,
    snapshot,
)


@pytest.fixture
def replays(monkeypatch):
    """Let the shortest run be recorded, and count the replays of a pair's step."""
    counted, runner = [], replay.Replayed._runner

    def counting(*given):
        run = runner(*given)
        return lambda *tensors: counted.append(1) or run(*tensors)

    monkeypatch.setattr(replay, "WORTH_RECORDING", 0)
    monkeypatch.setattr(replay.Replayed, "_runner", counting)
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
    assert len(replays) >= 23


def test_global_latents_under_an_autoguide_are_replayed(replays):
    (x, _), states = blobs(), []
    for asked in (True, False):
        torch.manual_seed(0)
        fit(pair := regression(), (x, x[:, 0]), epochs=8, batch_size=20, replay=asked)
        states.append(snapshot(pair))
    torch.testing.assert_close(*states)
    assert len(replays) == 22


TALLY = torch.zeros(())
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
    for asked in (None, False):
        pair = small_vib(dropout=0.1)
        fit(pair, blobs(), epochs=8, replay=asked, callback=raise_dropout)
        states.append(snapshot(pair))
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)
    assert len(replays) == 2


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
    assert (encoder.steps.item(), len(replays)) == (5, 3)


class Checkpointed(nn.Linear):
    def forward(self, x):
        return checkpoint(lambda h: nn.functional.dropout(h).tanh(), super().forward(x), use_reentrant=False)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (
            lambda: encoder_with(lambda _, x: x + torch.tensor([x[0, 0]])),
            "reads a tensor's values with tensor",
        ),
        (lambda: encoder_with(lambda _, x: x + len(x[x > 0])), "values decide a shape"),
        (lambda: small_vib(encoder=Checkpointed(4, 4)), "its replay gives other results"),
    ],
)
def test_what_a_recording_cannot_hold_is_refused(build, cause):
    with one_line_error(cause):
        fit(build(), blobs(), epochs=3, replay=True)


def with_gradient_hook():
    def halve(parameter):
        parameter.grad[::2] = 0

    encoder = nn.Linear(4, 4)
    encoder.weight.register_post_accumulate_grad_hook(halve)
    return small_vib(encoder=encoder)


class Annealed(ib.VIB):
    def anneal(self, progress):
        self.guide.encoder.body[1].negative_slope = progress


@pytest.mark.parametrize(
    "build",
    [
        lambda: small_vib(encoder=nn.Sequential(nn.Linear(4, 4), nn.RReLU())),
        lambda: encoder_with(
            lambda self, x: x * counts_in_an_attribute(self, 1 + self.count * self.training)
        ),
        lambda: Annealed(4, 3, encoder=nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU())),
        with_gradient_hook,
    ],
    ids=["RReLU", "a counter", "anneal", "a gradient hook"],
)
def test_a_users_code_trains_alike_when_a_replay_is_asked_for(build):
    states = []
    for asked in (True, False):
        torch.manual_seed(0)
        fit(pair := build(), blobs(), epochs=6, replay=asked)
        states.append(snapshot(pair))
    torch.testing.assert_close(*states)


class FakeCuda:
    """Stands in for ``torch.cuda``. As on a GPU, a replay runs on the very tensors that were captured."""

    def __init__(self, waits):
        self.waits, self.mode, self.capturing, self.captures = waits, "default", False, 0
        self.wait_stream = lambda _: None
        self.device = self.stream = lambda _: nullcontext()
        self.Stream = self.current_stream = self.CUDAGraph = lambda: self
        self.get_sync_debug_mode = lambda: self.mode

    def set_sync_debug_mode(self, mode):
        self.mode = mode

    @contextmanager
    def graph(self, *_, **__):
        self.capturing, self.captures = True, self.captures + 1
        yield
        self.capturing = False

    def step(self, x):
        if self.waits and self.mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        if not self.capturing:
            return [x.exp()]
        self.input, self.output = x, torch.empty_like(x)
        return [self.output]

    def replay(self):
        self.output.copy_(self.input.exp())


@pytest.mark.parametrize("waits", [False, True])
def test_a_step_is_captured_unless_it_waits_for_the_gpu(waits, monkeypatch):
    cuda, recorded = FakeCuda(waits), recording.Recording(lambda x: [x.exp()], [torch.zeros(3)], small_vib())
    recorded.graph.forward = cuda.step
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True, action="always") as said:
        patch.setattr(torch, "cuda", cuda)
        run = capture.captured(recorded, torch.device("cpu"))
    for batch in torch.randn(4, 3):
        assert run(batch)[0].equal(batch.exp())
    assert (cuda.captures, cuda.mode) == (0 if waits else 1, "default")
    assert ["waits for the GPU" in str(each.message) for each in said] == [True] * waits


@pytest.mark.parametrize(
    ("function", "frozen"),
    [
        (lambda h: h * torch.rand(()), True),
        (lambda h: h * TALLY.add_(1), True),
        (lambda h: h * torch.rand_like(h).mul_(2), False),
        (lambda h: h * torch.ones(()), False),
    ],
)
def test_work_on_the_host_is_found_before_a_capture(function, frozen):
    recorded = recording.Recording(lambda h: [function(h)], [torch.zeros(3, device="meta")], small_vib())
    assert capture.works_on_host(recorded.graph) == frozen


def test_deterministic_algorithms_are_on_for_the_fit_alone():
    seen = []
    for wanted in (True, False):
        look = lambda _: seen.append(torch.are_deterministic_algorithms_enabled())  # noqa: E731
        fit(small_vib(), blobs(), epochs=1, deterministic=wanted, callback=look)
        look(None)
    assert seen == [True, False, False, False]
