r"""The objective of every method: distortion plus β-weighted rates, in nats per item.

.. math:: L = -\sum_{\text{observed}} E_q \log p(y \mid z) / n_y
              + \sum_{\text{latent}} \beta_{k(z)} \, KL(q(z \mid x) \,\|\, r(z)) / n_z

The terms are read off the Pyro traces. Sites say the rest in their ``infer`` dict: ``"rate"`` is
the name k of the rate that a guide site belongs to (by default the site's own name), and
``"per"`` is its denominator n (by default the number of rows). A latent site under ``mask=False``
belongs to no rate. An observed site may add ``"figures"``, a dict of scalars that are logged and
play no part in the loss.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import ELBO
from pyro.infer.util import MultiFrameTensor
from pyro.util import check_site_shape
from torch import Tensor

from pyro_ib.core.costs import costs, needs_score, require_drawn
from pyro_ib.core.enumeration import expectation, require_parallel
from pyro_ib.core.sites import Site, Sites, enumerated, traced
from pyro_ib.inference.beta import BetaPolicy, Constant, as_policy
from pyro_ib.inference.portions import Counting, Portion
from pyro_ib.utils import checks

Beta = float | BetaPolicy | Mapping[str, float | BetaPolicy]


@dataclass(frozen=True)
class Terms:
    """One evaluation of the objective, as scalar tensors in nats per item."""

    loss: Tensor
    distortion: Tensor
    rates: dict[str, Tensor]
    """Each named rate, before β."""
    betas: dict[str, Tensor]
    sites: dict[str, Tensor]
    """Each latent site's share of its rate."""
    observed: Tensor | float
    """The number of items that the distortion is a mean over."""
    figures: dict[str, Tensor]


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
        self._policies: dict[str, BetaPolicy] = {}
        self._local: list[str] = []
        """The rates that are not global."""
        for name, each in beta.items() if isinstance(beta, Mapping) else ():
            self._adopt(name, as_policy(each))

    @property
    def betas(self) -> dict[str, float]:
        """The β that each rate seen so far will have at the next step."""
        return {name: policy.value.item() for name, policy in self._policies.items()}

    def terms(self, model: Callable[..., Any], guide: Callable[..., Any], *args: Any, **kwargs: Any) -> Terms:
        """Evaluate the objective and its parts, with gradients. β does not move.

        Args:
            model: The model, such as ``pair.model``.
            guide: Its guide.
            args: What both are called with.
            kwargs: The same, by name.
        """
        return self._terms(model, guide, args, kwargs, Portion())

    def differentiable_loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Return the loss for a torch optimiser. With gradients on, this counts as a step for β.

        Args:
            model: The model, such as ``pair.model``.
            guide: Its guide.
            args: What both are called with.
            kwargs: The same, by name.
        """
        terms = self.terms(model, guide, *args, **kwargs)
        if torch.is_grad_enabled():
            self._advance(terms)
        return terms.loss

    def loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        """Return the loss, for ``SVI.evaluate_loss``.

        Args:
            model: The model, such as ``pair.model``.
            guide: Its guide.
            args: What both are called with.
            kwargs: The same, by name.
        """
        with torch.no_grad():
            return self.terms(model, guide, *args, **kwargs).loss.item()

    def loss_and_grads(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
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

    def _terms(self, model: Any, guide: Any, args: Any, kwargs: Any, portion: Portion) -> Terms:
        totals: dict[str | None, Tensor] = {}
        sites: dict[str, Tensor] = {}
        figures: dict[str, Tensor] = {}
        local: dict[str, None] = {}
        observed: Any = 0.0
        scores = []
        for model_sites, guide_sites in self._get_traces(model, guide, args, kwargs):
            require_drawn(model_sites, guide_sites, (*args, *kwargs.values()))
            counting, observed, shares = Counting(model_sites, args, portion), 0.0, []
            blind = [site for site in guide_sites.values() if needs_score(site)]
            for name, rate, values, site in costs(model_sites, guide_sites, exact=not blind):
                items = counting.items(site)
                values = counting.weighted(self._scaled(values, site, guide_sites), site, guide_sites)
                divisor = (
                    items.clamp(min=1) if isinstance(items, Tensor) else items or 1
                ) * self.num_particles
                share = values.sum() / divisor
                totals[rate] = totals[rate] + share if rate in totals else share
                shares += [(rate, site, values.detach() / divisor)] if blind else []
                if rate is None:
                    figures.update(site["infer"].get("figures", {}))
                    observed = observed if counting.is_global(site) else observed + items
                else:
                    sites[name] = sites[name] + share if name in sites else share
                    local |= {} if counting.is_global(site) else {rate: None}
            scores += [(blind, shares, guide_sites)] if blind else []
        if not totals:
            raise ValueError("the model and guide hold no sample site to take a loss from")
        rates = {name: total for name, total in totals.items() if name is not None}
        distortion = totals[None] if None in totals else torch.zeros_like(next(iter(rates.values())))
        self._local, loss = list(local), distortion
        betas = self._betas_for(rates)
        for name, total in rates.items():
            loss = loss + _times(betas[name], total)
        for blind, shares, guide_sites in scores:
            loss = loss + _score_term(blind, shares, betas, guide_sites)
        return Terms(loss, distortion, rates, betas, sites, observed, figures)

    def _advance(self, terms: Terms) -> None:
        for name, rate in terms.rates.items():
            self._policies[name]._update(rate.detach())

    def _adopt(self, name: str, policy: BetaPolicy) -> None:
        # A policy follows one rate, so a second rate gets a copy.
        self._policies[name] = copy.deepcopy(policy) if policy in self._policies.values() else policy

    def _betas_for(self, rates: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self._shared is None and not set(self._local) <= set(self._named) <= rates.keys():
            raise ValueError(f"beta names the rates {self._named}, but the guide has {list(rates)}")
        betas = {}
        for name, rate in rates.items():
            if name not in self._policies:
                self._adopt(name, self._shared if self._shared and name in self._local else Constant(1.0))
            policy = self._policies[name]
            if policy.value.device != rate.device:
                policy._follow(rate.device)
            betas[name] = policy.value.to(rate.dtype, copy=True)
        return betas

    def _scaled(self, values: Tensor, site: Site, guide_sites: Sites) -> Tensor:
        if self._enumerates:
            values = expectation(values, site, guide_sites)
        if pyro.infer.is_validation_enabled():
            check_site_shape({**site, "log_prob": values}, self.max_plate_nesting)
        return scale_and_mask(values, site["scale"], site["mask"])

    def _guess_max_plate_nesting(self, model: Any, guide: Any, args: Any, kwargs: Any) -> None:
        # Pyro's checks here read values back from the device; shapes are checked at each step instead.
        with pyro.validation_enabled(False), torch.no_grad():
            super()._guess_max_plate_nesting(model, guide, args, kwargs)

    def _get_trace(self, model: Any, guide: Any, args: Any, kwargs: Any) -> tuple[Sites, Sites]:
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


def _score_term(blind: list[Site], shares: list[Any], betas: dict[str, Tensor], guide: Sites) -> Tensor:
    """Return a zero whose gradient is the score-function estimate, with each row blamed for its own cost."""
    if summed := [name for name, site in guide.items() if enumerated(site)]:
        raise ValueError(
            f"the guide enumerates {summed[0]!r} and samples {blind[0]['name']!r}, which has no rsample; "
            "enumerate both, or neither"
        )
    blame = MultiFrameTensor()
    for rate, site, values in shares:
        blame.add((site["cond_indep_stack"], values if rate is None else _times(betas[rate], values)))
    total: Any = 0.0
    for site in blind:
        parts = site["fn"].score_parts(site["value"]).scale_and_mask(mask=site["mask"])
        total = total + (parts.score_function * blame.sum_to(site["cond_indep_stack"])).sum()
    return total - total.detach()
