"""Information in a layer's activations, [rows, ...].

A deterministic layer keeps all of a continuous input, so each estimate describes the layer after an
assumed loss: bins, or added noise. None can pass log N, where N rows are all distinguishable.

Each figure for I(T;Y) has a ``baseline``: the same estimate with the labels shuffled, where the truth is 0.
"""

import math
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_ib.information.bounds import Bounds, Figure, Kind, frequency_surprise, mean_and_error
from pyro_ib.information.tables import per_nat
from pyro_ib.utils import checks
from pyro_ib.utils.indexes import by_index

NEAR_CEILING, LEAST_BIAS = 0.95, 0.02
BLOCK = 1 << 21
"""The distances that the kernel estimator holds at one time."""


class CeilingWarning(UserWarning):
    """An estimate says more about the number of rows than about the layer."""


class BiasWarning(CeilingWarning):
    """An estimate of I(T;Y) would be more than half as large if the labels were shuffled."""


def binned_information(
    activations: ArrayLike,
    labels: ArrayLike | None = None,
    bins: int = 30,
    *,
    width: float | None = None,
    unit: str = "nats",
) -> Bounds:
    """Estimate how much a layer of any network keeps of its input and of the labels, by binning its output.

    Each activation is put into a bin, so that each row becomes a pattern T of bins. The entropy of those
    patterns estimates I(X;T), and their mutual information with the labels I(T;Y). The result depends on the
    bins, and cannot pass the log of the number of rows. It warns when it is near that ceiling, or when
    shuffled labels score over half as much as the real ones.

    Args:
        activations: The layer's output, [rows, ...], with at least 2 rows.
        labels: A class for each row, [rows]. Without them only I(X;T) is estimated.
        bins: How many equal bins span the activations, from the least to the greatest.
        width: The width of a bin in the activations' own unit, in place of their number.
        unit: ``"nats"`` or ``"bits"``.

    Returns:
        A ``Bounds`` whose ``rate`` is I(X;T) and whose ``relevance`` is I(T;Y). The latter's ``baseline`` is
        the same estimate with the labels shuffled.

    Example:
        Four equally common values hold 2 bits, of which one tells the label.

        >>> import torch
        >>> import pyro_ib as ib
        >>> layer = torch.arange(400.0)[:, None] % 4
        >>> found = ib.binned_information(layer, (layer[:, 0] > 1).long(), unit="bits")
        >>> round(found.rate.value, 3), round(found.relevance.value, 3)
        (2.0, 1.0)
    """
    t, y = _checked(activations, labels)
    t, bins = t - t.min(), checks.count("bins", bins)
    checks.unused("beside width", bins=width is not None and bins != 30)
    if width is None:
        index = (t * (bins / t.max().clamp(min=1e-300))).floor().clamp(max=bins - 1)
    else:
        index = (t / checks.number("width", width, positive=True)).floor()
    rows = np.ascontiguousarray(index.numpy())
    as_bytes = rows.view(f"V{rows.strides[0]}")[:, 0]
    patterns = torch.from_numpy(np.unique(as_bytes, return_inverse=True)[1])
    surprise = frequency_surprise(patterns)
    rate = _rate(surprise, "estimate", unit)
    if y is None:
        return Bounds(rate, None)
    real, shuffled = (
        surprise + frequency_surprise(each) - frequency_surprise(patterns * len(y) + each)
        for each in (y, _shuffled(y))
    )
    return Bounds(rate, _relevance(real, shuffled, y, "estimate", unit))


