"""How alike the two ends of each candidate are, and what that says of a graph. No label is read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyro_ib.nn.sparse import SparseRows, column_moments
from pyro_ib.utils.rng import fixed_noise

PSEUDO = 20
"""A graph's means lean on the training graph's by this many nodes or edges, which steadies small graphs."""


def unit(rows: Tensor) -> Tensor:
    return rows * (rows.square().sum(-1, keepdim=True) + 1e-8).rsqrt()


def likeness(rows: Tensor, hops: Any, weights: Tensor) -> list[Tensor]:
    """Return three cosines for each hop, [..., 3, candidates], from rows of length 1.

    They are between the two ends, between each end and the other's company, and between the two
    companies. A node's company is itself and its neighbours, without the other end.
    """
    company, found = rows + hops[0].times(weights, rows), []
    size, own = company.square().sum(-1), (company * rows).sum(-1)
    for hop in hops:
        w = weights if hop is hops[0] else hop.weight
        ends, near, far, both = (
            hop.dots(a, b) for a, b in ((rows, rows), (company, rows), (rows, company), (company, company))
        )
        target, source = (
            (size.index_select(-1, end) - 2 * w * dots + w * w).clamp(min=0.1).rsqrt()
            for end, dots in ((hop.row, near), (hop.column, far))
        )
        both = both - w * (own.index_select(-1, hop.row) + own.index_select(-1, hop.column)) + w * w * ends
        found.append(
            torch.stack([ends, ((near - w) * target + (far - w) * source) / 2, both * target * source], -2)
        )
    return found


class Sums(NamedTuple):
    """Each graph's weighted sum of some values, [graphs, ...], and the sum of the weights."""

    total: Tensor
    weight: Tensor

    @classmethod
    def of(cls, values: Tensor, owner: Tensor, graphs: int, weights: Tensor | None = None) -> "Sums":
        weights = values.new_ones(len(owner)) if weights is None else weights
        weights = weights.view(-1, *[1] * (values.ndim - 1))
        return cls(
            *(
                each.new_zeros(graphs, *each.shape[1:]).index_add(0, owner, each)
                for each in (values * weights, weights)
            )
        )

    def means(self, usual: Tensor | float = 0.0) -> Tensor:
        return (self.total + PSEUDO * usual) / (self.weight + PSEUDO)

    def overall(self) -> Tensor:
        return self.total.sum(0) / self.weight.sum().clamp(min=1e-9)

    def to(self, device: torch.device) -> "Sums":
        return Sums(self.total.to(device), self.weight.to(device))


class Usual(nn.Module):
    """Figures as they were in the last steps of training, like the statistics of a batch norm."""

    values: Tensor
    seen: Tensor

    def __init__(self, *start: float) -> None:
        super().__init__()
        self.register_buffer("values", torch.tensor(start))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, now: Any) -> Tensor:
        """Take in what ``now()`` returns, if this is training."""
        if self.training:
            with torch.no_grad():
                self.values.lerp_(now(), 1 - 0.5 * self.seen)
                self.seen.fill_(1)
        return self.values.clone()


class Standardised(nn.Module):
    """Likeness in units of its spread over the training graph's edges."""

    def __init__(self) -> None:
        super().__init__()
        self.usual = Usual(0.0, 0.0, 0.0, 1.0, 1.0, 1.0)

    def forward(self, cosines: list[Tensor], weights: Tensor) -> list[Tensor]:
        def moments() -> Tensor:
            values, shares = (
                cosines[0].reshape(-1, 3, len(weights)) if len(weights) else cosines[0].new_zeros(1, 3, 0),
                weights / weights.sum().clamp(min=1e-9),
            )
            mean = (values @ shares).mean(0)
            return torch.cat([mean, (((values - mean[:, None]).square() @ shares).mean(0) + 1e-4).sqrt()])

        mean, spread = self.usual(moments)[:, None].chunk(2)
        return [(each - mean) / spread for each in cosines]


class Topics(nn.Module):
    """Projects features on the leading directions of the training features: a random few until ``adapt``."""

    centre: Tensor
    rarity: Tensor
    basis: Tensor

    def __init__(self, inputs: int, topics: int) -> None:
        super().__init__()
        noise = fixed_noise(inputs, topics) / topics**0.5
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("rarity", torch.ones(inputs))
        self.register_buffer("basis", noise if inputs > topics else torch.eye(inputs))
        self.register_buffer("offset", torch.zeros(self.basis.shape[1]))

    def forward(self, x: Tensor | SparseRows) -> Tensor:
        like = x if isinstance(x, Tensor) else x.values
        centre, rarity, basis, offset = (each.to(like) for each in self.buffers())
        if isinstance(x, Tensor):
            return unit((x - centre) * rarity) @ basis - offset
        values, shift = x.values * rarity[x.pattern.column], centre * rarity
        squares = x.pattern.row_sums(values * (values - 2 * shift[x.pattern.column])) + shift.square().sum()
        return (x.pattern.times(values, basis) - shift @ basis) * (
            squares[:, None].clamp(min=0) + 1e-8
        ).rsqrt() - offset

    def adapt(self, x: Tensor | SparseRows, directions: Any) -> None:
        """Weigh counts by their rarity, standardise measurements, and take ``directions`` of the result."""
        if isinstance(x, Tensor):
            mean, variance = column_moments(x)
            self.centre.copy_(mean)
            self.rarity.copy_(variance.rsqrt().where(variance > 0, 0))
        else:
            counts = x.pattern.column.bincount(minlength=len(self.rarity))
            rarity = ((1 + len(x.pattern.row_starts)) / (1 + counts)).log()
            self.rarity.copy_(rarity / x.values.abs().mean().nan_to_num(1))
        self.basis.copy_(torch.from_numpy(directions))
        self.get_buffer("offset").zero_().copy_(self(x).mean(0))
