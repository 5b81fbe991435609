"""Graph layers that pass messages along drawn neighbours.

A layer first makes ``messages`` from the nodes' states, [..., nodes, width]. It then ``gather``s
them along one draw for each hop, [..., heads, candidates].
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pyro_ib.distributions import kernels
from pyro_ib.nn.sparse import Pattern, SparseRows, dropout
from pyro_ib.utils.precision import widened

RESTART = -1.7
"""The log-odds of a restart that a layer is built with."""


class NodeLinear(nn.Module):
    """Scaling, dropout and a bias-free linear map, for dense or sparse rows."""

    loc: Tensor
    gain: Tensor

    def __init__(self, inputs: int, outputs: int, dropout: float, blocks: int = 1) -> None:
        super().__init__()
        self.dropout, self.blocks = dropout, blocks
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.register_buffer("loc", torch.zeros(inputs))
        self.register_buffer("gain", torch.ones(inputs, 1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Glorot's range, for each of the maps that lie side by side.
        bound = math.sqrt(6 / (len(self.weight) + self.weight.shape[1] / self.blocks))
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor | SparseRows) -> Tensor:
        return self.project(x, self.weight, self.dropout if self.training else 0.0)

    def project(self, x: Tensor | SparseRows, weight: Tensor, dropped: float = 0.0) -> Tensor:
        """Multiply the scaled rows by ``weight``."""
        weight = self.gain * weight
        if isinstance(x, Tensor):
            return dropout(x - self.loc, dropped) @ weight
        product = x.pattern.times(dropout(x.values, dropped), weight)
        return (
            product
            if kernels.pays(product, product.numel()) and not self.loc.any()
            else product - self.loc @ weight
        )

    def adapt(self, x: Tensor | SparseRows) -> None:
        """Standardise dense columns, and give rows a mean length of 1."""
        if isinstance(x, Tensor):
            spread = widened(x).std(0, correction=0)
            self.loc.copy_(widened(x).mean(0))
            gain = spread.where(spread > 0, math.inf).reciprocal()
            lengths = ((x - self.loc) * gain).norm(dim=1)
        else:
            gain, lengths = torch.ones_like(self.loc), x.pattern.row_sums(widened(x.values) ** 2).sqrt()
        if lengths.any():
            self.gain.copy_(gain[:, None] / lengths.mean())


class GraphLayer(nn.Module, ABC):
    heads: int
    width: int
    """The width of what ``gather`` returns."""
    linear: NodeLinear

    @abstractmethod
    def messages(self, state: Tensor | SparseRows) -> Tensor:
        """Return what each node would send, with axes [..., nodes, width] last."""

    @abstractmethod
    def gather(self, messages: Tensor, hops: Sequence[Pattern], draws: Sequence[Tensor]) -> Tensor:
        """Return the nodes' new states."""


class Diffusion(GraphLayer):
    """``steps`` times, each node takes the mean over its drawn neighbours and mixes in its own message.

    Args:
        add_self: Whether a node always counts among its neighbours; otherwise it is a candidate.
        last: Whether the heads are averaged into logits, and not joined and passed through a PReLU.
            That starts as the identity, because a few labels fit a linear map better.
    """

    def __init__(
        self, inputs: int, width: int, heads: int, steps: int, dropout: float, add_self: bool, last: bool
    ) -> None:
        super().__init__()
        self.heads, self.steps, self.add_self, self.last = heads, steps, add_self, last
        self.width = width if last else heads * width
        self.linear = NodeLinear(inputs, heads * width, dropout)
        self.restart = nn.Parameter(torch.empty(heads, 1))
        self.bias = nn.Parameter(torch.empty(self.width))
        self.activation = nn.Identity() if last else nn.PReLU(init=1.0)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.restart, RESTART)
        nn.init.zeros_(self.bias)

    def messages(self, state: Tensor | SparseRows) -> Tensor:
        return self.linear(state).unflatten(-1, (self.heads, -1)).transpose(-2, -3)

    def spread(
        self, messages: Tensor, hops: Sequence[Pattern], draws: Sequence[Tensor], odds: Tensor
    ) -> Tensor:
        """Diffuse each head's messages, given the log-odds of a restart."""
        restart = odds.sigmoid()
        drawn = torch.stack([hop.row_sums(draw) for hop, draw in zip(hops, draws, strict=True)]).sum(0)
        share = (1 - restart) / (drawn + self.add_self)
        weights = [draw * share.index_select(-1, hop.row) for hop, draw in zip(hops, draws, strict=True)]
        state, own = messages, restart[..., None] * messages
        for _ in range(self.steps):
            kept = own.addcmul(share[..., None], state) if self.add_self else own
            state = sum((hop.times(w, state) for hop, w in zip(hops, weights, strict=True)), kept)
        return state

    def gather(self, messages: Tensor, hops: Sequence[Pattern], draws: Sequence[Tensor]) -> Tensor:
        state = self.spread(messages, hops, draws, self.restart)
        if self.last:
            return state.mean(-3) + self.bias
        return self.activation(state.transpose(-2, -3).flatten(-2) + self.bias)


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
        heads: int,
        hops: int,
        dropout: float,
        by_count: bool,
        first: bool,
        last: bool,
    ) -> None:
        super().__init__()
        self.heads, self.by_count, self.first, self.last = heads, by_count, first, last
        self.width = width if last else hops * heads * width
        self.linear = NodeLinear(inputs, hops * heads * width, dropout, blocks=hops)
        self.bias = nn.Parameter(torch.zeros(hops, heads, 1, width))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def messages(self, state: Tensor | SparseRows) -> Tensor:
        """Return [..., hops, heads, nodes, width]."""
        state = nn.functional.elu(state) if isinstance(state, Tensor) and not self.first else state
        return self.linear(state).unflatten(-1, (len(self.bias), self.heads, -1)).movedim(-4, -2).contiguous()

    def gather(self, messages: Tensor, hops: Sequence[Pattern], draws: Sequence[Tensor]) -> Tensor:
        sums = [
            hop.times(draw, sent) for hop, draw, sent in zip(hops, draws, messages.unbind(-4), strict=True)
        ]
        if self.by_count:
            sums = [
                total / hop.row_sizes().clamp(min=1)[:, None] for hop, total in zip(hops, sums, strict=True)
            ]
        state = torch.stack(sums, -4) + self.bias
        return state.sum((-4, -3)) if self.last else state.movedim(-2, -4).flatten(-3)
