"""Discrete distributions over a ragged list of candidate neighbours.

A value has shape [..., heads, candidates] and says how often each candidate was drawn. Draws are
whole numbers that carry the gradient of their mean (straight-through). With a ``temperature`` they
are relaxed instead; ``log_prob`` and the KL are those of the discrete distribution either way.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, Self

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import register_kl
from torch.nn.functional import logsigmoid

from pyro_ib.distributions import kernels
from pyro_ib.utils.precision import widest


class Ragged(Protocol):
    """Candidates sorted by the node that may draw them, which ``row`` names."""

    @property
    def row(self) -> Tensor: ...
    @property
    def row_starts(self) -> Tensor: ...
    def row_sizes(self) -> Tensor: ...
    def row_sums(self, entries: Tensor) -> Tensor: ...


class Neighbors(TorchDistribution):
    """What the two distributions share. ``logits`` is [..., heads, candidates]."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.nonnegative, 2)
    has_rsample = True

    def __init__(self, logits: Tensor, sets: Ragged, temperature: float | None) -> None:
        self.logits, self.sets, self.temperature = logits, sets, temperature
        super().__init__(logits.shape[:-2], logits.shape[-2:], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    @property
    def probs(self) -> Tensor:
        """Each candidate's probability in one draw."""
        raise NotImplementedError

    @property
    def inclusion(self) -> Tensor:
        """Each candidate's probability of being drawn at all."""
        return self.probs

    def divergences(self, prior: "Neighbors") -> Tensor:
        """Return each candidate's share of the KL from ``prior``."""
        raise NotImplementedError

    def divergence_by_item(self, prior: "Neighbors") -> Tensor:
        """Return each node's share of the KL from ``prior``."""
        return self.sets.row_sums(self.divergences(prior).sum(-2))

    def compact(self, value: Tensor) -> Tensor:
        """Return draws in the least room that holds them."""
        return value.short() if self.temperature is None else value

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, dtype=self.logits.dtype, device=self.logits.device)


class BernoulliNeighbors(Neighbors):
    """A Bernoulli variable for each candidate."""

    @property
    def probs(self) -> Tensor:
        return self.logits.sigmoid()

    @property
    def mean(self) -> Tensor:
        return self.probs.expand(self.shape())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = self._uniform(self.shape(torch.Size(sample_shape)))
        if self.temperature is not None:
            return ((self.logits + noise.logit(1e-7)) / self.temperature).sigmoid()
        probs = self.probs
        return (noise < probs) + (probs - probs.detach())

    def log_prob(self, value: Tensor) -> Tensor:
        return (value * self.logits + logsigmoid(-self.logits)).sum((-2, -1))

    def divergences(self, prior: Neighbors) -> Tensor:
        return (
            self.probs * (self.logits - prior.logits) + logsigmoid(-self.logits) - logsigmoid(-prior.logits)
        )


class CategoricalNeighbors(Neighbors):
    """``draws`` draws with replacement from each node's candidates. A node with none draws nothing."""

    def __init__(
        self, logits: Tensor, sets: Ragged, draws: int, temperature: float | None, normalised: bool = False
    ) -> None:
        super().__init__(logits if normalised else _log_softmax(logits, sets), sets, temperature)
        self.draws = draws

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    @property
    def mean(self) -> Tensor:
        return self.draws * self.probs.expand(self.shape())

    @property
    def inclusion(self) -> Tensor:
        return 1 - (1 - self.probs.clamp(max=1)) ** self.draws

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        if self.temperature is not None:
            return self._relaxed(self._uniform((self.draws, *shape)).clamp_(min=1e-20), self.temperature)
        mean = self.mean
        return self._counts(mean.detach().expand(shape)) + (mean - mean.detach())

    def _relaxed(self, uniform: Tensor, temperature: float) -> Tensor:
        """Return the sum of the Gumbel-softmax draws that this noise, [draws, ...], makes."""
        sets = self.sets
        if temperature == 1 and uniform.ndim == 3 and kernels.pays(self.logits, uniform.numel()):
            return kernels.SoftDraws.apply(self.logits, uniform, sets.row, sets.row_starts)
        gumbel = uniform.log_().neg_().log_().neg_()
        return _softmax((self.logits + gumbel) / temperature, sets).sum(0)

    def _counts(self, mean: Tensor) -> Tensor:
        """Draw by inverting one cumulative sum over the whole list, in which each node owns a stretch."""
        counts = torch.zeros(mean.shape, dtype=mean.dtype, device=mean.device)
        if not mean.shape[-1]:
            return counts
        first, sizes = self.sets.row_starts, self.sets.row_sizes()
        # So long a sum is too coarse in float32.
        where = mean.device if widest(mean.device) == torch.float64 else "cpu"
        steps = torch.nn.functional.pad(mean.to(where).double().cumsum(-1), (1, 0)).contiguous()
        low, high = (steps[..., ends.to(where), None] for ends in (first, first + sizes))
        points = low + (high - low) * self._uniform((*low.shape[:-1], self.draws)).to(where)
        chosen = torch.searchsorted(steps, points.flatten(-2), right=True).view(points.shape) - 1
        chosen = chosen.to(mean.device).minimum((first + sizes - 1).clamp(min=0)[:, None])
        drew = (sizes > 0).to(mean.dtype)[:, None].expand(chosen.shape)
        return counts.scatter_add_(-1, chosen.flatten(-2), drew.flatten(-2))

    def log_prob(self, value: Tensor) -> Tensor:
        orders = (
            self.event_shape[0]
            * (self.sets.row_sizes() > 0).sum().to(value.dtype)
            * math.lgamma(self.draws + 1)
        )
        return (value * self.logits - (value + 1).lgamma()).sum((-2, -1)) + orders

    def divergences(self, prior: Neighbors) -> Tensor:
        return self.probs * (self.logits - prior.logits) * self.draws


@register_kl(BernoulliNeighbors, BernoulliNeighbors)
@register_kl(CategoricalNeighbors, CategoricalNeighbors)
def _kl(posterior: Neighbors, prior: Neighbors) -> Tensor:
    batch = torch.broadcast_shapes(posterior.batch_shape, prior.batch_shape)
    counted = getattr(posterior.sets, "counted", None)  # A minibatch pays for some of its nodes only.
    shares = posterior.divergences(prior)
    return (shares if counted is None else shares * counted).sum((-2, -1)).expand(batch)


def _below_peak(logits: Tensor, sets: Ragged) -> Tensor:
    peaks = logits.new_full((*logits.shape[:-1], len(sets.row_starts)), -math.inf)
    index = sets.row.expand(logits.shape)
    return logits - peaks.scatter_reduce_(-1, index, logits.detach(), "amax").gather(-1, index)


def _softmax(logits: Tensor, sets: Ragged) -> Tensor:
    weights = _below_peak(logits, sets).exp()
    return weights / sets.row_sums(weights).gather(-1, sets.row.expand(logits.shape))


def _log_softmax(logits: Tensor, sets: Ragged) -> Tensor:
    if logits.ndim == 2 and logits.T.is_contiguous() and kernels.pays(logits, logits.numel()):
        low, high = logits.detach().T.aminmax()
        if high - low < 50:
            return kernels.LogSoftmax.apply(logits.T, sets.row, sets.row_starts).T
    logits = _below_peak(logits, sets)
    return logits - sets.row_sums(logits.exp()).gather(-1, sets.row.expand(logits.shape)).log()
