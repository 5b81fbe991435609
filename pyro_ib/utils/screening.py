"""Looks over a user's training data for what would ruin a fit without a sound."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_ib.utils import checks
from pyro_ib.utils.inputs import spaced

FAR = 25
"""A cell is outlying at this many times the distance from the median within which 95% of its column lies."""
JUDGED, FEW = 2000, 5
"""The rows that a column's spread is read from, and the fewest cells off its median that can show one."""
WILD_GAP = 20
"""A target is wild at this many times the distance from the median of the furthest usual one."""
FEWEST_USUAL = 10
"""Fewer targets off their median do not show what is usual."""


class OutlierWarning(UserWarning):
    """A few cells lie so far from the rest that they would set a column's scale."""


def outlying(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return which columns of [rows, columns] have outlying cells, and the ends of what is not outlying."""
    some = spaced(x, JUDGED).cpu().double()
    centre = some.nanmedian(0).values
    distances = (some - centre).abs().nan_to_num(0).sort(0).values
    counts = (distances > 0).sum(0)
    spread = distances.gather(0, (len(some) - 2 - counts // 20).clamp(min=0)[None])[0]
    # A column that is nearly constant is judged by the widest of the others, and a flag is never outlying.
    widest = spread[counts >= FEW].max() if (counts >= FEW).any() else torch.inf
    reach = torch.maximum(
        FAR * spread.where(counts >= FEW, widest), ((counts < FEW) & (centre == 0)).double()
    )
    low, high = (centre - reach).to(x), (centre + reach).to(x)
    return ((x < low) | (x > high)).any(0), low, high


def tamed(x: Tensor, name: str, remedy: bool = True, owners: Tensor | None = None) -> Tensor:
    """Name the rows of outlying cells and, as a ``remedy``, bring lone ones in to their column's range.

    Args:
        owners: For nodes or edges laid end to end, each one's graph, which is named too.
    """
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided):
        return x
    if x.is_meta or not x.numel():
        return x
    flat = x.detach().reshape(len(x), -1)
    flat = flat if x.ndim <= 2 else flat.abs().amax(1, keepdim=True)
    columns, low, high = outlying(flat)
    if not columns.any():
        return x
    cells = flat[:, columns]
    far = (cells < low[columns]) | (cells > high[columns])
    rows, first = far.any(1).nonzero()[:, 0].tolist(), far.nonzero()[0]
    column = f", {int(columns.nonzero()[first[1]])}" if x.ndim == 2 else ""
    others = f", as are cells in rows {', '.join(map(str, rows[1:6]))}{', ...' * (len(rows) > 6)}" * (
        len(rows) > 1
    )
    where = f"in row {rows[0]}" if owners is None else f"in graph {int(owners[rows[0]])}"
    # More than a few such cells are a real part of the column, which predictions will meet again.
    lone = far.sum(0) <= max(2, len(x) // 1000)
    remedy = remedy and bool(lone.any())
    outcome = "the fit takes the nearest usual value for a lone one" if remedy else "it may harm the fit"
    warnings.warn(
        f"{name}[{rows[0]}{column}], {where}, is {cells[*first].item():g}, "
        f"far from all else{others}; {outcome}. Correct it, or take the column's logarithm if it is real",
        OutlierWarning,
        stacklevel=6,
    )
    if not remedy:
        return x
    usual = cells.where(~far, cells.nanmedian(0).values)
    least, most = usual.nan_to_num(torch.inf).amin(0), usual.nan_to_num(-torch.inf).amax(0)
    if x.ndim > 2:
        return x.clamp(-most.item(), most.item())
    found = flat.clone()
    found[:, columns] = cells.clamp(least, most).where(lone, cells)
    return found.view_as(x)


@contextmanager
def of_a_loader() -> Iterator[None]:
    """Reword a warning: a loader's batches are not changed, and its rows have no numbers of their own."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", OutlierWarning)
        try:
            yield
            return
        except OutlierWarning as found:
            cell = str(found).partition(";")[0]
    message = f"in the order of one pass over the DataLoader, {cell}; it may harm the fit, so correct it"
    warnings.warn(message, OutlierWarning, stacklevel=4)


def tamed_graph(data: Any, dtype: torch.dtype) -> Any:
    """Return a graph, or a copy whose outlying features are brought in."""
    changed = {}
    for name in ("x", "edge_attr"):
        given = getattr(data, name, None)
        if isinstance(given, Tensor | np.ndarray) and len(values := checks.tensor(name, given)) > 1:
            checks.narrowed(name, values, dtype)
            if (found := tamed(values, name)) is not values:
                changed[name] = found
    data = copy.copy(data) if changed else data
    for name, values in changed.items():
        setattr(data, name, values)
    return data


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
