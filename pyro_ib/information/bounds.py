"""The two variational bounds, as figures that carry their unit, kind, error and ceiling."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, Self

from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from pyro_ib.utils.precision import as_float64

Kind = Literal["upper bound", "lower bound", "estimate", "exact", "penalty", "in-sample"]
MARGIN = 2.6
"""The standard errors by which a bracket is widened at each end, so that 1 in 100 misses by luck."""


IN_SAMPLE = "The pair was fitted to these data, so the figures do not hold for new data."


class _Printer(Protocol):
    """IPython's."""

    def text(self, text: str) -> None: ...


@dataclass(frozen=True)
class Figure:
    """One measured amount of information, with what is needed to read it. ``float()`` gives its value.

    Attributes:
        quantity: What was measured, such as ``"I(X;Z)"``.
        value: The amount, in ``unit``.
        kind: How ``value`` relates to the true quantity. It is ``"upper bound"``, ``"lower bound"``,
            ``"estimate"`` or ``"exact"``. Two kinds claim no relation: ``"penalty"``, and ``"in-sample"``, a
            score on the data that the pair was fitted to.
        standard_error: The error that comes from the choice of items, for the fitted weights. It counts
            groups, or blocks of time, where items depend on each other.
        ceiling: The most that the figure could be, where that is known.
        unit: Nats or bits, and per what.
        baseline: What the same estimator gives once the labels are shuffled, where the truth is 0.
    """

    quantity: str
    value: float
    kind: Kind
    standard_error: float
    ceiling: float | None = None
    unit: str = "nats per row"
    baseline: float | None = None

    @property
    def at_least(self) -> float:
        """The value less 2.6 standard errors, which luck seldom lifts over the truth."""
        return self.value - MARGIN * self.standard_error

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        ceiling = "" if self.ceiling is None else f", ceiling {self.ceiling:.3f}"
        ceiling += "" if self.baseline is None else f", {self.baseline:.3f} with shuffled labels"
        error = f" ± {self.standard_error:.3f}" if self.standard_error > 0 else ""
        amount = f"{self.value:.3f}{error} {self.unit}"
        kind = "in-sample, on training data" if self.kind == "in-sample" else self.kind
        has_margin = self.kind == "lower bound" and self.standard_error > 0
        margin = f", so at least {self.at_least:.3f}" if has_margin else ""
        return f"{self.quantity}: {amount} ({kind}{ceiling}){margin}"

    def _repr_pretty_(self, printer: _Printer, cycle: bool) -> None:
        printer.text(str(self))


@dataclass(frozen=True)
class Bounds:
    """What a code keeps of its input, and what it says about the target, each as a ``Figure``.

    Attributes:
        rate: What the code keeps. As a rule it is the KL from the prior that training pays for, an upper
            bound.
        relevance: What the code says about the target; ``None`` without targets.
        rate_lower: For a Gaussian code, a lower bound on what it keeps, found by comparing items with each
            other. It cannot pass the log of the number that were compared.
        rate_upper: The matching upper bound, which is tight well below that ceiling.
        distortion: Where the target is the input, as in a VAE, the mean of −log p(x | z).
        elbo: There too, minus the distortion and the rate, a lower bound on log p(x).
        in_sample: Whether the pair was fitted to these data, so that the figures do not hold for new data.
    """

    rate: Figure
    relevance: Figure | None
    rate_lower: Figure | None = field(default=None, kw_only=True)
    rate_upper: Figure | None = field(default=None, kw_only=True)
    distortion: Figure | None = field(default=None, kw_only=True)
    elbo: Figure | None = field(default=None, kw_only=True)
    in_sample: bool = field(default=False, kw_only=True)

    def as_in_sample(self) -> Self:
        """Return the same figures, marked as measured on the data that the pair was fitted to."""
        relevance = self.relevance and replace(self.relevance, kind="in-sample")
        return replace(self, relevance=relevance, in_sample=True)

    @property
    def bracket(self) -> tuple[float, float] | None:
        """The range that holds the quantity of ``rate_lower``, with room for the error over items."""
        if (lower := self.rate_lower) is None:
            return None
        uppers = [
            each.value + MARGIN * each.standard_error
            for each in (self.rate, self.rate_upper)
            if each is not None and each.quantity == lower.quantity and each.kind == "upper bound"
        ]
        low = max(0.0, lower.value - MARGIN * lower.standard_error)
        return low, max(low, min((each for each in uppers if each < math.inf), default=math.inf))

    def _bracket_in_words(self) -> str | None:
        if (ends := self.bracket) is None or (lower := self.rate_lower) is None:
            return None
        return (
            f"{lower.quantity} lies between {ends[0]:.3f} and {ends[1]:.3f} {lower.unit} "
            f"(the lower end cannot pass log K = {lower.ceiling:.3f}, for the K items compared)"
        )

    def __str__(self) -> str:
        lines = [self.rate, self._bracket_in_words(), self.relevance, self.distortion, self.elbo]
        return "\n".join(str(line) for line in [*lines, self.in_sample and IN_SAMPLE] if line)

    def _repr_pretty_(self, printer: _Printer, cycle: bool) -> None:
        printer.text(str(self))


def mean_and_error(values: Tensor, units: Tensor | None = None) -> tuple[float, float]:
    """Return the mean of one value for each item, and its standard error (NaN for a single unit).

    Args:
        units: A number for each item, shared by those that depend on each other. The error then counts these.
    """
    values = as_float64(values)
    mean = values.mean()
    deviations = values - mean
    if units is not None:
        members = units.unique(return_inverse=True)[1].cpu()
        deviations = deviations.new_zeros(int(members.max()) + 1, device="cpu").index_add(
            0, members, deviations.cpu()
        )
    count = len(deviations)
    if count < 2:
        return mean.item(), math.nan
    return mean.item(), math.sqrt(deviations.square().sum().item() * count / (count - 1)) / len(values)


def divergence(posterior: Distribution, prior: Distribution, draws: Tensor) -> Tensor:
    """Return KL(posterior ‖ prior) if it has a closed form, and otherwise its estimate at each draw."""
    try:
        return kl_divergence(posterior, prior)
    except NotImplementedError:
        return posterior.log_prob(draws) - prior.log_prob(draws)


def frequency_surprise(y: Tensor) -> Tensor:
    """Return -log p(y) for each item, with p the frequencies among them."""
    _, kind, counts = y.unique(dim=0 if y.ndim > 1 else None, return_inverse=True, return_counts=True)
    return -(as_float64(counts[kind]) / len(y)).log()
