"""Columns as a matrix of features, by a recipe that is learnt from training rows and kept as JSON."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from pyro_ib.tables.cells import Column
from pyro_ib.tables.files import Cells, Names
from pyro_ib.tables.spelling import shown
from pyro_ib.tables.style import Signs, Style, as_fitted, style_of
from pyro_ib.tables.values import from_values, learn_values
from pyro_ib.tables.words import MOST_LEVELS, from_words, learn_words

MOST_ENTRIES, RAMP_ENTRIES = 4 * 10**8, 4 * 10**7
"""The matrix is limited in size, and a very long table gets fewer ramps."""
Frame: TypeAlias = pd.DataFrame | Cells
Reading = dict[str, tuple[str, Style]]
"""For each column in use, its name in one file and its style there."""


def file_style(frame: Frame, given: Style, categorical: Collection[str] = ()) -> Style:
    """Return what the user gave, or else what the columns agree on."""
    columns = (Column(frame[name], given) for name in frame.columns if name not in categorical)
    return style_of((column.signs(column.kind()) for column in columns), given)


@dataclass
class Features:
    """``columns`` maps each name in use to its ``kind`` and what was learnt about it."""

    columns: dict[str, dict[str, Any]]
    left_out: dict[str, str]
    """The reason for each other column."""
    style: dict[str, Any]

    @classmethod
    def learn(
        cls,
        frame: Frame,
        rows: np.ndarray,
        style: Style | None = None,
        categorical: Collection[str] = (),
        *,
        steps: bool = False,
        early: bool = False,
        notices: list[str] | None = None,
    ) -> "Features":
        """Learn from the given rows, one column at a time.

        Args:
            style: That of the whole file; by default, what these columns agree on.
            steps: Whether a number also gets a ramp between each two quantiles.
            early: Whether to scale as release 0.1.0 did: by outliers too, and with ramps on any table.
            notices: A list to which is added what the user should know.
        """
        style, count = style or file_style(frame, Style(), categorical), max(len(frame.columns), 1)
        room = 16 if early else RAMP_ENTRIES / count / len(frame)
        bins = int(min(16, len(rows) / 16, 256 / count, room)) if steps else 0
        features, said = cls({}, {}, vars(style)), []
        for name in frame.columns:
            column = Column(frame[name], style)
            kind = "category" if name in categorical else column.kind()
            if kind != "category":
                own = column.settled(kind, style)
                values = column.read(kind, own)
                kind = "category" if kind == "number" and _are_codes(column, values) else kind
            if kind == "category":
                learnt = learn_words(column, rows, name in categorical)
            elif isinstance(learnt := learn_values(column, values, rows, kind, bins, steps, not early), dict):
                learnt["style"] = {k: v for k, v in vars(own).items() if v != features.style[k]}
            if isinstance(learnt, str):
                features.left_out[name] = learnt
            else:
                features.columns[name] = learnt
            said += column.notices
        features._refuse_large(len(frame))
        if notices is not None:
            notices += said + features.notices()
        return features

    def __call__(self, frame: Frame, style: Style | None = None, source: str = "the table") -> np.ndarray:
        """Return float32 [rows, features]. Columns are found by name, and others are ignored."""
        return self.matrix(frame, self.reading(frame.columns, [frame], style or Style(), source))

    def as_learnt(self) -> Reading:
        """Return how the fitted table was read."""
        return {
            name: (name, Style(**self.style | each.get("style", {}))) for name, each in self.columns.items()
        }

    def reading(self, columns: Iterable[str], pieces: Iterable[Frame], given: Style, source: str) -> Reading:
        """Check all the pieces of a new table against the fitted one, and return how to read any of them."""
        found, fitted = Names(columns, source).each(self.columns), [s for _, s in self.as_learnt().values()]
        signs = [Signs(name) for name in self.columns]
        valued = [
            each for each in zip(self.columns.items(), fitted, signs, strict=True) if "parts" in each[0][1]
        ]
        for piece in pieces:
            for (name, learnt), style, seen in valued:
                marks = style.missing if given.missing is None else given.missing
                column = Column(piece[found[name]], replace(given, missing=marks))
                seen.add(column.signs(learnt["kind"], style.dotted_times))
        same_origin = self.style.get("separator", "unknown") == given.separator
        styles = as_fitted(signs, fitted, given, same_origin)
        return {name: (found[name], style) for name, style in zip(self.columns, styles, strict=True)}

    def matrix(
        self, frame: Frame, reading: Reading, first: int = 0, notices: dict[str, str] | None = None
    ) -> np.ndarray:
        """Return the features of rows that have ``first`` others before them, and keep a notice a column."""
        self._refuse_large(len(frame))
        matrix = np.zeros((len(frame), self.width), np.float32)
        for (name, learnt), span in zip(self.columns.items(), self.spans.values(), strict=True):
            found, style = reading[name]
            column = Column(frame[found], style, first)
            if "parts" in learnt:
                from_values(column.read(learnt["kind"], style), learnt, matrix[:, span])
            else:
                from_words(column, learnt, matrix[:, span])
            if notices is not None and column.notices:
                notices.setdefault(name, column.notices[0])
        return matrix

    @property
    def spans(self) -> dict[str, slice]:
        """Where each column's features lie in the matrix."""
        ends = np.cumsum([0, *(learnt["width"] for learnt in self.columns.values())]).tolist()
        return dict(zip(self.columns, map(slice, ends, ends[1:]), strict=True))

    @property
    def width(self) -> int:
        return sum(learnt["width"] for learnt in self.columns.values())

    def notices(self) -> list[str]:
        """Say which columns were left out and why, and which are free text."""
        groups: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            groups.setdefault(f"left out as {reason}", []).append(name)
        for name, learnt in self.columns.items():
            if learnt["kind"] == "text":
                groups.setdefault("read as free text, word by word", []).append(name)
        return [f"{what}: {shown(*names, most=8)}" for what, names in groups.items()]

    def _refuse_large(self, rows: int) -> None:
        if rows * self.width > MOST_ENTRIES:
            raise ValueError(
                f"{rows:,} rows of {self.width:,} features is over the limit of {MOST_ENTRIES:,} entries"
            )


def _are_codes(column: Column, values: np.ndarray) -> bool:
    """Whether a few whole numbers are too long to be told apart as numbers. Say so if any others merge."""
    if column.typed and not (np.abs(values) >= 2**53).any():
        return False
    rows, texts = column.indexed
    numbers = np.empty(len(texts))
    numbers[rows] = values
    digits = np.array([text.isdigit() for text in texts]) & ~np.isnan(numbers)
    whole = pd.Series(numbers[digits], texts[digits])
    merged = whole[~whole.index.duplicated()].loc[lambda each: each.duplicated(keep=False)].sort_values()
    if len(merged) and merged.max() >= 2**53 and len(texts) <= MOST_LEVELS:
        return True
    if len(merged):
        column.notices.append(
            f"in column {column.name!r}, {shown(*merged.index[:2])} are read as one number; "
            "--categorical keeps them apart"
        )
    return False
