"""Whether a trained critic does better than guessing, for the warnings of ``fit`` and for ``diagnose``."""

import math
import warnings
from collections.abc import Mapping

from pyro_ib.core.findings import Finding
from pyro_ib.core.sites import Site
from pyro_ib.models.critics import GUESSING_LOSS

LEAST_GAIN = 0.02
"""The nats by which a critic's loss must be under that of guessing."""


def critic_gain(model: Mapping[str, Site]) -> float:
    """Return how far the loss of a critic's sites is below that of guessing."""
    observed = [site for site in model.values() if site["is_observed"]]
    loss = -sum(site["scale"] * site["fn"].log_prob(site["value"]).mean().item() for site in observed)
    guessing = GUESSING_LOSS if "shuffled" in model else math.log(len(model["joint"]["value"]))
    return guessing - loss


def critic_finding(gain: float, beta: Mapping[str, float], advice: str | None = None) -> Finding:
    """Return the check of a critic whose loss is ``gain`` nats below that of guessing."""
    if gain >= LEAST_GAIN:
        return Finding("critic", gain, f"The critic does {gain:.2f} nats better than guessing.")
    return Finding("critic", gain, "The critic is at chance.", advice or f"Check {_remedy(beta)}.")


def warn_at_chance(gain: float, beta: Mapping[str, float], where: str) -> None:
    """Warn if a critic's loss is hardly below that of guessing."""
    if gain < LEAST_GAIN:
        warnings.warn(
            f"the critic is at chance on {where}, so the codes show no shared information; "
            f"check {_remedy(beta)}",
            stacklevel=4,
        )


def _remedy(beta: Mapping[str, float]) -> str:
    smaller = "a smaller beta, " if any(beta.values()) else ""
    return f"that the inputs belong together, or try {smaller}more rows or more epochs"
