"""``fit dgi``."""

from typing import ClassVar

import pandas as pd

from pyro_ib.cli.page import Section
from pyro_ib.cli.scores import Scores
from pyro_ib.cli.tasks.base import Result
from pyro_ib.cli.tasks.dgi_options import DGIJob
from pyro_ib.cli.tasks.graph import GraphTask
from pyro_ib.graphs.patch_encoders import PatchEncoder
from pyro_ib.information.bounds import Bounds
from pyro_ib.methods.dgi import DGI


class DGITask(GraphTask[DGIJob, DGI]):
    title = "Deep Graph Infomax"
    score_names: ClassVar = {"critic_gain": "critic's gain on the fitted graph (nats)"}

    @property
    def gaussian(self) -> bool:
        """Whether the codes are random, as they must be to have a rate."""
        return self.job.command == "sweep" or bool(self.job.beta)

    def build(self, control: bool = False) -> DGI:
        return DGI(self.x.shape[1], gaussian=self.gaussian)

    def scores(self, pair: DGI) -> Scores:
        with pair.evaluating():
            gain, *_ = pair.findings(*pair.prepare(self.data))
        scores = {"critic_gain": gain.value}
        return scores | self.probe(pair.encode(self.data).cpu().numpy()) if self.classes else scores

    def bounds(self, pair: DGI) -> Bounds | None:
        return pair.bounds(self.data) if self.gaussian else None

    def tables(self, pair: DGI) -> dict[str, pd.DataFrame]:
        return super().tables(pair) if self.classes else {}

    def sections(self, result: Result[DGI]) -> list[Section]:
        encoder = result.pair.guide.encoder
        assert isinstance(encoder, PatchEncoder)
        return self.column_sections(
            encoder.linear.weight.T * encoder.linear.gain.T / encoder.standardize.scale
        )
