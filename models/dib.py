r"""The model of the Distributed Information Bottleneck (Murphy and Bassett, 2024).

Each column, or group of columns, :math:`x_j` has a code :math:`z_j` of its own, which ``guides/dib.py``
draws. One decoder reads them all:

.. math:: L = -E_q \log p(y \mid z_1, \ldots, z_G) + \beta \sum_{j=1}^G KL(q(z_j \mid x_j) \,\|\, N(0, I))

The first term is a mean over the rows that have a label, and the second over all rows. The j-th KL bounds
:math:`I(X_j; Z_j)`. As β rises, columns drop out, those first that tell least for what they cost.
``BetaELBO`` applies β.
"""

import pyro
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.models.likelihoods import Likelihood
from pyro_ib.models.priors import NormalPrior
from pyro_ib.utils.inputs import length
from pyro_ib.utils.sparse import RowsLike


class DIBModel(Program):
    r"""The latent site ``z`` holds a row's codes end to end, and the observed site ``y`` is its target.

    The prior and the posterior both factor over the groups, so the KL of ``z`` is the sum over :math:`j`.

    Args:
        width: The summed width of the codes.
        decoder: Dense layers from the codes to features.
        likelihood: A linear map of those features gives the logits of a Categorical, or the mean of a Normal
            with one learnt standard deviation.
    """

    def __init__(self, width: int, decoder: nn.Module, likelihood: Likelihood) -> None:
        super().__init__()
        self.prior = NormalPrior(width)
        self.likelihood = likelihood
        self.decoder = decoder

    def forward(self, x: RowsLike, y: ArrayLike | None = None) -> Tensor:
        r"""Draw :math:`z \sim N(0, I)` and observe :math:`y \sim p(y \mid z)`. ``x`` only counts the rows."""
        rows = length(x)
        y = self.likelihood.checked(y, rows)
        with pyro.plate("rows", rows, dim=-1):
            z = pyro.sample("z", self.prior())
            return self.likelihood.observe(self.decoder(z), y)  # The site "y", masked where it is missing.
