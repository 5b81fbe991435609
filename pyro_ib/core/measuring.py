"""The rate and the relevance of any pair, and which quantities they are bounds on."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal

from pyro_ib.core.draws import BATCH_ROWS, Draws
from pyro_ib.core.passes import Pass, Traceable, Variable
from pyro_ib.core.sites import Fixed, Site, base, is_point, traced
from pyro_ib.information import bounds as figures
from pyro_ib.information.bounds import Bounds, Figure
from pyro_ib.information.brackets import bracketed
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, rows_in, select, spaced_rows
from pyro_ib.utils.precision import widened

NO_RATE = "this pair has no rate for each item: no latent site lies in the rows' plate"


class Measured:
    """Each item's rate and, if its target is observed, its log-likelihood at every draw.

    Attributes:
        law: The target's law in the last pass, which says what kind of target it is.
        weighted: Whether the model weights its rows, so that it is not fitted to their own frequencies.
        code: The means and deviations of a Gaussian code.
        earlier: Whether the guide draws something else before that code.
    """

    y: Tensor
    known: Tensor
    fits: Tensor
    labelled: Tensor
    complete: Tensor
    law: Any
    weighted: bool
    earlier = False

    def __init__(self, pair: Traceable, inputs: Inputs, draws: int, seed: int = 0) -> None:
        self.pair, self.inputs, self.seed, self.law = pair, inputs, seed, None
        found = {
            key[0]: each.values for key, each in Draws(pair, inputs, draws, seed).collect(self._read).items()
        }
        self.rate: Tensor | None = found.get("rate")
        self.code = (found["loc"], found["scale"]) if "loc" in found else None
        if self.law is not None:
            self.y, self.known, fits = found["y"], found["known"], found["log_likelihood"]
            self.fits = fits.reshape(*fits.shape[:2], -1).sum(-1)
            entries = self.known.reshape(len(self.known), -1)
            self.labelled, self.complete = entries.any(-1), entries.all(-1)

    def _read(self, run: Pass) -> Iterator[Variable]:
        if rate := run.rate():
            yield rate._replace(group="rate", averaged=True)
            if not run.draws.start:
                yield from self._gaussian(run)
        if (site := run.target) and site["is_observed"]:
            fit = run.log_likelihood(site)
            if self.pair.item in fit.dims:
                self.law, self.weighted = base(site["fn"]), isinstance(site["scale"], Tensor)
                yield from (fit, *run.observed(site))

    def _gaussian(self, run: Pass) -> Iterator[Variable]:
        site = run.code and run.uncovered(run.code)
        if site and isinstance(law := base(site["fn"]), Normal) and run.structure.frame(site):
            drawn = [name for name, each in run.guide.items() if not is_point(each)]
            self.earlier = drawn[0] != site["name"]
            for name in ("loc", "scale"):
                piece = run.variable(name, site, getattr(law, name))
                yield piece._replace(dims=piece.dims[1:], values=piece.values[0])

    def log_densities(self) -> Tensor:
        """Return log E p(y | z) for each labelled item."""
        return widened(self.fits[:, self.labelled]).logsumexp(0) - math.log(len(self.fits))

    def surprise(self) -> tuple[Tensor, bool] | None:
        """Return −log p(y) of the complete items under a law fitted to them, and whether its mean errs low.

        Frequencies understate a discrete entropy on average. A Gaussian overstates any other.
        """
        y = self.y[self.complete]
        if isinstance(self.law, Normal):
            return figures.gaussian_surprise(y), False
        finite = getattr(self.law, "has_enumerate_support", False)
        return (figures.frequency_surprise(y), True) if finite else None

    def bounds(
        self, entropy: float | None, names: tuple[str, str, str] | None = None, strata: Tensor | None = None
    ) -> Bounds:
        """Return the figures.

        Args:
            names: The quantities of the rate, the relevance and the bracket, if the pair knows them.
            strata: Each item's value of what the prior reads.
        """
        if self.rate is None:
            raise ValueError(NO_RATE)
        rate, relevance, quantity = names or (*self._quantities(), "I(X;Z)")
        found = self._variational(self.rate, rate, relevance, entropy)
        if self.code is None or len(self.rate) < 2:
            return found
        if rate == "I(X;Z|Y)" and self.complete.all() and self.y.ndim == 1 and not self.y.is_floating_point():
            quantity, strata = rate, self.y
        if self.earlier and not names:
            quantity = quantity.replace("X", "X and earlier draws")
        return bracketed(found, *self.code, self.seed, quantity, strata)

    def _variational(self, rates: Tensor, rate: str, relevance: str, entropy: float | None) -> Bounds:
        unit = f"nats per {self.pair.item}"
        value, error = figures.mean_and_error(rates)
        kept = Figure(rate, value, "upper bound" if rate.startswith("I(") else "penalty", error, unit=unit)
        if self.law is None:
            checks.unused("without a target", entropy=entropy is not None)
            return Bounds(kept, None)
        if not self.complete.any():
            raise ValueError("y has no fully labelled row; leave it out to get the rate alone")
        fits, surprise = self.fits.mean(0)[self.complete], self.surprise()
        if surprise is None and entropy is None:
            terms = Draws(self.pair, self.inputs, 1, self.seed).mean(_contrast).cpu()[self.complete]
            value, error = figures.mean_and_error(terms)
            ceiling = math.log(min(len(self.y), BATCH_ROWS))
            return Bounds(kept, Figure(f"{relevance} by InfoNCE", value, "lower bound", error, ceiling, unit))
        return Bounds(kept, figures.relevance(fits, *(surprise or (fits, False)), entropy, unit, relevance))

    def _quantities(self) -> tuple[str, str]:
        """A prior that reads the target changes what the rate bounds, and so does a model that reads x."""
        inputs = self.inputs[: 1 + max((i for i, x in enumerate(self.inputs) if x is not None), default=0)]
        if not rows_in(inputs):
            return "I(X;Z)", "I(Z;Y)"
        if not self.pair.structure(self.inputs).tied:
            inputs = select(inputs, spaced_rows(rows_in(inputs), min(max(rows_in(inputs), 2), 64)))
        targets = self._target_places(len(inputs))
        by_x, by_y = self._moved(inputs, {*range(len(inputs))} - targets), self._moved(inputs, targets)
        rate = (
            "KL from a prior that reads x" if "prior" in by_x else "I(X;Z|Y)" if "prior" in by_y else "I(X;Z)"
        )
        return rate, "I(X,Z;Y)" if "likelihood" in by_x else "I(Z;Y)"

    def _target_places(self, count: int) -> set[int]:
        """Return the argument that holds the target's values, else the last. The first is always x."""
        if self.law is None:
            return set()
        y = self.y.flatten().double().nan_to_num()
        holds = [
            place
            for place, part in enumerate(self.inputs)
            if isinstance(part, Tensor) and part.cpu().flatten().double().nan_to_num().equal(y)
        ]
        return set(holds or [count - 1]) - {0}

    def _moved(self, inputs: Inputs, places: set[int]) -> set[str]:
        """Return which of the model's laws change when those arguments are shifted by a row."""
        order = torch.arange(rows_in(inputs), device="cpu").roll(1)
        shifted = [select(part, order) if place in places else part for place, part in enumerate(inputs)]
        rest = self.inputs[len(inputs) :]
        with self.pair.evaluating(self.seed):
            model, guide = traced(self.pair.model, self.pair.guide, *self.pair.on_device((*inputs, *rest)))
            with Fixed({name: site["value"] for name, site in model.items()}):
                other = traced(self.pair.model, lambda *_: None, *self.pair.on_device((*shifted, *rest)))[0]
            return {
                "prior" if name in guide else "likelihood"
                for name, site in model.items()
                if not _log_prob(site, site).allclose(_log_prob(other[name], site), equal_nan=True)
            }


def _log_prob(site: Site, at: Site) -> Tensor:
    return site["fn"].log_prob(at["value"])


def _contrast(run: Pass) -> Variable:
    """Score each target against every code of its batch, which needs no entropy of Y."""
    site = run.target
    assert site is not None
    y, known = (each.values for each in run.observed(site))
    law, frame = site["fn"], run.structure.frame(site)
    if frame.dim != -1 or len(site["cond_indep_stack"]) > 1 + run.sampling.together:  # type: ignore[union-attr]
        raise ValueError(f"the relevance for site {site['name']!r} needs its entropy; give entropy=")
    scores = law.log_prob(y.unflatten(0, (-1, *[1] * len(law.batch_shape)))).reshape(len(y), len(y))
    present = known.reshape(len(y), -1).all(-1)
    others = scores.masked_fill(~present, -math.inf).logsumexp(1) - present.sum().log()
    return Variable("", "contrast", ("draw", run.pair.item), (scores.diagonal() - others)[None])
