"""``fit ceb``."""

from pyro_ib.cli.tasks.ceb_options import CEBJob
from pyro_ib.cli.tasks.table import TableTask
from pyro_ib.core.pair import Pair
from pyro_ib.tables.fitting import table_vib


class CEBTask(TableTask[CEBJob, Pair]):
    title = "Conditional Entropy Bottleneck"
    only_classes = True

    def build(self, control: bool = False) -> Pair:
        budget = None if control else self.job.max_rate
        return table_vib(self.width, self.num_classes, len(self.parts.train), budget, conditional=True)
