r"""The guide of the Conditional Entropy Bottleneck, which is the same as Deep VIB's.

By default :math:`q(z \mid x) = N(\mu(x), \mathrm{diag}\,\sigma(x)^2)`, where one network maps the
standardised row to :math:`\mu` and :math:`\sigma`. ``models/ceb.py`` has the prior, the likelihood and the
objective.
"""

import pyro
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_ib.guides.encoders import RowGuide
from pyro_ib.utils.inputs import length
from pyro_ib.utils.sparse import RowsLike


class CEBGuide(RowGuide):
    """The guide of ``CEBModel``."""

    def forward(self, x: RowsLike, y: ArrayLike | None = None) -> Tensor:
        r"""Draw :math:`z \sim q(z \mid x)` for each row. Only the model's prior sees ``y``."""
        posterior = self.posterior(x)
        with pyro.plate("rows", length(x), dim=-1):
            return pyro.sample("z", posterior)
