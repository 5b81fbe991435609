"""The trade between rate and relevance."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import ScalarFormatter
from matplotlib.transforms import Bbox

from pyro_ib.inference.sweep import Sweep
from pyro_ib.plots.style import axes

LABEL_SIZE = 8
LABEL_OFFSETS = [(across, side * up) for up in range(16, 140, 13) for side in (-1, 1) for across in (14, -14)]
"""Where a label may stand, in points from its fit, in order of preference."""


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
    ax.legend(loc="lower right", edgecolor="none", framealpha=0.9, fontsize="small")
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
        label="fits, each with its β",
    )
    lower = sweep.bounds.rate_lower
    if lower is not None and lower.quantity == rate.quantity:
        ends, label = (points["rate_low"], points["rate_high"]), f"bracket on {rate.quantity}"
        ax.fill_betweenx(points["relevance"], *ends, color="C2", alpha=0.25, linewidth=0)
        ax.hlines(points["relevance"], *ends, color="C2", linewidth=3, label=label)
        if lower.ceiling and points["rate_high"].max() > lower.ceiling:
            ax.axvline(lower.ceiling, color="C2", linestyle=":", label="ceiling of its lower end")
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
    _label_points(ax, points)


def _label_points(ax: Axes, points: pd.DataFrame) -> None:
    """Write each β in the nearest place that is clear of the fits and of the other labels."""
    to_points = 72 / ax.figure.dpi
    fits = points[["rate", "relevance"]].to_numpy(float)
    places = ax.transData.transform(fits) * to_points
    frame = Bbox(ax.bbox.get_points() * to_points)
    taken = [Bbox([place, place]).padded(6) for place in places]
    for beta, fit, place in zip(points.index, fits, places, strict=True):
        text = f"{beta:.3g}"
        size = LABEL_SIZE * np.array([0.7 * len(text), 1.5])
        boxes = {offset: Bbox.from_bounds(*(place + offset - size / 2), *size) for offset in LABEL_OFFSETS}
        offset = min(boxes, key=lambda each: _clashes(boxes[each], taken, frame))
        taken.append(boxes[offset])
        leader = {"arrowstyle": "-", "color": "0.6", "linewidth": 0.5, "shrinkA": 0}
        label = ax.annotate(text, fit, offset, textcoords="offset points", size=LABEL_SIZE, arrowprops=leader)
        label.set(horizontalalignment="center", verticalalignment="center")


def _clashes(box: Bbox, taken: list[Bbox], frame: Bbox) -> int:
    return box.count_overlaps(taken) + 4 - frame.count_contains(box.corners())
