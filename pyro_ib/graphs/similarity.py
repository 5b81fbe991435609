"""How alike two nodes' features are, and each node's nearest nodes by that measure.

No result depends on the order of the nodes.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from scipy import sparse
from sklearn.preprocessing import normalize
from torch import Tensor

MOST_SEARCHED = 50_000
"""The exact search is quadratic, so larger graphs get no nearest nodes."""
SMOOTHED_OVER = 20
TOPICS = 128
BLOCK = 1 << 23
"""The most numbers in one piece of work."""

Rows: TypeAlias = np.ndarray | sparse.csr_array


def unit_rows(x: Rows) -> Rows:
    """Weigh sparse columns by rarity or standardise dense ones, and give each row length 1."""
    if isinstance(x, np.ndarray):
        x = x.astype(np.float64)
        spread = x.std(0)
        return normalize((x - x.mean(0)) / np.where(spread > 0, spread, 1)).astype(np.float32)
    rarity = np.log((1 + x.shape[0]) / (1 + np.bincount(x.indices, minlength=x.shape[1])))
    return sparse.csr_array(normalize(x @ sparse.diags_array(rarity)), dtype=np.float32)


def nearest(rows: Rows, counts: list[int]) -> list[sparse.csr_array]:
    """Return, for each count, the matrix whose row v marks at most that many nodes nearest to v.

    Nodes that tie for the last place are all left out, as are those with no likeness at all.
    """
    nodes = rows.shape[0]
    found = min(max(counts) + 1, nodes)
    values, places = (
        torch.full((nodes, max(counts) + 1), -1.0, device="cpu"),
        torch.zeros(nodes, found, dtype=torch.long, device="cpu"),
    )
    product = _product_with(rows)
    for block in torch.arange(nodes, device="cpu").split(max(1, BLOCK // max(rows.shape))):
        cosines = product(rows[block[0] : block[-1] + 1])
        cosines[torch.arange(len(block), device="cpu"), block] = -1
        values[block, :found], places[block] = cosines.topk(found)
    marks = []
    for count in counts:
        node, rank = (values[:, :found] > values[:, count, None].clamp(min=0) + 1e-5).nonzero().T
        pairs = (node.numpy(), places[node, rank].numpy())
        marks.append(sparse.csr_array((np.ones(len(node), np.float32), pairs), (nodes, nodes)))
    return marks


def _product_with(rows: Rows) -> Callable[[Rows], Tensor]:
    """Return the function that gives some rows' products with all of ``rows``."""
    if isinstance(rows, np.ndarray):
        return lambda part: torch.from_numpy(part) @ torch.from_numpy(rows).T
    columns = sparse.csr_array(rows.T)
    if rows.shape[0] * rows.shape[1] > 4 * BLOCK:
        return lambda part: torch.from_numpy((part @ columns).toarray())
    dense = np.ascontiguousarray(columns.toarray())
    return lambda part: torch.from_numpy(part @ dense)


def topics(rows: Rows, near: sparse.csr_array) -> np.ndarray:
    """Return unit rows averaged twice over their nearest nodes, in their leading directions."""
    if rows.shape[1] > TOPICS:
        basis = np.random.default_rng(0).standard_normal((rows.shape[1], TOPICS), np.float32)
        for _ in range(3):
            basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
        rows = rows @ basis
    dense = rows if isinstance(rows, np.ndarray) else rows.toarray()
    mean = normalize(near + sparse.eye_array(len(dense), dtype=np.float32), "l1")
    smooth = mean @ (mean @ dense)
    centred = smooth - smooth.mean(0, dtype=np.float64)
    # Rows that differ by rounding alone must not be stretched to length 1.
    return (centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-4)).astype(np.float32)


def cosines(rows: Rows, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the product of each pair of rows, less its mean over all pairs."""
    width = rows.shape[1] if isinstance(rows, np.ndarray) else rows.nnz // rows.shape[0] + 1
    step = max(1, BLOCK // (4 * width))
    parts = [
        (rows[first[i : i + step]] * rows[second[i : i + step]]).sum(1) for i in range(0, len(first), step)
    ]
    mean, nodes = rows.mean(0, dtype=np.float64), rows.shape[0]
    between_others = (nodes**2 * (mean @ mean) - (rows * rows).sum()) / max(nodes * (nodes - 1), 1)
    return np.concatenate([np.zeros(0), *parts]) - between_others
