"""A graph as GIB sees it: features, labels, and for each hop the neighbours that a node may draw."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_ib.graphs import reading, similarity
from pyro_ib.graphs.evidence import EDGE, FAR, SELF, SIMILAR, Evidence, Likeness, entries
from pyro_ib.graphs.hops import hop_sets
from pyro_ib.nn.sparse import Bundle, Pattern, SparseRows
from pyro_ib.utils import checks

ABSENT, LOOP = -2, -1
"""The places of an edge of weight 0, and of a self-loop, neither of which is a candidate."""


@dataclass(frozen=True, eq=False)
class Candidates(Pattern):
    """One hop's candidates. ``row`` is the node that draws, and ``column`` the node drawn."""

    kind: Tensor
    evidence: Tensor | None
    counted: Tensor | None = None
    """In a minibatch, whether a candidate's node is one that the rates are measured on."""
    weight: Tensor | None = None
    """The weight of the edge, or 0 for a candidate that is none."""
    near: Tensor | None = None
    """1 if the source is among the target's nearest by features."""
    attr: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Origin:
    """The graph that a minibatch was cut from, which stays on the CPU, and each hop's entries in it."""

    graph: "Graph"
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
    """In a minibatch, the nodes that the rates are measured on, which are ``share`` of the whole graph's."""
    share: float = 1.0
    batch: Tensor | None = None
    """Which of the ``graphs`` each node is in."""
    graphs: int = 1
    origin: Origin | None = None
    summary: Any = None
    """What the guide has worked out from the whole graph, for a minibatch that is to be predicted exactly."""

    @property
    def whole(self) -> "Graph":
        """The graph that this one was cut from, or else itself."""
        return self.origin.graph if self.origin else self

    def measured(self) -> Any:
        """Count the nodes that a rate is a mean over."""
        return self.nodes if self.counted is None else self.counted.sum()


@dataclass(frozen=True)
class Preparation:
    """How a network wants its graphs prepared.

    Attributes:
        targets: Checks the labels of so many nodes.
        similar: The nearest nodes by features that join the first hop's candidates.
        with_self: Whether a node is among its own candidates at each hop.
    """

    features: int
    targets: Callable[[Tensor, int], Tensor] = field(compare=False)
    hops: int
    hub_degree: int
    similar: int
    with_self: bool
    with_evidence: bool

    def __post_init__(self) -> None:
        checks.count("in_features", self.features, least=0)
        checks.count("hops", self.hops)
        checks.count("hub_degree", self.hub_degree)
        checks.count("similar", self.similar, least=0)

    def __call__(self, data: Any, like: Tensor) -> Graph:
        """Return ``data`` with its training labels, on the device and in the dtype of ``like``."""
        if isinstance(data, Graph):
            return data
        return self.labelled(data, reading.training_mask(data, reading.node_count(data)), like)

    def labelled(self, data: Any, mask: Tensor, like: Tensor) -> Graph:
        """Return ``data`` with the labels under ``mask``."""
        y = reading.masked_targets(data, mask)
        y = None if y is None else self.targets(y, len(mask)).to(like.device)
        return replace(self.unlabelled(data, like), y=y)

    def unlabelled(self, data: Any, like: Tensor) -> Graph:
        """Return ``data`` with no labels. The work is done again only when the graph changes."""
        nodes = reading.node_count(data)
        return reading.remembered(
            reading.parts(data),
            (replace(self, targets=checks.one_per_row), nodes, like.dtype, like.device),
            lambda: self._build(data, nodes, like.dtype).to(like.device),
        )

    def _build(self, data: Any, nodes: int, dtype: torch.dtype) -> Graph:
        x, edges = reading.feature_rows(data.x, self.features), reading.edge_list(data, nodes)
        links, batch = reading.adjacency(edges, nodes), reading.members(getattr(data, "batch", None), nodes)
        unread = {name: getattr(data, name, None) is not None for name in ("edge_weight", "edge_attr")}
        checks.unused("on this network; a new ib.GIB reads it", **unread)
        first, *farther = hop_sets(links, self.hops, self.hub_degree)
        # A pair's kind is stored as its entry, plus one so that no entry is zero.
        sets, evidence = [first * (EDGE + 1), *(far * (FAR + 1) for far in farther)], None
        if self.with_evidence:
            likeness = reading.remembered([data.x], self.similar, lambda: Likeness.of(x, self.similar))
            evidence = Evidence(links, likeness, self.hub_degree)
            if likeness.nearest is not None:
                extra = reading.marks(likeness.nearest - links).tocoo()
                sets[0] = sets[0] + _within(extra, batch) * (SIMILAR + 1)
            elif x is not None and self.similar:
                warnings.warn(
                    f"a graph of more than {similarity.MOST_SEARCHED:,} nodes gets no similar nodes as "
                    "candidates, because their search is quadratic; similar=0 silences this",
                    stacklevel=2,
                )
        if self.with_self:
            sets = [kinds + sparse.eye_array(nodes) * (SELF + 1) for kinds in sets]
        sets = [sparse.csr_array(kinds).sorted_indices() for kinds in sets]
        numbered = sparse.csr_array(
            (np.arange(sets[0].nnz) + 1, sets[0].indices, sets[0].indptr), links.shape
        )
        return Graph(
            nodes,
            reading.as_features(reading.positions(links, batch) if x is None else x, dtype),
            tuple(_candidates(kinds, evidence, dtype) for kinds in sets),
            torch.tensor(entries(numbered, edges[1], edges[0]) - 1, device="cpu"),
        )


def class_labels(classes: int) -> Callable[[Tensor, int], Tensor]:
    """Return the check of one class for each node."""
    return partial(checks.labels, classes=checks.count("num_classes", classes, least=2))


def _within(pairs: sparse.coo_array, batch: np.ndarray) -> sparse.csr_array:
    same = batch[pairs.row] == batch[pairs.col]
    return sparse.csr_array((pairs.data[same], (pairs.row[same], pairs.col[same])), pairs.shape)


def _candidates(kinds: sparse.csr_array, evidence: Evidence | None, dtype: torch.dtype) -> Candidates:
    pattern, kind = Pattern.of(kinds), kinds.data.astype(np.int8) - 1
    table = None if evidence is None else evidence(pattern.row.numpy(), pattern.column.numpy(), kind)
    return Candidates(
        **vars(pattern),
        kind=torch.tensor(kind, device="cpu"),
        evidence=None if table is None else torch.tensor(table, device="cpu").to(dtype),
    )
