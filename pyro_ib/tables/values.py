"""Numbers and dates as features. They are centred and scaled in float64."""

from typing import Any

import numpy as np

from pyro_ib.tables.cells import Column
from pyro_ib.tables.words import NAMED_AS_ID

WILD = 6
"""How many times farther from the median than nearly all others a value must be to count as an outlier."""
BLOCK = 2**15


def learn_values(
    column: Column, values: np.ndarray, rows: np.ndarray, kind: str, bins: int, centre: bool, robust: bool
) -> Any:
    """Return what is learnt of a column, or why it is left out."""
    name, known = str(column.name), rows[~np.isnan(values[rows])]
    seen, has_blanks = values[known], len(known) < len(rows)
    if not len(seen) or (seen.min() == seen.max() and not has_blanks):
        return "constant"
    if kind == "number" and len(values) >= 10 and (values % 1 == 0).all():
        counting = (
            len(values) > 30 and (np.diff(values) == 1).all() and values[0] in (0, 1) and name.isdigit()
        )
        if counting or (NAMED_AS_ID.search(name) and len(np.unique(values)) > 0.95 * len(values)):
            return "an id"
    fill = float(np.median(seen))
    if robust and (wild := _wild(distances := np.abs(seen - fill))).any():
        column.notices.append(
            f"column {name!r} is scaled without its outliers, {wild.sum():,} in all; "
            f"{column.at(int(known[distances.argmax()]))}"
        )
        seen = seen[~wild]
    parts = {part: [0.0, 2.0] for part in _parts(seen[:1], kind)}
    if np.mean(seen == 0) > 0.5 and not (centre and np.mean(seen == 0) < 0.9):
        parts["value"] = [0.0, float(np.abs(seen).max()) or 1.0]  # Counts and flags stay sparse.
    else:
        parts["value"] = [float(seen.mean()), float(seen.std()) or 1.0]
    edges = (
        np.unique(np.quantile(seen, np.linspace(0, 1, bins + 1), method="nearest")).tolist()
        if bins > 3
        else []
    )
    edges = edges if len(edges) > 2 else []
    width = len(parts) + max(len(edges) - 1, 0) + has_blanks
    return {"kind": kind, "width": width, "parts": parts, "edges": edges, "fill": fill, "blanks": has_blanks}


def from_values(values: np.ndarray, learnt: dict[str, Any], out: np.ndarray) -> None:
    """Fill ``out``, a block of rows at a time."""
    edges = np.array(learnt["edges"], float)
    for start in range(0, len(values), BLOCK):
        blank = np.isnan(some := values[start : start + BLOCK])
        some = np.where(blank, learnt["fill"], some)
        parts = _parts(some, learnt["kind"])
        scaled = np.stack([(parts[part] - loc) / scale for part, (loc, scale) in learnt["parts"].items()], 1)
        # Beyond four deviations a value grows only by its logarithm, so that an outlier stays tame.
        scaled = scaled.clip(-4, 4) + np.sign(scaled) * np.log1p((np.abs(scaled) - 4).clip(0))
        ramps = ((some[:, None] - edges[:-1]) / np.diff(edges)).clip(0, 1) - 0.5
        out[start : start + BLOCK] = np.concatenate([scaled, ramps, blank[:, None][:, : learnt["blanks"]]], 1)


def _wild(distances: np.ndarray) -> np.ndarray:
    """Values at the median are not counted, so that a column of mostly zeros keeps its others."""
    apart = np.sort(distances[distances > 0])
    if len(apart) < 3:
        return np.zeros(len(distances), bool)
    return distances > WILD * apart[-1 - max(len(apart) // 50, 1 + (len(apart) > 20))]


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
