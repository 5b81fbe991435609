r"""The objective of every method: distortion plus β-weighted rates, in nats per item.

.. math:: L = -\sum_{\text{observed}} E_q \log p(y \mid z) / n_y
              + \sum_{\text{latent}} \beta_{k(z)} \, KL(q(z \mid x) \,\|\, r(z)) / n_z

The terms are read off the Pyro traces. Sites say the rest in their ``infer`` dict: ``"rate"`` is
the name k of the rate that a guide site belongs to (by default the site's own name), and
``"per"`` is its denominator n (by default the number of rows). A latent site under ``mask=False``
belongs to no rate, and a ``pyro.factor`` in the guide is a rate of its own. An observed site may add
``"figures"``, a dict of scalars that are logged and play no part in the loss.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import ELBO
from pyro.infer.util import MultiFrameTensor
from pyro.util import check_site_shape
from torch import Tensor

from pyro_ib.core.costs import Cost, costs, needs_score, require_drawn
from pyro_ib.core.enumeration import expectation, require_parallel
from pyro_ib.core.sites import Site, Sites, enumerated, traced
from pyro_ib.core.structure import PyroProgram
from pyro_ib.inference.beta import Beta, BetaPolicy, Constant, as_policy
from pyro_ib.inference.weighting import LossWeights, Weighting
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, rows_in


@dataclass(frozen=True)
class Terms:
    """One evaluation of the objective, as scalar tensors in nats per item."""

    loss: Tensor
    """What training minimises."""
    distortion: Tensor
    """The negative log-likelihood of what is observed."""
    weighted_rates: Tensor
    """The loss less the distortion."""
    rates: dict[str, Tensor]
    """Each named rate, before β."""
    betas: dict[str, Tensor]
    """The β of each named rate."""
    sites: dict[str, Tensor]
    """Each latent site's share of its rate."""
    observed: Tensor | float
    """The number of items that the distortion is a mean over."""
    figures: dict[str, Tensor]
    """What observed sites gave to be logged, which plays no part in the loss."""


class _Share(NamedTuple):
    """A site's part of the loss, for each place in its plates, before β."""

    cost: Cost
    values: Tensor


class _ScoredRun(NamedTuple):
    """A run whose guide has ``sites`` without ``rsample``, which need the score-function estimator."""

    sites: list[Site]
    shares: list[_Share]


@dataclass
class _Sums:
    """The costs of the runs so far, as means over their items."""

    distortion: Tensor | None = None
    rates: dict[str, Tensor] = field(default_factory=dict)
    sites: dict[str, Tensor] = field(default_factory=dict)
    row_rates: list[str] = field(default_factory=list)
    observed: Tensor | float = 0.0
    figures: dict[str, Tensor] = field(default_factory=dict)
    scored: list[_ScoredRun] = field(default_factory=list)

    def add(self, cost: Cost, mean: Tensor, items: Tensor | float, is_global: bool) -> None:
        if cost.rate is None:
            self.distortion = _plus(self.distortion, mean)
            self.figures.update(cost.site["infer"].get("figures", {}))
            if not is_global:
                self.observed = _plus(self.observed, items)
            return
        self.rates[cost.rate] = _plus(self.rates.get(cost.rate), mean)
        self.sites[cost.name] = _plus(self.sites.get(cost.name), mean)
        if not is_global and cost.rate not in self.row_rates:
            self.row_rates.append(cost.rate)


