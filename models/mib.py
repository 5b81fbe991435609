"""The model side of the Multi-view Information Bottleneck."""

from typing import Any

import pyro
from torch import Tensor

from pyro_ib.core.handlers import among_paired
from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.models.critics import CosineCritic, info_nce, jensen_shannon, off_diagonal
from pyro_ib.models.priors import NormalPrior
from pyro_ib.utils import checks


class MIBModel(Program):
    r""":math:`z_1 \sim q(z \mid v_2)`, :math:`z_2 \sim q(z \mid v_1)`, and a critic that matches them.

    The two posteriors arrive from the guide through the masked sites ``posterior_1`` and
    ``posterior_2``, as means and log deviations, so that no view is encoded twice.
    """

    def __init__(self, latent: int, contrastive: bool, sharpness: float) -> None:
        super().__init__()
        self.contrastive = contrastive
        self.critic = CosineCritic(sharpness, offset=not contrastive)
        self.placeholder = NormalPrior(2 * latent)

    def forward(self, view_1: Any, view_2: Any = None, *more: Any) -> tuple[Tensor, Tensor]:
        rows = pyro.plate("rows", checks.paired_rows(view_1), dim=-1)
        with among_paired(checks.present_views((view_1, view_2, *more)), self.placeholder.loc):
            return self._matched(rows)

    def _matched(self, rows: pyro.plate) -> tuple[Tensor, Tensor]:
        with rows:
            with pyro.poutine.mask(mask=False):
                first, second = (pyro.sample(f"posterior_{view}", self.placeholder()) for view in (1, 2))
            with pyro.poutine.scale(scale=0.5):
                z1, z2 = (
                    pyro.sample(name, diagonal_normal(loc, log_scale.exp()))
                    for name, (loc, log_scale) in (("z1", second.chunk(2, -1)), ("z2", first.chunk(2, -1)))
                )
        scores = self.critic(z1, z2)
        if self.contrastive:
            info_nce(scores, rows)
        else:
            jensen_shannon(scores.diagonal(0, -2, -1), off_diagonal(scores), rows)
        return z1, z2
