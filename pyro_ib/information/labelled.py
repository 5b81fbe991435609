"""Tables of counts whose cells have labels: a Series, a DataFrame or a dict."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

Labelled: TypeAlias = pd.Series | pd.DataFrame
MARGIN_NAMES = ("all", "total")
FEW_VALUES = 10
"""So few fractions may be the values of a discrete variable, however rare each is."""


def labelled(table: ArrayLike, name: str) -> Labelled | None:
    """Return a checked table without its margins, or ``None`` if it has no labels."""
    if isinstance(table, Mapping):
        table = pd.Series(dict(table))
    if not isinstance(table, Labelled):
        return None
    for labels in table.axes:
        if not labels.is_unique:
            repeated = labels[labels.duplicated()].tolist()[0]
            raise ValueError(f"{name} has the label {repeated!r} twice; add up its counts first")
    if isinstance(table, pd.DataFrame):
        table = _without_margins(table)
    _refuse_continuous(table, name)
    return table


def as_array(table: Labelled, axes: int | None) -> Labelled | np.ndarray:
    """Give each level of the labels an axis, if that makes ``axes`` of them. Absent cells are 0."""
    if axes == table.ndim or axes != sum(labels.nlevels for labels in table.axes):
        return table
    cells = _cells(table)
    codes = [pd.factorize(level, sort=True, use_na_sentinel=False)[0] for level in _levels(cells.index)]
    array = np.zeros([each.max() + 1 for each in codes])
    array[tuple(codes)] = cells.to_numpy(float, na_value=np.nan)
    return array


def matched(p: ArrayLike, q: ArrayLike) -> tuple[Any, Any]:
    """Return two tables whose cells correspond. An outcome that one does not list counts 0 in it."""
    first, second = labelled(p, "p"), labelled(q, "q")
    if first is None and second is None:
        return p, q
    if first is None or second is None:
        table, plain = (first, q) if second is None else (second, p)
        assert table is not None
        in_order = all(labels.is_monotonic_increasing for labels in table.axes)
        if not in_order and np.ptp(np.asarray(plain)) > 0:
            raise ValueError(
                "only one of p and q has labels, and they are not sorted; give the other labels too, "
                "or pass .to_numpy() to match them by position"
            )
        return (table, q) if second is None else (p, table)

    first, second = _cells(first), _cells(second)
    if first.index.nlevels != second.index.nlevels:
        raise ValueError(
            f"p and q must be over the same variables, not {first.index.nlevels} and {second.index.nlevels}"
        )
    names = first.index.names
    if len(set(names)) == len(names) > 1 and set(names) == set(second.index.names):
        second = second.reorder_levels(names)
    outcomes = first.index.append(second.index).unique()
    return first.reindex(outcomes, fill_value=0).to_numpy(), second.reindex(outcomes, fill_value=0).to_numpy()


def _cells(table: Labelled) -> pd.Series:
    """Return a row for each cell, under the labels of all its axes."""
    if isinstance(table, pd.Series):
        return table
    rows, columns = np.indices(table.shape).reshape(2, -1)
    labels = [*_levels(table.index[rows]), *_levels(table.columns[columns])]
    return pd.Series(table.to_numpy().ravel(), pd.MultiIndex.from_arrays(labels))


def _levels(labels: pd.Index) -> list[pd.Index]:
    return [labels.get_level_values(level) for level in range(labels.nlevels)]


def _without_margins(table: pd.DataFrame) -> pd.DataFrame:
    """Drop a last row or column that is named as a total and holds one, as ``crosstab`` can add."""
    if min(table.shape) < 2 or not all(map(pd.api.types.is_numeric_dtype, table.dtypes)):
        return table
    names = [labels.get_level_values(0)[-1] for labels in table.axes]
    counts = table.to_numpy(float, na_value=np.nan)
    totals = [np.allclose(each[:-1].sum(0), each[-1], rtol=1e-9, atol=0) for each in (counts, counts.T)]
    both = all(totals) and min(table.shape) > 2 and isinstance(names[0], str) and names[0] == names[1]
    row, column = (
        total and (both or str(name).lower() in MARGIN_NAMES)
        for name, total in zip(names, totals, strict=True)
    )
    return table.iloc[: -1 if row else None, : -1 if column else None]


def _refuse_continuous(table: Labelled, name: str) -> None:
    """Refuse the counts of samples of a continuous variable, whose entropy is only log N."""
    fractional = [
        place
        for place, level in enumerate(level for labels in table.axes for level in _levels(labels))
        if level.dtype.kind == "f" and (level.dropna() % 1 != 0).any()
    ]
    for place in fractional:
        counts = _cells(table).groupby(level=place).sum()
        if len(counts) > FEW_VALUES and (counts == 1).sum() > counts.sum() / 4:
            raise ValueError(
                f"{name} counts a continuous variable, many of whose {len(counts):,} values occur once; "
                "put it into bins first, as by pd.qcut"
            )
