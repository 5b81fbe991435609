"""What a GIB's model and guide must agree on: the names of their sites, and which ones are paid for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_ib.distributions.neighbors import Sampling
from pyro_ib.graphs.candidates import Preparation
from pyro_ib.utils import checks


@dataclass(frozen=True)
class Plan:
    """Layers are numbered from 1.

    Attributes:
        aib: S_A, the layers whose neighbour draws count towards the rate.
        xib: S_X, the layers that end in a Gaussian code.
        branches: The codes that each of those layers draws, each with its own prior.
        authors_units: Whether rates are reduced as in the authors' code, and not to nats per node.
    """

    prepare: Preparation
    sampling: Sampling
    depth: int
    aib: tuple[int, ...]
    xib: tuple[int, ...]
    branches: int = 1
    authors_units: bool = False

    @property
    def encoded(self) -> int:
        """The number of layers in the guide. Those above the last code are the model's decoder."""
        return max(self.xib, default=0)

    @property
    def bounds_information(self) -> bool:
        """Whether every path from the graph to the output is paid for, by draws that are discrete."""
        covered = set(range(self.encoded + 1, self.depth + 1)) <= set(self.aib)
        return bool(self.xib) and covered and self.sampling.temperature is None

    @property
    def candidate_dims(self) -> list[str]:
        """The name of each hop's list of candidates, in ArviZ."""
        return _names("candidate", self.prepare.hops)

    def for_rates(self, **betas: Any) -> dict[str, Any]:
        """Return the β of those rates that some layer pays."""
        return {name: beta for name, beta in betas.items() if getattr(self, name)}

    def neighbor_sites(self, layer: int) -> list[str]:
        return _names(f"aib_{layer}", self.prepare.hops)

    def code_sites(self, layer: int) -> list[str]:
        return _names(f"xib_{layer}", self.branches) if layer in self.xib else []

    @staticmethod
    def joined(codes: list[Tensor]) -> Tensor:
        """Return a layer's codes, each [..., nodes, heads, latent], as one state."""
        return torch.cat([code.flatten(-2) for code in codes], -1)


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_hop{hop}" for hop in range(1, count + 1)]


def beside_nodes(draw: Tensor) -> Tensor:
    """Drop the axis that the plate of nodes leaves in a neighbour draw when there are particles."""
    return draw.squeeze(-3) if draw.ndim > 2 else draw


def chosen_layers(
    depth: int, aib: Iterable[int] | None, xib: Iterable[int] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Check a user's S_A and S_X. By default they are all the layers, and the last but one."""
    every = range(1, checks.count("depth", depth) + 1)

    def checked(name: str, layers: Any) -> tuple[int, ...]:
        numbers: list[Any] = list(layers) if isinstance(layers, Iterable) else [None]
        if any(number not in every for number in numbers):
            raise ValueError(f"{name} must list layers by their numbers, 1 to {depth}, not {layers!r}")
        return tuple(sorted({int(number) for number in numbers}))

    return (
        checked("aib_layers", every if aib is None else aib),
        checked("xib_layers", [max(depth - 1, 1)] if xib is None else xib),
    )


def chosen_sampling(
    neighbors: str, draws: int, alpha: float, temperature: float | None, defaults: tuple[int, float]
) -> Sampling:
    """Check a user's choice of law for the neighbours."""
    if neighbors not in ("bernoulli", "categorical"):
        raise ValueError(f"neighbors must be 'bernoulli' or 'categorical', not {neighbors!r}")
    draws = checks.count("draws", draws)
    coins = neighbors == "bernoulli"
    checks.unused(
        f"with {neighbors} neighbours",
        draws=coins and draws != defaults[0],
        alpha=not coins and alpha != defaults[1],
    )
    return Sampling(
        draws if neighbors == "categorical" else None,
        checks.number("alpha", alpha, positive=True, below=1),
        None if temperature is None else checks.number("temperature", temperature, positive=True),
    )
