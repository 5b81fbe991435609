"""The options of ``fit dib``."""

from dataclasses import dataclass

from pyro_ib.cli.options import TableJob


@dataclass(kw_only=True)
class DIBJob(TableJob):
    """Distributed IB: which columns carry the information, in bits."""

    task_class = "pyro_ib.cli.tasks.dib:DIBTask"
    example = "bikes.csv --target rentals"
