"""The rate and the relevance of any pair, with standard errors that count independent units."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from pyro_ib.core.dependencies import Dependencies
from pyro_ib.core.draws import Draws
from pyro_ib.core.passes import Pass, Traceable, Variable
from pyro_ib.core.sites import Fixed, base, is_point, known
from pyro_ib.information.baselines import constant_log_likelihood
from pyro_ib.information.bounds import Bounds, Figure, Kind, frequency_surprise, mean_and_error
from pyro_ib.information.brackets import bracketed
from pyro_ib.information.contrastive import Contrast, Predictions, two_folds
from pyro_ib.information.units import unit_labels
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, rows_in, select
from pyro_ib.utils.precision import as_float64

NO_RATE = "this pair has no rate for each item: no latent site lies in the rows' plate"
COMPARED = 1024
"""K, the most items that the contrastive bound compares with one another."""
MOST_CONTRASTED = 32 * COMPARED
CONTRASTED_CODES = 4096
"""Of few items, each is drawn several times for that bound, to make about this many codes."""
RERUN_COMPARED, MOST_RERUN = 128, 512
"""K and the most items, where each comparison takes a run of the model."""


class Measured:
    """Each item's rate and, if its target is observed, its log-likelihood at every draw.

    Args:
        groups: A label for each row. Standard errors then count groups.
        ordered: Whether the rows are in time order; by default, whether they depend on their neighbours.

    Attributes:
        rate: Each item's rate, if any site has one.
        code: The means and standard deviations of a Gaussian code.
        distribution: That of the target's entries in the last pass, or ``None`` if no target is observed.
            The attributes below need one.
        y: The targets, [items, ...].
        known: Which of their entries are observed.
        labelled: Which items have any such entry.
        complete: Which items have all.
        fits: log p(y | z), [draws, items].
        weighted: Whether the model weights its rows, so that it is not fitted to their own frequencies.
    """

    y: Tensor
    known: Tensor
    labelled: Tensor
    complete: Tensor
    fits: Tensor

    def __init__(
        self,
        pair: Traceable,
        inputs: Inputs,
        draws: int,
        seed: int = 0,
        *,
        groups: object = None,
        ordered: bool | None = None,
    ) -> None:
        self.pair = pair
        self.inputs = inputs
        self.draws = draws
        self.seed = seed
        self.distribution: Distribution | None = None
        self.weighted = False
        self._target_name = ""
        self._code_comes_first = True
        self._units = unit_labels(inputs, groups, ordered)

        variables = Draws(pair, inputs, draws, seed).collect(self._read)
        found = {group: variable.values for (group, _), variable in variables.items()}
        self.rate = found.get("rate")
        self.code = (found["loc"], found["scale"]) if "loc" in found else None
        if self.distribution is not None:
            self.y, self.known = found["y"], found["known"]
            self.fits = _by_draw_and_item(found["log_likelihood"])
            entries = self.known.reshape(len(self.known), -1)
            self.labelled, self.complete = entries.any(-1), entries.all(-1)

    def _read(self, run: Pass) -> Iterator[Variable]:
        if rate := run.rate():
            yield rate._replace(group="rate", averaged=True)
            if not run.draws.start:
                yield from self._read_gaussian_code(run)
        if (site := run.target) and site["is_observed"]:
            fit = run.log_likelihood(site)
            if self.pair.item in fit.dims:
                self.distribution = base(site["fn"])
                self.weighted = isinstance(site["scale"], Tensor)
                self._target_name = site["name"]
                yield from (fit, *run.observed(site))

    def _read_gaussian_code(self, run: Pass) -> Iterator[Variable]:
        site = run.code and run.uncovered(run.code)
        if site and isinstance(posterior := base(site["fn"]), Normal) and run.structure.frame(site):
            drawn = [name for name, each in run.guide.items() if not is_point(each)]
            self._code_comes_first = drawn[0] == site["name"]
            for name, values in (("loc", posterior.loc), ("scale", posterior.scale)):
                piece = run.variable(name, site, values)
                yield piece._replace(dims=piece.dims[1:], values=piece.values[0])

    # What kind of items and targets these are.

    @cached_property
    def units(self) -> Tensor:
        """A number for each item, shared by those that depend on each other."""
        items = len(self.y if self.rate is None else self.rate)
        if self._units is not None and len(self._units) == items:
            return self._units
        return torch.arange(items, device="cpu")

    @cached_property
    def in_sample(self) -> bool:
        """Whether the pair was fitted to these rows."""
        return self.pair.fitted_rows.holds(self.inputs)

    @cached_property
    def encodes_target(self) -> bool:
        """Whether the code is drawn with the target in view, as in a VAE."""
        return self.rate is not None and self._dependencies.guide_reads_target()

    @property
    def is_one_class(self) -> bool:
        """Whether an item's target is a single choice among finitely many."""
        return (
            self.distribution is not None
            and self.distribution.has_enumerate_support
            and (self.y[0].numel() == self.distribution.event_shape.numel())
        )

    @cached_property
    def _dependencies(self) -> Dependencies:
        target = None if self.distribution is None else (self._target_name, self.y)
        return Dependencies(self.pair, self.inputs, target, self.seed)

    # Figures for each labelled item.

    @cached_property
    def log_densities(self) -> Tensor:
        """log p(y | x), by the mean likelihood, with importance weights if the code saw the target."""
        logs = (
            log_weights(self.pair, self.inputs, self.draws, self.seed) if self.encodes_target else self.fits
        )
        return as_float64(logs[:, self.labelled]).logsumexp(0) - math.log(len(logs))

    @cached_property
    def chance_log_densities(self) -> Tensor | None:
        """log p(y) under the same likelihood fitted without the input, if its family allows."""
        assert self.distribution is not None
        return constant_log_likelihood(self.distribution, self.y[self.labelled], self.known[self.labelled])

    def mean_and_error(self, values: Tensor) -> tuple[float, float]:
        """Return the mean of a value for each labelled item, and its standard error."""
        return mean_and_error(values, self.units[self.labelled])

    # Figures for all the items.

    def figure(self, quantity: str, values: Tensor, kind: Kind, ceiling: float | None = None) -> Figure:
        """Return the mean of a value for each labelled item."""
        value, error = self.mean_and_error(values)
        return self._marked(Figure(quantity, value, kind, error, ceiling, f"nats per {self.pair.item}"))

    def relevance(self, entropy: float | None = None, quantity: str = "I(Z;Y)") -> Figure | None:
        """Return a lower bound on what the code says about the target, or ``None`` without a target.

        It is H(Y) + E log p(y | z) if the entropy is given, or if the target is one class, whose frequencies
        err on the low side. Any other target gets the contrastive bound.
        """
        if self.distribution is None:
            checks.unused("without a target", entropy=entropy is not None)
            return None
        if not self.labelled.any():
            raise ValueError("y has no labelled row; leave it out to get the rate alone")
        fits = self.fits.mean(0)[self.labelled]
        if entropy is not None:
            if not self.complete[self.labelled].all():
                raise ValueError("entropy is that of a whole target, but some rows have gaps; leave it out")
            return self.figure(
                quantity, entropy + fits, "lower bound", entropy if self.is_one_class else None
            )
        if self.is_one_class:
            surprise = frequency_surprise(self.y[self.labelled])
            return self.figure(quantity, surprise + fits, "lower bound", surprise.mean().item())
        return replace(self.contrastive_bound, quantity=f"{quantity} by InfoNCE")

    @cached_property
    def contrastive_bound(self) -> Figure:
        """The bound on I(Z;Y) that scores each target against the codes of other items."""
        labelled = self.labelled.nonzero()[:, 0]
        stream = torch.Generator().manual_seed(self.seed)
        items = labelled[torch.randperm(len(labelled), generator=stream, device="cpu")]
        with self.pair.evaluating(self.seed):
            if self._can_cut and self._dependencies.likelihood_reads_target():
                items = items[:MOST_RERUN]
                contrast = self._contrast_by_reruns(items)
            else:
                items = items[:MOST_CONTRASTED]
                contrast = self._contrast(items)
        value, error = mean_and_error(contrast.terms(), self.units[items])
        ceiling, unit = contrast.ceilings.mean().item(), f"nats per {self.pair.item}"
        return self._marked(Figure("I(Z;Y) by InfoNCE", value, "lower bound", error, ceiling, unit))

    @property
    def _can_cut(self) -> bool:
        return rows_in(self.inputs) == len(self.y) and not self.pair.structure(self.inputs).tied

    def _contrast(self, items: Tensor) -> Contrast:
        """Score every target of a batch under the distributions of one run."""
        contrast = Contrast(two_folds(self.units[items], self.seed))
        for _ in range(min(self.draws, math.ceil(CONTRASTED_CODES / len(items)))):
            whole = None if self._can_cut else _predictions(self.pair, self.inputs)
            for places in _batches(len(items), COMPARED):
                if whole is None:
                    predictions = _predictions(self.pair, select(self.inputs, items[places]))
                    compared = places - places[0]
                else:
                    predictions, compared = whole, items[places]
                contrast.add(
                    places, predictions.scores(compared), partial(predictions.correlated_scores, compared)
                )
        return contrast

    def _contrast_by_reruns(self, items: Tensor) -> Contrast:
        """A distribution that reads its own target cannot score another, so the model runs once for each."""
        contrast = Contrast(two_folds(self.units[items], self.seed))
        for places in _batches(len(items), RERUN_COMPARED):
            inputs = select(self.inputs, items[places])
            codes = {name: site["value"] for name, site in Draws.once(self.pair, inputs).guide.items()}
            rows = places - places[0]
            scores = torch.zeros(len(rows), len(rows), dtype=torch.float64, device="cpu")
            for shift in range(len(rows)):
                with Fixed(codes):
                    run = Draws.once(self.pair, self._dependencies.with_targets_of(inputs, rows.roll(shift)))
                    fits = run.log_likelihood(run.model[self._target_name]).values
                scores[rows.roll(shift), rows] = _by_draw_and_item(fits)[0].cpu().double()
            contrast.add(places, scores)
        return contrast

    def bounds(
        self, entropy: float | None, names: tuple[str, str, str] | None = None, strata: Tensor | None = None
    ) -> Bounds:
        """Return the rate, its bracket and the relevance.

        Args:
            entropy: H(Y), if it is known.
            names: The quantities of the rate, the relevance and the bracket, if the pair knows them.
            strata: Each item's value of what the prior reads.
        """
        if self.rate is None:
            raise ValueError(NO_RATE)
        rate_name, relevance_name, bracket_name = names or (*self._dependencies.quantities(), "I(X;Z)")
        value, error = mean_and_error(self.rate, self.units)
        kind: Kind = "upper bound" if rate_name.startswith("I(") else "penalty"
        rate = Figure(rate_name, value, kind, error, unit=f"nats per {self.pair.item}")
        bounds = Bounds(rate, self.relevance(entropy, relevance_name), in_sample=self.in_sample)

        if self.encodes_target:
            distortions = -self.fits.mean(0)[self.labelled]
            elbo = self.figure("ELBO on log p(x)", -distortions - self.rate[self.labelled], "lower bound")
            bounds = replace(bounds, distortion=self.figure("distortion", distortions, "estimate"), elbo=elbo)

        if self.code is None or len(self.rate) < 2:
            return bounds
        if (
            rate_name == "I(X;Z|Y)"
            and self.complete.all()
            and self.y.ndim == 1
            and not self.y.is_floating_point()
        ):
            bracket_name, strata = rate_name, self.y
        if not self._code_comes_first and not names:
            bracket_name = bracket_name.replace("X", "X and earlier draws")
        return bracketed(bounds, *self.code, self.seed, bracket_name, strata, units=self.units)

    def _marked(self, figure: Figure) -> Figure:
        return replace(figure, kind="in-sample") if self.in_sample else figure


