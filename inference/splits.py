"""The one way in which rows are held out: so that nothing in the training rows gives them away."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_ib.information.units import UnitKind, Units, group_numbers, units_of
from pyro_ib.utils import checks

LONGEST_GAP = 0.05
"""The largest share of the rows that a gap takes."""


@dataclass(frozen=True)
class Split:
    """The numbers of the rows on each side. Rows in a gap are on none.

    Attributes:
        training: The rows to train on.
        validation: The rows that choose an epoch or a β.
        test: The rows that choose nothing.
        units: How all the rows depend on each other. ``units.take(rows).labels`` counts a standard error.
        reason: A sentence that says how the rows were split, and why.
    """

    training: Tensor
    validation: Tensor
    test: Tensor
    units: Units
    reason: str

    @property
    def kind(self) -> UnitKind:
        """What was kept together."""
        return self.units.kind


def split_rows(
    data: object,
    validation: float,
    test: float = 0.0,
    *,
    groups: object = None,
    ordered: bool | None = None,
    classes: object = None,
    seed: int | None = None,
) -> Split:
    """Hold out shares of the rows.

    Copies of a row stay on one side, and so do the rows of a group. Rows in time order are held out from the
    end, after a gap. Any others are drawn at random.

    Args:
        data: The input, or a tuple of the input, the target and any further arguments. Each is a tensor, an
            array, a sparse matrix, a DataFrame, a dict of those, or ragged rows.
        validation: The share of all rows to validate on. It may be 0 if ``test`` is not.
        test: The share of all rows to test on.
        groups: A label of any type for each row.
        ordered: Whether the rows are in time order. If neither this nor ``groups`` is given, it is whether
            they depend on their neighbours.
        classes: A label for each row. A random split then gives each side its share of every class, and
            leaves some of every class to train on.
        seed: Decides a random split. By default torch's global stream does.
    """
    shares = {
        "test": checks.number("test", test, below=1),
        "validation": checks.number("validation", validation, positive=not test, below=1),
    }
    units = units_of(data, groups, ordered)
    rows = len(units.together)
    generator = None if seed is None else torch.Generator().manual_seed(checks.count("seed", seed, least=0))
    shuffled = torch.randperm(rows, generator=generator, device="cpu").numpy()

    if units.kind == "blocks":
        sides, gap = _from_the_end(units, shares)
    else:
        strata = None if classes is None else group_numbers(classes, rows)
        sides, gap = _at_random(units, shares, shuffled, strata), 0
    if not all(len(sides[name]) for name in ("training", *filter(shares.get, shares))):
        raise ValueError(_too_few(units, shares))
    training, held_out, tested = (
        torch.from_numpy(sides[name]) for name in ("training", "validation", "test")
    )
    return Split(training, held_out, tested, units, _reason(units, gap, declared=bool(ordered)))


def _at_random(
    units: Units, shares: dict[str, float], shuffled: np.ndarray, strata: np.ndarray | None
) -> dict[str, np.ndarray]:
    # Units queue in the order in which their first rows were drawn, which does not favour large ones.
    first_rows = np.unique(units.together, return_index=True)[1]
    queue = np.argsort(np.argsort(shuffled)[first_rows])
    sizes = np.bincount(units.together)
    if strata is not None:
        queue = _interleaved(queue, sizes, strata[first_rows])

    sides = {}
    for place, (name, share) in enumerate(shares.items()):
        later_sides = 1 + sum(each > 0 for each in list(shares.values())[place + 1 :])
        count = min(
            _units_for(math.ceil(share * len(shuffled)), sizes[queue]), max(len(queue) - later_sides, 0)
        )
        if units.kind == "rows":
            count = math.ceil(share * len(shuffled))
        sides[name], queue = queue[:count], queue[count:]
    sides["training"] = queue
    return {name: shuffled[np.isin(units.together[shuffled], taken)] for name, taken in sides.items()}


def _interleaved(queue: np.ndarray, sizes: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Reorder the units so that any first part has its share of each class, but none's last unit."""
    progress = np.empty(len(queue))
    for stratum in np.unique(strata):
        members = queue[strata[queue] == stratum]
        progress[members] = (sizes[members].cumsum() - sizes[members] / 2) / sizes[members].sum()
        progress[members[-1]] += 1
    return queue[np.argsort(progress[queue], kind="stable")]


def _from_the_end(units: Units, shares: dict[str, float]) -> tuple[dict[str, np.ndarray], int]:
    """Return the sides, and the longest gap. A table that is sorted by class gives the end of each class."""
    first_rows = np.unique(units.together, return_index=True)[1]
    runs = np.zeros(len(first_rows), int) if units.runs is None else units.runs[first_rows]
    sizes = np.bincount(units.together)
    taken: dict[str, list[int]] = {name: [] for name in (*shares, "training")}
    longest_gap = 0
    for run in np.unique(runs):
        queue = np.flatnonzero(runs == run)[::-1]
        rows = sizes[queue].sum()
        gap = min(units.reach, int(LONGEST_GAP * len(queue)))
        longest_gap = max(longest_gap, gap)
        for name in filter(shares.get, shares):
            count = _units_for(math.ceil(shares[name] * rows), sizes[queue])
            if count + gap < len(queue):
                taken[name].extend(queue[:count])
                queue = queue[count + gap :]
        taken["training"].extend(queue)
    return {name: np.flatnonzero(np.isin(units.together, each)) for name, each in taken.items()}, longest_gap


def _units_for(rows: int, sizes: np.ndarray) -> int:
    """Count the first units that come closest to holding ``rows`` rows; at least one unless that is 0."""
    return int(np.abs(sizes.cumsum() - rows).argmin()) + 1 if rows and len(sizes) else 0


def _too_few(units: Units, shares: dict[str, float]) -> str:
    asked = " and ".join(f"{name}={share}" for name, share in reversed(shares.items()) if share)
    count = units.together.max() + 1
    if count == len(units.together):
        return f"{asked} leaves none of the {count} rows to train on"
    what = "distinct rows" if units.kind == "copies" else "groups"
    return f"{asked} needs more {what} than {count}, since each stays on one side"


def _reason(units: Units, gap: int, declared: bool) -> str:
    rows, count = len(units.together), units.together.max() + 1
    if units.kind == "rows":
        return (
            "Rows were held out at random, since none is a copy and they do not depend on their neighbours."
        )
    if units.kind == "copies":
        return f"Rows were held out at random with their copies, since only {count:,} of {rows:,} differ."
    if units.kind == "groups":
        return f"Whole groups were held out at random, out of {count:,}, since a group's rows may be alike."
    where = " of each class" if units.runs is not None else ""
    why = "they are in time order" if declared else "rows depend on their neighbours"
    return f"The last rows{where} were held out, after a gap of {gap:,}, since {why}."
