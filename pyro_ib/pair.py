"""What ``fit``, ``to_arviz`` and ``save`` ask of a method. Only the library's methods implement it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor, nn

from pyro_ib import checks
from pyro_ib.buildable import Buildable
from pyro_ib.information.bounds import Bounds
from pyro_ib.rng import seeded

Inputs = tuple[Any, ...]
"""The arguments of a model and its guide: tensors with a row for each item, or one whole graph."""
CHAINS = "identifiable"
"""The group of draws that mean the same in every fit, whatever rotation its code has."""


@dataclass(frozen=True)
class Recipe:
    """A method's defaults for ``fit``."""

    beta: Any
    learning_rate: float
    epochs: tuple[int, int]
    """The fewest and most epochs. Between them, a run is as long as it takes to make ``steps``."""
    steps: int = 0
    batch_size: int | None = None
    particles: int = 1
    cosine: bool = True
    """Whether the learning rate warms up and then falls to zero, or stays constant."""
    average: float = 0.0
    """The share of the run that the moving average of the weights remembers; 0 for no average."""
    patience: float = 0.25
    """The share of the run after which validation that has not improved stops it."""
    monitor: str = "loss"
    """The validation figure to minimise: ``loss``, or one of the pair's scores."""
    until_flat: int | None = None
    """Without ``epochs`` or validation data, stop after this many epochs with no lower training loss."""
    ties_go_on: float = -1e30
    """At or below this figure, a later epoch wins a tie."""
    validate_every: int = 1
    wait_for_beta: bool = True
    """Whether an epoch can be the best only once β has reached its final value."""
    drops_inputs: bool = False
    """Whether dropout raises the rate in training, so that a budget must be held on a pass without it."""
    keep_last: bool = False
    """Whether validation is only reported, because no figure of it says which epoch is best."""


class Variable(NamedTuple):
    """A piece of one variable in one ArviZ group. Pieces are joined along the dimension ``along``."""

    group: str
    name: str
    dims: tuple[str, ...]
    values: Tensor
    along: str


class Pair(Buildable, ABC):
    """A model and its guide, which share a signature and own all the parameters."""

    model: nn.Module
    guide: nn.Module
    _plate_nesting = 1

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments)
        self.beta: dict[str, float] = {}
        """Each rate's β in the epoch that ``fit`` kept; empty before a fit."""
        self._as_built = b""

    @abstractmethod
    def _inputs(self, data: Any) -> Inputs:
        """Check a user's data and return it as arguments for the model and the guide."""

    @abstractmethod
    def _labelled(self, *inputs: Any) -> int:
        """Count the items that have something to learn from."""

    @abstractmethod
    def _recipe(self) -> Recipe:
        """Return the defaults for ``fit``."""

    @abstractmethod
    def _variables(self, inputs: Inputs, draws: int, batch_size: int) -> Iterator[Variable]:
        """Yield what ``to_arviz`` exports, a batch at a time."""

    def _held_out(self, data: Any) -> Inputs | None:
        """Return the validation inputs that ``data`` itself carries, if any."""
        return None

    def _sampler(self, data: Any, fanout: Any, held_out: bool = False) -> Any:
        """Return what cuts a graph into minibatches, or ``None`` if the data has no such part."""
        return None

    def _observed(self, *inputs: Any) -> Tensor | int:
        """Count what the distortion is a mean over, without waiting for the device."""
        return len(inputs[0]) if inputs and isinstance(inputs[0], Tensor) else 1

    def _adapt(self, *inputs: Any) -> None:
        """Set whatever is read off a sample of the training data before the first step."""

    def _training_inputs(self, *inputs: Any) -> Inputs:
        """Return the arguments of the model and the guide for a batch of the data."""
        return inputs

    def _rival(self) -> nn.Module | None:
        """Return the second player, if any. It steps after the pair, and its weights alone are averaged."""
        return None

    def _rival_loss(self, *inputs: Any) -> Tensor:
        """Return the second player's loss for a batch."""
        raise NotImplementedError

    def _scores(self, *inputs: Any) -> dict[str, Tensor]:
        """Return validation figures other than the objective, as means over labelled items."""
        return {}

    def _review(self, row: Mapping[str, float]) -> None:
        """Warn of whatever the history's row for the kept epoch shows to have gone wrong."""

    def _measure(self, data: Any) -> Bounds:
        """Return the rate and the relevance on held-out data, by which ``sweep`` compares fits."""
        return self.bounds(*self._inputs(data))  # type: ignore[operator]

    def _reaching(self, beta: float) -> Any:
        """Return the method's way of arriving at a final β."""
        return beta

    def _parameter_groups(self, labelled: int) -> list[dict[str, Any]]:
        """Return the parameter groups for Adam. A group's ``pace`` multiplies its learning rate."""
        return [{"params": list(self.parameters())}]

    def _groups_by_decay(
        self, decays: list[tuple[list[Any], float]], otherwise: float
    ) -> list[dict[str, Any]]:
        named = {parameter for parameters, _ in decays for parameter in parameters}
        rest = [parameter for parameter in self.parameters() if parameter not in named]
        return [{"params": group, "weight_decay": decay} for group, decay in [*decays, (rest, otherwise)]]

    @property
    def _device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def _dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @contextmanager
    def _evaluating(self, seed: int = 0) -> Iterator[None]:
        """Run with no dropout, gradients or checks of values, on a random stream of its own."""
        modes = [(module, module.training) for module in self.modules()]
        stream = seeded(self._device, checks.count("seed", seed, least=0))
        self.eval()
        try:
            with torch.no_grad(), pyro.validation_enabled(False), stream:
                yield
        finally:
            for module, mode in modes:
                module.training = mode

    def _own_modules(self) -> list[nn.Module]:
        given = [value for value in self._arguments.values() if isinstance(value, nn.Module)]
        users = {part for module in given for part in module.modules()}
        return [module for module in self.modules() if module not in users]

    def _fingerprint(self) -> bytes:
        digest = hashlib.sha256()
        for module in self._own_modules():
            for parameter in module.parameters(recurse=False):
                if not parameter.is_meta:
                    digest.update(parameter.detach().to("cpu", torch.float32).numpy().tobytes())
        return digest.digest()

    def _untouched(self) -> bool:
        """Whether the library's own layers still hold the weights that they were built with."""
        return self._fingerprint() == self._as_built

    def _redraw(self) -> None:
        """Draw the library's own layers afresh, leaving the user's modules and frozen layers alone."""
        for module in self._own_modules():
            reset = getattr(module, "reset_parameters", None)
            if reset and all(parameter.requires_grad for parameter in module.parameters(recurse=False)):
                reset()


def require_pair(pair: Any) -> None:
    """Raise unless ``pair`` is one of the library's methods."""
    if not isinstance(pair, Pair):
        raise TypeError(f"expected a pyro-ib pair such as VIB(...), not {type(pair).__name__}")
