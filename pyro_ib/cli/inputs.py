"""From the user's files to arrays, for a fit."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_ib.cli.layout import Layout
from pyro_ib.cli.options import Job
from pyro_ib.tables.features import Features, file_style
from pyro_ib.tables.files import Cells, open_table
from pyro_ib.tables.spelling import shown
from pyro_ib.tables.style import Style
from pyro_ib.tables.targets import read_target

LEAST_ROWS = 20


def say(*lines: str) -> None:
    for line in lines:
        print(line, flush=True)


class Source:
    """A table that is being fitted, with the roles of its columns.

    ``table.cells[name]`` is a column as it was written.

    Args:
        named: Whether the rows have ids even without ``--id``: in pandas' named index, or the first column.
        optional: Whether the columns that the job names may be in another table instead.
        blank_rows: Whether rows with nothing in them are kept.

    Attributes:
        aside: The columns that are no features. A task may add to it before ``learn``.
    """

    def __init__(
        self,
        job: Job,
        path: Path | None,
        *,
        named: bool = False,
        optional: bool = False,
        blank_rows: bool = False,
    ) -> None:
        assert path is not None
        wanted = [
            name
            for name in (
                job.target,
                job.id,
                job.smiles,
                job.forget,
                *(job.drop or []),
                *(job.categorical or []),
            )
            if name
        ]
        self.table = table = open_table(path, job.dialect(), wanted)
        self.job, self.optional, self.notices = job, optional, table.notices
        first = next((name for name in table.index if not name.startswith(("__", "row name"))), "0")
        self.target, self.id = self.find(job.target), self.find(job.id or (first if named else None))
        self.categorical = {self.find(name) or "" for name in job.categorical or []}
        if self.target is not None and self.target == self.id:
            raise ValueError(f"column {self.id!r} cannot be both the target and the id; give --id")
        self.aside = {self.target, self.id, *map(self.find, job.drop or [])}
        if index := [name for name in table.index if name not in self.aside | self.categorical]:
            self.notices.append(f"left out as the rows' index: {shown(*index)}")
            self.aside.update(index)
        table.load(blank_rows)

    def __len__(self) -> int:
        return len(self.table.cells)

    def find(self, name: str | None) -> str | None:
        """Return the column that a name or a position means."""
        try:
            return None if name is None else self.table.column(name)
        except ValueError as error:
            if self.optional:
                return None
            raise ValueError("; ".join([str(error), *self.notices])) from None

    @property
    def inputs(self) -> Cells:
        return self.table.cells.only(name for name in self.table.columns if name not in self.aside)

    @cached_property
    def style(self) -> Style:
        """How the file spells its values. The target has a say, unless it is known to be classes."""
        target = [self.target] if self.target and self.job.task in (None, "regression") else []
        cells = self.table.cells.only(self.inputs.columns + target)
        return file_style(cells, self.job.style(self.table.separator), self.categorical)

    def keep(self, rows: np.ndarray) -> None:
        """Go on with these rows alone, in this order."""
        self.table.cells = self.table.cells.take(rows)

    def labels(self, task: str | None) -> tuple[np.ndarray, list[str] | None]:
        assert self.target is not None
        return read_target(self.table.cells[self.target], task, self.style, self.notices)

    def settle(self, rows: np.ndarray, steps: bool = False) -> None:
        """Fit the preprocessing on some rows."""
        self.features = Features.learn(
            self.inputs,
            rows,
            self.style,
            self.categorical,
            steps=steps,
            early=self.job.early,
            notices=self.notices,
        )

    def learn(
        self, rows: np.ndarray, *, steps: bool = False, needed: bool = True, order: np.ndarray | None = None
    ) -> np.ndarray:
        """Fit the preprocessing on some rows, and return the features of all, or of those in ``order``."""
        self.settle(rows, steps)
        if needed and not self.features.width:
            single = "; it was read as one column, so give --separator" * (len(self.table.columns) == 1)
            raise ValueError(
                f"{self.table.name} has no column to learn from, ids and constants aside{single}"
                + "".join(f"; {notice}" for notice in self.notices if "is mostly" in notice)
            )
        cells = self.inputs if order is None else self.inputs.take(order)
        return self.features.matrix(cells, self.features.as_learnt())

    def names(self) -> np.ndarray:
        """Return the user's id of each row, or its number from 1."""
        return (
            np.arange(1, len(self) + 1)
            if self.id is None
            else self.table.cells[self.id].astype(str).to_numpy()
        )

    def layout(self) -> dict[str, Any]:
        table = self.table
        return asdict(Layout(table.header, table.columns, self.target, self.id, vars(self.features)))


def require_rows(count: int, what: str) -> None:
    if count < LEAST_ROWS:
        raise ValueError(
            f"there are only {count} {what}; at least {LEAST_ROWS} are needed to fit and to score"
        )


def prediction_table(
    predicted: np.ndarray,
    classes: list[str] | None,
    multilabel: bool = False,
    outputs: list[str] | None = None,
) -> pd.DataFrame:
    """Return the means, or the likeliest class or set of labels and then each one's probability."""
    if outputs:
        return pd.DataFrame(
            predicted, columns=["prediction", *(f"prediction_{name}" for name in outputs[1:])]
        )
    if not classes:
        return pd.DataFrame({"prediction": predicted})
    names = np.array(classes, object)
    best = [";".join(names[row > 0.5]) for row in predicted] if multilabel else names[predicted.argmax(1)]
    columns = {f"probability_{name}": each for name, each in zip(classes, predicted.T, strict=True)}
    return pd.DataFrame({"prediction": best, **columns})
