r"""The model of the Conditional Entropy Bottleneck (Fischer, 2020). ``guides/ceb.py`` has its guide.

A code of x keeps :math:`I(X;Z) = I(Z;Y) + I(X;Z \mid Y)`. Deep VIB pays for both terms, and so for what it is
meant to learn. CEB pays for the second alone, by a prior that sees the label:

.. math:: L = -E_q \log p(y \mid z) + \beta \, KL(q(z \mid x) \,\|\, r(z \mid y))

Both terms are means over the rows, and the KL bounds :math:`I(X;Z \mid Y)`. With perfect bounds, CEB at β is
VIB at β / (1 + β), so no β makes an empty code the best one. ``BetaELBO`` applies β.
"""

import pyro
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import code_distribution
from pyro_ib.models.likelihoods import Likelihood
from pyro_ib.models.priors import NormalPrior
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import length
from pyro_ib.utils.sparse import RowsLike


class CEBModel(Program):
    r"""The latent site ``z`` is a row's code, and the observed site ``y`` its target.

    The label is used twice: the prior is given it, and the likelihood scores it.

    Args:
        prior: Maps ``y`` to :math:`r(z \mid y)`. In ``CEB`` it is a learnt diagonal Gaussian for each class.
        likelihood: :math:`p(y \mid z)`. In ``CEB`` it is a Categorical whose logits are linear in :math:`z`.
        latent: The width of the code.
    """

    def __init__(self, prior: nn.Module, likelihood: Likelihood, latent: int) -> None:
        super().__init__()
        self.prior = prior
        self.likelihood = likelihood
        self.standard_normal = NormalPrior(latent)

    def forward(self, x: RowsLike, y: ArrayLike | None = None) -> Tensor:
        r"""Draw :math:`z \sim r(z \mid y)` and observe :math:`y \sim p(y \mid z)`."""
        rows = length(x)
        y = self.likelihood.checked(y, rows)
        if y is None:
            prior = self.marginal()
        else:
            self.require_labels(y)
            prior = code_distribution(self.prior(y), "prior")
        with pyro.plate("rows", rows, dim=-1):
            z = pyro.sample("z", prior)
            return self.likelihood.observe(z, y)  # The site "y".

    def marginal(self) -> TorchDistribution:
        r"""Return the prior :math:`r(z)` of rows that come without ``y``, as in prediction.

        In ``CEB`` it is :math:`\sum_y \pi_y r(z \mid y)`, where :math:`\pi_y` is the class's share of the
        training rows. For a user's prior that has no method ``marginal``, it is :math:`N(0, I)`.
        """
        marginal = getattr(self.prior, "marginal", self.standard_normal)
        return code_distribution(marginal(), "prior")

    def require_labels(self, y: Tensor) -> None:
        """Raise for a row whose label is missing."""
        if checks.reads_values(y):
            checks.refuse(~self.likelihood.known(y), y, "y", "a prior that sees the label needs every label")
