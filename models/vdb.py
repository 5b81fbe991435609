"""The discriminator side of the Variational Discriminator Bottleneck."""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import distributions as dist
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.kernels import tracing
from pyro_ib.models.priors import NormalPrior
from pyro_ib.nn.mix import equal_mix, sources, weighted


class VDBModel(Program):
    r""":math:`z \sim N(0, I)`, :math:`y \sim Bernoulli(D(z))`, with real and generated rows weighted alike.

    Args:
        head: Maps codes and their rows to logits.
        penalty: The weight of the mean squared gradient of ``at_mean``, a logit, on real rows.
    """

    def __init__(
        self, latent: int, head: nn.Module, penalty: float, at_mean: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.prior, self.head = NormalPrior(latent), head
        self.penalty, self.at_mean = penalty, at_mean

    def forward(self, x: Any, y: Any = None) -> Tensor:
        like = self.prior.loc
        x = torch.as_tensor(x, dtype=like.dtype, device=like.device)
        y = None if y is None else sources(y, len(x)).to(like)
        if self.penalty and y is not None and torch.is_grad_enabled():
            cost = self.penalty * self._steepness(x, y)
            infer = {"per": 1, "figures": {"penalty": cost.detach()}}
            pyro.sample(
                "gradient_penalty", dist.Unit(-cost, validate_args=False), obs=x.new_empty(0), infer=infer
            )
        with pyro.plate("rows", len(x), dim=-1), weighted(None if y is None else equal_mix(y)):
            law = dist.Bernoulli(logits=self.head(pyro.sample("z", self.prior()), x), validate_args=False)
            # The two classes' mean losses are added, where their rates are averaged.
            return pyro.sample("y", law, obs=y, infer={"per": len(x) / 2})

    def _steepness(self, x: Tensor, real: Tensor) -> Tensor:
        if x.is_cpu and not tracing() and real.any():  # Elsewhere, picking rows would wait for the device.
            x, real = x[real > 0], real[real > 0]
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.at_mean(x).sum(), x, create_graph=True)
        return (slope.square().flatten(1).sum(1) * real).sum() / real.sum().clamp(min=1)


class LinearHead(nn.Linear):
    """A logit from the code alone."""

    def __init__(self, latent: int) -> None:
        super().__init__(latent, 1)

    def forward(self, z: Tensor, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(z).squeeze(-1)


class ShapedHead(nn.Module):
    """g(z_g) + γ h(z_h') − h(z_h) − log π(a | s). The last column of a row is log π."""

    def __init__(self, latent: int, discount: float) -> None:
        super().__init__()
        self.discount = discount
        self.reward, self.potential = nn.Linear(latent, 1), nn.Linear(latent, 1, bias=False)

    def forward(self, z: Tensor, x: Tensor) -> Tensor:
        reward, before, after = z.chunk(3, -1)
        return (self.reward(reward) + self.potential(self.discount * after - before)).squeeze(-1) - x[:, -1]
