"""A target column as classes or numbers, and splits of the rows."""

import re
from typing import Any

import numpy as np
import pandas as pd
from sklearn.preprocessing import MultiLabelBinarizer

from pyro_ib.data.cells import FLAGS, Column, Style

MOST_CLASSES, FEW_VALUES = 1000, 10


def read_target(cells: pd.Series, task: str | None, style: Style) -> tuple[np.ndarray, list[str] | None]:
    """Return class numbers, -1 for a blank, with the classes' names; or else numbers and ``None``.

    Unless ``task`` says otherwise, numbers are classes if they are whole, take at most 10 values and repeat.
    """
    column = Column(cells)
    kind = "category" if task == "classification" else column.kind()
    if task == "regression" or kind == "number":
        values = column.values("number", style)
        known = values[~np.isnan(values)]
        distinct = len(np.unique(known))
        if task == "regression" or (known % 1).any() or distinct > min(FEW_VALUES, max(2, len(known) / 2)):
            if distinct < 2:
                raise ValueError(
                    f"the target {cells.name!r} has a single value, so there is nothing to predict"
                )
            return values, None
        if not set(column.words()[1]) & set(FLAGS):
            column = Column(pd.Series(values, name=cells.name))
    if kind == "date":
        raise ValueError(f"the target {cells.name!r} holds dates; give a number, or --task classification")
    index, keys, spellings = column.words()
    names = dict(zip(keys[::-1], spellings[::-1], strict=True))
    order = sorted(set(keys) - {""}, key=_natural)
    if len(order) < 2:
        found = f"a single class, {names[order[0]]!r}" if order else "no labels"
        raise ValueError(f"the target {cells.name!r} has {found}; at least 2 classes are needed")
    if len(order) > MOST_CLASSES:
        raise ValueError(
            f"the target {cells.name!r} has {len(order):,} classes, over the limit of {MOST_CLASSES:,}"
        )
    numbers = {name: number for number, name in enumerate(order)}
    return np.array([numbers.get(name, -1) for name in keys])[index], [names[name] for name in order]


def read_label_sets(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return [rows, labels] of 0 and 1, with NaN for a blank cell, and the labels' names.

    Semicolons, bars or commas part a cell's labels, and one alone stands for no label.
    """
    texts = ["" if pd.isna(cell) else str(cell).strip() for cell in cells]
    sets = [{part.strip() for part in re.split("[;|,]", text)} - {""} for text in texts]
    names = sorted(set().union(*sets), key=_natural)
    if not 0 < len(names) <= MOST_CLASSES:
        raise ValueError(
            f"the target {cells.name!r} has {len(names):,} labels; 1 to {MOST_CLASSES:,} are needed"
        )
    flags = MultiLabelBinarizer(classes=names).fit_transform(sets)
    return np.where(np.array(texts)[:, None] == "", np.nan, flags), names


def split(strata: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows kept and the rows held out, in like shares of each stratum. Each keeps at least one."""
    order = np.random.default_rng(seed).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    held = np.diff(np.floor(share * np.arange(len(order) + 1) + 0.5)) > 0
    held &= np.isin(strata[order], strata[order][~held])
    return np.sort(order[~held]), np.sort(order[held])


def strata_of(y: np.ndarray) -> np.ndarray:
    """Return the classes, or one stratum for a regression."""
    return y if y.dtype.kind == "i" else np.zeros(len(y), int)


def _natural(name: str) -> tuple[Any, ...]:
    return (0, int(name)) if name.removeprefix("-").isdecimal() else (1, name)
