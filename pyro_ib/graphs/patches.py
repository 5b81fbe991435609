"""A graph, or a batch of graphs, as DGI sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_ib.graphs import reading
from pyro_ib.nn.sparse import Bundle, Pattern, SparseRows
from pyro_ib.utils import checks

Corruption = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""A user's function from ``(x, edge_index)`` to a changed ``(x, edge_index)``."""


@dataclass(frozen=True, eq=False)
class PreparedGraph(Bundle):
    """``links`` holds the entries of A + I, normalised, and row g of ``members`` the nodes of graph g."""

    nodes: int
    x: Tensor | SparseRows
    edge_index: Tensor
    links: SparseRows
    batch: Tensor
    members: Pattern
    edge_weight: Tensor | None
    edge_attr: Tensor | None
    origin: Tensor = field(metadata={"derived": True})
    """For each entry of ``links``, the edge that it stands for, or -1 for a node's own."""
    edge_means: Tensor | None
    """Each node's weighted mean of the features of the edges into it."""
    own: Tensor | None = None
    """In a minibatch, the rows of ``x`` that are its ``nodes``. The others are their surroundings."""
    outer: tuple[SparseRows, ...] = ()
    """In a minibatch that is sampled layer by layer, the links of the layers before the last.

    A layer's targets are the first of its sources.
    """

    @property
    def graphs(self) -> int:
        return len(self.members.row_starts)

    @property
    def sources(self) -> int:
        """The number of rows of ``x``: the ``nodes``, and in a minibatch their surroundings."""
        return len(self.x if isinstance(self.x, Tensor) else self.x.pattern.row_starts)

    def means(self, rows: Tensor) -> Tensor:
        """Average [..., nodes, width] over each graph, to [..., graphs, width]."""
        if self.graphs == 1:
            return rows.mean(-2, keepdim=True)
        shares = 1 / self.members.row_sizes().to(rows)
        return self.members.times(shares[self.members.row], rows)

    def shuffled(self, order: Tensor) -> "PreparedGraph":
        """Return the graph with its dense features taken in ``order``."""
        assert isinstance(self.x, Tensor)
        return replace(self, x=self.x[order])

    def corrupted(self, corruption: Corruption) -> "PreparedGraph":
        """Return the graph as a user's function changes it."""
        assert isinstance(self.x, Tensor)
        x, edge_index = corruption(self.x.clone(), self.edge_index)
        if len(x) != self.sources:
            raise ValueError(
                f"the corruption must keep the graph's {self.sources} nodes, not return {len(x)}"
            )
        if edge_index is self.edge_index:
            return replace(self, x=x)
        if self.edge_values():
            raise ValueError(
                "a corruption that changes the edges cannot be used with edge_weight or edge_attr"
            )
        links, _ = normalised(edge_index.cpu().numpy(), None, len(x), x.dtype)
        if self.own is not None:
            links = _rows_of(links, self.own.cpu())
        return replace(self, x=x, edge_index=edge_index, links=links.to(x.device))

    def nodes_of_other_graphs(self) -> Tensor:
        """Draw another graph for each graph, and for each of its nodes one of that graph's."""
        members, device = self.members, self.batch.device
        offsets = torch.randint(1, self.graphs, (self.graphs,), device=device)
        other = (self.batch + offsets[self.batch]) % self.graphs
        draws = torch.randint(2**31 - 1, (self.nodes,), device=device)
        return members.column[members.row_starts[other] + draws % members.row_sizes()[other]]

    def own_rows(self, rows: Tensor) -> Tensor:
        """Pick the ``nodes`` out of a row for each of the ``sources``."""
        return rows if self.own is None else rows[self.own]

    def edge_values(self) -> dict[str, Tensor]:
        """Return the edges' weights and features, as far as there are any, by PyG's names."""
        values = {"edge_weight": self.edge_weight, "edge_attr": self.edge_attr}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class PatchPreparation:
    """``dense`` is for a user's own encoder or corruption, which takes the features as a plain tensor."""

    features: int
    dense: bool
    edge_features: int
    weighted: bool
    """Whether the encoder takes weights."""
    pooled: bool = False
    """Whether the links take a mean, D⁻¹ (A + I), in place of a GCN's D^-½ (A + I) D^-½."""

    def __call__(self, data: Any, like: Tensor) -> PreparedGraph:
        """Return ``data`` on the device and in the dtype of ``like``. Labels are never read."""
        if isinstance(data, PreparedGraph):
            return data
        nodes = reading.node_count(data)
        return reading.cached(
            reading.parts(data),
            (self, nodes, like.dtype, like.device),
            lambda: self._build(data, nodes, like.dtype).to(like.device),
        )

    def _build(self, data: Any, nodes: int, dtype: torch.dtype) -> PreparedGraph:
        rows = reading.feature_rows(data.x, self.features)
        edges, weights, attr = self._edges(data, nodes, dtype)
        batch = reading.members(getattr(data, "batch", None), nodes)
        if rows is None:
            rows = reading.positions(reading.adjacency(edges, nodes), batch)
        if self.dense and not isinstance(rows, np.ndarray):
            rows = rows.toarray()
        wide = not self.dense and isinstance(rows, np.ndarray) and checks.blurred(torch.tensor(rows), dtype)
        links, origin = normalised(edges, weights, nodes, dtype, self.pooled)
        return PreparedGraph(
            nodes=nodes,
            # The library's encoders centre the features, and until then a large offset needs float64.
            x=reading.as_features(rows, torch.float64 if wide else dtype),
            edge_index=torch.tensor(edges, device="cpu"),
            links=links,
            batch=torch.tensor(batch, device="cpu"),
            members=Pattern.of(sparse.csr_array((np.ones(nodes), (batch, np.arange(nodes))))),
            edge_weight=weights,
            edge_attr=attr,
            origin=origin,
            edge_means=None if attr is None else _edge_means(links, origin, attr),
        )

    def _edges(
        self, data: Any, nodes: int, dtype: torch.dtype
    ) -> tuple[np.ndarray, Tensor | None, Tensor | None]:
        """Return the edges whose weight is not 0, their weights if those are read, and their features."""
        edges = reading.edge_list(data, nodes)
        weights = reading.edge_weights(getattr(data, "edge_weight", None), edges.shape[1])
        attr = reading.edge_rows(getattr(data, "edge_attr", None), edges.shape[1], self.edge_features)
        if attr is not None:
            wide = not self.dense and checks.blurred(attr, dtype)
            attr = attr.detach().to("cpu", torch.float64 if wide else dtype)
        if weights is None:
            return edges, None, attr
        checks.unused("unless your encoder's forward takes it", edge_weight=not self.weighted)
        weights = weights.detach().to("cpu", dtype)
        kept = weights > 0
        return (
            edges[:, kept.numpy()],
            weights[kept] if self.weighted else None,
            None if attr is None else attr[kept],
        )


