"""Which rows are trained on, which choose the epoch, and which are scored.

``inference.splits`` makes the split. This module tells it what the options and the columns say of the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pyro_ib.cli.inputs import Source
from pyro_ib.cli.options import Job
from pyro_ib.cli.table_options import flag
from pyro_ib.inference.splits import Split, split_rows
from pyro_ib.information.units import Units, joined, units_of
from pyro_ib.tables.spelling import shown

VALIDATION = 0.15
"""The share that chooses the epoch, of the rows that are not tested."""
SHOWN = 1000
"""The most held-out items in the posterior, the pictures and the costlier scores."""
PART_NAMES = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
    "": "unused",
}
"""The part that each cell of ``--split-column`` means."""
MOST_DATE_COLUMNS = 3


@dataclass(frozen=True)
class Parts:
    """The positions of the rows in each part. A row without a label, or in a gap in time, is in none.

    Attributes:
        kind: ``rows``, ``copies``, ``groups`` or ``blocks`` for what was kept together, or else ``given``.
        reason: How the rows were split, and why.
        dependence: How all the rows of the table depend on each other, if they do.
    """

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    kind: str = "rows"
    reason: str = ""
    dependence: Units | None = None

    def named(self) -> dict[str, np.ndarray]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    def sizes(self, item: str) -> str:
        train, validation, test = map(len, self.named().values())
        return f"{train:,} {item}s to train on, {validation:,} to validate, {test:,} to test"

    def shown(self) -> np.ndarray:
        """Return the test rows that the posterior and the pictures hold."""
        chosen = np.random.default_rng(0).permutation(len(self.test))[:SHOWN]
        return self.test[np.sort(chosen)]

    def units(self, rows: np.ndarray) -> np.ndarray:
        """Return a number for each of these rows, shared by those that a standard error counts as one."""
        if self.dependence is None:
            return np.arange(len(rows))
        return self.dependence.take(rows).labels.numpy()


@dataclass(frozen=True)
class _Rows:
    """The labelled rows as the splitter is told of them, in time order if they have one.

    Attributes:
        places: Each row's position in the table.
        values: The inputs by which rows are compared.
        groups: A number shared by the rows that must stay on one side.
        ordered: As ``split_rows`` takes it.
        clues: Sentences that say which columns settled those two.
    """

    places: np.ndarray
    values: pd.DataFrame
    y: np.ndarray
    groups: np.ndarray | None = None
    ordered: bool | None = None
    clues: tuple[str, ...] = ()

    @property
    def data(self) -> tuple[pd.DataFrame, np.ndarray]:
        return self.values, self.y

    def take(self, rows: np.ndarray) -> "_Rows":
        groups = None if self.groups is None else pd.factorize(self.groups[rows])[0]
        values = self.values.iloc[rows]
        return replace(self, places=self.places[rows], values=values, y=self.y[rows], groups=groups)

    def grouped(self, labels: np.ndarray, clue: str) -> "_Rows":
        """Also keep together the rows that share one of the table's ``labels``."""
        groups = pd.factorize(labels[self.places])[0]
        if self.groups is not None:
            groups = joined(self.groups, groups)
        return replace(self, groups=groups, clues=(*self.clues, clue))

    def in_order_of(self, times: np.ndarray, column: str) -> "_Rows":
        """Sort by a time for each of these rows."""
        rows = self.take(np.argsort(times, kind="stable"))
        return replace(rows, ordered=True, clues=(*self.clues, f"The time is {shown(column)}."))

    def follow_neighbors(self) -> bool:
        """Whether the rows, or the groups' first rows, depend on their neighbours all down the table."""
        firsts = self if self.groups is None else self.take(np.unique(self.groups, return_index=True)[1])
        units = units_of(firsts.data)
        return units.kind == "blocks" and (units.runs is None or not units.runs.any())

    def split(self, validation: float, test: float, seed: int) -> Split:
        classes = self.y if self.y.dtype.kind == "i" else None
        return split_rows(
            self.data, validation, test, groups=self.groups, ordered=self.ordered, classes=classes, seed=seed
        )


