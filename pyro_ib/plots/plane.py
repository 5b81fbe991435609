"""The information plane: a point for each layer at each recorded epoch."""

from typing import Any

import pandas as pd
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm

from pyro_ib.plots.style import axes


def plot_plane(plane: Any, split: str = "training", ax: Axes | None = None) -> Axes:
    """Plot a recorder, or its table, coloured by epoch. A thin line joins the layers of one epoch."""
    rows, ax = _framed(plane, split, ax)
    scale = SymLogNorm(1, vmin=0, vmax=max(rows["epoch"].max(), 1))
    points = ax.scatter(rows["rate"], rows["relevance"], c=rows["epoch"], norm=scale, s=16, zorder=3)
    for epoch, layers in rows.groupby("epoch"):
        ax.plot(layers["rate"], layers["relevance"], color=points.to_rgba(epoch), alpha=0.25, linewidth=0.6)
    ax.figure.colorbar(points, ax=ax, label="epoch")
    return ax


def animate_plane(plane: Any, split: str = "training", ax: Axes | None = None) -> FuncAnimation:
    """Return an animation of each layer's path. Use its ``save("plane.gif")``, or ``to_jshtml()``."""
    rows, ax = _framed(plane, split, ax)
    layers = dict(list(rows.groupby("layer", sort=False)))
    lines = [
        ax.plot(path["rate"], path["relevance"], "o-", markevery=[-1], lw=0.8)[0] for path in layers.values()
    ]
    ax.legend(
        lines, [name.replace("$", r"\$") for name in layers], title="layer", frameon=False, loc="lower right"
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
