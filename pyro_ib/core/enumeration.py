"""Exact sums over discrete sites that are enumerated in the guide, or in the model alone."""

from collections.abc import Mapping, Sequence
from functools import reduce

from pyro.distributions.util import scale_and_mask
from torch import Tensor

from pyro_ib.core.sites import Site, enumerated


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
    scored = [s for name, s in model.items() if s["is_observed"] or name in guide or enumerated(s)]
    logs = {s["name"]: scale_and_mask(s["fn"].log_prob(s["value"]), 1.0, s["mask"]) for s in scored}
    priors = [site["name"] for site in summed]
    dependent = [
        site
        for site in sorted(scored, key=lambda site: site["is_observed"])
        if site["name"] not in priors and any(_varies(logs[site["name"]], each) for each in summed)
    ]
    for site in (*dependent, *summed):
        if isinstance(site["scale"], Tensor) or "per" in site["infer"] or site["scale"] != summed[0]["scale"]:
            raise ValueError(
                f"site {site['name']!r} is summed with the enumerated {priors[0]!r}, so it cannot have "
                "a scale, a subsample or a 'per' of its own"
            )
    left = [f for f in summed[0]["cond_indep_stack"] if all(f in s["cond_indep_stack"] for s in summed)]
    found, before, included = {}, 0.0, set(priors)
    for site in dependent:
        included.add(site["name"])
        total = _eliminated([(logs[s["name"]], s) for s in scored if s["name"] in included], priors, left)
        found[site["name"]] = squeezed(total - before), {**site, "cond_indep_stack": left, "mask": None}
        before = total  # type: ignore[assignment]
    return found


def _eliminated(factors: list[tuple[Tensor, Site]], summed: list[str], left: list[object]) -> Tensor:
    """Variable elimination from the last site to the first, which suits ``pyro.markov``'s reused dims."""
    order = {site["name"]: place for place, (_, site) in enumerate(factors)}
    choices = [site for _, site in factors if site["name"] in summed]
    later: list[tuple[Tensor, Site]] = []
    for values, site in reversed(factors):
        if site["name"] not in summed:
            later.append((values, site))
            continue
        for other, owner in later:
            if _varies(other, site):
                _require_inside(owner, site)
                earlier = [c for c in choices if order[c["name"]] < order[site["name"]] and _varies(other, c)]
                for choice in earlier:
                    _require_inside(site, choice)
                values = values + _summed_to(other, owner, site["cond_indep_stack"])
        later = [each for each in later if not _varies(each[0], site)]
        later.append((values.logsumexp(_dim(site), keepdim=True), site))
    return reduce(Tensor.add, (_summed_to(values, site, left) for values, site in later))


def squeezed(values: Tensor) -> Tensor:
    """Drop the leading axes that enumeration leaves behind."""
    while values.ndim and len(values) == 1:
        values = values[0]
    return values


def _summed_to(values: Tensor, site: Site, frames: Sequence[object]) -> Tensor:
    dims = [f.dim for f in site["cond_indep_stack"] if f.vectorized and f not in frames]
    return values.sum(dims, keepdim=True) if dims else values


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
