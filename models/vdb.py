r"""The model of the Variational Discriminator Bottleneck (Peng, Kanazawa, Toyer, Abbeel and Levine, 2019).

A discriminator D sees a code z, never the row x, and the code may keep at most :math:`I_c` nats of a row:

.. math:: L = E_\text{real}[-\log D(z)] + E_\text{generated}[-\log(1 - D(z))] + \beta K
              + w \, E_\text{real} \| \nabla_x \mathrm{logit} D(\mu(x)) \|^2.

The site ``y`` gives the first two terms. The site ``z`` gives the rate K, the mean of
:math:`KL(q(z \mid x) \| N(0, I))` over an equal mix of real and generated rows. The factor
``gradient_penalty`` gives the last term, where μ is the code's mean; it counts as distortion, so β does not
multiply it. After each step, inference moves β to :math:`\max(0, \beta + \alpha (K - I_c))`.
"""

from collections.abc import Callable

import pyro
import torch
from numpy.typing import ArrayLike
from pyro.distributions import Bernoulli
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.models.priors import NormalPrior
from pyro_ib.nn.mix import equal_mix, real_or_generated, weighted
from pyro_ib.utils.sparse import RowsLike


class VDBModel(Program):
    r""":math:`z \sim N(0, I)` and :math:`y \sim Bernoulli(D(z))`, with y = 1 for a real row.

    Args:
        latent: The width of the code.
        head: Maps codes to the logits of D. Only ``ShapedHead`` reads the rows, which it is also given.
        penalty: The weight w of the gradient penalty.
        logit_at_mean: Maps rows to the logits at their codes' means, through the guide's encoder.

    Attributes:
        unit: A scale for each column that multiplies the penalty's gradient, or ``None`` for 1.
    """

    unit: Tensor | None

    def __init__(
        self, latent: int, head: nn.Module, penalty: float, logit_at_mean: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.prior = NormalPrior(latent)
        self.head = head
        self.penalty = penalty
        self.logit_at_mean = logit_at_mean
        self.register_buffer("unit", None)

    def forward(self, x: RowsLike, y: ArrayLike | None = None) -> Tensor:
        like = self.prior.loc
        x = torch.as_tensor(x, device=like.device)
        y = real_or_generated(y, len(x), like)
        rows = pyro.plate("rows", len(x), dim=-1)

        figures = {}
        if self.penalty and y is not None and torch.is_grad_enabled():  # The penalty needs gradients.
            real_share = y.mean().clamp(min=1 / len(x))
            penalties = self.penalty * self._squared_slopes(x) * y / real_share  # A mean over the real rows.
            figures["penalty"] = penalties.detach().mean()
            with rows, pyro.validation_enabled(False):  # Its check would force a GPU sync.
                pyro.factor("gradient_penalty", -penalties)

        with rows, weighted(None if y is None else equal_mix(y)):
            z = pyro.sample("z", self.prior())
            verdict = Bernoulli(logits=self.head(z, x), validate_args=False)
            # The weighted sum is divided by half the rows, which adds the two kinds' mean losses.
            # A batch of one kind counts twice, so that a real and a generated batch sum to 2L.
            return pyro.sample("y", verdict, obs=y, infer={"per": len(x) / 2, "figures": figures})

    def _squared_slopes(self, x: Tensor) -> Tensor:
        dtype = self.prior.loc.dtype
        x = x.detach().to(torch.promote_types(x.dtype, dtype)).requires_grad_()
        (slopes,) = torch.autograd.grad(self.logit_at_mean(x).sum(), x, create_graph=True)
        if self.unit is not None:
            slopes = slopes * self.unit
        return slopes.square().flatten(1).sum(1).to(dtype)


class LinearHead(nn.Linear):
    """A logit that is linear in the code, or in its leaky ReLU if a ``negative_slope`` is given."""

    def __init__(self, latent: int, negative_slope: float | None = None) -> None:
        super().__init__(latent, 1)
        self.negative_slope = negative_slope

    def forward(self, z: Tensor, x: Tensor | None = None) -> Tensor:
        if self.negative_slope is not None:
            z = nn.functional.leaky_relu(z, self.negative_slope)
        return super().forward(z).squeeze(-1)


class ShapedHead(nn.Module):
    r"""VAIRL's logit for a row :math:`[s, s', \log \pi(a \mid s)]`, with a linear reward g and potential h.

    .. math:: g(z_g) + \gamma h(z_h') - h(z_h) - \log \pi(a \mid s).
    """

    def __init__(self, latent: int, discount: float) -> None:
        super().__init__()
        self.discount = discount
        self.reward = nn.Linear(latent, 1)
        self.potential = nn.Linear(latent, 1, bias=False)

    def forward(self, z: Tensor, x: Tensor) -> Tensor:
        z_g, z_h, next_z_h = z.chunk(3, -1)
        shaped_reward = self.reward(z_g) + self.potential(self.discount * next_z_h - z_h)
        log_policy = x[:, -1].to(z.dtype)
        return shaped_reward.squeeze(-1) - log_policy
