"""Checks of a user's targets, for what would ruin a fit without an error."""

import warnings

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
    for output, values in enumerate(y.reshape(len(y), y.shape[1:].numel()).T):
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
