"""The decoder side of Deep VIB."""

from typing import Any

import pyro
from torch import Tensor, nn

from pyro_ib.distributions.codes import code_law
from pyro_ib.models.likelihoods import Likelihood
from pyro_ib.program import Program


class VIBModel(Program):
    r""":math:`z \sim r(z)`, :math:`y \sim p(y \mid z)`. Of ``x`` it reads the length alone."""

    role = "model"

    def __init__(self, prior: nn.Module, likelihood: Likelihood) -> None:
        super().__init__()
        self.prior = prior
        self.likelihood = likelihood

    def forward(self, x: Any, y: Any = None) -> Tensor:
        with pyro.plate("rows", len(x), dim=-1):
            z = pyro.sample("z", code_law(self.prior(), "prior"))
            targets = None if y is None else self.likelihood.targets(y, len(x)).to(z.device)
            return self.likelihood.observe(z, targets)
