"""The most relevance that any encoder can have at each rate, for a table and for Gaussian variables."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from pyro_ib.information.exact import MOST_ENTRIES, cluster_count, discrete_ib
from pyro_ib.information.tables import normalised
from pyro_ib.utils import checks


def discrete_curve(
    x: Any, y: Any = None, *, betas: Any = None, clusters: int | None = None, restarts: int = 4, seed: int = 0
) -> pd.DataFrame:
    """Trace the information curve of a table: the most relevance that any code can have at each rate.

    It is the ceiling that a fit to the same variables can be held against.

    Args:
        x: A table [X, Y] or, with ``y``, a column of samples. Rows with a missing value are left out.
            The curve is then that of their frequencies, which overstate relevance when rows are few.
        y: The column of samples of Y.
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
    joint = normalised(x, "joint", axes=2) if y is None else _counts(x, y, clusters)
    betas = 1 / (1 + np.geomspace(0.01, 999, 50)) if betas is None else np.atleast_1d(betas)
    found = discrete_ib(joint, betas, clusters, restarts=restarts, seed=seed)
    return _curve(found.beta, found.rate, found.relevance)


def gaussian_curve(covariance: Any, inputs: int, *, betas: Any = None) -> pd.DataFrame:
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
    matrix, inputs = (
        checks.tensor("covariance", covariance).cpu().double().numpy(),
        checks.count("inputs", inputs),
    )
    if matrix.ndim != 2 or not inputs < len(matrix) == matrix.shape[1]:
        raise ValueError(
            f"covariance must be square and wider than inputs={inputs}, not {list(matrix.shape)}"
        )
    if not (np.isfinite(matrix).all() and np.allclose(matrix, matrix.T) and linalg.eigvalsh(matrix)[0] > 0):
        raise ValueError("covariance must be finite, symmetric and positive definite")
    cross = matrix[:inputs, inputs:]
    explained = cross @ linalg.solve(matrix[inputs:, inputs:], cross.T)
    shares = linalg.eigvalsh(explained, matrix[:inputs, :inputs]).clip(0, 1 - 1e-15)
    betas = 1 / (1 + np.geomspace(0.01, 999, 400)) if betas is None else np.atleast_1d(betas)
    beta = np.array([checks.number("beta", float(each), positive=True) for each in betas])[:, None]
    growth = np.maximum(shares * (1 - beta) / (beta * (1 - shares)), 1)
    return _curve(beta[:, 0], np.log(growth).sum(1) / 2, -np.log1p(-shares * (1 - 1 / growth)).sum(1) / 2)


def _counts(x: Any, y: Any, clusters: int | None) -> np.ndarray:
    x, y = (np.asarray(column.cpu() if hasattr(column, "cpu") else column) for column in (x, y))
    if x.ndim != 1 or x.shape != y.shape:
        raise ValueError(
            f"x and y must be two columns of one length, not {list(x.shape)} and {list(y.shape)}"
        )
    rows = pd.DataFrame({"x": x, "y": y}).dropna()
    (first, values), (second, labels) = (pd.factorize(rows[name]) for name in "xy")
    cluster_count(len(values), clusters)
    if len(values) * len(labels) > MOST_ENTRIES:
        raise ValueError(
            f"{len(values):,} values of x by {len(labels):,} of y is too many; put them into bins"
        )
    shape = len(values), len(labels)
    return np.bincount(first * shape[1] + second, minlength=shape[0] * shape[1]).reshape(shape)


def _curve(beta: np.ndarray, rate: np.ndarray, relevance: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame({"beta": beta, "rate": rate, "relevance": relevance})
    return table.sort_values("beta", ascending=False, ignore_index=True)
