r"""The model of the Multi-view Information Bottleneck (Federici, Dutta, Forré, Kushman and Akata, 2020).

If two views are mutually redundant for a label, a code of one that keeps all they share keeps all that
either says of the label. The rest, :math:`I(z_1; v_1 \mid v_2)`, is at most :math:`KL(q_1 \| q_2)` for the
posteriors :math:`q_i = q(z \mid v_i)`, and the same holds the other way round. So MIB minimises, per row,

.. math:: -I(z_1; z_2) + \frac{\beta}{2} \left[ KL(q_1 \| q_2) + KL(q_2 \| q_1) \right].

The second term, a symmetrised KL, is the rate ``skl``: the prior of each code is the other code's posterior,
and gradients pass through both. The distortion stands in for the first term. It is the loss of a critic that
gives the score :math:`T_{ij}` to row i's first code and row j's second. The sites ``joint`` and ``shuffled``
give the Jensen-Shannon loss, or ``joint`` alone gives InfoNCE's:

.. math:: E_i[-\log \sigma(T_{ii})] + E_{i \ne j}[-\log(1 - \sigma(T_{ij}))], \qquad
          E_i[-\log \mathrm{softmax}_j(T_{ij})_i].
"""

import pyro
from pyro import poutine
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyro_ib.core.handlers import only_rows
from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.models.critics import CosineCritic, info_nce, jensen_shannon, off_diagonal
from pyro_ib.models.priors import NormalPrior
from pyro_ib.nn.views import batch_rows, paired, presence
from pyro_ib.utils.sparse import RowsLike


class MIBModel(Program):
    r""":math:`z_1 \sim q_2`, :math:`z_2 \sim q_1`, and a critic that matches the two codes of each row.

    Args:
        latent: The width of a code.
        views: The number of views that a row can have. Rows with fewer than two are masked.
        contrastive: Whether the critic's loss is ``info_nce``, and not ``jensen_shannon``.
        sharpness: That of the ``CosineCritic``.
    """

    def __init__(self, latent: int, views: int, contrastive: bool, sharpness: float) -> None:
        super().__init__()
        self.views = views
        self.contrastive = contrastive
        self.critic = CosineCritic(sharpness, offset=not contrastive)
        self.placeholder = NormalPrior(2 * latent)

    def forward(
        self, view_1: RowsLike, view_2: RowsLike | None = None, *more: RowsLike
    ) -> tuple[Tensor, Tensor]:
        rows = pyro.plate("rows", batch_rows(view_1), dim=-1)
        present = presence((view_1, view_2, *more), self.views)
        with only_rows(paired(present), self.placeholder.loc.device):
            with rows:
                q1 = self._receive("posterior_1")
                q2 = self._receive("posterior_2")
                with poutine.scale(scale=0.5):
                    z1 = pyro.sample("z1", q2)
                    z2 = pyro.sample("z2", q1)

            scores = self.critic(z1, z2)  # [rows, rows], with each row's own pair on the diagonal
            if self.contrastive:
                info_nce(scores, rows)
            else:
                jensen_shannon(scores.diagonal(0, -2, -1), off_diagonal(scores), rows)
        return z1, z2

    def _receive(self, site: str) -> TorchDistribution:
        """Return a posterior that the guide sent, so that no view is encoded twice.

        The site is masked, so it costs nothing, and ``placeholder`` only gives it a shape.
        """
        with poutine.mask(mask=False):
            loc, log_scale = pyro.sample(site, self.placeholder()).chunk(2, -1)
        return diagonal_normal(loc, log_scale.exp())
