"""Exact information in tables of probabilities or counts. A table need not sum to 1, and 0 log 0 is 0."""

import math
from typing import Any

import numpy as np
import torch
from scipy import special

from pyro_ib import checks


def per_nat(unit: str) -> float:
    """Return how many of ``unit`` make a nat."""
    if unit not in ("nats", "bits"):
        raise ValueError(f"unit must be 'nats' or 'bits', not {unit!r}")
    return 1.0 if unit == "nats" else 1 / math.log(2)


def normalised(table: Any, name: str = "the table", axes: int | None = None) -> np.ndarray:
    """Return a user's table as probabilities in float64."""
    values = checks.tensor(name, table).detach().to("cpu", torch.float64)
    if not values.ndim or axes not in (None, values.ndim):
        raise ValueError(f"{name} must have {axes or 'one or more'} axes, not shape {list(values.shape)}")
    checks.refuse(~values.isfinite(), values, name, "entries must be finite, with no NaN")
    checks.refuse(values < 0, values, name, "probabilities and counts cannot be negative")
    if not values.any():
        raise ValueError(f"{name} is empty or all zero, so it holds no distribution")
    values = values / values.max()
    return (values / values.sum()).numpy()


def entropy(table: Any, unit: str = "nats") -> float:
    """Return the entropy of all the table's axes together."""
    return _entropy(normalised(table)) * per_nat(unit)


def conditional_entropy(joint: Any, unit: str = "nats") -> float:
    """Return H(Y | X) for a table [X, Y]."""
    p = normalised(joint, axes=2)
    return max(0.0, _entropy(p) - _entropy(p.sum(1))) * per_nat(unit)


def kl_divergence(p: Any, q: Any, unit: str = "nats") -> float:
    """Return KL(p ‖ q), which is infinite if q rules out something that p allows."""
    p, q = normalised(p, "p"), normalised(q, "q")
    if p.shape != q.shape:
        raise ValueError(f"p and q must have one shape, not {list(p.shape)} and {list(q.shape)}")
    return max(0.0, float(special.rel_entr(p, q).sum())) * per_nat(unit)


def mutual_information(joint: Any, unit: str = "nats") -> float:
    """Return I(X;Y) for a table [X, Y]."""
    return conditional_mutual_information(normalised(joint, axes=2)[..., None], unit)


def conditional_mutual_information(joint: Any, unit: str = "nats") -> float:
    """Return I(X;Y | Z) for a table [X, Y, Z]."""
    p = normalised(joint, axes=3)
    nats = _entropy(p.sum(0)) + _entropy(p.sum(1)) - _entropy(p) - _entropy(p.sum((0, 1)))
    return max(0.0, nats) * per_nat(unit)


def _entropy(p: np.ndarray) -> float:
    return float(special.entr(p).sum())
