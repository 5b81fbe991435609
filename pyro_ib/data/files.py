"""A user's CSV, TSV, Parquet or xlsx file as a table of cells. DuckDB sniffs, and its result is checked."""

import difflib
import glob
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from pyro_ib.data.cells import is_value, key

MOST_BYTES, MOST_ROWS, MOST_COLUMNS, MOST_CELLS = 2 * 10**9, 20_000_000, 20_000, 200_000_000
TITLE_ROWS, GLANCE = 30, 500
"""How far down a header may be, and the rows looked at to tell whether there is one."""
PARQUET, SHEETS = (".parquet", ".pq"), (".xlsx", ".xlsm")
SNIFF = """SELECT Delimiter, len(Columns)
FROM sniff_csv(?, quote='"', escape='"', comment='', header=false, all_varchar=true, sample_size=2048)"""


@dataclass
class Table:
    """Cells as text, or as the file typed them. Without a header, columns are named by position, from 0."""

    name: str
    cells: pd.DataFrame
    header: bool
    notices: list[str] = field(default_factory=list)

    def column(self, wanted: str) -> str:
        """Return the column that a name, in any letter case, or a position means."""
        if re.fullmatch(r"-?\d+", wanted) and wanted not in self.cells:
            if not -self.cells.shape[1] <= int(wanted) < self.cells.shape[1]:
                raise ValueError(
                    f"{self.name} has no column {wanted}: they count from 0 to {self.cells.shape[1] - 1}"
                )
            return self.cells.columns[int(wanted)]
        return matching(wanted, self.cells.columns, self.name)


def matching(wanted: str, columns: Collection[str], source: str) -> str:
    """Return the column of that name, or raise with the nearest one."""
    if wanted in columns:
        return wanted
    folded = {key(name): name for name in columns}
    if key(wanted) in folded:
        return folded[key(wanted)]
    nearest = difflib.get_close_matches(key(wanted), folded, 1, 0.5)
    hint = f"did you mean {folded[nearest[0]]!r}?" if nearest else f"it has {str(list(columns))[:200]}"
    raise ValueError(f"{source} has no column {wanted!r}; {hint}")


