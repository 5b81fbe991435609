"""What a ``DistributedIB`` keeps of each column."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from numpy.typing import ArrayLike

from pyro_ib.methods.dib import DistributedIB
from pyro_ib.plots.style import axes, plain

NAMED, MOST_DRAWN = 10, 500


def plot_path(history: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot how a ``DistributedIB`` gives up its columns as β rises, and what that costs the prediction.

    Each line is a lower bound on the bits kept of one column, and cannot pass 9. The ten columns that last
    longest are named, and at most 500 are drawn. The dashed line, on the right scale, is the target's
    negative log-likelihood.

    Args:
        history: What ``fit`` returned for a ``DistributedIB`` whose β rose, as it does by default.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes of the bits.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> x = torch.randn(100, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> history = ib.fit(ib.DistributedIB(2, 2), (x, y), epochs=15, learning_rate=0.02, progress=False)
        >>> ib.plots.plot_path(history).get_ylabel()
        'bits kept of each column'
    """
    order = DistributedIB.dropping_order(history).index
    path = history.dropna(subset="path_distortion")
    if path["beta"].nunique() < 2:
        raise ValueError("beta did not move in this fit, so it has no path; leave beta to its default")
    kept = history.set_index("epoch")["beta"].get(history.attrs.get("kept_epoch"))
    path, ax = path.drop_duplicates("beta", keep="last"), axes(ax)
    betas = path["beta"].to_numpy()
    bits = path[[f"information_{name}" for name in order]].to_numpy().T / math.log(2)
    for name, line in zip(order[:NAMED], bits, strict=False):
        ax.plot(betas, line, label=plain(name))
    others = [np.column_stack([betas, line]) for line in bits[NAMED:MOST_DRAWN]]
    ax.add_collection(LineCollection(others, colors="0.8", zorder=1))
    ax.autoscale_view()
    if kept is not None:
        ax.axvline(kept, color="0.4", linestyle=":", label="selected epoch")
    ax.plot([], [], "k--", label="distortion")
    other = ax.twinx()
    other.plot(path["beta"], path["path_distortion"], "k--")
    other.spines["top"].set_visible(False)
    other.set_ylabel("distortion (nats)")
    ax.set(xscale="log", xlabel="β", ylabel="bits kept of each column", ylim=(0, None))
    ax.legend(frameon=False, fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=4)
    return ax


def plot_told_apart(
    pair: DistributedIB,
    x: Any,
    feature: str | int,
    ax: Axes | None = None,
    *,
    labels: ArrayLike | None = None,
) -> Axes:
    """Plot which values of one column a ``DistributedIB`` still tells apart.

    It draws the table of ``pair.told_apart``. A dark block is a range of values that the code treats as one.

    Args:
        pair: The fitted pair.
        x: The rows whose values are compared, [rows, features].
        feature: One of ``pair.names``, or its place among them.
        ax: The matplotlib axes to draw on; by default those of a new figure.
        labels: What to call each row's value, [rows], such as the column before it was scaled.

    Returns:
        The axes that were drawn on.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> hour = torch.arange(96.0)[:, None] % 24
        >>> pair = ib.DistributedIB(1, 2, groups={"hour": [0]})
        >>> late = (hour[:, 0] >= 18).long()
        >>> history = ib.fit(pair, (hour, late), beta=0.1, epochs=30, learning_rate=0.02, progress=False)
        >>> ib.plots.plot_told_apart(pair, hour, "hour").get_title()
        'hour'
    """
    table, ax = pair.told_apart(x, feature, labels=labels), axes(ax)
    image = ax.imshow(table, cmap="Blues_r", vmin=0, vmax=1, origin="lower")
    ticks = np.arange(0, len(table), math.ceil(len(table) / 12))
    texts = [plain(table.index[tick]) for tick in ticks]
    ax.set_xticks(ticks, texts, rotation=60, ha="right", va="center", rotation_mode="anchor", fontsize=8)
    ax.set_yticks(ticks, texts, fontsize=8)
    ax.set_title(plain(table.index.name))
    ax.get_figure().colorbar(image, ax=ax, shrink=0.8, label="distinguishability")  # type: ignore[union-attr]
    return ax
