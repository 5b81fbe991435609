"""How a model and its guide are laid out, found by trial runs on a few rows."""

from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.messenger import Messenger
from pyro.util import check_site_shape
from torch import Tensor, nn

from pyro_ib.core.enumeration import require_parallel
from pyro_ib.core.sites import (
    PARTICLES,
    Fixed,
    Frame,
    Site,
    Sites,
    enumerated,
    is_factor,
    plates,
    rows_plate,
    traced,
)
from pyro_ib.utils.inputs import Inputs, rows_in, select

FEW, MORE, DRAWS = 2, 3, 5
"""The rows of the two trial runs, and the particles of a third. No two are equal."""


@dataclass(frozen=True)
class Structure:
    """What the traces say.

    Attributes:
        rows: The names of the plates that hold the data's rows or nodes.
        nesting: The depth of the plates.
        sums: Whether the model enumerates a site of its own.
        has_globals: Whether any site lies outside the rows' plate.
        counts: Whether the number of labelled items is not simply the number of rows.
        tied: Why rows cannot be cut into batches, if they cannot.
        per_batch: The factors and deterministic sites outside those plates that change with the batch.
        stored: The parameters that lie in Pyro's global store and in neither module.
    """

    rows: frozenset[str]
    nesting: int
    sums: bool
    has_globals: bool
    counts: bool
    tied: str | None = None
    per_batch: frozenset[str] = frozenset()
    stored: tuple[str, ...] = ()

    def frame(self, site: Site) -> Frame | None:
        """Return the rows' plate, if the site is in it."""
        return next((frame for frame in site["cond_indep_stack"] if frame.name in self.rows), None)

    def particles(self, count: int) -> Any:
        """Return a plate to the left of all others."""
        return pyro.plate(PARTICLES, count, dim=-1 - self.nesting)


def read_structure(pair: Any, inputs: Inputs) -> Structure:
    """Run a pair, in evaluation mode, on two small batches. What differs between them follows the rows."""
    model, guide, count = pair.model, pair.guide, rows_in(inputs)
    if unbuilt(pair):
        traced(model, guide, *pair.on_device(inputs))
    with _StoredParameters(pair) as watch:
        if not count:
            return replace(_of(*traced(model, guide, *pair.on_device(inputs)), 0), stored=watch.names)
        try:
            first = _checked(pair, select(inputs, torch.arange(FEW, device="cpu") % count))
            more = select(inputs, torch.arange(1, MORE + 1, device="cpu") % count)
            second = _checked(pair, more)
            if shared := _same_shapes(first[1], second[1]):
                with Fixed(shared):
                    second = _checked(pair, more)
            found = _compared(_of(*first, FEW), first, second)
        except Exception as error:
            try:
                found = _of(*_checked(pair, inputs), count)
            except Exception:
                raise error from None
            found = replace(found, tied="it runs on all the rows alone, as with a parameter for each row")
    return replace(found, stored=watch.names)


def broadcasts(pair: Any, inputs: Inputs, structure: Structure) -> bool:
    """Whether particles can share one pass. Weights near zero would hide a fault, so others stand in."""
    faint = [(each, each.data) for each in pair.parameters() if not (each.abs() > 0.01).any()]
    try:
        for each, data in faint:
            each.data = torch.rand_like(data) if data.is_floating_point() else data
        return _particles_agree(pair, inputs, structure)
    finally:
        for each, data in faint:
            each.data = data


def _particles_agree(pair: Any, inputs: Inputs, structure: Structure) -> bool:
    """Whether particles along a new plate get the log-probabilities that they get one at a time."""
    if rows_in(inputs) and not structure.tied:
        inputs = select(inputs, torch.arange(MORE, device="cpu") % rows_in(inputs))
    inputs = pair.on_device(inputs)
    try:
        with torch.random.fork_rng([]), structure.particles(DRAWS):
            together = traced(pair.model, pair.guide, *inputs)
        with Fixed(
            {n: _last(s["value"], s, s["fn"].event_dim) for each in together for n, s in each.items()}
        ):
            alone = traced(pair.model, pair.guide, *inputs)
        for many, one in zip(together, alone, strict=True):
            for name, site in many.items():
                found = _last(site["fn"].log_prob(site["value"]), site, 0)
                expected = one[name]["fn"].log_prob(one[name]["value"])
                if found.shape != expected.shape or not found.allclose(expected, 1e-3, 1e-3, equal_nan=True):
                    return False
    except Exception:
        return False
    return not together[0].derived  # Their values need not say which axis is the particles'.


