"""A pair's defaults for ``fit``."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from pyro_ib.utils import checks

ParameterGroup = dict[str, Any]
"""Parameters under ``"params"``, with their own settings for Adam."""


@dataclass(frozen=True)
class Recipe:
    """The training settings that a pair brings with it, so that ``fit(pair, data)`` needs nothing more.

    Every pair has one as ``pair.recipe``, and an argument given to ``fit`` replaces the recipe's value. A
    recipe is frozen; ``dataclasses.replace`` makes a changed copy.

    Args:
        beta: The weight β of the rate in the loss, as a number, a policy such as ``WarmUp``, or a dict of
            them by the rate's name. ``None`` means 1 or, for a pair with a ``max_rate``, whatever holds it to
            that.
        learning_rate: Adam's peak learning rate.
        epochs: The number of epochs, or the fewest and the most. Between those, as many run as make
            ``steps``.
        steps: The number of optimiser steps to aim for.
        batch_size: The most rows in a batch; ``None`` for all of them.
        particles: How many draws of each row's code a step averages over.
        cosine: Whether the learning rate warms up and then falls to zero. Otherwise it stays constant.
        average: The share of the run that a moving average of the weights remembers; 0 for no average.
        patience: The run stops when validation has not improved for this share of its epochs, or for 10
            epochs if that is more.
        monitor: The validation figure to minimise, which is ``"loss"`` or one of the pair's ``scores``. With
            ``None``, validation is only reported and the last epoch is kept.
        until_flat: Stop after this many epochs with no lower training loss. It applies only if ``fit`` is
            given neither ``epochs`` nor validation data.
        validate_every: The number of epochs from one validation to the next.
        wait_for_beta: Whether an epoch can be the best only once β has reached its final value.
        validations: If given, validation and ``path_point`` run at most this often in a fit, in place of
            ``validate_every``.
        validation: The share of the rows that ``fit`` holds out to choose the epoch, if it is given arrays
            with neither ``epochs`` nor ``validation``, and that share is at least 10 rows.

    Example:
        >>> from dataclasses import replace
        >>> import pyro_ib as ib
        >>> ib.Recipe(beta=0.1, epochs=(5, 100), steps=600).length(batches=20)
        30
        >>> pair = ib.VIB(5, 2)
        >>> pair.recipe = replace(pair.recipe, learning_rate=1e-4)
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
    validations: int | None = None
    validation: float | None = None

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            "epochs": self._fewest_and_most_epochs(),
            "learning_rate": checks.number("learning_rate", self.learning_rate, positive=True),
            "average": checks.number("average", self.average, below=1),
            "patience": checks.number("patience", self.patience),
            "steps": checks.count("steps", self.steps, least=0),
        }
        for name in ("batch_size", "particles", "until_flat", "validate_every", "validations"):
            if getattr(self, name) is not None:
                checked[name] = checks.count(name, getattr(self, name))
        if self.validation is not None:
            checked["validation"] = checks.number("validation", self.validation, positive=True, below=1)
        vars(self).update(checked)  # The class is frozen.

    def _fewest_and_most_epochs(self) -> tuple[int, int]:
        fewest, most = self.epochs if isinstance(self.epochs, tuple | list) else (self.epochs, self.epochs)
        return checks.count("epochs", fewest), checks.count("epochs", most)

    def length(self, batches: int) -> int:
        """Work out how long a run is under this recipe.

        Args:
            batches: The number of batches in one pass over the data.

        Returns:
            The number of epochs.
        """
        fewest, most = self._fewest_and_most_epochs()
        return min(max(math.ceil(self.steps / batches), fewest), most)


def by_decay(
    pair: nn.Module, decays: list[tuple[list[Any], float]], otherwise: float
) -> list[ParameterGroup]:
    """Return a group of parameters for each weight decay, and one for the rest."""
    named = {parameter for parameters, _ in decays for parameter in parameters}
    rest = [parameter for parameter in pair.parameters() if parameter not in named]
    return [{"params": group, "weight_decay": decay} for group, decay in [*decays, (rest, otherwise)]]
