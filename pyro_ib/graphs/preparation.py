"""From a user's ``Data`` to the candidates of each hop. Nothing here is learnt, and no label is read."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_ib.graphs import reading
from pyro_ib.graphs.candidates import (
    ALWAYS,
    EDGE,
    FAR,
    NEVER,
    SELF,
    SIMILAR,
    Candidates,
    Graph,
    WeightedCandidates,
    WeightedGraph,
    candidate_set,
)
from pyro_ib.graphs.hetero import HeteroLayout
from pyro_ib.graphs.hops import hop_sets
from pyro_ib.graphs.nearest import nearest_pairs
from pyro_ib.nn.sparse import SparseRows
from pyro_ib.utils import checks


@dataclass(frozen=True)
class Preparation:
    """Prepares graphs whose candidates are the nodes within ``hops`` edges, with no weights.

    Attributes:
        features: The width of ``x``, or 0 for a graph without features.
        targets: Checks the labels of so many nodes.
        with_self: Whether a node is among its own candidates at each hop.
        layout: The types of a ``HeteroData``, if the network is for one.
    """

    features: int
    targets: Callable[[Tensor, int], Tensor] = field(compare=False)
    hops: int
    hub_degree: int
    with_self: bool
    layout: HeteroLayout | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        checks.count("in_features", self.features, least=0)
        checks.count("hops", self.hops)
        checks.count("hub_degree", self.hub_degree)

    def __call__(self, data: Any, like: Tensor) -> Graph:
        """Return ``data`` with its training labels, on the device and in the dtype of ``like``."""
        if isinstance(data, Graph):
            return data
        data = self.homogeneous(data)
        return self.labelled(data, reading.training_mask(data, reading.node_count(data)), like)

    def homogeneous(self, data: Any) -> Any:
        """Return a user's graph as a ``Data``."""
        if self.layout is None or isinstance(data, Graph) or hasattr(data, "labelled_nodes"):
            return data
        if not hasattr(data, "edge_types"):
            raise TypeError(f"this pair was built for a HeteroData, not {type(data).__name__}")
        return self.layout.joined(data)

    def labelled(self, data: Any, mask: Tensor, like: Tensor) -> Graph:
        """Return ``data`` with the labels under ``mask``."""
        y = reading.masked_targets(data, mask)
        if y is not None:
            y = self.targets(y, len(mask)).to(like.device)
        return replace(self.unlabelled(data, like), y=y)

    def unlabelled(self, data: Any, like: Tensor) -> Graph:
        """Return ``data`` with no labels. The work is done again only when the graph changes."""
        nodes = reading.node_count(data)
        settings = replace(self, targets=checks.one_per_row)  # The cache must not keep the pair alive.
        return reading.cached(
            reading.parts(data),
            (settings, nodes, like.dtype, like.device),
            lambda: self.build(data, nodes, like.dtype).to(like.device),
        )

    def differentiable(self, data: Any, like: Tensor) -> Graph:
        """Return ``data`` with no labels, and with the gradient of its features."""
        if getattr(data, "edge_weight", None) is not None:
            raise ValueError("this network reads no edge weights, so it has no gradient in them; ib.GIB does")
        return self.tracking_features(self.unlabelled(data, like), data, like)

    def tracking_features(self, graph: Graph, data: Any, like: Tensor) -> Graph:
        """Return the graph with the user's own tensor of features, if a gradient is wanted for that."""
        if self.features and getattr(data.x, "requires_grad", False):
            dtype = graph.x.dtype if isinstance(graph.x, Tensor) else graph.x.values.dtype
            return replace(graph, x=data.x.to_dense().to(like.device, dtype))
        return graph

    def build(self, data: Any, nodes: int, dtype: torch.dtype) -> Graph:
        """Do the work of ``unlabelled``, on the CPU."""
        unread = {name: getattr(data, name, None) is not None for name in ("edge_weight", "edge_attr")}
        checks.unused("on this network; a new ib.GIB reads it", **unread)
        edges = reading.edge_list(data, nodes)
        links = reading.adjacency(edges, nodes)
        rows = reading.feature_rows(data.x, self.features)
        if rows is None:
            rows = reading.positions(links, reading.members(getattr(data, "batch", None), nodes))

        pairs, is_loop = edge_pairs(edges, nodes)
        first, places = self.candidates(nodes, {EDGE: pairs})
        of_edges = torch.full(is_loop.shape, NEVER, device="cpu").masked_scatter_(~is_loop, places[EDGE])
        if self.with_self:
            of_edges[is_loop] = places[SELF][edges[0, is_loop.numpy()]]
        return Graph(nodes, reading.as_features(rows, dtype), (first, *self.further_hops(links)), of_edges)

    def candidates(self, nodes: int, pairs: dict[int, Tensor]) -> tuple[Candidates, dict[int, Tensor]]:
        """Return ``candidate_set``, with each node itself if this network asks for that."""
        if self.with_self:
            pairs = pairs | {SELF: torch.arange(nodes, device="cpu") * (nodes + 1)}
        return candidate_set(nodes, pairs)

    def further_hops(self, links: sparse.csr_array) -> list[Candidates]:
        """Return the candidates of every hop but the first."""
        further = hop_sets(links, self.hops, self.hub_degree)[1:]
        return [self.candidates(links.shape[0], {FAR: matrix_pairs(each)})[0] for each in further]


