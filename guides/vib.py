"""The encoder side of Deep VIB."""

from collections.abc import Sequence
from typing import Any

import pyro
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib import checks
from pyro_ib.guides.encoders import as_law
from pyro_ib.nn.scaling import Standardize
from pyro_ib.program import Program


class VIBGuide(Program):
    r""":math:`z \sim q(z \mid x)`. It never reads ``y``."""

    role = "guide"

    def __init__(self, encoder: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.standardize = Standardize(shape)
        self.encoder = encoder

    def forward(self, x: Any, y: Any = None) -> Tensor:
        posterior = self.posterior(x)
        with pyro.plate("rows", len(x), dim=-1):
            return pyro.sample("z", posterior)

    def posterior(self, x: Any) -> TorchDistribution:
        """Return q(z | x) for rows ``x``."""
        like = self.standardize.loc
        rows = checks.features(x, self.shape, like.dtype).to(like.device)
        return as_law(self.encoder(self.standardize(rows)))