def kernel_information(
    activations: ArrayLike,
    labels: ArrayLike | None = None,
    noise_variance: float = 0.1,
    *,
    unit: str = "nats",
) -> Bounds:
    """Measure how much a layer of any network would keep of its input if noise were added to its output.

    T is the activations plus Gaussian noise, and X is one of these rows. The distances between rows then
    bound I(X;T) from both sides (Kolchinsky and Tracey, 2017), with no bins to choose. Time grows with the
    square of the number of rows, and memory does not. It warns as ``binned_information`` does.

    Args:
        activations: The layer's output, [rows, ...], with at least 2 rows.
        labels: A class for each row, [rows]. Without them only I(X;T) is measured.
        noise_variance: The variance of the noise on each activation, in the square of their own unit.
        unit: ``"nats"`` or ``"bits"``.

    Returns:
        A ``Bounds`` whose ``rate`` is the upper bound on I(X;T) and whose ``rate_lower`` is the lower. Its
        ``relevance``, I(T;Y), is a difference of two upper bounds, and so only an estimate.

    Example:
        Two values that lie far apart hold 1 bit, in spite of the noise.

        >>> import torch
        >>> import pyro_ib as ib
        >>> layer = 10 * (torch.arange(100.0)[:, None] % 2)
        >>> found = ib.kernel_information(layer, unit="bits")
        >>> round(found.rate_lower.value, 3), round(found.rate.value, 3)
        (1.0, 1.0)
    """
    t, y = _checked(activations, labels)
    t = (t - t.mean(0)) / math.sqrt(2 * checks.number("noise_variance", noise_variance, positive=True))
    norms = t.square().sum(1)
    upper, lower, *within = torch.ones(4, len(t), dtype=torch.float64, device="cpu")
    labellings = [] if y is None else [y, _shuffled(y)]
    for rows in torch.arange(len(t), device="cpu").split(max(1, BLOCK // len(t))):
        exponent = torch.addmm(-norms, t[rows], t.T, alpha=2).sub_(norms[rows, None])
        exponent[torch.arange(len(rows), device="cpu"), rows] = 0
        near = exponent.clamp_(-80, 0).float().div_(4).exp_()
        lower[rows] = near.sum(1).double()
        upper[rows] = near.square_().square_().sum(1).double()
        for sums, each in zip(within, labellings, strict=False):
            sums[rows] = near.where(each[rows, None] == each, 0).sum(1).double()
    rate = _rate((len(t) / upper).log(), "upper bound", unit)
    terms = [
        frequency_surprise(each) + (sums / upper).log()
        for sums, each in zip(within, labellings, strict=False)
    ]
    return Bounds(
        rate,
        None if y is None else _relevance(terms[0], terms[1], y, "estimate", unit),
        rate_lower=_rate((len(t) / lower).log(), "lower bound", unit, warn=False),
    )


def decoder_information(
    activations: ArrayLike, labels: ArrayLike, *, unit: str = "nats", seed: int = 0
) -> Figure:
    """Measure how much a layer says about the labels, by how well a linear classifier reads them from it.

    A logistic regression is fitted to half the rows and scored on the others. The entropy of the labels less
    its cross-entropy is a lower bound on I(T;Y). Unlike bins, it is not inflated by a wide layer, but it
    misses what no linear classifier can read.

    Args:
        activations: The layer's output, [rows, ...], with at least 2 rows.
        labels: A class for each row, [rows].
        unit: ``"nats"`` or ``"bits"``.
        seed: Decides which rows go into each half.

    Returns:
        A ``Figure`` with the bound as its ``value``, and a ``standard_error``.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> labels = torch.arange(1000) % 2
        >>> layer = torch.rand(1000, 3) + 5 * labels[:, None]
        >>> found = ib.decoder_information(layer, labels, unit="bits")
        >>> round(found.value, 1), found.kind
        (1.0, 'lower bound')
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    t, y = _checked(activations, labels)
    if y is None:
        raise ValueError("the decoder needs labels")
    stream = torch.Generator().manual_seed(checks.count("seed", seed, least=0))
    order = torch.randperm(len(y), generator=stream, device="cpu")
    seen, held_out = order[::2], order[1::2]
    if len(y[seen].unique()) < 2:
        raise ValueError("the decoder needs at least 2 classes in each half of the rows")
    rows = StandardScaler().fit(t[seen].numpy()).transform(t.numpy())

    def terms(y: Tensor) -> Tensor:
        decoder = LogisticRegression(max_iter=2000).fit(rows[seen.numpy()], y[seen].numpy())
        probabilities = torch.zeros(len(held_out), int(y.max()) + 1, dtype=torch.float64, device="cpu")
        probabilities[:, decoder.classes_] = torch.from_numpy(decoder.predict_proba(rows[held_out.numpy()]))
        # One row of smoothing keeps a class that the decoder never saw from costing infinitely much.
        probabilities = (len(seen) * probabilities + 1 / probabilities.shape[1]) / (len(seen) + 1)
        return frequency_surprise(y[held_out]) + probabilities.gather(1, y[held_out, None])[:, 0].log()

    mixed = y.clone()
    mixed[seen], mixed[held_out] = _shuffled(y[seen]), _shuffled(y[held_out])
    return _relevance(terms(y), terms(mixed), y[held_out], "lower bound", unit)


def _shuffled(y: Tensor) -> Tensor:
    return y[torch.randperm(len(y), generator=torch.Generator().manual_seed(1), device="cpu")]


def _checked(activations: ArrayLike, labels: ArrayLike | None) -> tuple[Tensor, Tensor | None]:
    activations, labels = by_index([activations, labels], ["activations", "labels"])
    t = checks.tensor("activations", activations).detach().to("cpu", torch.float64)
    if not t.ndim or len(t) < 2 or not t.numel():
        raise ValueError(f"activations must have at least 2 rows and a column, not shape {list(t.shape)}")
    checks.refuse(~t.isfinite(), t, "activations", "they must be finite, with no NaN; has training diverged?")
    if labels is None:
        return t.reshape(len(t), -1), None
    names = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if names.shape not in ((len(t),), (len(t), 1)):
        raise ValueError(f"labels must have shape [{len(t)}], a class for each row, not {list(names.shape)}")
    if pd.isna(names).any() or (names.dtype.kind == "f" and (names % 1 != 0).any()):
        raise ValueError("labels must be classes, with no NaN or fraction; put a continuous target into bins")
    return t.reshape(len(t), -1), torch.from_numpy(np.unique(names.ravel(), return_inverse=True)[1])


def _figure(quantity: str, nats: Tensor, kind: Kind, ceiling: float, unit: str) -> Figure:
    value, error = mean_and_error(nats * per_nat(unit))
    return Figure(quantity, value, kind, error, ceiling * per_nat(unit), f"{unit} per row")


def _rate(nats: Tensor, kind: Kind, unit: str, warn: bool = True) -> Figure:
    figure = _figure("I(X;T)", nats, kind, math.log(len(nats)), unit)
    if warn and nats.mean() > NEAR_CEILING * math.log(len(nats)):
        warnings.warn(
            f"I(X;T) is near its ceiling of log N = {figure.ceiling:.2f} {unit}: most rows are distinct, "
            "so I(T;Y) errs high too; use more rows, wider bins or more noise",
            CeilingWarning,
            stacklevel=3,
        )
    return figure


def _relevance(nats: Tensor, shuffled: Tensor, y: Tensor, kind: Kind, unit: str) -> Figure:
    figure = _figure("I(T;Y)", nats, kind, frequency_surprise(y).mean().item(), unit)
    figure = replace(figure, baseline=shuffled.mean().item() * per_nat(unit))
    if shuffled.mean() > max(nats.mean().item() / 2, LEAST_BIAS):
        warnings.warn(
            f"I(T;Y) is mostly bias: it is {figure.value:.2f} {unit}, and {figure.baseline:.2f} with the "
            "labels shuffled; use more rows, wider bins or more noise, or decoder_information",
            BiasWarning,
            stacklevel=3,
        )
    return figure
