"""What a network used of a photo, or of a sentence."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike

from pyro_ib.plots.style import axes, plain
from pyro_ib.utils import checks

LINE_LENGTH = 64
"""The characters in a line of a sentence."""
CHARACTER_WIDTH = 0.62
"""That of a monospaced font, as a share of its size."""


def plot_photo(nats: ArrayLike, photo: Any, ax: Axes | None = None) -> Axes:
    """Lay an attribution over its photo, with a colour bar in bits.

    Args:
        nats: One map of ``AttributionIB.attribute``, [height, width].
        photo: The picture that the network saw, on any scale: [channels, height, width], [height, width,
            channels] or [height, width].
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes that were drawn on.

    Example:
        >>> import math
        >>> import torch
        >>> import pyro_ib as ib
        >>> ib.plots.plot_photo(math.log(2) * torch.eye(8), torch.rand(3, 8, 8)).get_title()
        '8.0 bits kept'
    """
    bits = _array("nats", nats) / math.log(2)
    if bits.ndim != 2:
        raise ValueError(f"nats must be one photo's map, [height, width], not {list(bits.shape)}")
    pixels = _array("photo", photo)
    if pixels.shape[-2:] == bits.shape and pixels.ndim in (2, 3):
        grey = pixels.reshape(-1, *bits.shape).mean(0)
    elif pixels.shape[:2] == bits.shape and pixels.ndim == 3:
        grey = pixels.mean(2)
    else:
        raise ValueError(f"a photo of shape {list(pixels.shape)} does not fit a map of {list(bits.shape)}")

    ax = axes(ax)
    scale = _scale(bits)
    colours = ScalarMappable(scale, "inferno")
    ax.imshow(grey, cmap="gray")
    ax.imshow(bits, cmap=colours.cmap, norm=scale, alpha=0.6)
    ax.figure.colorbar(colours, ax=ax, label="bits per pixel")
    _finish(ax, bits)
    return ax


def plot_sentence(nats: ArrayLike, tokens: Sequence[str], ax: Axes | None = None) -> Axes:
    """Write out a text with each token shaded by its attribution, and a colour bar in bits.

    Args:
        nats: One map of ``AttributionIB.attribute``, [tokens].
        tokens: The text of each token. Empty ones are left out, which suits padding.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes that were drawn on.

    Example:
        >>> import pyro_ib as ib
        >>> ib.plots.plot_sentence([0.0, 6.9, 0.7], ["a", "dull", "film"]).get_title()
        '11.0 bits kept'
    """
    bits = _array("nats", nats) / math.log(2)
    if bits.shape != (len(tokens),):
        raise ValueError(f"nats must be one text's map, of shape [{len(tokens)}], not {list(bits.shape)}")
    shown = [(plain(token), value) for token, value in zip(tokens, bits, strict=True) if token]
    places, lines = _wrapped(tokens)
    if ax is None:
        ax = plt.subplots(figsize=sentence_size(tokens), layout="constrained")[1]

    scale = _scale(bits)
    colours = ScalarMappable(scale, "Oranges")
    points_across = 0.9 * 72 * ax.bbox.width / ax.figure.dpi
    size = points_across / (LINE_LENGTH * CHARACTER_WIDTH)
    for (label, value), (column, line, width) in zip(shown, places, strict=True):
        shade = float(scale(value))
        ax.add_patch(
            Rectangle((column, line + 0.1), width - 0.2, 0.8, color=colours.cmap(shade), linewidth=0)
        )
        ink = "white" if shade > 0.65 else "black"
        centre = column + width / 2 - 0.1, line + 0.5
        ax.text(*centre, label, color=ink, size=size, family="monospace", ha="center", va="center")
    ax.set(xlim=(0, LINE_LENGTH), ylim=(lines, 0))
    ax.figure.colorbar(
        colours,
        cax=ax.inset_axes((0.25, -0.5 / lines, 0.5, 0.3 / lines)),
        orientation="horizontal",
        label="bits per token",
    )
    _finish(ax, bits)
    return ax


def sentence_size(tokens: Sequence[str]) -> tuple[float, float]:
    """Return the inches of a figure that has room for a text."""
    return 7, 1.1 + 0.3 * _wrapped(tokens)[1]


def _wrapped(tokens: Sequence[str]) -> tuple[list[tuple[int, int, int]], int]:
    """Return the column, the line and the width of each token that is shown, and the number of lines."""
    places = []
    column = line = 0
    for width in (len(plain(token)) + 1 for token in tokens if token):
        if column + width > LINE_LENGTH:
            column, line = 0, line + 1
        places.append((column, line, width))
        column += width
    return places, line + 1


def _array(name: str, values: Any) -> np.ndarray:
    return checks.tensor(name, values).detach().cpu().double().numpy()


def _scale(bits: np.ndarray) -> Normalize:
    return Normalize(0, bits.max(initial=0) or 1)


def _finish(ax: Axes, bits: np.ndarray) -> None:
    ax.set_title(f"{bits.sum():,.1f} bits kept")
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
