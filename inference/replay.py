"""Running a step from a recording of its tensor operations, so that neither Pyro nor any other Python runs.

``torch.compile`` cannot follow Pyro's handlers, so it too is given the recording, which holds the forward
and the backward pass.
"""

import warnings
from collections.abc import Callable, Hashable
from numbers import Number
from typing import Literal

import torch
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor
from torch.fx import GraphModule

from pyro_ib.core.pair import Pair
from pyro_ib.inference.batches import Batch
from pyro_ib.inference.capture import captured
from pyro_ib.inference.objective import Outcome
from pyro_ib.inference.recording import Flat, Recording
from pyro_ib.inference.replayable import constants_of, runs_only_our_code
from pyro_ib.inference.simplify import call_methods
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, Ragged, leaves, mapped

Mode = Literal["plain", "replayed", "compiled"]
MOST_SHAPES = 4
"""Batches of any further shape run plainly."""
WORTH_RECORDING = 400
"""The steps after which a recording has paid for itself."""


def chosen_mode(
    pair: Pair, batch: Inputs, one_shape: bool, steps: int, compile: bool, replay: bool | None
) -> Mode:
    """Return how the steps are to be run. ``one_shape`` says whether equally many rows have equal shapes."""
    checks.unused("beside compile=True", replay=compile and replay is False)
    if not one_shape or any(isinstance(part, Ragged) for part in batch):
        if compile:
            warnings.warn("minibatches of graphs differ in shape, so they are not compiled", stacklevel=3)
        return "plain"
    if compile:
        return "compiled"
    if replay is None:
        watched = bool(_PYRO_STACK) or torch.is_anomaly_enabled()
        replay = steps >= WORTH_RECORDING and _is_table(batch) and runs_only_our_code(pair) and not watched
    return "replayed" if replay else "plain"


def _is_table(batch: Inputs) -> bool:
    """On a table, calls cost more than arithmetic."""
    parts = leaves(batch)
    return all(part.ndim <= 2 if isinstance(part, Tensor) else _is_constant(part) for part in parts)


def _is_constant(part: object) -> bool:
    return isinstance(part, Number | str)


class Replayed:
    """Stands in for ``step``.

    For each shape of batch, the first call runs ``step``, the second runs and records it, and the rest replay
    the recording. So what a module does only once stays out of the recording, and no step is run in vain.
    """

    def __init__(self, step: Callable[[Batch], Outcome], pair: Pair, mode: Mode) -> None:
        self.step = step
        self.pair = pair
        self.mode = mode
        self.shapes_seen: set[Hashable] = set()
        self.replays: dict[Hashable, Callable[[list[Tensor]], Outcome]] = {}
        self.constants: list[object] | None = None
        """What the recordings hold fixed."""

    def __call__(self, batch: Batch) -> Outcome:
        if self.mode == "plain":
            return self.step(batch)
        parts = leaves((batch.inputs, batch.weights))
        shape = tuple(map(_signature, parts))
        tensors = [part for part in parts if isinstance(part, Tensor)]
        if shape in self.replays:
            return self.replays[shape](tensors)

        self.stop_if_changed()
        if self.mode != "plain" and shape in self.shapes_seen:
            outcome = self._record(shape, batch, tensors)
            self.stop_if_changed()  # A module may count its own calls.
            return outcome
        outcome = self.step(batch)
        if len(self.shapes_seen) < MOST_SHAPES:
            self.shapes_seen.add(shape)
        self.constants = constants_of(self.pair)
        return outcome

    def stop_if_changed(self) -> None:
        """Run plainly from now on, if something that a recording holds fixed has changed."""
        if self.mode != "plain" and self.constants is not None and self.constants != constants_of(self.pair):
            self.free()

    def free(self) -> None:
        """Drop the recordings, and with them the memory of their CUDA graphs."""
        self.mode = "plain"
        self.replays.clear()

    def _record(self, shape: Hashable, batch: Batch, tensors: list[Tensor]) -> Outcome:
        outcomes = []

        def flat_step(*given: Tensor) -> Flat:
            stand_ins = iter(given)
            parts = mapped(lambda part: next(stand_ins) if isinstance(part, Tensor) else part, tuple(batch))
            outcomes.append(outcome := self.step(Batch(*parts)))
            return [outcome.table, outcome.size, *outcome.rates.values(), *outcome.gradients]

        # One tensor that is given twice would be recorded as a single input.
        example = [tensor.clone() for tensor in tensors]
        recording = Recording(flat_step, example, self.pair)
        if not runs_only_our_code(self.pair):
            recording.require_faithful()
        run = self._runner(recording)
        (recorded,) = outcomes
        rate_names, names = list(recorded.rates), recorded.names

        def replay(given: list[Tensor]) -> Outcome:
            with torch.no_grad():
                table, size, *rest = run(*given)
            rates = dict(zip(rate_names, rest, strict=False))
            return Outcome(rest[len(rate_names) :], rates, names, table, size)

        self.replays[shape] = replay
        return recorded

    def _runner(self, recording: Recording) -> Callable[..., Flat]:
        if self.mode == "compiled":
            return _compiled(recording.graph, self.pair.device)
        if self.pair.device.type == "cuda":
            return captured(recording, self.pair.device)
        call_methods(recording.graph)
        return _without_autograd(recording.graph.forward, self.pair.device)


def _signature(part: object) -> Hashable:
    """A recording serves tensors of one shape and type, one value of a constant, and one graph."""
    if isinstance(part, Tensor):
        return part.shape, part.dtype
    return part if _is_constant(part) else id(part)


def _without_autograd(function: Callable[..., Flat], device: torch.device) -> Callable[..., Flat]:
    """On the CPU, inference mode saves a twentieth of a small step, since views are not tracked."""
    return torch.inference_mode()(function) if device.type == "cpu" else function


def _compiled(graph: GraphModule, device: torch.device) -> Callable[..., Flat]:
    options: dict[str, str | int | bool] = {
        "fallback_random": True,  # torch's own generator keeps the noise the same as in a plain step.
        "triton.cudagraphs": device.type == "cuda",
        "size_asserts": False,
        # Inductor's rule for indexing by a random permutation raises unless the permutation is sliced.
        "pattern_matcher": not any("randperm" in str(node.target) for node in graph.graph.nodes),
    }
    return torch.compile(graph, fullgraph=True, dynamic=False, options=options)  # type: ignore[arg-type]
