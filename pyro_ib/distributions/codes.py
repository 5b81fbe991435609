"""Distributions over a code vector: ours, and whatever a user's prior or encoder returns."""

import copy
from collections.abc import Sequence
from functools import cache

import torch
from pyro.distributions import Normal, TorchDistribution
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor
from torch.distributions import Distribution, Independent

MOMENT_DRAWS = 256


def diagonal_normal(loc: Tensor, scale: Tensor) -> TorchDistribution:
    """Return a Gaussian over the last axis, without the argument checks that wait for the device."""
    return Normal(loc, scale, validate_args=False).to_event(1)


def pyro_distribution(output: object, source: str) -> TorchDistribution:
    """Return a torch or Pyro distribution as a Pyro one. ``source`` names the module that returned it."""
    if not isinstance(output, Distribution):
        raise TypeError(f"the {source} must return a distribution, not {type(output).__name__}")
    if isinstance(output, TorchDistributionMixin):
        return output
    twin = copy.copy(output)
    kind: type = type(output)
    twin.__class__ = _with_pyro_methods(kind)
    return twin


def code_distribution(output: object, source: str) -> TorchDistribution:
    """Return a torch or Pyro distribution as a Pyro one whose event is the last axis."""
    distribution = pyro_distribution(output, source)
    if not distribution.event_shape and distribution.batch_shape:
        distribution = distribution.to_event(1)
    if len(distribution.event_shape) != 1:
        shape = list(distribution.event_shape)
        raise ValueError(f"the {source} must return a distribution over vectors, not shape {shape}")
    return distribution


def moments(distribution: Distribution) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation, or those of 256 draws if there is no finite closed form."""
    try:
        mean, stddev = distribution.mean, distribution.stddev
    except NotImplementedError:  # This is how torch says that there is no closed form.
        return _sample_moments(distribution)
    if mean.is_meta or mean.isfinite().all():
        return mean, stddev
    return _sample_moments(distribution)


def mirrored_noise(shape: Sequence[int], draws: int, seed: int) -> Tensor:
    """Return standard Normal noise, [draws, *shape], whose second half is the negative of its first."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn((draws + 1) // 2, *shape, generator=generator, device="cpu")
    return torch.cat([noise, -noise])[:draws]


def shared_draws(posterior: Distribution, draws: int, seed: int) -> Tensor:
    """Draw [draws, rows, latent] codes for averaging over. Gaussian rows share their noise."""
    if isinstance(posterior, Independent) and isinstance(posterior.base_dist, torch.distributions.Normal):
        noise = mirrored_noise((1, *posterior.event_shape), draws, seed).to(posterior.mean)
        return posterior.mean + posterior.base_dist.scale * noise
    return posterior.sample((draws,))


def _sample_moments(distribution: Distribution) -> tuple[Tensor, Tensor]:
    draws = distribution.sample((MOMENT_DRAWS,))
    if not draws.is_floating_point():
        draws = draws.float()
    return draws.mean(0), draws.std(0)


@cache
def _with_pyro_methods(kind: type) -> type:
    return type(kind.__name__, (kind, TorchDistributionMixin), {})
