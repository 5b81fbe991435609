"""Running a guide and its model, and reading their sample sites and plates."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from pyro import poutine
from pyro.distributions import Delta, MaskedDistribution, Unit
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.trace_messenger import TraceMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Independent

Site = dict[str, Any]
"""Pyro's record of a sample statement."""
Frame: TypeAlias = CondIndepStackFrame
"""Pyro's record of a plate around a site."""
PARTICLES = "num_particles_vectorized"


class Sites(dict[str, Site]):
    """Sample sites by name, in the order of the run. ``derived`` holds those of ``pyro.deterministic``."""

    derived: dict[str, Site]


class SiteTrace(TraceMessenger):
    """A trace that a ``Program`` need not announce its parameters to."""

    wants_parameters = False

    def _pyro_post_param(self, msg: Site) -> None:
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

    def _pyro_sample(self, msg: Site) -> None:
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
    observed = [site for site in sites.values() if site["is_observed"] and plates(site)]
    candidates = [
        (frame, depth) for site in observed or sites.values() for depth, frame in enumerate(plates(site))
    ]

    def preference(candidate: tuple[Frame, int]) -> tuple[bool, bool, bool, bool, int]:
        frame, depth = candidate
        as_long = rows in (frame.size, frame.full_size)
        unsized = frame.size < 0  # It may be the rows' plate, so it is taken, and refused.
        return frame.name == "rows", as_long, unsized, depth == 0, full_size(frame)

    return sized(max(candidates, key=preference)[0]) if candidates else None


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
    distribution = site["fn"]
    masks = [] if site["mask"] is None else [(site["mask"], distribution.event_dim)]
    while isinstance(distribution, Independent | MaskedDistribution):
        if isinstance(distribution, MaskedDistribution):
            masks.append((distribution._mask, distribution.event_dim))
        distribution = distribution.base_dist
    found = torch.ones_like(site["value"], dtype=torch.bool)
    for mask, event_dims in masks:
        if isinstance(mask, Tensor):
            mask = mask.reshape(mask.shape + (1,) * event_dims)
        found = found & mask
    return found
