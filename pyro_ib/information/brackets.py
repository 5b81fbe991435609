r"""Bounds on I(X;Z) from both sides, for a Gaussian code. Its density is known, so they need no critic.

With :math:`z_i \sim q(z \mid x_i)` for K items (Poole and others, 2019),

.. math:: E \log \frac{q(z_i \mid x_i)}{\frac1K \sum_j q(z_i \mid x_j)} \le I(X;Z)
          \le E \log \frac{q(z_i \mid x_i)}{\frac1{K-1} \sum_{j \ne i} q(z_i \mid x_j)}.

The left side cannot pass log K. Well below that the two meet, and near it the right side grows loose.
"""

import math
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from pyro_ib.information.bounds import Bounds, Figure, mean_and_error

COMPARED = 1024
"""K, the most items that are compared with one another."""
CODES = 4096
"""Of few items, each is drawn several times, to make about this many codes."""
MOST_DRAWS = 16
B = TypeVar("B", bound=Bounds)


def contrasts(
    loc: Tensor, scale: Tensor, seed: int = 0, strata: Tensor | None = None, codes: int = CODES
) -> tuple[Tensor, Tensor, float]:
    """Return each item's term of the lower and of the upper bound, and the lower one's ceiling.

    Args:
        strata: A number for each item. Items are then compared only within one, which bounds I(X;Z|S).
    """
    items = len(loc)
    loc, scale = (each.detach().reshape(items, -1).cpu().double() for each in (loc, scale))
    stream = torch.Generator().manual_seed(seed)
    draws = min(math.ceil(codes / items), MOST_DRAWS)
    order = torch.randperm(items, generator=stream, device="cpu")
    strata = torch.zeros(items, device="cpu") if strata is None else strata.cpu()[order]

    lower, upper, ceiling = torch.zeros(3, items, dtype=torch.float64, device="cpu")
    for stratum in strata.unique():
        members = order[strata == stratum]
        for batch in members.tensor_split(math.ceil(len(members) / COMPARED)):
            count = len(batch)
            ceiling[batch] = math.log(count)
            for _ in range(draws):
                own, others = _log_densities(loc[batch], scale[batch], stream)
                lower[batch] += (own - torch.logaddexp(own, others) + math.log(count)) / draws
                upper[batch] += (own - others + math.log(count - 1)) / draws if count > 1 else math.inf
    return lower, upper, ceiling.mean().item()


def _log_densities(loc: Tensor, scale: Tensor, stream: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw each item's code. Return log q(z_i | x_i) and log Σ_{j≠i} q(z_i | x_j), but for a constant."""
    noise = torch.randn(loc.shape, generator=stream, dtype=loc.dtype, device="cpu")
    z = loc + scale * noise
    own = -(noise**2 / 2 + scale.log()).sum(1)
    others = gaussian_log_densities(z, loc, scale).fill_diagonal_(-math.inf)

    # This is logsumexp in single precision, kept clear of the slow subnormal numbers.
    peak = others.amax(1).clamp_(min=-1e300)
    return own, others.sub_(peak[:, None]).float().clamp_(min=-80).exp_().sum(1).log() + peak


def gaussian_log_densities(z: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    """Return log N(z_i; loc_j, scale_j), [i, j], without its term in 2π.

    That is linear in z² and z, so all of them are one product of matrices.
    """
    centre = loc.mean(0)
    z, loc, precision = z - centre, loc - centre, scale**-2
    coefficients = torch.cat([-precision / 2, loc * precision], 1).T
    constant = -(loc**2 * precision / 2 + scale.log()).sum(1)
    return torch.addmm(constant, torch.cat([z * z, z], 1), coefficients)


def bracketed(
    bounds: B,
    loc: Tensor,
    scale: Tensor,
    seed: int = 0,
    quantity: str | None = None,
    strata: Tensor | None = None,
    codes: int = CODES,
    units: Tensor | None = None,
) -> B:
    """Return ``bounds`` with both bounds added. They are on its rate's quantity, unless one is named.

    Args:
        units: A number for each item, shared by those that depend on each other, for the standard errors.
    """
    lower, upper, ceiling = contrasts(loc, scale, seed, strata, codes)
    quantity, unit = quantity or bounds.rate.quantity, bounds.rate.unit
    low, low_error = mean_and_error(lower, units)
    high, high_error = mean_and_error(upper, units)
    return replace(
        bounds,
        rate_lower=Figure(quantity, low, "lower bound", low_error, ceiling, unit),
        rate_upper=Figure(quantity, high, "upper bound", high_error, unit=unit),
    )
