"""Classes that are given by name, and their numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.extensions import ExtensionArray
from torch import Tensor


def text_labels(y: Any) -> pd.Series | None:
    """Return ``y``, [rows] or [rows, 1], as a Series if its labels are strings, and otherwise ``None``."""
    if not isinstance(y, list | tuple | np.ndarray | pd.Series | pd.DataFrame | pd.Index | ExtensionArray):
        return None
    if isinstance(y, np.ndarray) and y.dtype.kind not in "OUT":
        return None
    values = np.asarray(y, dtype=object)
    if values.shape[1:] not in ((), (1,)) or pd.api.types.infer_dtype(values.ravel()) != "string":
        return None
    return pd.Series(values.ravel(), dtype=object)


def checked_names(names: Sequence[str], count: int) -> list[str]:
    """Return the names of ``count`` classes, which must be distinct strings."""
    names = [] if isinstance(names, str) else list(names)
    if not count:
        raise ValueError(
            "classes names the classes of a classifier, so it needs num_classes and no multilabel"
        )
    if not len(set(names)) == len(names) == count or not all(isinstance(name, str) for name in names):
        raise ValueError(f"classes must be {count} different strings, one for each class, not {names[:10]}")
    return [str(name) for name in names]


def sorted_names(labels: pd.Series, count: int) -> list[str]:
    """Return the distinct labels in order, of which there must be ``count``."""
    names = sorted(map(str, labels.dropna().unique()))
    if len(names) != count:
        remedy = ", or name all the classes by classes=" if len(names) < count else ""
        raise ValueError(
            f"y holds {len(names)} different labels, such as {names[:5]}, and the pair has {count} classes; "
            f"give num_classes={len(names)}{remedy}"
        )
    return names


def class_numbers(labels: pd.Series, names: Sequence[str]) -> Tensor:
    """Return each label's place among ``names``, with -1 where the label is missing."""
    numbers = pd.Index(names, dtype=object).get_indexer(labels)
    unknown = (numbers < 0) & labels.notna().to_numpy()
    if unknown.any():
        row = int(unknown.argmax())
        raise ValueError(f"y[{row}] is {labels[row]!r}, which is none of the pair's classes {names[:10]}")
    return torch.tensor(numbers, dtype=torch.long, device="cpu")
