"""Laws over a code vector: ours, and whatever a user's prior or encoder returns."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from pyro.distributions import Normal, TorchDistribution
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor
from torch.distributions import Distribution, Independent


def diagonal_normal(loc: Tensor, scale: Tensor) -> TorchDistribution:
    """Return a Gaussian over the last axis, without the argument checks that wait for the device."""
    return Normal(loc, scale, validate_args=False).to_event(1)


def pyro_law(law: Any, source: str) -> TorchDistribution:
    """Return a torch or Pyro distribution as a Pyro one."""
    if not isinstance(law, Distribution):
        raise TypeError(f"the {source} must return a distribution, not {type(law).__name__}")
    if not isinstance(law, TorchDistributionMixin):
        law = copy.copy(law)
        law.__class__ = _with_pyro_methods(law.__class__)
    return law


def code_law(law: Any, source: str) -> TorchDistribution:
    """Return a distribution as a Pyro one whose event is the last axis."""
    law = pyro_law(law, source)
    if not law.event_shape and law.batch_shape:
        law = law.to_event(1)
    if len(law.event_shape) != 1:
        raise ValueError(f"the {source} must return a law over vectors, not shape {list(law.event_shape)}")
    return law


def moments(law: Distribution) -> tuple[Tensor, Tensor]:
    """Return a law's mean and deviation, or those of 256 draws if it has no closed form for them."""
    with suppress(NotImplementedError):
        if (mean := law.mean).is_meta or mean.isfinite().all():
            return mean, law.stddev
    draws = law.sample((256,))
    draws = draws if draws.is_floating_point() else draws.float()
    return draws.mean(0), draws.std(0)


def mirrored_noise(shape: Sequence[int], draws: int, seed: int) -> Tensor:
    """Return standard Normal noise, [draws, *shape], whose second half is the negative of its first."""
    noise = torch.randn((draws + 1) // 2, *shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return torch.cat([noise, -noise])[:draws]


def shared_draws(law: Distribution, draws: int, seed: int) -> Tensor:
    """Draw [draws, rows, latent] codes for averaging over. Gaussian rows share their noise."""
    if not (isinstance(law, Independent) and isinstance(law.base_dist, torch.distributions.Normal)):
        return law.sample((draws,))
    return law.mean + law.base_dist.scale * mirrored_noise((1, *law.event_shape), draws, seed).to(law.mean)


@cache
def _with_pyro_methods(kind: type) -> type:
    return type(kind.__name__, (kind, TorchDistributionMixin), {})
