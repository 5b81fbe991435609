r"""The guide of the Distributed Information Bottleneck: an encoder for each column, or group of columns.

.. math:: q(z \mid x) = \prod_{j=1}^G N(z_j; \mu_j(x_j), \mathrm{diag}\,\sigma_j(x_j)^2)

The code :math:`z_j` reads the columns :math:`x_j` of its own group and no others. ``models/dib.py`` has the
prior, the likelihood and the objective.
"""

from collections.abc import Sequence

import pyro
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.guides.encoders import RowGuide, gaussian_code
from pyro_ib.nn.columns import ColumnNetworks
from pyro_ib.utils.inputs import length
from pyro_ib.utils.sparse import RowsLike


class ColumnEncoder(nn.Module):
    """A Gaussian of ``latent`` dimensions for each group of columns, laid end to end."""

    def __init__(self, groups: Sequence[Sequence[int]], latent: int) -> None:
        super().__init__()
        self.networks = ColumnNetworks(groups, 2 * latent)

    def forward(self, x: Tensor) -> TorchDistribution:
        loc, raw_scale = self.networks(x).chunk(2, -1)  # Each is [rows, groups, latent].
        return gaussian_code(loc.flatten(1), raw_scale.flatten(1))


class DIBGuide(RowGuide):
    """The guide of ``DIBModel``.

    Args:
        groups: The column indices of each group. Every column is in one group.
        latent: The width of each group's code.
    """

    encoder: ColumnEncoder

    def __init__(self, groups: Sequence[Sequence[int]], latent: int) -> None:
        columns = sum(len(group) for group in groups)
        super().__init__(ColumnEncoder(groups, latent), [columns])

    def forward(self, x: RowsLike, y: ArrayLike | None = None) -> Tensor:
        r"""Draw :math:`z = (z_1, \ldots, z_G) \sim q(z \mid x)` for each row. ``y`` is never read."""
        posterior = self.posterior(x)
        with pyro.plate("rows", length(x), dim=-1):
            return pyro.sample("z", posterior)
