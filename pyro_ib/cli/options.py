"""Everything that a command can be told, with its help. Nothing here is slow to import."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from typer import Argument, Option

from pyro_ib.tables.records import PARQUET, SHEETS, Dialect
from pyro_ib.tables.style import Style

READING = (
    "separator",
    "decimal",
    "dates",
    "header",
    "encoding",
    "missing",
    "sheet",
    "comment",
    "skip_rows",
    "skip_footer",
)
TableFile = Annotated[
    Path | None,
    Argument(help="A CSV, TSV, Parquet or xlsx file; for subgraph, also a folder in the TU format."),
]
Nodes = Annotated[Path | None, Option(help="A table with a row for each node: its id, features and label.")]
Edges = Annotated[Path | None, Option(help="A table whose first two columns are the ids of an edge's ends.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:N, or auto for a GPU if there is one.")]
Separator = Annotated[
    str | None, Option(help="The character between cells, 'tab' or 'space'; by default it is found.")
]
Decimal = Annotated[
    Literal[".", ","] | None, Option(help="The decimal mark, where a file leaves it in doubt.")
]
Dates = Annotated[Literal["dmy", "mdy"] | None, Option(help="The order in dates such as 01/02/2024.")]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether the first row names the columns.")
]


def _column(about: str) -> object:
    return Option(metavar="COLUMN", help=about)


@dataclass
class Job:
    command: str
    method: str
    table: TableFile = None
    view1: Annotated[Path | None, Argument(help="A table.")] = None
    view2: Annotated[Path | None, Argument(help="Another table of the same items, row for row.")] = None
    more: Annotated[list[Path] | None, Argument(metavar="[VIEW3]...", help="Further views.")] = None
    nodes: Nodes = None
    edges: Edges = None
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the results.")] = Path()
    target: Annotated[str | None, _column("The labels: a name, or a position from 0 (-1 is the last).")] = (
        None
    )
    id: Annotated[str | None, _column("The names of rows or nodes; for nodes, by default the first.")] = None
    drop: Annotated[list[str] | None, _column("Leave this column out. May be repeated.")] = None
    categorical: Annotated[list[str] | None, _column("Read this column as categories. May be repeated.")] = (
        None
    )
    task: Annotated[
        Literal["classification", "regression", "multilabel"] | None,
        Option(help="By default it is inferred. On graphs, multilabel reads cells such as 'a;b'."),
    ] = None
    forget: Annotated[
        str | None, _column("A site, batch or protected attribute that the code is to forget.")
    ] = None
    smiles: Annotated[str | None, _column("The molecules, as SMILES.")] = None
    also: Annotated[
        list[str] | None, _column("A further target: 0, 1 or blank, or a number. May be repeated.")
    ] = None
    split: Annotated[
        Literal["scaffold"] | None,
        Option(help="Hold out whole scaffolds, which is harder than the default of random molecules."),
    ] = None
    atoms: Annotated[
        Path | None, Option(metavar="FILE", help="For subgraph: also write each atom's chance of being kept.")
    ] = None
    directed: Annotated[bool, Option("--directed", help="Pass messages from source to target only.")] = False
    beta: Annotated[float | None, Option(help="The weight of the rate. A larger one compresses more.")] = None
    max_rate: Annotated[float | None, Option(metavar="NATS", help="A budget in place of --beta.")] = None
    betas: Annotated[str, Option(help="The values of β, with commas between.")] = (
        "0,0.001,0.003,0.01,0.03,0.1,0.3,1"
    )
    seeds: Annotated[int, Option(help="Fits for each β.")] = 3
    jobs: Annotated[int, Option(metavar="N", help="Fits to run side by side; -1 for one on every core.")] = 1
    seed: Annotated[int, Option(help="Decides the split and the fit.")] = 0
    device: Device = "auto"
    epochs: Annotated[int | None, Option(help="By default it suits the data's size.")] = None
    test_share: Annotated[float, Option(help="The share of labelled rows held out for the scores.")] = 0.2
    resume: Annotated[bool, Option("--resume", help="Go on with this same command's unfinished run.")] = False
    separator: Separator = None
    decimal: Decimal = None
    dates: Dates = None
    header: Header = None
    encoding: Annotated[str | None, Option(help="Of text files, such as cp1252; by default UTF-8.")] = None
    missing: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A mark for a blank; may be repeated. With any, even '', NA is a word."),
    ] = None
    sheet: Annotated[
        str | None, Option(help="A workbook's sheet, by name or from 0; by default the first.")
    ] = None
    comment: Annotated[str | None, Option(metavar="TEXT", help="Skip the lines that start with this.")] = None
    skip_rows: Annotated[int | None, Option(metavar="N", help="Skip N lines at the top of the table.")] = None
    skip_footer: Annotated[
        int | None, Option(metavar="N", help="Skip N lines at the end of the table, empty ones aside.")
    ] = None
    early: bool = False
    """Whether this resumes a run of release 0.1.0, whose features must stay as they were."""

    def checked(self) -> Self:
        """Refuse what needs no file to be read."""
        if self.beta is not None and self.max_rate is not None:
            raise ValueError("give --beta or --max-rate, not both")
        if self.forget is not None and self.max_rate is not None:
            raise ValueError("give --forget or --max-rate, not both")
        if self.task == "multilabel" and self.nodes is None and self.method != "subgraph":
            raise ValueError("--task multilabel is for graphs; for a table, use ib.VIB(multilabel=True)")
        if self.jobs == 0:
            raise ValueError("--jobs must be at least 1, or -1 for every core")
        if not 0 < self.test_share < 1:
            raise ValueError(f"--test-share must be between 0 and 1, not {self.test_share:g}")
        weights = [*self.swept(), self.beta or 0]
        if not all(0 <= beta < math.inf for beta in weights):
            raise ValueError("beta must be a finite number that is not negative")
        for name, least in (("seed", 0), ("seeds", 1), ("epochs", 1), ("skip_rows", 0), ("skip_footer", 0)):
            if getattr(self, name) is not None and getattr(self, name) < least:
                raise ValueError(f"--{name.replace('_', '-')} must be at least {least}")
        self.separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(self.separator or "", self.separator)
        if self.separator in ('"', "\n", "\r"):
            raise ValueError(f"--separator cannot be {self.separator!r}")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"--encoding {self.encoding!r} is not known; try cp1252 or utf-16") from None
        self._refuse_unused()
        return self

    def _refuse_unused(self) -> None:
        if self.table and self.table.is_dir() and self.method in ("subgraph", ""):
            for name in READING:
                if getattr(self, name) is not None:
                    raise ValueError(f"--{name.replace('_', '-')} is for a table, and not for a folder")
        kinds = {path: path.suffix.lower() for path in self.files()}
        tables = {kind for path, kind in kinds.items() if path != self.edges}
        used = {
            "encoding": set(kinds.values()) - {*SHEETS, *PARQUET},
            "comment": set(kinds.values()) - {*PARQUET},
            "sheet": tables & {*SHEETS},
            "skip_rows": tables - {*PARQUET},
            "skip_footer": tables - {*PARQUET},
        }
        for name, files in used.items():
            if kinds and getattr(self, name) is not None and not files:
                raise ValueError(f"--{name.replace('_', '-')} does not apply to {self.files()[0].name}")

    def dialect(self) -> Dialect:
        return Dialect(
            self.separator,
            self.header,
            self.encoding,
            self.sheet,
            self.comment,
            self.skip_rows,
            self.skip_footer,
        )

    def style(self, separator: str) -> Style:
        """Return what the user says about the values in a file with that separator."""
        return Style(
            self.decimal, None if self.dates is None else self.dates == "dmy", self.missing, separator
        )

    def swept(self) -> list[float]:
        try:
            return [float(beta) for beta in self.betas.split(",")]
        except ValueError:
            raise ValueError(f"--betas must be numbers with commas between, not {self.betas!r}") from None

    def files(self) -> list[Path]:
        return [
            path
            for path in (self.table, self.view1, self.view2, *(self.more or []), self.nodes, self.edges)
            if path
        ]