def unbuilt(pair: nn.Module) -> bool:
    """Whether an AutoGuide has yet to see data, from which it makes its parameters."""
    return any(isinstance(each, AutoGuide) and each.prototype_trace is None for each in pair.modules())


def _last(values: Tensor, site: Site, events: int) -> Tensor:
    """Return the last particle's entries, in the shape that they have without particles."""
    depth = max((-frame.dim for frame in plates(site) if frame.vectorized), default=0)
    particles = next(frame for frame in site["cond_indep_stack"] if frame.name == PARTICLES)
    if values.ndim - events > -particles.dim:
        raise ValueError("an axis lies left of the particles")
    while values.ndim > depth + events:
        if len(values) > 1 and values.ndim - events != -particles.dim:
            raise ValueError("an axis lies in no plate")
        values = values[-1]
    return values


def _checked(pair: Any, inputs: Inputs) -> tuple[Sites, Sites]:
    both = traced(pair.model, pair.guide, *pair.on_device(inputs))
    for site in (*both[0].values(), *both[1].values()):
        check_site_shape({**site, "log_prob": site["fn"].log_prob(site["value"])}, float("inf"))
    return both


def _of(model: Sites, guide: Sites, rows: int) -> Structure:
    sites = [*model.values(), *guide.values()]
    require_parallel(sites)
    observed = [site for site in model.values() if site["is_observed"]]
    frames, main = [frame for site in sites for frame in plates(site)], rows_plate(model, rows)
    return Structure(
        frozenset(frame.name for frame in frames if main and frame.name == main.name),
        max((-frame.dim for frame in frames if frame.vectorized), default=0),
        any(enumerated(site) and name not in guide for name, site in model.items()),
        bool(main)
        and any(main not in plates(site) and "per" not in site["infer"] for site in model.values()),
        not observed or any(isinstance(site["infer"].get("per"), Tensor) for site in observed),
    )


def _plates_of(run: tuple[Sites, Sites], size: int) -> frozenset[str]:
    return frozenset(f.name for each in run for site in each.values() for f in plates(site) if f.size == size)


def _same_shapes(first: Sites, second: Sites) -> dict[str, Tensor]:
    """Return the first run's draws of the sites that do not grow with the rows."""
    shapes = {name: site["value"].shape for name, site in second.items()}
    return {name: site["value"] for name, site in first.items() if site["value"].shape == shapes.get(name)}


def _compared(found: Structure, first: tuple[Sites, Sites], second: tuple[Sites, Sites]) -> Structure:
    before, after = ({**guide, **model, **model.derived} for model, guide in (first, second))
    if before.keys() != after.keys():
        return replace(found, tied="its sites change with the number of rows; use a vectorised pyro.plate")
    rows = _plates_of(first, FEW) & _plates_of(second, MORE)
    if not rows:
        return replace(found, tied="no pyro.plate is as long as the data")
    found, per_batch = replace(found, rows=rows), set()
    for name, site in before.items():
        grows = site["value"].shape != after[name]["value"].shape
        if name in first[0].derived:
            per_batch |= {name} if grows else set()
        elif found.frame(site) is None and is_factor(site):
            logs = (each["fn"].log_prob(each["value"]).sum() for each in (site, after[name]))
            per_batch |= set() if torch.equal(*logs) else {name}
        elif found.frame(site) is None and grows and "per" not in site["infer"]:
            return replace(found, tied=f"site {name!r} grows with the rows, but lies outside their plate")
        elif found.frame(site) is None and enumerated(site) and name not in first[1]:
            return replace(found, tied=f"the model enumerates {name!r} outside the rows' plate")
    return replace(found, per_batch=frozenset(per_batch))


class _StoredParameters(Messenger):
    def __init__(self, pair: nn.Module) -> None:
        super().__init__()
        self.own = set(map(id, pair.parameters()))
        self.names: tuple[str, ...] = ()

    def _pyro_post_param(self, msg: Any) -> None:
        if msg["name"] in pyro.get_param_store() and not self.own & set(map(id, msg["args"])):
            self.names += (msg["name"],)
