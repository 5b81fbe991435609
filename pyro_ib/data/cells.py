"""What the cells of a column mean: numbers, dates or words. Whatever reads two ways is an error."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "?", "<na>", "nat", "\\n"}
NO_NUMBER = {"-", "--", ".", "none", "missing", "\N{EN DASH}", "\N{EM DASH}"}
"""These are blanks too, but only among numbers and dates."""
FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
MOSTLY = 0.9

_NUMBER = (
    r"[+-]?(?:(?:[1-9]\d{{0,2}}(?:{1}\d{{2,3}})*{1}\d{{3}}|\d+)(?:{0}\d*)?|{0}\d+)(?:e[+-]?\d+)?%?"
    r"|[+-]?inf(?:inity)?"
)
NUMBER = {".": re.compile(_NUMBER.format(r"\.", ",")), ",": re.compile(_NUMBER.format(",", r"\."))}
DECORATION = re.compile(
    r"[$€£¥₹] ?| ?[$€£¥₹]|(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))| (?=%)"
)
YEAR_LAST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})((?:[ ,t].*)?)")
MONTH = r"\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b"
DATE = re.compile(
    rf"\d{{4}}[./-]\d{{1,2}}[./-]\d{{1,2}}(?:[ t].*)?|{YEAR_LAST.pattern}|\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?"
    rf"|(?:[a-z]+, )?(?:\d\d?(?:st|nd|rd|th)?[ ./-]+{MONTH}|{MONTH}[ .]+\d\d?(?:st|nd|rd|th)?)"
    rf"[ ,./-]+\d{{2,4}}(?:[ ,].*)?"
)


def key(cell: Any) -> str:
    """Return text without differences of spacing or letter case. A lone letter keeps its case."""
    text = " ".join(unicodedata.normalize("NFKC", str(cell)).split())
    return text.casefold() if len(text) > 1 else text


def is_value(cell: str) -> bool | None:
    """Whether a cell is a number, a date or a truth value; ``None`` for a blank."""
    text = key(cell)
    return None if text in BLANKS else text in FLAGS or _is_number(_bare(text)) or bool(DATE.fullmatch(text))


@dataclass
class Style:
    """How a file spells its values, where that is known."""

    decimal: str | None = None
    day_first: bool | None = None


class Column:
    """A column's distinct cells, and which of them each row holds."""

    def __init__(self, cells: pd.Series) -> None:
        self.name, self.typed = cells.name, None
        if pd.api.types.is_datetime64_any_dtype(cells):
            self.typed = "date"
        elif pd.api.types.is_timedelta64_dtype(cells):
            self.typed, cells = "number", cells.dt.total_seconds()
        elif pd.api.types.is_numeric_dtype(cells):
            self.typed = "number"
        self.declared_category = isinstance(cells.dtype, pd.CategoricalDtype)
        self.cells = cells
        if self.typed is None:
            self._index()

    def _index(self) -> None:
        try:
            self.rows, self.distinct = pd.factorize(self.cells.astype(object), use_na_sentinel=False)
        except TypeError:
            raise ValueError(
                f"column {self.name!r} holds lists or other nested values; leave it out"
            ) from None
        self.texts = [
            "" if blank else key(cell)
            for cell, blank in zip(self.distinct, pd.isna(self.distinct), strict=True)
        ]
        self.bare = [_bare(text) for text in self.texts]

    def kind(self) -> str:
        """Return ``number``, ``date`` or ``category``."""
        if self.typed or self.declared_category:
            return self.typed or "category"
        present = np.array([text not in BLANKS and text not in NO_NUMBER for text in self.texts], bool)
        weights = np.bincount(self.rows) * present
        tests: dict[str, Any] = {
            "number": map(_is_number, self.bare),
            "date": map(DATE.fullmatch, self.texts),
        }
        for kind, test in tests.items():
            fits = np.array([bool(each) for each in test], bool)
            if fits[present].all() or (
                fits.sum() > 4 and weights @ fits >= min(MOSTLY * weights.sum(), weights.sum() - 1)
            ):
                return kind
        return "category"

    def evidence(self) -> Style:
        """Return what this column alone proves about its file's style."""
        found = Style()
        if self.typed or self.kind() == "category":
            return found
        marked = [text for text in self.bare if "," in text or "." in text]
        marks = {tuple(mark for mark, form in NUMBER.items() if form.fullmatch(text)) for text in marked}
        dates = [match for match in map(YEAR_LAST.fullmatch, self.texts) if match]
        orders = {True for m in dates if int(m[1]) > 12} | {False for m in dates if int(m[3]) > 12}
        if {(".",), (",",)} <= marks:
            raise ValueError(f"column {self.name!r} mixes decimal points and decimal commas; use one of them")
        if len(orders) > 1:
            raise ValueError(f"column {self.name!r} mixes day-first and month-first dates; use one of them")
        found.decimal = "." if (".",) in marks else "," if (",",) in marks else None
        found.day_first = next(iter(orders), None)
        return found

    def words(self) -> tuple[np.ndarray, list[str], list[str]]:
        """Return each row's index into a list of keys, "" for a blank, and into their spellings."""
        if self.typed:
            self._index()
        keys = ["" if text in BLANKS else re.sub(r"^(-?\d+)\.0+$", r"\1", text) for text in self.texts]
        spellings = [
            k if k != text else str(cell).strip()
            for k, text, cell in zip(keys, self.texts, self.distinct, strict=True)
        ]
        return self.rows, keys, spellings

    def values(self, kind: str, style: Style) -> np.ndarray:
        """Return numbers, or dates as days since 1970, with NaN for a blank."""
        if self.typed == kind:
            values = _days(self.cells) if kind == "date" else self.cells.to_numpy(float, na_value=np.nan)
        else:
            own = self.evidence()
            if self.typed:
                self._index()
            if kind == "date":
                values = self._dates(style.day_first if own.day_first is None else own.day_first)
            else:
                values = np.array(
                    [_number(text, own.decimal or style.decimal, self.name) for text in self.bare]
                )
            for index in np.flatnonzero(np.isnan(values)):
                if self.texts[index] not in BLANKS | NO_NUMBER:
                    raise ValueError(
                        f"column {self.name!r} holds {kind}s, "
                        f"but data row {(self.rows == index).argmax() + 1} has "
                        f"{str(self.distinct[index])[:60]!r}; mend it, "
                        "or fit with the column as --categorical"
                    )
            values = values[self.rows]
        if (huge := np.abs(values) > 1e100).any():
            raise ValueError(
                f"column {self.name!r} has an infinite value in data row {huge.argmax() + 1}; "
                "blank or mend it"
            )
        return values

    def _dates(self, day_first: bool | None) -> np.ndarray:
        texts = []
        for text in self.texts:
            if match := YEAR_LAST.fullmatch(text):
                first, mark, second, year, time = match.groups()
                if day_first is None and int(first) != int(second) and mark != ".":
                    raise ValueError(
                        f"column {self.name!r} has dates that read both ways, such as {text!r}; "
                        "give --dates dmy or mdy"
                    )
                day, month = (second, first) if day_first is False else (first, second)
                year = year if len(year) == 4 else ("20" if year < "69" else "19") + year
                text = f"{year}-{month:0>2}-{day:0>2}{time.lstrip(',')}"
            elif ":" in text[:3]:
                text = f"1970-01-01 {text}"
            texts.append(text.upper() if DATE.fullmatch(text) else None)
        cells = pd.Series(texts, dtype=object)
        days = _days(pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True))
        if (left := np.isnan(days) & cells.notna().to_numpy()).any():
            days[left] = _days(pd.to_datetime(cells[left], format="mixed", errors="coerce", utc=True))
        return days


