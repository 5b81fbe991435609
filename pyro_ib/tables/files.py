"""A user's CSV, TSV, Parquet or xlsx file as a table of cells, whole or a few rows at a time."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from pyro_ib.tables import parquet
from pyro_ib.tables.heads import separator_of
from pyro_ib.tables.outline import GLANCE, ROW_NAME, Outline
from pyro_ib.tables.records import PARQUET, SHEETS, Dialect, sheet_records, text_lines, text_records
from pyro_ib.tables.spelling import key

MOST_BYTES, MOST_ROWS, MOST_COLUMNS, MOST_CELLS = 10**9, 5_000_000, 20_000, 50_000_000
PIECE_ROWS, LOOSE_CELLS = 4096, 2**19
"""A piece has as many rows however wide it is, so that its columns cost the same each. Few wait unpacked."""


@dataclass
class Cells:
    """Columns by name. Text is kept packed, at about the size of the file, until a column is asked for.

    Args:
        pieces: For each column, runs of rows: text joined by NUL, or values as the file typed them.
        lines: Each row's line in the file, or its number where there are no lines.
        blank: Which rows have nothing in them.
        rows: Which of the rows in ``pieces`` these are, if not all.
    """

    pieces: dict[str, list[Any]]
    lines: pd.Index
    blank: np.ndarray
    rows: np.ndarray | None = None

    @property
    def columns(self) -> list[str]:
        return list(self.pieces)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, name: str) -> pd.Series:
        """Return a column's cells as they were written."""
        pieces = self.pieces[name]
        if isinstance(pieces[0], bytes):
            values = np.concatenate([_unpacked(piece) for piece in pieces])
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


def _packed(cells: list[str], width: int) -> list[bytes]:
    """Return each column of rows that lie end to end."""
    return ["\0".join(cells[place::width]).encode() for place in range(width)]


