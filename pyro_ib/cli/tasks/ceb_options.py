"""The options of ``fit ceb``."""

from dataclasses import dataclass, field

from pyro_ib.cli.options import FIT_ONLY, MaxRate, TableJob


@dataclass(kw_only=True)
class CEBJob(TableJob):
    """Conditional Entropy Bottleneck: predict a table's classes."""

    max_rate: MaxRate = field(default=None, metadata=FIT_ONLY)

    task_class = "pyro_ib.cli.tasks.ceb:CEBTask"
    example = "penguins.csv --target species"
    unused = ("task",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_together("beta", "max_rate")
