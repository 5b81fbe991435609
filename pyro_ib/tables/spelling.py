"""Cells and names as text: when two are the same, and how a message quotes them."""

import re
import unicodedata


def key(cell: object) -> str:
    """Return text without differences of spacing or letter case. A lone letter keeps its case."""
    text = " ".join(unicodedata.normalize("NFKC", str(cell)).split())
    return text.casefold() if len(text) > 1 else text


def without_point_zero(text: str) -> str:
    """Return 7 for 7.0, which is how a whole number is written in a column that has blanks."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text) if text.endswith("0") else text


def shown(*cells: object, most: int = 5) -> str:
    """Return a few cells as a message may quote them."""
    texts = [repr(text if len(text) <= 60 else text[:57] + "...") for text in map(str, cells[:most])]
    others = f" and {len(cells) - most:,} more" if len(cells) > most else ""
    return ", ".join(texts) + others


def printable(text: str, most: int = 40) -> str:
    """Return text with its control characters escaped, and its middle cut out if it is long."""
    if not text.isprintable():
        text = "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Cn") else c for c in text)
    if len(text) <= most:
        return text
    end = most // 3
    return f"{text[: most - end - 3]}...{text[-end:]}"
