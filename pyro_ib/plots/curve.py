"""The trade between rate and relevance."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import ScalarFormatter

from pyro_ib.inference.sweep import Sweep
from pyro_ib.plots.style import axes


def plot_curve(curve: Sweep | pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the trade between what a code keeps of its input and what it says of the target, to choose β.

    The first is the rate, across, and the second is the relevance, upwards. What no encoder can reach is
    grey.

    Args:
        curve: The result of ``sweep``, which is drawn with its errors, its brackets and the chosen β. Or a
            table of ``rate`` and ``relevance`` in nats, from ``discrete_curve`` or ``gaussian_curve``.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes that were drawn on.

    Example:
        >>> import pyro_ib as ib
        >>> curve = ib.gaussian_curve([[1.0, 0.9], [0.9, 1.0]], inputs=1)
        >>> ib.plots.plot_curve(curve).get_xlabel()
        'rate (nats)'
    """
    ax = axes(ax)
    if isinstance(curve, Sweep):
        _draw_sweep(curve, ax)
    else:
        ax.plot(curve["rate"], curve["relevance"], color="0.2", label="best possible")
        ax.fill_between(
            curve["rate"],
            curve["relevance"],
            1.1 * curve["relevance"].max(),
            color="0.92",
            label="out of reach",
        )
        ax.set(xlabel="rate (nats)", ylabel="relevance (nats)")
    ax.legend(loc="lower right", edgecolor="none", framealpha=0.9)
    return ax


def _draw_sweep(sweep: Sweep, ax: Axes) -> None:
    points, rate, relevance = sweep.curve, sweep.bounds.rate, sweep.bounds.relevance
    assert relevance is not None
    ax.errorbar(
        points["rate"],
        points["relevance"],
        points["relevance_error"],
        points["rate_error"],
        fmt="o-",
        label="fits, by β",
    )
    lower = sweep.bounds.rate_lower
    if lower is not None and lower.quantity == rate.quantity:
        ends, label = (points["rate_low"], points["rate_high"]), f"bracket on {rate.quantity}"
        ax.fill_betweenx(points["relevance"], *ends, color="C2", alpha=0.25, linewidth=0)
        ax.hlines(points["relevance"], *ends, color="C2", linewidth=3, label=label)
        if lower.ceiling and points["rate_high"].max() > lower.ceiling:
            ax.axvline(lower.ceiling, color="C2", linestyle=":", label="log K, the most its lower end can be")
    for turn, (beta, point) in enumerate(points.iterrows()):
        place = (point["rate"], point["relevance"])
        ax.annotate(f"{beta:g}", place, (3, -13 - 9 * (turn % 2)), textcoords="offset points", fontsize=8)
    best = points.loc[sweep.beta]
    ax.scatter(
        best["rate"], best["relevance"], s=160, facecolor="none", edgecolor="C1", zorder=4, label="chosen"
    )
    right = 1.1 * max(points["rate"].max(), 1e-3)
    if right > 20:
        ax.set_xscale("symlog", linthresh=1)
        ax.xaxis.set_major_formatter(ScalarFormatter())
        right *= 1.4
    # Where the rate is I(X;Z) it caps the relevance, by the data processing inequality.
    caps = rate.quantity in ("I(X;Z)", "I(X;T)")
    ceiling = relevance.ceiling if "NCE" not in relevance.quantity else None
    top = 1.15 * max(ceiling or 0, (points["relevance"] + points["relevance_error"]).max(), 1e-3)
    if caps or ceiling:
        rates = np.concatenate([np.linspace(0, min(top, right), 100), [right]])
        limit = np.minimum(rates if caps else np.full_like(rates, top), ceiling or top)
        ax.fill_between(rates, limit, top, color="0.92", zorder=0, label="out of reach")
    ax.set(xlim=(-0.02 * min(right, 5), right), ylim=(min(ax.get_ylim()[0], -0.1 * top), top))
    ax.set(xlabel=f"rate, {rate.kind} ({rate.unit})", ylabel=f"{relevance.quantity}, {relevance.kind} (nats)")
