"""Weights that make real and generated rows count alike, however many there are of each."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pyro
from torch import Tensor

from pyro_ib.utils import checks


def sources(value: Any, rows: int) -> Tensor:
    """Return a user's ``y`` as [rows], having checked that it is 1 or 0."""
    y = checks.one_per_row(checks.tensor("y", value), rows)
    if checks.reads_values(y):
        checks.refuse((y != 0) & (y != 1), y, "y", "it must be 1 for a real row and 0 for a generated one")
    return y


def equal_mix(y: Tensor) -> Tensor:
    """Return weights with mean 1 that give each kind of row present the same total."""
    real = y.mean()
    return 1 / (real.where(y > 0, 1 - real) * (1 + ((real > 0) & (real < 1))))


def weighted(weights: Tensor | None) -> AbstractContextManager[Any]:
    """Scale the sites of each row by its weight, without Pyro's check, which waits for the device."""
    with pyro.validation_enabled(False):
        return nullcontext() if weights is None else pyro.poutine.scale(scale=weights)
