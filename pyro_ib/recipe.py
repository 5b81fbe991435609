"""A pair's defaults for ``fit``."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from pyro_ib import checks


@dataclass(frozen=True)
class Recipe:
    """A pair's defaults for ``fit``, whose own arguments replace them.

    Args:
        beta: A number, a policy, or a dict of them by rate. ``None`` is 1, or whatever holds the pair
            to its ``max_rate``.
        learning_rate: Adam's peak rate.
        epochs: Their number, or the fewest and the most. Between those, as many run as make ``steps``.
        steps: The number of steps to aim for.
        batch_size: The most rows in a batch; ``None`` for all.
        particles: Draws for each row in each step.
        cosine: Whether the learning rate warms up and then falls to zero, or stays constant.
        average: The share of the run that the moving average of the weights remembers; 0 for none.
        patience: The share of the run after which validation that has not improved stops it.
        monitor: The validation figure to minimise: ``"loss"``, or one of the pair's ``scores``. With
            ``None``, validation is only reported and the last epoch is kept.
        until_flat: Without ``epochs`` or validation data, stop after this many epochs with no lower loss.
        validate_every: The epochs from one validation to the next.
        wait_for_beta: Whether an epoch can be the best only once β has reached its final value.
    """

    beta: Any = None
    learning_rate: float = 0.01
    epochs: int | tuple[int, int] = (20, 3000)
    steps: int = 3000
    batch_size: int | None = 128
    particles: int = 1
    cosine: bool = True
    average: float = 0.0
    patience: float = 0.25
    monitor: str | None = "loss"
    until_flat: int | None = None
    validate_every: int = 1
    wait_for_beta: bool = True

    def __post_init__(self) -> None:
        ends = self.epochs if isinstance(self.epochs, tuple | list) else [self.epochs] * 2
        checked: dict[str, Any] = {
            "epochs": tuple(checks.count("epochs", end) for end in ends),
            "learning_rate": checks.number("learning_rate", self.learning_rate, positive=True),
            "average": checks.number("average", self.average, below=1),
            "patience": checks.number("patience", self.patience),
            "steps": checks.count("steps", self.steps, least=0),
        }
        for name in ("batch_size", "particles", "until_flat", "validate_every"):
            checked[name] = None if getattr(self, name) is None else checks.count(name, getattr(self, name))
        vars(self).update(checked)

    def length(self, batches: int) -> int:
        """Return the number of epochs for data that makes so many batches."""
        fewest, most = self.epochs  # type: ignore[misc]
        return min(max(math.ceil(self.steps / batches), fewest), most)


def by_decay(
    pair: nn.Module, decays: list[tuple[list[Any], float]], otherwise: float
) -> list[dict[str, Any]]:
    """Return a group of parameters for each weight decay, and one for the rest."""
    named = {parameter for parameters, _ in decays for parameter in parameters}
    rest = [parameter for parameter in pair.parameters() if parameter not in named]
    return [{"params": group, "weight_decay": decay} for group, decay in [*decays, (rest, otherwise)]]
