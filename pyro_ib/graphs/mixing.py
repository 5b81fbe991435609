"""How far a node should rely on its own features and not on its neighbours', judged on training labels.

The training loss is a poor judge of this, because a node's own features always help to memorise its
label. Leave-one-out predictions do not have that bias, and ridge regression gives them in closed form.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_ib.nn.graph_layers import RESTART, Diffusion
from pyro_ib.nn.sparse import Pattern, SparseRows

RESTARTS = (RESTART, 0.0, 2.0, 4.0)
"""The log-odds to choose from, from most to least trust in neighbours."""
SKETCH = 512


def choose_restart(
    layers: Sequence[Diffusion],
    x: Tensor | SparseRows,
    y: Tensor,
    hops: Sequence[Pattern],
    draws: Sequence[Tensor],
) -> None:
    """Start every layer at the lowest restart that is within 1.5 standard errors of the best."""
    known, linear = y >= 0, layers[0].linear
    width = len(linear.weight)
    basis = torch.eye(width, device="cpu") if width <= SKETCH else torch.randn(width, SKETCH, device="cpu")
    hits = []
    for restart in RESTARTS:
        parts = []
        for block in basis.to(linear.weight).split(64, 1):
            state = linear.project(x, block)[None]
            for layer in layers:
                state = layer.spread(state, hops, draws, state.new_full((1, 1), restart))
            parts.append(state[0, known])
        hits.append(_left_out_hits(torch.cat(parts, 1).double(), y[known]))
    gaps = max(hits, key=lambda each: float(each.sum())) - torch.stack(hits)
    close = gaps.mean(1) <= 1.5 * gaps.std(1, correction=0) / gaps.shape[1] ** 0.5
    for layer in layers:
        layer.restart.fill_(RESTARTS[close.tolist().index(True)])


def _left_out_hits(rows: Tensor, y: Tensor) -> Tensor:
    """Return 1 for each row whose label a ridge regression on the other rows gets right."""
    rows, targets = rows - rows.mean(0), torch.nn.functional.one_hot(y).to(rows)
    penalty = rows.square().sum() / min(rows.shape) + 1e-12
    gram = rows.T @ rows + penalty * torch.eye(rows.shape[1], device="cpu").to(rows)
    solved = torch.linalg.solve(gram, rows.T)
    leverage = (rows * solved.T).sum(1, keepdim=True) + 1 / len(rows)
    residuals = targets - targets.mean(0) - rows @ (solved @ targets)
    return ((targets - residuals / (1 - leverage).clamp(min=1e-9)).argmax(1) == y).double()
