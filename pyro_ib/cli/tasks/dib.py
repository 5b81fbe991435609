"""``fit dib``."""

import math
from functools import partial

import pandas as pd

from pyro_ib import plots
from pyro_ib.cli.console import say
from pyro_ib.cli.page import Section, plotted
from pyro_ib.cli.tasks.base import Fit, Result
from pyro_ib.cli.tasks.dib_options import DIBJob
from pyro_ib.cli.tasks.table import TableTask
from pyro_ib.methods.dib import DistributedIB
from pyro_ib.tables.fitting import table_dib

LISTED_COLUMNS = 30
PICTURED_COLUMNS = 4
LEAST_PICTURED_BITS = 0.05


class DIBTask(TableTask[DIBJob, DistributedIB]):
    title = "Distributed IB"
    piecewise_linear = False
    frequency: pd.Series | None = None
    """The share of the seeds that kept each column, the highest first."""

    def build(self, control: bool = False) -> DistributedIB:
        return table_dib(self.source.spans, self.num_classes)

    def fit_further(self, history: pd.DataFrame, fit: Fit) -> None:
        """Of columns that say much the same, the seed decides which are kept, so try several."""
        histories = [history]
        for seed in range(self.job.seed + 1, self.job.seed + self.job.seeds):
            say(f"Fitting it with seed {seed}, to see which columns are kept again.")
            histories.append(fit(self.build(), f"seed {seed}", False, seed=seed))
        if len(histories) > 1:
            self.frequency = DistributedIB.selection_frequency(histories)["frequency"]

    def tables(self, pair: DistributedIB) -> dict[str, pd.DataFrame]:
        table = pair.feature_information(self.tested[0]).div(math.log(2)).add_suffix("_bits")
        if self.frequency is not None:
            table["kept_share"] = self.frequency
        return super().tables(pair) | {"information": table.rename_axis("column").reset_index()}

    def sections(self, result: Result[DistributedIB]) -> list[Section]:
        pair, history = result.pair, result.history
        last_beta = pair.dropping_order(history)
        bits = result.tables["information"].set_index("column").loc[last_beta.index]
        table = pd.DataFrame(
            {
                "column": bits.index,
                "bits, at least": bits["lower_bits"],
                "bits, at most": bits["upper_bits"],
                "last kept at β": last_beta,
            }
        )
        has_path = history["beta"].nunique() > 1 and len(history) > 2
        sections = [
            Section(
                "Bits for each column",
                "As β rises, information costs more and columns drop out. The table is of the selected "
                "epoch, on held-out rows. Of columns that say the same, one is kept: a column at 0 is not "
                "needed beside the others, and may still predict the target alone.",
                pictures=[plotted(partial(plots.plot_path, history), size=(8, 4.5))] if has_path else [],
                table=table.head(LISTED_COLUMNS).round(3),
            )
        ]
        if self.frequency is not None:
            sections.append(self._stability(self.frequency))
        pictured = bits.index[bits["lower_bits"] > LEAST_PICTURED_BITS][:PICTURED_COLUMNS]
        if len(pictured):
            sections.append(self._distinguishability(pair, list(pictured)))
        return sections

    def _stability(self, frequency: pd.Series) -> Section:
        kept = frequency[frequency > 0]
        text = (
            f"The share of {self.job.seeds} fits, each with its own seed, that kept the column. Of the "
            f"{len(frequency):,} columns, {(kept == 1).sum():,} were kept by every fit and "
            f"{(kept < 1).sum():,} by only some. One that comes and goes is weak, or says what others say."
        )
        return Section("How often each column is kept", text, shares=kept.head(LISTED_COLUMNS))

    def _distinguishability(self, pair: DistributedIB, columns: list[str]) -> Section:
        pictures = []
        for name in columns:
            values = self.source.column(name).iloc[self.shown_rows]
            pictures.append(plotted(partial(plots.plot_told_apart, pair, self.shown[0], name, labels=values)))
        text = "A dark block is a range of values that the code treats as one."
        return Section("Which values the code distinguishes", text, pictures=pictures)