def labelled(y: np.ndarray) -> np.ndarray:
    """Return which rows have a class, or at least one number."""
    return y >= 0 if y.dtype.kind == "i" else ~np.isnan(y).reshape(len(y), -1).all(1)


def divide(
    job: Job,
    y: np.ndarray,
    item: str,
    validation: float = VALIDATION,
    *,
    sources: Sequence[Source] = (),
    compare: bool = False,
    together: dict[str, np.ndarray] | None = None,
) -> Parts:
    """Split the labelled rows, as the job's options ask.

    Args:
        job: Its ``group`` and ``split_column`` are set aside in the sources, so call this before ``learn``.
        y: Each row's class, number or numbers.
        item: What a row is called.
        validation: The share that chooses the epoch, of the rows that are not tested.
        sources: The tables, row for row, in which the job's columns are looked for.
        compare: Whether their other columns are all that the model reads, and so show copies and time order.
        together: Further labels for each row, by a name such as ``"scaffold"``. No label is parted.
    """
    columns = _SplitColumns(job, sources)
    places = np.flatnonzero(labelled(y))
    values = _values(sources) if compare else pd.DataFrame({"row": np.arange(len(y))})
    rows = _Rows(np.arange(len(y)), values, y, ordered=None if compare else False).take(places)

    for name, labels in (together or {}).items():
        if pd.Index(labels[places]).has_duplicates:
            rows = rows.grouped(labels, f"A group is the {item}s with the same {name}.")
    if job.time is not None:
        rows = columns.by_time(rows)
    else:
        rows = columns.by_group(columns.by_id(rows))
        if compare and job.group is None:
            rows = _in_own_time_order(rows)

    if job.split_column is None:
        split = rows.split(validation * (1 - job.test_share), job.test_share, job.split_seed)
        train, held_out, test = (
            rows.places[side.numpy()] for side in (split.training, split.validation, split.test)
        )
        reason = " ".join([split.reason, *rows.clues])
        parts = Parts(train, held_out, test, split.kind, reason, _by_place(split.units, rows.places, len(y)))
    else:
        parts = _given(rows, columns.parts(rows.places), job, validation, len(y))
    _require_enough(parts, y, item)
    return parts


def _values(sources: Sequence[Source]) -> pd.DataFrame:
    return pd.concat([source.values() for source in sources], axis=1)


class _SplitColumns:
    """The columns that ``--id``, ``--group``, ``--time`` and ``--split-column`` name."""

    def __init__(self, job: Job, sources: Sequence[Source]) -> None:
        self.job = job
        self.sources = sources
        for option in ("group", "split_column"):
            if getattr(job, option) is not None:
                self._find(option)
                for source in sources:
                    source.aside.add(source.find(getattr(job, option)))

    def _find(self, option: str) -> tuple[Source, str]:
        name = getattr(self.job, option)
        if not self.sources:
            raise ValueError(f"{flag(option)} names a column, and this input is no table")
        source = next((each for each in self.sources if each.find(name)), self.sources[0])
        column = source.require(name)
        if column == source.target:
            raise ValueError(f"{flag(option)} {column} names the target")
        return source, column

    def by_id(self, rows: _Rows) -> _Rows:
        """Keep together the rows with the same id. A blank is no id."""
        if self.job.id is None or not self.sources:
            return rows
        source = self.sources[0]
        column = source.require(self.job.id)
        ids = source.groups(column)
        ids = np.where(ids < 0, -1 - np.arange(len(ids)), ids)
        if not pd.Index(ids[rows.places]).has_duplicates:
            return rows
        return rows.grouped(ids, f"A group is the rows with the same id in {shown(column)}.")

    def by_group(self, rows: _Rows) -> _Rows:
        if self.job.group is None:
            return rows
        source, column = self._find("group")
        groups = source.groups(column)
        _refuse_blank(groups < 0, rows.places, column, "group")
        return rows.grouped(groups, f"A group is the rows with the same {shown(column)}.")

    def by_time(self, rows: _Rows) -> _Rows:
        """Sort the rows, and keep together those of one moment. An id may then recur later in time."""
        source, column = self._find("time")
        times = source.times(column)
        _refuse_blank(np.isnan(times), rows.places, column, "time")
        if pd.Index(times[rows.places]).has_duplicates:
            rows = rows.grouped(times, "Rows with the same time stay together.")
        if self.by_id(rows) is not rows:
            clue = "An id may be on both sides, so the scores are for later rows, and not for new ids."
            rows = replace(rows, clues=(*rows.clues, clue))
        return rows.in_order_of(times[rows.places], column)

    def parts(self, places: np.ndarray) -> np.ndarray:
        """Return the part that the user gave to each of these rows."""
        source, column = self._find("split_column")
        cells = source.column(column).iloc[places].astype("string").fillna("")
        parts = cells.str.strip().str.lower().map(PART_NAMES)
        if parts.isna().any():
            row = parts.isna().to_numpy().argmax()
            raise ValueError(
                f"--split-column {column} must hold train, validation, test or a blank, "
                f"but data row {places[row] + 1} has {shown(cells.iloc[row])}"
            )
        return parts.to_numpy(object)


