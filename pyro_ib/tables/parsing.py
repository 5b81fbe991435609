"""Cells as numbers, dates and durations. Patterns say which cells qualify, and pandas parses them."""

import re
import unicodedata
import warnings

import numpy as np
import pandas as pd

from pyro_ib.tables.spelling import key

Readings = dict[str, np.ndarray]
"""The cells' values under each convention, such as a decimal mark, with NaN where a cell does not parse."""

BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "?", "<na>", "nat", "\\n"}
DASHES = {"-", "\N{EN DASH}", "\N{EM DASH}"}
NO_VALUE = DASHES | {
    *("--", "---", ".", "..", "...", "none", "missing", "n.a.", "n.a", "n.d.", "n/d", "(null)", "(blank)"),
    *("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
}
"""These are blanks too, but not among words."""
FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
LONGEST_VALUE = 60

PLAIN = re.compile(r"-?\d{1,50}(?:\.\d+)?(?:[eE][+-]?\d\d?)?", re.ASCII)
"""Numbers that need no cleaning."""
DOTTED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_NUMBER = (
    r"[+-]?(?:(?:[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}|\d+)(?:{mark}\d*)?|{mark}\d+)"
    r"(?:e[+-]?\d{{1,3}})?|[+-]?inf(?:inity)?"
)
NUMBER = {
    ".": re.compile(_NUMBER.format(mark=r"\.", group=","), re.ASCII),
    ",": re.compile(_NUMBER.format(mark=",", group=r"\."), re.ASCII),
}
CURRENCY_OR_GROUPING = re.compile(
    r"[$€£¥₹] ?| ?[$€£¥₹]|(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))| ?%(?=\)?$)"
)
WITH_UNIT = re.compile(r"([^a-zA-Z]*\d) ?(°?[^\W\d_]{1,10}[23.]?(?:/[^\W_]{1,6})?|°)")

YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)((?:[ ,t].*)?)")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_YEAR = r"(?:1[6-9]|2[01])\d\d"
OTHER_DATES = re.compile(
    r"\d{4}[./-]\d\d?[./-]\d\d?(?:[ t].*)?"  # 2024-01-31 12:00
    rf"|(?:[a-z]+,? )?(?:{_DAY}[ ./-]+{_MONTH}|{_MONTH}[ .]+{_DAY})[ ,./-]+\d{{2,4}}(?:[ ,].*)?"  # 1 May 24
    rf"|{_YEAR}[/-](?:0?[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[/-]{_YEAR}"  # 2024-01
    rf"|{_MONTH}\.?[ /-]{_YEAR}|{_YEAR}[ /-]{_MONTH}"  # Jan 2024
)
QUARTER = re.compile(rf"(?=.*(?P<year>{_YEAR}))(?=.*q(?P<quarter>[1-4]))[\dq /-]{{6,7}}")
CLOCK = re.compile(r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?")
DOTTED_TIME = re.compile(r"(?:^|(?<=\d[ t]))([01]?\d|2[0-3])\.([0-5]\d)(?:\.([0-5]\d))?(?=$|[ .,z+-])")
DURATION = re.compile(
    r"-?(?:\d+(?:\.\d+)? ?(?:w|d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?|ms),? ?)+"
    r"(?:\+?\d+:\d\d:\d\d(?:\.\d+)?)?|-?\d+:\d\d(?::\d\d)?(?:\.\d+)?"
    # In ISO 8601 every number has its unit. pandas reads the code P17 as 0, and PT1.5H as 5 hours.
    r"|p(?=.*\d)(?:\d+w)?(?:\d+d)?(?:t(?=\d)(?:\d+h)?(?:\d+m)?(?:\d+(?:\.\d+)?s)?)?"
)


def split_unit(cell: str) -> tuple[str, str]:
    """Return what may be a number, and the unit after it, whose letter case matters."""
    found = WITH_UNIT.fullmatch(unicodedata.normalize("NFKC", cell))
    return (found[1], found[2]) if found else (cell, "")


def bare(cell: str) -> str:
    """Take currency, percent and grouping signs off what may be a number. Brackets mean a negative amount."""
    text = key(cell)
    text = CURRENCY_OR_GROUPING.sub("", FLAGS.get(text, text).replace("\N{MINUS SIGN}", "-"))
    return "-" + text.strip("()") if text.startswith("(") and text.endswith(")") else text


def numbers(cells: np.ndarray) -> tuple[Readings, np.ndarray]:
    """Return the cells as numbers under each decimal mark, and the unit that follows each."""
    readings = {mark: np.full(len(cells), np.nan) for mark in ".,"}
    units = np.full(len(cells), "", object)
    is_plain = np.array([PLAIN.fullmatch(cell) is not None for cell in cells], bool)
    readings["."][is_plain] = plain = pd.to_numeric(cells[is_plain], errors="coerce").astype(float)
    readings[","][is_plain] = [
        value if "." not in cell else round(1000 * value) if DOTTED_THOUSANDS.fullmatch(cell) else np.nan
        for cell, value in zip(cells[is_plain], plain.tolist(), strict=True)
    ]

    others = [place for place in np.flatnonzero(~is_plain) if len(cells[place]) <= LONGEST_VALUE]
    if others:
        amounts, units[others] = zip(*map(split_unit, cells[others]), strict=True)
        divisors = np.where(["%" in amount for amount in amounts], 100, 1)
        digits = list(map(bare, amounts))
        for mark, group in (".,", ",."):
            fits = NUMBER[mark].fullmatch
            spelt = [text.replace(group, "").replace(mark, ".") if fits(text) else "" for text in digits]
            readings[mark][others] = pd.to_numeric(spelt, errors="coerce").astype(float) / divisors
    return readings, units


def dates(cells: np.ndarray, dotted_times: bool = False) -> Readings:
    """Return the cells as days since 1970, under each order of day and month. A time alone is on day 0.

    Args:
        dotted_times: Whether 08.10.35 is a time of day.
    """
    keys = [key(cell) if len(cell) <= LONGEST_VALUE else "" for cell in cells]
    day_first = np.array([_year_first(text, "dmy", dotted_times) for text in keys], object)
    month_first = np.array([_year_first(text, "mdy", dotted_times) for text in keys], object)
    readings = {"dmy": _parsed_days(day_first)}
    readings["mdy"] = readings["dmy"].copy()
    readings["mdy"][day_first != month_first] = _parsed_days(month_first[day_first != month_first])
    return readings


def _year_first(text: str, order: str, dotted_times: bool) -> str:
    """Return a date in a form that pandas reads in only one way, or nothing if it is no date."""
    if CLOCK.fullmatch(text) or (dotted_times and DOTTED_TIME.fullmatch(text)):
        text = f"1970-01-01 {text}"
    elif found := YEAR_LAST.fullmatch(text):
        first, _, second, year, time = found.groups()
        day, month = (first, second) if order == "dmy" else (second, first)
        century = "" if len(year) == 4 else "20" if year < "69" else "19"
        if int(month) > 12:
            return ""
        text = f"{century}{year}-{month:0>2}-{day:0>2}{time.lstrip(',')}"
    elif found := QUARTER.fullmatch(text):
        text = f"{found['year']}-{3 * int(found['quarter']) - 2:02}"
    elif not OTHER_DATES.fullmatch(text):
        return ""
    return DOTTED_TIME.sub(lambda time: ":".join(filter(None, time.groups())), text, count=1).upper()


def _parsed_days(texts: np.ndarray) -> np.ndarray:
    if not any(texts):
        return np.full(len(texts), np.nan)
    with warnings.catch_warnings(action="ignore"):  # Of a time zone's name that pandas does not know.
        return days(pd.to_datetime(pd.Series(texts, dtype=object), format="mixed", errors="coerce", utc=True))


def days(moments: pd.Series) -> np.ndarray:
    """Return dates as days since 1970."""
    since = pd.to_datetime(moments, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    return np.array(since.dt.total_seconds(), float) / 86400


def durations(cells: np.ndarray) -> Readings:
    """Return cells such as ``2h 30m``, ``36:15:00`` or ``PT5M`` in seconds. They read only one way."""
    texts = [_with_seconds(key(cell)) if len(cell) <= LONGEST_VALUE else "" for cell in cells]
    if not any(texts):
        return {"": np.full(len(texts), np.nan)}
    with warnings.catch_warnings(action="ignore"):  # pandas prefers D to d.
        spans = pd.to_timedelta(texts, errors="coerce")
    return {"": np.array(spans.total_seconds(), float)}


def _with_seconds(text: str) -> str:
    if not DURATION.fullmatch(text):
        return ""
    if text.count(":") == 1:
        return f"0:{text}" if "." in text else f"{text}:00"
    return text.upper() if text.startswith("p") else text


def is_blank(cell: str) -> bool:
    """Whether a cell says that a number or a date is missing."""
    return key(cell) in BLANKS or key(cell) in NO_VALUE


def is_value(cell: str) -> bool:
    """Whether a cell, taken alone, is a number, a truth value or a date."""
    digits = bare(cell)
    is_number = NUMBER["."].fullmatch(digits) or NUMBER[","].fullmatch(digits)
    return bool(is_number or _year_first(key(cell), "dmy", False) or YEAR_LAST.fullmatch(key(cell)))


def is_word(cell: str) -> bool:
    """Whether a cell is neither a value nor a blank."""
    return not is_blank(cell) and not is_value(cell)
