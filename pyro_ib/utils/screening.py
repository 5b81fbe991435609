"""Looks over a user's training data for what would ruin a fit without a sound."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from torch import Tensor

WILD_GAP = 20
"""A target is wild at this many times the distance from the median of the furthest usual one."""
FEWEST_USUAL = 10
"""Fewer targets off their median do not show what is usual."""


def wild_targets(y: Tensor) -> Tensor:
    """Return the places of the values in ``y``, [rows], that a wide gap parts from all others, worst first.

    A long tail has no such gap. A code such as -9999, or a slipped decimal point, has one.
    """
    y = y.detach().cpu().double()
    distances, places = (y - y.nanmedian()).abs().nan_to_num(0).sort(descending=True, stable=True)
    differing = int((distances > 0).sum())
    most = min(int((~y.isnan()).sum()) // 4, differing - FEWEST_USUAL)
    if most < 1:
        return places[:0]
    gaps = (distances[:most] > WILD_GAP * distances[1 : most + 1]).nonzero()
    return places[: int(gaps.max()) + 1] if len(gaps) else places[:0]


def refuse_wild_targets(y: Tensor, name: str = "y") -> None:
    """Raise if a few of the numeric targets, [rows] or [rows, outputs], would decide the whole fit."""
    for output, values in enumerate(y.reshape(len(y), -1).T):
        if rows := wild_targets(values).tolist():
            where = [rows[0], output] if y.ndim > 1 else [rows[0]]
            others = f", as are {len(rows) - 1} more" if len(rows) > 1 else ""
            raise ValueError(
                f"{name}{where} is {values[rows[0]].item():g}, far from all other targets{others}; "
                "correct it, drop its row, or fit the targets' logarithm if it is real"
            )


def require_classes(y: Tensor, classes: int) -> None:
    """Speak up where -1, which marks an unlabelled row, looks meant as a class."""
    seen = y[y >= 0].unique().tolist()
    if seen and len(seen) < classes and (y == -1).any():
        message = (
            f"y holds -1, which marks an unlabelled row, and only {len(seen)} of the {classes} classes; "
            "if -1 is a class, number the classes from 0"
        )
        if len(seen) == 1:
            raise ValueError(message)
        warnings.warn(message, stacklevel=6)


def column_names(data: Any) -> dict[int, list[Any]]:
    """Return the names of each DataFrame's columns, by its place among the arrays."""
    parts = data if isinstance(data, tuple | list) else [data]
    return {
        place: part.columns.tolist()
        for place, part in enumerate(parts)
        if isinstance(part, pd.DataFrame)
        and part.columns.is_unique
        and part.columns.inferred_type in ("string", "integer")
    }


def in_order(part: Any, names: Sequence[Any] | None) -> Any:
    """Return a DataFrame with the fitted columns in the fitted order. Other data is read by position.

    A name is found whatever its case and the spaces around it. A frame whose columns are only numbered is
    read by position too, unless the fitted ones had the same numbers.
    """
    if not names or not isinstance(part, pd.DataFrame):
        return part
    if len(names) == part.shape[1] and {*names} == {*part.columns}:
        return part[list(names)]
    if not isinstance(names[0], str) or part.columns.inferred_type == "integer":
        return part
    given = {folded(name): name for name in part.columns}
    fitted = {folded(name): name for name in names}
    if given.keys() == fitted.keys() and len(fitted) == len(names) == part.shape[1]:
        return part[[given[key] for key in fitted]]
    lacking = [name for name in names if name not in part]
    extra = [name for name in part if name not in names]
    raise ValueError(
        f"the columns are not those that were fitted: {lacking[:5]} are missing and {extra[:5]} are new; "
        "rename them, or pass frame.to_numpy() to go by position"
    )


def folded(name: object) -> str:
    """Return a column's name without its case and the spaces around it."""
    return str(name).strip().casefold()


def aligned(data: Any, columns: Mapping[int, Sequence[Any]]) -> Any:
    """Return a user's data with each DataFrame ``in_order``."""
    if not columns:
        return data
    if isinstance(data, tuple | list):
        return tuple(in_order(part, columns.get(place)) for place, part in enumerate(data))
    return in_order(data, columns.get(0))
