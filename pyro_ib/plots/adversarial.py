"""A run under a rate budget, and what a generator makes."""

import math
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from torch import nn

from pyro_ib import checks
from pyro_ib.plots.style import axes


def plot_budget(history: pd.DataFrame, max_rate: float, ax: Axes | None = None) -> Axes:
    """Plot the rate against its budget, and β on a second scale, from ``fit``'s or a learner's history."""
    if not {"rate", "beta"} <= set(history):
        raise ValueError(f"the history needs the columns rate and beta; it has {', '.join(history)}")
    ax, time = axes(ax), history.iloc[:, 0]
    lines = [
        *ax.plot(time, history["rate"], label="rate"),
        ax.axhline(checks.number("max_rate", max_rate), color="C0", linestyle=":", label="budget"),
    ]
    ax.set(xlabel=time.name, ylabel="rate (nats per item)", ylim=(0, None))
    twin: Any = ax.twinx()
    lines += twin.plot(time, history["beta"], color="C1", label="β")
    twin.set(ylabel="β", ylim=(0, None))
    twin.spines["top"].set_visible(False)
    ax.legend(handles=lines, frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def plot_samples(samples: Any, real: Any = None, ax: Axes | None = None) -> Axes:
    """Draw images as a grid, or a table's first two columns as points over those of ``real``."""
    rows = checks.tensor("samples", samples).detach().cpu().float()
    table = rows.ndim == 2 and rows.shape[1] > 1
    if not len(rows) or not (table or (rows.ndim == 4 and rows.shape[1] in (1, 3))):
        raise ValueError(
            f"samples must be [rows, 2 or more] or [rows, 1 or 3, height, width], not {list(rows.shape)}"
        )
    ax = axes(ax)
    if table:
        if real is not None:
            shown = checks.features(real, rows.shape[1:], rows.dtype, "real").detach().cpu()
            ax.scatter(shown[:, 0], shown[:, 1], s=14, color="0.8", linewidths=0, label="real")
        ax.scatter(rows[:, 0], rows[:, 1], s=3, linewidths=0, label="generated")
        ax.set(xlabel="column 0", ylabel="column 1")
        ax.legend(frameon=False, markerscale=2, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
        return ax
    checks.unused("on a grid of images", real=real is not None)
    across = math.ceil(math.sqrt(len(rows)))
    rows = (rows - rows.min()) / (rows.max() - rows.min()).clamp(min=1e-12)
    tiles = nn.functional.pad(rows, (1, 1, 1, 1, 0, 0, 0, -len(rows) % across), value=1).unflatten(
        0, (-1, across)
    )
    ax.imshow(tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).squeeze(-1).numpy(), cmap="gray")
    ax.set_axis_off()
    return ax