class BetaELBO(ELBO):
    """The loss of every method, for Pyro's ``SVI``: the negative ELBO for each row, with β on its KL terms.

    At β = 1, times the number of rows, it is ``TraceMeanField_ELBO`` where that is valid,
    ``TraceEnum_ELBO`` where sites are enumerated, and otherwise ``Trace_ELBO``.

    Args:
        beta: A number or a policy, which every rate of the rows gets a copy of, or a dict of them by rate
            name. A global latent, one outside the rows' plate, keeps β = 1 unless the dict names it.
        num_particles: Draws for each item.
        vectorize_particles: Whether to draw them in one pass, along a new leftmost plate.
        max_plate_nesting: The depth of the model's plates; found by a trial run if not given.

    Example:
        >>> import pyro
        >>> import pyro_ib as ib
        >>> from sklearn.datasets import load_iris
        >>> pair, (x, y) = ib.VIB(in_features=4, num_classes=3), load_iris(return_X_y=True)
        >>> svi = pyro.infer.SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 1e-3}), ib.BetaELBO(0.01))
        >>> losses = [svi.step(x, y) for _ in range(20)]
        >>> losses[-1] < losses[0]
        True
    """

    def __init__(
        self,
        beta: Beta = 1.0,
        num_particles: int = 1,
        *,
        vectorize_particles: bool = True,
        max_plate_nesting: float = float("inf"),
    ) -> None:
        super().__init__(
            num_particles=checks.count("num_particles", num_particles),
            vectorize_particles=vectorize_particles and num_particles > 1,
            max_plate_nesting=max_plate_nesting,
        )
        self._enumerates: bool | None = None
        self._shared = None if isinstance(beta, Mapping) else as_policy(beta)
        self._named = list(beta) if isinstance(beta, Mapping) else []
        self.policies: dict[str, BetaPolicy] = {}
        """The policy of each rate seen so far."""
        self.row_rates: list[str] = []
        """The rates that are not global."""
        for name, each in beta.items() if isinstance(beta, Mapping) else ():
            self._adopt(name, as_policy(each))

    @property
    def betas(self) -> dict[str, float]:
        """The β that each rate seen so far will have at the next step."""
        return {name: policy.value.item() for name, policy in self.policies.items()}

    def terms(self, model: PyroProgram, guide: PyroProgram, *args: Any, **kwargs: Any) -> Terms:
        """Evaluate the objective and its parts, with gradients. β does not move.

        Args:
            model: The model, such as ``pair.model``.
            guide: Its guide.
            args: What both are called with.
            kwargs: The same, by name.
        """
        return self.weighted_terms(model, guide, args, kwargs, LossWeights())

    def differentiable_loss(
        self, model: PyroProgram, guide: PyroProgram, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Return the loss for a torch optimiser. With gradients on, this counts as a step for β.

        Args:
            model: The model, such as ``pair.model``.
            guide: Its guide.
            args: What both are called with.
            kwargs: The same, by name.
        """
        terms = self.terms(model, guide, *args, **kwargs)
        if torch.is_grad_enabled():
            self.advance(terms)
        return terms.loss

    def loss(self, model: PyroProgram, guide: PyroProgram, *args: Any, **kwargs: Any) -> float:
        """Return the loss, for ``SVI.evaluate_loss``.

        Args:
            model: The model, such as ``pair.model``.
            guide: Its guide.
            args: What both are called with.
            kwargs: The same, by name.
        """
        with torch.no_grad():
            return self.terms(model, guide, *args, **kwargs).loss.item()

    def loss_and_grads(self, model: PyroProgram, guide: PyroProgram, *args: Any, **kwargs: Any) -> float:
        """Return the loss and accumulate its gradients, for ``SVI.step``.

        Args:
            model: The model, such as ``pair.model``.
            guide: Its guide.
            args: What both are called with.
            kwargs: The same, by name.
        """
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        if not loss.isfinite():
            raise FloatingPointError(f"the loss is {loss.item()}, so no step was taken; check the inputs")
        if loss.requires_grad:
            loss.backward()
        return loss.item()

    def advance(self, terms: Terms) -> None:
        """Move each β on, as after a step.

        Args:
            terms: What ``terms`` gave for that step.
        """
        for name, rate in terms.rates.items():
            self.policies[name].advance(rate.detach())

    def weighted_terms(
        self,
        model: PyroProgram,
        guide: PyroProgram,
        args: Inputs,
        kwargs: dict[str, Any],
        weights: LossWeights,
    ) -> Terms:
        """Evaluate ``terms`` for a batch of a larger data set, whose rows and classes may have weights."""
        sums = _Sums()
        for model_sites, guide_sites in self._get_traces(model, guide, args, kwargs):
            require_drawn(model_sites, guide_sites, (*args, *kwargs.values()))
            self._add_run(sums, model_sites, guide_sites, Weighting(model_sites, rows_in(args), weights))
        if sums.distortion is None and not sums.rates:
            raise ValueError("the model and guide hold no sample site to take a loss from")

        self.row_rates = sums.row_rates
        betas = self._betas_for(sums.rates)
        penalties = [_times(betas[name], rate) for name, rate in sums.rates.items()]
        penalties += [_score_term(run, betas) for run in sums.scored]
        distortion = torch.zeros_like(penalties[0]) if sums.distortion is None else sums.distortion
        weighted_rates = sum(penalties[1:], penalties[0]) if penalties else torch.zeros_like(distortion)
        return Terms(
            loss=distortion + weighted_rates,
            distortion=distortion,
            weighted_rates=weighted_rates,
            rates=sums.rates,
            betas=betas,
            sites=sums.sites,
            observed=sums.observed,
            figures=sums.figures,
        )

    def _add_run(self, sums: _Sums, model: Sites, guide: Sites, weighting: Weighting) -> None:
        scored = _ScoredRun(_without_rsample(guide), [])
        sums.observed = 0.0  # Every particle's run has the same items.
        for cost in costs(model, guide, exact=not scored.sites):
            values = weighting.weighted(self._scaled(cost.values, cost.site, guide), cost.site, guide)
            items = weighting.items(cost.site)
            divisor = items.clamp(min=1) if isinstance(items, Tensor) else items or 1
            if self.num_particles > 1:
                divisor = divisor * self.num_particles
            sums.add(cost, values.sum() / divisor, items, weighting.is_global(cost.site))
            if scored.sites:
                scored.shares.append(_Share(cost, values.detach() / divisor))
        if scored.sites:
            sums.scored.append(scored)

    def _adopt(self, name: str, policy: BetaPolicy) -> None:
        # A policy follows one rate, so a second rate gets a copy.
        self.policies[name] = copy.deepcopy(policy) if policy in self.policies.values() else policy

    def _betas_for(self, rates: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self._shared is None and not set(self.row_rates) <= set(self._named) <= rates.keys():
            raise ValueError(f"beta names the rates {self._named}, but the guide has {list(rates)}")
        betas = {}
        for name, rate in rates.items():
            if name not in self.policies:
                self._adopt(name, self._shared if self._shared and name in self.row_rates else Constant(1.0))
            policy = self.policies[name]
            if policy.value.device != rate.device:
                policy.follow(rate.device)
            betas[name] = policy.value.to(rate.dtype, copy=True)
        return betas

    def _scaled(self, values: Tensor, site: Site, guide_sites: Sites) -> Tensor:
        if self._enumerates:
            values = expectation(values, site, guide_sites)
        if pyro.infer.is_validation_enabled():
            check_site_shape({**site, "log_prob": values}, self.max_plate_nesting)
        return scale_and_mask(values, site["scale"], site["mask"])

    def _guess_max_plate_nesting(
        self, model: PyroProgram, guide: PyroProgram, args: Inputs, kwargs: dict[str, Any]
    ) -> None:
        # Pyro's checks here read values back from the device; shapes are checked at each step instead.
        with pyro.validation_enabled(False), torch.no_grad():
            super()._guess_max_plate_nesting(model, guide, args, kwargs)

    def _get_trace(
        self, model: PyroProgram, guide: PyroProgram, args: Inputs, kwargs: dict[str, Any]
    ) -> tuple[Sites, Sites]:
        if self._enumerates:
            first = -1 - int(self.max_plate_nesting)
            both = traced(poutine.enum(model), poutine.enum(guide, first), *args, **kwargs)
            require_parallel([*both[0].values(), *both[1].values()])
            return both
        stream = torch.get_rng_state() if self._enumerates is None else None
        both = traced(model, guide, *args, **kwargs)
        self._enumerates = any(enumerated(site) for sites in both for site in sites.values())
        if not self._enumerates:
            return both
        if stream is not None:  # So the first step draws what Pyro's own would.
            torch.set_rng_state(stream)
        if self.max_plate_nesting == float("inf"):
            self._guess_max_plate_nesting(model, guide, args, kwargs)
        return self._get_trace(model, guide, args, kwargs)


def _times(beta: Tensor, rate: Tensor) -> Tensor:
    """At β = 0 a rate is left out, even an infinite one."""
    return beta * rate.where(beta > 0, 0)


def _plus(total: Tensor | float | None, value: Any) -> Any:
    """Add to a sum. The first term starts it, which saves the step an operation."""
    empty = not isinstance(total, Tensor) and not total
    return value if empty else total + value


def _without_rsample(guide: Sites) -> list[Site]:
    sites = [site for site in guide.values() if needs_score(site)]
    summed = [name for name, site in guide.items() if enumerated(site)]
    if sites and summed:
        raise ValueError(
            f"the guide enumerates {summed[0]!r} and samples {sites[0]['name']!r}, which has no rsample; "
            "enumerate both, or neither"
        )
    return sites


def _score_term(run: _ScoredRun, betas: Mapping[str, Tensor]) -> Tensor:
    """Return a zero whose gradient is the score-function estimate, with each row blamed for its own cost."""
    blame = MultiFrameTensor()
    for cost, values in run.shares:
        weighted = values if cost.rate is None else _times(betas[cost.rate], values)
        blame.add((cost.site["cond_indep_stack"], weighted))
    surrogates = []
    for site in run.sites:
        log_q = site["fn"].score_parts(site["value"]).scale_and_mask(mask=site["mask"]).score_function
        surrogates.append((log_q * blame.sum_to(site["cond_indep_stack"])).sum())
    surrogate = torch.stack(surrogates).sum()
    return surrogate - surrogate.detach()