def read_table(
    path: Path,
    separator: str | None = None,
    header: bool | Callable[[list[str]], bool] | None = None,
    names: Collection[str] = (),
) -> Table:
    """Read a file, without its empty rows and any title.

    Args:
        header: Whether the first row names the columns, or a test of that row. By default it is inferred.
        names: Names that the header is expected to hold.
    """
    if not path.is_file():
        nearest = difflib.get_close_matches(path.name, [each.name for each in path.parent.glob("*.*")], 1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise FileNotFoundError(
            f"{path} is a folder, not a table" if path.is_dir() else f"there is no file {path}{hint}"
        )
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is over the limit of {MOST_BYTES / 1e9:g} GB")
    cells = _cells(path, separator)
    if (
        separator is None
        and path.suffix.lower() not in PARQUET + SHEETS
        and (truer := _cut_at_decimal_commas(cells))
    ):
        cells = _cells(path, truer)
    if path.suffix.lower() in PARQUET:
        table = Table(path.name, cells, True)
    else:
        table = _framed(path.name, cells, header, {key(name) for name in names})
    if table.cells.empty:
        raise ValueError(f"{path} is empty: it has no rows of data")
    return table


def _cells(path: Path, separator: str | None) -> pd.DataFrame:
    """In a text file, an empty cell is "" and a cell past the end of its line is missing."""
    import duckdb

    if not path.stat().st_size:
        return pd.DataFrame()
    suffix, literal = path.suffix.lower(), glob.escape(str(path.resolve()))
    if suffix in (".xls", ".ods", ".numbers", ".json"):
        raise ValueError(f"{path} is a {suffix} file, which is not read; save it as CSV, Parquet or xlsx")
    try:
        if suffix in SHEETS:
            sheet = pd.read_excel(path, header=None, dtype=object, na_filter=False, engine="openpyxl")
            _refuse_large(path, *sheet.shape)
            return sheet.astype(str)
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            if suffix in PARQUET:
                found = database.read_parquet(literal)
            else:
                dialect: dict[str, Any] = {"quotechar": '"', "escapechar": '"', "comment": ""}
                # Padding keeps titles and short rows in sight, but would mislead the sniffer.
                mark, columns = (
                    (separator, 2) if separator else database.execute(SNIFF, [literal]).fetchall()[0]
                )
                dialect |= {"sep": mark} if columns > 1 else {}
                options: dict[str, Any] = {
                    "all_varchar": True,
                    "null_padding": True,
                    "na_values": "\x01",
                    "parallel": False,
                }
                found = database.read_csv(
                    literal, header=False, hive_partitioning=False, **dialect, **options
                )
            _refuse_large(path, 0, len(found.columns))
            most = min(MOST_ROWS, MOST_CELLS // len(found.columns))
            if path.stat().st_size > most or suffix in PARQUET:
                _refuse_large(path, len(found.limit(most + 1)), len(found.columns))
            return found.df()
    except (duckdb.Error, BadZipFile, KeyError, UnicodeError) as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        reason = "; ".join(
            lines[:1] + [line for line in lines[1:4] if line.startswith(("Expected", "Invalid"))]
        )
        raise ValueError(
            f"{path} cannot be read as a table ({reason[:240]}); a text file must be UTF-8, "
            "with one kind of line "
            "end and closed quotes"
        ) from error


def _cut_at_decimal_commas(cells: pd.DataFrame) -> str | None:
    """Return the true separator, if numbers were cut in two by taking their commas for it."""
    lines = [
        ",".join(cell for cell in row if isinstance(cell, str)) for row in cells.head(GLANCE).to_numpy(object)
    ]
    lines = [line for line in lines[len(lines) // 2 :] if line]
    for mark in ";\t|":
        numbers = re.compile(rf"(^|[{mark}])-?[\d.]+,\d+([{mark}]|$)")
        if cells.shape[1] > 1 and all(mark in line for line in lines) and any(map(numbers.search, lines)):
            return mark
    return None


def _refuse_large(path: Path, rows: int, columns: int) -> None:
    limits = {
        "columns": (columns, MOST_COLUMNS),
        "rows": (rows, MOST_ROWS),
        "cells": (rows * columns, MOST_CELLS),
    }
    for name, (count, most) in limits.items():
        if count > most:
            raise ValueError(f"{path} is over the limit of {most:,} {name}")


def _framed(name: str, cells: pd.DataFrame, header: Any, names: set[str]) -> Table:
    grid = cells.to_numpy(object, na_value=None)
    filled = (grid != "") & (grid != None)  # noqa: E711 (cell by cell)
    filled[:, :1] &= np.array([not (cell or "").isspace() for cell in grid[:, :1].ravel()], bool)[:, None]
    kept = (filled & (grid != "-")).any(1)  # A row of dashes is a rule, or says that there are no units.
    if not kept.any():
        return Table(name, pd.DataFrame(), False)
    grid, filled = grid[kept], filled[kept]
    lengths = (grid != None).sum(1)  # noqa: E711
    width = max(Counter(lengths.tolist()).items(), key=lambda item: item[::-1])[0]
    start = _first_row(grid, filled, lengths, width, names)
    notices = [f"{name}: skipped the title {str(grid[0, 0])[:60]!r}"] if start else []
    # A separator at the end of a line adds an empty cell, which is harmless.
    width = min(width, int(np.flatnonzero(filled[start:].any(0))[-1]) + 1)
    ragged = (lengths[start:] < width) | filled[start:, width:].any(1)
    if ragged.any():
        row = start + int(ragged.argmax())
        raise ValueError(
            f"{name}: the row that starts with {str(grid[row, 0])[:40]!r} has {lengths[row]} "
            "cells where others have "
            f"{width}; mend or remove it, or give --separator"
        )
    grid = grid[start:, :width]
    first = [cell.strip() for cell in grid[0]]
    if header is None:
        header = bool(names & set(map(key, first))) or _is_header(first, grid[1:GLANCE])
    elif callable(header):
        header = header(first)
    if header and len(grid) > 2 and (repeats := (grid[1:] == grid[0]).all(1)).any():
        grid = grid[np.r_[True, ~repeats]]
        notices.append(f"{name}: skipped {repeats.sum()} repeats of the header")
    if (
        key(grid[-1, 0]).rstrip(":") in ("total", "totals", "grand total", "sum")
        and (grid[:, 0] == grid[-1, 0]).sum() == 1
    ):
        raise ValueError(f"{name} ends with a row of totals, {grid[-1, 0]!r}; remove it")
    columns = _distinct(first) if header else list(map(str, range(width)))
    if not header:
        notices.append(f"{name} has no header, so its columns count from 0; --header says otherwise")
    return Table(name, pd.DataFrame(grid[int(header) :], columns=columns, dtype=object), header, notices)


def _first_row(grid: np.ndarray, filled: np.ndarray, lengths: np.ndarray, width: int, names: set[str]) -> int:
    """Return the number of title rows."""
    counts = filled[:TITLE_ROWS].sum(1)
    full = (lengths[:TITLE_ROWS] >= width) & (counts > int(filled[:GLANCE].sum(1).max() > 1))
    for row in np.flatnonzero(full):
        if names & {key(cell) for cell in grid[row, :width]}:
            return int(row)
    for row in np.flatnonzero(full & (2 * counts > width))[:1]:
        words = not any(is_value(cell) for cell in grid[row, :width])
        # Above a row of data, only text with nothing beside it is surely no data itself.
        if words or all(
            lengths[r] < width or (counts[r] == 1 and not is_value(grid[r, 0])) for r in range(row)
        ):
            return int(row)
    return 0


def _is_header(first: list[str], rest: np.ndarray) -> bool:
    if len(first) > 3 and first[:-1] == list(map(str, range(len(first) - 1))):
        return True  # pandas numbers unnamed columns this way.
    votes = 0
    for cell, column in list(zip(first, rest.T, strict=True))[:200]:
        if not cell or is_value(cell) is None:
            continue
        below = [kind for kind in map(is_value, column[:50]) if kind is not None]
        if below and np.mean(below) > 0.8:
            votes += -1 if is_value(cell) else 1000
        else:
            votes += -1 if cell in column else 0
    return votes >= 0


def _distinct(names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    distinct = []
    for position, name in enumerate(names):
        name = name or f"unnamed {position}"
        distinct.append(f"{name} ({seen[name] + 1})" if seen[name] else name)
        seen[name] += 1
    return distinct
