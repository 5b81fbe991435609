"""The default GIB's propagation of codes along drawn neighbours, and what reads its steps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pyro_ib.graphs.candidates import SELF, WeightedCandidates

SIDE_WEIGHT = 0.1
"""What a similar node, or one further off, counts for beside an edge."""
RESTART = 0.1
"""The mixture of steps starts as that of personalised PageRank with this restart probability."""


class Propagation(nn.Module):
    """``steps`` times, each node takes the mean over itself and its drawn neighbours.

    Args:
        own_candidate: Whether a node is among its own candidates; otherwise it always counts itself.

    Attributes:
        unit: The weight of a typical edge in the training graph, which a node's own state has.
        shifts: What calibration adds to the log-weight of each step in the mixture.
    """

    unit: Tensor
    log_shares: Tensor
    shifts: Tensor

    def __init__(self, heads: int, steps: int, own_candidate: bool) -> None:
        super().__init__()
        self.heads = heads
        self.steps = steps
        self.own_candidate = own_candidate
        shares = (1 - RESTART) ** torch.arange(steps + 1.0)
        shares[:-1] *= RESTART
        self.register_buffer("log_shares", shares.log(), persistent=False)
        self.register_buffer("shifts", torch.zeros(steps + 1))
        self.register_buffer("unit", torch.ones(()))

    def adapt(self, hop: WeightedCandidates) -> None:
        """Take the median weight of the training graph's edges as the unit."""
        if (hop.weight > 0).any():
            self.unit.copy_(hop.weight[hop.weight > 0].median())

    def edge_weights(self, hop: WeightedCandidates) -> Tensor:
        """Return the edges' weights in that unit."""
        return hop.weight / self.unit

    def forward(
        self,
        code: Tensor,
        hops: Sequence[WeightedCandidates],
        draws: Sequence[Tensor],
        steps: int | None = None,
    ) -> Tensor:
        """Return the states after 0 to ``steps`` steps, [steps + 1, ..., nodes, width]."""
        own_share, entries = self._mean_operator(hops, draws)
        states = [code.unflatten(-1, (self.heads, -1)).transpose(-2, -3)]
        for _ in range(steps or self.steps):
            first, *further = (hop.times(each, states[-1]) for hop, each in zip(hops, entries, strict=True))
            total = sum(further, first)
            states.append(total if own_share is None else total.addcmul(own_share[..., None], states[-1]))
        return torch.stack(torch.broadcast_tensors(*states)).transpose(-2, -3).flatten(-2)

    def _mean_operator(
        self, hops: Sequence[WeightedCandidates], draws: Sequence[Tensor]
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Return the share of a node's own state in its mean, and the share of each hop's candidates."""
        nearest = self.edge_weights(hops[0]) + SIDE_WEIGHT * hops[0].similar + (hops[0].kind == SELF)
        drawn = [nearest * draws[0], *(SIDE_WEIGHT * draw for draw in draws[1:])]
        totals = [hop.row_sums(each) for hop, each in zip(hops, drawn, strict=True)]
        if self.own_candidate:  # Each hop is then a mean of its own.
            parts = [1.0] + [SIDE_WEIGHT] * (len(hops) - 1)
            scales = [
                part / sum(parts) / total.clamp(min=1e-12) for part, total in zip(parts, totals, strict=True)
            ]
            own_share = None
        else:
            own_share = 1 / sum(totals, torch.ones_like(totals[0]))
            scales = [own_share] * len(hops)
        by_hop = zip(hops, drawn, scales, strict=True)
        return own_share, [each * scale.index_select(-1, hop.row) for hop, each, scale in by_hop]

    def mixture(self, states: Tensor, shifts: Tensor | None = None) -> Tensor:
        """Return the convex mixture of the steps' states, which can only smooth."""
        log_weights = self.log_shares + (self.shifts if shifts is None else shifts)
        return torch.tensordot(log_weights.softmax(0), states, 1)


class Departure(nn.Module):
    """What the decoder adds to the mixture of steps, by which it can contrast a node with its neighbours.

    It is a linear map with its own weights for each step, plus a hidden layer. Both read every step's state
    and the node's degree, and both start at 0.

    Attributes:
        log_gain: The log of the factor on the result, which calibration fits.
    """

    log_gain: Tensor

    def __init__(self, steps: int, width: int, hidden: int) -> None:
        super().__init__()
        inputs = (steps + 1) * width + 1
        self.hidden = nn.Linear(inputs, hidden)
        self.weight = nn.Parameter(torch.zeros(inputs + hidden, width))
        self.register_buffer("log_gain", torch.zeros(()))

    def forward(self, states: Tensor, degree: Tensor) -> Tensor:
        """Map [steps + 1, ..., nodes, width] and [nodes] to [..., nodes, width], before the gain."""
        log_degree = degree.log1p()[:, None].expand(*states.shape[1:-1], 1)
        inputs = torch.cat([*states, log_degree], -1)
        of_inputs, of_hidden = self.weight.split([self.hidden.in_features, self.hidden.out_features])
        return inputs @ of_inputs + self.hidden(inputs).relu() @ of_hidden
