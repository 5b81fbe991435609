"""A graph as GIB sees it: features, labels, and for each hop the neighbours that a node may draw."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_ib import checks
from pyro_ib.graphs import reading, similarity
from pyro_ib.graphs.evidence import EDGE, FAR, SELF, SIMILAR, Evidence, Likeness, entries
from pyro_ib.graphs.hops import hop_sets
from pyro_ib.nn.sparse import Bundle, Pattern, SparseRows


@dataclass(frozen=True, eq=False)
class Candidates(Pattern):
    """One hop's candidates. ``row`` is the node that draws, and ``column`` the node drawn."""

    kind: Tensor
    evidence: Tensor | None
    counted: Tensor | None = None
    """In a minibatch, whether a candidate's node is one that the rates are measured on."""


@dataclass(frozen=True, eq=False)
class Graph(Bundle):
    """A prepared graph. ``y`` holds the labels that may be read, and -1 for the rest."""

    nodes: int
    x: Tensor | SparseRows
    hops: tuple[Candidates, ...]
    places: Tensor
    """Where each of the user's edges is among the first hop's candidates, or -1."""
    y: Tensor | None = None
    counted: Tensor | None = None
    """In a minibatch, the nodes that the rates are measured on, which are ``share`` of the whole graph's."""
    share: float = 1.0

    def measured(self) -> Any:
        """Count the nodes that a rate is a mean over."""
        return self.nodes if self.counted is None else self.counted.sum()


@dataclass(frozen=True)
class Preparation:
    """How a network wants its graphs prepared.

    Attributes:
        similar: The nearest nodes by features that join the first hop's candidates.
        with_self: Whether a node is among its own candidates at each hop.
    """

    features: int
    classes: int
    hops: int
    hub_degree: int
    similar: int
    with_self: bool
    with_evidence: bool

    def __post_init__(self) -> None:
        checks.count("in_features", self.features, least=0)
        checks.count("num_classes", self.classes, least=2)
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
        y = reading.masked_labels(data, mask, self.classes)
        return replace(self.unlabelled(data, like), y=None if y is None else y.to(like.device))

    def unlabelled(self, data: Any, like: Tensor) -> Graph:
        """Return ``data`` with no labels. The work is done again only when the graph changes."""
        nodes = reading.node_count(data)
        return reading.remembered(
            [data.x, data.edge_index],
            (self, nodes, like.dtype, like.device),
            lambda: self._build(data, nodes, like.dtype).to(like.device),
        )

    def _build(self, data: Any, nodes: int, dtype: torch.dtype) -> Graph:
        x, edges = reading.feature_rows(data.x, self.features), reading.edge_list(data, nodes)
        links = reading.adjacency(edges, nodes)
        first, *farther = hop_sets(links, self.hops, self.hub_degree)
        # A pair's kind is stored as its entry, plus one so that no entry is zero.
        sets, evidence = [first * (EDGE + 1), *(far * (FAR + 1) for far in farther)], None
        if self.with_evidence:
            likeness = reading.remembered([data.x], self.similar, lambda: Likeness.of(x, self.similar))
            evidence = Evidence(links, likeness, self.hub_degree)
            if likeness.nearest is not None:
                sets[0] = sets[0] + reading.marks(likeness.nearest - links) * (SIMILAR + 1)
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
            reading.as_features(reading.positions(links) if x is None else x, dtype),
            tuple(_candidates(kinds, evidence, dtype) for kinds in sets),
            torch.tensor(entries(numbered, edges[1], edges[0]) - 1),
        )


def _candidates(kinds: sparse.csr_array, evidence: Evidence | None, dtype: torch.dtype) -> Candidates:
    pattern, kind = Pattern.of(kinds), kinds.data.astype(np.int8) - 1
    table = None if evidence is None else evidence(pattern.row.numpy(), pattern.column.numpy(), kind)
    return Candidates(
        **vars(pattern),
        kind=torch.tensor(kind),
        evidence=None if table is None else torch.tensor(table).to(dtype),
    )
