"""Which of a file's rows are the table: the rules for its header, and the checks of the rows under it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from pyro_ib.tables import parsing
from pyro_ib.tables.dialect import Dialect
from pyro_ib.tables.parsing import is_blank, is_value, is_word
from pyro_ib.tables.readers import LAYOUT_OPTIONS, Rows
from pyro_ib.tables.spelling import key, shown

TITLE_ROWS = 30
"""How far down the header may be."""
JUDGED_ROWS, JUDGED_COLUMNS = 200, 100
"""How much of the table a row is compared with."""
TOTALS = ("total", "totals", "grand total", "sum")
YEARS = np.arange(1800, 2200)
HOLDS_A_NUMBER = re.compile(r"(?<!\w)\d")
"""As ``about 2.5`` does, which is a bad cell, and ``m2`` does not."""
ROW_NAME = "row name"
Note = Callable[[str], None]


@dataclass(frozen=True)
class Header:
    """A table's columns, and where its rows start.

    Attributes:
        columns: Distinct names. Without a header they are the positions, from 0.
        written: The header's cells as they stand in the file, or ``None`` if there is no header.
        first_line: The line of the first row of data.
    """

    columns: list[str]
    written: list[str] | None
    first_line: int


def find_header(top: Rows, dialect: Dialect, names: Collection[str], file: str, note: Note) -> Header:
    """Find the header among a file's first rows.

    It is the first row that holds one of ``names``, or else the first that fills over half of the columns.
    """
    top = top.take(~top.blank())
    if not len(top):
        raise ValueError(f"{file} is empty: it has no rows of data")
    plain_lengths = top.lengths[~top.starting_with("#")].tolist() or top.lengths.tolist()
    width = max(Counter(plain_lengths).items(), key=lambda each: each[::-1])[0]
    wanted = {key(name) for name in names if not _is_position(name, width)}
    start, is_named = _first_row(top, width, wanted, dialect)

    first, below = top.row(start), top.take(slice(start + 1, None))
    below = below.take(below.lengths >= width - 1)
    below = below.take(~_comments(below, width))
    if is_named and first[0] == "#" and len(first) == width + 1:
        first = first[1:]  # As np.savetxt writes a header.
    if len(first) == width - 1 > 1 and below.cells[:, width - 1].any() and dialect.header is not False:
        if len(set(below.cells[:, 0])) < len(below) or not all(map(is_word, first)):
            raise _ragged(file, top, start, width)
        note("the header is one name short, as R writes it, so each row's first cell is taken as its name")
        first, is_named = [ROW_NAME, *first], True
    while width > 1 and not any(first[width - 1 : width]) and not below.cells[:, width - 1].any():
        width -= 1  # A separator at the end of each line.
    if len(first) < width or any(first[width:]):
        raise _ragged(file, top, start, width)
    first, judged = first[:width], below.cells[:JUDGED_ROWS, : min(width, JUDGED_COLUMNS)]

    has_header = dialect.header
    if has_header is None:
        has_header = is_named or bool(dialect.header_rows) or _is_header(first, judged, file)
    if not has_header:
        note("there is no header, so columns count from 0; --header says otherwise")
        first_line = top.lines[top.starting_with("# ").argmin()]
        return Header([str(place) for place in range(width)], None, int(first_line))
    if start:
        note(
            f"skipped the title {shown(next(filter(None, top.row(0))))}, down to line {top.lines[start - 1]}"
        )
    if dialect.header_rows is None and (further := _further_header_rows(judged, first)):
        cells = shown(*filter(None, below.row(0)), most=3)
        raise ValueError(
            f"{file}: line {below.lines[0]}, {cells}, looks like units or a "
            f"further header row; --header-rows {further + 1} skips such rows, and --header-rows 1 keeps them"
        )
    last = min(start + (dialect.header_rows or 1), len(top)) - 1
    return Header(_distinct(first), first, int(top.lines[last]) + 1)


def _is_position(name: str, width: int) -> bool:
    return re.fullmatch(r"-?\d+", name) is not None and int(name) < width


def _first_row(top: Rows, width: int, wanted: set[str], dialect: Dialect) -> tuple[int, bool]:
    """Return the place of the row that may be the header, and whether it holds a wanted name."""
    places = range(min(len(top), TITLE_ROWS if dialect.skip_rows is None else 1))
    # pandas leaves the first cell empty, over its index.
    full = [place for place in places if 1 + sum(map(bool, top.row(place)[1:width])) > width / 2]
    is_comment = _comments(top, width) | top.starting_with("# ")
    for place in sorted(full, key=is_comment.__getitem__):
        if top.lengths[place] >= width - 1 and wanted.intersection(map(key, top.row(place))):
            return place, True
    for place in full:
        over_values = place + 1 < len(top) and any(map(is_value, top.row(place + 1)))
        one_short = top.lengths[place] == width - 1 and all(map(is_word, top.row(place))) and over_values
        is_spaced_comment = top.cells[place, 0] == "#" and not over_values
        if not (is_comment[place] or is_spaced_comment) and (top.lengths[place] >= width or one_short):
            return place, False
    return 0, False


def _comments(rows: Rows, width: int) -> np.ndarray:
    """Return which rows are comments. One that fits the table and starts with #1 or #fff is data."""
    misfits = (rows.lengths < width) | rows.cells[:, width:].astype(bool).any(1)
    alone = ~rows.cells[:, 1:].astype(bool).any(1)
    return (rows.starting_with("#") & misfits) | (rows.starting_with("# ") & alone)


