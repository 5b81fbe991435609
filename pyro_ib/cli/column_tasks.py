"""``fit dib``, and ``fit vib --forget``: tasks on one table that are about its columns."""

import math
from functools import partial
from typing import Any

import pandas as pd

from pyro_ib import plots
from pyro_ib.cli.inputs import Source
from pyro_ib.cli.options import Job
from pyro_ib.cli.table_tasks import TableTask
from pyro_ib.cli.task import Scores, Section, spread
from pyro_ib.diagnostics.probes import group_probe
from pyro_ib.information.bounds import Bounds
from pyro_ib.methods.dib import DistributedIB
from pyro_ib.methods.vib import VIB
from pyro_ib.tables import fitting as tabular
from pyro_ib.tables.spelling import shown
from pyro_ib.tables.targets import read_groups

PICTURED, LISTED = 4, 30


class ColumnsTask(TableTask):
    title, ramps = "Distributed IB", False

    def build(self, control: bool = False) -> Any:
        return tabular.table_dib(self.sources[0].features.spans, len(self.classes) if self.classes else None)

    def dependence(self, pair: Any) -> pd.Series:
        return pd.Series(dtype=float)

    def _bits(self, pair: DistributedIB) -> pd.DataFrame:
        return pair.feature_information(self.tested[0]).div(math.log(2)).add_suffix("_bits")

    def tables(self, pair: DistributedIB) -> dict[str, pd.DataFrame]:
        return {**super().tables(pair), "information": self._bits(pair).rename_axis("column").reset_index()}

    def sections(self, pair: DistributedIB, history: pd.DataFrame) -> list[Section]:
        order, bits = pair.dropping_order(history), self._bits(pair)
        bits = bits.loc[order.index, ["lower_bits", "upper_bits"]].assign(beta=order)
        table = bits.head(LISTED).round(3).reset_index()
        table.columns = ["column", "bits, at least", "bits, at most", "last kept at β"]
        text = (
            "As β rises, information grows dearer and columns drop out. The table is of the point that was "
            "kept, on held-out rows. Of columns that say the same, one is kept: a column at 0 is not needed "
            "beside the others, and may still predict the target alone."
        )
        path = [(partial(plots.plot_path, history), "")] * (
            history["beta"].nunique() > 1 and len(history) > 2
        )
        cells = self.sources[0].table.cells.take(self.shown_rows)
        apart: list[Any] = [
            (partial(plots.plot_told_apart, pair, self.shown[0], name, labels=cells[name]), "")
            for name in bits.index[bits["lower_bits"] > 0.05][:PICTURED]
        ]
        about = "A dark block is a range of values that the code treats as one."
        found = [Section("Bits for each column", text, path, table, (8, 4.5))]
        return found + [Section("Which values are told apart", about, apart)] * bool(apart)


class ForgettingTask(TableTask):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        parts = zip(
            (self.data, self.validation, self.tested, self.shown),
            (self.train, self.held, self.test, self.shown_rows),
            strict=True,
        )
        self.data, self.validation, self.tested, self.shown = (
            (*part, self.group[rows]) for part, rows in parts
        )
        self.summary += f" The code is to forget {shown(self.column)}, of {self.group.max() + 1} groups."
        self.scores(self.build())  # A probe that cannot run is refused before the fit.

    def set_aside(self, source: Source) -> None:
        self.column = source.find(self.job.forget) or ""
        if self.column in (source.target, source.id):
            raise ValueError(f"--forget {self.column} names the target or the id")
        source.aside.add(self.column)
        self.group = read_groups(source.table.cells[self.column])

    def build(self, control: bool = False) -> VIB:
        classes = len(self.classes) if self.classes else None
        return tabular.table_vib(
            self.data[0].shape[1], classes, len(self.train), groups=int(self.group.max()) + 1
        )

    def scores(self, pair: VIB) -> Scores:
        x, _, group = map(spread, self.tested)
        probed = group_probe(pair.encode(x), group, seed=self.job.seed)
        return super().scores(pair) | {
            f"group_{name}": probed[name] for name in ("linear", "trees", "chance")
        }

    def bounds(self, pair: VIB) -> Bounds:
        return pair.bounds(tuple(map(spread, self.tested)))

    def sections(self, pair: VIB, history: pd.DataFrame) -> list[Section]:
        text = (
            f"The scores show how often a linear probe and a forest recover {shown(self.column)} from the "
            "code's means on held-out rows, beside chance and beside β = 0, which does not try to forget. "
            "Near chance means that these two probes failed, and no more. Predictions do not use the column."
        )
        return [Section("Forgetting", text, [])]
