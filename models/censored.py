"""The likelihood of measurements of which some are only bounds, such as "<0.5" (the Tobit model)."""

import pyro
import torch
from pyro import distributions as dist
from torch import Tensor
from torch.special import log_ndtr

from pyro_ib.models.likelihoods import Likelihood


def observe_censored(likelihood: Likelihood, z: Tensor, y: Tensor, censored: Tensor) -> Tensor:
    r"""Observe a Gaussian target, :math:`N(\mu, \sigma^2)`, or on which side of a bound it fell.

    The site ``y`` holds the exact entries. The site ``beyond_bound`` holds the others, each of which has the
    probability :math:`\Phi(c \, (\mu - y) / \sigma)`. Both costs are means over all the labelled rows.

    Args:
        censored: :math:`c`, for each entry of ``y``: -1 if the true value lies below it, 1 if above, and 0
            if it is exact.
    """
    known = likelihood.known(y)
    exact = known & (censored == 0)
    bounded = known & (censored != 0)
    infer = {"per": likelihood.labelled(y).sum(), "dims": likelihood.dims}
    y = likelihood.filled(y, known)

    normal = likelihood.entries(z)
    margin = censored * (normal.mean - y) / normal.stddev
    is_beyond = dist.Bernoulli(logits=log_ndtr(margin) - log_ndtr(-margin), validate_args=False)
    is_beyond = is_beyond.mask(bounded).to_event(len(likelihood.dims))
    pyro.sample("beyond_bound", is_beyond, obs=torch.ones_like(y), infer=infer | {"hidden": True})
    return pyro.sample("y", likelihood(z, exact), obs=y, infer=infer)
