"""Gaussians with one standard deviation for all the entries of a vector."""

from typing import Any

import torch
from pyro.distributions import Independent, Normal
from torch import Tensor, nn
from torch.distributions import register_kl


class Spherical(Independent):
    """The diagonal Gaussian with means [..., width] and standard deviations [..., 1].

    Its draws and its KL take fewer passes over the entries than a Normal's.
    """

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        super().__init__(Normal(loc, scale, validate_args=False), 1, validate_args=False)
        self.scale = scale

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Spherical":
        return Spherical(self.mean.expand(*batch_shape, -1), self.scale.expand(*batch_shape, 1))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = torch.randn(self.shape(sample_shape), dtype=self.mean.dtype, device=self.mean.device)
        return self.mean.addcmul(self.scale, noise)


@register_kl(Spherical, Spherical)
def _divergence(posterior: Spherical, prior: Spherical) -> Tensor:
    unit = prior.scale[..., 0]
    ratio = posterior.scale[..., 0] / unit
    distance = torch.linalg.vector_norm(posterior.mean - prior.mean, dim=-1) / unit
    return (distance.square() + posterior.event_shape[0] * (ratio.square() - 1 - 2 * ratio.log())) / 2


class SphericalHead(nn.Module):
    """Puts a Gaussian around each row. Its scale is read off the row, and starts near ``unit`` / 8."""

    def __init__(self, width: int, unit: float) -> None:
        super().__init__()
        self.linear, self.unit = nn.Linear(width, 1), unit

    def forward(self, rows: Tensor) -> Spherical:
        return Spherical(rows, self.unit * (nn.functional.softplus(self.linear(rows) - 2) + 1e-5))


class SphericalPrior(nn.Module):
    """The Gaussian around 0 with the standard deviation ``unit``."""

    loc: Tensor

    def __init__(self, width: int, unit: float) -> None:
        super().__init__()
        self.unit = unit
        self.register_buffer("loc", torch.zeros(width, device=torch.get_default_device()), persistent=False)

    def forward(self) -> Spherical:
        return Spherical(self.loc, self.loc.new_full([1], self.unit))
