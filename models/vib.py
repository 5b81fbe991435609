r"""The models of Deep VIB (Alemi, Fischer, Dillon and Murphy, 2017). ``guides/vib.py`` has their guides.

The bottleneck minimises :math:`-I(Z;Y) + \beta I(X;Z)`. For any likelihood :math:`p` and prior :math:`r`,

.. math:: I(Z;Y) \ge H(Y) + E \log p(y \mid z), \qquad I(X;Z) \le E \, KL(q(z \mid x) \,\|\, r(z)).

Dropping the constant :math:`H(Y)` leaves the loss of ``VIBModel``. Its first term, the distortion, is a mean
over the rows that have a label. Its second, the rate, is a mean over all rows. ``BetaELBO`` reads both off
the sites and applies β, which neither model nor guide knows.
"""

import pyro
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import code_distribution
from pyro_ib.models.likelihoods import Likelihood
from pyro_ib.models.priors import ClassPrior
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import length
from pyro_ib.utils.sparse import RowsLike

SHIFT_GAIN = 10
"""Groups may lie far apart in their targets, so their learnt shifts move this many times faster."""


class VIBModel(Program):
    r"""The latent site ``z`` is a row's code, and the observed site ``y`` its target.

    .. math:: L = -E_q \log p(y \mid z) + \beta \, KL(q(z \mid x) \,\|\, r(z))

    Args:
        prior: Returns :math:`r(z)`, by default :math:`N(0, I)`. One that takes y needs ``CEBModel``.
        likelihood: :math:`p(y \mid z)`. By default a linear map of :math:`z` gives the logits of a
            Categorical or of a Bernoulli for each label, or the mean and standard deviation of a Normal.
    """

    def __init__(self, prior: nn.Module, likelihood: Likelihood) -> None:
        super().__init__()
        self.prior = prior
        self.likelihood = likelihood

    def forward(self, x: RowsLike, y: ArrayLike | None = None) -> Tensor:
        r"""Draw :math:`z \sim r(z)` and observe :math:`y \sim p(y \mid z)`. ``x`` only counts the rows."""
        rows = length(x)
        y = self.likelihood.checked(y, rows)
        prior = code_distribution(self.prior(), "prior")
        with pyro.plate("rows", rows, dim=-1):
            z = pyro.sample("z", prior)
            return self.likelihood.observe(z, y)  # The site "y", masked where a target is missing.


class ForgetfulModel(Program):
    r"""Deep VIB for a code that is to forget each row's group :math:`s`. The sites are ``z`` and ``y``.

    .. math:: L = -E_q \log p(y \mid z, s) + \beta \, [KL(q(z \mid x) \,\|\, r(z \mid s)) + \lambda D]

    The prior :math:`r(z \mid s)` is a learnt diagonal Gaussian for each group. The likelihood is that of
    ``VIBModel`` at :math:`z + b_s`, with a learnt shift :math:`b_s` for each group, so the code gains nothing
    by carrying the group. The penalty :math:`\lambda D` is a factor in ``ForgetfulGuide``.

    Without ``group``, as in prediction, the prior is the mixture :math:`\sum_s \pi_s r(z \mid s)` and the
    shift is :math:`\sum_s \pi_s b_s`, where :math:`\pi_s` is the group's share of the training rows.
    """

    def __init__(self, likelihood: Likelihood, latent: int, num_groups: int) -> None:
        super().__init__()
        self.prior = ClassPrior(latent, num_groups)
        self.likelihood = likelihood
        self.shifts = nn.Parameter(torch.zeros(num_groups, latent))

    def forward(self, x: RowsLike, y: ArrayLike | None = None, group: ArrayLike | None = None) -> Tensor:
        r"""Draw :math:`z \sim r(z \mid s)` and observe :math:`y \sim p(y \mid z, s)`."""
        rows = length(x)
        y = self.likelihood.checked(y, rows)
        if group is None:
            prior = self.prior.marginal()
        else:
            group = checks.groups(group, rows, len(self.shifts)).to(self.shifts.device)
            prior = self.prior(group)
        with pyro.plate("rows", rows, dim=-1):
            z = pyro.sample("z", prior)
            return self.likelihood.observe(z + self.shift(group), y)  # The site "y".

    def shift(self, group: Tensor | None = None) -> Tensor:
        """Return :math:`b_s` for each row or, without groups, its mean."""
        shifts = self.prior.shares @ self.shifts if group is None else self.shifts[group]
        return SHIFT_GAIN * shifts
