"""A target column as classes or numbers, and splits of the rows."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from sklearn.preprocessing import MultiLabelBinarizer

from pyro_ib.tables.cells import Column
from pyro_ib.tables.spelling import key, shown, without_point_zero
from pyro_ib.tables.style import Style

MOST_CLASSES, MOST_GROUPS, FEW_VALUES = 1000, 50, 10


def read_target(
    cells: pd.Series, task: str | None, style: Style, notices: list[str] | None = None
) -> tuple[np.ndarray, list[str] | None]:
    """Return class numbers, -1 for a blank, with the classes' names; or else float64 numbers and ``None``.

    Unless ``task`` says otherwise, numbers are classes if they are whole, take at most 10 values and repeat.
    Labels that are spelt differently are different classes.
    """
    column = Column(cells, style)
    kind = "category" if task == "classification" else column.kind()
    if kind == "date" and task != "regression":
        raise ValueError(f"the target {cells.name!r} holds dates; give a number, or --task classification")
    index, texts = column.indexed
    y, classes = np.empty(0), None
    if task == "regression" or kind == "number":
        y = column.values("number", style)
        blank = np.zeros(len(texts), bool)
        blank[index] = np.isnan(y)
        known, names = y[~np.isnan(y)], [without_point_zero(text) for text in texts]
        distinct = len(np.unique(known))
        labels = len({name for name, none in zip(names, blank, strict=True) if not none})
        many = (labels if (known >= 2**53).any() else distinct) > min(FEW_VALUES, max(2, len(known) / 2))
        if task == "regression" or (known % 1).any() or many:
            if distinct < 2:
                raise ValueError(
                    f"the target {cells.name!r} has a single value, so there is nothing to predict"
                )
        else:
            y, classes = _classes(column, _numerals(names, index, y), blank)
    else:
        blank = np.array([column.is_blank_word(key(text)) for text in texts])
        names = [without_point_zero(text) for text in texts]
        y, classes = _classes(column, names if len(set(names)) == len(set(texts)) else list(texts), blank)
    if notices is not None:
        notices += column.notices
        if marks := sorted({text for text in texts[blank] if key(text) not in column.marks}):
            option = "--task classification " * (kind == "number") + "--missing ''"
            keep = f"; {option} keeps such a label as a class" * bool(classes)
            notices.append(f"in the target {cells.name!r}, took {shown(*marks)} as blank{keep}")
    return y, classes


def _numerals(names: list[str], index: np.ndarray, y: np.ndarray) -> list[str]:
    """Return 2 for a label such as 2,0 or +2, unless that would make two labels one."""
    numbers = np.empty(len(names))
    numbers[index] = y
    plain = [
        name if name.isalnum() or np.isnan(number) else str(int(number))
        for name, number in zip(names, numbers, strict=True)
    ]
    return plain if len(set(plain)) == len(set(names)) else names


def _classes(column: Column, names: list[str], blank: np.ndarray) -> tuple[np.ndarray, list[str]]:
    index, texts = column.indexed
    order = sorted({name for name, none in zip(names, blank, strict=True) if not none}, key=_in_any_case)
    if len(order) < 2:
        found = f"a single class, {shown(order[0])}" if order else "no labels"
        marks = sorted(set(texts[blank]) - {""})
        hint = f", and --missing '' keeps {shown(*marks)} as one" * bool(marks)
        raise ValueError(f"the target {column.name!r} has {found}; at least 2 classes are needed{hint}")
    if len(order) > MOST_CLASSES:
        raise ValueError(
            f"the target {column.name!r} has {len(order):,} classes, over the limit of {MOST_CLASSES:,}"
        )
    if len(set(texts[~blank])) > len(order):
        column.notices.append(
            f"in the target {column.name!r}, a whole number is one class with or without '.0'; "
            "--task classification keeps them apart"
        )
    alike = Counter(map(key, order))
    if twins := [name for name in order if alike[key(name)] > 1]:
        column.notices.append(
            f"in the target {column.name!r}, {shown(*twins)} are separate classes, though spelt alike"
        )
    numbers = {name: number for number, name in enumerate(order)}
    return np.where(blank, -1, [numbers.get(name, -1) for name in names])[index], order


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


def read_groups(cells: pd.Series) -> np.ndarray:
    """Return a number for each row's value as it is written. Blanks are a group of their own."""
    index, texts = Column(cells).indexed
    names, groups = np.unique(texts.astype(str)[index], return_inverse=True)
    if not 2 <= len(names) <= MOST_GROUPS:
        raise ValueError(
            f"the column to forget, {cells.name!r}, needs 2 to {MOST_GROUPS} different values, "
            f"not {len(names):,}; put a number into bins"
        )
    return groups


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


def _in_any_case(name: str) -> tuple[Any, ...]:
    return (*_natural(key(name)), name)
