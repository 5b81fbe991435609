"""The options of ``fit vib``."""

from dataclasses import dataclass, field
from typing import Annotated

from pyro_ib.cli.options import FIT_ONLY, MaxRate, TableJob
from pyro_ib.cli.table_options import column_option


@dataclass(kw_only=True)
class VIBJob(TableJob):
    """Deep VIB: predict one column of a table from the others."""

    forget: Annotated[
        str | None, column_option("A site, batch or protected attribute that the code is to forget.")
    ] = None
    max_rate: MaxRate = field(default=None, metadata=FIT_ONLY)

    task_class = "pyro_ib.cli.tasks.vib:VIBTask"
    example = "cars.csv --target mpg"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_together("beta", "max_rate")
        self.refuse_together("forget", "max_rate")

    def named_columns(self) -> list[str]:
        return super().named_columns() + ([self.forget] if self.forget else [])
