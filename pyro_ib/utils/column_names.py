"""A DataFrame's columns, which are matched with the fitted ones by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd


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
    given = {_folded(name): name for name in part.columns}
    fitted = {_folded(name): name for name in names}
    if given.keys() == fitted.keys() and len(fitted) == len(names) == part.shape[1]:
        return part[[given[key] for key in fitted]]
    lacking = [name for name in names if name not in part]
    extra = [name for name in part if name not in names]
    raise ValueError(
        f"the columns are not those that were fitted: {lacking[:5]} are missing and {extra[:5]} are new; "
        "rename them, or pass frame.to_numpy() to go by position"
    )


def _folded(name: object) -> str:
    """Return a column's name without its case and the spaces around it."""
    return str(name).strip().casefold()


def aligned(data: Any, columns: Mapping[int, Sequence[Any]]) -> Any:
    """Return a user's data with each DataFrame ``in_order``."""
    if not columns:
        return data
    if isinstance(data, tuple | list):
        return tuple(in_order(part, columns.get(place)) for place, part in enumerate(data))
    return in_order(data, columns.get(0))
