"""A user's file as a table of cells, whole or a few thousand rows at a time."""

import difflib
import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from pyro_ib.tables import readers
from pyro_ib.tables.dialect import PARQUET, SHEETS, Dialect
from pyro_ib.tables.header import ROW_NAME, data_rows, find_header
from pyro_ib.tables.readers import Rows
from pyro_ib.tables.spelling import key, shown

MOST_BYTES = 10**9
MOST_ROWS = 5_000_000
MOST_COLUMNS = 20_000
MOST_CELLS = 50_000_000
UNREAD = (".xls", ".ods", ".numbers", ".json", ".jsonl", ".zip", ".zst", ".bz2", ".xz", ".h5ad", ".pdf")


@dataclass
class Cells:
    """Columns by name. Text is kept packed, at about the size of the file, until a column is asked for.

    Attributes:
        pieces: For each column, runs of rows: text joined by NUL, or values as the file typed them.
        lines: Each row's line in the file, or its number where there are no lines.
        blank: Which rows have nothing in them.
        rows: Which of the rows in ``pieces`` these are, if not all.
    """

    pieces: dict[str, list[bytes | pd.Series]]
    lines: pd.Index
    blank: np.ndarray
    rows: np.ndarray | None = None

    @classmethod
    def of_text(cls, names: Sequence[str], rows: Rows) -> Self:
        packed = ("\0".join(column).encode() for column in rows.cells.T)
        pieces = {name: [column] for name, column in zip(names, packed, strict=True)}
        return cls(pieces, pd.Index(rows.lines, name="line"), rows.blank())

    @classmethod
    def of_frame(cls, names: Sequence[str], frame: pd.DataFrame, first: int = 0) -> Self:
        pieces = {name: [column] for name, (_, column) in zip(names, frame.items(), strict=True)}
        return cls(pieces, pd.RangeIndex(len(frame)) + first + 1, np.zeros(len(frame), bool))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        pieces = {name: [run for part in parts for run in part.pieces[name]] for name in parts[0].columns}
        lines = parts[0].lines.append([part.lines for part in parts[1:]])
        return cls(pieces, lines, np.concatenate([part.blank for part in parts]))

    @property
    def columns(self) -> list[str]:
        return list(self.pieces)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, name: str) -> pd.Series:
        """Return a column's cells as they were written."""
        pieces = self.pieces[name]
        if isinstance(pieces[0], bytes):
            values = np.array(b"\0".join(pieces).decode().split("\0"), object)
        else:
            values = pd.concat(pieces).array
        values = values if self.rows is None else values[self.rows]
        return pd.Series(values, self.lines, values.dtype, name, copy=False)

    def size(self) -> int:
        """Return the bytes of text. Text that is not packed takes about three times its size in a CSV."""
        runs = [run for column in self.pieces.values() for run in column]
        texts = (run for run in runs if isinstance(run, bytes) or run.dtype.kind == "O")
        return sum(len(run) if isinstance(run, bytes) else run.memory_usage(deep=True) // 3 for run in texts)

    def take(self, rows: np.ndarray) -> Self:
        kept = rows if self.rows is None else self.rows[rows]
        return replace(self, lines=self.lines[rows], blank=self.blank[rows], rows=kept)

    def only(self, names: Iterable[str]) -> Self:
        return replace(self, pieces={name: self.pieces[name] for name in names})


class Names:
    """Finds columns by name, in any letter case where that leaves no doubt."""

    def __init__(self, columns: Iterable[str], source: str) -> None:
        self.columns, self.source = dict.fromkeys(columns), source

    @cached_property
    def _folded(self) -> dict[str, list[str]]:
        folded: dict[str, list[str]] = {}
        for name in self.columns:
            folded.setdefault(key(name), []).append(name)
        return folded

    def one(self, wanted: str) -> str:
        """Return the column of that name, or raise with the nearest one."""
        found = [wanted] if wanted in self.columns else self._folded.get(key(wanted), [])
        if len(found) == 1:
            return found[0]
        if not found:
            nearest = difflib.get_close_matches(key(wanted), self._folded, 1, 0.5)
            found = self._folded[nearest[0]] if nearest else []
        if found:
            hint = f"did you mean {' or '.join(map(repr, found))}?"
        else:
            hint = f"it has {shown(*self.columns, most=8)}"
        raise ValueError(f"{self.source} has no column {wanted!r}; {hint}")

    def each(self, wanted: Collection[str]) -> dict[str, str]:
        """Return a column of its own for each name."""
        found = {name: self.one(name) for name in wanted}
        owners = {column: name for name, column in found.items()}
        for name, column in found.items():
            if owners[column] != name:
                raise ValueError(
                    f"{self.source} has one column, {column!r}, for {name!r} and {owners[column]!r}"
                )
        return found


@dataclass
class Table:
    """An open file. Without a header, columns are named by position, from 0.

    Attributes:
        read: Yields the rows, given the names that their columns are to have.
        separator: Empty for a sheet or a Parquet file.
        index: The columns that pandas or R added to name the rows.
        uncomputed: The places of a sheet's columns whose formulas were saved without their values.
        cells: All the rows, once ``load`` has read them.
    """

    path: Path
    columns: list[str]
    read: Callable[[Sequence[str]], Iterator[Cells]]
    header: bool = True
    separator: str = ""
    index: list[str] = field(default_factory=list)
    uncomputed: list[int] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    cells: Cells = field(init=False, repr=False)

    @classmethod
    def of_frame(cls, path: Path, frame: pd.DataFrame) -> Self:
        """Take a file that some other reader has read."""
        return cls(path, list(frame.columns), lambda names: iter([Cells.of_frame(names, frame)]))

    @property
    def name(self) -> str:
        return self.path.name

    def note(self, text: str) -> None:
        _note(self.notices, self.name, text)

    def column(self, wanted: str) -> str:
        """Return the column that a name, in any letter case, or a position means."""
        if not re.fullmatch(r"-?\d+", wanted) or wanted in self.columns:
            return Names(self.columns, self.name).one(wanted)
        counted = [name for name in self.columns if name not in self.index]
        if not -len(counted) <= int(wanted) < len(counted):
            raise ValueError(f"{self.name} has no column {wanted}: they count from 0 to {len(counted) - 1}")
        return counted[int(wanted)]

    def require_values(self, names: Collection[str | None]) -> None:
        """Raise if one of these columns holds formulas that were never worked out."""
        for place in self.uncomputed:
            name = self.columns[place] if place < len(self.columns) else None
            if name is not None and name in names:
                raise ValueError(
                    f"{self.name}: column {name!r} holds formulas that were saved without their values; "
                    "open the workbook in a spreadsheet and save it again, or --drop the column"
                )

    def pieces(self) -> Iterator[Cells]:
        """Yield the rows a few thousand at a time, blank ones included."""
        has_data = False
        for piece in self.read(self.columns):
            has_data |= not piece.blank.all()
            yield piece
        if not has_data:
            raise ValueError(f"{self.path} is empty: it has no rows of data")

    def load(self, blank_rows: bool = False) -> Self:
        """Read all the rows into ``cells``."""
        self.refuse_large(0, self.path.stat().st_size)
        pieces, rows, size = [], 0, 0
        for piece in self.pieces():
            pieces.append(piece)
            rows += len(piece)
            size += piece.size()
            self.refuse_large(rows, size)
        self.cells = Cells.joined(pieces)
        if not blank_rows and self.cells.blank.any():
            self.cells = self.cells.take(np.flatnonzero(~self.cells.blank))
        return self

    def refuse_large(self, rows: int, size: int) -> None:
        limits = {
            "bytes": (size, MOST_BYTES),
            "columns": (len(self.columns), MOST_COLUMNS),
            "rows": (rows, MOST_ROWS),
            "cells": (rows * len(self.columns), MOST_CELLS),
        }
        for name, (count, most) in limits.items():
            if count > most:
                raise ValueError(f"{self.path} is over the limit of {most:,} {name}")


def require_file(path: Path) -> None:
    """Raise unless ``path`` is a file with something in it, in a format that is read."""
    if path.is_dir():
        raise FileNotFoundError(f"{path} is a folder, not a table")
    if not path.is_file():
        nearest = difflib.get_close_matches(path.name, [each.name for each in path.parent.glob("*.*")], 1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise FileNotFoundError(f"there is no file {path}{hint}")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty: it has no rows of data")
    if (suffix := readers.extension(path)) in UNREAD:
        raise ValueError(f"{path} is a {suffix} file, which is not read; save it as CSV, Parquet or xlsx")


def open_table(path: Path, dialect: Dialect | None = None, names: Sequence[str] = ()) -> Table:
    """Open a file by its extension, and find its columns, among which ``names`` are expected."""
    require_file(path)
    dialect = dialect or Dialect()
    if readers.extension(path) in PARQUET:
        columns, index = readers.parquet_columns(path)
        table = Table(path, columns, partial(_parquet_cells, path), index=index)
    elif readers.extension(path) in SHEETS:
        sheet = readers.read_sheet(path, dialect)
        table = _under_a_header(path, lambda: iter([sheet.rows]), dialect, names)
        table.uncomputed = sheet.uncomputed
        if dialect.sheet is None and len(sheet.names) > 1:
            table.note(f"read the sheet {sheet.names[0]!r} of {sheet.names}; --sheet chooses another")
    else:
        if readers.extension(path) == ".smi" and dialect.header is None:
            dialect = replace(dialect, header="smiles" in readers.top_lines(path, dialect)[0].lower())
        separator = readers.separator_of(path, dialect, names)
        table = _under_a_header(path, partial(readers.text_rows, path, dialect, separator), dialect, names)
        table.separator = separator
    table.refuse_large(0, 0)
    return table


def read_table(path: Path, dialect: Dialect | None = None, names: Sequence[str] = ()) -> Table:
    """Read a whole file, without its blank rows."""
    return open_table(path, dialect, names).load()


def _parquet_cells(path: Path, names: Sequence[str]) -> Iterator[Cells]:
    first = 0
    for frame in readers.parquet_frames(path):
        yield Cells.of_frame(names, frame, first)
        first += len(frame)


def _under_a_header(
    path: Path, pieces: Callable[[], Iterator[Rows]], dialect: Dialect, names: Sequence[str]
) -> Table:
    notices: list[str] = []
    note = partial(_note, notices, path.name)

    def wanted() -> Generator[Rows, None, None]:
        for rows in pieces():
            yield rows.take(~rows.starting_with(dialect.comment)) if dialect.comment else rows

    def read(columns: Sequence[str]) -> Iterator[Cells]:
        packed: list[Cells] = []
        for rows in data_rows(wanted(), header, dialect, path.name, note):
            packed.append(Cells.of_text(columns, rows))
            if sum(map(len, packed)) >= readers.PIECE_ROWS / 2:
                yield Cells.joined(packed)
                packed = []
        if packed:
            yield Cells.joined(packed)

    with closing(wanted()) as top:
        header = find_header(next(top), dialect, names, path.name, note)
    index = [name for name in header.columns[:1] if name == ROW_NAME]
    return Table(path, header.columns, read, header.written is not None, index=index, notices=notices)


def _note(notices: list[str], file: str, text: str) -> None:
    if (notice := f"{file}: {text}") not in notices:
        notices.append(notice)
