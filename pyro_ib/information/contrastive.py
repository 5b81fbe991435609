r"""A lower bound on I(Z;Y) for any target, which needs no entropy of Y.

For K items with codes :math:`z_i` and targets :math:`y_i`, and any critic f (van den Oord and others, 2018),

.. math:: I(Z;Y) \ge E \left[ f(z_i, y_i) - \log \frac1K \sum_j \exp f(z_j, y_i) \right].

The critic is the decoder's log-likelihood times a weight, :math:`f = w \log p(y \mid z)`. A decoder that
takes correlated targets for independent counts their evidence several times, and a weight under 1 undoes
that. The items are cut into two folds, and each is scored by the critic that does best on the other.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Normal, Poisson

WEIGHTS = tuple(2.0**power for power in (-10, -8, -6, -5, -4, -3, -2.5, -2, -1.5, -1, -0.5, 0, 0.5, 1, 2))
CorrelatedScores = Callable[[Tensor], Tensor | None]
CHUNK_ENTRIES = 1 << 22
ROWS_PER_OUTPUT = 10
"""The rows that a fold needs for each output before a covariance is fitted to it."""


@dataclass(frozen=True)
class Predictions:
    """The distribution of each item's target at one draw of its code, beside the observed targets.

    Attributes:
        distribution: That of the entries, without masks or declared event dimensions.
        y: The targets, broadcast to its shape. Unknown entries hold any valid value.
        known: Which entries count, in its batch shape.
        axis: The items' axis in that shape.
    """

    distribution: Distribution
    y: Tensor
    known: Tensor
    axis: int

    def by_item(self, values: Tensor, items: Tensor) -> Tensor:
        """Return values that start with the batch shape as [items, entries], in float64 on the CPU."""
        chosen = values.movedim(self.axis, 0).index_select(0, items.to(values.device))
        return chosen.reshape(len(items), -1).cpu().double()

    def scores(self, items: Tensor) -> Tensor:
        """Return log p(y_i | z_j) of the known entries, [i, j], up to a constant for each i."""
        distribution = self.distribution
        known = self.by_item(self.known, items)
        if type(distribution) is Categorical and self.known.numel() == self.known.shape[self.axis]:
            classes = self.by_item(self.y, items)[:, 0].long()
            return self.by_item(distribution.logits, items).T[classes]
        if not isinstance(distribution, Bernoulli | Poisson | Normal):
            return self._scores_one_by_one(items)

        # In an exponential family, all the scores are a few products of matrices.
        y = self.by_item(self.y, items).where(known > 0, 0)
        if isinstance(distribution, Bernoulli):
            logits = self.by_item(distribution.logits, items)
            return y @ logits.T - known @ torch.nn.functional.softplus(logits).T
        if isinstance(distribution, Poisson):
            rate = self.by_item(distribution.rate, items).clamp(min=1e-30)
            return y @ rate.log().T - known @ rate.T
        loc, scale = self.by_item(distribution.loc, items), self.by_item(distribution.scale, items)
        y, loc, precision = (y - loc.mean(0)) * known, loc - loc.mean(0), scale**-2
        constant = loc**2 * precision / 2 + scale.log()
        return y @ (loc * precision).T - y**2 @ precision.T / 2 - known @ constant.T

    def _scores_one_by_one(self, items: Tensor) -> Tensor:
        items = items.to(self.y.device)
        rows = []
        for chunk in items.split(max(CHUNK_ENTRIES // self.y.numel(), 1)):
            # These targets move to a new leftmost axis, and broadcast over the items' own.
            y, known = (
                each.index_select(self.axis, chunk)[None].transpose(0, self.axis + 1)
                for each in (self.y, self.known)
            )
            entries = self.distribution.log_prob(y).where(known, 0).movedim(self.axis + 1, 1)
            rows.append(entries.reshape(*entries.shape[:2], -1).sum(-1).index_select(1, items))
        return torch.cat(rows).cpu().double()

    def correlated_scores(self, items: Tensor, fitted_to: Tensor) -> Tensor | None:
        """Return the scores under Gaussian errors whose covariance is that of the items ``fitted_to``.

        It is ``None`` unless the targets are whole vectors of numbers, and those items are enough.
        """
        if not isinstance(self.distribution, Normal) or not self.by_item(self.known, items).all():
            return None
        y, loc = self.by_item(self.y, items), self.by_item(self.distribution.loc, items)
        errors = (y - loc)[fitted_to]
        if not 1 < y.shape[1] <= len(errors) / ROWS_PER_OUTPUT:
            return None
        spread = errors.std(0).clamp(min=1e-12)
        variances, directions = torch.linalg.eigh((errors / spread).T.cov())
        whitening = directions / variances.clamp(min=1e-6).sqrt() / spread[:, None]
        centre = loc.mean(0)
        return (
            -torch.cdist((y - errors.mean(0) - centre) @ whitening, (loc - centre) @ whitening).square() / 2
        )


class Contrast:
    """Gathers each item's term of the bound under every critic, a batch and a draw at a time.

    Args:
        folds: Whether each item is in the second fold.
    """

    def __init__(self, folds: Tensor) -> None:
        self.folds = folds
        # [critics, items]: the decoder's likelihood at each weight, and then the correlated Gaussian.
        self.sums = torch.zeros(len(WEIGHTS) + 1, len(folds), dtype=torch.float64, device="cpu")
        self.draws = torch.zeros(len(folds), device="cpu")
        self.ceilings = torch.zeros(len(folds), device="cpu")

    def add(self, places: Tensor, scores: Tensor, correlated_scores: CorrelatedScores | None = None) -> None:
        """Add one draw for a batch of items.

        Args:
            places: The items' numbers in ``folds``.
            scores: log p(y_i | z_j), [i, j].
            correlated_scores: Gives the same under a covariance fitted to some of the items, if it can.
        """
        plain = _terms(scores, WEIGHTS)
        correlated = plain[WEIGHTS.index(1)].clone()
        for fold in (self.folds[places], ~self.folds[places]):
            if correlated_scores and (refitted := correlated_scores(~fold)) is not None:
                correlated[fold] = _terms(refitted, [1])[0, fold]
        self.sums[:, places] += torch.cat([plain, correlated[None]])
        self.draws[places] += 1
        self.ceilings[places] = math.log(len(places))

    def terms(self) -> Tensor:
        """Return each item's term, under the critic that is best on the other fold."""
        means = self.sums / self.draws
        terms = means[WEIGHTS.index(1)].clone()
        if self.folds.any() and not self.folds.all():
            for fold in (self.folds, ~self.folds):
                terms[fold] = means[means[:, ~fold].mean(1).argmax(), fold]
        return terms


def two_folds(units: Tensor, seed: int) -> Tensor:
    """Put a random half of the units, with all their items, into the second fold."""
    distinct, members = units.unique(return_inverse=True)
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed), device="cpu")
    return order[members] % 2 == 1


def _terms(scores: Tensor, weights: Sequence[float]) -> Tensor:
    """Return each item's term at each weight, [weights, items]. An impossible target scores very low."""
    scores = scores.nan_to_num(nan=-1e30, neginf=-1e30, posinf=1e30)
    below_best = (scores - scores.amax(1, keepdim=True)).clamp(min=-1e6).float()
    own = below_best.diagonal()
    terms = [each * own - (each * below_best).clamp_(min=-80).exp_().mean(1).log() for each in weights]
    return torch.stack(terms).double()
