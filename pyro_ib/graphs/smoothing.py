"""What can be done to embeddings after training, where linked nodes are alike."""

import torch
from torch import Tensor

from pyro_ib.nn.sparse import SparseRows

RIDGE = 0.3
"""Added to each variance across links, as a share of the largest. Chosen on the citation graphs."""


def smoothed(rows: Tensor, links: SparseRows, steps: int, restart: float | None) -> Tensor:
    """Return H + Â^steps H or, given a ``restart``, the personalised PageRank of H's directions."""
    state = start = rows if restart is None else directions(rows)
    for _ in range(steps):
        state = links.pattern.times(links.values, state)
        state = state if restart is None else state.lerp(start, restart)
    return start + state if restart is None else directions(state)


def whitened(rows: Tensor, links: SparseRows) -> Tensor:
    """Shrink the directions in which linked rows differ.

    Their scatter, Σ Â_uv (h_u - h_v)(h_u - h_v)ᵀ, stands in for that within a class, which needs labels.
    """
    rows, pattern = directions(rows), links.pattern
    values = links.values * (pattern.row != pattern.column)
    degrees = pattern.row_sums(values).index_add(0, pattern.column, values)
    half = rows.T @ (degrees[:, None] / 2 * rows - pattern.times(values, rows))
    variances, axes = torch.linalg.eigh((half + half.T).cpu().double())
    shares = variances.clamp(min=0) / variances[-1].clamp(min=1e-30)
    return directions(rows @ (axes * (shares + RIDGE).rsqrt() @ axes.T).to(rows.dtype).to(rows.device))


def directions(rows: Tensor) -> Tensor:
    """Centre the rows, and scale each to length 1."""
    return torch.nn.functional.normalize(rows - rows.mean(0))
