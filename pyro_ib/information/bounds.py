"""The two variational bounds, as figures that carry their unit, kind, error and ceiling."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

Kind = Literal["upper bound", "lower bound", "estimate", "exact", "penalty"]


@dataclass(frozen=True)
class Figure:
    """An amount of information.

    Attributes:
        kind: How ``value`` relates to the true quantity. A penalty claims no relation.
        standard_error: Over the items it was measured on, for the fitted weights.
        ceiling: The most that the figure could be, where that is known.
    """

    quantity: str
    value: float
    kind: Kind
    standard_error: float
    ceiling: float | None = None
    unit: str = "nats per row"

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        ceiling = "" if self.ceiling is None else f", ceiling {self.ceiling:.3f}"
        error = f" ± {self.standard_error:.3f}" if self.standard_error > 0 else ""
        amount = f"{self.value:.3f}{error} {self.unit}"
        return f"{self.quantity}: {amount} ({self.kind}{ceiling})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


@dataclass(frozen=True)
class Bounds:
    """What a code keeps of its input, and what it says about the target (``None`` without targets)."""

    rate: Figure
    relevance: Figure | None

    def __str__(self) -> str:
        return "\n".join(str(figure) for figure in (self.rate, self.relevance) if figure is not None)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def mean_and_error(values: Tensor) -> tuple[float, float]:
    """Return the mean of one value for each item, and its standard error (NaN for a single item)."""
    values = values.double()
    return values.mean().item(), values.std().item() / math.sqrt(len(values)) if len(values) > 1 else math.nan


def divergence(posterior: Distribution, prior: Distribution, draws: Tensor) -> Tensor:
    """Return KL(posterior ‖ prior) if it has a closed form, and otherwise its estimate at each draw."""
    try:
        return kl_divergence(posterior, prior)
    except NotImplementedError:
        return posterior.log_prob(draws) - prior.log_prob(draws)


def frequency_surprise(y: Tensor) -> Tensor:
    """Return -log p(y) for each item, with p the frequencies among them."""
    _, kind, counts = y.unique(dim=0 if y.ndim > 1 else None, return_inverse=True, return_counts=True)
    return -(counts[kind].double() / len(y)).log()


def gaussian_surprise(y: Tensor) -> Tensor:
    """Return -log p(y) for each item, with p the Gaussian of their mean and covariance."""
    centred = (y.double() - y.double().mean(0)).reshape(len(y), -1)
    covariance = centred.T @ centred / len(y)
    distance = (centred @ torch.linalg.pinv(covariance) * centred).sum(-1)
    return 0.5 * (distance + torch.logdet(2 * math.pi * covariance))


def relevance(
    log_likelihood: Tensor,
    surprise: Tensor,
    errs_low: bool,
    entropy: float | None,
    unit: str = "nats per row",
    quantity: str = "I(Z;Y)",
) -> Figure:
    """Return H(Y) + E log p(y | z), which no decoder can push above I(Z;Y).

    Args:
        log_likelihood: E log p(y | z) for each item.
        surprise: -log p(y) for each item, whose mean stands for H(Y) unless ``entropy`` is given.
        errs_low: Whether that mean errs low, as it does for discrete targets.
    """
    if entropy is not None:
        surprise = torch.full_like(surprise, entropy)
    value, error = mean_and_error(surprise + log_likelihood)
    kind: Kind = "lower bound" if errs_low or entropy is not None else "estimate"
    return Figure(quantity, value, kind, error, surprise.mean().item() if errs_low else None, unit)
