"""Laws over a code vector: ours, and whatever a user's prior or encoder returns."""

import copy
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


def code_law(law: Any, source: str) -> TorchDistribution:
    """Return a torch or Pyro distribution as a Pyro one whose event is the last axis."""
    if not isinstance(law, Distribution):
        raise TypeError(f"the {source} must return a distribution, not {type(law).__name__}")
    if not isinstance(law, TorchDistributionMixin):
        law = copy.copy(law)
        law.__class__ = _with_pyro_methods(law.__class__)
    if not law.event_shape and law.batch_shape:
        law = law.to_event(1)
    if len(law.event_shape) != 1:
        raise ValueError(f"the {source} must return a law over vectors, not shape {list(law.event_shape)}")
    return law


def shared_draws(law: Distribution, draws: int, seed: int) -> Tensor:
    """Draw [draws, rows, latent] codes for averaging over.

    Gaussian rows share one set of mirrored noise vectors. That lowers the error of an average,
    and makes each row's result independent of the rows around it.
    """
    if not (isinstance(law, Independent) and isinstance(law.base_dist, torch.distributions.Normal)):
        return law.sample((draws,))
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn((draws + 1) // 2, 1, *law.event_shape, generator=generator)
    return law.mean + law.base_dist.scale * torch.cat([noise, -noise])[:draws].to(law.mean)


@cache
def _with_pyro_methods(kind: type) -> type:
    return type(kind.__name__, (kind, TorchDistributionMixin), {})
