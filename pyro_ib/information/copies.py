"""Which rows are copies of each other, and which are merely equal, as rows of a few categories must be."""

from collections.abc import Sequence

import numpy as np

from pyro_ib.information.columns import Matrix, column_range, dense_columns, numbered, row_hashes, width

LEVELS = 32
"""A column of fractions that has no more values than this is discrete."""
COMMON_SHARE, COMMON_COUNT = 0.05, 10
"""A row that exceeds both is a common case, such as an empty basket, and not a copy."""
EXCESS = 4
"""How many times more often than by coincidence a discrete row must occur to count as copied."""


def originals(arguments: Sequence[Sequence[Matrix]]) -> np.ndarray:
    """Return a number for each row, which its copies share.

    Rows with equal inputs are copies, unless they are discrete and would coincide about as often anyway, or
    are a common case in a table that was not repeated as a whole. Those rows are copies only if their other
    arguments are equal too, and either hold a continuous value or show that the whole table was repeated.
    """
    inputs = arguments[0]
    same_input = numbered(row_hashes(inputs))
    rows = len(same_input)
    if same_input.max() == rows - 1:
        return same_input

    everything = [matrix for argument in arguments for matrix in argument]
    same_row = numbered(row_hashes(everything))
    table_repeats = np.gcd.reduce(np.bincount(same_row)) > 1

    copied_input = ~_is_common(same_input)
    if table_repeats and same_row.max() == same_input.max():  # Each input comes with one target.
        copied_input[:] = True
    if _is_discrete(inputs):
        copied_input &= _counts(same_input) > EXCESS * _coincidences(inputs)
    copied_row = ~_is_common(same_row) & (table_repeats or not _is_discrete(everything))

    labels = np.where(copied_row, rows + same_row, 2 * rows + np.arange(rows))
    return numbered(np.where(copied_input, same_input, labels))


def _counts(labels: np.ndarray) -> np.ndarray:
    """Return how many rows have each row's label."""
    return np.bincount(labels)[labels]


def _is_common(labels: np.ndarray) -> np.ndarray:
    return _counts(labels) > max(COMMON_SHARE * len(labels), COMMON_COUNT)


def _is_discrete(matrices: Sequence[Matrix]) -> bool:
    """Whether each column holds whole numbers, or few values. A sample of a large table decides."""
    rows = matrices[0].shape[0]
    sample = np.linspace(0, rows - 1, min(rows, 4096)).astype(int)
    columns = np.nan_to_num(dense_columns(matrices, sample, most=256)).T
    return all((column == column.round()).all() or len(np.unique(column)) <= LEVELS for column in columns)


def _coincidences(matrices: Sequence[Matrix]) -> np.ndarray:
    """Return how often each row would occur if the left and the right columns were paired at random."""
    rows, columns = matrices[0].shape[0], width(matrices)
    if columns == 1:
        return _counts(numbered(row_hashes(matrices)))
    left = numbered(row_hashes(column_range(matrices, 0, columns // 2)))
    right = numbered(row_hashes(column_range(matrices, columns // 2, columns)))
    return _counts(left) * _counts(right) / rows
