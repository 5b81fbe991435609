r"""The objective of every method: distortion plus β-weighted rates, in nats per item.

.. math:: L = -\sum_{\text{observed}} E_q \log p(y \mid z) / n_y
              + \sum_{\text{latent}} \beta_{k(z)} \, KL(q(z \mid x) \,\|\, r(z)) / n_z

The terms are read off the Pyro traces. Sites say the rest in their ``infer`` dict: ``"rate"`` is
the name k of the rate that a guide site belongs to (by default the site's own name), and
``"per"`` is its denominator n (by default the size of its outermost plate, or 1 outside plates).
A guide site with ``"enumerate": "parallel"`` is summed over exactly.
A latent site under ``mask=False`` belongs to no rate. An observed site may add ``"figures"``, a
dict of scalars that are logged and play no part in the loss.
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
from pyro.util import check_site_shape
from torch import Tensor

from pyro_ib import checks
from pyro_ib.inference.beta import BetaPolicy, as_policy
from pyro_ib.inference.traces import Site, denominator, enumerated, expectation, prior_site, traced
from pyro_ib.information.bounds import divergence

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
    """The negative ELBO with a weight on each rate.

    At β = 1 it is ``TraceMeanField_ELBO`` divided by the number of items. A KL is exact where one
    is registered, and otherwise log q − log r at the draw.

    Args:
        beta: A number or a policy, which every rate gets a copy of, or a dict of them by rate name.
        num_particles: Draws for each item.
        vectorize_particles: Whether to draw them in one pass, along a new leftmost plate.
        max_plate_nesting: The depth of the model's plates; found by a trial run if not given.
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
        self._enumerates = False
        self._shared = None if isinstance(beta, Mapping) else as_policy(beta)
        self._policies: dict[str, BetaPolicy] = {}
        for name, each in beta.items() if isinstance(beta, Mapping) else ():
            self._adopt(name, as_policy(each))

    @property
    def betas(self) -> dict[str, float]:
        """The β that each rate seen so far will have at the next step."""
        return {name: policy.value.item() for name, policy in self._policies.items()}

    def terms(self, model: Callable[..., Any], guide: Callable[..., Any], *args: Any, **kwargs: Any) -> Terms:
        """Evaluate the objective and its parts, with gradients. β does not move."""
        distortion: Any = 0.0
        observed: Any = 0.0
        rates: dict[str, Tensor] = {}
        sites: dict[str, Tensor] = {}
        figures: dict[str, Tensor] = {}
        for model_sites, guide_sites in self._get_traces(model, guide, args, kwargs):
            observed = 0.0
            for site in model_sites.values():
                if site["is_observed"]:
                    distortion = distortion - self._per_item(
                        site["fn"].log_prob(site["value"]), site, guide_sites
                    )
                    observed = observed + denominator(site)
                    figures.update(site["infer"].get("figures", {}))
            for name, site in guide_sites.items():
                prior = prior_site(site, model_sites)
                if prior["mask"] is False:
                    continue
                share = self._per_item(divergence(site["fn"], prior["fn"], site["value"]), prior, guide_sites)
                rate = site["infer"].get("rate", name)
                rates[rate], sites[name] = rates.get(rate, 0.0) + share, sites.get(name, 0.0) + share
        betas = self._betas_for(rates)
        # At β = 0 a rate is left out, even an infinite one.
        loss = sum((betas[name] * rate.where(betas[name] > 0, 0) for name, rate in rates.items()), distortion)
        if not isinstance(loss, Tensor):
            raise ValueError("the model and guide hold no sample site to take a loss from")
        return Terms(loss, distortion + torch.zeros_like(loss), rates, betas, sites, observed, figures)

    def differentiable_loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Return the loss for a torch optimiser. With gradients on, this counts as a step for β."""
        terms = self.terms(model, guide, *args, **kwargs)
        if torch.is_grad_enabled():
            self._advance(terms)
        return terms.loss

    def loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        """Return the loss, for ``SVI.evaluate_loss``."""
        with torch.no_grad():
            return self.terms(model, guide, *args, **kwargs).loss.item()

    def loss_and_grads(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        """Return the loss and accumulate its gradients, for ``SVI.step``."""
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        if not loss.isfinite():
            raise FloatingPointError(f"the loss is {loss.item()}, so no step was taken; check the inputs")
        if loss.requires_grad:
            loss.backward()
        return loss.item()

    def _advance(self, terms: Terms) -> None:
        for name, rate in terms.rates.items():
            self._policies[name]._update(rate.detach())

    def _adopt(self, name: str, policy: BetaPolicy) -> None:
        # A policy follows one rate, so a second rate gets a copy.
        self._policies[name] = copy.deepcopy(policy) if policy in self._policies.values() else policy

    def _betas_for(self, rates: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self._shared is None and self._policies.keys() != rates.keys():
            raise ValueError(f"beta names the rates {list(self._policies)}, but the guide has {list(rates)}")
        betas = {}
        for name, rate in rates.items():
            if self._shared is not None and name not in self._policies:
                self._adopt(name, self._shared)
            policy = self._policies[name]
            if policy.value.device != rate.device:
                policy.to(rate.device)
            betas[name] = policy.value.to(rate.dtype, copy=True)
        return betas

    def _per_item(self, values: Tensor, site: Site, guide_sites: Mapping[str, Site]) -> Tensor:
        if self._enumerates:
            values = expectation(values, site, guide_sites)
        if pyro.infer.is_validation_enabled():
            check_site_shape({**site, "log_prob": values}, self.max_plate_nesting)
        items = denominator(site)
        items = items.clamp(min=1) if isinstance(items, Tensor) else items or 1
        return scale_and_mask(values, site["scale"], site["mask"]).sum() / (items * self.num_particles)

    def _guess_max_plate_nesting(self, model: Any, guide: Any, args: Any, kwargs: Any) -> None:
        # Pyro's checks here read values back from the device; shapes are checked at each step instead.
        with pyro.validation_enabled(False), torch.no_grad():
            super()._guess_max_plate_nesting(model, guide, args, kwargs)

    def _get_trace(self, model: Any, guide: Any, args: Any, kwargs: Any) -> tuple[dict[str, Site], ...]:
        if self._enumerates:
            guide = poutine.enum(guide, first_available_dim=-1 - int(self.max_plate_nesting))
        sites = traced(model, guide, *args, **kwargs)
        if not self._enumerates and any(map(enumerated, sites[1].values())):
            if self.max_plate_nesting == float("inf"):
                self._guess_max_plate_nesting(model, guide, args, kwargs)
            self._enumerates = True
            return self._get_trace(model, guide, args, kwargs)
        return sites
