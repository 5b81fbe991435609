"""Any pair's code on some data, with a mean and a deviation for each item and dimension."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from pyro_ib.core.draws import Draws
from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.core.passes import NoSiteError, Pass
from pyro_ib.core.sites import base, is_point
from pyro_ib.diagnostics.predictive import left_out
from pyro_ib.distributions.codes import moments
from pyro_ib.inference.batches import gathered
from pyro_ib.utils.inputs import Inputs, constants, rows_in, select, spaced_rows
from pyro_ib.utils.precision import widened

ACTIVE = 0.01
"""A dimension is in use if its means vary by at least this share of its noise variance."""


@dataclass(frozen=True)
class Code:
    """``deviation`` is ``None`` for points. ``prior`` is ``None`` unless one law serves all items."""

    mean: Tensor
    deviation: Tensor | None
    law: Any
    """The posterior of these items, if it is not the Gaussian of that mean and deviation."""
    prior: Any
    items: Tensor
    """Which of the data's items these are."""

    def signal_to_noise(self) -> Tensor:
        """Return, for each dimension, the variance of the means over the mean variance."""
        noise = 1e-6 if self.deviation is None else self.deviation.square().mean(0)
        return self.mean.var(0, correction=0) / noise

    def rate_by_dimension(self) -> Tensor:
        """Return each dimension's mean KL from the Gaussian that fits it best."""
        if self.deviation is None:
            raise ValueError("codes that are points have no finite rate; build the pair with gaussian=True")
        total = self.mean.var(0, correction=0) + self.deviation.square().mean(0)
        return total.log() / 2 - self.deviation.clamp(min=1e-6).log().mean(0)

    def draw(self) -> tuple[Tensor, Tensor] | None:
        """Return a code for each item, and any log-densities, [codes, every item's posterior]."""
        assert self.deviation is not None
        if self.law is not None:
            z = self.law.sample()
            with suppress(NotImplementedError, KeyError):  # Some flows score only their own last draw.
                rows = [self.law.log_prob(part[:, None].expand(-1, *z.shape)) for part in z.split(32)]
                return widened(z.reshape(len(z), -1)), widened(torch.cat(rows)).nan_to_num(-math.inf)
            return None
        mean, deviation = widened(self.mean), widened(self.deviation)
        z = mean + deviation * torch.randn_like(mean)
        rows = [((part[:, None] - mean) / deviation).square().sum(-1) for part in z.split(32)]
        return z, -torch.cat(rows) / 2 - deviation.log().sum(-1) - z.shape[1] * math.log(2 * math.pi) / 2

    def log_prior(self, z: Tensor) -> Tensor:
        """Return the prior's log-density of flat codes."""
        z = z.to(self.mean).reshape(len(z), 1, *self.prior.event_shape)
        return widened(torch.cat([self.prior.log_prob(part)[:, 0] for part in z.split(8)]))

    def prior_draws(self, count: int) -> Tensor:
        """Return about ``count`` flat codes from the prior."""
        return self.prior.sample((count // self.prior.batch_shape.numel() + 1,)).reshape(
            -1, self.mean.shape[1]
        )


def code_of(pair: Pair, data: Any, most: int) -> Code | None:
    """Return the code of at most ``most`` evenly spaced items, if the pair has one for each item."""
    require_pair(pair)
    inputs = gathered(pair, data)
    if not inputs:
        return None
    cut = rows_in(inputs) > most and not pair.structure(pair.completed(inputs, Pass.encoded)).tied
    items = spaced_rows(rows_in(inputs), min(rows_in(inputs), most))
    inputs = select(inputs, items) if cut else inputs
    try:
        law = pair.posterior(inputs)
    except NoSiteError:
        return None
    with pair.evaluating():
        prior = _shared_prior(pair, inputs)
        mean, deviation = (each.reshape(law.batch_shape[0], -1) for each in moments(law))
    other = None if isinstance(base(law), Normal) else law
    if not cut:
        items = spaced_rows(len(mean), min(len(mean), most))
        mean, deviation, other = mean[items], deviation[items], other if len(items) == len(mean) else None
    return Code(mean, None if is_point({"fn": law}) else deviation, other, prior, items)


def _shared_prior(pair: Pair, inputs: Inputs) -> Distribution | None:
    """Return the code's prior if it is the same for all items, whatever arguments were left out."""
    missing = left_out(pair, inputs)
    scores = []
    for fill in (0, 1) if missing else (0,):
        complete = pair.checked((*inputs, *constants(missing, rows_in(inputs), fill))) if missing else inputs
        with pair.evaluating():
            run = Draws.once(pair, complete)
            site = run.code
            if site is None or site["mask"] is False or run.structure.sums or site["name"] not in run.model:
                return None
            prior = run.model[site["name"]]["fn"]
            scores.append(prior.log_prob(site["value"][:1]))
    is_shared = all(each.ndim == 1 and each.allclose(scores[0][:1]) for each in scores)
    return prior if is_shared else None
