"""What a run keeps of a fitted table, and how a new table is read by it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_ib.cli.table_options import Reading
from pyro_ib.tables.edges import node_ids, read_edges
from pyro_ib.tables.features import Features
from pyro_ib.tables.files import Cells, Names, Table, open_table


class Edges(NamedTuple):
    """``ends`` is [2, edges], as places among the nodes."""

    ends: np.ndarray
    weights: np.ndarray | None


@dataclass
class Layout:
    """What is saved about a fitted table."""

    header: bool
    columns: list[str]
    target: str | None
    id: str | None
    features: dict[str, Any]

    def blank_row(self) -> np.ndarray:
        """Return the features of a row with nothing in it, which takes every saved field."""
        features = Features(**self.features)
        if not set(features.columns) <= set(self.columns):
            raise ValueError("a feature is not among the columns")
        for name, learnt in features.columns.items():
            if learnt["kind"] not in (("number", "date") if "parts" in learnt else ("category", "text")):
                raise ValueError(f"column {name!r} is of an unknown kind")
            if "levels" in learnt and len(learnt["levels"]) != learnt["width"]:
                raise ValueError(f"column {name!r} has not as many levels as features")
        with np.errstate(divide="raise", invalid="raise"):
            return features.matrix(pd.DataFrame("", [0], list(features.columns)), features.as_learnt())

    def open(self, job: Reading, path: Path) -> Table:
        """Return a new table, with the fitted one's column names if it has none of its own."""
        named = [name for name in self.columns if self.header and not name.isdigit()]
        header = job.header if job.header is not None or named else self.header
        table = open_table(path, replace(job.dialect(), header=header), self.columns if self.header else ())
        if not (self.header and table.header):
            if self.header and job.header is None:
                raise ValueError(
                    f"{table.name} has no header; give --no-header if its columns are in the fitted order"
                )
            choices = (self.columns, [name for name in self.columns if name != self.target])
            fitting = [each for each in choices if len(each) == len(table.columns)]
            if not fitting:
                raise ValueError(
                    f"{table.name} has {len(table.columns)} columns, "
                    f"but the fitted table had {len(self.columns)}"
                )
            table.columns = fitting[0]
        table.notices[:] = [notice for notice in table.notices if "no header" not in notice]
        return table

    def pieces(self, job: Reading, table: Table, whole: bool = False) -> Iterator[tuple[Cells, np.ndarray]]:
        """Yield every row's cells and features, a few thousand at a time or all the loaded ones at once."""
        features, first, blank = Features(**self.features), 0, 0
        pieces = (lambda: iter([table.cells])) if whole else table.pieces
        reading = features.reading(table.columns, pieces(), job.style(table.separator), table.name)
        notices: dict[str, str] = {}
        for cells in pieces():
            yield cells, features.matrix(cells, reading, first, notices)
            first, blank = first + len(cells), blank + int(cells.blank.sum())
        table.notices += notices.values()
        if blank:
            table.note(f"rows with nothing in them have their place in the output: {blank:,}")

    def rows(
        self, job: Reading, path: Path, notices: list[str]
    ) -> Iterator[tuple[pd.Series | None, np.ndarray]]:
        """Yield a new table's ids, if it has any, and its features, a few thousand rows at a time."""
        table = self.open(job, path)
        for cells, x in self.pieces(job, table):
            yield self._ids(cells), x
        notices += table.notices

    def column(self, job: Reading, path: Path, name: str) -> Iterator[tuple[pd.Series | None, pd.Series]]:
        """Yield a new table's ids, if it has any, and one column as it is written, in the same way."""
        table = self.open(job, path)
        column = Names(table.columns, table.name).one(name)
        for cells in table.pieces():
            yield self._ids(cells), cells[column]

    def graph(
        self, job: Reading, nodes: Path, edges: Path, notices: list[str]
    ) -> tuple[pd.Index, np.ndarray, Edges]:
        """Return a new graph's ids, features and edges."""
        assert self.id is not None
        table = self.open(job, nodes).load()
        ((_, x),) = self.pieces(job, table, whole=True)
        ids = node_ids(table, Names(table.columns, table.name).one(self.id))
        ends, about_edges = read_edges(edges, ids, job.dialect())
        notices += table.notices + about_edges
        return ids, x, Edges(ends, None)

    def _ids(self, cells: Cells) -> pd.Series | None:
        return cells[self.id] if self.id in cells.pieces else None
