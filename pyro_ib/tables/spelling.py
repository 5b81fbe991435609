"""What one cell can mean, whatever the cells around it."""

import math
import re
import unicodedata
from functools import lru_cache
from typing import Any, NamedTuple

BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "?", "<na>", "nat", "\\n"}
DASHES = {"-", "\N{EN DASH}", "\N{EM DASH}"}
NO_NUMBER = DASHES | {
    *("--", "---", ".", "..", "...", "none", "missing", "n.a.", "n.a", "n.d.", "n/d", "(null)", "(blank)"),
    *("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
}
"""These are blanks too, but only among numbers and dates."""
FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}

_NUMBER = (
    r"[+-]?(?:(?:[1-9]\d{{0,2}}(?:{1}\d{{2,3}})*{1}\d{{3}}|\d+)(?:{0}\d*)?|{0}\d+)(?:e[+-]?\d+)?%?"
    r"|[+-]?inf(?:inity)?"
)
NUMBER = {".": re.compile(_NUMBER.format(r"\.", ",")), ",": re.compile(_NUMBER.format(",", r"\."))}
PLAIN = re.compile(r"-?(?![1-9]\d{0,2}\.\d{3}(?!\d))\d+(?:\.\d+)?(?:[eE][+-]?\d+)?", re.ASCII)
"""Numbers that ``float`` reads, and that could not have a dot between their thousands."""
DECORATION = re.compile(
    r"[$€£¥₹] ?| ?[$€£¥₹]|(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))| (?=%)"
)
WITH_UNIT = re.compile(r"([^a-zA-Z]*\d) ?(°?[^\W\d_]{1,10}[23.]?(?:/[^\W_]{1,6})?|°)")
YEAR_LAST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})((?:[ ,t].*)?)")
MONTH = r"\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b"
DOTTED_TIME = re.compile(r"(?:^|(?<=\d[ t]))([01]?\d|2[0-3])\.([0-5]\d)(?:\.([0-5]\d))?(?=$|[ .,z+-])")
DATE = re.compile(
    rf"\d{{4}}[./-]\d{{1,2}}[./-]\d{{1,2}}(?:[ t].*)?|{YEAR_LAST.pattern}|\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?"
    rf"|(?:[a-z]+, )?(?:\d\d?(?:st|nd|rd|th)?[ ./-]+{MONTH}|{MONTH}[ .]+\d\d?(?:st|nd|rd|th)?)"
    rf"[ ,./-]+\d{{2,4}}(?:[ ,].*)?"
)
_YEAR, _MONTH = r"(?P<year>(?:1[6-9]|2[01])\d\d)", rf"(?P<month>0?[1-9]|1[0-2]|{MONTH}|q[1-4])"
PERIODS = (
    re.compile(rf"{_YEAR}(?:[ /m-]|(?=q)){_MONTH}"),
    re.compile(rf"{_MONTH}(?:[/-]|(?<!\d\d)\.? ){_YEAR}"),
)


class Meaning(NamedTuple):
    """A cell as a number under each decimal mark, or NaN, and as a date that pandas can read."""

    key: str
    point: float = math.nan
    comma: float = math.nan
    unit: str = ""
    date: str = ""


def key(cell: Any) -> str:
    """Return text without differences of spacing or letter case. A lone letter keeps its case."""
    text = " ".join(unicodedata.normalize("NFKC", str(cell)).split())
    return text.casefold() if len(text) > 1 else text


@lru_cache(2**15)
def meaning(cell: str) -> Meaning:
    text = key(cell)
    if len(text) > 60:
        return Meaning(text)
    if DATE.fullmatch(text):
        return Meaning(text, date=text)
    bare = _bare(text)
    if bare in DASHES:
        return Meaning(bare)
    if NUMBER["."].fullmatch(bare) or NUMBER[","].fullmatch(bare):
        return Meaning(text, _number(bare, "."), _number(bare, ","))
    if period := PERIODS[0].fullmatch(text) or PERIODS[1].fullmatch(text):
        month = period["month"]
        month = str(3 * int(month[1]) - 2) if month[0] == "q" else month
        day = f"{period['year']}-{month:0>2}-01" if month.isdigit() else f"1 {month} {period['year']}"
        return Meaning(text, date=day)
    if measure := WITH_UNIT.fullmatch(unicodedata.normalize("NFKC", cell).strip()):
        bare = _bare(measure[1])
        return Meaning(text, _number(bare, "."), _number(bare, ","), measure[2])
    return Meaning(text)


def is_value(cell: str) -> bool | None:
    """Whether a cell is a number, a date or a truth value; ``None`` for a blank."""
    found = meaning(cell)
    if found.key in BLANKS or found.key in NO_NUMBER:
        return None
    return bool(found.date) or not (found.unit or (math.isnan(found.point) and math.isnan(found.comma)))


def without_point_zero(text: str) -> str:
    """Return 7 for 7.0, which is how a whole number is written in a column that has blanks."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text) if text.endswith("0") else text


def shown(*cells: Any, most: int = 5) -> str:
    """Return a few cells as a message may quote them."""
    texts = [repr(text if len(text) <= 60 else text[:57] + "...") for text in map(str, cells[:most])]
    return ", ".join(texts) + f" and {len(cells) - most:,} more" * (len(cells) > most)


def printable(text: str, most: int = 40) -> str:
    """Return text with its control characters escaped, and its middle cut out if it is long."""
    if not text.isprintable():
        text = "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Cn") else c for c in text)
    return text if len(text) <= most else f"{text[: most - most // 3 - 3]}...{text[-(most // 3) :]}"


def _bare(text: str) -> str:
    """Take currency signs and grouping spaces off what may be a number."""
    text = DECORATION.sub("", FLAGS.get(text, text).replace("\N{MINUS SIGN}", "-"))
    return "-" + text.strip("()") if text.startswith("(") and text.endswith(")") else text


def _number(text: str, decimal: str) -> float:
    if not NUMBER[decimal].fullmatch(text):
        return math.nan
    text = text.replace(".", "").replace(",", ".") if decimal == "," else text.replace(",", "")
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)
