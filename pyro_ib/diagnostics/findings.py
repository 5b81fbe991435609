"""The checks that ``diagnose`` makes. Each gives what it measured, and advice if something is wrong."""

import math
from collections.abc import Callable, Iterator

import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, MultivariateNormal, Normal

from pyro_ib.core.findings import LOWER_BETA, NOTHING, Finding, kept
from pyro_ib.core.measuring import Measured
from pyro_ib.core.pair import Pair
from pyro_ib.core.sites import base
from pyro_ib.diagnostics.codes import ACTIVE, Code
from pyro_ib.distributions.mixture import GaussianMixture
from pyro_ib.information.bounds import IN_SAMPLE, Figure, mean_and_error

LEAST_GAIN = 0.005
"""Nats per item by which a fit must beat chance, however small its standard error."""
TREE_ROWS = 1000
WIDEST_COVARIANCE = 1024


def largest_beta(pair: Pair) -> float:
    """Return the largest β of the pair's rates, or 0 before a fit."""
    return max(pair.beta.values(), default=0)


def cause(pair: Pair, held_out: Measured | None) -> str:
    """Return advice for a code that says nothing. β is to blame only if there was something to keep.

    From β = 1 an empty code is the best one for any data. Below that, a plain model must show a signal.
    """
    beta = largest_beta(pair)
    if not pair.trained:
        return "The pair has not been trained."
    if beta >= 1 or (beta > 0 and (held_out is None or _trees_find_signal(held_out))):
        return LOWER_BETA
    return "Check that the features vary and predict the target, or give more rows or epochs."


def _trees_find_signal(held_out: Measured) -> bool:
    """Whether trees predict the target from the rows, by cross-validation. Other inputs get the benefit."""
    from sklearn.ensemble import ExtraTreesRegressor  # scikit-learn is slow to import.
    from sklearn.model_selection import GroupKFold, cross_val_predict

    x, rows = held_out.inputs[0], held_out.complete.nonzero()[:TREE_ROWS, 0]
    units = held_out.units[rows]
    if not isinstance(x, Tensor) or len(rows) < 8 or len(units.unique()) < 4:
        return True
    y = held_out.y[rows]
    if isinstance(held_out.distribution, Categorical):
        y = torch.nn.functional.one_hot(y)
    features = x.cpu().index_select(0, rows).to_dense().reshape(len(rows), -1).double().numpy()
    targets = y.reshape(len(rows), -1).double().numpy()
    targets = targets - targets.mean(0)

    trees = ExtraTreesRegressor(20, min_samples_leaf=3, max_features="sqrt", random_state=0)
    guesses = cross_val_predict(trees, features, targets.squeeze(), groups=units.numpy(), cv=GroupKFold(4))
    products = torch.from_numpy(guesses.reshape(targets.shape) * targets).sum(1)
    agreement, error = mean_and_error(products, units)
    return agreement > 3 * error


def in_sample() -> Finding:
    """Return the warning that the data to check is not held out."""
    return Finding("held out", 0.0, IN_SAMPLE, "Give rows that it was not trained on.")


def chance(held_out: Measured, advice: str | None) -> Finding:
    """Compare the fit with the same likelihood fitted without the input.

    A fit must also say something by the contrastive bound if it has several targets, since noise in the code
    can imitate their correlation. That bound is enough for classes, which may be ranked well and yet be
    stated badly, and for a likelihood that cannot be fitted on its own.
    """

    def informs() -> bool:
        return _is_clear(held_out.contrastive_bound.value, held_out.contrastive_bound.standard_error)

    if held_out.chance_log_densities is None:
        gain, error = held_out.contrastive_bound.value, held_out.contrastive_bound.standard_error
        message = f"The code says at least {gain:.2f} ± {error:.2f} nats about the target."
        is_better = informs()
    else:
        gain, error = held_out.mean_and_error(held_out.log_densities - held_out.chance_log_densities)
        distance = f"{abs(gain):.2f} ± {error:.2f} nats {'below' if gain < 0 else 'above'}"
        message = f"The log predictive density is {distance} that of ignoring the input."
        if _is_clear(gain, error):
            is_better = held_out.y[0].numel() == 1 or informs()
        else:
            is_better = isinstance(held_out.distribution, Categorical | Bernoulli) and informs()
    if is_better:
        return Finding("chance", gain, message)
    if informs():
        advice = "Train for longer if the validation loss was still falling, or else give more rows."
        return Finding("chance", gain, f"The code is informative, but predicts poorly. {message}", advice)
    advice = advice or (
        "Its code is not empty, so train for longer, give more rows, "
        "or check that the features predict the target."
    )
    return Finding("chance", gain, f"The fit is no better than chance. {message}", advice)


def _is_clear(gain: float, error: float) -> bool:
    return gain > max(2 * error, LEAST_GAIN)


