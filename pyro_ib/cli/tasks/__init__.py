"""One task for each method: its options, its predictions and its sections of the report.

A method's options are in a file of their own, which imports nothing slow, so that ``--help`` needs no torch.
"""

from pkgutil import resolve_name

from pyro_ib.cli.options import Job

JOBS = {
    "vib": "pyro_ib.cli.tasks.vib_options:VIBJob",
    "ceb": "pyro_ib.cli.tasks.ceb_options:CEBJob",
    "dib": "pyro_ib.cli.tasks.dib_options:DIBJob",
    "subgraph": "pyro_ib.cli.tasks.subgraph_options:SubgraphJob",
    "gib-bern": "pyro_ib.cli.tasks.gib_options:BernoulliJob",
    "gib-cat": "pyro_ib.cli.tasks.gib_options:CategoricalJob",
    "dgi": "pyro_ib.cli.tasks.dgi_options:DGIJob",
    "mib": "pyro_ib.cli.tasks.mib_options:MIBJob",
}
"""Each method's name on the command line, and the class of its options."""


def job_class(method: str) -> type[Job]:
    return resolve_name(JOBS[method])
