"""Training curves."""

import pandas as pd
from matplotlib.axes import Axes

from pyro_ib.plots.style import axes


def plot_history(history: pd.DataFrame, column: str = "loss", ax: Axes | None = None) -> Axes:
    """Plot one column of ``fit``'s history, with its validation twin and the epoch that was kept."""
    curves = {"training": column, "validation": f"val_{column}"}
    if not set(curves.values()) & set(history):
        raise ValueError(f"the history has no column {column!r}; it has {', '.join(history)}")
    ax = axes(ax)
    for colour, (label, name) in enumerate(curves.items()):
        if name in history:
            rows = history.dropna(subset=name)
            ax.plot(rows["epoch"], rows[name], label=label, color=f"C{colour}")
    if "kept_epoch" in history.attrs:
        ax.axvline(history.attrs["kept_epoch"], color="0.5", linestyle=":", label="epoch kept")
    in_nats = column.startswith(("loss", "distortion", "rate"))
    ax.set(xlabel="epoch", ylabel=f"{column} (nats per item)" if in_nats else column.replace("beta", "β"))
    ax.legend(frameon=False)
    return ax
