"""A graph as the default GIB sees it: weighted edges and similar nodes, with nothing worked out from them.

All that the network reads off a graph is then a torch function of ``x`` and of the weights.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_ib.graphs import reading
from pyro_ib.graphs.candidates import ABSENT, LOOP, Candidates, Graph, Preparation
from pyro_ib.graphs.evidence import EDGE, FAR, SELF, SIMILAR
from pyro_ib.graphs.hops import hop_sets
from pyro_ib.graphs.nearest import nearest_pairs
from pyro_ib.nn.sparse import Pattern


@dataclass(frozen=True)
class LinkPreparation(Preparation):
    """``edge_features`` is the width of ``edge_attr``, or 0 if that is not read."""

    edge_features: int = 0

    def _build(self, data: Any, nodes: int, dtype: torch.dtype) -> Graph:
        edges, weights, attr = self._edges(data, nodes, dtype)
        present = (weights > 0).numpy()
        graph = self._linked(
            data,
            nodes,
            edges[:, present],
            weights[present].detach(),
            attr if attr is None else attr[present].detach(),
        )
        return replace(
            graph,
            places=torch.full([len(present)], ABSENT, device="cpu").index_put_((weights > 0,), graph.places),
        )

    def differentiable(self, data: Any, like: Tensor, pairs: np.ndarray | None = None) -> Graph:
        """Return a graph that keeps its edges of weight 0, and the gradients of its features and weights.

        Args:
            pairs: Further edges of weight 0, [2, pairs], which come last in ``places``.
        """
        nodes = reading.node_count(data)
        edges, weights, attr = self._edges(data, nodes, like.dtype)
        if pairs is not None:
            edges, weights = np.c_[edges, pairs], torch.nn.functional.pad(weights, (0, pairs.shape[1]))
            attr = (
                None
                if attr is None
                else torch.cat([attr, attr.mean(0).nan_to_num().expand(pairs.shape[1], -1)])
            )
        graph = self._linked(data, nodes, edges, weights, attr)
        tracked = getattr(data.x, "requires_grad", False) and self.features
        return (replace(graph, x=data.x.to_dense().to(like.dtype)) if tracked else graph).to(like.device)

    def _edges(self, data: Any, nodes: int, dtype: torch.dtype) -> tuple[np.ndarray, Tensor, Tensor | None]:
        edges = reading.edge_list(data, nodes)
        weights = reading.edge_weights(getattr(data, "edge_weight", None), edges.shape[1])
        attr = reading.edge_rows(getattr(data, "edge_attr", None), edges.shape[1], self.edge_features)
        weights = torch.ones(edges.shape[1], device="cpu") if weights is None else weights
        return edges, weights.to("cpu", dtype), None if attr is None else attr.to("cpu", dtype)

    def _linked(
        self, data: Any, nodes: int, edges: np.ndarray, weights: Tensor, attr: Tensor | None
    ) -> Graph:
        given, dtype = getattr(data, "batch", None), weights.dtype
        batch = reading.members(given, nodes)

        def from_features() -> tuple[Any, np.ndarray]:
            x = reading.feature_rows(data.x, self.features)
            if x is None:
                return None, np.zeros(0, np.int64)
            return reading.as_features(x, dtype), nearest_pairs(x, batch, self.similar)

        x, near = reading.remembered(
            [data.x, given], (self.features, self.similar, nodes, dtype), from_features
        )
        farther = []
        if x is None or self.hops > 1:
            links = reading.adjacency(edges[:, (weights > 0).numpy()], nodes)
            x = reading.as_features(reading.positions(links, batch), dtype) if x is None else x
            far = (each.tocoo() for each in hop_sets(links, self.hops, self.hub_degree)[1:])
            farther = [each.row.astype(np.int64) * nodes + each.col for each in far]

        proper = torch.tensor(edges[0] != edges[1], device="cpu")
        linked = torch.tensor(edges[1] * nodes + edges[0], device="cpu")[proper]
        first, places = self._candidates(
            nodes, dtype, {SIMILAR: torch.tensor(near, device="cpu"), EDGE: linked}
        )
        # Of repeated edges, the greatest weight counts, and the mean of their features.
        own, none = places[EDGE], first.weight
        assert none is not None
        if attr is not None:
            attr = attr.new_zeros(len(none), attr.shape[1]).index_add(0, own, attr[proper])
            attr = attr / own.bincount(minlength=len(none)).clamp(min=1)[:, None]
        # Starting below 0 keeps the whole gradient of a weight of 0, which a tie would halve.
        weight = none.index_fill(0, own, -1).scatter_reduce(0, own, weights[proper], "amax")
        first = replace(first, weight=weight, near=none.index_fill(0, places[SIMILAR], 1), attr=attr)
        hops = (
            first,
            *(self._candidates(nodes, dtype, {FAR: torch.tensor(far, device="cpu")})[0] for far in farther),
        )
        own = torch.full(proper.shape, LOOP, device="cpu").masked_scatter_(proper, own)
        return Graph(
            nodes, x, hops, own, batch=torch.tensor(batch, device="cpu"), graphs=int(batch.max()) + 1
        )

    def _candidates(
        self, nodes: int, dtype: torch.dtype, kinds: dict[int, Tensor]
    ) -> tuple[Candidates, dict[int, Tensor]]:
        """Return a candidate for each ``target * nodes + source``, of its last kind, and their places."""
        kinds = kinds | ({SELF: torch.arange(nodes, device="cpu") * (nodes + 1)} if self.with_self else {})
        keys, inverse = torch.cat(list(kinds.values())).unique(return_inverse=True)
        places = dict(zip(kinds, inverse.split([len(each) for each in kinds.values()]), strict=True))
        kind, none = (
            torch.zeros(len(keys), dtype=torch.int8, device="cpu"),
            torch.zeros(len(keys), dtype=dtype, device="cpu"),
        )
        for number, listed in places.items():
            kind[listed] = number
        pattern = Pattern.of_sorted(keys // nodes, keys % nodes, nodes, nodes)
        return Candidates(**vars(pattern), kind=kind, evidence=None, weight=none, near=none), places
