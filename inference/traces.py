"""Running a guide and its model, and reading their sample sites."""

from collections.abc import Mapping
from typing import Any

from pyro import poutine
from pyro.poutine.trace_messenger import TraceMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

Site = dict[str, Any]


def traced(model: Any, guide: Any, /, *args: Any, **kwargs: Any) -> tuple[dict[str, Site], dict[str, Site]]:
    """Run the guide, and the model on its draws. Return the sample sites of the model and of the guide."""
    with _SiteTrace() as guide_run:
        guide(*args, **kwargs)
    with _SiteTrace() as model_run, poutine.replay(trace=guide_run.trace):
        model(*args, **kwargs)
    return model_run.sites(), guide_run.sites()


class _SiteTrace(TraceMessenger):
    """A trace that a ``Program`` need not announce its parameters to."""

    wants_parameters = False

    def sites(self) -> dict[str, Site]:
        return {
            name: site
            for name, site in self.trace.nodes.items()
            if site["type"] == "sample"
            and not site_is_subsample(site)
            and not site["infer"].get("_deterministic")
        }


def enumerated(site: Site) -> bool:
    """Whether a guide site asks for all its values at once, in place of a draw."""
    return site["infer"].get("enumerate") == "parallel"


def expectation(values: Tensor, site: Site, guide_sites: Mapping[str, Site]) -> Tensor:
    """Sum a site's ``values`` over every enumerated site that they depend on, weighted by the guide."""
    for name, choice in reversed(list(guide_sites.items())):
        dim = choice["infer"].get("_enumerate_dim")
        if dim is not None and values.ndim >= -dim and values.shape[dim] > 1:
            if not {f.name for f in choice["cond_indep_stack"]} <= {f.name for f in site["cond_indep_stack"]}:
                raise ValueError(
                    f"site {site['name']!r} depends on the enumerated {name!r} from outside its plates"
                )
            values = (values * choice["fn"].log_prob(choice["value"]).exp()).sum(dim, keepdim=True)
    while values.ndim and len(values) == 1:
        values = values[0]
    return values


def prior_site(site: Site, model_sites: Mapping[str, Site]) -> Site:
    """Return the model's site for a guide site, with what the guide declared about it."""
    name = site["name"]
    if site["is_observed"]:
        raise ValueError(f"the guide observes {name!r}; observations and factors belong in the model")
    if name not in model_sites:
        raise ValueError(f"the guide draws {name!r}, but the model has no prior of that name")
    if not (site["fn"].has_rsample or enumerated(site)):
        raise ValueError(
            f"the guide's site {name!r} has no rsample, so no gradient could pass through it; "
            "if it is discrete, give it infer={'enumerate': 'parallel'}"
        )
    prior = model_sites[name]
    if site["fn"].event_shape != prior["fn"].event_shape:
        shapes = (
            f"{list(site['fn'].event_shape)} in the guide and {list(prior['fn'].event_shape)} in the model"
        )
        raise ValueError(f"site {name!r} has event shape {shapes}")
    if not isinstance(site["scale"], Tensor) and site["scale"] != prior["scale"]:
        raise ValueError(f"site {name!r} is scaled differently in the guide and the model; use beta instead")
    return prior if prior["mask"] is not None else {**prior, "mask": site["mask"]}


def denominator(site: Site) -> Tensor | float:
    """Return the number of items that a site's cost is a mean over."""
    if "per" in site["infer"]:
        return site["infer"]["per"]
    plates = [frame for frame in site["cond_indep_stack"] if frame.name != "num_particles_vectorized"]
    return (plates[0].full_size or plates[0].size) if plates else 1
