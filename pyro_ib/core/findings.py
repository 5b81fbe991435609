"""``Finding``: the result of one check of a fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

NOTHING = 0.05
"""Nats per item that count as none."""
LOWER_BETA = "Lower beta, or warm it up with ib.WarmUp."


@dataclass(frozen=True)
class Finding:
    """The result of one of ``diagnose``'s checks.

    To add a check of your own, give a subclass of a pair a ``findings`` method that yields these.

    Args:
        check: The check's name.
        value: The figure that it measured. NaN always makes the finding a warning.
        message: A sentence that puts the figure in words.
        advice: What to try. A finding with advice is a warning, and one without has passed.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> class Watched(ib.VIB):
        ...     def findings(self, x, y):
        ...         dearest = self.rates(x).max().item()
        ...         advice = "Raise beta." if dearest > 20 else None
        ...         yield ib.Finding("dearest row", dearest, f"A row costs {dearest:.1f} nats.", advice)
        >>> diagnosis = ib.diagnose(Watched(5, 2, latent=2), torch.randn(50, 5))
        >>> "dearest row" in diagnosis.table.index
        True
    """

    check: str
    value: float
    message: str
    advice: str | None = None

    def __post_init__(self) -> None:
        if math.isnan(self.value) and not self.advice:
            advice = "This could not be measured: look for NaN in the weights and in each log_prob."
            object.__setattr__(self, "advice", advice)


def kept(nats: float, floor: float, cause: Callable[[], str] = lambda: LOWER_BETA) -> Finding:
    """Return the check that a code keeps at least ``floor`` nats of an item."""
    if nats < floor:
        message = f"The code has collapsed: it keeps about {max(nats, 0):.3f} nats of an item."
        return Finding("information kept", nats, message, cause())
    return Finding("information kept", nats, f"The code tells items apart, by {nats:.2f} nats or more.")
