"""Whether rows depend on their neighbours in the file, and how far that reaches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from pyro_ib.information.columns import Matrix, dense_columns, numbered, row_hashes

FEWEST_ROWS = 40
ROWS_PER_CLASS = 5
"""Whole numbers are classes if each has at least so many rows, on average."""
MOST_ROWS, MOST_COLUMNS = 20_000, 64
"""How much of a large table is read: its last rows, in evenly spread columns."""
CORRELATION = 0.25
"""The correlation between neighbours from which a column counts as dependent."""
STANDARD_ERRORS = 4
ONE_WAY = 0.9
TREND_PIECES = 10
FADED = 0.1
"""The correlation at which dependence has ended."""


@dataclass(frozen=True)
class Series:
    """Rows in the order of their file.

    Attributes:
        inputs: [rows, columns], without the constant ones.
        targets: The same for the target.
        classes: Each row's class, or zeros if the target is not a class.
    """

    inputs: np.ndarray
    targets: np.ndarray
    classes: np.ndarray

    @classmethod
    def of(cls, arguments: Sequence[Sequence[Matrix]], rows: np.ndarray) -> Self:
        """Read the given rows of the first two arguments."""
        rows = rows[-MOST_ROWS:]
        inputs = _varying(dense_columns(arguments[0], rows, MOST_COLUMNS))
        if len(arguments) == 1:
            return cls(inputs, inputs[:, :0], np.zeros(len(rows), int))
        targets = _varying(dense_columns(arguments[1], rows, MOST_COLUMNS))
        classes = numbered(row_hashes([targets])) if targets.size else np.zeros(len(rows), int)
        is_class = (targets == targets.round()).all() and classes.max() < len(rows) / ROWS_PER_CLASS
        return cls(inputs, targets, classes if is_class else np.zeros(len(rows), int))

    @property
    def is_sorted_by_class(self) -> bool:
        """Whether all the rows of each class are adjacent."""
        return bool(self.classes.any() and (np.diff(self.classes) >= 0).all())

    def is_dependent(self) -> bool:
        """Whether neighbours are alike in the target, or in half of the inputs.

        Sorting makes neighbours alike too, and does not count. So inputs are compared within a class, and
        classes that come in runs count only if some input bears them out. Where a column of numbers is
        sorted, only what departs from a smooth trend counts. A clock bears out a target as an input does.
        """
        if len(self.inputs) < FEWEST_ROWS:
            return False
        sorted_inputs = _is_sorted(self.inputs)
        sorted_targets = _is_sorted(self.targets) & (not self.is_sorted_by_class)
        keys = np.concatenate([self.targets[:, sorted_targets], self.inputs[:, sorted_inputs]], axis=1)
        inputs, targets = self.inputs[:, ~sorted_inputs], self._unsorted_targets
        no_classes = np.zeros_like(self.classes)

        alike_inputs = _resembles_neighbors(_beyond_trend(_centred_ranks(inputs, self.classes), keys))
        alike_targets = _resembles_neighbors(_beyond_trend(_centred_ranks(targets, no_classes), keys))
        has_clock = _is_clock(self.inputs).any()
        if keys.size:
            alike_inputs &= ~_is_curve(inputs)
            # A target that follows the sorted column alone may be any function of it, but for a random walk.
            alike_targets = (alike_targets & (alike_inputs.any() or has_clock)) | _wanders(targets)

        if alike_inputs.any() and alike_inputs.mean() >= 0.5:
            return True
        borne_out = not self.classes.any() or alike_inputs.any() or sorted_inputs.all() or has_clock
        return bool(alike_targets.any() and borne_out)

    @property
    def _unsorted_targets(self) -> np.ndarray:
        return self.targets[:, ~(_is_sorted(self.targets) | self.is_sorted_by_class)]

    def reach(self) -> int:
        """Return the distance, in rows, at which most dependent columns have lost their correlation."""
        inputs = _centred_ranks(self.inputs[:, ~_is_sorted(self.inputs)], self.classes)
        targets = _centred_ranks(self._unsorted_targets, np.zeros_like(self.classes))
        ranks = np.concatenate([inputs, targets], axis=1)
        clearly = max(FADED, STANDARD_ERRORS / np.sqrt(len(ranks)))
        ranks = ranks[:, _autocorrelation(ranks, 1) > clearly]
        lag = 1
        while ranks.size and lag < len(ranks) / 4 and np.median(_autocorrelation(ranks, lag)) > FADED:
            lag = max(lag + 1, round(1.25 * lag))
        return lag


def _resembles_neighbors(ranks: np.ndarray) -> np.ndarray:
    """Whether each column is closer to the next row than to one about a twentieth of the table away."""
    farthest = max(len(ranks) // 20, 16)
    here = np.arange(len(ranks) - farthest)
    there = here + np.random.RandomState(0).randint(farthest // 2, farthest + 1, len(here))
    return _clearly_less((ranks[here + 1] - ranks[here]) ** 2, (ranks[there] - ranks[here]) ** 2)


def _wanders(columns: np.ndarray) -> np.ndarray:
    """Whether each column bends more over four rows than over one, as a random walk does.

    Around a smooth trend, independent noise bends equally over both.
    """
    return _clearly_less(_bends(columns, 1), _bends(columns, 4)) & ~_is_curve(columns)


def _is_curve(columns: np.ndarray) -> np.ndarray:
    """Whether each column is smooth and free of noise, which bends it 16 times as much over four rows."""
    return _bends(columns, 4).sum(0) > 12 * _bends(columns, 1).sum(0)


def _bends(columns: np.ndarray, lag: int) -> np.ndarray:
    here = np.arange(4, len(columns) - 4)
    return np.abs(columns[here - lag] - 2 * columns[here] + columns[here + lag])


def _beyond_trend(ranks: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Subtract a piecewise-linear function of the first of the sorted columns, ``keys``, if there is one."""
    if not keys.size:
        return ranks
    position = rankdata(keys[:, 0]) / len(keys) * TREND_PIECES
    basis = (1 - np.abs(position[:, None] - np.arange(TREND_PIECES + 1))).clip(min=0)
    residuals = ranks - basis @ np.linalg.lstsq(basis, ranks, rcond=None)[0]
    # A column that the trend all but explains is a function of the key, and what is left is no signal.
    return np.where(residuals.var(0) > 0.02 * ranks.var(0), residuals, 0)


