"""The encoder side of the Variational Discriminator Bottleneck."""

from collections.abc import Sequence
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.guides.encoders import GaussianEncoder
from pyro_ib.guides.vib import VIBGuide
from pyro_ib.nn.mix import equal_mix, sources, weighted
from pyro_ib.nn.networks import mlp


class VDBGuide(VIBGuide):
    r""":math:`z \sim q(z \mid x)`. ``y`` only weights the rows, as it does in the model."""

    def forward(self, x: Any, y: Any = None) -> Tensor:
        with weighted(None if y is None else equal_mix(sources(y, len(x)).to(self.standardize.loc))):
            return super().forward(x)


class NearPriorEncoder(GaussianEncoder):
    """Deviations start near the prior's, since a budget is a fraction of a nat."""

    def forward(self, x: Tensor) -> TorchDistribution:
        loc, raw_scale = self.head(self.body(x).flatten(1)).chunk(2, -1)
        return diagonal_normal(loc, nn.functional.softplus(raw_scale + 0.5413) + 1e-5)


class TransitionEncoder(nn.Module):
    """Maps rows [s, s', log π] to three codes: the reward's of s, the potential's of s and s'."""

    def __init__(self, states: int, hidden: Sequence[int], latent: int) -> None:
        super().__init__()
        self.reward, self.potential = (
            NearPriorEncoder(mlp(states, hidden, 0.0), [states, *hidden][-1], latent) for _ in range(2)
        )

    def forward(self, x: Tensor) -> TorchDistribution:
        before, after = x[:, :-1].chunk(2, -1)
        laws = [self.reward(before), self.potential(before), self.potential(after)]
        return diagonal_normal(
            torch.cat([law.mean for law in laws], -1), torch.cat([law.base_dist.scale for law in laws], -1)
        )
