"""Columns as a matrix of features, by a recipe that is learnt from training rows and kept as JSON."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyro_ib.data.cells import Column, Style, style_of
from pyro_ib.data.files import matching

MOST_LEVELS, MOST_ENTRIES = 256, 10**9
"""A column's commonest categories or words get a feature each. The matrix is limited in size."""
NAMED_AS_ID = re.compile(
    r"(?i:(?:^|[ _.-])(?:id|uuid|key)$|^(?:id[ _.-].*|index|row|unnamed.*))|[a-z](?:Id|ID)$"
)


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
        frame: pd.DataFrame,
        rows: np.ndarray,
        style: Style | None = None,
        categorical: Collection[str] = (),
        *,
        steps: bool = False,
    ) -> "Features":
        """Learn from the given rows. With ``steps``, a number also gets a ramp between each two quantiles."""
        parsed = {name: Column(cells) for name, cells in frame.items()}
        style = style_of(
            [column for name, column in parsed.items() if name not in categorical], style or Style()
        )
        bins = int(min(16, len(rows) / 16, 256 / max(len(parsed), 1))) if steps else 0
        columns, left_out = {}, {}
        for name, column in parsed.items():
            kind = "category" if name in categorical else column.kind()
            if kind == "category":
                learnt = _learn_words(column, rows)
            else:
                learnt = _learn_values(name, column.values(kind, style), rows, kind, bins, steps)
            if isinstance(learnt, str):
                left_out[name] = learnt
            else:
                columns[name] = learnt
        features = cls(columns, left_out, vars(style))
        features._refuse_large(len(frame))
        return features

    def __call__(
        self, frame: pd.DataFrame, style: Style | None = None, source: str = "the table"
    ) -> np.ndarray:
        """Return float32 [rows, features]. Columns are found by name, and others are ignored."""
        self._refuse_large(len(frame))
        parsed = {name: Column(frame[matching(name, frame.columns, source)]) for name in self.columns}
        valued = [parsed[name] for name, learnt in self.columns.items() if "parts" in learnt]
        # A file with no sign of its decimal mark may come from elsewhere, so "1,234" is not guessed at.
        style = style_of(valued, style or Style(), Style(None, self.style["day_first"]))
        matrix, spans = np.zeros((len(frame), self.width), np.float32), self.spans
        for name, learnt in self.columns.items():
            if "parts" in learnt:
                matrix[:, spans[name]] = _from_values(parsed[name].values(learnt["kind"], style), learnt)
            else:
                _from_words(parsed[name], learnt, matrix[:, spans[name]])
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
        """Say which columns were left out, and why."""
        reasons: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            reasons.setdefault(reason, []).append(repr(name))
        return [
            f"left out as {reason}: {', '.join(names[:8])}" + f" and {len(names) - 8} more" * (len(names) > 8)
            for reason, names in reasons.items()
        ]

    def _refuse_large(self, rows: int) -> None:
        if rows * self.width > MOST_ENTRIES:
            raise ValueError(
                f"{rows:,} rows of {self.width:,} features is over the limit of {MOST_ENTRIES:,} entries"
            )


def _parts(values: np.ndarray, kind: str) -> dict[str, np.ndarray]:
    if kind == "number":
        return {"value": values}
    phases = {"day": values % 1, "week": values % 7 / 7, "year": values % 365.2425 / 365.2425}
    waves = {
        f"{f.__name__} {name}": f(2 * np.pi * phase)
        for name, phase in phases.items()
        for f in (np.sin, np.cos)
    }
    return {"value": values, **waves}


def _learn_values(name: str, values: np.ndarray, rows: np.ndarray, kind: str, bins: int, centre: bool) -> Any:
    seen = values[rows][~np.isnan(values[rows])]
    has_blanks = len(seen) < len(rows)
    if not len(seen) or (seen.min() == seen.max() and not has_blanks):
        return "constant"
    if kind == "number" and len(values) >= 10 and (values % 1 == 0).all():
        counting = (
            len(values) > 30 and (np.diff(values) == 1).all() and values[0] in (0, 1) and name.isdigit()
        )
        if counting or (NAMED_AS_ID.search(name) and len(np.unique(values)) > 0.95 * len(values)):
            return "an id"
    parts = {}
    for part, each in _parts(seen, kind).items():
        if part != "value":
            parts[part] = [0.0, 2.0]
        elif np.mean(each == 0) > 0.5 and not (centre and np.mean(each == 0) < 0.9):
            parts[part] = [0.0, float(np.abs(each).max()) or 1.0]  # Counts and flags stay sparse.
        else:
            parts[part] = [float(each.mean()), float(each.std()) or 1.0]
    edges = (
        np.unique(np.quantile(seen, np.linspace(0, 1, bins + 1), method="nearest")).tolist()
        if bins > 3
        else []
    )
    edges = edges if len(edges) > 2 else []
    width = len(parts) + max(len(edges) - 1, 0) + has_blanks
    fill = float(np.median(seen))
    return {"kind": kind, "width": width, "parts": parts, "edges": edges, "fill": fill, "blanks": has_blanks}


def _from_values(values: np.ndarray, learnt: dict[str, Any]) -> np.ndarray:
    blank = np.isnan(values)
    values, edges = np.where(blank, learnt["fill"], values), np.array(learnt["edges"])
    parts = _parts(values, learnt["kind"])
    scaled = np.stack([(parts[part] - loc) / scale for part, (loc, scale) in learnt["parts"].items()], 1)
    # Beyond four deviations a value grows only by its logarithm, so that an outlier stays tame.
    scaled = scaled.clip(-4, 4) + np.sign(scaled) * np.log1p((np.abs(scaled) - 4).clip(0))
    ramps = ((values[:, None] - edges[:-1]) / np.diff(edges)).clip(0, 1) - 0.5
    return np.concatenate([scaled, ramps, blank[:, None][:, : learnt["blanks"]]], 1)


def _tokens(text: str) -> list[str]:
    return re.findall(r"\w+", text)


def _learn_words(column: Column, rows: np.ndarray) -> Any:
    index, keys, _ = column.words()
    counts: Counter[str] = Counter()
    for text, count in zip(keys, np.bincount(index[rows], minlength=len(keys)).tolist(), strict=True):
        counts[text] += count
    counts, kind, least = +counts, "category", 1 + (len(rows) > 50)
    if len(counts) < 2:
        return "constant"
    if len(counts) > max(10, (len(rows) - counts[""]) / 2):
        if NAMED_AS_ID.search(str(column.name)) or sum(" " in text for text in counts) < len(counts) / 2:
            return "an id"
        words = Counter(word for text, count in counts.items() for word in [*set(_tokens(text))] * count)
        counts, kind, least = Counter({w: n for w, n in words.items() if n < len(rows)}), "text", 3
    levels = sorted(
        (text for text in counts if counts[text] >= least), key=lambda text: (-counts[text], text)
    )
    levels = levels[:MOST_LEVELS]
    return {"kind": kind, "width": len(levels), "levels": levels} if levels else "an id"


def _from_words(column: Column, learnt: dict[str, Any], out: np.ndarray) -> None:
    """A new or rare category sets no feature."""
    index, keys, _ = column.words()
    places = {level: place for place, level in enumerate(learnt["levels"])}
    table = np.zeros((len(keys), len(places)), bool)
    for row, text in enumerate(keys):
        table[
            row, [places[w] for w in (_tokens(text) if learnt["kind"] == "text" else [text]) if w in places]
        ] = True
    out[:] = table[index]
