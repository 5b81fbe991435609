"""The options that say how a table is read, and what its columns are for. Nothing here is slow to import."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from typer import Option
from typer.models import OptionInfo

from pyro_ib.tables.dialect import PARQUET, SHEETS, Dialect
from pyro_ib.tables.style import Style


def column_option(about: str) -> OptionInfo:
    """Return an option whose value names a column."""
    return Option(metavar="COLUMN", help=about)


def flag(name: str) -> str:
    """Return a field's name as it is typed."""
    return "--" + name.replace("_", "-")


Target = Annotated[
    str | None, column_option("The column to predict: its name, or its position from 0 (-1 is the last).")
]
ScoringTarget = Annotated[str | None, column_option("Classes that score the codes, and are not trained on.")]
TaskWithLabelSets = Annotated[
    Literal["classification", "regression", "multilabel"] | None,
    Option(help="By default it is inferred. multilabel reads cells such as 'a;b'."),
]


@dataclass(kw_only=True)
class Reading:
    """How the files are written, where they leave it in doubt."""

    separator: Annotated[
        str | None, Option(help="The character between cells, 'tab' or 'space'; by default it is found.")
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None, Option(help="The decimal mark, where a file leaves it in doubt.")
    ] = None
    dates: Annotated[Literal["dmy", "mdy"] | None, Option(help="The order in dates such as 01/02/2024.")] = (
        None
    )
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether the first row names the columns.")
    ] = None
    header_rows: Annotated[
        int | None, Option(metavar="N", help="The header takes N rows, of which the first names the columns.")
    ] = None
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

    def __post_init__(self) -> None:
        """Refuse what needs no file to be read."""
        self.require_at_least(header_rows=1, skip_rows=0, skip_footer=0)
        if self.header_rows and self.header is False:
            raise ValueError("give --header-rows or --no-header, not both")
        self.separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(self.separator or "", self.separator)
        if self.separator in ('"', "\n", "\r"):
            raise ValueError(f"--separator cannot be {self.separator!r}")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"--encoding {self.encoding!r} is not known; try cp1252 or utf-16") from None
        self._refuse_unused()

    def require_at_least(self, **least: int) -> None:
        """Raise if one of the named options is under its least value."""
        for name, bound in least.items():
            value = getattr(self, name)
            if value is not None and value < bound:
                raise ValueError(f"{flag(name)} must be at least {bound}")

    def table_files(self) -> list[Path]:
        """Hook: return the tables that these options are about."""
        return []

    def edge_files(self) -> list[Path]:
        """Hook: return the files of edges, to which the options about one table's layout do not apply."""
        return []

    def _refuse_unused(self) -> None:
        if not self.table_files():
            return
        given = [name for name in Reading.__annotations__ if getattr(self, name) is not None]
        first = self.table_files()[0]
        if given and first.is_dir():
            raise ValueError(f"{flag(given[0])} is for a table, and not for a folder")
        tables = {path.suffix.lower() for path in self.table_files()}
        every = tables | {path.suffix.lower() for path in self.edge_files()}
        applies_to = {
            "encoding": every - {*SHEETS, *PARQUET},
            "comment": every - {*PARQUET},
            "sheet": tables & {*SHEETS},
            "header_rows": tables - {*PARQUET},
            "skip_rows": tables - {*PARQUET},
            "skip_footer": tables - {*PARQUET},
        }
        for name, suffixes in applies_to.items():
            if name in given and not suffixes:
                raise ValueError(f"{flag(name)} does not apply to {first.name}")

    def dialect(self) -> Dialect:
        return Dialect(**{each.name: getattr(self, each.name) for each in fields(Dialect)})

    def style(self, separator: str) -> Style:
        """Return what the user says about the values in a file with that separator."""
        return Style(self.decimal, self.dates, self.missing, separator)


@dataclass(kw_only=True)
class LaterReading(Reading):
    """How a table is read by a fitted run."""

    unknown: Annotated[
        list[str] | None,
        column_option("Go on although this column is blank, or new, in every row. May be repeated."),
    ] = None


@dataclass(kw_only=True)
class Columns(Reading):
    """What the columns of a table are for."""

    target: Target = None
    task: Annotated[
        Literal["classification", "regression", "multilabel"] | None,
        Option(metavar="[classification|regression]", help="By default it is inferred."),
    ] = None
    id: Annotated[str | None, column_option("The names of the rows.")] = None
    drop: Annotated[list[str] | None, column_option("Leave this column out. May be repeated.")] = None
    categorical: Annotated[
        list[str] | None, column_option("Read this column as categories. May be repeated.")
    ] = None
    numeric: Annotated[
        list[str] | None,
        column_option("Read this column as a measurement, and not as an id. May be repeated."),
    ] = None

    takes_label_sets: ClassVar[bool] = False
    """Whether ``--task multilabel`` is allowed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task == "multilabel" and not self.takes_label_sets:
            raise ValueError(
                "--task multilabel is for graphs; for a table's labels, use multilabel=True in Python"
            )

    def named_columns(self) -> list[str]:
        """Return every column that an option names. A subclass adds those of its own options."""
        names = [self.target, self.id, *(self.drop or []), *(self.categorical or []), *(self.numeric or [])]
        return [name for name in names if name]
