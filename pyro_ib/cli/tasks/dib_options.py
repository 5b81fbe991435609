"""The options of ``fit dib``."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from pyro_ib.cli.options import TableJob


@dataclass(kw_only=True)
class DIBJob(TableJob):
    """Distributed IB: which columns carry the information, in bits."""

    seeds: Annotated[
        int,
        Option(
            help="Fits with different seeds: to count how often a column is kept, or for each β of a sweep."
        ),
    ] = 3

    task_class = "pyro_ib.cli.tasks.dib:DIBTask"
    example = "bikes.csv --target rentals"
