r"""The guide of the Multi-view Information Bottleneck: a Gaussian code for each of two views.

.. math:: z_1 \sim q_1 = q(z \mid v_1), \qquad z_2 \sim q_2 = q(z \mid v_2).

Each site has the weight ½ in the rate ``skl``, the symmetrised KL. Given one input, :math:`v_1` and
:math:`v_2` are two random augmentations of it. Given more than two views, they are two sets into which each
row's views are split at random, afresh at each step, and the posterior of a set is ``fused`` from those of
its views.
"""

from collections.abc import Callable, Sequence

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from torch import Tensor

from pyro_ib.core.handlers import only_rows
from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.nn.views import Gaussian, ViewEncoders, Views, batch_rows, paired
from pyro_ib.utils.inputs import moved
from pyro_ib.utils.sparse import RowsLike


class MIBGuide(Program):
    """Draws the two codes of each row. Rows with fewer than two views are masked.

    Args:
        encoders: Map each view to the mean and the standard deviation of its code.
        augment: Makes a random view of a batch, for a MIB that is given one input.
    """

    def __init__(self, encoders: ViewEncoders, augment: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.encoders = encoders
        self.augment = augment

    def forward(self, view_1: RowsLike, view_2: RowsLike | None = None, *more: RowsLike) -> None:
        views = self.encoders.checked((view_1, view_2, *more))
        rows = pyro.plate("rows", batch_rows(view_1), dim=-1)
        q1, q2 = self.posteriors(views)
        with only_rows(paired(views.present), self.encoders.device), rows:
            _send("posterior_1", q1)
            _send("posterior_2", q2)
            with poutine.scale(scale=0.5):
                pyro.sample("z1", diagonal_normal(*q1), infer={"rate": "skl", "dims": ["latent"]})
                pyro.sample("z2", diagonal_normal(*q2), infer={"rate": "skl", "dims": ["latent"]})

    def posteriors(self, views: Views) -> list[Gaussian]:
        """Return :math:`q_1` and :math:`q_2`."""
        values = [moved(view, self.encoders.device) for view in views.values]
        if len(values) == 1:
            values = [self._augmented(values[0]), self._augmented(values[0])]
        posteriors = self.encoders(values)
        if len(posteriors) == 2:
            return posteriors
        first, second = _split_at_random(views.weights(like=posteriors[0].loc))
        return [fused(posteriors, first), fused(posteriors, second)]

    def _augmented(self, x: Tensor) -> Tensor:
        if self.augment is None:
            raise ValueError(
                "this MIB needs two views, (view_1, view_2); MIB(features) augments a single one"
            )
        return self.augment(x.clone())


def fused(posteriors: Sequence[Gaussian], members: Tensor) -> Gaussian:
    """Return the geometric mean of the posteriors of each row's ``members``, 0 or 1 for [rows, views].

    Its precision is the mean of theirs, and a view counts for more where it is surer. A row with no member
    gets the standard Normal.
    """
    loc = torch.stack([each.loc for each in posteriors], 1)
    scale = torch.stack([each.scale for each in posteriors], 1)
    count = members.sum(1, keepdim=True)
    precisions = members[..., None] / scale.square()
    total = precisions.sum(1).where(count > 0, 1)
    return Gaussian((precisions * loc).sum(1) / total, (count.clamp(min=1) / total).sqrt())


def _split_at_random(present: Tensor) -> tuple[Tensor, Tensor]:
    """Shuffle the views that each row has, [rows, views], and cut them at a uniformly drawn place."""
    ranks = (torch.rand_like(present) - present).argsort(1).argsort(1)  # Missing views come last.
    places = present.sum(1, keepdim=True) - 1
    cut = 1 + (torch.rand_like(places) * places).floor()
    return present * (ranks < cut), present * (ranks >= cut)


def _send(site: str, posterior: Gaussian) -> None:
    """Hand a posterior to the model, where it is the other code's prior.

    The site is masked, so it costs nothing, and ``hidden``, so it is not exported.
    """
    parameters = torch.cat([posterior.loc, posterior.scale.log()], -1)
    with poutine.mask(mask=False):
        pyro.sample(site, Delta(parameters, event_dim=1, validate_args=False), infer={"hidden": True})
