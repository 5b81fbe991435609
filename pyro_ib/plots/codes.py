"""A code: where it puts the items, how noisy it is, and how many dimensions it uses."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from numpy.typing import ArrayLike
from scipy import ndimage
from sklearn.utils.extmath import randomized_svd

from pyro_ib.core.pair import Pair
from pyro_ib.diagnostics.codes import Code, code_of
from pyro_ib.plots.style import axes, plain, whole_ticks
from pyro_ib.utils import checks

MOST_CLASSES = 20
MOST_BARS = 200
ELLIPSES = 5
"""How many posteriors are drawn where there are no classes."""
PRIOR_ENTRIES = 20_000_000


def plot_codes(
    pair: Pair, x: Any, y: ArrayLike | None = None, ax: Axes | None = None, *, rows: int = 400
) -> Axes:
    """Draw each item's code as a dot, and a few whole posteriors, to show what the bottleneck tells apart.

    A dot is the mean of q(z | x). An ellipse spans two standard deviations of it, so items within one are
    confused with each other. The most central item of each class gets one or, without classes, that of each
    fifth of the items. Dashed contours hold 50% and 95% of the prior. A code of more than two dimensions is
    projected on the plane in which its means vary most.

    Args:
        pair: A pair with a continuous code of at least 2 dimensions.
        x: The items to encode, which are rows, the rows of MIB's first view, or a graph.
        y: A class or a number for each item, [items], to colour by.
        ax: The matplotlib axes to draw on; by default those of a new figure.
        rows: The most items to draw, taken at even spaces.

    Returns:
        The axes that were drawn on.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> x = torch.randn(200, 5)
        >>> y = (x[:, 0] > 0).long()
        >>> pair = ib.VIB(5, 2, latent=2, hidden=(16,))
        >>> history = ib.fit(pair, (x, y), beta=0.05, epochs=9, learning_rate=0.05, progress=False)
        >>> ib.plots.plot_codes(pair, x, y).get_xlabel()
        'z[0]'
    """
    code = _code(pair, x, checks.count("rows", rows))
    count, width = int(code.items[-1]) + 1, code.mean.shape[1]
    if width < 2:
        raise ValueError("plot_codes needs a code of at least 2 dimensions")
    values = np.zeros(count) if y is None else np.asarray(y.cpu() if isinstance(y, torch.Tensor) else y)
    if rows > 1 and values.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"y must have shape [{count}], one value to colour each row by, not {list(values.shape)}"
        )
    mean = code.mean.cpu().double().numpy()
    plane = np.eye(2) if width == 2 else _principal_plane(mean)
    centres = mean @ plane

    ax = axes(ax)
    shown = values.ravel()[code.items.numpy()]
    colours = _draw_centres(ax, centres, shown)
    if code.scale is not None:
        few = _central_items(centres, shown)
        covariances = np.einsum("da,nd,db->nab", plane, code.scale.cpu().numpy()[few] ** 2, plane)
        _draw_ellipses(ax, centres[few], covariances, colours[few])
    if code.prior is not None:
        draws = 100_000 if width == 2 else max(min(20_000, PRIOR_ENTRIES // width), 2000)
        with pair.evaluating():
            _draw_contours(ax, code.projected_prior(torch.from_numpy(plane), draws).numpy())
    ax.autoscale_view()
    names = ("z[0]", "z[1]") if width == 2 else ("z, first principal axis", "z, second principal axis")
    ax.set(xlabel=names[0], ylabel=names[1], aspect="equal")
    return ax


def plot_dimensions(pair: Pair, x: Any, ax: Axes | None = None) -> Axes:
    """Plot how much the code keeps along each of its principal axes, to show how many it needs.

    Under a round prior a code may lie at any angle, so that every dimension seems to be in use while a few
    directions hold everything. The bars are those directions, in which the means vary most against the noise.
    The grey line is the code's own dimensions, which may repeat each other. Each figure is the mean KL from
    the Gaussian that fits best along that axis, in nats per item. That is an upper bound or, for a code that
    is not Gaussian, an estimate. Of more than 200, the largest are drawn.

    Args:
        pair: A pair with a continuous, random code.
        x: The items to encode, which are rows or a graph. At most 2,000 are read.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes that were drawn on.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> x = torch.randn(200, 5)
        >>> y = (x[:, 0] > 0).long()
        >>> pair = ib.VIB(5, 2, latent=6, hidden=(16,))
        >>> history = ib.fit(pair, (x, y), beta=0.1, epochs=9, learning_rate=0.05, progress=False)
        >>> len(ib.plots.plot_dimensions(pair, x).patches)
        6
    """
    code = _code(pair, x, 2000)
    rates = code.rate_by_dimension().sort(descending=True).values.cpu().numpy()[:MOST_BARS]
    along_axes = _rate_by_principal_axis(code)
    ax = axes(ax)
    ax.bar(np.arange(1, len(along_axes) + 1), along_axes, label="principal axes")
    ax.plot(np.arange(1, len(rates) + 1), rates, ".-", color="0.45", linewidth=1, label="dimensions of z")
    ax.legend(frameon=False, loc="upper right")
    ax.margins(y=0.2)
    whole_ticks(ax)
    ax.set(
        xlabel="rank",
        ylabel=f"rate, {'upper bound' if code.posterior is None else 'estimate'} (nats per item)",
    )
    return ax


def _code(pair: Pair, x: object, most: int) -> Code:
    code = code_of(pair, x, most)
    if code is None:
        raise TypeError(f"this {type(pair).__name__} has no continuous code to draw")
    return code


def _rate_by_principal_axis(code: Code) -> np.ndarray:
    """Return ``rate_by_dimension`` along the principal axes of the means in units of noise, largest first."""
    assert code.scale is not None
    mean, variance = code.mean.cpu().double().numpy(), code.scale.cpu().double().numpy().clip(1e-6) ** 2
    noise = variance.mean(0)
    signal = (mean - mean.mean(0)) / np.sqrt(noise)
    _, sizes, directions = randomized_svd(signal, min(MOST_BARS, *signal.shape), n_iter=2, random_state=0)
    own_noise = (variance / noise) @ directions.T**2
    rates = (np.log1p(sizes**2 / len(mean)) - np.log(own_noise).mean(0)) / 2
    return np.sort(rates)[::-1]


def _are_classes(values: np.ndarray) -> bool:
    return values.dtype.kind not in "iuf" or len(np.unique(values)) <= MOST_CLASSES


def _central_items(centres: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the item nearest to the median of each class, or of each equal share of the items."""
    groups, names = pd.factorize(values, sort=True, use_na_sentinel=False)
    if not 1 < len(names) <= MOST_CLASSES:
        ranks = (centres[:, 0] if _are_classes(values) else values).argsort().argsort()
        groups = ranks * ELLIPSES // len(ranks)
    medians = pd.DataFrame(centres).groupby(groups).transform("median").to_numpy()
    distances = pd.Series(np.linalg.norm(centres - medians, axis=1))
    return distances.groupby(groups).idxmin().to_numpy()


