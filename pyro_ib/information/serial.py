"""Whether rows depend on their neighbours in the file, and how far that reaches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.stats import rankdata

from pyro_ib.information.columns import Matrix, dense_columns, numbered, row_hashes

FEWEST_ROWS = 40
MOST_ROWS, MOST_COLUMNS = 20_000, 64
"""How much of a large table is read: its last rows, in evenly spread columns."""
CORRELATION = 0.25
"""The correlation between neighbours from which a column counts as dependent."""
STANDARD_ERRORS = 4
FADED = 0.1
"""The correlation at which dependence has ended."""


@dataclass(frozen=True)
class Series:
    """Rows in the order of their file.

    Attributes:
        inputs: [rows, columns], without the constant ones.
        targets: The same for the target. It has no columns if the table is sorted by class.
        runs: Each row's class if the table is sorted by class, and otherwise 0.
    """

    inputs: np.ndarray
    targets: np.ndarray
    runs: np.ndarray

    @classmethod
    def of(cls, arguments: Sequence[Sequence[Matrix]], rows: np.ndarray) -> Self:
        """Read the given rows of the first two arguments."""
        rows = rows[-MOST_ROWS:]
        inputs = _varying(dense_columns(arguments[0], rows, MOST_COLUMNS))
        runs = class_runs(arguments)[rows]
        if len(arguments) == 1 or runs.any():
            return cls(inputs, inputs[:, :0], runs)
        return cls(inputs, _varying(dense_columns(arguments[1], rows, MOST_COLUMNS)), runs)

    def is_dependent(self) -> bool:
        """Whether neighbours are alike in the target and in some input, or else in half of the inputs.

        Sorting makes neighbours alike too. So in a table that is sorted by class, rows are compared within
        their class; and where any other column is sorted, only what departs from a smooth trend counts.
        """
        if len(self.runs) < FEWEST_ROWS or not self.inputs.size:
            return False
        sorted_inputs = _is_sorted(self.inputs)
        has_trend = sorted_inputs.any() or _is_sorted(self.targets).any()
        test = self._wanders if has_trend else self._resembles_neighbors
        inputs = test(self.inputs[:, ~sorted_inputs])
        targets = test(self.targets[:, ~_is_sorted(self.targets)])
        if targets.any() and (inputs.any() or sorted_inputs.any()):
            return True
        return bool(inputs.any() and inputs.mean() >= 0.5)

    def reach(self) -> int:
        """Return the distance, in rows, at which most dependent columns have lost their correlation."""
        columns = np.concatenate([self.inputs, self.targets], axis=1)
        ranks = rankdata(columns[:, ~_is_sorted(columns)], axis=0)
        for run in np.unique(self.runs):
            ranks[self.runs == run] -= ranks[self.runs == run].mean(0)
        ranks = ranks[:, _autocorrelation(ranks, 1) > FADED]
        lag = 1
        while ranks.size and lag < len(ranks) / 4 and np.median(_autocorrelation(ranks, lag)) > FADED:
            lag = max(lag + 1, round(1.25 * lag))
        return lag

    def _resembles_neighbors(self, columns: np.ndarray) -> np.ndarray:
        """Whether each column is closer to the next row than to one about a twentieth of the table away."""
        ranks, rows = rankdata(columns, axis=0), len(columns)
        run_length = rows // len(np.unique(self.runs))
        farthest = max(min(max(rows // 20, 16), run_length // 2), 2)
        here = np.arange(rows - farthest)
        there = here + np.random.RandomState(0).randint(farthest // 2 + 1, farthest + 1, len(here))
        same_class = self.runs[here] == self.runs[there]
        here, there = here[same_class], there[same_class]
        near = (ranks[here + 1] - ranks[here]) ** 2
        far = (ranks[there] - ranks[here]) ** 2
        return _clearly_less(near, far, 1 - CORRELATION)

    def _wanders(self, columns: np.ndarray) -> np.ndarray:
        """Whether each column bends more over four rows than over one, as a random walk does.

        Around a smooth trend, independent noise bends equally over both. With no noise at all, a curve bends
        16 times as much over four rows.
        """
        here = np.arange(4, len(columns) - 4)
        here = here[self.runs[here - 4] == self.runs[here + 4]]
        near = np.abs(columns[here - 1] - 2 * columns[here] + columns[here + 1])
        far = np.abs(columns[here - 4] - 2 * columns[here] + columns[here + 4])
        is_curve = far.sum(0) > 12 * near.sum(0)
        return _clearly_less(near, far, 1 - CORRELATION) & ~is_curve


def class_runs(arguments: Sequence[Sequence[Matrix]]) -> np.ndarray:
    """Return each row's class if all the rows of every class are adjacent, and otherwise zeros."""
    rows = arguments[0][0].shape[0]
    if len(arguments) > 1:
        classes = numbered(row_hashes(arguments[1]))
        if (np.diff(classes) >= 0).all() and classes[-1] < rows / 4:
            return classes
    return np.zeros(rows, int)


def _varying(columns: np.ndarray) -> np.ndarray:
    """Drop the constant columns, and give a missing value the mean of its column."""
    known = np.isfinite(columns)
    means = np.where(known, columns, 0).sum(0) / np.maximum(known.sum(0), 1)
    lowest, highest = np.where(known, columns, np.inf).min(0), np.where(known, columns, -np.inf).max(0)
    return np.where(known, columns, means)[:, lowest < highest]


def _is_sorted(columns: np.ndarray) -> np.ndarray:
    steps = np.diff(columns, axis=0)
    return (steps >= 0).all(0) | (steps <= 0).all(0)


def _clearly_less(near: np.ndarray, far: np.ndarray, ratio: float) -> np.ndarray:
    """Whether each column of ``near`` is under ``ratio`` times that of ``far``, and not by luck."""
    excess = far - near
    if len(excess) < 2:
        return np.zeros(excess.shape[1], bool)
    beyond_luck = excess.mean(0) > STANDARD_ERRORS * excess.std(0) / np.sqrt(len(excess))
    return beyond_luck & (near.mean(0) < ratio * far.mean(0))


def _autocorrelation(centred: np.ndarray, lag: int) -> np.ndarray:
    return (centred[lag:] * centred[:-lag]).sum(0) / np.maximum((centred**2).sum(0), 1e-12)
