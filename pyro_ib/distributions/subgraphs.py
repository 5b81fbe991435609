"""The distribution of a subgraph: a Bernoulli variable for each node, or each bond, of a batch of graphs."""

import copy
from collections.abc import Sequence
from typing import ClassVar, Protocol, Self

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import register_kl
from torch.nn.functional import logsigmoid


class Parts(Protocol):
    """The nodes or the bonds of a batch, graph after graph."""

    @property
    def graph(self) -> Tensor: ...

    @property
    def sizes(self) -> Tensor: ...

    @property
    def ranks(self) -> Tensor: ...


class BernoulliMask(TorchDistribution):
    """Keeps each part independently. One event is the mask of the whole batch, [parts].

    ``log_prob`` and the KL are always those of the discrete distribution. ``log_prob`` is linear in the mask.

    Args:
        logits: The log-odds that each part is kept.
        temperature: With one, draws are relaxed to values between 0 and 1 (binary Concrete). Without, they
            are 0 or 1, and carry the gradient of their mean.
        unmasked: The probability that a relaxed draw keeps the whole of a graph, whatever its logits.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.independent(constraints.unit_interval, 1)
    has_rsample = True

    def __init__(
        self, logits: Tensor, parts: Parts, temperature: float | None = None, unmasked: float = 0.0
    ) -> None:
        self.logits = logits
        self.parts = parts
        self.temperature = temperature
        self.unmasked = unmasked
        super().__init__(torch.Size(), logits.shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    @property
    def probs(self) -> Tensor:
        return self.logits.sigmoid()

    @property
    def mean(self) -> Tensor:
        return self.probs.expand(self.shape())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        noise = self._uniform(shape)
        if self.temperature is None:
            probs = self.probs
            return (noise < probs) + (probs - probs.detach())
        mask = ((self.logits + noise.logit(1e-7)) / self.temperature).sigmoid()
        whole = self._uniform((*shape[:-1], len(self.parts.sizes))) < self.unmasked
        return mask.masked_fill(whole.index_select(-1, self.parts.graph), 1)

    def shared_draws(self, count: int, draws: slice, seed: int) -> Tensor:
        """Return some of ``count`` stratified hard draws, [draws, parts].

        A part's noise depends only on its rank within its graph, and so not on the rest of the batch.
        """
        ranks = self.parts.ranks
        uniform = np.random.default_rng(seed).random((int(ranks.max()) + 1, count + 1))
        offsets, strata = uniform[:, :1], uniform[:, 1:].argsort(1)
        by_rank = torch.tensor(((strata + offsets) / count).T[draws], device="cpu").to(self.logits)
        return (by_rank[:, ranks] < self.probs).to(self.logits)

    def log_prob(self, value: Tensor) -> Tensor:
        return (value * self.logits + logsigmoid(-self.logits)).sum(-1)

    def divergences(self, prior: "BernoulliMask") -> Tensor:
        """Return each part's KL from ``prior``."""
        log_ratio_if_dropped = logsigmoid(-self.logits) - logsigmoid(-prior.logits)
        return self.probs * (self.logits - prior.logits) + log_ratio_if_dropped

    def divergence_by_item(self, prior: "BernoulliMask") -> Tensor:
        """Return each graph's KL from ``prior``."""
        totals = self.logits.new_zeros(len(self.parts.sizes))
        return totals.index_add(0, self.parts.graph, self.divergences(prior))

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, dtype=self.logits.dtype, device=self.logits.device)


@register_kl(BernoulliMask, BernoulliMask)
def _kl(posterior: BernoulliMask, prior: BernoulliMask) -> Tensor:
    return posterior.divergences(prior).sum().expand(posterior.batch_shape)
