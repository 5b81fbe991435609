"""From files to arrays, the same way when a model is fitted and when it is used."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from pyro_ib.cli.options import Job
from pyro_ib.data.cells import Column, Style, key, style_of
from pyro_ib.data.features import Features
from pyro_ib.data.files import Table, matching, read_table
from pyro_ib.data.targets import read_target

LEAST_ROWS = 20


def say(*lines: str) -> None:
    for line in lines:
        print(line, flush=True)


def given_style(job: Job) -> Style:
    return Style(job.decimal, None if job.dates is None else job.dates == "dmy")


class Source:
    """A table that is being fitted, with the roles of its columns.

    Args:
        optional: Whether the columns that the job names may be in another table instead.
    """

    def __init__(
        self, job: Job, path: Path | None, default_id: str | None = None, optional: bool = False
    ) -> None:
        assert path is not None
        wanted = [name for name in (job.target, job.id, *(job.drop or []), *(job.categorical or [])) if name]
        self.table = read_table(
            path, job.separator, job.header, [n for n in wanted if not n.lstrip("-").isdigit()]
        )
        self.job, self.optional = job, optional
        self.target, self.id = self._find(job.target), self._find(job.id or default_id)
        self.categorical = [self._find(name) or "" for name in job.categorical or []]
        if self.target is not None and self.target == self.id:
            raise ValueError(f"column {self.id!r} cannot be both the target and the id; give --id")
        aside = {self.target, self.id, *map(self._find, job.drop or [])}
        self.inputs = self.table.cells[[name for name in self.table.cells if name not in aside]]
        self.notices = self.table.notices

    def __len__(self) -> int:
        return len(self.table.cells)

    def _find(self, name: str | None) -> str | None:
        try:
            return None if name is None else self.table.column(name)
        except ValueError:
            if self.optional:
                return None
            raise

    def labels(self, task: str | None) -> tuple[np.ndarray, list[str] | None]:
        cells, style = self.table.cells[self.target], given_style(self.job)
        if style.decimal is None and any(
            isinstance(cell, str) and ("," in cell or "." in cell) for cell in cells
        ):
            style = style_of(
                [Column(each) for _, each in self.inputs.items() if each.name not in self.categorical], style
            )
        return read_target(cells, task, style)

    def learn(self, rows: np.ndarray, *, steps: bool = False, needed: bool = True) -> np.ndarray:
        """Fit the preprocessing on some rows, and return the features of all."""
        self.features = Features.learn(
            self.inputs, rows, given_style(self.job), self.categorical, steps=steps
        )
        self.notices += self.features.notices()
        if needed and not self.features.width:
            single = "; it was read as one column, so give --separator" * (self.table.cells.shape[1] == 1)
            raise ValueError(
                f"{self.table.name} has no column to learn from, ids and constants aside{single}"
            )
        return self.features(self.inputs, Style(**self.features.style))

    def names(self) -> np.ndarray:
        """Return the user's id of each row, or its number from 1."""
        return (
            np.arange(1, len(self) + 1)
            if self.id is None
            else self.table.cells[self.id].astype(str).to_numpy()
        )

    def layout(self) -> dict[str, Any]:
        columns = list(self.table.cells)
        return asdict(Layout(self.table.header, columns, self.target, self.id, asdict(self.features)))


@dataclass
class Layout:
    """What is saved about a fitted table."""

    header: bool
    columns: list[str]
    target: str | None
    id: str | None
    features: dict[str, Any]

    def read(self, job: Job, path: Path) -> tuple[Table, np.ndarray]:
        """Return a new table with the fitted one's column names, and its features."""
        known = {key(name) for name in self.columns} if self.header else set()
        named = {name for name in known if not name.isdigit()}
        header = (
            job.header if job.header is not None or (self.header and not named) else None if named else False
        )
        table = read_table(path, job.separator, header, named)
        if not (self.header and table.header):
            if self.header and job.header is None:
                raise ValueError(
                    f"{table.name} has no header; give --no-header if its columns are in the fitted order"
                )
            fitting = [
                each
                for each in (self.columns, [c for c in self.columns if c != self.target])
                if len(each) == table.cells.shape[1]
            ]
            if not fitting:
                raise ValueError(
                    f"{table.name} has {table.cells.shape[1]} columns, "
                    f"but the fitted table had {len(self.columns)}"
                )
            table.cells.columns = fitting[0]
        say(*(notice for notice in table.notices if "no header" not in notice))
        return table, Features(**self.features)(table.cells, given_style(job), table.name)

    def id_column(self, table: Table) -> str:
        assert self.id is not None
        return matching(self.id, table.cells.columns, table.name)


def graph(x: np.ndarray, edges: np.ndarray, directed: bool) -> Data:
    links = torch.tensor(edges)
    features = torch.from_numpy(x) if x.shape[1] else None
    return Data(features, links if directed else to_undirected(links, num_nodes=len(x)), num_nodes=len(x))


def require_rows(count: int, what: str) -> None:
    if count < LEAST_ROWS:
        raise ValueError(
            f"there are only {count} {what}; at least {LEAST_ROWS} are needed to fit and to score"
        )


def prediction_table(
    predicted: np.ndarray, classes: list[str] | None, multilabel: bool = False
) -> pd.DataFrame:
    """Return the means, or the likeliest class or set of labels and then each one's probability."""
    if not classes:
        return pd.DataFrame({"prediction": predicted})
    names = np.array(classes, object)
    best = [";".join(names[row > 0.5]) for row in predicted] if multilabel else names[predicted.argmax(1)]
    columns = {f"probability_{name}": each for name, each in zip(classes, predicted.T, strict=True)}
    return pd.DataFrame({"prediction": best, **columns})
