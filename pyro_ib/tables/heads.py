"""What the first rows of a file show: its separator, its title and its header."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import groupby, islice

import numpy as np

from pyro_ib.tables.records import text_records
from pyro_ib.tables.spelling import is_value, key, meaning, shown

TITLE_ROWS = 30
"""How many rows a title or a footer may have."""
SEPARATORS = "\t;|, "
Note = Callable[[str], object]


def separator_of(lines: list[tuple[int, str]], names: set[str]) -> str:
    """Return the separator that shows an expected name and gives the longest run of rows of one length."""

    def merit(mark: str) -> tuple[bool, bool, int, float]:
        rows: list[list[str]] = []
        with suppress(ValueError):
            rows.extend(cells for _, cells in text_records(lines, mark, "") if not is_empty(cells))
        data = [row for row in rows if not row[0].startswith("#")] or rows
        if not data:
            return False, False, 0, 0.0
        width = commonest(map(len, data))
        headers = [row for row in rows[:TITLE_ROWS] if len(row) >= width or len(row) == width - 1 > 1]
        named = any(names.intersection(map(key, row)) for row in headers)
        values = float(np.mean([bool(is_value(cell)) for row in data[-20:] for cell in row[:50]]))
        run = max(len(list(same)) for length, same in groupby(map(len, data)) if length == width)
        if mark == " " and values < 1:  # Text holds spaces, so they part cells only where nothing else does.
            return named, width > 1 and len(data[0]) > 1 and (values > 0 or run == len(data)), 0, values
        return named, width > 1 and (mark != " " or len(data[0]) > 1), run, values

    return max(SEPARATORS, key=merit)


def is_empty(row: list[str]) -> bool:
    """A row of dashes is a rule, or says that there are no units."""
    return not "".join(row).replace("-", "").strip()


def commonest(lengths: Iterable[int]) -> int:
    return max(Counter(lengths).items(), key=lambda item: item[::-1])[0]


def filled_to(row: list[str]) -> int:
    return next((place for place in range(len(row), 0, -1) if row[place - 1].strip()), 0)


def _is_words(row: list[str]) -> bool:
    return not any(map(is_value, row))


def holds_values(column: Iterable[str]) -> bool:
    kinds = [kind for kind in map(is_value, islice(column, 50)) if kind is not None]
    return bool(kinds) and bool(np.mean(kinds) > 0.8)


def first_row(rows: list[list[str]], width: int, names: set[str]) -> int:
    """Return the number of title rows."""
    counts = [sum(map(bool, row)) for row in rows]
    if width == 2 and rows[0][:1] == [""]:
        counts[0] += 1  # pandas leaves its index unnamed.
    least = int(max(counts) > 1)
    full = [r for r, row in enumerate(rows[:TITLE_ROWS]) if len(row) >= width and counts[r] > least]
    for r in full:
        comment = rows[r][0].startswith("#") and any(rows[r][width:])
        if not comment and names.intersection(map(key, rows[r][:width])):
            return r
    full = [r for r in full if 2 * counts[r] > width]
    plain = [r for r in full if not rows[r][0].startswith("#")]
    if plain and _is_words(rows[plain[0]]) and rows[0][0].partition(" ")[0] == "#":
        return plain[0]
    for r in full:
        if rows[r][0].startswith("#") and len(rows[r]) > width and r + 1 < len(rows):
            continue
        # Above a row of data, only text with nothing beside it is surely no data itself.
        titles = (
            len(row) < width or row[0].startswith("#") or (count == 1 and not is_value(row[0]))
            for row, count in zip(rows[:r], counts, strict=False)
        )
        short_data = any(len(row) < width and all(map(is_value, row)) for row in rows[:r])
        return r if _is_words(rows[r][:width]) or (all(titles) and not short_data) else 0
    return 0


def lacks_first_name(rows: list[list[str]], start: int, width: int) -> bool:
    """Whether the header has no name for the rows' names, as R writes it."""
    at = start if len(rows[start]) < width else start - 1
    if at < 0 or not len(rows[at]) == width - 1 > 1 or rows[at][0].startswith("#"):
        return False
    below = rows[at + 1 :]
    named = len({row[0] for row in below}) == len(below) and any(row[-1] for row in below)
    return named and all(rows[at]) and _is_words(rows[at]) and not _is_words(below[0])


def is_header(first: list[str], columns: list[tuple[str, ...]], note: Note) -> bool:
    if len(first) > 3 and first[:-1] == list(map(str, range(len(first) - 1))):
        return True  # pandas numbers unnamed columns this way.
    votes = 0
    for cell, column in zip(first, columns, strict=False):
        if is_value(cell) is not None:
            votes += (-1 if is_value(cell) else 1000) if holds_values(column) else -(cell in column)
    if votes < 0 and _is_a_scale(first, columns):
        note(f"took the first row, {shown(*first)}, as the header; --no-header says otherwise")
        return True
    return votes >= 0


def _is_a_scale(first: list[str], columns: list[tuple[str, ...]]) -> bool:
    """Whether a row's numbers are years, or other steps that lie far from the numbers beneath them."""
    places = [place for place in range(len(columns)) if not np.isnan(meaning(first[place]).point)]
    if len(places) < 2 or len(columns[0]) < 10:
        return False
    numbers = np.array([[meaning(cell).point for cell in (first[p], *columns[p][:50])] for p in places])
    top, below = numbers[:, 0], np.ma.masked_invalid(numbers[:, 1:])
    if not np.isfinite(top).all() or abs(np.sign(np.diff(top)).sum()) < len(top) - 1:
        return False
    years = np.isin(numbers, np.arange(1800, 2200))
    if years[:, 0].all() and years[:, 1:].mean(1).max() < 0.5:
        return True
    far = abs(top - below.mean(1)) > 2 * (below.max(1) - below.min(1))
    return bool(far.filled(False).all())


def are_units(row: list[str], columns: list[tuple[str, ...]]) -> bool:
    """Whether the first row has words over all the columns of numbers, and nothing that rows below have."""
    pairs = [(cell, column[1:]) for cell, column in zip(row, columns, strict=False) if cell]
    if len(row) < 2 or not _is_words(row) or any(cell in column for cell, column in pairs):
        return False
    return any(
        is_value(cell) is False and not re.match(r"\W*\d", cell) and len(column) > 2 and holds_values(column)
        for cell, column in pairs
    )


def distinct(names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    taken, distinct = set(names), []
    for position, name in enumerate(names):
        name = name or f"unnamed {position}"
        seen[name] += 1
        while seen[name] > 1 and f"{name} ({seen[name]})" in taken:
            seen[name] += 1
        distinct.append(f"{name} ({seen[name]})" if seen[name] > 1 else name)
    return distinct