def _principal_plane(mean: np.ndarray) -> np.ndarray:
    """Return the two directions in which the means vary most, [dimensions, 2]."""
    centred = mean - mean.mean(0)
    padded = np.concatenate([centred, np.zeros_like(centred[:1])])  # One item still gives two directions.
    return np.ascontiguousarray(np.linalg.svd(padded, full_matrices=False)[2][:2].T)


def _draw_ellipses(ax: Axes, centres: np.ndarray, covariances: np.ndarray, colours: np.ndarray) -> None:
    variances, directions = np.linalg.eigh(covariances)
    radii = 2 * np.sqrt(variances.clip(0))
    angles = np.degrees(np.arctan2(directions[:, 1, 0], directions[:, 0, 0]))
    ellipses = EllipseCollection(
        2 * radii[:, 0], 2 * radii[:, 1], angles, units="xy", offsets=centres, offset_transform=ax.transData
    )
    ellipses.set(facecolor=colours * [1, 1, 1, 0.1], edgecolor=colours, linewidth=1)
    ax.add_collection(ellipses, autolim=False)
    ax.update_datalim(np.concatenate([centres - radii[:, 1:], centres + radii[:, 1:]]))


def _draw_contours(ax: Axes, draws: np.ndarray) -> None:
    """The projection of any prior is known through its draws."""
    low, high = np.quantile(draws, [0.002, 0.998], axis=0)
    counts, *edges = np.histogram2d(
        draws[:, 0], draws[:, 1], 60, np.c_[low - (high - low) / 8, high + (high - low) / 8]
    )
    density = ndimage.gaussian_filter(counts, 1.5)
    ordered = np.sort(density.ravel())
    levels = np.unique(ordered[np.searchsorted(ordered.cumsum() / ordered.sum(), [0.05, 0.5])])
    across, up = ((each[1:] + each[:-1]) / 2 for each in edges)
    lines = ax.contour(
        across, up, density.T, levels, colors="0.25", linewidths=0.8, linestyles="--", zorder=4
    )
    lines.sticky_edges.x[:], lines.sticky_edges.y[:] = [], []


def _draw_centres(ax: Axes, centres: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Mark the means, add a key, and return each row's colour."""
    left, up = centres.T
    classes, index = np.unique(values, return_inverse=True)
    if not _are_classes(values):
        points = ax.scatter(left, up, c=values, s=6, zorder=3)
        ax.figure.colorbar(points, ax=ax, label="y")
        return points.to_rgba(values)
    palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    colours = palette(index % MOST_CLASSES)
    marks = [
        ax.scatter(left[index == k], up[index == k], c=colours[index == k], s=6, zorder=3)
        for k in range(len(classes))
    ]
    if 1 < len(classes) <= MOST_CLASSES:
        names = [plain(name) for name in classes]
        ax.legend(marks, names, frameon=False, markerscale=2.5, loc="center left", bbox_to_anchor=(1, 0.5))
    return colours
