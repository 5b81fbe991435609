"""Categories and free text as features."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from pyro_ib.tables.cells import Column
from pyro_ib.tables.spelling import key, shown, without_point_zero

MOST_LEVELS = 256
"""A column's commonest categories or words get a feature each."""
NAMED_AS_ID = re.compile(
    r"(?i:(?:^|[ _.-])(?:id|uuid|key)$|^(?:id[ _.-].*|index|row|unnamed.*))|[a-z](?:Id|ID)$"
)


def learn_words(column: Column, rows: np.ndarray, as_written: bool) -> Any:
    """Return what is learnt of a column, or why it is left out. ``as_written`` merges no two spellings."""
    index, texts = column.indexed
    keys = _keys(column)
    spellings: dict[str, set[str]] = {}
    repeats = Counter(keys)
    for name, text in zip(keys, texts, strict=True):
        if repeats[name] > 1:
            spellings.setdefault(name, set()).add(text)
    spellings = {name: each for name, each in spellings.items() if len(each) > 1}
    apart = {name for name, each in spellings.items() if name and (as_written or _case_matters(each))}
    counts: Counter[str] = Counter()
    for name, text, count in zip(
        keys, texts, np.bincount(index[rows], minlength=len(keys)).tolist(), strict=True
    ):
        counts[text if name in apart else name] += count
    counts, kind, least = +counts, "category", 1 + (len(rows) > 50)
    if len(counts) > max(10, (len(rows) - counts[""]) / 2):
        named = NAMED_AS_ID.search(str(column.name)) or key(column.name) == "label"  # Gephi's name of a node.
        if named or sum(" " in text for text in counts) < len(counts) / 2:
            return "an id"
        words = Counter(word for text, count in counts.items() for word in [*set(_tokens(key(text)))] * count)
        counts, kind, least = Counter({w: n for w, n in words.items() if n < len(rows)}), "text", 3
    elif merged := [
        " = ".join(map(shown, sorted(spellings[name]))) for name in spellings if name not in apart
    ]:
        column.notices.append(
            f"in column {column.name!r}, merged {'; '.join(merged[:5])}"
            + f" and {len(merged) - 5} more" * (len(merged) > 5)
            + "; --categorical keeps spellings apart, and --missing says which are blanks"
        )
    if kind == "category" and len(counts) < 2:
        return "constant"
    levels = sorted(
        (text for text in counts if counts[text] >= least), key=lambda text: (-counts[text], text)
    )[:MOST_LEVELS]
    if not levels:
        return "an id"
    learnt = {"kind": kind, "width": len(levels), "levels": levels}
    if kind == "text":
        return learnt
    kept = set(levels)
    seen = [text for name, text in zip(keys, texts, strict=True) if name in kept and name not in apart]
    return learnt | {"apart": sorted(apart), "spellings": sorted(set(seen))}


def from_words(column: Column, learnt: dict[str, Any], out: np.ndarray) -> None:
    """Fill ``out``, which is all zeros. A new or rare category sets no feature."""
    (index, texts), keys = column.indexed, _keys(column)
    places = {level: place for place, level in enumerate(learnt["levels"])}
    if learnt["kind"] == "text":
        found = [[places[word] for word in _tokens(text) if word in places] for text in keys]
        for row, place in enumerate(index):
            out[row, found[place]] = 1
        return
    apart, known = set(learnt.get("apart", ())), set(learnt.get("spellings", texts))
    names = [text if name in apart else name for name, text in zip(keys, texts, strict=True)]
    chosen = np.array([places.get(name, -1) for name in names])
    rows = np.flatnonzero(chosen[index] >= 0)
    out[rows, chosen[index[rows]]] = 1
    respelt = [
        t for k, t in zip(keys, texts, strict=True) if k and k in places and k not in apart and t not in known
    ]
    if respelt:
        column.notices.append(
            f"in column {column.name!r}, took {shown(*sorted(respelt))} for a category spelt otherwise"
        )


def _keys(column: Column) -> list[str]:
    keys = map(key, column.indexed[1])
    return ["" if column.is_blank_word(text) else without_point_zero(text) for text in keys]


def _case_matters(spellings: Collection[str]) -> bool:
    """Red, red and RED are one word. Aa and AA, or mWh and MWh, are not."""
    if len({" ".join(without_point_zero(text).split()) for text in spellings}) == 1:
        return False
    return any(
        len(set(filter(str.isalpha, text.lower()))) < 3
        or text not in (text.lower(), text.upper(), text.title(), text.capitalize())
        for text in spellings
    )


def _tokens(text: str) -> list[str]:
    return re.findall(r"\w+", text)
