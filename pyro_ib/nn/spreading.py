"""The layers of the default GIB that hold no posterior: the map to a code, and its spread over neighbours."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyro_ib.nn.graph_layers import NodeLinear
from pyro_ib.nn.sparse import SparseRows, column_moments

RADIUS, KNEE = 2.0, 0.1
"""A code's mean lies near a sphere, so that no neighbour can outweigh the others by its size."""
SIDE_WEIGHT = 0.1
"""What a similar node, or one further off, counts for beside an edge."""
RESTART = 0.1
"""Each step of spreading starts out with this much less weight than the one before."""


class Centred(NodeLinear):
    """A linear map of rows whose columns are centred, with variances that add up to 1."""

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -(len(self.weight) ** -0.5), len(self.weight) ** -0.5)

    def adapt(self, x: Tensor | SparseRows) -> None:
        """Counts keep their proportions. Measurements are each standardised."""
        mean, variance = column_moments(x)
        gain = (
            torch.ones_like(mean)
            if isinstance(x, SparseRows)
            else variance.where(variance > 0, math.inf).rsqrt()
        )
        self.loc.copy_(mean)
        self.gain.copy_(gain[:, None] / (variance @ gain.square()).sqrt().clamp(min=1e-30) * variance.any())


class NodeEncoder(nn.Module):
    """Maps a node's features, and the mean features of its edges, to the mean of its code."""

    def __init__(self, inputs: int, edge_features: int, width: int, dropout: float) -> None:
        super().__init__()
        self.linear, self.bias = Centred(inputs, width, dropout), nn.Parameter(torch.zeros(width))
        self.edge_linear = Centred(edge_features, width, 0.0) if edge_features else None

    def forward(self, graph: Any, weights: Tensor) -> Tensor:
        state = self.linear(graph.x) + self.bias
        if self.edge_linear is not None:
            state = state + self.edge_linear(self._edge_means(graph.hops[0], weights))
        return RADIUS * state * (state.square().sum(-1, keepdim=True) + KNEE).rsqrt()

    def adapt(self, graph: Any, weights: Tensor) -> None:
        self.linear.adapt(graph.x)
        if self.edge_linear is not None:
            self.edge_linear.adapt(self._edge_means(graph.hops[0], weights))

    @staticmethod
    def _edge_means(hop: Any, weights: Tensor) -> Tensor:
        return (hop.row_sums(weights * hop.edge_attr.T) / (hop.row_sums(weights) + SIDE_WEIGHT)).T


class Spreading(nn.Module):
    """``steps`` times, each node takes the mean over itself and its drawn neighbours. The results are mixed.

    Attributes:
        unit: The weight of a typical edge in the training graph, which a node's own state has.
        shifts: What validation data adds to the log-weight of each step in the mix.
    """

    unit: Tensor
    shares: Tensor
    shifts: Tensor

    def __init__(self, heads: int, steps: int, coins: bool) -> None:
        super().__init__()
        self.heads, self.steps, self.coins = heads, steps, coins
        shares = (1 - RESTART) ** torch.arange(steps + 1.0)
        shares[:-1] *= RESTART
        self.register_buffer("shares", shares.log(), persistent=False)
        self.register_buffer("shifts", torch.zeros(steps + 1))
        self.register_buffer("unit", torch.ones(()))

    def weights(self, hop: Any) -> Tensor:
        """Return the edges' weights in that unit."""
        return hop.weight / self.unit.to(hop.weight)

    def forward(
        self, code: Tensor, hops: Sequence[Any], draws: Sequence[Tensor], steps: int | None = None
    ) -> Tensor:
        """Return the states after 0 to ``steps`` steps, [steps + 1, ..., nodes, width]."""
        first = self.weights(hops[0]) + SIDE_WEIGHT * hops[0].similar + (hops[0].row == hops[0].column)
        drawn = [first * draws[0], *(SIDE_WEIGHT * draw for draw in draws[1:])]
        totals = [hop.row_sums(each) for hop, each in zip(hops, drawn, strict=True)]
        if self.coins:
            own = 1 / sum(totals, torch.ones_like(totals[0]))
            scales = [own] * len(hops)
        else:  # A node is among its own candidates, and each hop is a mean of its own.
            parts, own = [1.0] + [SIDE_WEIGHT] * (len(hops) - 1), None
            scales = [
                part / sum(parts) / total.clamp(min=1e-12) for part, total in zip(parts, totals, strict=True)
            ]
        entries = [
            each * scale.index_select(-1, hop.row)
            for hop, each, scale in zip(hops, drawn, scales, strict=True)
        ]
        states = [code.unflatten(-1, (self.heads, -1)).transpose(-2, -3)]
        for _ in range(steps or self.steps):
            sums = [hop.times(each, states[-1]) for hop, each in zip(hops, entries, strict=True)]
            total = sum(sums[1:], sums[0])
            states.append(total if own is None else total.addcmul(own[..., None], states[-1]))
        return torch.stack(torch.broadcast_tensors(*states)).transpose(-2, -3).flatten(-2)

    def mixed(self, states: Tensor, shifts: Tensor | None = None) -> Tensor:
        """Return the weighted mean of the steps' states."""
        return torch.tensordot(
            (self.shares + (self.shifts if shifts is None else shifts)).softmax(0), states, 1
        )
