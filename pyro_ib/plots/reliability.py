"""Whether stated probabilities come true as often as they say."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from pyro_ib.core.pair import Pair
from pyro_ib.diagnostics import predictive
from pyro_ib.diagnostics.calibration import claims, reliability
from pyro_ib.plots.style import axes


def plot_reliability(pair: Pair, data: Any, ax: Axes | None = None) -> Axes:
    """Plot whether a fit's stated probabilities come true as often as they say.

    For classes it draws accuracy against confidence. For a regression it draws how many targets fall into
    central intervals of each level. A calibrated fit lies on the diagonal, and an overconfident one below it.

    Args:
        pair: The fitted pair.
        data: Held-out ``(x, y)``, or a graph with a ``val_mask``.
        ax: The matplotlib axes to draw on; by default those of a new figure.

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
    found = predictive.measured(pair, predictive.scored_inputs(pair, data), 1)
    if found is None:
        raise ValueError("a reliability plot needs targets: (x, y), or a graph with a val_mask")
    if (claimed := claims(pair, found)) is None:
        raise ValueError("a reliability plot needs a likelihood with a cdf, or one that can be sampled")
    return draw_reliability(reliability(claimed.stated, claimed.came_true), claimed.are_intervals, ax)


def draw_reliability(table: pd.DataFrame, intervals: bool, ax: Axes | None) -> Axes:
    ax = axes(ax)
    errors = (table["stated"] * (1 - table["stated"]) / table["count"]) ** 0.5
    ax.plot([0, 1], [0, 1], ":", color="0.5", label="calibrated")
    ax.errorbar(table["stated"], table["observed"], errors, fmt="o-", label="observed ± standard error")
    names = ("level of the interval", "share of targets inside") if intervals else ("confidence", "accuracy")
    ax.set(xlabel=names[0], ylabel=names[1], xlim=(0, 1.03), ylim=(-0.03, 1.03))
    ax.legend(frameon=False, loc="best")
    return ax
