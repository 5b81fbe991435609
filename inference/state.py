"""The state of a fit: all that its next epoch depends on, and so all that its checkpoint holds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ib.core.pair import Pair
from pyro_ib.inference.beta import BetaPolicy
from pyro_ib.inference.checkpoint import Checkpoint, Sections, Settings
from pyro_ib.inference.history import Row

EARLY_MEMORY = 0.1
"""The share of the steps so far that the average remembers at most, so that it forgets the random start."""


class Best(NamedTuple):
    """The epoch that has done best so far."""

    epoch: int
    score: float
    beta: dict[str, float]
    weights: dict[str, Tensor]


class WeightAverage:
    """A moving average of a pair's weights, or of its rival's, over about ``memory`` steps. 0 keeps none."""

    def __init__(self, pair: Pair, memory: float) -> None:
        averaged = pair if pair.rival is None else pair.rival
        self.memory = memory
        self.parameters = [each for each in averaged.parameters() if each.requires_grad and memory]
        self.values = [parameter.detach().clone() for parameter in self.parameters]

    @torch.no_grad()
    def update(self, steps_done: int) -> None:
        if self.values:
            memory = max(1.0, min(self.memory, EARLY_MEMORY * steps_done))
            torch._foreach_lerp_(self.values, list(self.parameters), 1 / memory)

    @torch.no_grad()
    def apply(self) -> None:
        """Put the average into the pair for good. A parameter that was frozen meanwhile stays as it is."""
        for parameter, value in zip(self.parameters, self.values, strict=True):
            if parameter.requires_grad:
                parameter.copy_(value)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the pair for a while."""
        raw = [parameter.detach().clone() for parameter in self.parameters]
        try:
            self.apply()
            yield
        finally:
            for parameter, value in zip(self.parameters, raw, strict=True):
                parameter.detach().copy_(value)

    def state_dict(self) -> dict[str, Tensor]:
        return {str(index): value for index, value in enumerate(self.values)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, value in self.state_dict().items():
            value.copy_(state[name])


@dataclass
class TrainingState:
    """Random streams are named by the seed and the epoch, so only a ``DataLoader``'s own are part of it."""

    pair: Pair
    optimizer: torch.optim.Optimizer
    policies: dict[str, BetaPolicy]
    average: WeightAverage
    generators: Sequence[torch.Generator]
    step: int = 0
    history: list[Row] = field(default_factory=list)
    best: Best | None = None

    def mark_best(self, epoch: int, score: float) -> None:
        """Take the pair as it is for the best so far."""
        weights = {name: value.clone() for name, value in self.pair.state_dict().items()}
        self.best = Best(epoch, score, self.pair.beta, weights)

    def keep_best(self) -> int:
        """Leave the pair at its best epoch, or else at its latest, and return that epoch."""
        if self.best is None:
            self.average.apply()
            return len(self.history)
        self.pair.load_state_dict(self.best.weights)
        self.pair.beta = self.best.beta
        return self.best.epoch

    def to_checkpoint(self, settings: Settings) -> Checkpoint:
        sections: Sections = {
            "pair": self.pair.state_dict(),
            "best": self.best.weights if self.best else {},
            "average": self.average.state_dict(),
            "step": {"step": torch.tensor(self.step, device="cpu")},
            "loader": {str(index): stream.get_state() for index, stream in enumerate(self.generators)},
        }
        for name, policy in self.policies.items():
            sections[f"beta {name}"] = policy.state_dict()
        for index, moments in self.optimizer.state_dict()["state"].items():
            sections[f"adam {index}"] = moments
        progress = {
            "rows": self.history,
            "beta": self.pair.beta,
            "best": (self.best.epoch, self.best.score, self.best.beta) if self.best else None,
            "inputs": self.pair.input_spec,
            "columns": self.pair.column_names,
            "fitted_rows": self.pair.fitted_rows.as_json(),
        }
        return Checkpoint(settings, progress, sections)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Take up where ``checkpoint`` left off."""
        sections, progress = checkpoint.sections, checkpoint.progress
        self.pair.load_state_dict(sections["pair"])
        self.pair.beta = progress["beta"]
        self.average.load_state_dict(sections["average"])
        self.step = int(sections["step"]["step"])
        self.history = progress["rows"]
        for index, stream in enumerate(self.generators):
            stream.set_state(sections["loader"][str(index)])
        for name, policy in self.policies.items():
            policy.load_state_dict(sections[f"beta {name}"])
        if progress["best"]:
            epoch, score, beta = progress["best"]
            self.best = Best(epoch, score, beta, sections["best"])
        self._restore_optimizer(sections)

    def _restore_optimizer(self, sections: Sections) -> None:
        saved = {
            int(name.removeprefix("adam ")): moments
            for name, moments in sections.items()
            if name.startswith("adam ")
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": saved})
        # A file holds tensors row by row, and fused Adam reads them in their parameter's order in memory.
        for parameter, moments in self.optimizer.state.items():
            for name in moments.keys() - {"step"}:
                moments[name] = torch.empty_like(parameter).copy_(moments[name])
