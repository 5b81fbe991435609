"""What pairs share whose guide encodes rows by one module."""

from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyro_ib.core.draws import BATCH_ROWS
from pyro_ib.core.pair import Pair
from pyro_ib.distributions.codes import moments
from pyro_ib.utils.inputs import rows_in, select


class CodedRows(Pair):
    """Its posterior needs no trace, so the encoder runs exactly once on each row."""

    guide: Any

    def posterior(self, x: Any) -> TorchDistribution:
        """Return the distribution q(z | x) of each row's code, which shows its noise as well as its mean.

        Args:
            x: The rows, [rows, features], or images, [rows, channels, height, width].

        Returns:
            A Pyro distribution with batch shape [rows] and event shape [latent].
        """
        rows = self.inputs_for(x)[0]
        with self.evaluating():
            return self.guide.posterior(rows)

    def encode(self, x: Any) -> Tensor:
        """Return each row's code as a point, to plot or to use as features.

        Args:
            x: The rows, [rows, features], or images, [rows, channels, height, width].

        Returns:
            The means of the code's posterior, [rows, latent]. If they have no closed form, draws estimate
            them.
        """
        rows = self.inputs_for(x)[0]
        batches = (select(rows, slice(i, i + BATCH_ROWS)) for i in range(0, rows_in(rows), BATCH_ROWS))
        with self.evaluating():
            return torch.cat([moments(self.guide.posterior(batch))[0] for batch in batches])
