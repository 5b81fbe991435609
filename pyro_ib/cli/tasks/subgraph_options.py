"""The options of ``fit subgraph``, and of ``predict`` and ``embed`` for its runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from pyro_ib.cli.options import PREDICT_ONLY, Job, TableUse
from pyro_ib.cli.table_options import TaskWithLabelSets, column_option


@dataclass(kw_only=True)
class SubgraphUse(TableUse):
    smiles: Annotated[
        str | None, column_option("For subgraph: the molecules, if not named as in the fit.")
    ] = None
    atoms: Annotated[
        Path | None,
        Option(metavar="FILE", help="For subgraph: also write what each atom or node contributes."),
    ] = field(default=None, metadata=PREDICT_ONLY)


@dataclass(kw_only=True)
class SubgraphJob(Job):
    """Subgraph IB: predict molecules or small graphs, and say which parts decided."""

    table: Annotated[Path, Argument(help="A table of SMILES, an SDF file, or a folder in the TU format.")]
    smiles: Annotated[str | None, column_option("The molecules, if that column is not named smiles.")] = None
    also: Annotated[
        list[str] | None, column_option("A further target: 0, 1 or blank, or a number. May be repeated.")
    ] = None
    task: TaskWithLabelSets = None
    split: Annotated[
        Literal["scaffold"] | None,
        Option(help="Hold out whole scaffolds, which is harder than the default of random molecules."),
    ] = None
    standardize: Annotated[
        bool, Option(help="Strip salts and neutralise charges, so that a molecule's forms get one answer.")
    ] = True

    task_class = "pyro_ib.cli.tasks.subgraph:SubgraphTask"
    use = SubgraphUse
    example = "molecules.csv --smiles smiles --target solubility"
    unused = ("drop", "categorical", "numeric", "dates")
    takes_label_sets = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_together("split", "time")
        self.refuse_together("split", "split_column")

    def table_files(self) -> list[Path]:
        return [self.table]

    def named_columns(self) -> list[str]:
        return super().named_columns() + ([self.smiles] if self.smiles else [])
