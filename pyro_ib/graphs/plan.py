"""What a Graph IB's model and guide must agree on: the names of their sites, and which ones are paid for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from pyro_ib.graphs.preparation import Preparation, WeightedPreparation
from pyro_ib.utils import checks

T = TypeVar("T")


@dataclass(frozen=True)
class Sampling:
    """How a node draws its neighbours.

    Attributes:
        draws: The number k of categorical draws among its candidates; ``None`` for a Bernoulli variable each.
        alpha: The prior probability of each Bernoulli variable.
        temperature: That of relaxed draws; ``None`` for discrete ones.
    """

    draws: int | None
    alpha: float
    temperature: float | None


@dataclass(frozen=True)
class Plan:
    """The layout of a network's sites. Layers are numbered from 1.

    Attributes:
        aib_layers: S_A, the layers whose neighbour draws count towards the rate.
        xib_layers: S_X, the layers that end in a Gaussian code.
        branches: How many codes each of those layers draws, each with its own prior.
    """

    prepare: Preparation
    sampling: Sampling
    depth: int
    aib_layers: tuple[int, ...]
    xib_layers: tuple[int, ...]
    branches: int = 1

    @property
    def layers(self) -> range:
        """The layers' numbers."""
        return range(1, self.depth + 1)

    @property
    def last_code_layer(self) -> int:
        """The highest layer of S_X, or 0 if that is empty. The layers above it decode."""
        return max(self.xib_layers, default=0)

    @property
    def bounds_information(self) -> bool:
        """Whether every path from the graph to the output is paid for, by draws that are discrete."""
        decoding = set(self.layers[self.last_code_layer :])
        return (
            bool(self.xib_layers) and decoding <= set(self.aib_layers) and self.sampling.temperature is None
        )

    @property
    def candidate_dims(self) -> list[str]:
        """The name of each hop's list of candidates, in ArviZ."""
        return _names("candidate", self.prepare.hops)

    def layers_of(self, rate: str) -> tuple[int, ...]:
        """Return the layers that pay the rate ``"aib"`` or ``"xib"``."""
        return self.aib_layers if rate == "aib" else self.xib_layers

    def for_rates(self, **betas: T) -> dict[str, T]:
        """Return the β of those rates that some layer pays."""
        return {rate: beta for rate, beta in betas.items() if self.layers_of(rate)}

    def neighbor_sites(self, layer: int) -> list[str]:
        """Return the names of a layer's neighbour sites, one for each hop."""
        return _names(f"aib_{layer}", self.prepare.hops)

    def code_sites(self, layer: int) -> list[str]:
        """Return the names of a layer's code sites, one for each branch."""
        return _names(f"xib_{layer}", self.branches) if layer in self.xib_layers else []


@dataclass(frozen=True)
class WeightedPlan(Plan):
    """That of the default GIB, whose graphs have weights."""

    prepare: WeightedPreparation


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_hop{hop}" for hop in range(1, count + 1)]


def with_node_axis(logits: Tensor) -> Tensor:
    """Give the logits of several particles the axis of size 1 that the plate of nodes asks for."""
    return logits.unsqueeze(-3) if logits.ndim > 2 else logits


def without_node_axis(draw: Tensor) -> Tensor:
    """Undo ``with_node_axis`` on a draw of neighbours, which leaves [..., heads, candidates]."""
    return draw.squeeze(-3) if draw.ndim > 2 else draw


def chosen_layers(
    depth: int, aib_layers: Iterable[int] | None, xib_layers: Iterable[int] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Check a user's S_A and S_X. By default they are all the layers, and the last but one."""
    every = range(1, checks.count("depth", depth) + 1)

    def checked(name: str, layers: Iterable[int]) -> tuple[int, ...]:
        numbers = list(layers) if isinstance(layers, Iterable) else None
        if numbers is None or any(number not in every for number in numbers):
            raise ValueError(f"{name} must list layers by their numbers, 1 to {depth}, not {layers!r}")
        return tuple(sorted({int(number) for number in numbers}))

    return (
        checked("aib_layers", every if aib_layers is None else aib_layers),
        checked("xib_layers", [max(depth - 1, 1)] if xib_layers is None else xib_layers),
    )


def chosen_sampling(
    neighbors: str, draws: int, alpha: float, temperature: float | None, default: Sampling
) -> Sampling:
    """Check a user's choice of distribution for the neighbours."""
    if neighbors not in ("bernoulli", "categorical"):
        raise ValueError(f"neighbors must be 'bernoulli' or 'categorical', not {neighbors!r}")
    draws = checks.count("draws", draws)
    categorical = neighbors == "categorical"
    checks.unused(
        f"with {neighbors} neighbours",
        draws=not categorical and draws != default.draws,
        alpha=categorical and alpha != default.alpha,
    )
    return Sampling(
        draws if categorical else None,
        checks.number("alpha", alpha, positive=True, below=1),
        None if temperature is None else checks.number("temperature", temperature, positive=True),
    )
