r"""The guide of the Variational Discriminator Bottleneck: :math:`z \sim q(z \mid x)`, a diagonal Gaussian."""

import math
from collections.abc import Sequence

import pyro
import torch
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.guides.encoders import posterior_from
from pyro_ib.nn.mix import equal_mix, real_or_generated, weighted
from pyro_ib.nn.networks import mlp
from pyro_ib.nn.scaling import Standardize
from pyro_ib.utils.sparse import RowsLike

SOFTPLUS_OF_ONE = math.log(math.e - 1)
"""The number whose softplus is 1."""


class VDBGuide(Program):
    """Draws each row's code. ``y`` only weights the rows, as in the model; the encoder never sees it."""

    def __init__(self, encoder: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.standardize = Standardize(shape)
        self.encoder = encoder

    def forward(self, x: RowsLike, y: ArrayLike | None = None) -> Tensor:
        x = self.rows(x)
        y = real_or_generated(y, len(x), self.standardize.loc)
        posterior = self.posterior(x)
        with pyro.plate("rows", len(x), dim=-1), weighted(None if y is None else equal_mix(y)):
            return pyro.sample("z", posterior)

    def posterior(self, x: Tensor) -> TorchDistribution:
        """Return q(z | x) for checked rows."""
        return posterior_from(self.encoder(self.standardize(x.to(self.standardize.loc.device))))

    def rows(self, x: RowsLike) -> Tensor:
        """Check a user's rows."""
        return self.standardize.rows(x, self.shape)


class NearPriorEncoder(nn.Module):
    """A ``body`` that gives ``width`` features a row, then a linear map to a diagonal Gaussian.

    Its standard deviations start near the prior's, since a budget is a fraction of a nat.
    """

    def __init__(self, body: nn.Module, width: int, latent: int) -> None:
        super().__init__()
        self.body = body
        self.head = nn.Linear(width, 2 * latent)

    def forward(self, x: Tensor) -> TorchDistribution:
        loc, raw_scale = self.head(self.body(x).flatten(1)).chunk(2, -1)
        return diagonal_normal(loc, nn.functional.softplus(raw_scale + SOFTPLUS_OF_ONE) + 1e-5)


class TransitionEncoder(nn.Module):
    r"""VAIRL's three codes of a row :math:`[s, s', \log \pi]`, side by side, so that their KLs are added.

    :math:`z_g` encodes s for the reward. :math:`z_h` and :math:`z_h'` encode s and s' for the potential.
    """

    def __init__(self, states: int, hidden: Sequence[int], latent: int) -> None:
        super().__init__()
        width = hidden[-1] if hidden else states
        self.reward = NearPriorEncoder(mlp(states, hidden, 0.0), width, latent)
        self.potential = NearPriorEncoder(mlp(states, hidden, 0.0), width, latent)

    def forward(self, x: Tensor) -> TorchDistribution:
        state, next_state = x[:, :-1].chunk(2, -1)
        codes = [self.reward(state), self.potential(state), self.potential(next_state)]
        loc = torch.cat([code.mean for code in codes], -1)
        scale = torch.cat([code.base_dist.scale for code in codes], -1)
        return diagonal_normal(loc, scale)
