"""A run under a rate budget, and what a generator makes."""

import math
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from torch import nn

from pyro_ib.plots.style import axes, whole_ticks
from pyro_ib.utils import checks

HEADROOM = 1.15
"""Makes room for a legend inside the axes, which leaves the place of the title free."""


def plot_budget(history: pd.DataFrame, max_rate: float, ax: Axes | None = None) -> Axes:
    """Plot whether a run kept its rate to the budget, and the β that it took to do so.

    Args:
        history: What ``fit`` returned, or an imitation learner's history. It needs the columns ``rate`` and
            ``beta``, and its first column is taken as the time.
        max_rate: The budget in nats per item, which is drawn as a dotted line.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes of the rate. β has a second scale, on the right.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> x = torch.randn(200, 5)
        >>> y = (x[:, 0] > 0).long()
        >>> pair = ib.VIB(5, 2, max_rate=0.5, latent=2, hidden=(16,))
        >>> history = ib.fit(pair, (x, y), epochs=9, learning_rate=0.05, progress=False)
        >>> ib.plots.plot_budget(history, pair.max_rate).get_ylabel()
        'rate (nats per item)'
    """
    if not {"rate", "beta"} <= set(history):
        raise ValueError(f"the history needs the columns rate and beta; it has {', '.join(history)}")
    ax, time = axes(ax), history.iloc[:, 0]
    lines = [
        *ax.plot(time, history["rate"], label="rate"),
        ax.axhline(checks.number("max_rate", max_rate), color="C0", linestyle=":", label="budget"),
    ]
    ax.set(xlabel=time.name, ylabel="rate (nats per item)", title=f"Budget of {max_rate:g} nats")
    twin: Any = ax.twinx()
    lines += twin.plot(time, history["beta"], color="C1", label="β")
    whole_ticks(ax)
    twin.set(ylabel="β")
    twin.spines["top"].set_visible(False)
    for each in (ax, twin):
        each.set_ylim(0, HEADROOM * each.get_ylim()[1])
    ax.legend(handles=lines, frameon=False, ncols=3, loc="upper center")
    return ax


def plot_samples(samples: Any, real: ArrayLike | None = None, ax: Axes | None = None) -> Axes:
    """Draw what a generator makes, as a grid of images or as points beside the real ones.

    Args:
        samples: Images, [rows, 1 or 3, height, width], which are scaled to their common range. Or a table,
            [rows, 2 or more], whose first two columns are drawn.
        real: For a table, real rows with the same columns, to draw in grey behind the samples.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes that were drawn on.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> real = torch.nn.functional.normalize(torch.randn(300, 2))  # a ring
        >>> generated = real + 0.1 * torch.randn(300, 2)  # in place of a VGAN's sample(300)
        >>> ax = ib.plots.plot_samples(generated, real)
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['real', 'generated']
    """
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
        bottom, top = ax.get_ylim()
        ax.set_ylim(top=bottom + HEADROOM * (top - bottom))
        ax.legend(frameon=False, markerscale=2, ncols=2, loc="upper center")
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
