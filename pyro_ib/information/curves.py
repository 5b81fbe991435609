"""The most relevance that any encoder can have at each rate, for a table and for Gaussian variables."""

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import linalg

from pyro_ib.information.exact import MOST_ENTRIES, discrete_ib
from pyro_ib.information.tables import mutual_information, normalised
from pyro_ib.utils import checks
from pyro_ib.utils.indexes import by_index

LEAST_BIAS, BIAS_SHARE = 0.1, 0.25
"""Samples are refused if, once shuffled, they still share so many nats and this share of their own."""
SHUFFLES = 8


def discrete_curve(
    x: Any,
    y: ArrayLike | None = None,
    *,
    betas: ArrayLike | None = None,
    clusters: int | None = None,
    restarts: int = 4,
    seed: int = 0,
) -> pd.DataFrame:
    """Trace the information curve of a table: the most relevance that any code can have at each rate.

    It is the ceiling that a fit to the same variables can be held against.

    Args:
        x: A table [X, Y] or, with ``y``, a column of samples. Rows with a missing value are left out.
            The curve is then that of their frequencies. Values that repeat too seldom for that, such as
            those of a continuous variable, are refused: put them into bins.
        y: The column of samples of Y. Two Series are paired by their indexes.
        betas: By default 50 values, from 1 down to 0.001.
        clusters: The values that the code may take; by default as many as X has.
        restarts: The random starts, as for ``discrete_ib``.
        seed: Decides those starts.

    Returns:
        ``beta``, and ``rate`` and ``relevance`` in nats, from the least rate up.

    Example:
        >>> import pyro_ib as ib
        >>> curve = ib.discrete_curve([[9, 1], [1, 9]])
        >>> curve[["rate", "relevance"]].iloc[-1].round(3).tolist()  # H(X) and I(X;Y)
        [0.693, 0.368]
    """
    joint = normalised(x, "joint", axes=2) if y is None else _counts(x, y)
    found = discrete_ib(joint, _betas(betas, 50), clusters, restarts=restarts, seed=seed)
    return _curve(found.beta, found.rate, found.relevance)


def gaussian_curve(covariance: ArrayLike, inputs: int, *, betas: ArrayLike | None = None) -> pd.DataFrame:
    """Trace the information curve of jointly Gaussian variables, which has a closed form.

    The form is that of Chechik, Globerson, Tishby and Weiss (2005).
    Each canonical direction with a squared correlation c above β gets ½ log(c (1 − β) / (β (1 − c))) nats.

    Args:
        covariance: That of X and Y together, with X's ``inputs`` variables first.
        inputs: How many of the variables are X's.
        betas: By default 400 values, from 1 down to 0.001.

    Returns:
        ``beta``, and ``rate`` and ``relevance`` in nats, from the least rate up.

    Example:
        >>> import pyro_ib as ib
        >>> ib.gaussian_curve([[1, 0.8], [0.8, 1]], inputs=1, betas=[0.1]).round(3)
           beta   rate  relevance
        0   0.1  1.386      0.458
    """
    if isinstance(covariance, pd.DataFrame) and set(covariance.index) == set(covariance.columns):
        covariance = covariance[covariance.index]
    matrix = checks.tensor("covariance", covariance).cpu().double().numpy()
    inputs = checks.count("inputs", inputs)
    if matrix.ndim != 2 or not inputs < len(matrix) == matrix.shape[1]:
        raise ValueError(
            f"covariance must be square and wider than inputs={inputs}, not {list(matrix.shape)}"
        )
    if not (np.isfinite(matrix).all() and np.allclose(matrix, matrix.T) and linalg.eigvalsh(matrix)[0] > 0):
        raise ValueError("covariance must be finite, symmetric and positive definite")
    cross = matrix[:inputs, inputs:]
    explained = cross @ linalg.solve(matrix[inputs:, inputs:], cross.T)
    shares = linalg.eigvalsh(explained, matrix[:inputs, :inputs]).clip(0, 1 - 1e-15)
    beta = np.array([checks.number("beta", float(each), positive=True) for each in _betas(betas, 400)])[
        :, None
    ]
    growth = np.maximum(shares * (1 - beta) / (beta * (1 - shares)), 1)
    rate = np.log(growth).sum(1) / 2
    relevance = -np.log1p(-shares * (1 - 1 / growth)).sum(1) / 2
    return _curve(beta[:, 0], rate, relevance)


def _betas(given: Any, count: int) -> np.ndarray:
    return 1 / (1 + np.geomspace(0.01, 999, count)) if given is None else np.atleast_1d(given)


def _counts(x: Any, y: ArrayLike) -> np.ndarray:
    """Return the table of two columns of samples, if they repeat often enough to show their distribution."""
    x, y = (np.asarray(each.cpu() if hasattr(each, "cpu") else each) for each in by_index([x, y], "xy"))
    if x.ndim != 1 or x.shape != y.shape:
        raise ValueError(
            f"x and y must be two columns of one length, not {list(x.shape)} and {list(y.shape)}"
        )
    rows = pd.DataFrame({"x": x, "y": y}).dropna()
    x_codes, x_values = pd.factorize(rows["x"])
    y_codes, y_values = pd.factorize(rows["y"])
    shape = len(x_values), len(y_values)
    sizes = f"{shape[0]:,} values of x by {shape[1]:,} of y"
    if math.prod(shape) > MOST_ENTRIES:
        raise ValueError(f"{sizes} is too many; put them into bins, as by pd.qcut")

    def table(y_codes: np.ndarray) -> np.ndarray:
        return np.bincount(x_codes * shape[1] + y_codes, minlength=math.prod(shape)).reshape(shape)

    counts = table(y_codes)
    stream = np.random.default_rng(0)
    bias = np.mean([mutual_information(table(stream.permutation(y_codes))) for _ in range(SHUFFLES)])
    if bias > max(LEAST_BIAS, BIAS_SHARE * mutual_information(counts)):
        raise ValueError(
            f"{len(rows):,} rows are too few for {sizes}: shuffled, they would still share {bias:.2f} nats; "
            "put the values into fewer bins, as by pd.qcut"
        )
    return counts


def _curve(beta: np.ndarray, rate: np.ndarray, relevance: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame({"beta": beta, "rate": rate, "relevance": relevance})
    return table.sort_values("beta", ascending=False, ignore_index=True)