def _centred_ranks(columns: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return each column's ranks, less the mean of the row's class."""
    ranks = rankdata(columns, axis=0)
    return ranks - pd.DataFrame(ranks).groupby(classes).transform("mean").to_numpy()


def _varying(columns: np.ndarray) -> np.ndarray:
    """Drop the constant columns, and give a missing value the mean of its column."""
    known = np.isfinite(columns)
    means = np.where(known, columns, 0).sum(0) / np.maximum(known.sum(0), 1)
    lowest, highest = np.where(known, columns, np.inf).min(0), np.where(known, columns, -np.inf).max(0)
    return np.where(known, columns, means)[:, lowest < highest]


def _is_sorted(columns: np.ndarray) -> np.ndarray:
    """Whether each column moves one way nearly every time that it moves."""
    steps = np.diff(columns, axis=0)
    up, down = (steps > 0).sum(0), (steps < 0).sum(0)
    return np.maximum(up, down) >= ONE_WAY * (up + down)


def _is_clock(columns: np.ndarray) -> np.ndarray:
    """Whether each column holds whole numbers that rise at every row or fall at every row, as dates do."""
    steps = np.diff(columns, axis=0)
    return (columns == columns.round()).all(0) & ((steps > 0).all(0) | (steps < 0).all(0))


def _clearly_less(near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """Whether each column of ``near`` is smaller than that of ``far``, by enough and not by luck."""
    excess = far - near
    beyond_luck = excess.mean(0) > STANDARD_ERRORS * excess.std(0) / np.sqrt(len(excess))
    return beyond_luck & (near.mean(0) < (1 - CORRELATION) * far.mean(0))


def _autocorrelation(centred: np.ndarray, lag: int) -> np.ndarray:
    return (centred[lag:] * centred[:-lag]).sum(0) / np.maximum((centred**2).sum(0), 1e-12)