@dataclass(frozen=True)
class Edges:
    """A user's edges, checked and on the CPU."""

    index: np.ndarray
    weight: Tensor
    attr: Tensor | None

    def chosen(self, mask: Tensor) -> "Edges":
        """Return some of the edges, without gradients."""
        attr = None if self.attr is None else self.attr[mask].detach()
        return Edges(self.index[:, mask.numpy()], self.weight[mask].detach(), attr)

    def with_absent(self, pairs: np.ndarray) -> "Edges":
        """Return these edges and then ``pairs``, which get a weight of 0 and the mean features."""
        count, attr = pairs.shape[1], self.attr
        if attr is not None:
            attr = torch.cat([attr, attr.mean(0).nan_to_num().expand(count, -1)])
        return Edges(np.c_[self.index, pairs], torch.nn.functional.pad(self.weight, (0, count)), attr)


@dataclass(frozen=True)
class WeightedPreparation(Preparation):
    """Adds the edges' weights and features, and each node's most similar nodes.

    All else that the network reads off a graph is a torch function of ``x`` and of the weights.

    Attributes:
        similar: How many of the nearest nodes by features join the first hop's candidates.
        edge_features: The width of ``edge_attr``, or 0 if that is not read.
    """

    similar: int
    edge_features: int

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count("similar", self.similar, least=0)
        checks.count("edge_features", self.edge_features, least=0)

    def __call__(self, data: Any, like: Tensor) -> WeightedGraph:
        return cast(WeightedGraph, super().__call__(data, like))

    def build(self, data: Any, nodes: int, dtype: torch.dtype) -> WeightedGraph:
        edges = self._edges(data, nodes, dtype)
        present = edges.weight > 0
        graph = self._graph(data, nodes, edges.chosen(present))
        places = torch.full(present.shape, NEVER, device="cpu").masked_scatter_(present, graph.places)
        return replace(graph, places=places)

    def differentiable(self, data: Any, like: Tensor, absent: np.ndarray | None = None) -> Graph:
        """Return a graph that keeps its edges of weight 0, and the gradients of its features and weights.

        Args:
            absent: Further edges of weight 0, [2, pairs], which come last in ``places``.
        """
        nodes = reading.node_count(data)
        edges = self._edges(data, nodes, like.dtype)
        if absent is not None:
            edges = edges.with_absent(absent)
        return self.tracking_features(self._graph(data, nodes, edges).to(like.device), data, like)

    def _edges(self, data: Any, nodes: int, dtype: torch.dtype) -> Edges:
        index = reading.edge_list(data, nodes)
        weight = reading.edge_weights(getattr(data, "edge_weight", None), index.shape[1])
        if weight is None:
            weight = torch.ones(index.shape[1], device="cpu")
        attr = reading.edge_rows(getattr(data, "edge_attr", None), index.shape[1], self.edge_features)
        if attr is not None:
            attr = attr.to("cpu", torch.float64 if checks.blurred(attr, dtype) else dtype)
        return Edges(index, weight.to("cpu", dtype), attr)

    def _graph(self, data: Any, nodes: int, edges: Edges) -> WeightedGraph:
        dtype = edges.weight.dtype
        given_batch = getattr(data, "batch", None)
        batch = reading.members(given_batch, nodes)
        x, similar = reading.cached(
            [data.x, given_batch],
            (self.features, self.similar, nodes, dtype),
            lambda: self._features_and_similar_pairs(data.x, batch, dtype),
        )

        further: list[Candidates] = []
        if x is None or self.hops > 1:
            links = reading.adjacency(edges.index[:, (edges.weight > 0).numpy()], nodes)
            further = self.further_hops(links)
            if x is None:
                x = reading.as_features(reading.positions(links, batch), dtype)

        first, places = self._first_hop(nodes, edges, similar)
        hops = (first, *(_without_edges(hop, dtype) for hop in further))
        graphs = int(batch.max()) + 1
        return WeightedGraph(nodes, x, hops, places, batch=torch.tensor(batch, device="cpu"), graphs=graphs)

    def _features_and_similar_pairs(
        self, x: Any, batch: np.ndarray, dtype: torch.dtype
    ) -> tuple[Tensor | SparseRows | None, Tensor]:
        rows = reading.feature_rows(x, self.features)
        if rows is None:
            return None, torch.zeros(0, dtype=torch.long, device="cpu")
        similar = torch.from_numpy(nearest_pairs(rows, batch, self.similar))
        return reading.as_features(rows, reading.precision(rows, dtype)), similar

    def _first_hop(self, nodes: int, edges: Edges, similar: Tensor) -> tuple[WeightedCandidates, Tensor]:
        """Return the candidates, and each edge's place among them.

        Of repeated edges, the greatest weight counts, and the mean of their features.
        """
        pairs, is_loop = edge_pairs(edges.index, nodes)
        plain, places = self.candidates(nodes, {SIMILAR: similar, EDGE: pairs})
        linked, zeros = places[EDGE], edges.weight.new_zeros(len(plain))
        # Starting below 0 keeps the whole gradient of a weight of 0, which a tie would halve.
        weight = zeros.index_fill(0, linked, -1).scatter_reduce(0, linked, edges.weight[~is_loop], "amax")
        attr = None
        if edges.attr is not None:
            sums = edges.attr.new_zeros(len(plain), self.edge_features).index_add(
                0, linked, edges.attr[~is_loop]
            )
            attr = sums / linked.bincount(minlength=len(plain)).clamp(min=1)[:, None]
        is_similar = zeros.index_fill(0, places[SIMILAR], 1)
        hop = WeightedCandidates(**vars(plain), weight=weight, similar=is_similar, edge_attr=attr)
        return hop, torch.full(is_loop.shape, ALWAYS, device="cpu").masked_scatter_(~is_loop, linked)


def edge_pairs(edges: np.ndarray, nodes: int) -> tuple[Tensor, Tensor]:
    """Return ``target * nodes + source`` of each edge that is no self-loop, and which edges are."""
    source, target = torch.tensor(edges, device="cpu")
    is_loop = source == target
    return (target * nodes + source)[~is_loop], is_loop


def matrix_pairs(matrix: sparse.csr_array) -> Tensor:
    """Return ``row * nodes + column`` of each entry of a square matrix."""
    entries = matrix.tocoo()
    return torch.from_numpy(entries.row.astype(np.int64) * matrix.shape[0] + entries.col)


def _without_edges(hop: Candidates, dtype: torch.dtype) -> WeightedCandidates:
    zeros = torch.zeros(len(hop), dtype=dtype, device="cpu")
    return WeightedCandidates(**vars(hop), weight=zeros, similar=zeros)
