"""The decoder side of Deep VIB."""

import inspect
from typing import Any

import pyro
from torch import Tensor, nn

from pyro_ib import checks
from pyro_ib.distributions.codes import code_law
from pyro_ib.inputs import length
from pyro_ib.models.likelihoods import Likelihood
from pyro_ib.models.priors import NormalPrior
from pyro_ib.program import Program


class VIBModel(Program):
    r""":math:`z \sim r(z)` or :math:`r(z \mid y)`, and :math:`y \sim p(y \mid z)`.

    Of ``x`` it reads the length. Without targets, the standard Normal stands in for a prior
    that needs them.
    """

    def __init__(self, prior: nn.Module, likelihood: Likelihood, latent: int) -> None:
        super().__init__()
        self.prior, self.likelihood, self.conditional = prior, likelihood, sees_target(prior)
        self.stand_in = NormalPrior(latent)

    def forward(self, x: Any, y: Any = None) -> Tensor:
        rows = length(x)
        y = None if y is None else self.targets(y, rows).to(self.stand_in.loc.device)
        prior = self.prior() if not self.conditional else self.stand_in() if y is None else self.prior(y)
        with pyro.plate("rows", rows, dim=-1):
            return self.likelihood.observe(pyro.sample("z", code_law(prior, "prior")), y)

    def targets(self, y: Any, rows: int) -> Tensor:
        """Check a user's targets."""
        y = self.likelihood.targets(y, rows)
        if self.conditional and checks.reads_values(y):
            checks.refuse(~self.likelihood.known(y), y, "y", "a prior that sees the label needs every label")
        return y


def sees_target(prior: nn.Module) -> bool:
    """Whether a prior must be given an argument."""
    parameters = inspect.signature(prior.forward).parameters.values()
    return any(each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD for each in parameters)
