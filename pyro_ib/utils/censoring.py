"""Measurements that an assay could only bound, written such as "<0.5" or ">= 100"."""

import re

import numpy as np
import pandas as pd

_BOUND = re.compile(r"\s*(?:(?P<below><=?|≤)|>=?|≥)\s*(?P<number>[-+−]?[.,]?\d.*)")


def split_bounds(cells: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """Return the cells without their signs, and -1 where the value is below its cell, 1 above, or else 0."""
    values = cells.to_numpy(object, copy=True)
    sides = np.zeros(len(cells), np.int64)
    for row, cell in enumerate(values):
        if isinstance(cell, str) and (bound := _BOUND.fullmatch(cell)):
            values[row] = bound["number"]
            sides[row] = -1 if bound["below"] else 1
    return pd.Series(values, cells.index, object, cells.name), sides
