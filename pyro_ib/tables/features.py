"""Columns as a matrix of features, by a recipe that is learnt from training rows and kept as JSON."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from pyro_ib.tables.columns import VALUE_KINDS, Column, Format
from pyro_ib.tables.encoders import CategoryEncoder, Encoder, TextEncoder, ValueEncoder, category_keys
from pyro_ib.tables.files import Cells
from pyro_ib.tables.spelling import key, shown
from pyro_ib.tables.style import Style

MOST_ENTRIES = 4 * 10**8
"""The limit on rows times features."""
FEWEST_LEVELS, MOST_LEVELS = 256, 2048
"""The features that a column of categories may take: the more rows and columns, the fewer."""
NAMED_AS_ID = re.compile(
    r"(?i:(?:^|[ _.-])(?:id|uuid|key)$|^(?:id[ _.-].*|index|row|unnamed.*))|[a-z](?:Id|ID)$"
)
ID, COUNTER, CONSTANT = "an id", "a running number", "constant"
"""The reasons for leaving a column out."""
ENCODERS: dict[str, type[Encoder]] = {
    **dict.fromkeys(VALUE_KINDS, ValueEncoder),
    "category": CategoryEncoder,
    "text": TextEncoder,
}
Frame: TypeAlias = pd.DataFrame | Cells


def file_style(frame: Frame, given: Style, categorical: Collection[str] = ()) -> Style:
    """Return what the user gave, or else what the columns agree on."""
    names = (name for name in frame.columns if name not in categorical)
    return given.agreed_by(Column(frame[name], given).evidence() for name in names)


def plain_values(
    frame: Frame, style: Style, categorical: Collection[str] = (), numeric: Collection[str] = ()
) -> pd.DataFrame:
    """Return what tells rows apart before they are split: numbers, dates, and a code for each word.

    Ids are left out, so that copies of a row are equal.
    """
    found, rows = {}, np.arange(len(frame))
    for name in frame.columns:
        column = Column(frame[name], style)
        kind = "category" if name in categorical else "number" if name in numeric else column.kind()
        if kind != "category":
            values = column.values(kind)
            if kind == "date":
                found[name] = pd.to_datetime(np.round(values * 86400 * 1000).astype("datetime64[ms]"))
            elif name in numeric or not _identifies_rows(column, values):
                found[name] = values
        elif name in categorical or _role_of_words(column, rows) != ID:
            codes = pd.factorize(np.array(category_keys(column), object))[0]
            found[name] = pd.Categorical(codes[column.indexed[0]])
    return pd.DataFrame(found, index=rows)


@dataclass
class Feature:
    """What was learnt of one column.

    Attributes:
        unknown_share: The share of the training rows in which it was blank, or too rare to set a feature.
    """

    format: Format
    encoder: Encoder
    unknown_share: float = 0.0

    def encode(self, column: Column, out: np.ndarray, convention: str | None = None) -> np.ndarray:
        """Fill ``out``, which is all zeros, and return the rows in which the column says nothing."""
        if not isinstance(self.encoder, ValueEncoder):
            self.encoder.encode(column, out)
            return self.encoder.unknown(column)[column.indexed[0]]
        values = column.read(replace(self.format, convention=convention or self.format.convention))
        self.encoder.encode(values, out)
        return np.isnan(values)


@dataclass
class Features:
    """The recipe for a whole table.

    Attributes:
        left_out: The reason for each column that is not in use.
        style: That of the fitted file.
    """

    columns: dict[str, Feature] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    style: Style = field(default_factory=Style)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Undo ``dataclasses.asdict``."""
        columns = {}
        for name, each in saved["columns"].items():
            form = Format(**each["format"])
            columns[name] = Feature(form, ENCODERS[form.kind](**each["encoder"]), each["unknown_share"])
        return cls(columns, saved["left_out"], Style(**saved["style"]))

    @classmethod
    def learn(
        cls,
        frame: Frame,
        rows: np.ndarray,
        style: Style | None = None,
        *,
        categorical: Collection[str] = (),
        numeric: Collection[str] = (),
        piecewise: bool = False,
        notices: list[str] | None = None,
    ) -> Self:
        """Learn from the given rows, one column at a time.

        Args:
            style: That of the whole file; by default, what these columns agree on.
            categorical: The columns that the user says are categories.
            numeric: Those that the user says are measurements, and so neither ids nor words.
            piecewise: Whether a number also gets a piecewise-linear encoding.
            notices: A list to which is added what the user should know about single columns.
        """
        features = cls(style=style or file_style(frame, Style(), categorical))
        count = max(len(frame.columns), 1)
        room = MOST_ENTRIES // (count * len(frame))
        pieces = int(min(16, len(rows) / 16, 256 / count, room / 10)) if piecewise else 0
        learner = _Learner(rows, pieces if pieces > 3 else 0, min(max(room // 2, FEWEST_LEVELS), MOST_LEVELS))
        for name in frame.columns:
            column = Column(frame[name], features.style)
            declared = "category" if name in categorical else "number" if name in numeric else None
            learnt = learner.learn(column, declared)
            if isinstance(learnt, Feature):
                features.columns[name] = learnt
            else:
                features.left_out[name] = learnt
            if notices is not None:
                notices += column.notices
        features.refuse_large(len(frame))
        return features

    def __call__(self, frame: Frame) -> np.ndarray:
        """Return float32 [rows, features] for rows of the fitted table."""
        matrix = np.zeros((len(frame), self.width), np.float32)
        for name, span in self.spans.items():
            self.columns[name].encode(Column(frame[name], self.style), matrix[:, span])
        return matrix

    @property
    def spans(self) -> dict[str, slice]:
        """Where each column's features lie in the matrix."""
        ends = np.cumsum([0, *(each.encoder.width for each in self.columns.values())]).tolist()
        return dict(zip(self.columns, map(slice, ends, ends[1:]), strict=True))

    @property
    def width(self) -> int:
        return sum(each.encoder.width for each in self.columns.values())

    def notices(self) -> list[str]:
        """Say which columns were left out and why, and which are free text."""
        groups: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            way_on = ", unless named as --numeric" if reason == COUNTER else ""
            groups.setdefault(f"left out as {reason}{way_on}", []).append(name)
        for name, feature in self.columns.items():
            if feature.format.kind == "text":
                groups.setdefault("read as free text, word by word", []).append(name)
        return [f"{what}: {shown(*names, most=8)}" for what, names in groups.items()]

    def refuse_large(self, rows: int) -> None:
        if rows * self.width > MOST_ENTRIES:
            raise ValueError(
                f"{rows:,} rows of {self.width:,} features is over the limit of {MOST_ENTRIES:,} entries"
            )


@dataclass
class _Learner:
    """Returns each column's ``Feature``, or the reason for leaving it out.

    Attributes:
        rows: The training rows.
        pieces: Those of a piecewise-linear encoding.
        room: The features that a column of categories may take.
    """

    rows: np.ndarray
    pieces: int
    room: int

    def learn(self, column: Column, declared: str | None) -> Feature | str:
        kind = declared or column.kind()
        if kind == "category":
            return self._words(column, as_written=bool(declared))
        form = column.settled(kind)
        values = column.read(form)
        if kind == "number" and not declared:
            if _are_long_codes(column, values):
                return self._words(column, as_written=False)
            if reason := _identifies_rows(column, values):
                return reason
        blank = np.isnan(values[self.rows])
        if blank.all() or (np.ptp(values[self.rows]) == 0):
            return CONSTANT
        return Feature(
            form, ValueEncoder.learn(column, values, self.rows, self.pieces, kind), float(blank.mean())
        )

    def _words(self, column: Column, as_written: bool) -> Feature | str:
        role = "category" if as_written else _role_of_words(column, self.rows)
        if role == ID:
            return ID
        if role == "text":
            return self._with_share(column, "text", TextEncoder.learn(column, self.rows))
        categories = CategoryEncoder.learn(column, self.rows, as_written, self.room)
        if len(set(categories.names(column)[column.indexed[0][self.rows]])) < 2:
            return CONSTANT
        return self._with_share(column, "category", categories) if categories.width else ID

    def _with_share(self, column: Column, kind: str, encoder: CategoryEncoder | TextEncoder) -> Feature:
        unknown = encoder.unknown(column)[column.indexed[0][self.rows]]
        return Feature(Format(kind), encoder, float(unknown.mean()))


def _role_of_words(column: Column, rows: np.ndarray) -> str:
    """Return ``"category"`` if the cells repeat, and else ``"text"`` or ``ID``."""
    counts = Counter(np.array(category_keys(column), object)[column.indexed[0][rows]])
    filled = len(rows) - counts[""]
    if len(counts) <= max(10, filled / 2):
        return "category"
    if NAMED_AS_ID.search(column.name) or key(column.name) == "label":  # Gephi's name of a node.
        return ID
    if sum(" " in text for text in counts) >= len(counts) / 2:
        return "text" if TextEncoder.learn(column, rows).width else ID
    # A long tail of rare values beside common ones, as among cities, is no id.
    in_common_values = sum(count for text, count in counts.items() if text and count > 4)
    return "category" if in_common_values >= filled / 10 else ID


def _identifies_rows(column: Column, values: np.ndarray) -> str | None:
    """Return why a column of whole numbers only names the rows, if it does."""
    known = values[~np.isnan(values)]
    if len(known) < max(10, 0.9 * len(values)) or (known % 1).any():
        return None
    distinct = len(np.unique(known))
    if NAMED_AS_ID.search(column.name) and distinct > 0.95 * len(known):
        return ID
    if column.cells.dtype.kind == "f" or distinct < 0.95 * len(known) or np.abs(known).max() >= 2**53:
        return None
    # So many measurements, on so few steps, would have about this many ties.
    steps = np.ptp(known) / np.gcd.reduce((known - known.min()).astype(np.int64)) + 1
    expected_ties = len(known) ** 2 / (2 * steps)
    return COUNTER if expected_ties >= 10 * (1 + len(known) - distinct) else None


def _are_long_codes(column: Column, values: np.ndarray) -> bool:
    """Whether a few whole numbers are too long to be told apart as floats. Say so if any others merge."""
    if column.typed and not (np.abs(values) >= 2**53).any():
        return False
    rows, texts = column.indexed
    numbers = np.empty(len(texts))
    numbers[rows] = values
    spellings: dict[float, set[str]] = {}
    if len(np.unique(numbers)) < len(numbers):
        for number, text in zip(numbers.tolist(), texts, strict=True):
            if text.isdigit():
                spellings.setdefault(number, set()).add(text)
    merged = {number: each for number, each in spellings.items() if len(each) > 1}
    if merged and max(merged) >= 2**53 and len(texts) <= MOST_LEVELS:
        return True
    if merged:
        column.notices.append(
            f"in column {column.name!r}, {shown(*sorted(merged[min(merged)])[:2])} are read as one number; "
            "--categorical keeps them apart"
        )
    return False