def _holds_values(column: np.ndarray) -> bool:
    filled = [cell for cell in column[:50] if not is_blank(cell)]
    return sum(map(is_value, filled)) > 0.8 * len(filled)


def _is_header(first: list[str], below: np.ndarray, file: str) -> bool:
    """A header has a word over a column of values, or is all words that mostly do not come again."""
    columns = list(zip(first, below.T, strict=False))
    if any(is_word(cell) and _holds_values(column) for cell, column in columns):
        return True
    if not any(map(is_value, first)):
        return sum(cell in column for cell, column in columns if cell) < len(columns) / 2
    if len(first) > 3 and first[:-1] == [str(place) for place in range(len(first) - 1)]:
        return True  # pandas numbers unnamed columns this way.
    if _is_a_scale(first[: below.shape[1]], below):
        raise ValueError(
            f"{file}: the first row, {shown(*first)}, may be the header; give --header or --no-header"
        )
    return False


def _is_a_scale(first: list[str], below: np.ndarray) -> bool:
    """Whether a row's numbers run one way, and are years or steps unlike the numbers beneath them."""
    cells = np.vstack([np.array(first, object), below[:50]])
    numbers = parsing.numbers(cells.ravel())[0]["."].reshape(cells.shape)
    numbers = numbers[:, np.isfinite(numbers[0])]
    top, rest = numbers[0], np.ma.masked_invalid(numbers[1:])
    if len(top) < 2 or len(rest) < 10 or abs(np.sign(np.diff(top)).sum()) < len(top) - 1:
        return False
    are_years = np.isin(top, YEARS).all() and np.isin(numbers[1:], YEARS).mean(0).max() < 0.5
    are_even = len(top) > 4 and np.allclose(np.diff(top, 2), 0)
    are_far = np.ma.filled(abs(top - rest.mean(0)) > 2 * (rest.max(0) - rest.min(0)), False).all()
    return bool(are_years or are_even or are_far)


def _further_header_rows(rows: np.ndarray, header: list[str]) -> int:
    """Count the first rows of words that never come again, where the others are values or repeat."""
    counts: list[Counter[str]] = [Counter(column) for column in rows.T]
    leading = 0
    for row in rows[:TITLE_ROWS]:
        words = [(cell, count) for cell, count in zip(row, counts, strict=True) if not is_blank(cell)]
        if row.tolist() == header or any(is_value(cell) or count[cell] > 2 for cell, count in words):
            break
        leading += 1
    if not leading or len(rows) < leading + 3:
        return 0
    over = [column for column in rows.T if is_word(column[0]) and not HOLDS_A_NUMBER.search(column[0])]
    rests = [column[leading:] for column in over if column[0] not in column[leading:]]
    over_values = any(map(_holds_values, rests))
    over_categories = sum(len(rest) >= 20 and min(Counter(rest).values()) > 2 for rest in rests)
    return leading if over_values or over_categories * leading > 1 else 0