def _edge_means(links: SparseRows, origin: Tensor, attr: Tensor) -> Tensor:
    """Return each node's mean of the features of the edges into it, weighted as its links are."""
    weights = links.values * (origin >= 0)
    shares = weights / links.pattern.row_sums(weights).clamp(min=1e-30)[links.pattern.row]
    of_links = torch.nn.functional.pad(attr, (0, 0, 0, 1))[origin]  # A node's own link gets the zeros.
    return links.pattern.row_sums(shares * of_links.T).T


def normalised(
    edges: np.ndarray, weights: Tensor | None, nodes: int, dtype: torch.dtype, pooled: bool = False
) -> tuple[SparseRows, Tensor]:
    """Return a GCN layer's matrix, or that of a mean, and each entry's edge. A repeated edge counts once."""
    keys, chosen = reading.distinct(edges, weights, nodes)
    edge_values = np.ones(len(chosen)) if weights is None else weights.numpy()[chosen]
    keys = np.r_[keys, np.arange(nodes) * (nodes + 1)]  # Each node's link to itself.
    order = np.argsort(keys)
    row, column = np.divmod(keys[order], nodes)
    values = np.r_[edge_values, np.ones(nodes)][order]
    origin = np.r_[chosen, np.full(nodes, -1)][order]
    scaling = np.bincount(row, values) ** -0.5
    values = scaling[row] * values * scaling[row if pooled else column]
    pattern = Pattern.of_sorted(torch.from_numpy(row), torch.from_numpy(column), nodes, nodes)
    return SparseRows(pattern, torch.from_numpy(values).to(dtype)), torch.from_numpy(origin)


def _rows_of(links: SparseRows, rows: Tensor) -> SparseRows:
    pattern = links.pattern
    shape = len(pattern.row_starts), len(pattern.column_starts)
    matrix = sparse.csr_array((links.values.numpy(), (pattern.row.numpy(), pattern.column.numpy())), shape)
    chosen = matrix[rows.numpy()]
    return SparseRows(Pattern.of(chosen), torch.from_numpy(chosen.data))
