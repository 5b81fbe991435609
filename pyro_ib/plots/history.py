"""Training curves."""

import pandas as pd
from matplotlib.axes import Axes

from pyro_ib.plots.style import axes, whole_ticks


def plot_history(history: pd.DataFrame, column: str = "loss", ax: Axes | None = None) -> Axes:
    """Plot a training curve, beside the same figure on validation data and the epoch that was kept.

    Args:
        history: What ``fit`` returned.
        column: The column to draw, such as ``"loss"``, ``"distortion"``, ``"rate"`` or ``"beta"``. If the
            history has it with the prefix ``val_``, that is drawn too.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes that were drawn on.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> x = torch.randn(200, 5)
        >>> y = (x[:, 0] > 0).long()
        >>> history = ib.fit(ib.VIB(5, 2), (x, y), epochs=5, validation=0.2, progress=False)
        >>> [line.get_label() for line in ib.plots.plot_history(history, "distortion").lines]
        ['training', 'validation', 'epoch kept']
    """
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
    whole_ticks(ax)
    ax.legend(frameon=False)
    return ax