def _distinct(names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    taken, distinct = set(names), []
    for position, written in enumerate(names):
        name = written or f"unnamed {position}"
        seen[name] += 1
        while seen[name] > 1 and f"{name} ({seen[name]})" in taken:
            seen[name] += 1
        distinct.append(f"{name} ({seen[name]})" if seen[name] > 1 else name)
    return distinct


def data_rows(
    pieces: Iterator[Rows], header: Header, dialect: Dialect, file: str, note: Note
) -> Iterator[Rows]:
    """Yield the rows under the header, each as wide as it. A row that does not fit is an error."""
    width = len(header.columns)
    skipped: Counter[str] = Counter()
    for piece, is_last in _marking_the_last(pieces):
        rows = piece.take(piece.lines >= header.first_line)
        comments, repeats = _comments(rows, width), _repeats(rows, header)
        skipped.update({"comment lines": int(comments.sum()), "repeats of the header": int(repeats.sum())})
        rows = rows.take(~comments & ~repeats)
        if is_last:
            rows = _without_footer(rows, width, dialect, file)

        # An empty line is a row only where a row of blank cells would look the same.
        fits = (rows.lengths >= width) | (width == 1)
        misfits = (~fits & ~rows.blank()) | rows.cells[:, width:].astype(bool).any(1)
        if misfits.any():
            raise _ragged(file, rows, int(misfits.argmax()), width)
        if fits.any():
            yield Rows(rows.cells[fits, :width], rows.lengths[fits], rows.lines[fits])
    for what, count in (+skipped).items():
        note(f"skipped {what}: {count:,}")


def _marking_the_last(pieces: Iterator[Rows]) -> Iterator[tuple[Rows, bool]]:
    """Join the last two pieces, so that a footer lies within one."""
    waiting: Rows | None = None
    for piece, following in pairwise(chain(pieces, [None])):
        assert piece is not None
        if following is None:
            yield piece if waiting is None else Rows.joined([waiting, piece]), True
        elif waiting is not None:
            yield waiting, False
        waiting = piece


def _repeats(rows: Rows, header: Header) -> np.ndarray:
    """Return which rows are the header again, as in files that were joined end to end."""
    found = np.zeros(len(rows), bool)
    if header.written and len(header.written) > 1:
        for place in np.flatnonzero(rows.cells[:, 1] == header.written[1]).tolist():
            cells = rows.row(place)[: len(header.written)]
            found[place] = [cells[0].lstrip("\ufeff"), *cells[1:]] == header.written
    return found


def _without_footer(rows: Rows, width: int, dialect: Dialect, file: str) -> Rows:
    """Leave out the rows that ``--skip-footer`` names, and refuse a footer that is left."""
    filled = np.flatnonzero(~rows.blank())
    if dialect.skip_footer:
        if dialect.skip_footer > len(filled):
            raise ValueError(f"--skip-footer can skip at most {len(filled):,} rows of {file}")
        rows, filled = rows.take(slice(filled[-dialect.skip_footer])), filled[: -dialect.skip_footer]
    if dialect.skip_footer is None and len(filled) and (footer := _footer(rows, filled, width)):
        first = int(filled[-footer])
        raise ValueError(
            f"{file} ends with a footer or a row of totals, {shown(next(filter(None, rows.row(first))))} at "
            f"line {rows.lines[first]}; --skip-footer {footer} skips it, and --skip-footer 0 keeps it"
        )
    return rows.take(slice(np.flatnonzero(rows.lengths).max(initial=-1) + 1))


def _footer(rows: Rows, filled: np.ndarray, width: int) -> int:
    """Count the last rows that may be no data: lone words below a blank row, or else a row of totals."""
    gaps = np.flatnonzero(np.diff(filled) > 1)
    apart = rows.take(filled[gaps[-1] + 1 :] if len(gaps) and width > 1 else filled[:0])
    is_lone = (apart.lengths < width) | ~apart.cells[:, 1:].astype(bool).any(1)
    if len(apart) and is_lone.all() and all(map(is_word, apart.cells[:, 0])):
        return len(apart)
    lead = next(filter(None, rows.row(filled[-1])), "")
    return int(key(lead).rstrip(":") in TOTALS and (rows.cells == lead).sum() == 1)


def _ragged(file: str, rows: Rows, place: int, width: int) -> ValueError:
    return ValueError(
        f"{file}: at line {rows.lines[place]}, the row that starts with {shown(rows.cells[place, 0])} has "
        f"{rows.lengths[place]} cells where others have {width}; mend it, or give {LAYOUT_OPTIONS}"
    )
