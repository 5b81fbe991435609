"""``fit vib``, with or without ``--forget``."""

import numpy as np

from pyro_ib.cli.inputs import Source
from pyro_ib.cli.page import Section
from pyro_ib.cli.scores import Scores, thinned
from pyro_ib.cli.tasks.base import Result, Task
from pyro_ib.cli.tasks.table import TableTask
from pyro_ib.cli.tasks.vib_options import VIBJob
from pyro_ib.diagnostics.probes import FOLDS, group_probe
from pyro_ib.methods.vib import VIB
from pyro_ib.tables.fitting import table_vib
from pyro_ib.tables.spelling import shown
from pyro_ib.tables.targets import read_groups


class VIBTask(TableTask[VIBJob, VIB]):
    title = "Deep VIB"

    @classmethod
    def for_job(cls, job: VIBJob) -> Task:
        return cls(job) if job.forget is None else ForgettingTask(job)

    def build(self, control: bool = False) -> VIB:
        budget = None if control else self.job.max_rate
        return table_vib(self.width, self.num_classes, len(self.parts.train), budget)


class ForgettingTask(TableTask[VIBJob, VIB]):
    title = "Deep VIB"
    score_names = TableTask.score_names | {
        "group_linear": "group found, linear",
        "group_trees": "group found, forest",
        "group_chance": "group found by chance",
    }

    def __init__(self, job: VIBJob) -> None:
        super().__init__(job)
        self.summary += f" The code is to forget {shown(self.column)}, of {self.num_groups} groups."
        self.can_probe = (np.bincount(thinned(self.group[self.parts.test])) >= FOLDS).sum() >= 2
        if not self.can_probe:
            self.shown = self.shown[:2]
            self.notices.append(
                f"whether {shown(self.column)} is forgotten is not measured, since that needs two of its "
                f"groups with {FOLDS} test rows each; give more rows, or a larger --test-share"
            )

    def set_aside(self, source: Source) -> None:
        self.column = source.find(self.job.forget) or ""
        if self.column in (source.target, source.id):
            raise ValueError(f"--forget {self.column} names the target or the id")
        source.aside.add(self.column)
        self.group = read_groups(source.column(self.column))
        self.num_groups = int(self.group.max()) + 1

    def targets(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.y[rows], self.group[rows]

    def build(self, control: bool = False) -> VIB:
        return table_vib(self.width, self.num_classes, len(self.parts.train), groups=self.num_groups)

    def scores(self, pair: VIB) -> Scores:
        if not self.can_probe:
            return super().scores(pair)
        x, _, group = map(thinned, self.tested)
        probed = group_probe(pair.encode(x), group, seed=self.job.seed)
        return super().scores(pair) | {
            f"group_{name}": probed[name] for name in ("linear", "trees", "chance")
        }

    def sections(self, result: Result[VIB]) -> list[Section]:
        if not self.can_probe:
            return super().sections(result)
        text = (
            f"The scores show how often a linear probe and a forest recover {shown(self.column)} from the "
            "code's means on held-out rows, beside chance and beside β = 0, which does not try to forget. "
            "Near chance means that these two probes failed, and no more. Predictions do not use the column."
        )
        return [Section("Forgetting", text), *super().sections(result)]
