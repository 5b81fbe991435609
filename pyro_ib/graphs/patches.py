"""A graph, or a batch of graphs, as DGI sees it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_ib import checks
from pyro_ib.graphs import reading
from pyro_ib.nn.sparse import Bundle, Pattern, SparseRows


@dataclass(frozen=True, eq=False)
class Patches(Bundle):
    """``links`` holds the entries of D^-½ (A + I) D^-½, and row g of ``members`` the nodes of graph g."""

    nodes: int
    x: Tensor | SparseRows
    edge_index: Tensor
    links: SparseRows
    batch: Tensor
    members: Pattern
    own: Tensor | None = None
    """In a minibatch, the rows of ``x`` that are its ``nodes``. The others are their surroundings."""

    def kept(self, rows: Tensor) -> Tensor:
        return rows if self.own is None else rows[self.own]


@dataclass(frozen=True)
class PatchPreparation:
    """``dense`` is for a user's own encoder or corruption, which takes the features as a plain tensor."""

    features: int
    dense: bool

    def __call__(self, data: Any, like: Tensor) -> Patches:
        """Return ``data`` on the device and in the dtype of ``like``. Labels are never read."""
        if isinstance(data, Patches):
            return data
        nodes = reading.node_count(data)
        return reading.remembered(
            [data.x, data.edge_index, getattr(data, "batch", None)],
            (self, nodes, like.dtype, like.device),
            lambda: self._build(data, nodes, like.dtype).to(like.device),
        )

    def _build(self, data: Any, nodes: int, dtype: torch.dtype) -> Patches:
        x, edges = reading.feature_rows(data.x, self.features), reading.edge_list(data, nodes)
        x = reading.positions(reading.adjacency(edges, nodes)) if x is None else x
        x = x.toarray() if self.dense and not isinstance(x, np.ndarray) else x
        batch = np.zeros(nodes, np.int64)
        if getattr(data, "batch", None) is not None:
            given = checks.tensor("batch", data.batch).cpu().numpy()
            if given.shape != (nodes,):
                raise ValueError(
                    f"batch must name each node's graph, with shape [{nodes}], not {list(given.shape)}"
                )
            batch = np.unique(given, return_inverse=True)[1]
        members = Pattern.of(sparse.csr_array((np.ones(nodes), (batch, np.arange(nodes)))))
        links = normalised(edges, nodes, dtype)
        return Patches(
            nodes, reading.as_features(x, dtype), torch.tensor(edges), links, torch.tensor(batch), members
        )


def normalised(edges: np.ndarray, nodes: int, dtype: torch.dtype) -> SparseRows:
    """Return the matrix that a GCN layer multiplies by. A repeated edge counts once."""
    links = reading.adjacency(edges, nodes) + sparse.eye_array(nodes, format="csr")
    scaling = sparse.diags_array(links.sum(1) ** -0.5)
    matrix = sparse.csr_array(scaling @ links @ scaling).sorted_indices()
    return SparseRows(Pattern.of(matrix), torch.tensor(matrix.data, dtype=dtype))
