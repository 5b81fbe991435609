"""What pairs share whose guide encodes rows by one module."""

from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyro_ib.distributions.codes import moments
from pyro_ib.guides.vib import VIBGuide
from pyro_ib.inputs import rows_in, select
from pyro_ib.pair import Pair
from pyro_ib.tracing.draws import BATCH_ROWS


class CodedRows(Pair):
    """Its posterior needs no trace, so the encoder runs exactly once on each row."""

    guide: VIBGuide

    def posterior(self, x: Any) -> TorchDistribution:
        """Return q(z | x), with batch shape [rows] and event shape [latent]."""
        rows = self._given(x)[0]
        with self._evaluating():
            return self.guide.posterior(rows)

    def encode(self, x: Any) -> Tensor:
        """Return the posterior means, [rows, latent]. Without a closed form they are means of draws."""
        rows = self._given(x)[0]
        batches = (select(rows, slice(i, i + BATCH_ROWS)) for i in range(0, rows_in(rows), BATCH_ROWS))
        with self._evaluating():
            return torch.cat([moments(self.guide.posterior(batch))[0] for batch in batches])
