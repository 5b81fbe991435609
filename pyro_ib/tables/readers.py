"""The library call that reads each format. Text files and sheets come back as rows of text."""

import csv
import glob
import gzip
import io
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from pyro_ib.tables.dialect import Dialect

if TYPE_CHECKING:
    import duckdb

PIECE_ROWS = 2048
"""How many rows are handed on at a time. DuckDB hands over the same number."""
PIECE_CELLS = 2**21
"""The most cells of a text file that are held as separate strings, which take 60 bytes each."""
TOP_LINES = 60
SEPARATORS = "\t;,|"
"""Those that the sniffer may find. Of several that fit, it takes the first."""
USUAL_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
"""What parts the cells if it finds none. Under any other extension, runs of spaces do."""
QUOTED = re.compile(r"""(?<![^\s,;|])(?:"[^"]*")+|["']""")
LAYOUT_OPTIONS = "--separator, --comment, --skip-rows or --skip-footer"
PARQUET_ROWS = "read_parquet(?, hive_partitioning=false)"


@dataclass(frozen=True)
class Rows:
    """A run of a file's rows.

    Attributes:
        cells: Text, [rows, width]. A short row is padded with empty cells.
        lengths: How many cells each row really has.
        lines: Where each row is in the file, from 1.
    """

    cells: np.ndarray
    lengths: np.ndarray
    lines: np.ndarray

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: np.ndarray | slice) -> "Rows":
        return Rows(self.cells[rows], self.lengths[rows], self.lines[rows])

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        return cls(
            np.concatenate([part.cells for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            np.concatenate([part.lines for part in parts]),
        )

    def row(self, place: int) -> list[str]:
        """Return one row's own cells, without the spaces around them."""
        return [cell.strip() for cell in self.cells[place, : self.lengths[place]]]

    def starting_with(self, marks: str | tuple[str, ...]) -> np.ndarray:
        return np.array([cell.startswith(marks) for cell in self.cells[:, 0]], bool)

    def blank(self) -> np.ndarray:
        """Return which rows have nothing in them. A row of dashes is a rule, and counts as blank."""
        found = np.array([not cell.strip("- ") for cell in self.cells[:, 0]], bool)
        found[found] = [not "".join(row).strip("- ") for row in self.cells[found]]
        return found


@contextmanager
def opened(path: Path, dialect: Dialect) -> Iterator[IO[str]]:
    """Open a text file, which may be gzipped, below the lines that are to be skipped."""
    encoding = dialect.encoding or "utf-8"
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=re.sub(r"(?i)^utf[-_]?8$", "utf-8-sig", encoding)) as file:
            for _ in range(dialect.skip_rows or 0):
                file.readline()
            yield file
    except UnicodeDecodeError as error:
        raise _not_text(path, encoding, error.object[max(error.start - 8, 0) : error.end + 8]) from None
    except UnicodeError as error:
        raise ValueError(
            f"{path.name} is not text in {encoding} ({error}); give another --encoding"
        ) from None
    except (EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path.name} is damaged ({error})") from None


def extension(path: Path) -> str:
    """Return the extension in lower case, with any ``.gz`` left off."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def top_lines(path: Path, dialect: Dialect) -> list[str]:
    """Return a text file's first lines that are neither empty nor marked by ``--comment``."""
    with opened(path, dialect) as file:
        wanted = (line for line in file if line.strip() and not line.startswith(dialect.comment or ()))
        lines = list(islice(wanted, TOP_LINES))
    if not lines:
        raise ValueError(f"{path} is empty: it has no rows of data")
    if "\0" in lines[0]:
        raise _not_text(path, dialect.encoding or "utf-8", lines[0][:16].encode())
    return lines


def separator_of(path: Path, dialect: Dialect, names: Sequence[str] = ()) -> str:
    """Return the user's separator, or the one that ``csv.Sniffer`` finds, or else the extension's.

    That is pandas' own sniffer, but pandas would show it the first line, which may be a title. It is shown
    the line that has one of ``names`` as a cell, or else the lower half of the top lines. DuckDB's sniffer
    is of no use: it parts ``1,5;2,5`` at the commas, and takes a row that starts with #N/A for a comment.
    """
    if dialect.separator:
        return dialect.separator
    lines = top_lines(path, dialect)
    sample = [line for line in lines if _has_cell(line, names)][:1] or lines[len(lines) // 2 :]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    candidates = "\t" if extension(path) == ".smi" else SEPARATORS
    try:
        return sniffer.sniff(QUOTED.sub("x", "".join(sample)), candidates).delimiter
    except csv.Error:  # Its way to say that it found none.
        return USUAL_SEPARATORS.get(extension(path), " ")


def _has_cell(line: str, names: Sequence[str]) -> bool:
    """Whether a line has several cells under some separator, one of which is a name that is no position."""
    cells = {cell.strip(' "\n') for cell in re.split(f"[{SEPARATORS}]", line.casefold())}
    return len(cells) > 1 and any(name.casefold() in cells for name in names if name.strip("-0123456789"))


def text_rows(path: Path, dialect: Dialect, separator: str) -> Iterator[Rows]:
    """Yield a delimited file's rows, empty ones included."""
    top = top_lines(path, dialect) + top_lines(path, replace(dialect, comment=None))
    room = max(line.count(separator) + line.count("\t") for line in top) + 3
    with opened(path, dialect) as file:
        lines = _Lines(file, dialect.skip_rows or 0, separator)
        try:
            # The C engine would not tell a row that lacks cells from one whose last cells are empty.
            for frame in pd.read_csv(
                lines,
                sep=separator if len(separator) == 1 else re.escape(separator),
                names=range(room),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                engine="python",
                chunksize=min(PIECE_ROWS, max(PIECE_CELLS // room, TOP_LINES)),
            ):
                absent = frame.isna().to_numpy()
                cells = np.where(absent, "", frame.to_numpy())
                yield Rows(cells, (~absent).sum(1), frame.index.to_numpy() + 1 + (dialect.skip_rows or 0))
        except (pd.errors.ParserError, csv.Error) as error:
            too_long = re.search(r"fields in line (\d+), saw (\d+)", str(error))
            if too_long:
                line = int(too_long[1]) + (dialect.skip_rows or 0)
                fault = f"line {line} has {too_long[2]} cells, more than the rows above it"
            else:
                fault = f"at or above line {lines.count}, a quote does not close its cell ({error})"
            raise ValueError(f"{path.name}: {fault}; mend it, or give {LAYOUT_OPTIONS}") from None


class _Lines(io.TextIOBase):
    """Counts a file's lines for messages. Where spaces part the cells, tabs do too."""

    def __init__(self, file: IO[str], count: int, separator: str) -> None:
        self.file = file
        self.count = count
        self.spaced = separator == " "

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        line = self.file.readline()
        self.count += bool(line)
        if self.spaced and line:
            line = line.replace("\t", " ").strip() + "\n"
        return line.replace("\0", "")


class Sheet(NamedTuple):
    """One sheet of a workbook.

    Attributes:
        names: Those of all the workbook's sheets.
        uncomputed: The columns, by place, whose formulas were saved without their values.
    """

    rows: Rows
    names: list[str]
    uncomputed: list[int]


def read_sheet(path: Path, dialect: Dialect) -> Sheet:
    """Read the sheet that the user chose, or else the first."""
    names, values = _sheet_cells(path, dialect, data_only=True)
    _, typed = _sheet_cells(path, dialect, data_only=False)
    cells = np.full(np.maximum(values.shape, typed.shape).tolist(), "", object)
    cells[: values.shape[0], : values.shape[1]] = values
    if not cells.size:
        raise ValueError(f"{path} is empty: it has no rows of data")

    # A program that writes a formula cannot work it out, and leaves nothing or 0 as its value.
    uncomputed = []
    for place, column in enumerate(typed.T):
        results = cells[: len(column), place][[cell.startswith("=") for cell in column]].tolist()
        if set(results) == {""} or (set(results) == {"0"} and len(results) > 1):
            uncomputed.append(place)
    rows = Rows(cells, np.full(len(cells), cells.shape[1]), np.arange(len(cells)) + 1)
    return Sheet(rows.take(slice(dialect.skip_rows, None)), names, uncomputed)


def _sheet_cells(path: Path, dialect: Dialect, data_only: bool) -> tuple[list[str], np.ndarray]:
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # openpyxl warns of styles that it does not know.
            pd.ExcelFile(path, "openpyxl", engine_kwargs={"data_only": data_only}) as book,
        ):
            names = book.sheet_names
            places = {str(place): place for place in range(len(names))}
            places |= {name.casefold(): place for place, name in enumerate(names)}
            place = 0 if dialect.sheet is None else places.get(dialect.sheet.casefold())
            if place is None:
                raise ValueError(f"{path.name} has no sheet {dialect.sheet!r}; it has {names}")
            frame = pd.read_excel(book, place, header=None, dtype=object, na_filter=False)
    except (BadZipFile, KeyError, ParseError) as error:
        raise ValueError(f"{path} cannot be read as a workbook ({error})") from None
    cells = frame.to_numpy(object)
    return names, np.where(pd.isna(cells), "", np.frompyfunc(str, 1, 1)(cells))


def parquet_columns(path: Path) -> tuple[list[str], list[str]]:
    """Return the columns' names, and those that pandas wrote for its index."""
    with _asked(path, f"DESCRIBE SELECT * FROM {PARQUET_ROWS}") as answer:
        names = [row[0] for row in answer.fetchall()]
    with _asked(path, "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'pandas'::BLOB") as answer:
        index = [name for (kept,) in answer.fetchall() for name in json.loads(kept).get("index_columns", [])]
    return names, [name for name in names if name in index or re.fullmatch(r"__index_level_\d+__", name)]


def parquet_frames(path: Path) -> Iterator[pd.DataFrame]:
    """Yield a few thousand rows at a time, with the types that the file gives them."""
    with _asked(path, f"SELECT * FROM {PARQUET_ROWS}") as answer:
        while len(frame := answer.fetch_df_chunk()):
            yield frame


@contextmanager
def _asked(path: Path, query: str) -> Iterator["duckdb.DuckDBPyConnection"]:
    import duckdb

    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as database:
            yield database.execute(query, [glob.escape(str(path.resolve()))])
    except duckdb.Error as error:
        raise ValueError(f"{path} cannot be read as Parquet ({str(error).splitlines()[0][:240]})") from None


def _not_text(path: Path, encoding: str, near: bytes) -> ValueError:
    return ValueError(
        f"{path.name} is not text in {encoding}, near {near!r}; give --encoding, such as cp1252 or utf-16"
    )
