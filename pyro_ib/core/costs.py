"""The terms of the negative ELBO, site by site, before any sum or weight."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from pyro_ib.core.enumeration import marginals
from pyro_ib.core.sites import Site, enumerated, is_factor, is_point
from pyro_ib.information.bounds import divergence
from pyro_ib.utils import checks

Sites = Mapping[str, Site]


class Cost(NamedTuple):
    """``values`` has an entry for each place in the plates of ``site``, whose scale and mask still apply."""

    name: str
    rate: str | None
    """The rate that it belongs to, or ``None`` for the distortion."""
    values: Tensor
    site: Site


def distortions(model: Sites, summed: Mapping[str, tuple[Tensor, Site]]) -> Iterator[Cost]:
    """Yield −log p of each observed site."""
    for name, site in model.items():
        if site["is_observed"]:
            log_p, site = summed.get(name) or (site["fn"].log_prob(site["value"]), site)
            yield Cost(name, None, -log_p, site)


def rates(
    model: Sites, guide: Sites, summed: Mapping[str, tuple[Tensor, Site]], exact: bool
) -> Iterator[Cost]:
    """Yield log q − log r of each of the guide's sites or, if ``exact``, its KL where that is valid.

    A KL at the draws of earlier sites is the right expectation if the prior depends on no site that the
    guide draws later. Pyro's test of that serves here too: both draw their latents in one order. A factor in
    the guide has no prior, and is a rate of its own name.
    """
    exact = exact and [name for name in model if name in guide] == [name for name in guide if name in model]
    joint = _joint_names(guide)
    for name, site in guide.items():
        if site["is_observed"] and not is_factor(site):
            raise ValueError(
                f"the guide observes {name!r}; observations belong in the model, "
                "so in place of a guide that runs the model, such as AutoNormalMessenger, take AutoNormal"
            )
        owner, rate = joint.get(name, (name, name))
        rate = site["infer"].get("rate", rate)
        posterior, value = site["fn"], site["value"]
        if name not in model and site["infer"].get("is_auxiliary"):
            yield Cost(owner, rate, _log_q(site), site)
            continue
        prior = _prior_site(site, model)
        if site["mask"] is False:
            continue
        if name in summed:
            yield Cost(name, rate, _log_q(site), site)
            yield Cost(name, rate, -summed[name][0], summed[name][1])
        elif site["mask"] is None and prior["mask"] is not None:
            log_r = scale_and_mask(prior["fn"].log_prob(value), 1.0, prior["mask"])
            yield Cost(name, rate, _log_q(site) - log_r, {**prior, "mask": None})
        else:
            # Pyro's KL from a point leaves out the Jacobian that an AutoGuide puts there.
            if exact and not is_point(site):
                values = divergence(posterior, prior["fn"], value)
            else:
                values = _log_q(site) - prior["fn"].log_prob(value)
            yield Cost(name, rate, values, prior if site["mask"] is None else {**prior, "mask": site["mask"]})


def costs(model: Sites, guide: Sites, exact: bool = True) -> list[Cost]:
    """Return every term."""
    summed = marginals(model, guide)
    return [*distortions(model, summed), *rates(model, guide, summed, exact)]


def needs_score(site: Site) -> bool:
    """Whether some of a guide site's gradient cannot pass through its draw."""
    return not (site["fn"].has_rsample or enumerated(site) or site["is_observed"])


def require_drawn(model: Sites, guide: Sites, arguments: tuple[object, ...]) -> None:
    """Raise for a latent that the guide forgot. A target that was left out comes last, and costs nothing."""
    undrawn = [
        name for name, site in model.items() if not (site["is_observed"] or name in guide or enumerated(site))
    ]
    if not undrawn:
        return
    observes = any(site["is_observed"] for site in model.values())
    target_left_out = not observes or any(argument is None for argument in arguments)
    come_last = list(model)[-len(undrawn) :] == undrawn
    if not (target_left_out and come_last):
        raise ValueError(
            f"the model's latent {undrawn[0]!r} has no site in the guide; draw it there, enumerate it, "
            "or give its observed value"
        )


def _log_q(site: Site) -> Tensor:
    """The gradient of log q at a fixed draw has mean zero, so it is left out, as Pyro leaves it out."""
    log_q = site["fn"].log_prob(site["value"])
    return log_q.detach() if needs_score(site) else log_q


def _joint_names(guide: Sites) -> dict[str, tuple[str, str]]:
    """An AutoGuide draws an auxiliary site, then points made from it. Give them one owner and one rate."""
    found: dict[str, tuple[str, str]] = {}
    sites = list(guide.values())
    for place, site in enumerate(sites):
        if not site["infer"].get("is_auxiliary"):
            continue
        points = [later["name"] for later in takewhile(is_point, sites[place + 1 :])]
        if (
            points and site["name"] == f"{points[0]}_unconstrained"
        ):  # AutoNormal's sites serve one point each.
            points = points[:1]
        rate = "+".join(points) or site["name"]
        found[site["name"]] = rate, rate
        found |= {name: (name, rate) for name in points}
    return found


def _prior_site(site: Site, model: Sites) -> Site:
    name, prior = site["name"], model.get(site["name"])
    if prior is None or prior["is_observed"]:
        raise ValueError(f"the guide draws {name!r}, but the model has no prior of that name")
    if site["fn"].event_shape != prior["fn"].event_shape:
        own, other = (list(each["fn"].event_shape) for each in (site, prior))
        raise ValueError(f"site {name!r} has event shape {own} in the guide and {other} in the model")
    if _differ(site["scale"], prior["scale"]):
        raise ValueError(f"site {name!r} is scaled differently in the guide and the model; use beta instead")
    if site["mask"] is not None and prior["mask"] is not None and _differ(site["mask"], prior["mask"]):
        raise ValueError(f"site {name!r} is masked differently in the guide and the model")
    return prior


def _differ(first: Tensor | float, second: Tensor | float) -> bool:
    tensor = first if isinstance(first, Tensor) else second
    if not isinstance(tensor, Tensor):
        return bool(first != second)
    if not checks.reads_values(tensor):
        return False
    gap = torch.as_tensor(1.0 * first - 1.0 * second).abs()  # A mask becomes numbers.
    return bool((gap > 1e-5 * tensor).any())
