"""The options of ``fit gib-bern`` and ``fit gib-cat``."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from pyro_ib.cli.options import FIT_ONLY, GraphJob, MaxRate
from pyro_ib.cli.table_options import Target, TaskWithLabelSets


@dataclass(kw_only=True)
class GIBJob(GraphJob):
    target: Target = field()
    task: TaskWithLabelSets = None
    max_rate: MaxRate = field(default=None, metadata=FIT_ONLY)

    neighbors: ClassVar[Literal["bernoulli", "categorical"]]
    task_class = "pyro_ib.cli.tasks.gib:GIBTask"
    example = "--nodes papers.csv --edges citations.csv --target topic"
    takes_label_sets = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_together("beta", "max_rate")


class BernoulliJob(GIBJob):
    """Graph IB with Bernoulli edges: label the nodes whose label is blank."""

    neighbors = "bernoulli"


class CategoricalJob(GIBJob):
    """Graph IB with categorical neighbours: label the nodes whose label is blank."""

    neighbors = "categorical"
