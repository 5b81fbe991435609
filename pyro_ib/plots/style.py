"""What the plots share."""

from matplotlib import pyplot as plt
from matplotlib.axes import Axes


def axes(ax: Axes | None) -> Axes:
    """Return ``ax``, or the axes of a new figure, without the top and right frame."""
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    return ax
