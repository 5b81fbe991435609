"""What the plots share."""

from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from pyro_ib.tables.spelling import printable


def axes(ax: Axes | None) -> Axes:
    """Return ``ax``, or the axes of a new figure, without the top and right frame."""
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def whole_ticks(ax: Axes) -> None:
    """Tick the horizontal axis at whole numbers only, as suits epochs and ranks."""
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def plain(text: object) -> str:
    """Return a user's text as a short label, which matplotlib neither sets as mathematics nor hides."""
    label = printable(str(text), 30).replace("$", r"\$")
    return " " * label.startswith("_") + label
