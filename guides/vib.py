r"""The guides of Deep VIB, which draw each row's code from the encoder :math:`q(z \mid x)`.

By default :math:`q(z \mid x) = N(\mu(x), \mathrm{diag}\,\sigma(x)^2)`, where one network maps the
standardised row to :math:`\mu` and :math:`\sigma`. A user's encoder may return any distribution.
``models/vib.py`` has the priors, the likelihoods and the objectives.
"""

from collections.abc import Sequence

import pyro
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pyro_ib.guides.encoders import RowGuide
from pyro_ib.information.dependence import dependence
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import length
from pyro_ib.utils.sparse import RowsLike


class VIBGuide(RowGuide):
    r"""The guide of ``VIBModel``."""

    def forward(self, x: RowsLike, y: ArrayLike | None = None) -> Tensor:
        r"""Draw :math:`z \sim q(z \mid x)` for each row. ``y`` is never read."""
        posterior = self.posterior(x)
        with pyro.plate("rows", length(x), dim=-1):
            return pyro.sample("z", posterior)


class ForgetfulGuide(RowGuide):
    r"""The guide of ``ForgetfulModel``. Its encoder never sees the group :math:`s`.

    The factor ``group`` is the penalty :math:`\lambda D`. A factor in a guide adds to :math:`\log q`, so it
    is a cost. It counts as a second rate, which β multiplies.

    :math:`D` is one number for the batch: half the sum of the squared canonical correlations between the
    rows' groups and random Fourier features of their codes' means, less what chance would give, so a batch's
    value may be negative. Every row pays it, so the mean over the rows is :math:`\lambda D`.

    Args:
        num_groups: The number of groups.
        forgetting: The weight :math:`\lambda`.
        accepts: The keywords ``integers`` and ``dicts`` of ``RowGuide``.
    """

    def __init__(
        self, encoder: nn.Module, shape: Sequence[int], num_groups: int, forgetting: float, **accepts: bool
    ) -> None:
        super().__init__(encoder, shape, **accepts)
        self.num_groups = num_groups
        self.forgetting = forgetting

    def forward(self, x: RowsLike, y: ArrayLike | None = None, group: ArrayLike | None = None) -> Tensor:
        r"""Draw :math:`z \sim q(z \mid x)` for each row and, if the groups are given, charge the penalty."""
        posterior = self.posterior(x)
        with pyro.plate("rows", length(x), dim=-1):
            if group is not None:
                means = posterior.mean
                group = checks.groups(group, len(means), self.num_groups).to(means.device)
                penalty = self.forgetting * dependence(means, group, self.num_groups)
                with pyro.validation_enabled(False):  # Its check would force a GPU sync.
                    pyro.factor("group", penalty, has_rsample=True)
            return pyro.sample("z", posterior)
