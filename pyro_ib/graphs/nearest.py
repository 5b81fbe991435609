"""Each node's nearest nodes by features, within its own graph, in about linear time."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from sklearn.preprocessing import normalize

from pyro_ib.graphs.reading import SPARSE_BELOW, Rows

COMPONENTS = 32
EXACT_UP_TO = 5000
"""In a larger graph the search is approximate, and the more so the larger it is."""


def unit_rows(x: Rows) -> Rows:
    """Weigh sparse columns by rarity or standardise dense ones, and give each row length 1."""
    if isinstance(x, np.ndarray):
        x = x.astype(np.float64)
        std = x.std(0)
        return normalize((x - x.mean(0)) / np.where(std > 0, std, 1)).astype(np.float32)
    rarity = np.log((1 + x.shape[0]) / (1 + np.bincount(x.indices, minlength=x.shape[1])))
    return sparse.csr_array(normalize(x @ sparse.diags_array(rarity)), dtype=np.float32)


def leading_directions(rows: Rows) -> np.ndarray:
    """Return the principal axes of the rows, [columns, at most COMPONENTS], whatever the rows' order."""
    if rows.shape[1] <= COMPONENTS:
        return np.eye(rows.shape[1], dtype=np.float32)
    mean = np.asarray(rows.mean(0), np.float32)
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], COMPONENTS + 16), np.float32)
    for _ in range(5):
        basis = np.linalg.qr(rows.T @ (rows @ basis - mean @ basis))[0]
    projected = rows @ basis - mean @ basis
    return basis @ np.linalg.eigh(projected.T @ projected)[1][:, : -COMPONENTS - 1 : -1]


def nearest_pairs(x: Rows, batch: np.ndarray, count: int) -> np.ndarray:
    """Return ``node * nodes + other`` for up to ``count`` others a node, leaving out ties for last."""
    order, found = np.argsort(batch, kind="stable"), [np.zeros(0, np.int64)]
    for nodes in np.split(order, np.flatnonzero(np.diff(batch[order])) + 1) if count else ():
        rows = unit_rows(_by_density(x[nodes]))
        points = rows @ leading_directions(rows)
        points = normalize(points - points.mean(0)).astype(np.float64)
        # Equal rows would make the tree's search quadratic, and none of them is nearer than another.
        _, first, copies = np.unique(points, axis=0, return_inverse=True, return_counts=True)
        distinct = np.flatnonzero(copies[first] <= count + 1)
        if len(distinct) < 2:
            continue
        # The tree may settle for a node 1 + slack times as far off. Most that it finds are the nearest.
        slack = (len(distinct) / 1000) ** 0.4 * (len(distinct) > EXACT_UP_TO)
        distances, places = KDTree(points[distinct]).query(points[distinct], count + 2, slack)
        # Points on the unit sphere are at √2 when they have nothing in common.
        close = (distances < distances[:, -1:].clip(max=2**0.5) - 1e-5) & (
            places != np.arange(len(distinct))[:, None]
        )
        own, rank = close.nonzero()
        found.append(nodes[distinct[own]] * len(batch) + nodes[distinct[places[own, rank]]])
    return np.concatenate(found)


def _by_density(x: Rows) -> Rows:
    """A graph is read as counts or as measurements by its own features, whatever it is batched with."""
    filled = x.nnz if sparse.issparse(x) else np.count_nonzero(x)  # type: ignore[union-attr]
    if filled < SPARSE_BELOW * x.shape[0] * x.shape[1]:
        return sparse.csr_array(x)
    return x.toarray() if sparse.issparse(x) else x  # type: ignore[union-attr]
