"""The options that the methods share. Nothing here is slow to import.

A field that is ``Annotated`` with one of Typer's options or arguments appears on the command line.
"""

import math
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Annotated, ClassVar

from typer import Argument, Option

from pyro_ib.cli.table_options import Columns, LaterReading, Target, column_option, flag

TEST_SHARE = 0.2
FIT_ONLY = {"command": "fit"}
SWEEP_ONLY = {"command": "sweep"}
PREDICT_ONLY = {"command": "predict"}
EMBED_ONLY = {"command": "embed"}
"""Each is the ``metadata`` of a field that one command alone takes."""

Device = Annotated[str, Option(help="cpu, cuda, cuda:N, or auto for a GPU if there is one.")]
TableFile = Annotated[Path, Argument(help="A CSV, TSV, Parquet or xlsx file.")]
Nodes = Annotated[
    Path, Option(metavar="FILE", help="A table with a row for each node: its id, features and label.")
]
Edges = Annotated[
    Path, Option(metavar="FILE", help="The edges between the nodes' ids: a table, .mtx or .graphml.")
]
MaxRate = Annotated[float | None, Option(metavar="NATS", help="A budget for the rate, in place of --beta.")]


@dataclass(kw_only=True)
class Use(LaterReading):
    """What ``predict`` and ``embed`` are told. They offer the options of every method's subclass."""

    command: str
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write, with a row for each input row.")]
    device: Device = "auto"

    takes: ClassVar[str]
    """Its input files, in words."""


@dataclass(kw_only=True)
class TableUse(Use):
    table: Annotated[Path, Argument(help="New rows, in the form of those that were fitted.")]

    takes = "a TABLE"

    def table_files(self) -> list[Path]:
        return [self.table]


@dataclass(kw_only=True)
class GraphUse(Use):
    nodes: Nodes
    edges: Edges

    takes = "--nodes and --edges"

    def table_files(self) -> list[Path]:
        return [self.nodes]

    def edge_files(self) -> list[Path]:
        return [self.edges]


@dataclass(kw_only=True)
class Job(Columns):
    """What ``fit`` and ``sweep`` are told. A method's subclass adds options; its docstring is the help."""

    command: str
    method: str
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the results.")]
    beta: Annotated[float | None, Option(help="The weight of the rate. A larger one compresses more.")] = (
        field(default=None, metadata=FIT_ONLY)
    )
    betas: Annotated[str, Option(help="The values of β, with commas between.")] = field(
        default="0,0.001,0.003,0.01,0.03,0.1,0.3,1", metadata=SWEEP_ONLY
    )
    seeds: Annotated[int, Option(help="Fits for each β.")] = field(default=3, metadata=SWEEP_ONLY)
    jobs: Annotated[int, Option(metavar="N", help="Fits to run side by side; -1 for one on every core.")] = (
        field(default=1, metadata=SWEEP_ONLY)
    )
    epochs: Annotated[int | None, Option(help="By default it suits the data's size.")] = None
    seed: Annotated[int, Option(help="Decides the fit.")] = 0
    group: Annotated[
        str | None,
        column_option("A patient, site or the like, whose rows are all held out or all trained on."),
    ] = None
    time: Annotated[str | None, column_option("A date or a number. The latest rows are held out.")] = None
    split_column: Annotated[str | None, column_option("Your own split: train, validation or test.")] = None
    split_seed: Annotated[int, Option(metavar="N", help="Decides a random split.")] = 0
    test_share: Annotated[float, Option(help="The share of labelled rows held out for the scores.")] = (
        TEST_SHARE
    )
    device: Device = "auto"
    resume: Annotated[bool, Option("--resume", help="Go on with this same command's unfinished run.")] = False

    task_class: ClassVar[str]
    """Where the method's ``Task`` is, as ``module:Class``. It is imported only when there is work to do."""
    use: ClassVar[type[Use]]
    """What ``predict`` and ``embed`` are told for this method."""
    example: ClassVar[str]
    """The arguments of a typical command."""
    unused: ClassVar[tuple[str, ...]] = ()
    """The inherited options that do not apply to the method."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(seed=0, split_seed=0, seeds=1, epochs=1)
        for first, second in combinations(("group", "time", "split_column"), 2):
            self.refuse_together(first, second)
        if self.split_column is not None and self.test_share != TEST_SHARE:
            raise ValueError("give --split-column or --test-share, not both")
        if self.jobs == 0:
            raise ValueError("--jobs must be at least 1, or -1 for every core")
        if not 0 < self.test_share < 1:
            raise ValueError(f"--test-share must be between 0 and 1, not {self.test_share:g}")
        if not all(0 <= beta < math.inf for beta in [*self.swept(), self.beta or 0]):
            raise ValueError("beta must be a finite number that is not negative")

    def split_columns(self) -> list[str]:
        """Return the column that decides the split, if an option names one."""
        return [name for name in (self.group, self.time, self.split_column) if name is not None]

    def named_columns(self) -> list[str]:
        return super().named_columns() + self.split_columns()

    def swept(self) -> list[float]:
        """Return the values of ``--betas``."""
        try:
            return [float(beta) for beta in self.betas.split(",")]
        except ValueError:
            raise ValueError(f"--betas must be numbers with commas between, not {self.betas!r}") from None

    def refuse_together(self, first: str, second: str) -> None:
        """Raise if both options were given."""
        if getattr(self, first) is not None and getattr(self, second) is not None:
            raise ValueError(f"give {flag(first)} or {flag(second)}, not both")


@dataclass(kw_only=True)
class TableJob(Job):
    """The job of a method that predicts one column of a table from the others."""

    table: TableFile
    target: Target = field()

    use = TableUse

    def table_files(self) -> list[Path]:
        return [self.table]


@dataclass(kw_only=True)
class GraphJob(Job):
    """The job of a method on one graph."""

    nodes: Nodes
    edges: Edges
    id: Annotated[str | None, column_option("The nodes' ids; by default the first column.")] = None
    directed: Annotated[bool, Option("--directed", help="Pass messages from source to target only.")] = False

    use = GraphUse

    def table_files(self) -> list[Path]:
        return [self.nodes]

    def edge_files(self) -> list[Path]:
        return [self.edges]


@dataclass(kw_only=True)
class Inspection(Columns):
    """What ``inspect`` is told."""

    table: TableFile

    def table_files(self) -> list[Path]:
        return [self.table]
