"""What the methods share that predict one column of a table from the others."""

import math
from collections.abc import Iterator
from typing import ClassVar, TypeVar

import numpy as np
import pandas as pd

from pyro_ib.cli.console import say
from pyro_ib.cli.dependence import by_shuffling, dependence_section
from pyro_ib.cli.inputs import Source, require_rows
from pyro_ib.cli.layout import Layout
from pyro_ib.cli.options import TableJob, TableUse
from pyro_ib.cli.page import Section
from pyro_ib.cli.scores import Scores, class_scores, logistic, number_scores, ridge, thinned
from pyro_ib.cli.splitting import divide, labelled
from pyro_ib.cli.tasks.base import Applier, Fit, Result, Saved, Task, with_ids
from pyro_ib.information.bounds import Bounds
from pyro_ib.tables import fitting as tabular
from pyro_ib.tables.features import MOST_ENTRIES
from pyro_ib.tables.fitting import PairT, TablePair
from pyro_ib.tables.spelling import shown

LEVEL = 0.9
SHOWN_CELLS = 2_000_000
"""The posterior and the pictures hold fewer rows of a wide table, whose code may be as wide."""
TableJobT = TypeVar("TableJobT", bound=TableJob)


class TableApplier(Applier[TableUse, TablePair]):
    def __init__(self, pair: TablePair, saved: Saved) -> None:
        super().__init__(pair, saved)
        self.layout = Layout(**saved["tables"][0])
        self.interval_scores: list[float] | None = saved["interval_scores"]
        self.predictions(self.layout.blank_row())

    def tables(self, use: TableUse) -> Iterator[pd.DataFrame]:
        notices: list[str] = []
        for ids, x in self.layout.rows(use, use.table, notices):
            yield with_ids(self.answers(use.command, x), ids)
        say(*notices)

    def predictions(self, x: np.ndarray) -> pd.DataFrame:
        if not self.interval_scores:
            return super().predictions(x)
        low, high = tabular.intervals(self.pair, x, self.interval_scores, LEVEL).T
        return pd.DataFrame({"prediction": (low + high) / 2, "lower_90": low, "upper_90": high})


class TableTask(Task[TableJobT, PairT]):
    applier = TableApplier
    score_names: ClassVar = {"coverage_90": "inside the 90% interval"}
    piecewise_linear = True
    """Whether a number also gets a piecewise-linear encoding."""
    only_classes = False
    y: np.ndarray

    def __init__(self, job: TableJobT) -> None:
        super().__init__(job)
        self.source = source = Source(job, job.table)
        self.name, self.notices = source.name, source.notices
        self.ids, self.id_name = source.names(), source.id
        self.set_aside(source)
        self._read_target()
        self.parts = divide(job, self.y, self.item, sources=[source], compare=True)
        shown_rows = self.parts.shown()
        cells = len(shown_rows) * len(source.inputs.columns)
        self.shown_rows = shown_rows[:: max(math.ceil(cells / SHOWN_CELLS), 1)]

        # The rows are laid out part by part, so that no part is a copy.
        parts = [*self.parts.named().values(), self.shown_rows]
        x = source.learn(self.parts.train, steps=self.piecewise_linear, order=np.concatenate(parts))
        blocks = np.split(x, np.cumsum([len(rows) for rows in parts[:-1]]))
        self.width = x.shape[1]
        self.data, self.validation, self.tested, self.shown = (
            (block, *self.targets(rows)) for block, rows in zip(blocks, parts, strict=True)
        )

        self.settings = tabular.table_settings(self.build(), len(self.parts.train))
        self.baseline_name = "logistic regression" if self.classes else "ridge regression"
        self._residuals: dict[TablePair, list[float] | None] = {}
        kind = f"classification into {len(self.classes)} classes" if self.classes else "regression"
        hint = "" if self.only_classes else " (--task overrides this)"
        self.summary = (
            f"Task: {kind} of {shown(source.target)}{hint}, "
            f"from {len(source.spans)} columns; {self.parts.sizes(self.item)}."
        )

    def _read_target(self) -> None:
        self.y, self.classes = self.source.labels("classification" if self.only_classes else self.job.task)
        known = int(labelled(self.y).sum())
        require_rows(known, "labelled rows")
        if known < len(self.y):
            self.notices.append(f"left out {len(self.y) - known:,} rows whose target is blank")
        if len(self.y) * len(self.classes or ()) > MOST_ENTRIES:
            raise ValueError(f"the rows times the classes are over the limit of {MOST_ENTRIES:,}")

    def set_aside(self, source: Source) -> None:
        """Hook: keep a column out of the features."""

    def targets(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """Hook: return what follows the features of these rows, in the data for ``fit``."""
        return (self.y[rows],)

    def fitted(self, pair: PairT, fit: Fit) -> tuple[PairT, pd.DataFrame]:
        free = self.job.epochs is None and not self.job.beta and not self.has_budget
        found = tabular.fitted(pair, self.data, self.validation, fit, free, self.parts.kind == "blocks")
        self._residuals[found.pair] = found.scores
        return found.pair, found.history

    @property
    def has_budget(self) -> bool:
        """Whether the job holds the rate to a budget. Its control is then fitted in the same single stage."""
        return self.build().max_rate is not None

    def _interval_scores(self, pair: PairT) -> list[float]:
        return self._residuals.get(pair) or tabular.residual_scores(pair, *self.validation[:2])

    def scores(self, pair: PairT) -> Scores:
        x, y = self.tested[:2]
        if self.classes:
            return class_scores(pair.predict(x).cpu().numpy(), y, self.parts.units(self.parts.test))
        low, high = tabular.intervals(pair, x, self._interval_scores(pair), LEVEL).T
        covered = (low <= y) & (y <= high)
        return number_scores((low + high) / 2, y) | {"coverage_90": float(covered.mean())}

    def baseline(self) -> Scores:
        x, y = map(thinned, self.data[:2])
        new, truth = self.tested[:2]
        if self.classes:
            return class_scores(
                logistic(x, y, new, len(self.classes)), truth, self.parts.units(self.parts.test)
            )
        return number_scores(ridge(x, y, new), truth)

    def bounds(self, pair: PairT) -> Bounds:
        return pair.bounds(tuple(map(thinned, self.tested)), groups=self.groups(thinned(self.parts.test)))

    def saved(self, pair: PairT) -> Saved:
        scores = None if self.classes else self._interval_scores(pair)
        return super().saved(pair) | {"tables": [self.source.layout()], "interval_scores": scores}

    def sections(self, result: Result[PairT]) -> list[Section]:
        return [dependence_section(by_shuffling(result.pair.encode, self.shown[0], self.source.spans))]

    def shown_inputs(self) -> np.ndarray:
        return self.shown[0]

    def calibration_note(self) -> str:
        if self.classes:
            return ""
        return "These are the model's own intervals; predict rescales them on the validation rows."
