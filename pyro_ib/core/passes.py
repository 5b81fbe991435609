"""One run of a guide and its model, read as arrays with named dimensions."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import infer_discrete
from torch import Tensor
from torch.distributions import Categorical, Normal

from pyro_ib.core import costs, enumeration
from pyro_ib.core.handlers import SharedNoise, Unscored
from pyro_ib.core.sites import (
    Fixed,
    Site,
    Sites,
    SiteTrace,
    base,
    enumerated,
    full_size,
    is_factor,
    is_point,
    known,
    plates,
    sized,
)
from pyro_ib.core.structure import Structure
from pyro_ib.information.fitted_rows import FittedRows
from pyro_ib.utils.inputs import Inputs, rows_in

CHAINS = "identifiable"
"""The group of variables that mean the same in every fit, whatever rotation its code has."""


class NoSiteError(ValueError):
    """A pair lacks the code or the target that a call is about."""


class Traceable(Protocol):
    """What is needed of a pair to run it and to read its traces. ``Pair`` documents each member."""

    model: Any
    guide: Any
    item: str
    parts: tuple[str, ...]
    code: str | None
    target: str | None
    vectorize: bool
    fitted_rows: FittedRows

    @property
    def device(self) -> torch.device: ...

    def checked(self, data: Any) -> Inputs: ...

    def first_batch(self, inputs: Inputs) -> Inputs: ...

    def on_device(self, inputs: Inputs) -> Inputs: ...

    def structure(self, inputs: Inputs) -> Structure: ...

    def evaluating(self, seed: int = 0, *, gradients: bool = False) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Sampling:
    """How all the passes over some data draw their sites.

    Attributes:
        count: The draws for each item, over all passes.
        together: Whether one pass makes them all, along a plate of particles.
        shared: Whether Gaussian codes get one set of mirrored noise vectors. That lowers the error of an
            average, and makes each row's result independent of the rows around it.
        blind: Whether sites that the model enumerates are drawn without a look at the targets.
        batched: Whether the rows come in several batches, which must share each draw of a global latent.
    """

    pair: Traceable
    structure: Structure
    count: int
    seed: int
    together: bool
    shared: bool
    blind: bool
    batched: bool


@dataclass
class GlobalDraws:
    """One draw of the global latents from the guide, and one from the prior, for all batches to share."""

    posterior: dict[str, Tensor] = field(default_factory=dict)
    prior: dict[str, Tensor] = field(default_factory=dict)


class Variable(NamedTuple):
    """An array of your own for ``to_arviz``, which a subclass of ``Pair`` yields from ``variables``.

    The data is exported in passes over some of the rows and draws, and this is one pass's piece.

    Args:
        group: The ArviZ group that it goes to.
        name: Its name there.
        dims: The names of its axes. They may start with "draw", and then go on with the pair's ``item``.
        values: The piece itself.
        averaged: Whether only its mean over the draws is kept.

    Example:
        >>> import pyro_ib as ib
        >>> from sklearn.datasets import load_iris
        >>> class WithSizes(ib.VIB):
        ...     def variables(self, run):
        ...         yield ib.Variable("constant_data", "size", ("row",), run.inputs[0].sum(1))
        >>> ib.to_arviz(WithSizes(4, 3), load_iris(return_X_y=True), 2)["constant_data"]["size"].shape
        (150,)
    """

    group: str
    name: str
    dims: tuple[str, ...]
    values: Tensor
    averaged: bool = False


class Pass:
    """One run of the guide and, when it is asked for, of the model, for some rows and draws."""

    def __init__(
        self, sampling: Sampling, inputs: Inputs, rows: slice, draws: slice, global_draws: GlobalDraws
    ) -> None:
        self.sampling = sampling
        self.pair = sampling.pair
        self.structure = sampling.structure
        self.inputs = inputs
        self.rows = rows
        self.draws = draws
        self.count = draws.stop - draws.start
        self._global_draws = global_draws

        noise = SharedNoise(self.structure, sampling.count, draws, sampling.seed)
        with (
            SiteTrace() as self._guide_run,
            self._particles(),
            Fixed(global_draws.posterior),
            noise if sampling.shared else nullcontext(),
        ):
            self.pair.guide(*inputs)
        self.guide = self._guide_run.sites()
        self._share(self.guide, global_draws.posterior)

    @cached_property
    def model(self) -> Sites:
        """The model's sites at the guide's draws. One that it enumerates is drawn from its posterior."""
        program = self._given(poutine.replay(trace=self._guide_run.trace))
        if self.structure.sums:
            drawn = poutine.condition(data={name: site["value"] for name, site in self.guide.items()})
            scored = Unscored(self.guide, self.sampling.blind)(self._given(drawn))
            program = infer_discrete(scored, -2 - self.structure.nesting)
        with SiteTrace() as run:
            program(*self.inputs)
        sites = run.sites()
        # A label that the model drew for want of one, and then observes again, is no observation.
        made_up = {
            id(site["value"])
            for name, site in sites.items()
            if not (site["is_observed"] or name in self.guide)
        }
        for site in sites.values():
            site["is_observed"] = site["is_observed"] and id(site["value"]) not in made_up
        return sites

    @cached_property
    def prior(self) -> Sites:
        """The model's sites when it runs alone. Points that belong to no rate still come from the guide."""
        points = {
            name: site["value"]
            for name, site in self.guide.items()
            if site["mask"] is False and is_point(site)
        }
        with SiteTrace() as run, self._particles(), Fixed(points | self._global_draws.prior):
            self.pair.model(*self.inputs)
        sites = Sites({name: site for name, site in run.sites().items() if name not in points})
        self._share(sites, self._global_draws.prior)
        return sites

    @cached_property
    def targets(self) -> dict[str, Site]:
        """The sites that are observed, or would be if their values were given."""
        return {name: site for name, site in self.model.items() if self._is_target(site)}

    def _is_target(self, site: Site) -> bool:
        latent = site["name"] in self.guide or enumerated(site)
        # poutine.reparam leaves the site that it rewrites as an observed point.
        return not (latent or is_factor(site) or is_point(site) or site["infer"].get("hidden"))

    @property
    def target(self) -> Site | None:
        """The site that ``predict`` is about."""
        return _chosen(self.targets, self.pair.target, "target")

    @property
    def target_comes_first(self) -> bool:
        """Whether the model draws its target, and only then the rows' codes."""
        target = self.target
        codes = [name for name, site in self.guide.items() if self.structure.frame(site)]
        in_order = [site for name, site in self.model.items() if site is target or name in codes]
        return len(in_order) > 1 and in_order[0] is target

    @property
    def code(self) -> Site | None:
        """The site that ``encode`` is about."""
        has_rows = bool(self.structure.rows)
        codes = {
            name: site for name, site in self.latents.items() if self.structure.frame(site) or not has_rows
        }
        return _chosen(codes, self.pair.code, "code")

    def require_target(self) -> Site:
        """Return the site that ``predict`` is about, or raise if there is nothing to predict."""
        if self.target is None:
            raise NoSiteError("this pair has no target: its model observes no site")
        if self._predicts_its_prior:
            raise NoSiteError(
                f"the model draws {self.target['name']!r} before the code, so it could only predict its "
                "prior; add a site that observes it given the code"
            )
        return self.target

    def require_code(self) -> Site:
        """Return the site that ``encode`` is about, or raise if there is none."""
        if self.code is None:
            raise NoSiteError("this pair has no code: its guide draws no site in the rows' plate")
        return self.code

    @property
    def _predicts_its_prior(self) -> bool:
        """Whether the target comes before the code, and has the same distribution in every row."""
        if self.target is None or not self.target_comes_first:
            return False
        expected = self.expected("", self.target).values
        return expected.allclose(expected[:, :1])

    @property
    def predicts_classes(self) -> bool:
        """Whether ``predicted`` gives the probabilities of classes."""
        if self.target is None or self._predicts_its_prior:
            return False
        return isinstance(base(self.target["fn"]), Categorical)

    @property
    def code_has_exact_mean(self) -> bool:
        """Whether the code is Gaussian and the guide's first draw, so that one pass gives its mean."""
        code = self.require_code()
        return code is next(iter(self.guide.values())) and isinstance(base(code["fn"]), Normal)

    def predicted(self) -> Variable:
        """Return what this pass expects of the target."""
        return self.expected("", self.require_target())

    def encoded(self) -> Variable:
        """Return what this pass expects of the code."""
        return self.expected("", self.require_code())

    def uncovered(self, site: Site) -> Site:
        """AutoNormal draws a Normal, and then a point at its image. For that point, return the Normal."""
        return self.guide.get(f"{site['name']}_unconstrained", site) if is_point(site) else site

    @property
    def latents(self) -> dict[str, Site]:
        """The guide's sites, without those that only serve others."""
        return {
            name: site
            for name, site in self.guide.items()
            if not (site["infer"].get("hidden") or site["infer"].get("is_auxiliary"))
        }

    def variable(
        self, group: str, site: Site, values: Tensor, events: Iterable[str] | None = None
    ) -> Variable:
        """Return values in the shape of a site's own as [draws, items, other plates, events]."""
        events = self.event_dims(site) if events is None else tuple(events)
        frames = [sized(frame) for frame in plates(site) if frame.vectorized]
        frames.sort(key=lambda frame: frame.name not in self.structure.rows)  # The rows' plate comes first.
        for frame in frames:
            if frame.size not in (full_size(frame), rows_in(self.inputs)):
                raise ValueError(
                    f"the plate {frame.name!r} is subsampled; leave batches to fit, and run it whole"
                )
        names = [frame.name for frame in frames]
        if names and names[0] in self.structure.rows:
            names[0] = self.pair.item

        batch_shape = [self.count] + [1] * self.structure.nesting
        for frame in frames:
            batch_shape[frame.dim] = frame.size
        event_shape = values.shape[values.ndim - len(events) :]
        axes = [len(batch_shape) + frame.dim for frame in frames]
        values = values.expand(*batch_shape, *event_shape).movedim(axes, list(range(1, len(axes) + 1)))
        values = values.reshape(self.count, *(frame.size for frame in frames), *event_shape)
        return Variable(group, site["name"], ("draw", *names, *events), values)

    def event_dims(self, site: Site) -> tuple[str, ...]:
        """Return the names that a site gives its own axes, or make some."""
        name, count = site["name"], site["fn"].event_dim
        if count == 1 and name in self.guide and (code := self.code) and code["name"] == name:
            return tuple(site["infer"].get("dims", ["latent"]))
        return tuple(site["infer"].get("dims", [f"{name}_dim_{axis}" for axis in range(count)]))

    def expected(self, group: str, site: Site) -> Variable:
        """Return the probabilities of a site's classes, else its mean, else a draw."""
        distribution, events = site["fn"], self.event_dims(site)
        if isinstance(base(distribution), Categorical):
            return self.variable(group, site, base(distribution).probs, (*events, "class"))
        try:
            return self.variable(group, site, distribution.mean)
        except NotImplementedError:
            return self.variable(group, site, distribution.sample() if site["is_observed"] else site["value"])

    def observed(self, site: Site) -> tuple[Variable, Variable]:
        """Return a target's values, and which of them are known, with no axis of draws."""

        def first_draw(group: str, values: Tensor) -> Variable:
            found = self.variable(group, site, values)
            return found._replace(dims=found.dims[1:], values=found.values[0])

        return first_draw("y", site["value"]), first_draw("known", known(site))

    def log_likelihood(self, site: Site) -> Variable:
        """Return log p of an observed site, which is 0 where it is masked."""
        model, summed = self._scored
        (cost,) = costs.distortions({site["name"]: model[site["name"]]}, summed)
        return self.variable(
            "log_likelihood", cost.site, -scale_and_mask(cost.values, 1.0, cost.site["mask"]), ()
        )

    def rate(self, exact: bool = True) -> Variable | None:
        """Return each item's rate, if any site has one. Global latents and weights play no part."""
        model, summed = self._scored
        found = []
        for cost in costs.rates(model, self.guide, summed, exact):
            site = cost.site
            if site["infer"].get("hidden") or is_factor(site):  # A penalty is no part of a row's rate.
                continue
            if self.structure.frame(site):
                scale = 1.0 if isinstance(site["scale"], Tensor) else site["scale"]
                scale /= math.prod(full_size(frame) / frame.size for frame in plates(site))
                values = self.variable("", site, scale_and_mask(cost.values, scale, site["mask"]), ()).values
                found.append(values.reshape(*values.shape[:2], -1).sum(-1))
            elif hasattr(posterior := self.guide.get(cost.name, site)["fn"], "divergence_by_item"):
                found.append(posterior.divergence_by_item(site["fn"])[None])
        if not found:
            return None
        return Variable("", "rate", ("draw", self.pair.item), sum(found[1:], found[0]))

    @cached_property
    def _scored(self) -> tuple[Sites, dict[str, tuple[Tensor, Site]]]:
        if not self.structure.sums:
            return self.model, {}
        program = self._given(poutine.replay(trace=self._guide_run.trace))
        with SiteTrace() as run:
            poutine.enum(program, -2 - self.structure.nesting)(*self.inputs)
        return run.sites(), enumeration.marginals(run.sites(), self.guide)

    def _given(self, draws: Any) -> Callable[..., None]:
        def program(*inputs: Any) -> None:
            with draws, self._particles():
                self.pair.model(*inputs)

        return program

    def _particles(self) -> AbstractContextManager[object]:
        return self.structure.particles(self.count) if self.sampling.together else nullcontext()

    def _share(self, sites: Sites, shared: dict[str, Tensor]) -> None:
        """Keep this batch's draws of the global latents for the batches that follow."""
        for name, site in sites.items() if self.sampling.batched else ():
            if not (site["is_observed"] or self.structure.frame(site) or "per" in site["infer"]):
                shared[name] = site["value"]


def _chosen(sites: dict[str, Site], name: str | None, role: str) -> Site | None:
    if name is not None and name not in sites:
        raise ValueError(f"{role}={name!r} names none of the sites that it could be: {', '.join(sites)}")
    return sites[name] if name is not None else next(reversed(sites.values()), None)
