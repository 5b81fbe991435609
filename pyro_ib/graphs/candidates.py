"""A graph as a Graph IB sees it: features, labels, and for each hop the neighbours that a node may draw."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from pyro_ib.nn.sparse import Bundle, Pattern, SparseRows

KINDS = ("self", "edge", "similar", "far")
"""Why a node is a candidate: it is the node itself, a neighbour, a node with similar features, or further."""
SELF, EDGE, SIMILAR, FAR = range(len(KINDS))
NEVER, ALWAYS = -2, -1
"""The places of a user's edge that is no candidate, because it is never kept or always kept."""


@dataclass(frozen=True, eq=False)
class Candidates(Pattern):
    """One hop's candidates. ``row`` is the node that draws, and ``column`` the node drawn."""

    kind: Tensor
    counted: Tensor | None = None
    """In a minibatch, whether a candidate's node is one that the rates are measured on."""

    def measured(self) -> Tensor | int:
        """Count the candidates that a rate is measured on."""
        return len(self) if self.counted is None else self.counted.sum()

    def cut(self, entries: Tensor, pattern: Pattern, counted: Tensor) -> Self:
        """Return some of the candidates, whose nodes are numbered as in ``pattern``."""
        structure = vars(pattern)
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in structure}
        picked = {name: value[entries] for name, value in values.items() if value is not None}
        return replace(self, **(picked | structure | {"counted": counted}))


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightedCandidates(Candidates):
    """Candidates with what the user's graph says about each."""

    weight: Tensor
    """The weight of the edge, or 0 for a candidate that is none."""
    similar: Tensor
    """1 if the source is among the target's nearest nodes by features, and otherwise 0."""
    edge_attr: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Origin:
    """The graph that a minibatch was cut from, which stays on the CPU, and each hop's entries in it."""

    graph: Any
    entries: list[Tensor]


@dataclass(frozen=True, eq=False)
class Graph(Bundle):
    """A prepared graph. ``y`` holds the labels that may be read, and -1 or NaN for the rest."""

    nodes: int
    x: Tensor | SparseRows
    hops: tuple[Candidates, ...]
    places: Tensor
    """Where each of the user's edges is among the first hop's candidates."""
    y: Tensor | None = None
    counted: Tensor | None = None
    """In a minibatch, the nodes that the rates are measured on."""
    origin: Origin | None = None
    share: float = 1.0
    """The share of the whole graph's nodes that are counted."""

    @property
    def whole(self) -> Self:
        """The graph that this one was cut from, or else itself."""
        return self.origin.graph if self.origin else self

    def measured(self) -> Tensor | int:
        """Count the nodes that a rate is a mean over."""
        return self.nodes if self.counted is None else self.counted.sum()

    def of_nodes(self, nodes: Tensor) -> Self:
        """Return a copy in which what a subclass holds for each node is cut to ``nodes``."""
        return self

    def by_edge(self, values: Tensor) -> Tensor:
        """Return the first hop's probabilities, or draws, in the order of the user's ``edge_index``."""
        never_and_always = torch.arange(2, dtype=values.dtype, device=values.device)
        return torch.cat([values, never_and_always])[self.places]


@dataclass(frozen=True, eq=False)
class Discount(Bundle):
    """How far the gate's scores are discounted, for each graph of a batch."""

    feature_weight: Tensor
    """The factor on all that is read from the nodes' features."""
    penalty: Tensor
    """The log-odds that every edge loses."""
    ceiling: Tensor
    """The factor on every edge's probability."""


@dataclass(frozen=True, eq=False)
class Summary(Bundle):
    """What a minibatch must be told of its whole graph, if it is to be predicted as that would be."""

    mean_codes: Tensor
    discount: Discount | None


@dataclass(frozen=True, eq=False)
class WeightedGraph(Graph):
    """The default GIB's graph, which may be a batch of several."""

    hops: tuple[WeightedCandidates, ...]
    _: KW_ONLY
    batch: Tensor
    """Which of the ``graphs`` each node is in."""
    graphs: int
    summary: Summary | None = None

    def of_nodes(self, nodes: Tensor) -> Self:
        return replace(self, batch=self.batch[nodes])


def candidate_set(nodes: int, pairs: Mapping[int, Tensor]) -> tuple[Candidates, dict[int, Tensor]]:
    """Merge lists of pairs into one set of candidates.

    Args:
        nodes: The number of nodes.
        pairs: For each kind, its pairs as ``target * nodes + source``. A pair of two kinds takes the later.

    Returns:
        The candidates, and for each kind the place of each of its pairs among them.
    """
    keys, inverse = torch.cat(list(pairs.values())).unique(return_inverse=True)
    places = dict(zip(pairs, inverse.split([len(each) for each in pairs.values()]), strict=True))
    kinds = torch.zeros(len(keys), dtype=torch.int8, device="cpu")
    for kind, listed in places.items():
        kinds[listed] = kind
    pattern = Pattern.of_sorted(keys // nodes, keys % nodes, nodes, nodes)
    return Candidates(**vars(pattern), kind=kinds), places
