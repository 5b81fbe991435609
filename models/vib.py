"""The decoder side of Deep VIB."""

import inspect
from typing import Any

import pyro
import torch
from pyro.distributions import Delta
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import code_law
from pyro_ib.models.likelihoods import Likelihood
from pyro_ib.models.priors import ClassPrior, NormalPrior
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import length


class VIBModel(Program):
    r""":math:`z \sim r(z)` or :math:`r(z \mid y)`, and :math:`y \sim p(y \mid z)`.

    Of ``x`` it reads the length. Without targets, a prior that needs them gives its ``marginal()``, or else
    the standard Normal stands in. A ``decoder`` lies between the code and the likelihood.
    """

    def __init__(
        self, prior: nn.Module, likelihood: Likelihood, latent: int, decoder: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.prior, self.likelihood, self.conditional = prior, likelihood, sees_target(prior)
        self.stand_in, self.decoder = NormalPrior(latent), decoder

    def forward(self, x: Any, y: Any = None) -> Tensor:
        rows = length(x)
        y = None if y is None else self.targets(y, rows).to(self.stand_in.loc.device)
        if self.conditional:
            prior = getattr(self.prior, "marginal", self.stand_in)() if y is None else self.prior(y)
        else:
            prior = self.prior()
        with pyro.plate("rows", rows, dim=-1):
            return self.likelihood.observe(self.decoded(pyro.sample("z", code_law(prior, "prior"))), y)

    def decoded(self, z: Tensor) -> Tensor:
        """Return what the likelihood takes."""
        return z if self.decoder is None else self.decoder(z)

    def targets(self, y: Any, rows: int) -> Tensor:
        """Check a user's targets."""
        y = self.likelihood.targets(y, rows)
        if self.conditional and checks.reads_values(y):
            checks.refuse(~self.likelihood.known(y), y, "y", "a prior that sees the label needs every label")
        return y


class ForgetfulModel(VIBModel):
    r""":math:`z \sim r(z \mid s)` and :math:`y \sim p(y \mid z, s)`, for a group s.

    The decoder is told the group, so the code gains nothing by carrying it. A row without a group gets the
    mixture of the priors, and is decoded as one of an average group.
    """

    prior: ClassPrior

    def __init__(self, likelihood: Likelihood, latent: int, groups: int) -> None:
        super().__init__(ClassPrior(latent, groups), likelihood, latent)
        self.conditional, self.shifts = False, nn.Parameter(torch.zeros(groups, latent))

    def forward(self, x: Any, y: Any = None, group: Any = None) -> Tensor:
        rows, like = length(x), self.shifts.new_zeros(())
        y = None if y is None else self.targets(y, rows).to(like.device)
        if group is not None:
            group = checks.groups(group, rows, len(self.shifts)).to(like.device)
            pyro.sample("group", Delta(like, validate_args=False), infer={"per": 1, "hidden": True})
        with pyro.plate("rows", rows, dim=-1):
            z = pyro.sample("z", self.prior.marginal() if group is None else self.prior(group))
            return self.likelihood.observe(self.decoded(z, group), y)

    def decoded(self, z: Tensor, group: Tensor | None = None) -> Tensor:
        # Groups may lie far apart in their targets, so the shifts count tenfold.
        return z + 10 * (self.prior.shares @ self.shifts if group is None else self.shifts[group])


def sees_target(prior: nn.Module) -> bool:
    """Whether a prior must be given an argument."""
    parameters = inspect.signature(prior.forward).parameters.values()
    return any(each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD for each in parameters)