def _unpacked(piece: bytes) -> np.ndarray:
    """Equal cells share one string."""
    places, distinct = pd.factorize(np.array(piece.decode().split("\0"), object))
    return distinct[places]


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
        hint = " or ".join(map(repr, found))
        hint = f"did you mean {hint}?" if found else f"it has {str(list(self.columns))[:200]}"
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
        separator: Empty for a sheet or a Parquet file.
        index: The columns that pandas or R added to name the rows.
        cells: All the rows, once ``load`` has read them.
    """

    path: Path
    dialect: Dialect
    columns: list[str] = field(default_factory=list)
    header: bool = True
    separator: str = ""
    index: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    outline: Outline | None = None
    cells: Cells = field(init=False, repr=False)

    @property
    def name(self) -> str:
        return self.path.name

    def note(self, text: str) -> None:
        if (notice := f"{self.name}: {text}") not in self.notices:
            self.notices.append(notice)

    def column(self, wanted: str) -> str:
        """Return the column that a name, in any letter case, or a position means."""
        if not re.fullmatch(r"-?\d+", wanted) or wanted in self.columns:
            return Names(self.columns, self.name).one(wanted)
        counted = [name for name in self.columns if name not in self.index]
        if not -len(counted) <= int(wanted) < len(counted):
            raise ValueError(f"{self.name} has no column {wanted}: they count from 0 to {len(counted) - 1}")
        return counted[int(wanted)]

    def pieces(self) -> Iterator[Cells]:
        """Yield the rows a few thousand at a time, blank ones included."""
        empty = True
        for piece in self._parquet_pieces() if self.outline is None else self._text_pieces(self.outline):
            empty = False
            yield piece
        if empty:
            raise ValueError(f"{self.path} is empty: it has no rows of data")

    def load(self, blank_rows: bool = False) -> Self:
        """Read all the rows into ``cells``."""
        self._refuse_large(self._length(), self.path.stat().st_size)
        pieces, rows, size = [], 0, 0
        for piece in self.pieces():
            pieces.append(piece)
            rows, size = rows + len(piece), size + piece.size()
            self._refuse_large(rows, size)
        self.cells = Cells(
            {name: [piece.pieces[name][0] for piece in pieces] for name in self.columns},
            pieces[0].lines.append([piece.lines for piece in pieces[1:]]),
            np.concatenate([piece.blank for piece in pieces]),
        )
        if self.cells.blank.all():
            raise ValueError(f"{self.path} is empty: it has no rows of data")
        if not blank_rows and self.cells.blank.any():
            self.cells = self.cells.take(np.flatnonzero(~self.cells.blank))
        return self

    def _records(self) -> Iterator[Any]:
        if not self.separator:
            return sheet_records(self.path, self.dialect, self.note)
        return text_records(text_lines(self.path, self.dialect), self.separator, self.name)

    def _text_pieces(self, outline: Outline) -> Iterator[Cells]:
        rows, width = outline.rows(self._records(), self.note), len(self.columns)
        while True:
            lines, blank = [], []
            cells: list[str] = []
            runs: list[list[bytes]] = []
            for line, row, empty in islice(rows, PIECE_ROWS):
                if len(cells) >= LOOSE_CELLS:
                    runs.append(_packed(cells, width))
                    cells = []
                lines.append(line)
                cells.extend(row)
                blank.append(empty)
            if not lines:
                return
            columns = zip(self.columns, *runs, _packed(cells, width), strict=True)
            pieces = {name: [b"\0".join(column)] for name, *column in columns}
            yield Cells(pieces, pd.Index(np.array(lines), name="line"), np.array(blank))

    def _parquet_pieces(self) -> Iterator[Cells]:
        start = 0
        for frame in parquet.frames(self.path, PIECE_ROWS):
            lines = pd.RangeIndex(start + 1, (start := start + len(frame)) + 1)
            pieces = {name: [cells] for name, (_, cells) in zip(self.columns, frame.items(), strict=True)}
            yield Cells(pieces, lines, np.zeros(len(lines), bool))

    def _length(self) -> int:
        """Count the rows, if that is quick and there could be too many."""
        if self.outline is None:
            return parquet.length(self.path)
        size, most = self.path.stat().st_size, min(MOST_ROWS, MOST_CELLS // len(self.columns))
        if not self.separator or not most < size <= MOST_BYTES:
            return 0
        with self.path.open("rb") as file:
            return (
                sum(block.count(b"\n") for block in iter(partial(file.read, 2**20), b"")) - self.outline.after
            )

    def _refuse_large(self, rows: int, size: int) -> None:
        limits = {
            "bytes": (size, MOST_BYTES),
            "columns": (len(self.columns), MOST_COLUMNS),
            "rows": (rows, MOST_ROWS),
            "cells": (rows * len(self.columns), MOST_CELLS),
        }
        for name, (count, most) in limits.items():
            if count > most:
                raise ValueError(f"{self.path} is over the limit of {most:,} {name}")


def open_table(path: Path, dialect: Dialect | None = None, names: Sequence[str] = ()) -> Table:
    """Find a file's columns, among which ``names`` are expected, and read no more than its top."""
    if not path.is_file():
        nearest = difflib.get_close_matches(path.name, [each.name for each in path.parent.glob("*.*")], 1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise FileNotFoundError(
            f"{path} is a folder, not a table" if path.is_dir() else f"there is no file {path}{hint}"
        )
    suffix, table, expected = path.suffix.lower(), Table(path, dialect or Dialect()), set(map(key, names))
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty: it has no rows of data")
    if suffix in (".xls", ".ods", ".numbers", ".json", ".zip", ".zst"):
        raise ValueError(f"{path} is a {suffix} file, which is not read; save it as CSV, Parquet or xlsx")
    if suffix in PARQUET:
        table.columns, table.index = parquet.columns(path)
    else:
        if suffix not in SHEETS:
            top = list(islice(text_lines(path, table.dialect), GLANCE))
            table.separator = table.dialect.separator or separator_of(top, expected)
        outline = Outline.of(path.name, table._records, table.dialect, expected, suffix in SHEETS, table.note)
        table.outline, table.columns, table.header = outline, outline.columns, outline.header is not None
        table.index = [ROW_NAME] * (table.columns[0] == ROW_NAME)
    table._refuse_large(0, 0)
    return table


def read_table(path: Path, dialect: Dialect | None = None, names: Sequence[str] = ()) -> Table:
    """Read a whole file, without its blank rows."""
    return open_table(path, dialect, names).load()