def _refuse_blank(blank: np.ndarray, places: np.ndarray, column: str, option: str) -> None:
    if blank[places].any():
        row = places[blank[places].argmax()] + 1
        raise ValueError(
            f"data row {row} is blank in {shown(column)}; --{option} needs a {option} for each row"
        )


def _in_own_time_order(rows: _Rows) -> _Rows:
    """Sort by a column of dates, if the table is listed by it or if rows that are close in it are alike."""
    dates = rows.values.select_dtypes("datetime").iloc[:, :MOST_DATE_COLUMNS]
    for name, column in dates.items():
        known = column.dropna()
        by_date = rows.in_order_of(column.ffill().bfill().to_numpy(), str(name))
        if known.is_monotonic_increasing or known.is_monotonic_decreasing or by_date.follow_neighbors():
            return by_date
    if rows.groups is not None and rows.follow_neighbors():
        return replace(rows, ordered=True)
    return rows


def _given(rows: _Rows, part: np.ndarray, job: Job, validation: float, table_rows: int) -> Parts:
    """Return the user's own split. If it has no validation rows, they come from its training rows."""
    column = shown(job.split_column)
    for name in ("train", "test"):
        if name not in part:
            raise ValueError(f"--split-column {column} marks no labelled row as {name}")
    train, held_out, test = (rows.places[part == name] for name in ("train", "validation", "test"))
    reason = f"The split is the one in {column}."
    if not len(held_out):
        split = rows.take(np.flatnonzero(part == "train")).split(validation, 0.0, job.split_seed)
        train, held_out = train[split.training.numpy()], train[split.validation.numpy()]
        reason += f" The validation rows come from its training rows. {split.reason}"

    units = units_of(rows.data, rows.groups, rows.ordered)
    leaked = np.isin(units.together[part == "test"], units.together[part == "train"]).sum()
    if leaked:
        reason += f" {leaked:,} of its test rows have a copy or an id among its training rows."
    return Parts(train, held_out, test, "given", reason, _by_place(units, rows.places, table_rows))


def _by_place(units: Units, places: np.ndarray, table_rows: int) -> Units:
    """Return the units of the labelled rows, indexed by their positions in the table."""
    together = np.full(table_rows, -1)
    together[places] = units.together
    return Units(units.kind, together, units.reach)


def _require_enough(parts: Parts, y: np.ndarray, item: str) -> None:
    if min(map(len, parts.named().values())) < 2:
        raise ValueError(f"the split leaves too few: {parts.sizes(item)}; give more, or another --test-share")
    if y.dtype.kind == "i" and y.max() > 0 and len(np.unique(y[parts.train])) < 2:
        raise ValueError(f"the {item}s to train on are all of one class; give another split. {parts.reason}")
