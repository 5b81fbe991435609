"""What a method may add to a ``Pair``. A subclass joins a protocol by defining its methods."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from pyro_ib.core.passes import Pass, Variable
from pyro_ib.core.recipe import Recipe
from pyro_ib.information.bounds import Bounds
from pyro_ib.utils.inputs import Inputs

CHAINS = "identifiable"
"""The group of variables that mean the same in every fit, whatever rotation its code has."""
NOTHING = 0.05
"""Nats per item that count as none."""
LOWER_BETA = "Lower beta, or warm it up with ib.WarmUp."


@dataclass(frozen=True)
class Finding:
    """The result of one of ``diagnose``'s checks.

    To add a check of your own, give a subclass of a pair a ``findings`` method that yields these.

    Args:
        check: The check's name.
        value: The figure that it measured. NaN always makes the finding a warning.
        message: A sentence that puts the figure in words.
        advice: What to try. A finding with advice is a warning, and one without has passed.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> class Watched(ib.VIB):
        ...     def findings(self, x, y):
        ...         dearest = self.rates(x).max().item()
        ...         advice = "Raise beta." if dearest > 20 else None
        ...         yield ib.Finding("dearest row", dearest, f"A row costs {dearest:.1f} nats.", advice)
        >>> diagnosis = ib.diagnose(Watched(5, 2, latent=2), torch.randn(50, 5))
        >>> "dearest row" in diagnosis.table.index
        True
    """

    check: str
    value: float
    message: str
    advice: str | None = None

    def __post_init__(self) -> None:
        if math.isnan(self.value) and not self.advice:
            advice = "This could not be measured: look for NaN in the weights and in the laws' log_prob."
            object.__setattr__(self, "advice", advice)


def kept(nats: float, floor: float, cause: Callable[[], str] = lambda: LOWER_BETA) -> Finding:
    """Return the check that a code keeps at least ``floor`` nats of an item."""
    if nats < floor:
        message = f"The code has collapsed: it keeps about {max(nats, 0):.3f} nats of an item."
        return Finding("information kept", nats, message, cause())
    return Finding("information kept", nats, f"The code tells items apart, by {nats:.2f} nats or more.")


@runtime_checkable
class Adapts(Protocol):
    def adapt(self, *sample: Any) -> None:
        """Read scales and the like off the training data, before the first step of an untrained pair."""


@runtime_checkable
class Screens(Protocol):
    def screened(self, data: Any, training: bool) -> Any:
        """Return a user's training or validation data, having spoken up about what would ruin the fit."""


@runtime_checkable
class ChecksFit(Protocol):
    def check_fit(self, recipe: Recipe, *sample: Any) -> None:
        """Raise, before anything is changed, if these settings and data cannot be trained on."""


@runtime_checkable
class GroupsParameters(Protocol):
    def parameter_groups(self, *sample: Any) -> list[dict[str, Any]]:
        """Return the groups for Adam. A group's ``pace`` multiplies its learning rate.

        Its ``late_decay`` is a weight decay that grows from 0 over the first fifth of the run.
        """


@runtime_checkable
class Anneals(Protocol):
    def anneal(self, progress: float) -> None:
        """Move a temperature or the like, before each step. ``progress`` runs from 0 to 1."""


@runtime_checkable
class HasRival(Protocol):
    """A second player, which steps after the pair. Its weights alone are averaged."""

    @property
    def rival(self) -> nn.Module: ...

    def against_rival(self, *batch: Any) -> Inputs:
        """Return the arguments of the model and the guide for a batch of the data."""

    def rival_loss(self, *batch: Any) -> Tensor:
        """Return the second player's loss."""


@runtime_checkable
class SplitsGraphs(Protocol):
    def held_out(self, data: Any, nodes: Any = None) -> Inputs | None:
        """Return a graph with the labels of ``nodes``, by default its validation nodes, if it names any."""


@runtime_checkable
class SamplesGraphs(Protocol):
    def sampler(self, data: Any, fanout: Any, held_out: bool = False) -> Any:
        """Return what cuts a graph into minibatches, or ``None`` if the graph has no such part."""


@runtime_checkable
class Calibrates(Protocol):
    def calibrate(self, batches: Iterable[Inputs]) -> None:
        """Fit a few buffers, such as a temperature, to validation data before an epoch is scored on it."""


@runtime_checkable
class Scores(Protocol):
    def scores(self, *batch: Any) -> dict[str, Tensor]:
        """Return validation figures other than the objective, as means over labelled items."""


@runtime_checkable
class TracesPath(Protocol):
    def path_point(self, *sample: Any) -> dict[str, float]:
        """Return figures for the history, from validation data if there is any, else from training data.

        Under an ``Anneal``, the epoch that is kept is the one with the least ``path_cost``.
        """


@runtime_checkable
class ReviewsFit(Protocol):
    def review(self, row: Mapping[str, float], *sample: Any) -> None:
        """Warn of what went wrong, given the kept epoch's history and some validation, or training, data."""


@runtime_checkable
class Measures(Protocol):
    def measure(self, data: Any) -> Bounds:
        """Return the rate and the relevance by which ``sweep`` compares fits, in place of ``bounds``."""


@runtime_checkable
class Diagnoses(Protocol):
    def findings(self, *inputs: Any) -> Iterable[Finding]:
        """Yield further checks for ``diagnose``."""


@runtime_checkable
class Exports(Protocol):
    def variables(self, run: Pass) -> Iterable[Variable]:
        """Yield further variables of one pass for ``to_arviz``."""
