"""The information plane: a point for each layer at each recorded epoch."""

from typing import Any

import pandas as pd
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm

from pyro_ib.plots.style import axes, plain


def plot_plane(plane: Any, split: str = "training", ax: Axes | None = None) -> Axes:
    """Plot how a network's layers moved through the information plane as it trained.

    A point shows what one layer kept of the input, across, and of the labels, upwards. Its colour is the
    epoch, and a thin line joins the layers of one epoch. The dotted line is the most that the rows can show.

    Args:
        plane: An ``InformationPlane``, or its ``table``.
        split: Which rows' figures to draw, ``"training"`` or ``"held-out"``.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes that were drawn on.

    Example:
        >>> from functools import partial
        >>> import torch
        >>> import pyro_ib as ib
        >>> x, y = ib.twelve_bit_task()
        >>> network = torch.nn.Sequential(torch.nn.Linear(12, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
        >>> optimiser = torch.optim.Adam(network.parameters(), 0.1)
        >>> coarse = partial(ib.binned_information, bins=5)
        >>> plane = ib.InformationPlane(network, ["1", "2"], (x, y), epochs=40, snapshots=8, estimator=coarse)
        >>> for epoch in range(41):
        ...     plane.record(epoch)
        ...     optimiser.zero_grad()
        ...     torch.nn.functional.cross_entropy(network(x), y).backward()
        ...     optimiser.step()
        >>> ib.plots.plot_plane(plane).get_xlabel()
        'I(X;T), estimate (nats)'
    """
    rows, ax = _framed(plane, split, ax)
    scale = SymLogNorm(1, vmin=0, vmax=max(rows["epoch"].max(), 1))
    points = ax.scatter(rows["rate"], rows["relevance"], c=rows["epoch"], norm=scale, s=16, zorder=3)
    for epoch, layers in rows.groupby("epoch"):
        ax.plot(layers["rate"], layers["relevance"], color=points.to_rgba(epoch), alpha=0.25, linewidth=0.6)
    ax.figure.colorbar(points, ax=ax, label="epoch")
    return ax


def animate_plane(plane: Any, split: str = "training", ax: Axes | None = None) -> FuncAnimation:
    """Animate each layer's path through the information plane, with a frame for each recorded epoch.

    Args:
        plane: An ``InformationPlane``, or its ``table``.
        split: Which rows' figures to draw, ``"training"`` or ``"held-out"``.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        A matplotlib animation. Write it out with ``save("plane.gif")``, or show it with ``to_jshtml()``.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> x, y = ib.twelve_bit_task()
        >>> network = torch.nn.Sequential(torch.nn.Linear(12, 1), torch.nn.Tanh(), torch.nn.Linear(1, 2))
        >>> optimiser = torch.optim.Adam(network.parameters(), 0.1)
        >>> plane = ib.InformationPlane(network, ["1"], (x, y))
        >>> for epoch in range(2):
        ...     plane.record(epoch)
        ...     optimiser.zero_grad()
        ...     torch.nn.functional.cross_entropy(network(x), y).backward()
        ...     optimiser.step()
        >>> page = ib.plots.animate_plane(plane).to_jshtml()
        >>> page.count("data:image/png")
        2
    """
    rows, ax = _framed(plane, split, ax)
    layers = dict(list(rows.groupby("layer", sort=False)))
    lines = [
        ax.plot(path["rate"], path["relevance"], "o-", markevery=[-1], lw=0.8)[0] for path in layers.values()
    ]
    ax.legend(
        lines,
        [plain(name) for name in layers],
        title="layer",
        frameon=False,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
    )

    def draw(epoch: int) -> list[Any]:
        for line, path in zip(lines, layers.values(), strict=True):
            line.set_data(*path.loc[path["epoch"] <= epoch, ["rate", "relevance"]].to_numpy().T)
        return [*lines, ax.set_title(f"epoch {epoch}")]

    return FuncAnimation(ax.figure, draw, sorted(rows["epoch"].unique()), interval=120)  # type: ignore[arg-type]


def _framed(plane: Any, split: str, ax: Axes | None) -> tuple[pd.DataFrame, Axes]:
    table = plane if isinstance(plane, pd.DataFrame) else plane.table
    if table.empty or not (table["split"] == split).any():
        raise ValueError(
            f"nothing was recorded for the split {split!r}; splits are 'training' and 'held-out'"
        )
    rows, ax = table[table["split"] == split], axes(ax)
    first = rows.iloc[0]
    unit = first["unit"].split()[0]
    ax.axvline(first["ceiling"], color="0.6", linestyle=":")
    ax.annotate(
        "log N",
        (first["ceiling"], 0.02),
        xycoords=("data", "axes fraction"),
        color="0.4",
        ha="right",
        rotation=90,
    )
    ax.set(
        xlabel=f"I(X;T), {first['rate_kind']} ({unit})", ylabel=f"I(T;Y), {first['relevance_kind']} ({unit})"
    )
    return rows, ax
