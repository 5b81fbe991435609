"""Any pair's code on some data, with a mean and a standard deviation for each item and dimension."""

import math
from dataclasses import dataclass

import torch
from pyro.distributions import Delta
from torch import Tensor
from torch.distributions import Distribution, Normal

from pyro_ib.core.draws import Draws
from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.core.passes import NoSiteError, Pass
from pyro_ib.core.sites import base
from pyro_ib.diagnostics.predictive import left_out
from pyro_ib.distributions.codes import moments
from pyro_ib.inference.batches import gathered
from pyro_ib.information.brackets import gaussian_log_densities
from pyro_ib.utils.inputs import Inputs, constants, rows_in, select, spaced_rows
from pyro_ib.utils.precision import as_float64

ACTIVE = 0.01
"""A dimension is in use if its means vary by at least this share of its noise variance."""
CHUNK_ENTRIES = 1 << 22


@dataclass(frozen=True)
class Code:
    """The codes of some items, flattened.

    Attributes:
        mean: [items, dimensions].
        scale: Their standard deviations, or ``None`` for codes that are points.
        posterior: The posterior of these items, if it is not the Gaussian of that mean and scale.
        prior: The prior, if one distribution serves all the items.
        items: Which of the data's items these are.
    """

    mean: Tensor
    scale: Tensor | None
    posterior: Distribution | None
    prior: Distribution | None
    items: Tensor

    def signal_to_noise(self) -> Tensor:
        """Return, for each dimension, the variance of the means over the mean variance."""
        noise = 1e-6 if self.scale is None else self.scale.square().mean(0)
        return self.mean.var(0, correction=0) / noise

    def rate_by_dimension(self) -> Tensor:
        """Return each dimension's mean KL from the Gaussian that fits it best."""
        if self.scale is None:
            raise ValueError("codes that are points have no finite rate; build the pair with gaussian=True")
        total = self.mean.var(0, correction=0) + self.scale.square().mean(0)
        return total.log() / 2 - self.scale.clamp(min=1e-6).log().mean(0)

    def draw(self) -> tuple[Tensor, Tensor] | None:
        """Return a code z_i for each item and log q(z_i | x_j), [i, j], if the posterior can score them."""
        if self.posterior is not None:
            return _drawn_and_scored(self.posterior)
        assert self.scale is not None
        mean, scale = as_float64(self.mean), as_float64(self.scale)
        z = mean + scale * torch.randn_like(mean)
        constant = mean.shape[1] * math.log(2 * math.pi) / 2
        return z, gaussian_log_densities(z, mean, scale) - constant

    def log_prior(self, z: Tensor) -> Tensor:
        """Return the prior's log-density of flat codes."""
        assert self.prior is not None
        z = z.to(self.mean).reshape(len(z), 1, *self.prior.event_shape)
        chunk = max(
            CHUNK_ENTRIES // (self.prior.batch_shape + self.prior.event_shape).numel() // 16, 1
        )  # A mixture has further axes.
        return as_float64(torch.cat([self.prior.log_prob(part)[:, 0] for part in z.split(chunk)]))

    def projected_prior(self, plane: Tensor, count: int) -> Tensor:
        """Return about ``count`` codes from the prior, projected on the columns of ``plane``."""
        assert self.prior is not None
        at_once = self.prior.batch_shape.numel()
        samples = max(min(CHUNK_ENTRIES // len(plane), count) // at_once, 1)
        parts = [
            self.prior.sample((samples,)).reshape(-1, len(plane)).cpu().to(plane) @ plane
            for _ in range(math.ceil(count / (samples * at_once)))
        ]
        return torch.cat(parts)


def _drawn_and_scored(posterior: Distribution) -> tuple[Tensor, Tensor] | None:
    z = posterior.sample()
    try:
        rows = [posterior.log_prob(part[:, None].expand(-1, *z.shape)) for part in z.split(32)]
    except (NotImplementedError, KeyError):  # Pyro's flows that have no inverse score only their own draw.
        return None
    return as_float64(z.reshape(len(z), -1)), as_float64(torch.cat(rows)).nan_to_num(-math.inf)


def code_of(pair: Pair, data: object, most: int) -> Code | None:
    """Return the code of at most ``most`` evenly spaced items, if the pair has one for each item."""
    require_pair(pair)
    inputs = gathered(pair, data)
    if not inputs:
        return None
    try:
        # Rows are chosen before they are encoded, and the items of data that cannot be cut afterwards.
        rows = rows_in(inputs)
        is_cut = rows > most and not pair.structure(pair.completed(inputs, Pass.encoded)).tied
        if is_cut:
            items = spaced_rows(rows, most)
            inputs = select(inputs, items)
        posterior = pair.posterior(inputs)
    except NoSiteError:
        return None
    with pair.evaluating():
        mean, scale = (each.reshape(posterior.batch_shape[0], -1) for each in moments(posterior))
    encoded = len(mean)
    if not is_cut:
        items = spaced_rows(encoded, min(encoded, most))
        mean, scale = mean[items], scale[items]
    is_gaussian, is_point = (isinstance(base(posterior), kind) for kind in (Normal, Delta))
    own = None if is_gaussian or len(mean) < encoded else posterior
    return Code(mean, None if is_point else scale, own, _shared_prior(pair, inputs), items)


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
