"""A target column as classes or numbers."""

import re
import unicodedata
from collections import Counter

import numpy as np
import pandas as pd
import torch
from sklearn.preprocessing import MultiLabelBinarizer

from pyro_ib.tables import parsing
from pyro_ib.tables.columns import Column
from pyro_ib.tables.spelling import key, shown, without_point_zero
from pyro_ib.tables.style import Style
from pyro_ib.utils.target_checks import wild_targets

MOST_CLASSES = 1000
MOST_GROUPS = 50
FEW_VALUES = 10
FEWEST_FRACTIONS = 3
"""So many different fractions among the labels show a measurement, whatever the other cells are."""


def read_target(
    cells: pd.Series, task: str | None, style: Style, notices: list[str] | None = None
) -> tuple[np.ndarray, list[str] | None]:
    """Return class numbers, -1 for a blank, with the classes' names; or else float64 numbers and ``None``.

    Unless ``task`` says otherwise, numbers are classes if they are whole, take at most 10 values and repeat.
    Labels that are spelt differently are different classes.
    """
    column = Column(cells, style)
    kind = "category" if task == "classification" else column.kind()
    if kind == "date":
        raise ValueError(f"the target {column.name!r} holds dates; give a number, or --task classification")
    classes: list[str] | None
    if kind == "category" and task != "regression":
        if task is None:
            _refuse_measurements(column)
        y, classes = _words_as_classes(column)
    else:
        y, classes = _numbers_or_classes(column, "duration" if kind == "duration" else "number", task)

    if notices is not None:
        notices += column.notices
        unlabelled = y < 0 if classes else np.isnan(y)
        blanks = column.texts[np.unique(column.indexed[0][unlabelled])]
        if marks := sorted({text for text in blanks if key(text) not in column.marks}):
            options = "--missing ''" if kind == "category" else "--task classification --missing ''"
            way_on = f"; {options} keeps such a label as a class" if classes else ""
            notices.append(f"in the target {column.name!r}, took {shown(*marks)} as blank{way_on}")
    return y, classes


def _refuse_measurements(column: Column) -> None:
    """Raise where words are too many, and too like numbers or too seldom repeated, to be meant as classes."""
    labels = np.array([not column.is_blank_word(key(text)) for text in column.texts], bool)
    readings, _ = parsing.numbers(column.texts[labels & column.is_plain_number])
    numbers = np.fmin(*np.abs(list(readings.values())))
    if (numbers > np.floor(numbers)).sum() >= FEWEST_FRACTIONS and len(numbers) >= labels.sum() / 2:
        raise _odd_cells(column)
    if labels.sum() <= FEW_VALUES:
        return
    if column.share(column.is_number) >= 0.5:
        raise _odd_cells(column)
    if labels.sum() > labels[column.indexed[0]].sum() / 2:
        raise ValueError(
            f"the target {column.name!r} has {labels.sum():,} different values that seldom repeat and are "
            f"not numbers, such as {shown(*column.texts[labels][:3])}; "
            "mend them, or give --task classification"
        )


def _odd_cells(column: Column) -> ValueError:
    odd = ~column.blank & ~column.is_plain_number
    return ValueError(
        f"the target {column.name!r} holds numbers, but {column.faults(odd)}; write plain numbers, "
        "name such cells as --missing, give --skip-footer for a footer, or give --task classification"
    )


def _words_as_classes(column: Column) -> tuple[np.ndarray, list[str]]:
    blank = np.array([column.is_blank_word(key(text)) for text in column.texts], bool)
    texts = [unicodedata.normalize("NFC", text) for text in column.texts]
    names = [without_point_zero(text) for text in texts]
    return _classes(column, names if len(set(names)) == len(set(texts)) else texts, blank)


def _numbers_or_classes(column: Column, kind: str, task: str | None) -> tuple[np.ndarray, list[str] | None]:
    form = column.settled(kind)
    if kind == "number" and not column.typed and not (column.is_number | column.blank).all():
        raise _odd_cells(column)
    y = column.read(form)
    known = y[~np.isnan(y)]
    if task is None and kind == "number" and not (known % 1).any():
        numbers = np.empty(len(column.texts))
        numbers[column.indexed[0]] = y
        names = _numerals(column.texts, numbers)
        # Floats do not tell very long codes apart.
        distinct = set(np.array(names)[~np.isnan(numbers)]) if (known >= 2**53).any() else set(known)
        if len(distinct) <= min(FEW_VALUES, max(2, len(known) / 2)):
            return _classes(column, names, np.isnan(numbers))
    if len(np.unique(known)) < 2:
        raise ValueError(f"the target {column.name!r} has a single value, so there is nothing to predict")
    if wild := wild_targets(torch.tensor(y, device="cpu")).tolist():
        others = f", as are {len(wild) - 1} more" if len(wild) > 1 else ""
        raise ValueError(
            f"in the target {column.name!r}, {column.at(wild[0])}, far from all other values{others}; "
            "mend it, name it as --missing, or fit the target's logarithm if it is real"
        )
    return y, None


def _numerals(texts: np.ndarray, numbers: np.ndarray) -> list[str]:
    """Return 2 for a label such as 2.0, 2,0 or +2. The last two stay if that would make two labels one."""
    names = [without_point_zero(text) for text in texts]
    plain = [
        name if name.isalnum() or np.isnan(number) else str(int(number))
        for name, number in zip(names, numbers, strict=True)
    ]
    return plain if len(set(plain)) == len(set(names)) else names


def _classes(column: Column, names: list[str], blank: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Number the classes, given the name of each distinct cell and which of those are blank."""
    index, texts = column.indexed
    order = sorted(
        {name for name, is_blank in zip(names, blank, strict=True) if not is_blank}, key=_in_any_case
    )
    if len(order) < 2:
        found = f"a single class, {shown(order[0])}" if order else "no labels"
        marks = sorted(set(texts[blank]) - {""})
        hint = f", and --missing '' keeps {shown(*marks)} as one" if marks else ""
        raise ValueError(f"the target {column.name!r} has {found}; at least 2 classes are needed{hint}")
    if len(order) > MOST_CLASSES:
        raise ValueError(
            f"the target {column.name!r} has {len(order):,} classes, over the limit of {MOST_CLASSES:,}"
        )
    if len({unicodedata.normalize("NFC", text) for text in texts[~blank]}) > len(order):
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


def _natural(name: str) -> tuple[int | str, ...]:
    return (0, int(name)) if name.removeprefix("-").isdecimal() else (1, name)


def _in_any_case(name: str) -> tuple[int | str, ...]:
    return (*_natural(key(name)), name)
