"""What methods with a ``max_rate`` argument share."""

import warnings
from abc import ABC
from collections.abc import Mapping

from pyro_ib.inference.beta import Budget
from pyro_ib.pair import Pair


class Budgeted(Pair, ABC):
    def _budget(self) -> Budget | None:
        """Return a new policy for the budget, if there is one."""
        return None if self._arguments["max_rate"] is None else Budget(self._arguments["max_rate"])

    def _review(self, row: Mapping[str, float]) -> None:
        budget, rate = self._arguments["max_rate"], row.get("rate_without_dropout", row.get("rate", 0.0))
        if budget is not None and row["beta"] > 0 and rate > 1.25 * budget:
            warnings.warn(
                f"the rate ended at {rate:.3g} nats, over its budget of {budget:g}; "
                "train for longer, or leave beta to its default",
                stacklevel=3,
            )
