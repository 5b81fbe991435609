"""The encoder side of Deep VIB."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyro
from pyro.distributions import Delta, TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.guides.encoders import as_law, called
from pyro_ib.information.dependence import dependence
from pyro_ib.nn.scaling import Standardize
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import length, moved


class VIBGuide(Program):
    r""":math:`z \sim q(z \mid x)`. It never reads ``y``.

    Args:
        tokens: Whether the encoder takes integers, of any length, which are then left as they are.
        dicts: Whether a batch may be a dict of arrays.
    """

    def __init__(
        self, encoder: nn.Module, shape: Sequence[int], tokens: bool = False, dicts: bool = False
    ) -> None:
        super().__init__()
        self.shape, self.tokens, self.dicts = tuple(shape), tokens, dicts
        self.standardize = Standardize(shape)
        self.encoder = encoder

    def forward(self, x: Any, y: Any = None) -> Tensor:
        posterior = self.posterior(x)
        with pyro.plate("rows", length(x), dim=-1):
            return pyro.sample("z", posterior)

    def posterior(self, x: Any) -> TorchDistribution:
        """Return q(z | x) for rows ``x``."""
        rows = moved(self.rows(x), self.standardize.loc.device)
        scaled = isinstance(rows, Tensor) and rows.is_floating_point()
        return as_law(called(self.encoder, self.standardize(rows) if scaled else rows))

    def rows(self, x: Any) -> Any:
        """Check a user's rows."""
        dtype = self.standardize.loc.dtype
        if isinstance(x, Mapping):
            if not self.dicts:
                raise ValueError("x is a dict, which needs an encoder of your own and no standardize")
            return checks.equal_rows(checks.argument("x", x, dtype))
        if self.tokens and not (x := checks.tensor("x", x)).is_floating_point():
            return checks.equal_rows(x.long())
        return self.standardize.rows(x, self.shape)


class ForgetfulGuide(VIBGuide):
    """The encoder never sees the group. A point site, ``group``, charges for a batch's dependence on it."""

    def __init__(
        self, encoder: nn.Module, shape: Sequence[int], tokens: bool, dicts: bool, count: int, weight: float
    ) -> None:
        super().__init__(encoder, shape, tokens, dicts)
        self.count, self.weight = count, weight

    def forward(self, x: Any, y: Any = None, group: Any = None) -> Tensor:
        posterior = self.posterior(x)
        if group is not None:
            means = posterior.mean
            cost = self.weight * dependence(
                means, self.groups(group, len(means)).to(means.device), self.count
            )
            point = Delta(cost.new_zeros(()), cost, validate_args=False)
            pyro.sample("group", point, infer={"per": 1, "hidden": True})
        with pyro.plate("rows", length(x), dim=-1):
            return pyro.sample("z", posterior)

    def groups(self, group: Any, rows: int) -> Tensor:
        """Check a user's groups."""
        return checks.groups(group, rows, self.count)