def of_code(code: Code, max_rate: float | None, cause: Callable[[], str]) -> Iterator[Finding]:
    """Check that the code is in use, and that its prior fits it."""
    items, width = code.mean.shape
    active = int((code.signal_to_noise() > ACTIVE).sum())
    message = f"{active} of the code's {width} dimensions are in use."
    yield Finding("active dimensions", active, message, None if active else cause())
    if code.scale is None:
        if not active:
            message = "The code has collapsed to one point."
            yield Finding("information kept", 0.0, message, "Check that the features vary.")
        return

    floor = min(NOTHING, (max_rate or 1) / 10)
    gaussian_rate = code.rate_by_dimension().sum().item()
    if (drawn := code.draw()) is None:
        message = (
            f"A Gaussian code of the same means and variances would keep up to {gaussian_rate:.2f} nats."
        )
        yield Finding("information kept", gaussian_rate, message, kept(gaussian_rate, floor, cause).advice)
        return

    z, densities = drawn
    # With z's own posterior in the mixture, this bounds I(X;Z) from below.
    information = (densities.diagonal() - densities.logsumexp(1)).mean().item() + math.log(items)
    yield kept(min(information, gaussian_rate) if code.posterior is None else information, floor, cause)
    if code.prior is not None and not getattr(code.prior.support, "is_discrete", False):
        yield _slack(code, z, densities)
    if isinstance(mixture := base(code.prior), GaussianMixture):
        yield _components(mixture, z.to(code.mean).reshape(-1, *mixture.event_shape))


def _slack(code: Code, z: Tensor, densities: Tensor) -> Finding:
    """Any other prior gives another upper bound, so what it would save is slack for certain."""
    prior = code.log_prior(z).mean().item()
    rate = densities.diagonal().mean().item() - prior
    other_items = densities.clone().fill_diagonal_(-math.inf).logsumexp(1) - math.log(len(z) - 1)
    even, odd = z[::2], z[1::2]
    gaussian = torch.cat([_gaussian_of(odd).log_prob(even), _gaussian_of(even).log_prob(odd)])
    slack = max(0.0, other_items.mean().item() - prior, gaussian.mean().item() - prior)

    message = (
        f"At least {slack:.2f} of the code's rate of {rate:.2f} nats is slack: a better prior would save it."
    )
    advice = "Read the rate as a loose bound. A MixturePrior, a larger beta or more epochs tighten it."
    return Finding("slack", slack, message, advice if slack > max(1, 0.8 * rate) else None)


def _gaussian_of(z: Tensor) -> Distribution:
    """Fit a Gaussian, whose covariance shrinks to its diagonal where there are few codes."""
    items, width = z.shape
    if width > WIDEST_COVARIANCE:
        return Independent(Normal(z.mean(0), z.std(0, correction=0) + 1e-9), 1)
    covariance = z.T.cov(correction=0).reshape(width, width)
    weight = items / (items + width)
    diagonal = (covariance.diagonal() + 1e-9).diag()
    return MultivariateNormal(z.mean(0), weight * covariance + (1 - weight) * diagonal)


def _components(prior: GaussianMixture, z: Tensor) -> Finding:
    by_component = Normal(prior.loc, prior.scale).log_prob(z[:, None]).sum(-1)
    shares = (by_component + prior.logits).softmax(-1).mean(0)
    unused = int((shares < 0.02 / len(shares)).sum())
    message = f"{unused} of the prior's {len(shares)} components are unused."
    advice = "Use fewer components, or train for longer."
    return Finding("mixture components", unused, message, advice if unused > 0.75 * len(shares) else None)


def generalisation(training: Measured, held_out: Measured) -> Finding:
    """Check how much of the gain over chance on the training data is lost on held-out data."""
    seen, seen_error = training.mean_and_error(training.log_densities)
    new, new_error = held_out.mean_and_error(held_out.log_densities)
    baseline = training.chance_log_densities
    gained = training.contrastive_bound.value if baseline is None else seen - baseline.mean().item()
    lost = seen - new
    message = (
        f"The log predictive density is {seen:.2f} nats on training data and {new:.2f} on held-out data."
    )
    advice = (
        "Most of what it learnt does not carry over: raise beta, add dropout, or stop on validation data."
    )
    is_wide = lost > max(0.1, gained / 2, 2 * math.hypot(seen_error, new_error))
    return Finding("generalisation", lost, message, advice if is_wide else None)


def budget(rate: Figure, max_rate: float, beta: float) -> Finding:
    """Check that the rate meets its budget. It may fall short only if nothing holds it down."""
    room = 0.2 * max_rate + 2 * rate.standard_error
    missed = rate.value > max_rate + room or (rate.value < max_rate - room and beta > 1e-3)
    message = f"The rate is {rate.value:.3g} nats, and its budget {max_rate:g}."
    advice = "The budget was missed: train for longer, and leave beta to its default."
    return Finding("budget", rate.value, message, advice if missed else None)


def tails(khat: pd.Series, beta: float) -> Finding:
    """Check the guide as a proposal for importance sampling."""
    share = float((khat > 0.7).mean())
    if beta < 0.9:
        return Finding("k-hat", share, "k-hat does not apply, since only at β = 1 is the guide a posterior.")
    message = (
        f"k-hat is above 0.7 on {share:.0%} of {len(khat)} rows, with q(z|x) as the proposal for the target "
        "p(z|y) ∝ r(z) p(y|z)."
    )
    advice = "Do not importance-sample with this guide; train for longer, or widen the encoder."
    return Finding("k-hat", share, message, advice if share > 0.5 else None)
