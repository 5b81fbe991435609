"""A text file or a sheet as numbered records of text, one at a time. The libraries do the decoding."""

import codecs
import csv
import gzip
import re
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

Record = tuple[int, list[str]]
"""A line's number, from 1, and its cells."""
PARQUET, SHEETS = (".parquet", ".pq"), (".xlsx", ".xlsm")
LONGEST_CELL = 10**7


@dataclass(frozen=True)
class Dialect:
    """What the user says about a file.

    Args:
        header: Whether the first row names the columns, or a test of that row. By default it is inferred.
        skip_footer: Lines at the end, not counting empty ones.
        ragged: Whether a row may have any length from two cells up, as in a list of edges.
    """

    separator: str | None = None
    header: bool | Callable[[list[str]], bool] | None = None
    encoding: str | None = None
    sheet: str | None = None
    comment: str | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
    ragged: bool = False


def text_lines(path: Path, dialect: Dialect) -> Generator[tuple[int, str], None, None]:
    """Yield the lines that the user has not asked to skip."""
    encoding, number = codecs.lookup(dialect.encoding or "utf-8").name, 0
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    advice = "give --encoding, such as cp1252 or utf-16"

    def numbered() -> Iterator[tuple[int, str]]:
        nonlocal number
        for number, line in enumerate(file, 1):
            if "\0" in line:
                raise ValueError(f"{path.name}: line {number} is not text in {encoding}; {advice}")
            yield number, line

    try:
        with opener(path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
            yield from _wanted(numbered(), dialect, str)
    except UnicodeError as error:
        number += 1 + getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
        raise ValueError(
            f"{path.name}: line {number} is not text in {encoding}; a file must be UTF-8, or else {advice}"
        ) from None
    except (EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path.name} is damaged ({error})") from None


def text_records(lines: Iterable[tuple[int, str]], separator: str, name: str) -> Iterator[Record]:
    """Part lines into cells. A space as the separator stands for any run of spaces and tabs."""
    csv.field_size_limit(LONGEST_CELL)
    mark, start = separator if len(separator) == 1 else "\x1f", 0
    padding = re.compile(rf'" +(?={re.escape(mark)}|$)')

    def texts() -> Iterator[str]:
        nonlocal start
        for number, line in lines:
            start = start or number
            if separator == " ":
                yield line.replace("\t", " ").strip() + "\n"
            else:
                line = line if mark == separator else line.replace(separator, mark)
                yield padding.sub('"', line) if '" ' in line else line

    try:
        for cells in csv.reader(texts(), delimiter=mark, skipinitialspace=True, strict=True):
            yield start, cells
            start = 0
    except csv.Error as error:
        raise ValueError(
            f"{name}: the row at line {start} has a quote that does not close its cell ({error}); "
            "mend it, or give --separator, --comment, --skip-rows or --skip-footer"
        ) from None


def sheet_records(path: Path, dialect: Dialect, note: Callable[[str], Any]) -> Generator[Record, None, None]:
    """Yield a sheet's rows, each without the empty cells at its end."""
    import openpyxl  # type: ignore[import-untyped]

    try:
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            names = [sheet.title for sheet in book.worksheets]
            places = {str(place): place for place in range(len(names))}
            places |= {name.casefold(): place for place, name in enumerate(names)}
            place = 0 if dialect.sheet is None else places.get(dialect.sheet.casefold())
            if place is None:
                raise ValueError(f"{path.name} has no sheet {dialect.sheet!r}; it has {names}")
            if dialect.sheet is None and len(names) > 1:
                note(f"read the sheet {names[0]!r} of {names}; --sheet chooses another")
            sheet = book.worksheets[place]
            sheet.reset_dimensions()
            yield from _wanted(enumerate(map(_texts, sheet.iter_rows(values_only=True)), 1), dialect, "".join)
    except (BadZipFile, KeyError, ParseError) as error:
        raise ValueError(f"{path} cannot be read as a workbook ({error})") from None


def _texts(values: Iterable[Any]) -> list[str]:
    whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values)
    cells = ["" if value is None else str(value) for value in whole]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _wanted(numbered: Iterator[Any], dialect: Dialect, text: Callable[[Any], str]) -> Iterator[Any]:
    numbered = islice(numbered, dialect.skip_rows, None)
    if comment := dialect.comment:
        numbered = (each for each in numbered if not text(each[1]).lstrip().startswith(comment))
    if not dialect.skip_footer:
        yield from numbered
        return
    held: deque[list[Any]] = deque([[]])
    for each in numbered:
        if text(each[1]).strip(" \t\n,;|"):
            held.append([])
        held[-1].append(each)
        if len(held) > dialect.skip_footer:
            yield from held.popleft()
