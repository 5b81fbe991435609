"""What the estimators are given, as the features that their pair takes."""

import warnings
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from pyro_ib.tables import parsing
from pyro_ib.tables.encoders import CategoryEncoder
from pyro_ib.tables.features import COUNTER, Features, file_style, plain_values
from pyro_ib.tables.new_rows import NewRows
from pyro_ib.tables.spelling import shown
from pyro_ib.tables.style import Style

Table: TypeAlias = pd.DataFrame | sparse.csr_array
Matrix: TypeAlias = np.ndarray | sparse.csr_array


class FrameColumns:
    """The columns of a DataFrame, each read by its kind."""

    def __init__(self, frame: pd.DataFrame, rows: np.ndarray, piecewise: bool) -> None:
        notices: list[str] = []
        self.features = Features.learn(frame, rows, piecewise=piecewise, notices=notices)
        counters = [name for name, reason in self.features.left_out.items() if reason == COUNTER]
        if counters and not self.features.width:  # The user can have meant nothing else.
            self.features = Features.learn(frame, rows, numeric=counters, piecewise=piecewise)
        elif counters:
            notices.append(f"left out as a running number, unless it is made float: {shown(*counters)}")
        for notice in notices:
            warnings.warn(notice, stacklevel=4)

    @property
    def spans(self) -> dict[str, slice]:
        return self.features.spans or {"": slice(0, 1)}

    def matrix(self, table: Table, from_array: bool = False) -> Matrix:
        """Return the features. If no column is in use, there is one that is always 0."""
        if not isinstance(table, pd.DataFrame):
            raise TypeError("X is sparse, but the estimator was fitted to dense rows; pass X.toarray()")
        if from_array:
            table = table.assign(**{name: self._uncast(table[name]) for name in self._cast_categories(table)})
        reader = NewRows(self.features, table.columns, Style(), "X")
        x = reader.matrix(table)
        for fault in reader.silent_columns().values():
            warnings.warn(fault, stacklevel=4)
        return x if x.shape[1] else np.zeros((len(x), 1))

    def _cast_categories(self, table: pd.DataFrame) -> list[str]:
        kinds = {name: feature.format.kind for name, feature in self.features.columns.items()}
        return [name for name, kind in kinds.items() if kind == "category" and table[name].dtype.kind in "fi"]

    def _uncast(self, cells: pd.Series) -> pd.Series:
        """Return the categories that an array of numbers stands for, such as True for 1.0, or 01 for 1."""
        encoder = self.features.columns[str(cells.name)].encoder
        assert isinstance(encoder, CategoryEncoder)
        levels = np.array([*encoder.levels, *encoder.hashed], object)
        numbers = parsing.numbers(levels)[0]["."]
        by_number = pd.Series(levels, numbers, object)[~np.isnan(numbers)]
        if cells.notna().any() and (by_number.empty or by_number.index.has_duplicates):
            raise ValueError(
                f"column {cells.name!r} held categories such as {shown(*levels[:3])}, which numbers do not "
                "tell apart; pass the DataFrame, or an array of dtype object"
            )
        known = by_number.to_dict()
        return pd.Series([known.get(cell, cell) for cell in cells], cells.index, object)


class SparseColumns:
    """The columns of a sparse matrix, which are the features as they are. The pair scales each batch."""

    def __init__(self, names: Sequence[str]) -> None:
        self.spans = {name: slice(place, place + 1) for place, name in enumerate(names)}

    def matrix(self, table: Table, from_array: bool = False) -> Matrix:
        return sparse.csr_array(table.to_numpy(float)) if isinstance(table, pd.DataFrame) else table


def rows_of(table: Table, rows: np.ndarray) -> Table:
    return table.iloc[rows] if isinstance(table, pd.DataFrame) else table[rows]


def for_splitting(table: Table) -> Table:
    """Return what shows which rows are copies, or depend on their neighbours."""
    if not isinstance(table, pd.DataFrame):
        return table
    return plain_values(table, file_style(table, Style()))
