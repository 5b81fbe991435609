"""The encoder side of Deep VIB."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyro
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib import checks
from pyro_ib.guides.encoders import as_law, called
from pyro_ib.inputs import length, moved
from pyro_ib.nn.scaling import Standardize
from pyro_ib.program import Program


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
        return checks.features(x, self.shape, dtype)
