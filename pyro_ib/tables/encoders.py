"""How each kind of column becomes features. An encoder is a plain record, so that it is stored as JSON."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import OneHotEncoder

from pyro_ib.nn import scaling
from pyro_ib.tables.columns import Column
from pyro_ib.tables.spelling import key, shown, without_point_zero

BLOCK_ROWS = 2**15
WORTH_A_NOTICE = 30
"""An outlier is named if it lies so many standard deviations out. A long tail seldom does."""
MOST_WORDS = 256
WORD = r"\w+"
HASHES = 3
"""How many shared features stand for a category that has none of its own."""
PERIODS = {"day": 1.0, "week": 7.0, "year": 365.2425}


@dataclass
class ValueEncoder:
    """Numbers, dates and durations: the scaled value, its phases, its pieces, and a flag for a blank.

    Attributes:
        fill: What stands in for a blank.
        tail: How far values are bent: by the smooth clip of ``Standardize``, or by their logarithm past 4.
        periodic: Whether the values are days, whose phases in the day, week and year are features too.
        edges: The quantiles between which the piecewise-linear encoding has a piece.
        flags_blanks: Whether a blank sets a feature.
    """

    loc: float
    scale: float
    fill: float
    tail: Literal["bounded", "logarithmic"] = "bounded"
    periodic: bool = False
    edges: list[float] = field(default_factory=list)
    flags_blanks: bool = False

    @classmethod
    def learn(
        cls, column: Column, values: np.ndarray, rows: np.ndarray, pieces: int, kind: str
    ) -> "ValueEncoder":
        """Learn from the ``values`` in the given rows, of which some must be known."""
        known = rows[~np.isnan(values[rows])]
        seen = values[known]
        found = scaling.column_statistics(torch.from_numpy(seen)[:, None])
        loc, scale, fill = found.mean.item(), found.spread.item(), float(np.median(seen))
        outliers = (seen < found.least.item()) | (seen > found.greatest.item())
        if outliers.any() and np.abs(seen - loc).max() > WORTH_A_NOTICE * scale:
            column.notices.append(
                f"column {column.name!r} is scaled without its outliers, {outliers.sum():,} in all; "
                f"{column.at(int(known[np.abs(seen - fill).argmax()]))}"
            )
        if np.mean(seen == 0) > (0.9 if pieces else 0.5):
            loc, scale = 0.0, 2 * scale  # Counts and flags stay sparse, and within their range.

        # The outliers on each side get a piece of their own, in which a long tail keeps its proportions.
        quantiles = np.quantile(seen[~outliers], np.linspace(0, 1, pieces + 1), method="nearest")
        edges = np.unique([seen.min(), *quantiles, seen.max()]).tolist() if pieces else []
        return cls(
            loc,
            scale or 1.0,
            fill,
            periodic=kind == "date",
            edges=edges if len(edges) > 2 else [],
            flags_blanks=len(known) < len(rows),
        )

    @property
    def width(self) -> int:
        return 1 + 2 * len(PERIODS) * self.periodic + max(len(self.edges) - 1, 0) + self.flags_blanks

    def encode(self, values: np.ndarray, out: np.ndarray) -> None:
        """Fill ``out``, [rows, width]."""
        edges = np.array(self.edges, float)
        for start in range(0, len(values), BLOCK_ROWS):
            block = values[start : start + BLOCK_ROWS, None]
            blank = np.isnan(block)
            block = np.where(blank, self.fill, block)
            parts = [self._bent((block - self.loc) / self.scale)]
            for period in PERIODS.values() if self.periodic else ():
                angle = 2 * np.pi * (block % period) / period
                parts += [np.sin(angle) / 2, np.cos(angle) / 2]
            parts.append(((block - edges[:-1]) / np.diff(edges)).clip(0, 1) - 0.5)
            if self.flags_blanks:
                parts.append(blank)
            out[start : start + BLOCK_ROWS] = np.hstack(parts)

    def _bent(self, scaled: np.ndarray) -> np.ndarray:
        if self.tail == "logarithmic":
            return scaled.clip(-4, 4) + np.sign(scaled) * np.log1p((np.abs(scaled) - 4).clip(0))
        limit = torch.tensor(scaling.LIMIT, device="cpu")
        return scaling.smooth_clip(torch.from_numpy(scaled), limit).numpy()


@dataclass
class CategoryEncoder:
    """An indicator for each category. A new one, or one that was seen only once, sets none.

    Attributes:
        levels: The categories that have a feature of their own, commonest first. A blank is the empty one.
        hashed: Any others. Each sets a few of ``buckets`` shared features, so that all stay apart.
        apart: The keys whose spellings are different categories.
    """

    levels: list[str]
    hashed: list[str] = field(default_factory=list)
    buckets: int = 0
    apart: list[str] = field(default_factory=list)

    @classmethod
    def learn(cls, column: Column, rows: np.ndarray, as_written: bool, room: int) -> "CategoryEncoder":
        """Learn from the given rows, with at most ``room`` features. ``as_written`` merges no spellings."""
        spellings: dict[str, set[str]] = {}
        for name, text in zip(category_keys(column), column.texts, strict=True):
            spellings.setdefault(name, set()).add(text)
        several = {name: each for name, each in spellings.items() if len(each) > 1}
        apart = sorted(name for name, each in several.items() if name and (as_written or _case_matters(each)))
        if merged := [" = ".join(map(shown, sorted(several[name]))) for name in several if name not in apart]:
            more = f" and {len(merged) - 5} more" if len(merged) > 5 else ""
            column.notices.append(
                f"in column {column.name!r}, merged {'; '.join(merged[:5])}{more}; "
                "--categorical keeps spellings apart, and --missing says which are blanks"
            )

        counts = Counter(cls([], apart=apart).names(column)[column.indexed[0][rows]])
        levels = _commonest(counts, least=2 if len(rows) > 50 else 1)
        if len(levels) <= room:
            return cls(levels, apart=apart)
        return cls(levels[: room // 2], levels[room // 2 :], room // 2, apart)

    @property
    def width(self) -> int:
        return len(self.levels) + self.buckets

    def names(self, column: Column) -> np.ndarray:
        """Return the category of each of a column's distinct cells."""
        apart = set(self.apart)
        pairs = zip(category_keys(column), column.texts, strict=True)
        return np.array([text if name in apart else name for name, text in pairs], object)

    def unknown(self, column: Column) -> np.ndarray:
        """Return which of a column's distinct cells are blank, or set no feature."""
        known = {*self.levels, *self.hashed} - {""}
        return np.array([name not in known for name in self.names(column)], bool)

    def encode(self, column: Column, out: np.ndarray) -> None:
        """Fill ``out``, which is all zeros."""
        names, rows = self.names(column), column.indexed[0]
        one_hot = OneHotEncoder(categories=[np.array(self.levels, object)], handle_unknown="ignore")
        own = one_hot.fit_transform(names[:, None])
        out[own[rows].nonzero()] = 1
        if self.hashed:
            hashed = set(self.hashed)
            tokens = [[f"{n} {name}" for n in range(HASHES)] if name in hashed else [] for name in names]
            shared = FeatureHasher(self.buckets, input_type="string", alternate_sign=False).transform(tokens)
            out[:, len(self.levels) :][shared[rows].nonzero()] = 1


