"""One node's neighbourhood posterior."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from pyro_ib.plots.style import axes

MOST_SHOWN = 30
LABEL_OFFSET = 20
"""The points from a candidate to its label."""
STYLES: dict[str, Any] = {"edge": "-", "similar": "--", "far": ":"}
MEANINGS = {"edge": "edge", "similar": "similar features", "far": "further hop"}


def plot_neighborhood(
    pair: Any, data: Any, node: int, layer: int | None = None, ax: Axes | None = None
) -> Axes:
    """Draw whom one node of a graph listens to under a ``GIB``.

    The node's candidates lie around it, each with its probability of being drawn and coloured by its
    predicted class. Of more than 30 candidates, the 15 likeliest and the 15 least likely are shown.

    Args:
        pair: A fitted ``GIB``.
        data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
        node: The node's number.
        layer: One layer, numbered from 1. By default the probabilities are averaged over the layers.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes that were drawn on.

    Example:
        >>> from torch_geometric.datasets import KarateClub
        >>> import pyro_ib as ib
        >>> data = KarateClub()[0]  # 34 nodes in 4 classes, of which one node each is labelled
        >>> del data.x  # The club's members have no features but their numbers.
        >>> pair = ib.GIB(in_features=0, num_classes=4)
        >>> history = ib.fit(pair, data, epochs=15, progress=False)
        >>> print(ib.plots.plot_neighborhood(pair, data, node=2).get_title())
        The probability that node 2 draws
        each of its 10 candidates
    """
    table = pair.neighborhood(data, node, layer).query("kind != 'self'")
    count, half = len(table), MOST_SHOWN // 2
    table = table if count <= MOST_SHOWN else table.iloc[np.r_[:half, -half:0]]
    classes = pair.predict(data).argmax(-1).cpu().numpy()
    angles = np.pi / 2 - 2 * np.pi * np.arange(len(table)) / max(len(table), 1)
    places = np.c_[np.cos(angles), np.sin(angles)]
    ax = axes(ax)
    for (x, y), row in zip(places, table.itertuples(), strict=True):
        probability = row.probability
        ax.plot(
            [0, x],
            [0, y],
            STYLES[row.kind],
            color=str(0.8 - 0.7 * probability),
            linewidth=0.6 + 3 * probability,
        )
        label, outwards = f"{row.source}\n{probability:.2f}", (LABEL_OFFSET * x, LABEL_OFFSET * y)
        ax.annotate(label, (x, y), outwards, textcoords="offset points", ha="center", va="center", fontsize=8)
    shown = classes[[node, *table["source"]]]
    colours = {label: f"C{index}" for index, label in enumerate(np.unique(shown))}
    sizes = [420] + [160] * len(table)
    ax.scatter(
        np.r_[0, places[:, 0]], np.r_[0, places[:, 1]], sizes, [colours[each] for each in shown], zorder=3
    )
    keys = [
        Line2D([], [], color="0.3", linestyle=STYLES[k], label=MEANINGS[k]) for k in table["kind"].unique()
    ]
    keys += [
        Line2D([], [], color=c, marker="o", linestyle="", label=f"predicted {k}") for k, c in colours.items()
    ]
    ax.legend(handles=keys, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5), fontsize=9)
    which = (
        f"each of its {count} candidates"
        if count == len(table)
        else f"{len(table)} of its {count} candidates"
    )
    ax.set(
        title=f"The probability that node {node} draws\n{which}", xlim=(-1.5, 1.5), ylim=(-1.4, 1.4), aspect=1
    )
    ax.set_axis_off()
    return ax
