"""Graph layers that pass messages along drawn neighbours.

A layer first makes ``messages`` from the nodes' states, [..., nodes, width]. It then ``propagate``s
them along one draw for each hop, [..., heads, candidates].
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pyro_ib.nn.sparse import Pattern, SparseRows, dropout


class NodeLinear(nn.Module):
    """Scaling, dropout and a bias-free linear map, for dense or sparse rows."""

    loc: Tensor
    gain: Tensor

    def __init__(self, inputs: int, outputs: int, dropout: float, blocks: int = 1) -> None:
        super().__init__()
        self.dropout = dropout
        self.blocks = blocks
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.register_buffer("loc", torch.zeros(inputs))
        self.register_buffer("gain", torch.ones(inputs, 1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Glorot's range, for each of the maps that lie side by side.
        bound = math.sqrt(6 / (len(self.weight) + self.weight.shape[1] / self.blocks))
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor | SparseRows) -> Tensor:
        dropped = self.dropout if self.training else 0.0
        weight = self.gain * self.weight
        if isinstance(x, Tensor):
            return dropout(x - self.loc, dropped) @ weight
        return x.pattern.times(dropout(x.values, dropped), weight) - self.loc @ weight


class GraphLayer(nn.Module, ABC):
    """One round of messages."""

    heads: int
    """How many sets of neighbours the layer draws."""
    code_heads: int
    """How many separate codes a node has, if the layer ends in a code."""

    @abstractmethod
    def messages(self, state: Tensor | SparseRows) -> Tensor:
        """Return what each node would send, with axes [..., nodes, width] last."""

    @abstractmethod
    def propagate(self, messages: Tensor, hops: Sequence[Pattern], draws: Sequence[Tensor]) -> Tensor:
        """Return the nodes' new states."""


class Branches(GraphLayer):
    """The layer of the GIB authors' code: a branch for each hop, which sums the drawn neighbours.

    Args:
        by_count: Whether the sum is divided by the number of candidates.
        first: Whether the input is features; any other passes through an ELU.
        last: Whether branches and heads are summed into logits, and not joined.
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        *,
        heads: int,
        hops: int,
        dropout: float,
        by_count: bool,
        first: bool,
        last: bool,
    ) -> None:
        super().__init__()
        self.heads = self.code_heads = heads
        self.by_count = by_count
        self.first = first
        self.last = last
        self.linear = NodeLinear(inputs, hops * heads * width, dropout, blocks=hops)
        self.bias = nn.Parameter(torch.zeros(hops, heads, 1, width))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def messages(self, state: Tensor | SparseRows) -> Tensor:
        """Return [..., hops, heads, nodes, width]."""
        if isinstance(state, Tensor) and not self.first:
            state = nn.functional.elu(state)
        by_node = self.linear(state).unflatten(-1, (len(self.bias), self.heads, -1))
        return by_node.movedim(-4, -2).contiguous()

    def propagate(self, messages: Tensor, hops: Sequence[Pattern], draws: Sequence[Tensor]) -> Tensor:
        branches = []
        for hop, draw, sent in zip(hops, draws, messages.unbind(-4), strict=True):
            total = hop.times(draw, sent)
            branches.append(total / hop.row_sizes().clamp(min=1)[:, None] if self.by_count else total)
        state = torch.stack(branches, -4) + self.bias
        return state.sum((-4, -3)) if self.last else state.movedim(-2, -4).flatten(-3)


def joined_codes(codes: Sequence[Tensor]) -> Tensor:
    """Return a layer's codes, each [..., nodes, heads, latent], as one state."""
    return torch.cat([code.flatten(-2) for code in codes], -1)
