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
B = TypeVar("B", bound=Bounds)


def contrasts(
    loc: Tensor, scale: Tensor, seed: int = 0, strata: Tensor | None = None, codes: int = CODES
) -> tuple[Tensor, Tensor, float]:
    """Return each item's term of the lower and of the upper bound, and the lower one's ceiling.

    Args:
        strata: A number for each item. Items are then compared only within one, which bounds I(X;Z|S).
    """
    loc, scale = (each.detach().reshape(len(loc), -1).cpu().double() for each in (loc, scale))
    stream, draws = torch.Generator().manual_seed(seed), min(math.ceil(codes / len(loc)), 16)
    order = torch.randperm(len(loc), generator=stream, device="cpu")
    kinds = torch.zeros(len(loc), device="cpu") if strata is None else strata.cpu()[order]
    lower, upper, ceiling = torch.zeros(3, len(loc), dtype=torch.float64, device="cpu")
    for kind in kinds.unique():
        items = order[kinds == kind]
        for part in items.tensor_split(math.ceil(len(items) / COMPARED)):
            count, (mean, deviation) = len(part), (loc[part] - loc[part].mean(0), scale[part])
            precision = deviation**-2
            weights = torch.cat([-precision / 2, mean * precision], 1).T
            constant = -(mean**2 * precision / 2 + deviation.log()).sum(1)
            ceiling[part] = math.log(count)
            for _ in range(draws):
                noise = torch.randn(mean.shape, generator=stream, dtype=mean.dtype, device="cpu")
                z, own = mean + deviation * noise, -(noise**2 / 2 + deviation.log()).sum(1)
                others = torch.addmm(constant, torch.cat([z * z, z], 1), weights).fill_diagonal_(-math.inf)
                peak = others.amax(1).clamp_(min=-1e300)
                rest = others.sub_(peak[:, None]).float().clamp_(min=-80).exp_().sum(1).log() + peak
                lower[part] += (own - torch.logaddexp(own, rest) + math.log(count)) / draws
                upper[part] += (own - rest + math.log(count - 1)) / draws if count > 1 else math.inf
    return lower, upper, ceiling.mean().item()


def bracketed(
    bounds: B,
    loc: Tensor,
    scale: Tensor,
    seed: int = 0,
    quantity: str | None = None,
    strata: Tensor | None = None,
    codes: int = CODES,
) -> B:
    """Return ``bounds`` with both bounds added. They are on its rate's quantity, unless one is named."""
    lower, upper, ceiling = contrasts(loc, scale, seed, strata, codes)
    quantity, unit = quantity or bounds.rate.quantity, bounds.rate.unit
    (low, low_error), (high, high_error) = mean_and_error(lower), mean_and_error(upper)
    return replace(
        bounds,
        rate_lower=Figure(quantity, low, "lower bound", low_error, ceiling, unit),
        rate_upper=Figure(quantity, high, "upper bound", high_error, unit=unit),
    )
