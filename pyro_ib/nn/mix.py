"""Weights for the rows of a plate, such as those that make real and generated rows count alike."""

from contextlib import AbstractContextManager, nullcontext

import pyro
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_ib.utils import checks


def real_or_generated(y: ArrayLike | None, rows: int, like: Tensor) -> Tensor | None:
    """Return a user's ``y``, if any, as [rows] in the dtype and on the device of ``like``. It is 1 or 0."""
    if y is None:
        return None
    labels = checks.one_per_row(checks.tensor("y", y), rows)
    if checks.reads_values(labels):
        neither = (labels != 0) & (labels != 1)
        checks.refuse(neither, labels, "y", "it must be 1 for a real row and 0 for a generated one")
    return labels.to(like)


def equal_mix(y: Tensor) -> Tensor:
    """Return weights with mean 1 that give each kind of row present the same total."""
    real_share = y.mean()
    own_share = real_share.where(y > 0, 1 - real_share)
    kinds = 1 + ((real_share > 0) & (real_share < 1))
    return 1 / (own_share * kinds)


def weighted(weights: Tensor | None) -> AbstractContextManager[object]:
    """Return ``poutine.scale`` by each row's weight, without Pyro's check, which waits for the device."""
    if weights is None:
        return nullcontext()
    with pyro.validation_enabled(False):
        return pyro.poutine.scale(scale=weights)
