"""Exact information in tables of probabilities or counts. A table need not sum to 1, and 0 log 0 is 0.

A table may be an array, or have labels: a ``crosstab``, a ``value_counts()`` of one column or several, or a
dict of counts. Each level of its labels is a variable, and its margins are left out.
"""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import special

from pyro_ib.information.labelled import as_array, labelled, matched
from pyro_ib.utils import checks


def per_nat(unit: str) -> float:
    """Return how many of ``unit`` make a nat."""
    if not isinstance(unit, str):
        raise ValueError("unit must be 'nats' or 'bits'; to use samples, count them first, as by pd.crosstab")
    if unit not in ("nats", "bits"):
        raise ValueError(f"unit must be 'nats' or 'bits', not {unit!r}")
    return 1.0 if unit == "nats" else 1 / math.log(2)


def normalised(table: ArrayLike, name: str = "the table", axes: int | None = None) -> np.ndarray:
    """Return a user's table as probabilities in float64."""
    if (with_labels := labelled(table, name)) is not None:
        table = as_array(with_labels, axes)
    values = checks.tensor(name, table).detach().to("cpu", torch.float64)
    if not values.ndim or axes not in (None, values.ndim):
        raise ValueError(f"{name} must have {axes or 'one or more'} axes, not shape {list(values.shape)}")
    checks.refuse(~values.isfinite(), values, name, "entries must be finite, with no NaN")
    checks.refuse(values < 0, values, name, "probabilities and counts cannot be negative")
    if not values.any():
        raise ValueError(f"{name} is empty or all zero, so it holds no distribution")
    values = values / values.max()
    return (values / values.sum()).numpy()


def entropy(table: ArrayLike, unit: str = "nats") -> float:
    """Compute how uncertain the outcome of a discrete distribution is.

    Args:
        table: Probabilities or counts, of any shape. They need not sum to 1.
        unit: ``"nats"`` or ``"bits"``.

    Returns:
        The exact entropy of all the table's axes together.

    Example:
        >>> import pyro_ib as ib
        >>> round(ib.entropy([2, 1, 1], unit="bits"), 3)
        1.5
    """
    return _entropy(normalised(table)) * per_nat(unit)


def conditional_entropy(joint: ArrayLike, unit: str = "nats") -> float:
    """Compute how uncertain Y still is once X is known.

    Args:
        joint: Probabilities or counts, [values of X, values of Y]. They need not sum to 1.
        unit: ``"nats"`` or ``"bits"``.

    Returns:
        The exact H(Y | X).

    Example:
        One value of X decides Y, and the other leaves both values equally likely.

        >>> import pyro_ib as ib
        >>> round(ib.conditional_entropy([[2, 0], [1, 1]], unit="bits"), 3)
        0.5
    """
    p = normalised(joint, axes=2)
    return max(0.0, _entropy(p) - _entropy(p.sum(1))) * per_nat(unit)


def kl_divergence(p: ArrayLike, q: ArrayLike, unit: str = "nats") -> float:
    """Compute how far one discrete distribution is from another.

    Args:
        p: The probabilities or counts of the true distribution, of any shape. They need not sum to 1.
        q: Those of the distribution that stands in for it, of the same shape. If both have labels, as
            ``value_counts()`` do, they are matched by those, and an outcome that one lacks counts 0 in it.
        unit: ``"nats"`` or ``"bits"``.

    Returns:
        The exact KL(p ‖ q). It is infinite if ``q`` rules out something that ``p`` allows.

    Example:
        >>> import pyro_ib as ib
        >>> round(ib.kl_divergence([1, 0], [0.5, 0.5], unit="bits"), 3)
        1.0
        >>> ib.kl_divergence([0.5, 0.5], [1, 0])
        inf
    """
    p, q = matched(p, q)
    p, q = normalised(p, "p"), normalised(q, "q")
    if p.shape != q.shape:
        raise ValueError(f"p and q must have one shape, not {list(p.shape)} and {list(q.shape)}")
    return max(0.0, float(special.rel_entr(p, q).sum())) * per_nat(unit)


def mutual_information(joint: ArrayLike, unit: str = "nats") -> float:
    """Compute how much two discrete variables tell of each other.

    Args:
        joint: Probabilities or counts, [values of X, values of Y]. They need not sum to 1.
        unit: ``"nats"`` or ``"bits"``.

    Returns:
        The exact I(X;Y) of the table. Counts from few samples overstate that of their source.

    Example:
        A fair bit is sent through a channel that flips it one time in ten.

        >>> import pyro_ib as ib
        >>> round(ib.mutual_information([[45, 5], [5, 45]], unit="bits"), 3)
        0.531
    """
    per_nat(unit)  # Two columns of samples are named as such, before the first is refused as a table.
    return conditional_mutual_information(normalised(joint, axes=2)[..., None], unit)


def conditional_mutual_information(joint: ArrayLike, unit: str = "nats") -> float:
    """Compute how much two discrete variables tell of each other once a third is known.

    Args:
        joint: Probabilities or counts, [values of X, values of Y, values of Z]. They need not sum to 1.
        unit: ``"nats"`` or ``"bits"``.

    Returns:
        The exact I(X;Y | Z).

    Example:
        Two fair bits are independent, but given their exclusive or, each decides the other.

        >>> import pyro_ib as ib
        >>> xor = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
        >>> round(ib.conditional_mutual_information(xor, unit="bits"), 3)
        1.0
    """
    p = normalised(joint, axes=3)
    nats = _entropy(p.sum(0)) + _entropy(p.sum(1)) - _entropy(p) - _entropy(p.sum((0, 1)))
    return max(0.0, nats) * per_nat(unit)


def _entropy(p: np.ndarray) -> float:
    return float(special.entr(p).sum())
