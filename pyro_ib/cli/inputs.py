"""From the user's files to arrays, for a fit."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_ib.cli.layout import Layout, opened
from pyro_ib.cli.table_options import Columns
from pyro_ib.tables.columns import Column
from pyro_ib.tables.edges import Edges, node_ids, read_edges
from pyro_ib.tables.features import COUNTER, ID, Features, file_style, plain_values
from pyro_ib.tables.files import Cells
from pyro_ib.tables.header import ROW_NAME
from pyro_ib.tables.spelling import shown
from pyro_ib.tables.style import Style
from pyro_ib.tables.targets import read_label_sets, read_target

LEAST_ROWS = 20


class Source:
    """A table that is being fitted, with the roles of its columns.

    ``table.cells[name]`` is a column as it was written.

    Args:
        named: Whether the rows have ids even without ``--id``: in pandas' named index, or the first column.
        optional: Whether the columns that the job names may be in another table instead.
        blank_rows: Whether rows with nothing in them are kept.

    Attributes:
        aside: The columns that are no features. A task may add to it before ``learn``.
    """

    def __init__(
        self,
        job: Columns,
        path: Path,
        *,
        named: bool = False,
        optional: bool = False,
        blank_rows: bool = False,
    ) -> None:
        self.job = job
        self.optional = optional
        self.table = table = opened(path, job.dialect(), job.named_columns())
        self.name = table.name
        if len(table.columns) == 1 and table.separator and not named:
            table.note("it was read as one column; give --separator if it has more")
        self.notices = table.notices
        self.features = Features()
        self.weighted = False

        named_index = [name for name in table.index if not name.startswith(("__", ROW_NAME))]
        default_id = next(iter(named_index), "0") if named else None
        self.target = self.find(job.target)
        self.id = self.find(job.id or default_id)
        self.categorical = self._found(job.categorical)
        self.numeric = self._found(job.numeric)
        if both := self.categorical & self.numeric:
            raise ValueError(f"column {both.pop()!r} cannot be both --categorical and --numeric")
        if self.target is not None and self.target == self.id:
            raise ValueError(f"column {self.id!r} cannot be both the target and the id; give --id")

        self.aside = {self.target, self.id, *self._found(job.drop)}
        table.require_values({*table.columns} - self._found(job.drop))
        if index := [
            name for name in table.index if name not in self.aside | self.categorical | self.numeric
        ]:
            self.notices.append(f"left out as the rows' index: {shown(*index)}")
            self.aside.update(index)
        table.load(blank_rows)

    def __len__(self) -> int:
        return len(self.table.cells)

    def find(self, name: str | None) -> str | None:
        """Return the column that a name or a position means."""
        try:
            return None if name is None else self.table.column(name)
        except ValueError as error:
            if self.optional:
                return None
            causes = [str(error), *self.notices]
            if self.table.separator and not self.table.header:
                causes.append(f"its cells were parted at {self.table.separator!r}, which --separator changes")
            raise ValueError("; ".join(causes)) from None

    def _found(self, names: list[str] | None) -> set[str]:
        return {column for column in map(self.find, names or []) if column is not None}

    @property
    def inputs(self) -> Cells:
        return self.table.cells.only(name for name in self.table.columns if name not in self.aside)

    @cached_property
    def style(self) -> Style:
        """How the file spells its values. The target has a say, unless it is known to be classes."""
        target = [self.target] if self.target and self.job.task in (None, "regression") else []
        cells = self.table.cells.only(self.inputs.columns + target)
        return file_style(cells, self.job.style(self.table.separator), self.categorical)

    def keep(self, rows: np.ndarray) -> None:
        """Go on with these rows alone, in this order."""
        self.table.cells = self.table.cells.take(rows)

    def require(self, name: str) -> str:
        """Return the column that a name or a position means, even if the source is ``optional``."""
        return self.table.column(name)

    def column(self, name: str) -> pd.Series:
        """Return a column as it was written."""
        return self.table.cells[name]

    def groups(self, name: str) -> np.ndarray:
        """Return a number for each row, which rows with the same cell share, or -1 for a blank cell."""
        index, texts = Column(self.column(name)).indexed
        return np.where(texts == "", -1, pd.factorize(texts)[0])[index]

    def times(self, name: str) -> np.ndarray:
        """Return a column of dates or numbers as numbers in the same order, with NaN for a blank."""
        column = Column(self.column(name), self.style)
        kind = column.kind()
        if kind == "category":
            raise ValueError(f"column {name!r} holds neither dates nor numbers, so it cannot be the time")
        return column.values(kind)

    def values(self) -> pd.DataFrame:
        """Return the columns that tell rows apart, for the split. Ids are left out."""
        return plain_values(self.inputs, self.style, self.categorical, self.numeric)

    def blank_rows(self) -> np.ndarray:
        """Return which rows have nothing in them."""
        return self.table.cells.blank

    def filled_rows(self) -> np.ndarray:
        """Return which rows have something in a column that is not set aside."""
        cells = self.inputs
        found = np.full(len(self), not cells.columns)
        for name in cells.columns:
            if found.all():
                break
            index, texts = Column(cells[name]).indexed
            found |= (texts != "")[index]
        return found

    def unique_ids(self, name: str) -> pd.Index:
        """Return a column of ids, which must be present and distinct."""
        return node_ids(self.table, self.require(name))

    def edges(self, path: Path, ids: pd.Index, directed: bool) -> Edges:
        """Read the edges between the nodes that are this table's rows."""
        edges = read_edges(path, ids, self.job.dialect(), self.job.style(""), directed, self.notices)
        self.weighted = edges.weights is not None and bool(np.ptp(edges.weights))
        return edges if self.weighted else Edges(edges.ends, None)

    def labels(self, task: str | None, column: str | None = None) -> tuple[np.ndarray, list[str] | None]:
        """Return the target, or another column, as numbers or as classes with their names."""
        return read_target(self.column(column or self.target or ""), task, self.style, self.notices)

    def label_sets(self) -> tuple[np.ndarray, list[str]]:
        """Return a target of cells such as ``a;b`` as [rows, labels], and the labels' names."""
        return read_label_sets(self.column(self.target or ""))

    def target_is_measured(self) -> bool:
        """Whether the target holds fractions, or numbers that seldom repeat."""
        column = Column(self.column(self.target or ""), self.style)
        kind = column.kind()
        if kind != "number" or not (column.is_number | column.blank).all():
            return kind in ("number", "duration")
        values = column.values("number")
        known = values[~np.isnan(values)]
        return bool((known % 1).any() or len(np.unique(known)) > max(2, len(known) / 2))

    @property
    def spans(self) -> dict[str, slice]:
        """Where each column's features lie, after ``learn``."""
        return self.features.spans

    @property
    def id_columns(self) -> list[str]:
        """The columns that ``learn`` left out as ids."""
        return [name for name, reason in self.features.left_out.items() if reason in (ID, COUNTER)]

    def settle(self, rows: np.ndarray, steps: bool = False) -> None:
        """Fit the preprocessing on some rows."""
        self.features = Features.learn(
            self.inputs,
            rows,
            self.style,
            categorical=self.categorical,
            numeric=self.numeric,
            piecewise=steps,
            notices=self.notices,
        )
        self.notices += self.features.notices()

    def learn(
        self, rows: np.ndarray, *, steps: bool = False, needed: bool = True, order: np.ndarray | None = None
    ) -> np.ndarray:
        """Fit the preprocessing on some rows, and return the features of all, or of those in ``order``."""
        self.settle(rows, steps)
        if needed and not self.features.width:
            raise ValueError("; ".join([f"{self.name} has no column to learn from", *self.notices]))
        return self.features(self.inputs if order is None else self.inputs.take(order))

    def names(self) -> np.ndarray:
        """Return the user's id of each row, or its number from 1."""
        if self.id is None:
            return np.arange(1, len(self) + 1)
        return self.column(self.id).astype(str).to_numpy()

    def layout(self) -> dict[str, Any]:
        """Return what the run keeps of this table."""
        table, features = self.table, asdict(self.features)
        return vars(Layout(table.header, table.columns, self.target, self.id, features, self.weighted))


def require_rows(count: int, what: str) -> None:
    if count < LEAST_ROWS:
        raise ValueError(
            f"there are only {count} {what}; at least {LEAST_ROWS} are needed to fit and to score"
        )
