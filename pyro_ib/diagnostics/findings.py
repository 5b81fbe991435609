"""The checks that ``diagnose`` makes. Each yields what it measured, and advice if something is wrong."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_ib.core.findings import LOWER_BETA, NOTHING, Finding, kept
from pyro_ib.core.measuring import Measured
from pyro_ib.core.pair import Pair
from pyro_ib.core.sites import base
from pyro_ib.diagnostics import predictive
from pyro_ib.diagnostics.codes import ACTIVE, Code
from pyro_ib.distributions.mixture import GaussianMixture
from pyro_ib.information.bounds import mean_and_error


def cause(pair: Pair, held_out: Measured | None) -> str:
    """Return advice for a code that says nothing. β is to blame only if there was something to keep.

    From β = 1 an empty code is the best one for any data. Below that, a plain model must show a signal.
    """
    beta = max(pair.beta.values(), default=0)
    if not pair.trained:
        return "The pair has not been trained."
    if beta >= 1 or (beta > 0 and (held_out is None or predictive.plainly_predictable(held_out))):
        return LOWER_BETA
    return "Check that the features vary and predict the target, or give more rows or epochs."


def chance(held_out: Measured, advice: str | None) -> Iterator[Finding]:
    """Compare the predictions with a guess that ignores the input."""
    if not held_out.complete.any() or (surprise := held_out.surprise()) is None:
        return
    gains = held_out.log_densities()[held_out.complete[held_out.labelled]] + surprise[0]
    gain, error = mean_and_error(gains)
    message = f"The log predictive density is {gain:.2f} ± {error:.2f} nats above that of ignoring the input."
    if gain > max(2 * error, 0.005) or predictive.ranks_well(held_out):
        yield Finding("chance", gain, message)
    else:
        advice = (
            advice
            or "Its code is not empty, so give more rows, or check that the features predict the target."
        )
        yield Finding("chance", gain, f"The fit is no better than chance. {message}", advice)


def of_code(code: Code, budget: float | None, cause: Callable[[], str]) -> Iterator[Finding]:
    items, width = code.mean.shape
    active = int((code.signal_to_noise() > ACTIVE).sum())
    message = f"{active} of the code's {width} dimensions are in use."
    yield Finding("active dimensions", active, message, None if active else cause())
    if code.deviation is None:
        if not active:
            yield Finding(
                "information kept",
                0.0,
                "The code has collapsed to one point.",
                "Check that the features vary.",
            )
        return
    floor, by_dimension = min(NOTHING, (budget or 1) / 10), code.rate_by_dimension().sum().item()
    if (drawn := code.draw()) is None:
        found = kept(by_dimension, floor, cause)
        message = (
            f"A Gaussian code of the same means and deviations would keep up to {by_dimension:.2f} nats."
        )
        yield Finding(found.check, found.value, message, found.advice)
        return
    z, densities = drawn
    # With z's own posterior in the mixture this bounds I(X;Z) from below, and without it from above.
    information = (densities.diagonal() - densities.logsumexp(1)).mean().item() + math.log(items)
    yield kept(min(information, by_dimension if code.law is None else math.inf), floor, cause)
    if code.prior is not None and not code.prior.support.is_discrete:
        yield _slack(code, z, densities)
    if isinstance(mixture := base(code.prior), GaussianMixture):
        yield _components(mixture, z.to(code.mean).reshape(-1, *mixture.event_shape))


def _slack(code: Code, z: Tensor, densities: Tensor) -> Finding:
    """Any rival to the prior gives another upper bound, so their difference is slack for certain."""
    own, prior = densities.diagonal(), code.log_prior(z)
    others = densities.clone().fill_diagonal_(-math.inf).logsumexp(1) - math.log(len(z) - 1)
    gaussians = []
    for fitted, scored in ((z[1::2], z[::2]), (z[::2], z[1::2])):
        spread = fitted.T.cov(correction=0).reshape(z.shape[1], -1)
        weight = len(fitted) / (len(fitted) + z.shape[1])
        spread = weight * spread + (1 - weight) * (spread.diagonal() + 1e-9).diag()
        gaussians.append(torch.distributions.MultivariateNormal(fitted.mean(0), spread).log_prob(scored))
    rate = (own - prior).mean().item()
    slack = max(0.0, max(others.mean().item(), torch.cat(gaussians).mean().item()) - prior.mean().item())
    message = (
        f"At least {slack:.2f} of the code's rate of {rate:.2f} nats is slack: a better prior would save it."
    )
    advice = "Read the rate as a loose bound. A MixturePrior, a larger beta or more epochs tighten it."
    return Finding("slack", slack, message, advice if slack > max(1, 0.8 * rate) else None)


def _components(prior: Any, z: Tensor) -> Finding:
    laws = torch.distributions.Normal(prior.loc, prior.scale)
    shares = (laws.log_prob(z[:, None]).sum(-1) + prior.logits).softmax(-1).mean(0)
    unused = int((shares < 0.02 / len(shares)).sum())
    message = f"{unused} of the prior's {len(shares)} components are unused."
    advice = "Use fewer components, or train for longer."
    return Finding("mixture components", unused, message, advice if unused > 0.75 * len(shares) else None)


def calibration(chance: Tensor, came_true: Tensor, beta: float) -> Finding:
    table = predictive.reliability(chance, came_true)
    shares, gaps = table["count"] / table["count"].sum(), table["stated"] - table["observed"]
    error = float(shares @ gaps.abs())
    by_chance = float(shares @ (table["stated"] * (1 - table["stated"]) / table["count"]) ** 0.5)
    message = (
        f"Stated chances are off by {100 * error:.1f} points on average; "
        f"luck alone gives about {80 * by_chance:.1f}."
    )
    advice = None
    if error > 0.1 + by_chance:
        over = shares @ gaps > 0
        advice = (
            "It is overconfident: raise beta, or stop on validation data."
            if over
            else f"It is underconfident: {'lower beta, or ' * (beta > 0)}train for longer."
        )
    return Finding("calibration", error, message, advice)


def gap(training: Measured, held_out: Measured) -> Finding:
    (seen, first), (new, second) = (mean_and_error(each.log_densities()) for each in (training, held_out))
    surprise = training.surprise() if training.complete.any() else None
    lost, gained = seen - new, seen + surprise[0].mean().item() if surprise else 1.0
    message = (
        f"The log predictive density is {seen:.2f} nats on training data and {new:.2f} on held-out data."
    )
    wide = lost > max(0.1, gained / 2, 2 * math.hypot(first, second))
    advice = (
        "Most of what it learnt does not carry over: raise beta, add dropout, or stop on validation data."
    )
    return Finding("generalisation", lost, message, advice if wide else None)


def budget(pair: Any, rate: float, error: float) -> Finding:
    allowed, room = pair.max_rate, 0.2 * pair.max_rate + 2 * error
    message = f"The rate is {rate:.3g} nats, and its budget {allowed:g}."
    missed = rate > allowed + room or (rate < allowed - room and max(pair.beta.values(), default=0) > 1e-3)
    advice = "The budget was missed: train for longer, and leave beta to its default."
    return Finding("budget", rate, message, advice if missed else None)


def tails(pair: Pair, khat: pd.Series) -> Finding:
    share = float((khat > 0.7).mean())
    message = (
        f"k-hat is above 0.7 on {share:.0%} of {len(khat)} rows, with q(z|x) as the proposal for the target "
        "p(z|y) ∝ r(z) p(y|z)."
    )
    if max(pair.beta.values(), default=0) < 0.9:
        return Finding(
            "k-hat", share, message + " Only at β = 1 is the encoder meant to be near that target."
        )
    advice = "Do not importance-sample with this guide; train for longer, or widen the encoder."
    return Finding("k-hat", share, message, advice if share > 0.5 else None)
