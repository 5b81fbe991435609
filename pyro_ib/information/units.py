"""The units of a data set that are independent of each other: rows, copies, groups, or blocks of time."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from pyro_ib.information.columns import arguments_of, numbered, row_hashes
from pyro_ib.information.copies import originals
from pyro_ib.information.serial import Series
from pyro_ib.utils.inputs import rows_in

UnitKind = Literal["rows", "copies", "groups", "blocks"]
FEWEST_BLOCKS = 5
"""Blocks are shortened until there are this many, since fewer give no usable standard error."""


@dataclass(frozen=True)
class Units:
    """How some rows depend on each other.

    Attributes:
        kind: What is independent: single rows, sets of copies, the user's groups, or blocks of neighbours.
        together: A number for each row, shared by those that no split may part. They count from 0, in the
            order of the rows.
        reach: For blocks, over how many neighbours the dependence lasts.
        runs: For blocks in a table that is sorted by class, each row's class.
    """

    kind: UnitKind
    together: np.ndarray
    reach: int = 0
    runs: np.ndarray | None = None

    def take(self, rows: Tensor | np.ndarray) -> Self:
        """Return the units of some of the rows."""
        chosen = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        runs = None if self.runs is None else self.runs[chosen]
        return replace(self, together=numbered(self.together[chosen]), runs=runs)

    @property
    def labels(self) -> Tensor:
        """Each row's unit, for a standard error.

        A block is twice as long as the dependence lasts, and at least the square root of the rows, since a
        fit's errors may stay alike for longer than the data does.
        """
        if self.kind != "blocks":
            return torch.from_numpy(self.together)
        count = self.together.max() + 1
        length = max(2 * self.reach, math.isqrt(count))
        blocks = min(max(count // length, FEWEST_BLOCKS), count)
        return torch.from_numpy(self.together * blocks // count)


def units_of(data: object, groups: object = None, ordered: bool | None = None) -> Units:
    """Find out how the rows depend on each other.

    Args:
        data: The input, or a tuple of the input, the target and any further arguments. Each is a tensor, an
            array, a sparse matrix, a DataFrame, a dict of those, or ragged rows.
        groups: A label of any type for each row.
        ordered: Whether the rows are in time order. If neither this nor ``groups`` is given, it is whether
            they depend on their neighbours.
    """
    if not isinstance(ordered, bool | np.bool_ | None):
        raise ValueError(f"ordered must be True, False or None, not {ordered!r}; sort the rows by time first")
    arguments = arguments_of(data)
    together = originals(arguments) if arguments else np.arange(rows_in(data))
    kind: UnitKind = "copies" if together.max() + 1 < len(together) else "rows"
    if groups is not None:
        together = joined(together, group_numbers(groups, len(together)))
        kind = "groups"
    if not arguments:
        return Units("blocks", together, reach=1) if ordered else Units(kind, together)

    if ordered or (ordered is None and groups is None):
        series = Series.of(arguments, rows=np.unique(together, return_index=True)[1])
        if ordered or series.is_dependent():
            by_class = series.is_sorted_by_class and not ordered
            runs = numbered(row_hashes(arguments[1])) if by_class else None
            return Units("blocks", together, series.reach(), runs)
    return Units(kind, together)


def unit_labels(data: object, groups: object = None, ordered: bool | None = None) -> Tensor | None:
    """Return each row's unit for ``mean_and_error``, or ``None`` for data without rows, such as one graph."""
    if not rows_in(data) and not arguments_of(data):
        if groups is not None or ordered:
            raise ValueError("groups and ordered apply to rows, and this data has none")
        return None
    return units_of(data, groups, ordered).labels


def group_numbers(groups: object, rows: int) -> np.ndarray:
    """Check a user's groups, and number them."""
    if isinstance(groups, str):
        raise TypeError(f"groups takes a label for each row, such as table[{groups!r}], and not a name")
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"groups must have shape [{rows}], a label for each row, not {list(labels.shape)}")
    labels = labels.reshape(rows)
    if (missing := pd.isna(labels)).any():
        raise ValueError(f"groups[{missing.argmax()}] is missing; every row needs a group")
    return numbered(labels)


def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the finest grouping that parts no group of either. Both number their groups from 0."""
    rows = len(first)
    links = sparse.coo_array((np.ones(rows, bool), (first, rows + second)), shape=(2 * rows, 2 * rows))
    return numbered(connected_components(links, directed=False)[1][first])
