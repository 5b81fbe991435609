"""What a ``DistributedIB`` keeps of each column."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pyro_ib.methods.distributed import DistributedIB
from pyro_ib.plots.style import axes, plain

NAMED = 10


def plot_path(history: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot each column's bits as β rises, and the distortion that goes with them.

    The ten columns that last longest are named. The bits are lower bounds, and cannot pass 9.
    """
    order = DistributedIB.dropping_order(history).index
    path = history.dropna(subset="path_distortion")
    if path["beta"].nunique() < 2:
        raise ValueError("beta did not move in this fit, so it has no path; leave beta to its default")
    kept = history.set_index("epoch")["beta"].get(history.attrs.get("kept_epoch"))
    path, ax = path.drop_duplicates("beta", keep="last"), axes(ax)
    for place, name in enumerate(order):
        bits = path[f"information_{name}"] / math.log(2)
        style: Any = {"label": plain(name)} if place < NAMED else {"color": "0.8", "zorder": 1}
        ax.plot(path["beta"], bits, **style)
    if kept is not None:
        ax.axvline(kept, color="0.4", linestyle=":", label="the point kept")
    ax.plot([], [], "k--", label="distortion")
    other = ax.twinx()
    other.plot(path["beta"], path["path_distortion"], "k--")
    other.spines["top"].set_visible(False)
    other.set_ylabel("distortion (nats)")
    ax.set(xscale="log", xlabel="β", ylabel="bits kept of each column", ylim=(0, None))
    ax.legend(frameon=False, fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=4)
    return ax


def plot_told_apart(
    pair: DistributedIB, x: Any, feature: str | int, ax: Axes | None = None, *, labels: Any = None
) -> Axes:
    """Plot ``pair.told_apart``. A dark block is a range of values that the code treats as one."""
    table, ax = pair.told_apart(x, feature, labels=labels), axes(ax)
    image = ax.imshow(table, cmap="Blues_r", vmin=0, vmax=1, origin="lower")
    ticks = np.arange(0, len(table), math.ceil(len(table) / 12))
    texts = [plain(table.index[tick]) for tick in ticks]
    ax.set_xticks(ticks, texts, rotation=60, ha="right", fontsize=8)
    ax.set_yticks(ticks, texts, fontsize=8)
    ax.set_title(plain(table.index.name))
    ax.get_figure().colorbar(image, ax=ax, shrink=0.8, label="told apart")  # type: ignore[union-attr]
    return ax
