"""The posterior of each row's code, as an ellipse."""

from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection

from pyro_ib import checks
from pyro_ib.methods.vib import VIB
from pyro_ib.plots.style import axes

MOST_CLASSES = 20


def plot_codes(pair: VIB, x: Any, y: Any = None, ax: Axes | None = None, *, rows: int = 400) -> Axes:
    """Draw q(z | x) as ellipses of two deviations, on the two dimensions where the means vary most.

    Args:
        y: A class or a number for each row, to colour by.
        rows: The most rows to draw, taken at even spaces.
    """
    if not isinstance(pair, VIB):
        raise TypeError(f"plot_codes draws a VIB's codes, not those of {type(pair).__name__}")
    x = pair._checked(x)[0]
    shown = torch.linspace(0, len(x) - 1, min(len(x), checks.count("rows", rows))).long()
    posterior = pair.posterior(x[shown])
    mean, deviation = posterior.mean.cpu().numpy(), posterior.stddev.cpu().numpy()
    if mean.shape[1] < 2:
        raise ValueError("plot_codes needs a code of at least 2 dimensions")
    first, second = np.sort(np.argsort(-mean.var(0))[:2])
    centres, radii = mean[:, [first, second]], 2 * deviation[:, [first, second]]
    values = np.zeros(len(x)) if y is None else np.asarray(y.cpu() if isinstance(y, torch.Tensor) else y)
    if values.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"y must have shape [{len(x)}], one value to colour each row by, not {list(values.shape)}"
        )

    ax = axes(ax)
    colours = _draw_centres(ax, centres, values.ravel()[shown.numpy()])
    widths, heights = 2 * radii.T
    ellipses = EllipseCollection(
        widths, heights, 0, units="xy", offsets=centres, offset_transform=ax.transData, linewidths=0.5
    )
    ellipses.set(facecolor="none", edgecolor=colours * [1, 1, 1, 0.35])
    ax.add_collection(ellipses, autolim=False)
    ax.update_datalim(np.concatenate([centres - radii, centres + radii]))
    ax.autoscale_view()
    ax.set(xlabel=f"z[{first}]", ylabel=f"z[{second}]", aspect="equal")
    return ax


def _draw_centres(ax: Axes, centres: Any, values: Any) -> Any:
    """Mark the means, add a key, and return each row's colour."""
    left, up = centres.T
    classes, index = np.unique(values, return_inverse=True)
    if len(classes) > MOST_CLASSES and values.dtype.kind in "iuf":
        points = ax.scatter(left, up, c=values, s=6, zorder=3)
        ax.figure.colorbar(points, ax=ax, label="y")
        return points.to_rgba(values)
    palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    colours = palette(index % MOST_CLASSES)
    marks = [
        ax.scatter(left[index == k], up[index == k], c=colours[index == k], s=6, zorder=3)
        for k in range(len(classes))
    ]
    if 1 < len(classes) <= MOST_CLASSES:
        names = [str(name).replace("$", r"\$") for name in classes]
        ax.legend(marks, names, frameon=False, markerscale=2.5, loc="center left", bbox_to_anchor=(1, 0.5))
    return colours
