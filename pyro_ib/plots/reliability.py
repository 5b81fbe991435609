"""Whether stated probabilities come true as often as they say."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.stats import binomtest

from pyro_ib.core.pair import Pair
from pyro_ib.diagnostics import predictive
from pyro_ib.diagnostics.calibration import claims, inflation, reliability
from pyro_ib.plots.style import axes

FEWEST = 20
"""A bin with fewer predictions is joined to the next."""


def plot_reliability(
    pair: Pair,
    data: Any,
    ax: Axes | None = None,
    *,
    groups: ArrayLike | None = None,
    ordered: bool | None = None,
) -> Axes:
    """Plot whether a fit's stated probabilities come true as often as they say.

    For classes it draws accuracy against confidence. For a regression it draws how many targets fall into
    central intervals of each level. A calibrated fit lies on the diagonal, and an overconfident one below it.
    Each point pools a tenth of the scale, or as many tenths as give it 20 predictions. Its bar is Wilson's
    95% interval, widened where rows depend on each other.

    Args:
        pair: The fitted pair.
        data: Held-out ``(x, y)``, or a graph with a ``val_mask``.
        ax: The matplotlib axes to draw on; by default those of a new figure.
        groups: A label for each row, such as its patient. The bars then count groups.
        ordered: Whether the rows are in time order, so that the bars count blocks of them. By default it is
            whether they depend on their neighbours.

    Returns:
        The axes that were drawn on.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> x = torch.randn(1200, 2)
        >>> y = torch.bernoulli(torch.sigmoid(2 * x[:, 0])).long()
        >>> pair = ib.VIB(2, 2, latent=2, hidden=(16,))
        >>> history = ib.fit(pair, (x[:200], y[:200]), epochs=9, learning_rate=0.05, progress=False)
        >>> ib.plots.plot_reliability(pair, (x[200:], y[200:])).get_xlabel()
        'confidence'
    """
    found = predictive.measured(pair, predictive.scored_inputs(pair, data), 1, groups=groups, ordered=ordered)
    if found is None:
        raise ValueError("a reliability plot needs targets: (x, y), or a graph with a val_mask")
    if (claimed := claims(pair, found)) is None:
        raise ValueError("a reliability plot needs a likelihood with a cdf, or one that can be sampled")
    table = reliability(claimed.stated, claimed.came_true)
    ax = axes(ax)
    ax.plot([0, 1], [0, 1], ":", color="0.5", label="calibrated")
    if claimed.are_intervals:
        _draw_points(ax, table, inflation(claimed))
        ax.set(xlabel="level of the interval", ylabel="share of targets inside")
    else:
        _draw_points(ax, _pooled(table), inflation(claimed))
        ax.set(xlabel="confidence", ylabel="accuracy")
    ax.legend(frameon=False, loc="best")
    return ax


def _pooled(table: pd.DataFrame) -> pd.DataFrame:
    """Join neighbouring bins, from the least confident up, until each has ``FEWEST`` predictions."""
    pools, pool, filled, left = [], 0, 0, table["count"].sum()
    for count in table["count"]:
        if min(filled, left) >= FEWEST:
            pool, filled = pool + 1, 0
        pools.append(pool)
        filled, left = filled + count, left - count
    counts = table["count"].groupby(np.array(pools)).sum()
    sums = table[["stated", "observed"]].mul(table["count"], axis=0).groupby(np.array(pools)).sum()
    return sums.div(counts, axis=0).assign(count=counts)


def _draw_points(ax: Axes, table: pd.DataFrame, widening: float) -> None:
    stated, observed = table["stated"], table["observed"]
    counts = np.ceil(table["count"] / widening**2).astype(int)
    tests = map(binomtest, (observed * counts).round().astype(int), counts)
    low, high = np.transpose([test.proportion_ci(method="wilson") for test in tests])
    ax.plot(stated, observed, "o", color="C0", label="observed, with 95% interval")
    ax.vlines(stated, low, high, color="C0", linewidth=1)
    start = min(stated.min(), low.min(), 0.5) - 0.05
    ax.set(xlim=(start, 1.03), ylim=(start, 1.03))
