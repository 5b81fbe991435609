"""One run of a guide and its model, read as arrays with named dimensions."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import infer_discrete
from torch import Tensor
from torch.distributions import Categorical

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
from pyro_ib.utils.inputs import Inputs, rows_in

if TYPE_CHECKING:
    from pyro_ib.core.draws import Draws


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
        self, source: "Draws", inputs: Inputs, rows: slice, draws: slice, held: tuple[dict[str, Tensor], ...]
    ) -> None:
        self.source, self.inputs, self.rows, self.draws, self._held = source, inputs, rows, draws, held
        self.pair, self.structure, self.count = source.pair, source.structure, draws.stop - draws.start
        noise = (
            SharedNoise(self.structure, source.count, draws, source.seed) if source.shared else nullcontext()
        )
        with SiteTrace() as self._guide_run, self._particles(), Fixed(held[0]), noise:
            self.pair.guide(*inputs)
        self.guide = self._holding(self._guide_run.sites(), held[0])

    @cached_property
    def model(self) -> Sites:
        """The model's sites at the guide's draws. One that it enumerates is drawn from its posterior."""
        program = self._given(poutine.replay(trace=self._guide_run.trace))
        if self.structure.sums:
            drawn = poutine.condition(data={name: site["value"] for name, site in self.guide.items()})
            scored = Unscored(self.guide, self.source.blind)(self._given(drawn))
            program = infer_discrete(scored, -2 - self.structure.nesting)
        with SiteTrace() as run:
            program(*self.inputs)
        sites = run.sites()
        # A label that the model drew for want of one, and then observes again, is no observation.
        made_up = {id(s["value"]) for n, s in sites.items() if not (s["is_observed"] or n in self.guide)}
        for site in sites.values():
            site["is_observed"] = site["is_observed"] and id(site["value"]) not in made_up
        return sites

    @cached_property
    def prior(self) -> Sites:
        """The model's sites when it runs alone. Points that belong to no rate still come from the guide."""
        given = {
            n: site["value"] for n, site in self.guide.items() if site["mask"] is False and is_point(site)
        }
        with SiteTrace() as run, self._particles(), Fixed(given | self._held[1]):
            self.pair.model(*self.inputs)
        return self._holding(Sites({n: s for n, s in run.sites().items() if n not in given}), self._held[1])

    @cached_property
    def targets(self) -> dict[str, Site]:
        """The sites that are observed, or would be if their values were given."""
        return {
            name: site
            for name, site in self.model.items()
            if not (name in self.guide or enumerated(site) or is_factor(site) or site["infer"].get("hidden"))
        }

    @property
    def target(self) -> Site | None:
        """The site that ``predict`` is about."""
        return _chosen(self.targets, self.pair.target, "target")

    @property
    def target_comes_first(self) -> bool:
        """Whether the model draws its target, and only then the rows' codes."""
        target, codes = self.target, [n for n, site in self.guide.items() if self.structure.frame(site)]
        order = [name for name, site in self.model.items() if site is target or name in codes]
        return len(order) > 1 and self.model[order[0]] is target

    @property
    def code(self) -> Site | None:
        """The site that ``encode`` is about."""
        shown = {n: s for n, s in self.latents.items() if self.structure.frame(s) or not self.structure.rows}
        return _chosen(shown, self.pair.code, "code")

    def uncovered(self, site: Site) -> Site:
        """AutoNormal draws a Normal, and then a point at its image. For that point, return the Normal."""
        return self.guide.get(f"{site['name']}_unconstrained", site) if is_point(site) else site

    @property
    def latents(self) -> dict[str, Site]:
        """The guide's sites, without those that only serve others."""
        hidden = {"hidden", "is_auxiliary"}
        return {n: s for n, s in self.guide.items() if not any(map(s["infer"].get, hidden))}

    def variable(
        self, group: str, site: Site, values: Tensor, events: Iterable[str] | None = None
    ) -> Variable:
        """Return values in the shape of a site's own as [draws, items, other plates, events]."""
        events = self.event_dims(site) if events is None else tuple(events)
        frames = sorted(
            (sized(f) for f in plates(site) if f.vectorized), key=lambda f: f.name not in self.structure.rows
        )
        if cut := [f.name for f in frames if f.size != full_size(f) and f.size != rows_in(self.inputs)]:
            raise ValueError(f"the plate {cut[0]!r} is subsampled; leave batches to fit, and run it whole")
        shape = [self.count] + [1] * self.structure.nesting
        for frame in frames:
            shape[frame.dim] = frame.size
        tail = values.shape[values.ndim - len(events) :]
        order = [len(shape) + frame.dim for frame in frames]
        values = values.expand(*shape, *tail).movedim(order, list(range(1, len(order) + 1)))
        names = [
            self.pair.item if f.name in self.structure.rows and f is frames[0] else f.name for f in frames
        ]
        values = values.reshape(self.count, *(frame.size for frame in frames), *tail)
        return Variable(group, site["name"], ("draw", *names, *events), values)

    def event_dims(self, site: Site) -> tuple[str, ...]:
        """Return the names that a site gives its own axes, or make some."""
        name, count = site["name"], site["fn"].event_dim
        if count == 1 and name in self.guide and (code := self.code) and code["name"] == name:
            return tuple(site["infer"].get("dims", ["latent"]))
        return tuple(site["infer"].get("dims", [f"{name}_dim_{axis}" for axis in range(count)]))

    def expected(self, group: str, site: Site) -> Variable:
        """Return the probabilities of a site's classes, else its mean, else a draw."""
        law, events = site["fn"], self.event_dims(site)
        if isinstance(base(law), Categorical):
            return self.variable(group, site, base(law).probs, (*events, "class"))
        try:
            return self.variable(group, site, law.mean)
        except NotImplementedError:
            return self.variable(group, site, law.sample() if site["is_observed"] else site["value"])

    def observed(self, site: Site) -> tuple[Variable, Variable]:
        """Return a target's values, and which of them are known, with no axis of draws."""
        both = (self.variable(*each) for each in (("y", site, site["value"]), ("known", site, known(site))))
        return tuple(each._replace(dims=each.dims[1:], values=each.values[0]) for each in both)  # type: ignore[return-value]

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
            if site["infer"].get("hidden"):
                continue
            if self.structure.frame(site):
                scale = 1.0 if isinstance(site["scale"], Tensor) else site["scale"]
                scale /= math.prod(full_size(frame) / frame.size for frame in plates(site))
                values = self.variable("", site, scale_and_mask(cost.values, scale, site["mask"]), ()).values
                found.append(values.reshape(*values.shape[:2], -1).sum(-1))
            elif hasattr(law := self.guide.get(cost.name, site)["fn"], "divergence_by_item"):
                found.append(law.divergence_by_item(site["fn"])[None])
        return Variable("", "rate", ("draw", self.pair.item), sum(found[1:], found[0])) if found else None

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

    def _particles(self) -> Any:
        return self.structure.particles(self.count) if self.source.together else nullcontext()

    def _holding(self, sites: Sites, held: dict[str, Tensor]) -> Sites:
        if self.source.batches > 1:
            held |= {
                n: s["value"]
                for n, s in sites.items()
                if not (s["is_observed"] or self.structure.frame(s) or "per" in s["infer"])
            }
        return sites


def _chosen(sites: dict[str, Site], name: str | None, role: str) -> Site | None:
    if name is not None and name not in sites:
        raise ValueError(f"{role}={name!r} names none of the sites that it could be: {', '.join(sites)}")
    return sites[name] if name is not None else next(reversed(sites.values()), None)
