"""Whether the probabilities that a fit states come true as often as they say."""

import math
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical

from pyro_ib.core.draws import Draws
from pyro_ib.core.findings import Finding
from pyro_ib.core.measuring import Measured
from pyro_ib.core.pair import Pair
from pyro_ib.core.passes import Pass, Variable
from pyro_ib.core.sites import base
from pyro_ib.diagnostics.capabilities import if_implemented
from pyro_ib.information.bounds import MARGIN, mean_and_error

LEVELS = tuple(tenths / 10 for tenths in range(1, 10))
RANK_DRAWS = 64
TOLERATED = 0.05


@dataclass(frozen=True)
class Claims:
    """Probabilities that a fit stated about the known entries of its targets.

    Attributes:
        stated: That of the likeliest class, [entries], or the levels of central intervals, [entries, levels].
        came_true: In the same shape.
        units: Each entry's independent unit.
    """

    stated: Tensor
    came_true: Tensor
    units: Tensor

    @property
    def are_intervals(self) -> bool:
        return self.stated.ndim > 1


def claims(pair: Pair, measured: Measured) -> Claims | None:
    """Return what the fit claims, unless it only predicts its prior, or cannot say what is likely."""
    y, known = measured.y, measured.known
    units = measured.units[known.nonzero()[:, 0]]
    if not isinstance(measured.distribution, Categorical | Bernoulli):
        draws = Draws(pair, measured.inputs, RANK_DRAWS, shared=True, blind=True)
        ranks = draws.collect(lambda run: filter(None, [_rank(run)]))
        if not ranks:
            return None
        (rank,) = ranks.values()
        levels = torch.tensor(LEVELS, dtype=torch.float64, device="cpu")
        inside = 2 * (rank.values[known][:, None] - 0.5).abs() < levels
        return Claims(levels.expand(inside.shape), inside, units)

    with pair.evaluating():
        run = Draws.once(pair, pair.first_batch(measured.inputs))
        if run.target_comes_first and not run.predicts_classes:
            return None
    probabilities = pair.predict(measured.inputs).cpu()
    if probabilities.ndim == y.ndim:
        probabilities = torch.stack([1 - probabilities, probabilities], -1)
    stated, guess = probabilities[known].max(-1)
    return Claims(stated, guess == y[known], units)


def _rank(run: Pass) -> Variable | None:
    """Return the probability of a target below the observed one. A tie counts for a random share."""
    site = run.target
    assert site is not None
    distribution, y = base(site["fn"]), site["value"]
    below = if_implemented(lambda: distribution.cdf(y))
    if below is None:
        if (drawn := if_implemented(distribution.sample)) is None:
            return None
        stream = torch.Generator().manual_seed(run.rows.start or 0)
        share = torch.rand(y.shape, generator=stream, device="cpu").to(y.device)
        below = (drawn < y) + (drawn == y) * share
    return run.variable("", site, below)._replace(averaged=True)


def reliability(stated: Tensor, came_true: Tensor) -> pd.DataFrame:
    """Return ``stated`` against ``observed`` in bins of a tenth, with each bin's ``count``."""
    table = pd.DataFrame(
        {"stated": stated.flatten().numpy(), "observed": came_true.flatten().double().numpy()}
    )
    bins = table.groupby((10 * table["stated"] + 1e-6).astype(int).clip(upper=9).to_numpy())
    return bins.mean().assign(count=bins.size()).reset_index(drop=True)


def calibration(claimed: Claims, beta: float) -> Finding:
    """Warn if the calibration error passes 5 points by a standard error, and luck does not explain it."""
    table = reliability(claimed.stated, claimed.came_true)
    shares = table["count"] / table["count"].sum()
    gaps = table["stated"] - table["observed"]
    error = float(shares @ gaps.abs())

    noise = shares * (table["stated"] * (1 - table["stated"]) / table["count"]) ** 0.5 * inflation(claimed)
    by_luck = math.sqrt(2 / math.pi) * noise.sum()  # The mean size of Gaussian noise.
    # The levels of intervals are all judged on the same entries, so their errors move together.
    standard_error = noise.sum() if claimed.are_intervals else math.hypot(*noise)
    spread_by_luck = math.sqrt(1 - 2 / math.pi) * standard_error

    subject = "The coverage of intervals is" if claimed.are_intervals else "Stated probabilities are"
    message = (
        f"{subject} off by {100 * error:.1f} points on average; luck alone gives about {100 * by_luck:.1f}."
    )
    if error <= max(TOLERATED + standard_error, by_luck + MARGIN * spread_by_luck):
        return Finding("calibration", error, message)
    if shares @ gaps > 0:
        advice = (
            "It is overconfident: train for longer if the validation loss was still falling, "
            "or else raise beta or stop on validation data."
        )
    else:
        advice = f"It is underconfident: {'lower beta, or ' if beta > 0 else ''}train for longer."
    return Finding("calibration", error, message, advice)


def inflation(claimed: Claims) -> float:
    """Return the factor by which dependence between the entries raises a standard error."""
    residuals = (claimed.came_true.double() - claimed.stated).reshape(len(claimed.units), -1).mean(1)
    by_entry, by_unit = mean_and_error(residuals)[1], mean_and_error(residuals, claimed.units)[1]
    return by_unit / by_entry if by_unit > by_entry > 0 else 1.0
