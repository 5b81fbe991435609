"""What the estimators are given, as the features that their pair takes."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from pyro_ib.tables.features import COUNTER, Features, file_style, plain_values
from pyro_ib.tables.new_rows import NewRows
from pyro_ib.tables.style import Style

Table = pd.DataFrame | sparse.csr_array
Matrix = np.ndarray | sparse.csr_array


class FrameColumns:
    """The columns of a DataFrame, each read by its kind."""

    def __init__(self, frame: pd.DataFrame, rows: np.ndarray, piecewise: bool) -> None:
        notices: list[str] = []
        self.features = Features.learn(frame, rows, piecewise=piecewise, notices=notices)
        for name, reason in self.features.left_out.items():
            if reason == COUNTER:
                notices.append(f"column {name!r} is left out as a running number; make it float to keep it")
        for notice in notices:
            warnings.warn(notice, stacklevel=4)

    @property
    def spans(self) -> dict[str, slice]:
        return self.features.spans or {"": slice(0, 1)}

    def matrix(self, table: Table, from_array: bool = False) -> Matrix:
        """Return the features. If no column is in use, there is one that is always 0."""
        if not isinstance(table, pd.DataFrame):
            raise TypeError("X is sparse, but the estimator was fitted to dense rows; pass X.toarray()")
        reader = NewRows(self.features, table.columns, Style(), "X")
        x = reader.matrix(table)
        for name, fault in reader.silent_columns().items():
            was_cast = from_array and table[name].dtype.kind == "f" and table[name].notna().any()
            if was_cast:
                raise ValueError(f"{fault}; pass the DataFrame, or an array of dtype object")
            warnings.warn(fault, stacklevel=4)
        return x if x.shape[1] else np.zeros((len(x), 1))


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
