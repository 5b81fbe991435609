"""Where the table lies among a file's records. The top of the file decides, and the rest must agree."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from pyro_ib.tables import heads
from pyro_ib.tables.heads import TITLE_ROWS, Note, is_empty
from pyro_ib.tables.records import Dialect, Record
from pyro_ib.tables.spelling import is_value, key, shown

GLANCE, GLANCE_COLUMNS = 500, 200
"""The rows and columns that are looked at to find the header."""
TOTALS = ("total", "totals", "grand total", "sum")
ROW_NAME = "row name"


@dataclass
class Outline:
    """A table's columns, and the line after which its rows start."""

    name: str
    columns: list[str]
    header: list[str] | None
    after: int
    least: int
    """The fewest cells that a row may have."""
    numbers_first: bool

    @classmethod
    def of(
        cls,
        name: str,
        records: Callable[[], Iterator[Record]],
        dialect: Dialect,
        names: set[str],
        sheet: bool,
        note: Note,
    ) -> "Outline":
        """Look at the first records. ``names`` are those that the header is expected to hold."""
        head = list(islice((each for each in records() if not is_empty(each[1])), GLANCE))
        if not head:
            raise ValueError(f"{name} is empty: it has no rows of data")
        lines, rows = [line for line, _ in head], [[cell.strip() for cell in row] for _, row in head]
        data = [row for row in rows if not row[0].startswith("#")] or rows
        width = max(map(len, rows)) if sheet else heads.commonest(map(len, data))
        if dialect.ragged:
            width = min(width, 2)
        elif sheet:
            rows = [row + [""] * (width - len(row)) for row in rows]
        elif len(data[0]) == width - 1 > 1 and not any("".join(row[width - 1 :]) for row in data):
            width -= 1  # Each row ends with a separator, and the header does not.
        names = {each for each in names if not re.fullmatch(r"-?\d+", each) or int(each) >= width}
        if (
            not dialect.ragged
            and rows[0][0] == "#"
            and len(rows[0]) == width + 1
            and names & {*map(key, rows[0])}
        ):
            del rows[0][0]  # NumPy writes a header so.
        start = 0 if dialect.skip_rows is not None else heads.first_row(rows, width, names)
        unnamed = (
            not dialect.ragged and dialect.header is not False and heads.lacks_first_name(rows, start, width)
        )
        start -= unnamed and len(rows[start]) >= width
        if start:
            note(f"skipped the title {shown(rows[0][0])}, down to line {lines[start - 1]}")
        first = [ROW_NAME] * unnamed + rows[start]
        if unnamed:
            note("the header is one name short, so each row's first cell is taken as its name")
        if dialect.ragged:
            width = max(map(len, rows[start:]))
        # A separator at the end of each line adds a column that is empty from top to bottom.
        if not any(row[width - 1 : width] not in ([], [""]) for row in [first, *rows[start + 1 :]]):
            filled = (heads.filled_to(row[:width]) for line, row in records() if line >= lines[start])
            width = max(filled)
        if any(first[width:]) or (len(first) < width and not dialect.ragged):
            raise _ragged(name, lines[start], first, width)
        first = (first + [""] * width)[:width]
        below = [row[:width] for row in rows[start + 1 :] if len(row) >= width]
        columns = list(zip(*(row[:GLANCE_COLUMNS] for row in below), strict=True))
        header = dialect.header(first) if callable(dialect.header) else dialect.header
        if header is None:
            header = unnamed or bool(names & set(map(key, first))) or heads.is_header(first, columns, note)
        if not header:
            note("there is no header, so columns count from 0; --header says otherwise")
        elif not dialect.ragged and below and below[0] != first and heads.are_units(rows[start + 1], columns):
            start += 1
            note(f"skipped line {lines[start]}, a second header row or units: {shown(*rows[start])}")
        return cls(
            name,
            heads.distinct(first) if header else list(map(str, range(width))),
            first if header else None,
            lines[start] - (not header),
            0 if sheet else min(width, 2) if dialect.ragged else width,
            bool(columns) and heads.holds_values(columns[0]),
        )

    def rows(self, records: Iterable[Record], note: Note) -> Iterator[tuple[int, list[str], bool]]:
        """Yield each row's line, its cells, and whether all of them are blank."""
        width, start = len(self.columns), self.header[0] if self.header else None
        skipped: Counter[str] = Counter()
        held: list[Record] = []  # Whether these are rows or a footer depends on what follows them.
        totals, total = 0, (0, "")
        for line, row in records:
            if line <= self.after:
                continue
            lead = row[0].strip() if row else ""
            if len(row) != width or not row[-1] or lead == start or lead[:1] in "#-=":
                if lead.startswith("#") and self._is_comment(row, lead):
                    skipped["comment lines"] += 1
                    continue
                if lead == start and [cell.strip() for cell in row[:width]] == self.header:
                    skipped["repeats of the header"] += 1
                    continue
                if is_empty(row) or not self._fits(row) or self._is_remark(row, held):
                    held.append((line, row))
                    if len(held) > TITLE_ROWS and not is_empty(row):
                        yield from self._released(held)
                    continue
                row = self._padded(row)
            if held:
                yield from self._released(held)
            if len(lead) < 13 and lead.casefold().rstrip(":") in TOTALS:
                totals, total = totals + 1, (line, lead)
            else:
                total = (0, "")
            yield line, row, False
        if totals == 1 and total[0]:
            raise ValueError(
                f"{self.name} ends with a row of totals, {total[1]!r} at line {total[0]}; "
                "remove it, or give --skip-footer"
            )
        yield from self._ending(held, note)
        for what, count in skipped.items():
            note(f"skipped {what}: {count:,}")

    def _fits(self, row: list[str]) -> bool:
        return len(row) >= self.least and not "".join(row[len(self.columns) :]).strip()

    def _padded(self, row: list[str]) -> list[str]:
        return (row + [""] * (len(self.columns) - len(row)))[: len(self.columns)]

    def _is_comment(self, row: list[str], lead: str) -> bool:
        """A row that fits and starts with a cell such as #1 or #fff is data."""
        bare = lead == "#" and self.least < len(self.columns)
        return bare or not self._fits(row) or (lead[1:2] == " " and not any(row[1:]))

    def _is_remark(self, row: list[str], held: list[Record]) -> bool:
        """Whether a row is lone text, under a column of numbers or set apart from the rows above."""
        alone = len(self.columns) > 1 and not "".join(row[1:]).strip() and is_value(row[0]) is False
        return alone and (self.numbers_first or (bool(held) and " " in row[0].strip()))

    def _released(self, held: list[Record]) -> Iterator[tuple[int, list[str], bool]]:
        """An empty line is a row only where a row of blanks could not be told from it."""
        for line, row in held:
            if self._fits(row) or (not row and len(self.columns) == 1):
                yield line, self._padded(row), is_empty(row)
            elif not is_empty(row):
                raise _ragged(self.name, line, row, len(self.columns))
        held.clear()

    def _ending(self, held: list[Record], note: Note) -> Iterator[tuple[int, list[str], bool]]:
        """Text at the end is a footer if it stands alone in its line, or an empty line sets it apart."""
        texts = [row for _, row in held if not is_empty(row)]
        apart = bool(held) and is_empty(held[0][1])
        if texts and all(is_value(row[0]) is False and (apart or not any(row[1:])) for row in texts):
            note(f"skipped {len(texts)} notes under the table: {shown(*(row[0] for row in texts))}")
        else:
            yield from self._released([(line, row) for line, row in held if row])


def _ragged(name: str, line: int, row: list[str], width: int) -> ValueError:
    return ValueError(
        f"{name}: at line {line}, the row that starts with {shown(row[0])} has {len(row)} cells where others "
        f"have {width}; mend it, or give --separator, --comment, --skip-rows or --skip-footer"
    )
