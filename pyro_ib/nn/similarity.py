"""How similar the two ends of each candidate are, which is what a Graph IB's gate reads. No label is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from pyro_ib.nn.sparse import Pattern, SparseRows, column_moments
from pyro_ib.utils.rng import fixed_noise

COSINES = 3
"""How many figures ``similarities`` gives for a candidate."""
PSEUDO_COUNT = 20
"""A graph's means lean on a default by this many nodes or edges, which steadies small graphs."""


def unit(rows: Tensor) -> Tensor:
    """Scale each row to length 1."""
    return rows * (rows.square().sum(-1, keepdim=True) + 1e-8).rsqrt()


def similarities(rows: Tensor, hops: Sequence[Pattern], weights: Tensor) -> list[Tensor]:
    """Return three cosines for each hop's candidates, [..., 3, candidates].

    They are between the two ends, between each end and the other's neighbourhood, and between the two
    neighbourhoods. A node's neighbourhood is the sum of itself and its neighbours, without the other end.

    Args:
        rows: A vector of length 1 for each node, [..., nodes, width].
        hops: Each hop's candidates.
        weights: The weights of the first hop's edges.
    """
    around = rows + hops[0].times(weights, rows)
    around_squared = around.square().sum(-1)
    around_with_self = (around * rows).sum(-1)
    found = []
    for hop in hops:
        # Taking w times the other end out of a neighbourhood changes each product in closed form.
        w = weights if hop is hops[0] else weights.new_zeros(len(hop))
        ends = hop.dots(rows, rows)
        around_target = hop.dots(around, rows)
        around_source = hop.dots(rows, around)
        own = around_with_self.index_select(-1, hop.row) + around_with_self.index_select(-1, hop.column)
        both = hop.dots(around, around) - w * own + w * w * ends

        target_squared = around_squared.index_select(-1, hop.row) - 2 * w * around_target + w * w
        source_squared = around_squared.index_select(-1, hop.column) - 2 * w * around_source + w * w
        per_target = target_squared.clamp(min=0.1).rsqrt()
        per_source = source_squared.clamp(min=0.1).rsqrt()
        crossed = ((around_target - w) * per_target + (around_source - w) * per_source) / 2
        found.append(torch.stack([ends, crossed, both * per_target * per_source], -2))
    return found


@dataclass(frozen=True)
class GraphSums:
    """Each graph's weighted sum of some values, [graphs, ...], and the sum of the weights."""

    total: Tensor
    weight: Tensor

    @classmethod
    def of(cls, values: Tensor, owner: Tensor, graphs: int, weights: Tensor | None = None) -> "GraphSums":
        """Sum ``values`` by the graph that ``owner`` names for each."""
        weights = values.new_ones(len(owner)) if weights is None else weights
        weights = weights.view(-1, *[1] * (values.ndim - 1))
        total = values.new_zeros(graphs, *values.shape[1:]).index_add(0, owner, values * weights)
        return cls(total, weights.new_zeros(graphs, *weights.shape[1:]).index_add(0, owner, weights))

    def means(self, default: Tensor | float = 0.0) -> Tensor:
        """Return each graph's mean, shrunk a little towards ``default``."""
        return (self.total + PSEUDO_COUNT * default) / (self.weight + PSEUDO_COUNT)


class SimilarityNorm(nn.Module):
    """Standardises cosines by their running mean and standard deviation over the training edges.

    Unlike a batch norm it uses the running figures in training too, and weighs each edge.
    """

    moments: Tensor
    started: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor([[0.0], [1.0]]).repeat(1, COSINES))
        self.register_buffer("started", torch.zeros(()))

    def forward(self, cosines: list[Tensor], weights: Tensor) -> list[Tensor]:
        if self.training:
            self._update(cosines[0].detach(), weights.detach())
        mean, std = self.moments.clone()[..., None]
        return [(each - mean) / std for each in cosines]

    def _update(self, cosines: Tensor, weights: Tensor) -> None:
        by_particle = cosines.reshape(math.prod(cosines.shape[:-2]), COSINES, len(weights))
        shares = weights / weights.sum().clamp(min=1e-9)
        mean = (by_particle @ shares).mean(0)
        variance = ((by_particle - mean[:, None]).square() @ shares).mean(0)
        self.moments.lerp_(torch.stack([mean, (variance + 1e-4).sqrt()]), 1 - 0.5 * self.started)
        self.started.fill_(1)


class PrincipalComponents(nn.Module):
    """Projects unit rows on the leading directions of the training features; random until ``adapt``."""

    centre: Tensor
    column_weights: Tensor
    basis: Tensor
    offset: Tensor

    def __init__(self, inputs: int, components: int) -> None:
        super().__init__()
        basis = (
            fixed_noise(inputs, components) / components**0.5 if inputs > components else torch.eye(inputs)
        )
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("column_weights", torch.ones(inputs))
        self.register_buffer("basis", basis)
        self.register_buffer("offset", torch.zeros(basis.shape[1]))

    def forward(self, x: Tensor | SparseRows) -> Tensor:
        if isinstance(x, Tensor):
            return unit((x - self.centre) * self.column_weights) @ self.basis - self.offset
        # The same, without ever centring the matrix itself.
        pattern, shift = x.pattern, self.centre * self.column_weights
        values = x.values * self.column_weights[pattern.column]
        squares = pattern.row_sums(values * (values - 2 * shift[pattern.column])) + shift.square().sum()
        projected = pattern.times(values, self.basis) - shift @ self.basis
        return projected * (squares[:, None].clamp(min=0) + 1e-8).rsqrt() - self.offset

    def adapt(self, x: Tensor | SparseRows, directions: np.ndarray) -> None:
        """Weigh sparse columns by their rarity or standardise dense ones, and take ``directions`` of that."""
        if isinstance(x, Tensor):
            mean, variance = column_moments(x)
            self.centre.copy_(mean)
            self.column_weights.copy_(variance.rsqrt().where(variance > 0, 0))
        else:
            counts = x.pattern.column_sizes()
            rarity = ((1 + len(x.pattern.row_starts)) / (1 + counts)).log()
            self.column_weights.copy_(rarity / x.values.abs().mean().nan_to_num(1))
        self.basis.copy_(torch.from_numpy(directions))
        self.offset.zero_()
        self.offset.copy_(self(x).mean(0))