def style_of(columns: list[Column], given: Style, learnt: Style | None = None) -> Style:
    """Return what the user gave, or else what a file's columns agree on, or else what was learnt before."""
    found, style = [column.evidence() for column in columns], Style()
    for name, value in vars(given).items():
        proven = {getattr(each, name) for each in found} - {None}
        agreed = proven.pop() if len(proven) == 1 else None if proven else getattr(learnt, name, None)
        setattr(style, name, agreed if value is None else value)
    return style


def _bare(text: str) -> str:
    """Take currency signs and grouping spaces off what may be a number."""
    if text.isdigit() or len(text) > 40:
        return text
    text = DECORATION.sub("", FLAGS.get(text, text).replace("\N{MINUS SIGN}", "-"))
    return "-" + text.strip("()") if text.startswith("(") and text.endswith(")") else text


def _is_number(text: str) -> bool:
    return bool(NUMBER["."].fullmatch(text) or NUMBER[","].fullmatch(text))


def _number(text: str, decimal: str | None, column: Any) -> float:
    if decimal is None and "," in text and _is_number(text):
        raise ValueError(
            f"column {column!r} has numbers that read both ways, such as {text!r}; give --decimal . or ,"
        )
    if not NUMBER[decimal or "."].fullmatch(text):
        return np.nan
    text = text.replace(".", "").replace(",", ".") if decimal == "," else text.replace(",", "")
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _days(dates: pd.Series) -> np.ndarray:
    since = pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    return np.array(since.dt.total_seconds(), float) / 86400
