"""The options of ``fit mib``, and of ``embed`` for its runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pyro_ib.cli.options import EMBED_ONLY, Job, TableUse
from pyro_ib.cli.table_options import ScoringTarget, column_option


@dataclass(kw_only=True)
class ViewUse(TableUse):
    view: Annotated[int, Option(help="For mib: 0 for rows like VIEW1's, 1 for VIEW2's, and so on.")] = field(
        default=0, metadata=EMBED_ONLY
    )


@dataclass(kw_only=True)
class MIBJob(Job):
    """Multi-view IB: embed what two or more tables share."""

    view1: Annotated[Path, Argument(help="A table.")]
    view2: Annotated[Path, Argument(help="Another table of the same items, row for row.")]
    more: Annotated[list[Path] | None, Argument(metavar="[VIEW3]...", help="Further views.")] = None
    target: ScoringTarget = None
    id: Annotated[str | None, column_option("The items' names, by which the views' rows are paired.")] = None

    task_class = "pyro_ib.cli.tasks.mib:MIBTask"
    use = ViewUse
    example = "images.csv texts.csv"
    unused = ("task",)

    def table_files(self) -> list[Path]:
        return [self.view1, self.view2, *(self.more or [])]
