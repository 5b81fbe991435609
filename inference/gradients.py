"""Three ways to get a loss's gradients: by running Pyro, by replaying a recording of it, or compiled.

``torch.compile`` cannot follow Pyro's handlers, so it too is given the recording, which holds the forward
and the backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Number
from typing import Any, Literal

import torch
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor, nn
from torch.fx import GraphModule

from pyro_ib.core.pair import Pair
from pyro_ib.inference.batches import Batch
from pyro_ib.inference.history import Entries, table_of
from pyro_ib.inference.recording import recorded, replayer
from pyro_ib.inference.replayable import constants_of, runs_only_our_code
from pyro_ib.utils.inputs import Inputs, leaves, mapped

Mode = Literal["plain", "replayed", "compiled"]
Objective = Callable[[Batch], tuple[Tensor, Entries, dict[str, Tensor]]]
"""Returns the loss, the history's figures, and scalars that the trainer needs."""
MOST_SHAPES = 4
"""Batches of any further shape run plainly."""
WORTH_RECORDING = 400
"""The steps for each shape of batch after which a recording has paid for itself."""


@dataclass
class Outcome:
    names: tuple[str, ...]
    table: Tensor
    scalars: dict[str, Tensor]
    failed: Tensor
    """1 if the loss or a gradient is not finite."""


Replay = Callable[[list[Tensor]], Outcome]


def replayable(pair: Pair, sample: Inputs) -> bool:
    """Whether a step is on a table, where calls cost more than arithmetic, and may be recorded unasked."""
    return (
        all(part.ndim <= 2 if isinstance(part, Tensor) else _constant(part) for part in leaves(sample))
        and not _PYRO_STACK
        and not torch.is_anomaly_enabled()
        and runs_only_our_code(pair)
    )


class Step:
    """Leaves an objective's gradients in ``grad``, and ``None`` on the parameters that it does not reach."""

    def __init__(self, pair: Pair, objective: Objective, mode: Mode) -> None:
        self.pair, self.objective, self.mode = pair, objective, mode
        self.parameters: list[nn.Parameter] = []
        self.recordings: dict[Any, Replay] = {}
        self.shapes_seen: set[Any] = set()
        self.settings: list[Any] = []

    def stale(self) -> bool:
        """Whether something that a recording holds as a constant has been changed, as by a callback."""
        return self.settings != self._held()

    def refresh(self) -> None:
        """Take up the pair as it now is. Once it has been changed under a recording, steps run plainly."""
        if self.recordings and self.stale():
            self.mode, self.recordings = "plain", {}
        self.parameters = [parameter for parameter in self.pair.parameters() if parameter.requires_grad]
        self.settings = self._held()

    def _held(self) -> list[Any]:
        """A plain step reads everything afresh, but for which parameters learn and which modules train."""
        if self.mode != "plain":
            return constants_of(self.pair)
        own = ((module.training, module._parameters.values()) for module in self.pair.modules())
        return [(mode, [each is not None and each.requires_grad for each in held]) for mode, held in own]

    def __call__(self, batch: Batch) -> Outcome:
        if self.mode == "plain":
            return self._plain(batch)
        parts = leaves(batch)
        key = tuple(
            [(p.shape, p.dtype) if isinstance(p, Tensor) else p if _constant(p) else id(p) for p in parts]
        )
        if key not in self.recordings:
            if len(self.recordings) >= MOST_SHAPES:
                return self._plain(batch)
            if key not in self.shapes_seen:  # What a module does only once must stay out of the recording.
                self.shapes_seen.add(key)
                outcome = self._plain(batch)
                self.refresh()
                return outcome
            self.recordings[key] = self._recorded(batch)
        return self.recordings[key]([part for part in parts if isinstance(part, Tensor)])

    def _plain(self, batch: Batch) -> Outcome:
        for parameter in self.parameters:
            parameter.grad = None
        loss, entries, scalars = self.objective(batch)
        loss.backward()
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        detached = {name: value.detach() for name, value in scalars.items()}
        return Outcome(tuple(entries), table_of(entries), detached, _failed(loss, gradients))

    def _recorded(self, example: Batch) -> Replay:
        names: list[Any] = []

        def function(*tensors: Tensor) -> list[Tensor | None]:
            given = iter(tensors)
            loss, entries, scalars = self.objective(
                mapped(lambda part: next(given) if isinstance(part, Tensor) else part, example)
            )
            found = torch.autograd.grad(loss, self.parameters, allow_unused=True)
            gradients = [
                g if g is None else _laid_out(g, p) for g, p in zip(found, self.parameters, strict=True)
            ]
            names[:] = tuple(entries), tuple(scalars)
            failed = _failed(loss, [each for each in gradients if each is not None])
            return [table_of(entries), failed, *(each.detach() for each in scalars.values()), *gradients]

        tensors = [part.clone() for part in leaves(example) if isinstance(part, Tensor)]
        if self.mode == "compiled":
            run: Any = torch.no_grad()(_compiled(recorded(function, tensors, self.pair), self.pair.device))
        else:
            run = replayer(function, tensors, self.pair)

        def replay(given: list[Tensor]) -> Outcome:
            table, failed, *rest = run(*given)
            for parameter, gradient in zip(self.parameters, rest[len(names[1]) :], strict=True):
                parameter.grad = gradient
            return Outcome(names[0], table, dict(zip(names[1], rest, strict=False)), failed)

        return replay


def _constant(part: Any) -> bool:
    return isinstance(part, Number | str)


def _compiled(graph: GraphModule, device: torch.device) -> Callable[..., Any]:
    # torch's own generator keeps the noise the same as in the recording.
    options: Any = {
        "fallback_random": True,
        "triton.cudagraphs": device.type == "cuda",
        "size_asserts": False,
        # Inductor's rule for indexing by a random permutation raises unless the permutation is sliced.
        "pattern_matcher": not any("randperm" in str(node.target) for node in graph.graph.nodes),
    }
    return torch.compile(graph, fullgraph=True, dynamic=False, options=options)


def _laid_out(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Fused Adam reads a gradient in its parameter's order."""
    return (
        gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)
    )


def _failed(loss: Tensor, gradients: list[Tensor]) -> Tensor:
    size = torch.stack([loss.detach(), *torch._foreach_norm(gradients)]).sum()
    return (size - size != 0).float()
