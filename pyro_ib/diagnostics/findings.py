"""The checks that ``diagnose`` makes. Each yields what it measured, and advice if something is wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_ib.diagnostics import predictive
from pyro_ib.diagnostics.codes import ACTIVE, Code
from pyro_ib.distributions.mixture import GaussianMixture
from pyro_ib.inference.traces import traced
from pyro_ib.information.bounds import frequency_surprise, mean_and_error
from pyro_ib.methods.discriminator import Discriminator
from pyro_ib.methods.graph_pair import GraphPair
from pyro_ib.methods.vib import VIB
from pyro_ib.models.critic import CHANCE
from pyro_ib.pair import Inputs, Pair

NOTHING = 0.05
"""Nats per item that count as none."""


@dataclass(frozen=True)
class Finding:
    """One check's figure, in words, and if it is a warning what to try."""

    check: str
    value: float
    message: str
    advice: str | None = None


def kept(nats: float, floor: float) -> Finding:
    if nats < floor:
        message = f"The code has collapsed: it keeps about {max(nats, 0):.3f} nats of an item."
        return Finding("information kept", nats, message, "Lower beta, or warm it up with ib.WarmUp.")
    return Finding("information kept", nats, f"The code tells items apart, by {nats:.2f} nats or more.")


def of_code(code: Code, budget: float | None) -> Iterator[Finding]:
    items, width = code.mean.shape
    active = int((code.signal_to_noise() > ACTIVE).sum())
    yield Finding("active dimensions", active, f"{active} of the code's {width} dimensions are in use.")
    if code.deviation is None:
        if not active:
            yield Finding(
                "information kept",
                0.0,
                "The code has collapsed to one point.",
                "Check that the features vary.",
            )
        return
    z, densities = code.draw()
    # With z's own posterior in the mixture this bounds I(X;Z) from below, and without it from above.
    information = (densities.diagonal() - densities.logsumexp(1)).mean().item() + math.log(items)
    information = min(information, code.rate_by_dimension().sum().item())
    yield kept(information, min(NOTHING, (budget or 1) / 10))
    if code.prior is not None:
        yield _slack(code, z, densities)
    if isinstance(code.prior, GaussianMixture):
        yield _components(code.prior, z.to(code.mean))


def _slack(code: Code, z: Tensor, densities: Tensor) -> Finding:
    """Any rival to the prior gives another upper bound, so their difference is slack for certain."""
    own, prior = densities.diagonal(), code.prior.log_prob(z.to(code.mean)).double()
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


def calibration(pair: Pair, inputs: Inputs) -> Finding:
    chance, came_true = predictive.claims(pair, inputs)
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
            else "It is underconfident: lower beta, or train for longer."
        )
    return Finding("calibration", error, message, advice)


def gap(pair: Pair, training: Inputs, held_out: Inputs) -> Finding:
    (seen, first), (new, second) = (
        mean_and_error(predictive.log_densities(pair, each, 32)) for each in (training, held_out)
    )
    if isinstance(pair, VIB):
        y = training[1].cpu()
        y = y[pair.model.likelihood.known(y).reshape(len(y), -1).all(-1)]
        surprise = pair.model.likelihood.entropy(y)[0] if len(y) else torch.zeros(1)
    else:
        y = training[0].y if isinstance(pair, GraphPair) else training[1]
        surprise = frequency_surprise(y[y >= 0])
    lost, gained = seen - new, seen + surprise.mean().item()
    message = (
        f"The log predictive density is {seen:.2f} nats on training data and {new:.2f} on held-out data."
    )
    wide = lost > max(0.1, gained / 2, 2 * math.hypot(first, second))
    advice = (
        "Most of what it learnt does not carry over: raise beta, add dropout, or stop on validation data."
    )
    return Finding("generalisation", lost, message, advice if wide else None)


def critic(pair: Any, inputs: Inputs) -> Finding:
    if isinstance(pair, Discriminator):
        gain = 2 * pair.bounds(*inputs).relevance.value  # type: ignore[union-attr]
        advice = "Against a generator that is the goal. Otherwise raise max_rate, and check the labels."
    else:
        sites = [site for site in traced(pair.model, pair.guide, *inputs)[0].values() if site["is_observed"]]
        loss = -sum(site["scale"] * site["fn"].log_prob(site["value"]).mean().item() for site in sites)
        gain = (CHANCE if len(sites) > 1 else math.log(len(inputs[0]))) - loss
        advice = "Check that the inputs belong together, or try a smaller beta, more rows or more epochs."
    if gain < 0.02:
        return Finding("critic", gain, "The critic is at chance.", advice)
    return Finding("critic", gain, f"The critic does {gain:.2f} nats better than guessing.")


def budget(pair: Any, rate: float, error: float) -> Finding:
    allowed, room = pair._arguments["max_rate"], 0.2 * pair._arguments["max_rate"] + 2 * error
    message = f"The rate is {rate:.3g} nats, and its budget {allowed:g}."
    missed = rate > allowed + room or (rate < allowed - room and max(pair.beta.values(), default=0) > 1e-3)
    advice = "The budget was missed: train for longer, and leave beta to its default."
    return Finding("budget", rate, message, advice if missed else None)


def neighbours(pair: GraphPair, inputs: Inputs) -> Finding:
    model, guide = pair._at_means(inputs[0])
    terms = [
        site["fn"].divergences(model[name]["fn"]).sum() / len(site["fn"].probs)
        for name, site in guide.items()
        if name.startswith("aib")
    ]
    nats = torch.stack(terms).mean().item() / inputs[0].nodes
    if nats < NOTHING:
        message = (
            f"The neighbour posterior is stuck at its prior, {nats:.3f} nats a node from it, "
            "so it ranks no edges."
        )
        return Finding("neighbours", nats, message, "Lower the beta of 'aib', or train for longer.")
    return Finding("neighbours", nats, f"A draw of neighbours is {nats:.2f} nats a node from its prior.")


def tails(pair: VIB, khat: Tensor) -> Finding:
    share = (khat > 0.7).double().mean().item()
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
