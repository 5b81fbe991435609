r"""A mixture of diagonal Gaussians whose log-density is one matrix product.

Expanding the square, component :math:`i` has

.. math:: \log w_i N(z; \mu_i, \sigma_i^2) = [z^2, z] \cdot [-1/(2\sigma_i^2), \mu_i/\sigma_i^2] + c_i,

so no tensor of size items × components × dimensions is made. The expansion cancels digits when a
component lies very many of its own standard deviations from the mixture's centre: in float32 the
error is about :math:`10^{-7} \sum_d (\mu_d/\sigma_d)^2` nats.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from pyro_ib.distributions import kernels

KERNEL_COST = 25
"""The blockwise kernel needs this many times more entries than other kernels before it gains."""


class GaussianMixture(TorchDistribution):
    """One mixture, shared by the whole batch.

    Args:
        logits: Unnormalised log-weights, [components].
        loc: Means, [components, dimensions].
        scale: Standard deviations, [components, dimensions].
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector

    def __init__(self, logits: Tensor, loc: Tensor, scale: Tensor, batch_shape: Sequence[int] = ()) -> None:
        self.logits, self.loc, self.scale = logits, loc, scale
        super().__init__(torch.Size(batch_shape), loc.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "GaussianMixture":
        return GaussianMixture(self.logits, self.loc, self.scale, batch_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = torch.Size([*sample_shape, *self.batch_shape])
        with torch.no_grad():
            chosen = torch.multinomial(self.logits.softmax(-1), shape.numel(), replacement=True).view(shape)
            return torch.normal(self.loc[chosen], self.scale[chosen])

    def log_prob(self, value: Tensor) -> Tensor:
        centre = self.loc.detach().mean(0)
        z, loc = value - centre, self.loc - centre
        precision = self.scale**-2
        constant = (
            self.logits.log_softmax(-1)
            - (0.5 * loc**2 * precision + self.scale.log()).sum(-1)
            - 0.5 * loc.shape[-1] * math.log(2 * math.pi)
        )
        weight = torch.cat([-0.5 * precision, loc * precision], -1)
        powers = torch.cat([z * z, z], -1)
        entries = math.prod(z.shape[:-1]) * len(weight)
        if z.ndim > 1 and kernels.pays(z, entries // KERNEL_COST):
            parts = powers.flatten(0, -2), weight, constant
            learns = any(each.requires_grad for each in parts)
            density = kernels.LogSumExpOfProduct.apply(*parts, learns).view(z.shape[:-1])
        else:
            density = torch.nn.functional.linear(powers, weight, constant).logsumexp(-1)
        return density.expand(torch.broadcast_shapes(density.shape, self.batch_shape))