@dataclass
class TextEncoder:
    """Free text: a feature for each of the commonest words."""

    words: list[str]

    @classmethod
    def learn(cls, column: Column, rows: np.ndarray) -> "TextEncoder":
        """Learn the words that at least 3 of the given rows hold, and not all."""
        texts = np.array(category_keys(column), object)[column.indexed[0][rows]]
        counts = Counter(word for text in texts for word in set(re.findall(WORD, text)))
        telling = Counter({word: count for word, count in counts.items() if count < len(rows)})
        return cls(_commonest(telling, least=3)[:MOST_WORDS])

    @property
    def width(self) -> int:
        return len(self.words)

    def unknown(self, column: Column) -> np.ndarray:
        """Return which of a column's distinct cells hold none of the words."""
        words = set(self.words)
        return np.array([words.isdisjoint(re.findall(WORD, text)) for text in category_keys(column)], bool)

    def encode(self, column: Column, out: np.ndarray) -> None:
        """Fill ``out``, which is all zeros."""
        vectorizer = CountVectorizer(vocabulary=self.words, token_pattern=WORD, lowercase=False)
        out[vectorizer.transform(category_keys(column))[column.indexed[0]].nonzero()] = 1


Encoder = ValueEncoder | CategoryEncoder | TextEncoder


def category_keys(column: Column) -> list[str]:
    """Return a column's distinct cells without differences of spelling, and with blanks made empty."""
    keys = map(key, column.texts)
    return ["" if column.is_blank_word(text) else without_point_zero(text) for text in keys]


def _commonest(counts: Counter[str], least: int) -> list[str]:
    return sorted((name for name in counts if counts[name] >= least), key=lambda name: (-counts[name], name))


def _case_matters(spellings: Collection[str]) -> bool:
    """Red, red and RED are one word. Aa and AA, or mWh and MWh, are not."""
    if len({" ".join(without_point_zero(text).split()) for text in spellings}) == 1:
        return False
    return any(
        len(set(filter(str.isalpha, text.lower()))) < 3
        or text not in (text.lower(), text.upper(), text.title(), text.capitalize())
        for text in spellings
    )
