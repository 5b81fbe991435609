"""What a run keeps of a fitted table, and how a new table is read by it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_ib.cli.table_options import LaterReading
from pyro_ib.tables.dialect import Dialect
from pyro_ib.tables.edges import Edges, node_ids, read_edges
from pyro_ib.tables.features import Features
from pyro_ib.tables.files import Cells, Names, Table, open_table, require_file
from pyro_ib.tables.new_rows import NewRows
from pyro_ib.tables.spelling import key


def opened(path: Path, dialect: Dialect, names: Sequence[str]) -> Table:
    """Open any file that the command takes as a table."""
    if path.suffix.lower() == ".sdf":
        from pyro_ib.molecules.sdf import read_sdf  # RDKit is optional.

        require_file(path)
        return Table.of_frame(path, read_sdf(path))
    return open_table(path, dialect, names)


@dataclass
class Layout:
    """What is saved about a fitted table.

    Attributes:
        features: ``Features``, as JSON.
        weighted: Whether its rows were the nodes of a graph whose edges had weights.
    """

    header: bool
    columns: list[str]
    target: str | None
    id: str | None
    features: dict[str, Any]
    weighted: bool = False

    def blank_row(self) -> np.ndarray:
        """Return the features of a row with nothing in it, which takes every saved field."""
        features = Features.from_json(self.features)
        if not set(features.columns) <= set(self.columns):
            raise ValueError("a feature is not among the columns")
        with np.errstate(divide="raise", invalid="raise"):
            return features(pd.DataFrame("", [0], list(features.columns), object))

    def rows(
        self, job: LaterReading, path: Path, notices: list[str]
    ) -> Iterator[tuple[pd.Series | None, np.ndarray]]:
        """Yield a new table's ids, if it has any, and its features, a few thousand rows at a time."""
        table = self._open(job, path)
        blank = 0
        for cells, x in self._encoded(job, table, table.pieces()):
            blank += int(cells.blank.sum())
            yield self._ids(cells), x
        if blank:
            table.note(f"rows with nothing in them have their place in the output: {blank:,}")
        notices += table.notices

    def column(
        self, job: LaterReading, path: Path, name: str
    ) -> Iterator[tuple[pd.Series | None, pd.Series]]:
        """Yield a new table's ids, if it has any, and one column as it is written, in the same way.

        Without a header, the column is the one at that position, or the only one, or that of a ``.smi`` file.
        """
        is_smi = path.suffix.lower() == ".smi"
        table = opened(path, job.dialect(), [name, *self.columns] if self.header or is_smi else [])
        if len(table.columns) > 1 and not (table.header or is_smi or name.isdigit()):
            self._name_columns(table)
        is_first = not table.header and not name.isdigit() and name not in table.columns
        column = table.columns[0] if is_first else self._find(table, name)
        for cells in table.pieces():
            yield self._ids(cells) if table.header == self.header else None, cells[column]

    def graph(
        self, job: LaterReading, nodes: Path, edges: Path, notices: list[str], directed: bool
    ) -> tuple[pd.Index, np.ndarray, Edges]:
        """Return a new graph's ids, features and edges."""
        assert self.id is not None
        table = self._open(job, nodes)
        id_column = Names(table.columns, table.name).one(self.id)
        pieces = list(self._encoded(job, table, table.pieces()))
        table.cells = Cells.joined([cells.only([id_column]) for cells, _ in pieces])
        filled = np.flatnonzero(~table.cells.blank)
        table.cells = table.cells.take(filled)
        ids = node_ids(table, id_column)
        notices += table.notices

        found = read_edges(edges, ids, job.dialect(), job.style(""), directed, notices)
        if self.weighted and found.weights is None:
            raise ValueError(f"the fitted edges had weights, but {edges.name} has no column named weight")
        if found.weights is not None and not self.weighted:
            notices.append(f"{edges.name}: its weights are not used, since the run was fitted without any")
        x = np.concatenate([x for _, x in pieces])[filled]
        return ids, x, found if self.weighted else Edges(found.ends, None)

    def _open(self, job: LaterReading, path: Path) -> Table:
        """Return a new table, with the fitted one's column names if it has none of its own."""
        has_words = self.header and not all(name.isdigit() for name in self.columns)
        header = job.header if job.header is not None or has_words else self.header
        table = opened(path, replace(job.dialect(), header=header), self.columns if self.header else ())
        if self.header and not table.header and job.header is None:
            raise ValueError(
                f"{table.name} has no header; give --no-header if its columns are in the fitted order"
            )
        if not (self.header and table.header):
            self._name_columns(table)
        table.notices[:] = [notice for notice in table.notices if "no header" not in notice]
        return table

    def _name_columns(self, table: Table) -> None:
        """Go by position. The target may be left out."""
        for names in (self.columns, [name for name in self.columns if name != self.target]):
            if len(names) == len(table.columns):
                table.columns = names
                return
        raise ValueError(
            f"{table.name} has {len(table.columns)} columns, but the fitted table had {len(self.columns)}"
        )

    def _find(self, table: Table, name: str) -> str:
        if table.header and not name.isdigit() and key(name) not in map(key, table.columns):
            raise ValueError(
                f"{table.name} has no column {name!r}; give --no-header if its first row is data"
            )
        return table.column(name)

    def _encoded(
        self, job: LaterReading, table: Table, pieces: Iterable[Cells]
    ) -> Iterator[tuple[Cells, np.ndarray]]:
        reader = NewRows(
            Features.from_json(self.features), table.columns, job.style(table.separator), table.name
        )
        table.require_values(reader.names.values())
        fitted_names = Names(self.columns, "the fitted table")
        excused = {fitted_names.one(name) for name in job.unknown or []}
        for cells in pieces:
            yield cells, reader.matrix(cells)
        for name, fault in reader.silent_columns().items():
            if name not in excused:
                raise ValueError(f"{fault}; mend it, or give --unknown {name!r} to go on without it")

    def _ids(self, cells: Cells) -> pd.Series | None:
        return cells[self.id] if self.id in cells.pieces else None
