"""Evidence about each candidate pair, from which the default GIB learns whom to trust.

Likeness is calibrated on the graph itself, without labels. Edges in triangles are hard to come by
at random, so they show what a sound edge looks like; all pairs show what a stray one looks like.
Where the two look the same, as under heavy feature noise, likeness counts for nothing.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pyro_ib.graphs import similarity
from pyro_ib.graphs.hops import in_triangles
from pyro_ib.graphs.similarity import Rows

COLUMNS = {
    "edge": 3.0,
    "similar": -3.3,
    "far": -2.0,
    "cosine": 0.6,
    "topic": 1.4,
    "triangle": 1.8,
    "doubt": -3.8,
    "degree": -0.9,
    "company": -0.8,
}
"""Each kind of evidence, and the weight in log-odds that training starts from."""
KINDS = ("self", "edge", "similar", "far")
SELF, EDGE, SIMILAR, FAR = range(4)


@dataclass(frozen=True)
class Likeness:
    """What the features alone say: two ways to compare nodes, and each node's nearest."""

    views: tuple[Rows, ...]
    nearest: sparse.csr_array | None

    @classmethod
    def of(cls, x: Rows | None, similar: int) -> "Likeness":
        if x is None:
            return cls((), None)
        rows, nodes = similarity.unit_rows(x), x.shape[0]
        if nodes > similarity.MOST_SEARCHED:
            return cls((rows, similarity.topics(rows, sparse.csr_array((nodes, nodes)))), None)
        few, many = similarity.nearest(rows, [similar, similarity.SMOOTHED_OVER])
        return cls((rows, similarity.topics(rows, many)), few)


class Evidence:
    """Calibrates on a graph's edges, and then describes any pairs of its nodes."""

    def __init__(self, links: sparse.csr_array, likeness: Likeness, hub_degree: int) -> None:
        self.views, self.triangles = likeness.views, in_triangles(links, hub_degree)
        degree = np.diff(links.indptr)
        self.log_degree = np.log(np.maximum(degree, 1) / 4)
        target, source = np.repeat(np.arange(len(degree)), degree), links.indices
        # Every edge counts a little as sound, for graphs with few triangles.
        weights = entries(self.triangles, target, source) + 20 / max(links.nnz, 1)
        self.centres, self.gains, self.doubt = np.zeros(2), np.zeros(2), 0.0
        total = np.zeros(links.nnz)
        for index, rows in enumerate(self.views if links.nnz else ()):
            values = similarity.cosines(rows, target, source)
            centre = np.average(values, weights=weights)
            spread = np.sqrt(np.average((values - centre) ** 2, weights=weights)) + 1e-3
            telling = np.clip(centre / spread / 0.7, 0, 1) ** 2
            self.centres[index], self.gains[index] = centre, telling / spread
            self.doubt += telling * np.clip(0.85 - values.mean() / max(centre, 1e-6), 0, 0.2) / 0.4
            total += (values - centre) * self.gains[index] / 2
        self.company = np.bincount(target, total, len(degree)) / (degree + 1)

    def __call__(self, target: np.ndarray, source: np.ndarray, kind: np.ndarray) -> np.ndarray:
        """Return [pairs, columns]."""
        scores = np.zeros((2, len(kind)))
        for index, rows in enumerate(self.views):
            scores[index] = (similarity.cosines(rows, target, source) - self.centres[index]) * self.gains[
                index
            ]
        cosine, topic = scores.clip(-3, 3)
        linked, similar = (kind == EDGE) | (kind == FAR), kind == SIMILAR
        columns = {
            "edge": kind == EDGE,
            "similar": similar,
            "far": kind == FAR,
            "cosine": linked * cosine,
            "topic": linked * topic,
            "triangle": entries(self.triangles, target, source),
            "doubt": linked * self.doubt,
            "degree": linked * self.log_degree[target],
            "company": similar * self.company[target],
        }
        return np.stack([columns[name] for name in COLUMNS], 1, dtype=np.float32)


def entries(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the matrix's value at each (row, column)."""
    return matrix[rows.copy(), columns.copy()] if len(rows) else np.zeros(0, matrix.dtype)
