"""What a pair remembers of its training rows, so that it can say how unlike them a new row is."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from pyro_ib.core.halves import Halves
from pyro_ib.information.novelty import REMEMBERED, Traits, Usual
from pyro_ib.utils.inputs import Inputs, rows_in, spaced

UNSEEN = (
    "novelty needs to know the training rows; call ib.fit, or pair.remember(training rows, validation rows)"
)
ROWS_ONLY = "it is for rows, or whole graphs, that can be encoded one at a time"


class Remembering(Halves):
    """The part of ``Pair`` that scores novelty. ``Pair`` supplies the members that are only declared here."""

    encode: Callable[..., Tensor]
    inputs_for: Callable[..., Inputs]
    checked: Callable[..., Inputs]
    _class_probabilities: Callable[..., Tensor | None]
    _tied: Any

    novelty_reference: Usual | str = UNSEEN
    """What the training rows are like, or the reason why that is not known."""
    novelty_threshold = math.log(100)
    """The ``novelty`` that 1 validation row in 100 passes."""

    def novelty(self, x: Any) -> Tensor:
        """Score how unlike the training rows each row is, to find inputs whose predictions deserve doubt.

        The score combines how far a row and its code lie from those that ``fit`` saw with the doubt about its
        class. A value of n means that about one validation row in eⁿ is as unusual, so 1 usual row in 100
        passes ``novelty_threshold``. It needs an earlier call of ``fit`` or of ``remember``.

        Args:
            x: The rows, usually [rows, features]. For a model with several inputs, a tuple of them.

        Returns:
            A tensor of shape [rows], in nats.
        """
        return self._novelty(self.inputs_for(x))

    def _novelty(self, inputs: Inputs) -> Tensor:
        if not isinstance(self.novelty_reference, Usual):
            raise ValueError(self.novelty_reference)
        return self.novelty_reference.novelty(self.novelty_features(inputs)).to(self.like)

    def remember(self, data: Any, validation: Any = None) -> None:
        """Take note of what usual rows are like, so that ``novelty`` has something to compare with.

        ``fit`` does so as it ends. Call this yourself after training with stock ``SVI``.

        Args:
            data: The training rows, as an array or a tuple such as ``(x, y)``. At most 2,000 are read.
            validation: Rows in the same form that were not trained on, which set the scale of the score. With
                fewer than 20, training rows set it, and too many new rows will pass ``novelty_threshold``.
        """
        parts = [self.checked(each) for each in (data, validation) if each is not None]
        if not parts or not rows_in(parts[0]) or self._tied:
            raise ValueError(ROWS_ONLY)
        self.novelty_reference = Usual.of(
            *(self.novelty_features(spaced(each, REMEMBERED)) for each in parts)
        )

    def novelty_features(self, inputs: Inputs) -> Traits:
        """Return what ``novelty`` looks at."""
        x = inputs[0].to_dense() if isinstance(inputs[0], Tensor) and inputs[0].is_floating_point() else None
        chances = self._class_probabilities(inputs)
        return Traits(x, self.encode(inputs), chances)
