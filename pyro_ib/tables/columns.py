"""What the cells of a column mean. That is settled once, and a cell that does not fit is an error."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.api import types

from pyro_ib.tables import parsing
from pyro_ib.tables.parsing import BLANKS, DASHES, NO_VALUE, Readings
from pyro_ib.tables.spelling import key, shown
from pyro_ib.tables.style import CONVENTIONS, Evidence, Style

VALUE_KINDS = ("number", "date", "duration")
NEARLY_ALL = 0.9
FEW_CODES = 20
"""Up to so many whole numbers that repeat, beside cells that are no numbers, are codes."""
FEW_MEASURES = 10
"""Up to so many different cells such as ``5 kg`` or ``<1.5`` are categories."""
MEASUREMENT = re.compile(r"\W*\d+[.,]\d+\W*|[<>~≤≥]=? ?-?\d+|-?\d+(?:[.,]\d+)? [^\W\d]{1,4}")
"""A fraction, a bound or an amount, whether or not it can be read."""
LARGEST = 1e100


@dataclass(frozen=True)
class Format:
    """How a column is read.

    Attributes:
        kind: One of ``VALUE_KINDS``, or ``"category"``.
        convention: The decimal mark of numbers, or the order in dates, if it is known.
        unit: What follows each number.
        dash_is_zero: As in accounts, where negative amounts are in brackets.
        dotted_times: Whether 08.10.35 is a time of day.
    """

    kind: str
    convention: str | None = None
    unit: str = ""
    dash_is_zero: bool = False
    dotted_times: bool = False


class Column:
    """A column's distinct cells, and which of them each row holds. Only the distinct ones are parsed.

    Args:
        style: The file's.
        first: How many rows of the file come before these.

    Attributes:
        typed: The kind that the cells have already, as in a DataFrame or a Parquet file.
        notices: What the user should know about how it was read.
    """

    def __init__(self, cells: pd.Series, style: Style | None = None, first: int = 0) -> None:
        self.name = str(cells.name)
        self.cells = cells
        self.style = style or Style()
        self.first = first
        self.typed = _typed_kind(cells)
        self.marks = {"", *map(key, self.style.missing or ())}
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
        texts = np.array([str(cell).strip() for cell in distinct.tolist()], object)
        return rows, np.where(pd.isna(distinct), "", texts)

    @property
    def texts(self) -> np.ndarray:
        """The distinct cells."""
        return self.indexed[1]

    def is_blank_word(self, text: str) -> bool:
        """Whether a key stands for a blank among words."""
        return text in (BLANKS if self.style.missing is None else self.marks)

    def at(self, row: int) -> str:
        """Say where a row is and what it holds."""
        line = f" (line {self.cells.index[row]})" if self.cells.index.name == "line" else ""
        return f"data row {self.first + row + 1} has {shown(self.cells.iloc[row])}{line}"

    def faults(self, faulty: np.ndarray) -> str:
        """Say where the first of some distinct cells is, and quote the others."""
        rows, texts = self.indexed
        others = texts[faulty][1:]
        return self.at(int(faulty[rows].argmax())) + (f", and others {shown(*others)}" if len(others) else "")

    # Each of these has an entry for each distinct cell.

    @cached_property
    def _numbers(self) -> tuple[Readings, np.ndarray]:
        return parsing.numbers(self.texts)

    @cached_property
    def is_number(self) -> np.ndarray:
        """Which distinct cells are numbers, in any unit."""
        return _parses(self._numbers[0])

    @property
    def is_plain_number(self) -> np.ndarray:
        """Which distinct cells are numbers without a unit."""
        return self.is_number & (self._numbers[1] == "")

    @cached_property
    def _marks_of_no_value(self) -> np.ndarray:
        """The cells that are no numbers, without letter case or a currency sign; ``None`` for the others."""
        found = np.full(len(self.texts), None, object)
        for place in np.flatnonzero(~self.is_number):
            text = self.texts[place]
            found[place] = "-" if parsing.bare(text) in DASHES and key(text) not in self.marks else key(text)
        return found

    @cached_property
    def blank(self) -> np.ndarray:
        """Which distinct cells are blanks, if the column is not of words."""
        marks = BLANKS | NO_VALUE | self.marks
        named = np.array([mark in marks for mark in self._marks_of_no_value], bool)
        if self.style.missing:
            named |= np.array([key(text) in self.marks for text in self.texts], bool)
        return named | np.isin(self._numbers[0]["."], self._blank_numbers)

    @cached_property
    def _counts(self) -> np.ndarray:
        """How many rows hold each distinct cell, with 0 for the blanks."""
        return np.bincount(self.indexed[0], minlength=len(self.texts)) * ~self.blank

    @cached_property
    def _dates(self) -> Readings:
        return parsing.dates(self.texts)

    @cached_property
    def _durations(self) -> Readings:
        return parsing.durations(self.texts)

    def _readings(self, form: Format) -> Readings:
        if form.kind == "date":
            return parsing.dates(self.texts, dotted_times=True) if form.dotted_times else self._dates
        if form.kind == "duration":
            return self._durations
        readings, units = self._numbers
        in_unit = (units == form.unit) | ((units == "") & (readings["."] == 0))
        return {mark: np.where(in_unit, values, np.nan) for mark, values in readings.items()}

    # Settling its meaning.

    @property
    def _blank_numbers(self) -> list[float]:
        return [float(mark) for mark in self.marks if re.fullmatch(r"-?\d+(\.\d+)?(e[+-]?\d+)?", mark)]

    def share(self, chosen: np.ndarray) -> float:
        """Return the share of the rows, blanks aside, that hold one of the chosen distinct cells."""
        return float(self._counts @ chosen / max(self._counts.sum(), 1))

    def kind(self) -> str:
        """Return the first of ``VALUE_KINDS`` that nearly all the cells are, or else ``"category"``."""
        if self.typed:
            return self.typed
        for kind in VALUE_KINDS:
            if self._holds(self._draft(kind)):
                return kind
        if self.is_measured():
            return "number"
        for kind, like in (("number", self.is_number), ("date", _parses(self._dates))):
            if self.share(like) >= 0.5:
                unfit = ~self.blank & ~_parses(self._readings(Format(kind)))
                self.notices.append(
                    f"column {self.name!r} is mostly {kind}s, but is read as words, because "
                    f"{self.faults(unfit)}; --missing makes such a cell a blank"
                )
                break
        return "category"

    def _holds(self, form: Format) -> bool:
        fits, filled, rows = _parses(self._readings(form)), ~self.blank, self._counts.sum()
        has_letters = form.unit or (form.kind == "duration" and not all(":" in t for t in self.texts[fits]))
        if has_letters and fits.sum() <= FEW_MEASURES:
            return False
        if fits[filled].all():
            return True
        are_codes = filled.sum() <= min(FEW_CODES, rows / 4) and all(map(str.isdigit, self.texts[fits]))
        is_overlong = form.kind == "date" and _parses(self._durations)[filled].all()
        enough = fits.sum() > 4 and self._counts @ fits >= min(NEARLY_ALL * rows, rows - 1)
        return bool(enough and not are_codes and not is_overlong)

    def is_measured(self) -> bool:
        """Whether it holds measurements, so that cells such as ``<0.5`` are to be mended and not counted."""
        like = np.array([MEASUREMENT.fullmatch(text) is not None for text in self.texts], bool)
        plain = self.is_plain_number
        varied = (like | plain).sum() > FEW_CODES
        return bool(varied and (self.share(like) >= 0.5 or self.share(like | plain) >= NEARLY_ALL))

    def _draft(self, kind: str) -> Format:
        """Return the format that the cells have if they are of that kind, but for its convention."""
        if self.typed or kind not in CONVENTIONS:
            return Format(kind)
        if kind == "date":
            return Format(kind, dotted_times=self._has_dotted_times())
        units = Counter({"": self._counts @ self.is_plain_number})
        with_unit = self.is_number & ~self.is_plain_number
        for unit, count in zip(self._numbers[1][with_unit], self._counts[with_unit], strict=True):
            units[unit] += count
        accounts = any("(" in text for text in self.texts[np.fmin(*self._numbers[0].values()) < 0])
        return Format(kind, unit=units.most_common(1)[0][0], dash_is_zero=accounts)

    def _has_dotted_times(self) -> bool:
        """Whether cells such as 08.10.35 are all times, and are not all dates."""
        filled = ~self.blank
        if not all(
            text.count(".") == 2 and parsing.DOTTED_TIME.fullmatch(text) for text in self.texts[filled]
        ):
            return False
        return all(np.isnan(values[filled]).any() for values in self._dates.values())

    def evidence(self, form: Format | None = None) -> Evidence:
        """Return what the cells show about the decimal mark, or about the order of day and month."""
        form = form or self._draft(self.kind())
        if self.typed == form.kind or form.kind not in CONVENTIONS:
            return Evidence(self.name, form.kind)
        (one, ones), (other, others) = self._readings(form).items()
        proven = {
            choice
            for choice, own, rival in ((one, ones, others), (other, others, ones))
            if (~np.isnan(own) & np.isnan(rival) & ~self.blank).any()
        }
        doubtful = self.texts[((ones < others) | (ones > others)) & ~self.blank].tolist()
        if not doubtful:
            return Evidence(self.name, form.kind, frozenset(proven))
        if form.kind == "date":
            usual = "dmy" if "." in doubtful[0][:3] else None
            return Evidence(self.name, "date", frozenset(proven), shown(doubtful[0]), usual)
        if commas := [text for text in doubtful if "," in text]:
            return Evidence(self.name, "number", frozenset(proven), shown(commas[0]))

        # Whoever writes 955 and not 955.000 would write 1.25 and not 1.250, if that were a fraction.
        padded = any(re.search(r"\.\d\d0", text) for text in doubtful)
        beside_whole = ((ones == others) & (ones != 0) & ~self.blank).any()
        if self.style.separator == "" and not padded:
            proven.add(".")
        usual = None if self.style.separator == ";" or (padded and beside_whole) else "."
        return Evidence(self.name, "number", frozenset(proven), shown(doubtful[0]), usual)

    def settled(self, kind: str) -> Format:
        """Return how to read this column as that kind, from its own cells and then from its file's style."""
        draft = self._draft(kind)
        if kind == "number" and not self.typed:
            self._note_marks(draft)
        if kind == "duration" and not self.typed:
            self._refuse_mixed_clocks()
        convention = self.evidence(draft).choice(self.style)
        return Format(kind, convention, draft.unit, draft.dash_is_zero, draft.dotted_times)

    def _refuse_mixed_clocks(self) -> None:
        """Alone, 58:30 is hours and minutes. Beside 1:02:10 it may be minutes and seconds."""
        colons = np.array([text.count(":") for text in self.texts])
        in_doubt = (colons == 1) & np.array(["." not in text for text in self.texts], bool)
        if in_doubt.any() and (colons == 2).any():
            raise ValueError(
                f"column {self.name!r} holds durations as h:mm:ss, but {self.faults(in_doubt)}, which may "
                "be hours or minutes; write all three parts"
            )

    def _note_marks(self, form: Format) -> None:
        marks = set(self._marks_of_no_value) & (NO_VALUE - self.marks)
        where = f"in column {self.name!r}, read"
        if form.dash_is_zero and "-" in marks:
            marks.remove("-")
            self.notices.append(f"{where} '-' as 0, as in accounts; --missing - makes it a blank")
        if marks:
            self.notices.append(f"{where} {shown(*sorted(marks))} as blank")
        if form.unit:
            self.notices.append(f"{where} the numbers before the unit {form.unit!r}")

    # Reading it.

    def values(self, kind: str) -> np.ndarray:
        """Settle the column's format, and read it."""
        return self.read(self.settled(kind))

    def read(self, form: Format) -> np.ndarray:
        """Return float64 numbers, seconds, or days since 1970, with NaN for a blank."""
        if self.typed == "duration" and form.kind != "date":
            values = self.cells.dt.total_seconds().to_numpy(float)
        elif self.typed == form.kind == "date":
            values = parsing.days(self.cells)
        elif self.typed == form.kind:
            values = self.cells.to_numpy(float, na_value=np.nan)
            values = np.where(np.isin(values, self._blank_numbers), np.nan, values)
        else:
            values = self._parsed(form)[self.indexed[0]]
        if (huge := np.abs(values) > LARGEST).any():
            raise ValueError(
                f"column {self.name!r} has an infinite value in data row {self.first + huge.argmax() + 1}; "
                "blank or mend it, or name it as --missing"
            )
        return values

    def _parsed(self, form: Format) -> np.ndarray:
        readings = self._readings(form)
        values = readings[form.convention or next(iter(readings))].copy()
        if (faulty := np.isnan(values) & ~self.blank).any():
            unit = f" in {form.unit!r}" if form.unit else ""
            raise ValueError(
                f"column {self.name!r} holds {form.kind}s{unit}, but {self.faults(faulty)}; mend it, name it "
                "as --missing, give --skip-footer for a footer, or fit with the column as --categorical"
            )
        values[self.blank] = np.nan
        if form.dash_is_zero and "-" not in self.marks:
            values[self._marks_of_no_value == "-"] = 0
        return values


def _typed_kind(cells: pd.Series) -> str | None:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "category"
    if types.is_datetime64_any_dtype(cells):
        return "date"
    if types.is_timedelta64_dtype(cells):
        return "duration"
    return "number" if types.is_numeric_dtype(cells) else None


def _parses(readings: Readings) -> np.ndarray:
    return np.logical_or.reduce([~np.isnan(values) for values in readings.values()])
