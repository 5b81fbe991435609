"""The options of ``fit dgi``."""

from dataclasses import dataclass

from pyro_ib.cli.options import GraphJob
from pyro_ib.cli.table_options import ScoringTarget


@dataclass(kw_only=True)
class DGIJob(GraphJob):
    """Deep Graph Infomax: embed a graph's nodes."""

    target: ScoringTarget = None

    task_class = "pyro_ib.cli.tasks.dgi:DGITask"
    example = "--nodes papers.csv --edges citations.csv"
    unused = ("task",)
