"""Running a guide and its model, and reading their sample sites and plates."""

from collections.abc import Mapping
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Delta, MaskedDistribution, Unit
from pyro.poutine.messenger import Messenger
from pyro.poutine.trace_messenger import TraceMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Independent

Site = dict[str, Any]
Frame = Any
"""Pyro's record of a plate around a site."""
PARTICLES = "num_particles_vectorized"


class Sites(dict[str, Site]):
    """Sample sites by name, in the order of the run. ``derived`` holds those of ``pyro.deterministic``."""

    derived: dict[str, Site]


class SiteTrace(TraceMessenger):
    """A trace that a ``Program`` need not announce its parameters to."""

    wants_parameters = False

    def _pyro_post_param(self, msg: Any) -> None:
        pass

    def sites(self) -> Sites:
        found = Sites()
        found.derived = {}
        for name, site in self.trace.nodes.items():
            if site["type"] == "sample" and not site_is_subsample(site):
                (found.derived if site["infer"].get("_deterministic") else found)[name] = site
        return found


class Fixed(Messenger):
    """Gives latent sites the values named, and leaves them latent."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.values and not msg["is_observed"]:
            msg["value"], msg["done"] = self.values[msg["name"]], True


def traced(model: Any, guide: Any, /, *args: Any, **kwargs: Any) -> tuple[Sites, Sites]:
    """Run the guide, and the model on its draws. Return the sample sites of the model and of the guide."""
    with SiteTrace() as guide_run:
        guide(*args, **kwargs)
    with SiteTrace() as model_run, poutine.replay(trace=guide_run.trace):
        model(*args, **kwargs)
    return model_run.sites(), guide_run.sites()


def plates(site: Site) -> list[Frame]:
    """Return the plates around a site, from the outermost, without that of the particles."""
    return [frame for frame in site["cond_indep_stack"] if frame.name != PARTICLES]


def full_size(frame: Frame) -> int:
    """Return a plate's size before subsampling."""
    return frame.full_size or frame.size


def rows_plate(sites: Mapping[str, Site], rows: int) -> Frame | None:
    """Return the plate that holds the data, of which the first argument has ``rows`` rows.

    Among the plates of observed sites it is the one named "rows", else one as long as that argument,
    else the largest outermost one.
    """
    around = [plates(site) for site in sites.values() if site["is_observed"]]
    around = around if any(around) else [plates(site) for site in sites.values()]
    ranked = [
        ((f.name == "rows", rows in (f.size, f.full_size), f.size < 0, not depth, full_size(f)), f)
        for frames in around
        for depth, f in enumerate(frames)
    ]
    return sized(max(ranked, key=lambda each: each[0])[1]) if ranked else None


def sized(frame: Frame) -> Frame:
    """Return a plate that was told its size."""
    if frame.size < 0:
        raise ValueError(f"the plate {frame.name!r} has no size; write pyro.plate({frame.name!r}, size)")
    return frame


def base(distribution: Any) -> Any:
    """Return a distribution without its masks and its declared event dimensions."""
    while isinstance(distribution, Independent | MaskedDistribution):
        distribution = distribution.base_dist
    return distribution


def is_point(site: Site) -> bool:
    return isinstance(base(site["fn"]), Delta)


def is_factor(site: Site) -> bool:
    return isinstance(base(site["fn"]), Unit)


def enumerated(site: Site) -> bool:
    """Whether a site asks for all its values at once, in place of a draw."""
    return bool(site["infer"].get("enumerate")) and not site["is_observed"]


def known(site: Site) -> Tensor:
    """Return which entries of an observed site's value count, by its mask and its distribution's."""
    distribution, mask, events = site["fn"], site["mask"], site["fn"].event_dim
    masks = [] if mask is None else [(mask, events)]
    while isinstance(distribution, Independent | MaskedDistribution):
        masks += (
            [(distribution._mask, distribution.event_dim)]
            if isinstance(distribution, MaskedDistribution)
            else []
        )
        distribution = distribution.base_dist
    found = torch.ones_like(site["value"], dtype=torch.bool)
    for mask, events in masks:
        found = found & (mask[(..., *[None] * events)] if isinstance(mask, Tensor) else mask)
    return found
