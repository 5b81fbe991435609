"""``fit ceb``."""

from pyro_ib.cli.tasks.ceb_options import CEBJob
from pyro_ib.cli.tasks.table import TableTask
from pyro_ib.methods.vib import VIB
from pyro_ib.tables.fitting import table_vib


class CEBTask(TableTask[CEBJob, VIB]):
    title = "Conditional Entropy Bottleneck"
    only_classes = True

    def build(self, control: bool = False) -> VIB:
        budget = None if control else self.job.max_rate
        return table_vib(self.width, self.num_classes, len(self.parts.train), budget, conditional=True)
