"""What the cells of a column mean: numbers, dates or words. Whatever reads two ways is an error."""

import re
from collections import Counter
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from pyro_ib.tables.spelling import (
    BLANKS,
    DASHES,
    DOTTED_TIME,
    NO_NUMBER,
    PLAIN,
    YEAR_LAST,
    Meaning,
    key,
    meaning,
    shown,
)
from pyro_ib.tables.style import Signs, Style

MOSTLY, FEW_CODES, FEW_MEASURES = 0.9, 20, 10
CLOCK = re.compile(r"([01]?\d|2[0-3])\.[0-5]\d\.[0-5]\d")


class Column:
    """A column's distinct cells, and which of them each row holds.

    Args:
        style: The file's, for its marks of a blank and its separator.
        first: How many rows of the file come before these.

    Attributes:
        notices: What the user should know about how it was read.
    """

    def __init__(self, cells: pd.Series, style: Style | None = None, first: int = 0) -> None:
        self.name, self.typed, self.style, self.first = cells.name, None, style or Style(), first
        if pd.api.types.is_datetime64_any_dtype(cells):
            self.typed = "date"
        elif pd.api.types.is_timedelta64_dtype(cells):
            self.typed, cells = "number", cells.dt.total_seconds()
        elif pd.api.types.is_numeric_dtype(cells):
            self.typed = "number"
        self.cells, self.marks = cells, {"", *map(key, self.style.missing or ())}
        self.notices: list[str] = []

    @cached_property
    def indexed(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place among the distinct cells, and those as text."""
        try:
            rows, distinct = pd.factorize(self.cells.to_numpy(object), use_na_sentinel=False)
        except TypeError:
            raise ValueError(
                f"column {self.name!r} holds lists or other nested values; leave it out"
            ) from None
        return rows, np.where(
            pd.isna(distinct), "", np.array([str(cell).strip() for cell in distinct], object)
        )

    @cached_property
    def _odd(self) -> dict[int, Meaning]:
        """The distinct cells that are not plain numbers, by place."""
        return {
            place: meaning(text) for place, text in enumerate(self.indexed[1]) if not PLAIN.fullmatch(text)
        }

    @cached_property
    def _numbers(self) -> dict[str, np.ndarray]:
        """The distinct cells as numbers, under each decimal mark."""
        texts, odd = self.indexed[1].copy(), list(self._odd)
        texts[odd] = "0"
        point = texts.astype(float)
        comma = np.where(["." in text for text in texts], np.nan, point)
        point[odd], comma[odd] = [m.point for m in self._odd.values()], [m.comma for m in self._odd.values()]
        return {".": point, ",": comma}

    @cached_property
    def _blank(self) -> np.ndarray:
        """Which distinct cells are blanks, if the column is of numbers or dates."""
        marks = BLANKS | NO_NUMBER | self.marks
        blank = np.isin(self._numbers["."], self._blank_numbers)
        blank[[place for place, found in self._odd.items() if found.key in marks]] = True
        return blank

    @property
    def _blank_numbers(self) -> list[float]:
        return [float(mark) for mark in self.marks if re.fullmatch(r"-?\d+(\.\d+)?(e[+-]?\d+)?", mark)]

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.bincount(self.indexed[0], minlength=len(self._blank)) * ~self._blank

    @cached_property
    def _numeric(self) -> np.ndarray:
        return ~(np.isnan(self._numbers["."]) & np.isnan(self._numbers[","]))

    @cached_property
    def _unit(self) -> str:
        """The commonest unit among the numbers, which may be none."""
        counts = Counter({"": int(self._weights @ self._numeric)})
        for place, found in self._odd.items():
            if found.unit and self._numeric[place]:
                counts.update({found.unit: int(self._weights[place]), "": -int(self._weights[place])})
        return counts.most_common(1)[0][0]

    def _in_unit(self, unit: str) -> np.ndarray:
        """Which distinct cells are numbers in that unit. A bare 0 is in any."""
        fits = (self._numbers["."] == 0) | (unit == "")
        fits[list(self._odd)] = [found.unit == unit for found in self._odd.values()]
        return fits & self._numeric

    def is_blank_word(self, text: str) -> bool:
        """Whether a key stands for a blank among words."""
        return text in (BLANKS if self.style.missing is None else self.marks)

    def at(self, row: int) -> str:
        """Say where a row is and what it holds."""
        line = f" (line {self.cells.index[row]})" * (self.cells.index.name == "line")
        return f"data row {self.first + row + 1} has {shown(self.cells.iloc[row])}{line}"

    def _faults(self, faulty: np.ndarray) -> str:
        rows, texts = self.indexed
        others = texts[faulty][1:]
        return self.at(int(faulty[rows].argmax())) + f", and others {shown(*others)}" * bool(len(others))

    def kind(self) -> str:
        """Return ``number``, ``date`` or ``category``."""
        if self.typed or isinstance(self.cells.dtype, pd.CategoricalDtype):
            return self.typed or "category"
        weights, total, present = self._weights, self._weights.sum(), ~self._blank
        dated = np.zeros(len(weights), bool)
        dated[[place for place, found in self._odd.items() if found.date]] = True
        numbers = self._in_unit(self._unit)
        # A few whole numbers that repeat, beside some that are no numbers, are codes.
        codes = present.sum() <= min(FEW_CODES, total / 4) and all(map(str.isdigit, self.indexed[1][numbers]))
        numbers &= not self._unit or numbers.sum() > FEW_MEASURES
        for kind, fits, lenient in (("number", numbers, not codes), ("date", dated, True)):
            nearly = fits.sum() > 4 and weights @ fits >= min(MOSTLY * total, total - 1)
            if fits[present].all() or (lenient and nearly):
                return kind
        for kind, like, fits in (("numbers", self._numeric, self._in_unit("")), ("dates", dated, dated)):
            if weights @ like >= total / 2:
                self.notices.append(
                    f"column {self.name!r} is mostly {kind}, but is read as words, because "
                    f"{self._faults(present & ~fits)}; --missing makes such a cell a blank"
                )
                break
        return "category"

    def signs(self, kind: str, dotted_times: bool | None = None) -> Signs:
        """Return what the cells show about the decimal mark, or about the order of day and month."""
        signs = Signs(str(self.name))
        if self.typed or kind == "category":
            return signs
        if kind == "date":
            if not (self._has_dotted_times() if dotted_times is None else dotted_times):
                self._order_signs(signs)
            return signs
        point, comma, texts = (each[~self._blank] for each in (*self._numbers.values(), self.indexed[1]))
        for mark, own, other in ((".", point, comma), (",", comma, point)):
            if (~np.isnan(own) & np.isnan(other)).any():
                signs.proven["decimal"].add(mark)
        doubtful = texts[(point < comma) | (point > comma)]
        if commas := [text for text in doubtful if "," in text]:
            signs.doubtful["decimal"] = shown(commas[0])
        elif len(doubtful):
            signs.doubtful["decimal"] = shown(doubtful[0])
            # Whoever writes 955 and not 955.000 would write 1.25 and not 1.250, if that were a fraction.
            padded = any(re.search(r"\.\d\d0", text) for text in doubtful)
            if self.style.separator == "" and not padded:
                signs.proven["decimal"].add(".")
            elif self.style.separator != ";" and not (padded and ((point == comma) & (point != 0)).any()):
                signs.usual["decimal"] = "."
        return signs

    def _order_signs(self, signs: Signs) -> None:
        for match in filter(None, (YEAR_LAST.fullmatch(found.date) for found in self._odd.values())):
            first, second = int(match[1]), int(match[3])
            signs.proven["day_first"] |= {
                order for order, day in ((True, first), (False, second)) if day > 12
            }
            if first != second and max(first, second) <= 12 and "day_first" not in signs.doubtful:
                signs.doubtful["day_first"] = shown(match[0])
                signs.usual |= {"day_first": True} if match[2] == "." else {}

    def _has_dotted_times(self) -> bool:
        """Whether cells such as 08.10.35 could all be times, and could not all be dates."""
        dates = [found.date for found in self._odd.values() if found.date]
        if not dates or not all(map(CLOCK.fullmatch, dates)):
            return False
        parts = np.array([text.split(".")[:2] for text in dates], int)
        return parts.min() == 0 or parts.max() > 31 or parts.max(0).min() > 12

    def settled(self, kind: str, style: Style) -> Style:
        """Return how to read this column, from its own cells and then from its file's style."""
        style = self.signs(kind).settle(style)
        if self.typed:
            return style
        if kind == "date":
            return replace(style, dotted_times=bool(self._has_dotted_times()))
        keys = {place: found.key for place, found in self._odd.items()}
        accounts = any("(" in text and self._numeric[place] for place, text in keys.items())
        dashes = DASHES - self.marks
        marks = sorted(set(keys.values()) & (NO_NUMBER - self.marks - (dashes if accounts else set())))
        said = {
            "read a dash as 0, as in accounts; --missing - makes it a blank": accounts
            and dashes & set(keys.values()),
            f"read {shown(*marks)} as blank": marks,
            f"read the numbers before the unit {self._unit!r}": self._unit,
        }
        self.notices += [f"in column {self.name!r}, {text}" for text, holds in said.items() if holds]
        return replace(style, unit=self._unit, dash_is_zero=accounts)

    def values(self, kind: str, style: Style) -> np.ndarray:
        """Settle the column's style, and read it."""
        return self.read(kind, self.settled(kind, style))

    def read(self, kind: str, style: Style) -> np.ndarray:
        """Return float64 numbers, or dates as days since 1970, with NaN for a blank."""
        if self.typed == kind:
            values = _days(self.cells) if kind == "date" else self.cells.to_numpy(float, na_value=np.nan)
            values = np.where(np.isin(values, self._blank_numbers), np.nan, values)
        else:
            if kind == "date":
                values = self._dates(style)
            else:
                values = np.where(self._in_unit(style.unit), self._numbers[style.decimal or "."], np.nan)
            if (faulty := np.isnan(values) & ~self._blank).any():
                unit = f" in {style.unit!r}" * bool(style.unit)
                raise ValueError(
                    f"column {self.name!r} holds {kind}s{unit}, but {self._faults(faulty)}; mend it, name it "
                    "as --missing, give --skip-footer for a footer, or fit with the column as --categorical"
                )
            values[self._blank] = np.nan
            if style.dash_is_zero:
                values[[place for place, found in self._odd.items() if found.key in DASHES - self.marks]] = 0
            values = values[self.indexed[0]]
        if (huge := np.abs(values) > 1e100).any():
            raise ValueError(
                f"column {self.name!r} has an infinite value in data row {self.first + huge.argmax() + 1}; "
                "blank or mend it, or name it as --missing"
            )
        return values

    def _dates(self, style: Style) -> np.ndarray:
        texts = np.full(len(self._blank), None, object)
        for place, found in self._odd.items():
            texts[place] = _in_order(found.date, style).upper() or None
        cells = pd.Series(texts, dtype=object)
        days = _days(pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True))
        if (left := np.isnan(days) & cells.notna().to_numpy()).any():
            days[left] = _days(pd.to_datetime(cells[left], format="mixed", errors="coerce", utc=True))
        return days


def _in_order(text: str, style: Style) -> str:
    """Return a date with its year first and colons in its time."""
    if not style.dotted_times and (match := YEAR_LAST.fullmatch(text)):
        first, _, second, year, time = match.groups()
        day, month = (second, first) if style.day_first is False else (first, second)
        year = year if len(year) == 4 else ("20" if year < "69" else "19") + year
        text = f"{year}-{month:0>2}-{day:0>2}{time.lstrip(',')}"
    if "." in text:
        text = DOTTED_TIME.sub(lambda time: ":".join(filter(None, time.groups())), text, count=1)
    return f"1970-01-01 {text}" if ":" in text[:3] else text


def _days(dates: pd.Series) -> np.ndarray:
    since = pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    return np.array(since.dt.total_seconds(), float) / 86400
