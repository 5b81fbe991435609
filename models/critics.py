"""The observed sites of a critic, which tells pairs that belong together from shuffled ones.

Each function also reports a lower bound on the information between the two sides, which is logged
and never differentiated.
"""

import math
import warnings
from collections.abc import Mapping

import pyro
import torch
from pyro import distributions as dist
from torch import Tensor, nn

from pyro_ib.core.findings import Finding
from pyro_ib.core.sites import Site

NWJ, INFONCE = "nwj_lower_bound", "infonce_lower_bound"
LEAST_GAIN = 0.02
CHANCE = 2 * math.log(2)
"""The distortion of a Jensen-Shannon critic that cannot tell the two apart."""


def jensen_shannon(joint: Tensor, shuffled: Tensor, items: pyro.plate) -> None:
    """Observe 1 for each ``joint`` logit, [..., items], and 0 for each ``shuffled``, [..., items, others].

    The distortion is the sum of the two classes' mean losses. At its minimum a logit is the log
    density ratio, and the Nguyen-Wainwright-Jordan bound is tight.
    """
    others = shuffled.shape[-1]
    with torch.no_grad():
        figures = {NWJ: joint.mean() + 1 - shuffled.clamp(max=50).exp().mean()}
    with items:
        law = dist.Bernoulli(logits=joint, validate_args=False)
        pyro.sample("joint", law, obs=joint.new_ones(items.size), infer={"figures": figures, "hidden": True})
        law = dist.Bernoulli(logits=shuffled, validate_args=False).to_event(1)
        with pyro.poutine.scale(scale=1 / others):
            pyro.sample("shuffled", law, obs=joint.new_zeros(items.size, others), infer={"hidden": True})


def info_nce(scores: Tensor, items: pyro.plate) -> None:
    """Observe that row i of ``scores``, [..., items, items], picks column i out of all of them."""
    law = dist.Categorical(logits=scores, validate_args=False)
    figures = {INFONCE: math.log(items.size) + law.logits.detach().diagonal(0, -2, -1).mean()}
    with items:
        pyro.sample(
            "joint",
            law,
            obs=torch.arange(items.size, device=scores.device),
            infer={"figures": figures, "hidden": True},
        )


def _remedy(beta: Mapping[str, float]) -> str:
    smaller = "a smaller beta, " * any(beta.values())
    return f"that the inputs belong together, or try {smaller}more rows or more epochs"


def critic_finding(gain: float, beta: Mapping[str, float], advice: str | None = None) -> Finding:
    """Return the check that a critic's loss is ``gain`` nats below that of guessing."""
    if gain >= LEAST_GAIN:
        return Finding("critic", gain, f"The critic does {gain:.2f} nats better than guessing.")
    return Finding("critic", gain, "The critic is at chance.", advice or f"Check {_remedy(beta)}.")


def critic_gain(model: Mapping[str, Site]) -> float:
    """Return how far the loss of a critic's sites is below that of guessing."""
    sites = [site for site in model.values() if site["is_observed"]]
    loss = -sum(site["scale"] * site["fn"].log_prob(site["value"]).mean().item() for site in sites)
    return (CHANCE if len(sites) > 1 else math.log(len(sites[0]["value"]))) - loss


def warn_at_chance(gain: float, beta: Mapping[str, float], where: str) -> None:
    """Warn if a critic's loss is less than 0.02 nats below that of guessing."""
    if gain < LEAST_GAIN:
        warnings.warn(
            f"the critic is at chance on {where}, so the codes show no shared information; "
            f"check {_remedy(beta)}",
            stacklevel=4,
        )


def off_diagonal(scores: Tensor) -> Tensor:
    """Return [..., n, n] without its diagonal, as [..., n, n - 1]. Rows are not kept whole."""
    size = scores.shape[-1]
    return (
        scores.flatten(-2)[..., 1:]
        .unflatten(-1, (size - 1, size + 1))[..., :-1]
        .reshape(*scores.shape[:-1], -1)
    )


class CosineCritic(nn.Module):
    """Scores every pair in a batch by the cosine of their codes, times ``sharpness``, plus a learnt offset.

    The encoders do the work of a deeper critic. Its limited range leaves little to gain by telling
    single rows apart, so the codes go to what groups of rows share.
    """

    def __init__(self, sharpness: float, offset: bool) -> None:
        super().__init__()
        self.sharpness = sharpness
        self.offset = nn.Parameter(torch.zeros(())) if offset else 0.0

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        cosines = nn.functional.normalize(first, dim=-1) @ nn.functional.normalize(second, dim=-1).mT
        # The offset counts tenfold, so that it settles before the codes bend to make up for it.
        return self.sharpness * (cosines - 0.25) + 10 * self.offset