def log_weights(pair: Traceable, inputs: Inputs, draws: int, seed: int = 0) -> Tensor:
    """Return log r(z) p(y | z) − log q(z | x), [draws, items], for a pair with a code and a target."""

    def read(run: Pass) -> Iterator[Variable]:
        site, rate = run.target, run.rate(exact=False)
        assert site is not None
        assert rate is not None
        yield rate._replace(values=_by_draw_and_item(run.log_likelihood(site).values) - rate.values)

    (found,) = Draws(pair, inputs, draws, seed).collect(read).values()
    return found.values


def _by_draw_and_item(values: Tensor) -> Tensor:
    return values.reshape(*values.shape[:2], -1).sum(-1)


def _batches(count: int, most: int) -> tuple[Tensor, ...]:
    return torch.arange(count, device="cpu").tensor_split(math.ceil(count / most))


def _predictions(pair: Traceable, inputs: Inputs) -> Predictions:
    """Run once, and read the target's site. What the model enumerates is drawn without the targets."""
    run = Draws.once(pair, inputs)
    site = run.target
    assert site is not None
    if run.structure.sums:
        blind = next(iter(Draws(pair, inputs, 1, batch_size=rows_in(inputs), blind=True)))
        site = {**site, "fn": blind.model[site["name"]]["fn"]}
    frame = run.structure.frame(site)
    assert frame is not None
    distribution = base(site["fn"])
    events = distribution.event_shape
    shape = torch.broadcast_shapes(site["fn"].batch_shape + site["fn"].event_shape, site["value"].shape)
    batch_shape = shape[: len(shape) - len(events)]
    if distribution.batch_shape != batch_shape:
        distribution = distribution.expand(batch_shape)
    observed = known(site).expand(shape).reshape(*batch_shape, -1).all(-1)
    axis = len(shape) - len(site["fn"].event_shape) + frame.dim
    return Predictions(distribution, site["value"].expand(shape), observed, axis)
