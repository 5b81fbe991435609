"""Exact sums over discrete sites that are enumerated in the guide, or in the model alone."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from pyro.distributions.util import scale_and_mask
from torch import Tensor

from pyro_ib.core.sites import Frame, Site, enumerated


class _Factor(NamedTuple):
    """A term of the log joint, which lies in the plates of ``site``."""

    log_prob: Tensor
    site: Site


def require_parallel(sites: Sequence[Site]) -> None:
    """Raise for the kinds of enumeration that are not summed here."""
    for site in filter(enumerated, sites):
        if site["infer"]["enumerate"] != "parallel" or site["infer"].get("num_samples"):
            raise ValueError(f"site {site['name']!r} needs enumerate='parallel', without num_samples")


def expectation(values: Tensor, site: Site, guide: Mapping[str, Site]) -> Tensor:
    """Sum a site's ``values`` over every enumerated site that they depend on, weighted by the guide."""
    choices = [choice for choice in guide.values() if "_enumerate_dim" in choice["infer"]]
    if len(set(map(_dim, choices))) < len(choices):
        raise ValueError(f"the guide enumerates {choices[-1]['name']!r} in pyro.markov; do so in the model")
    for choice in reversed(choices):
        if _varies(values, choice):
            _require_inside(site, choice)
            values = (values * choice["fn"].log_prob(choice["value"]).exp()).sum(_dim(choice), keepdim=True)
    return squeezed(values)


def marginals(model: Mapping[str, Site], guide: Mapping[str, Site]) -> dict[str, tuple[Tensor, Site]]:
    """Sum the model's own enumerated sites out of the sites that depend on them.

    Each of those gets its log-probability given the ones before it, latents first, so that by the chain
    rule a code's prior never sees the target. With it comes the site, moved to the plates that are left.
    """
    summed = [site for name, site in model.items() if name not in guide and enumerated(site)]
    if not summed:
        return {}
    scored = [
        site for name, site in model.items() if site["is_observed"] or name in guide or enumerated(site)
    ]
    factors = [_Factor(_masked_log_prob(site), site) for site in scored]
    summed_names = [site["name"] for site in summed]
    dependent = [
        factor.site
        for factor in sorted(factors, key=lambda factor: factor.site["is_observed"])
        if factor.site["name"] not in summed_names and any(_varies(factor.log_prob, site) for site in summed)
    ]
    _require_one_scale([*dependent, *summed], summed[0])
    shared_plates = [
        frame
        for frame in summed[0]["cond_indep_stack"]
        if all(frame in site["cond_indep_stack"] for site in summed)
    ]

    conditionals = {}
    included = set(summed_names)
    log_joint_before: Tensor | float = 0.0
    for site in dependent:
        included.add(site["name"])
        so_far = [factor for factor in factors if factor.site["name"] in included]
        log_joint = _eliminated(so_far, summed_names, shared_plates)
        moved = {**site, "cond_indep_stack": shared_plates, "mask": None}
        conditionals[site["name"]] = squeezed(log_joint - log_joint_before), moved
        log_joint_before = log_joint
    return conditionals


def _masked_log_prob(site: Site) -> Tensor:
    return scale_and_mask(site["fn"].log_prob(site["value"]), 1.0, site["mask"])


def _require_one_scale(sites: Sequence[Site], summed: Site) -> None:
    for site in sites:
        if isinstance(site["scale"], Tensor) or "per" in site["infer"] or site["scale"] != summed["scale"]:
            raise ValueError(
                f"site {site['name']!r} is summed with the enumerated {summed['name']!r}, so it cannot have "
                "a scale, a subsample or a 'per' of its own"
            )


def _eliminated(factors: list[_Factor], summed: list[str], shared_plates: list[Frame]) -> Tensor:
    """Variable elimination from the last site to the first, which suits ``pyro.markov``'s reused dims."""
    choices = [factor.site for factor in factors if factor.site["name"] in summed]
    later: list[_Factor] = []
    for log_prob, site in reversed(factors):
        if site["name"] not in summed:
            later.append(_Factor(log_prob, site))
            continue
        choices.pop()  # Those that are left come before this site.
        for dependent in (factor for factor in later if _varies(factor.log_prob, site)):
            _require_inside(dependent.site, site)
            for earlier in choices:
                if _varies(dependent.log_prob, earlier):
                    _require_inside(site, earlier)
            log_prob = log_prob + _summed_to(dependent, site["cond_indep_stack"])
        later = [factor for factor in later if not _varies(factor.log_prob, site)]
        later.append(_Factor(log_prob.logsumexp(_dim(site), keepdim=True), site))
    return reduce(Tensor.add, (_summed_to(factor, shared_plates) for factor in later))


def squeezed(values: Tensor) -> Tensor:
    """Drop the leading axes that enumeration leaves behind."""
    while values.ndim and len(values) == 1:
        values = values[0]
    return values


def _summed_to(factor: _Factor, kept: Sequence[Frame]) -> Tensor:
    """Sum a factor over its plates, but for those that are ``kept``."""
    dims = [frame.dim for frame in factor.site["cond_indep_stack"] if frame.vectorized and frame not in kept]
    return factor.log_prob.sum(dims, keepdim=True) if dims else factor.log_prob


def _dim(site: Site) -> int:
    return site["infer"]["_enumerate_dim"]


def _varies(values: Tensor, choice: Site) -> bool:
    return values.ndim >= -_dim(choice) and values.shape[_dim(choice)] > 1


def _require_inside(site: Site, choice: Site) -> None:
    inner, outer = ({f.name for f in each["cond_indep_stack"] if f.vectorized} for each in (site, choice))
    if not outer <= inner:
        raise ValueError(
            f"site {site['name']!r} depends on the enumerated {choice['name']!r} from outside its plates"
        )
