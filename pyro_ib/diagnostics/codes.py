"""Any method's code on some data, as a mean and a deviation for each item and dimension."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_ib.distributions.codes import code_law
from pyro_ib.inference.batches import has_rows
from pyro_ib.inference.export import gathered
from pyro_ib.methods.dgi import DGI
from pyro_ib.methods.discrete import DiscreteIB
from pyro_ib.methods.graph_pair import GraphPair
from pyro_ib.methods.mib import MIB
from pyro_ib.pair import Pair, require_pair

ACTIVE = 0.01
"""A dimension is in use if its means vary by at least this share of its noise variance."""


@dataclass(frozen=True)
class Code:
    """``deviation`` is ``None`` for points. ``prior`` is ``None`` unless one law serves all items."""

    mean: Tensor
    deviation: Tensor | None
    prior: Any
    items: Tensor
    """Which of the data's items these are."""

    def signal_to_noise(self) -> Tensor:
        """Return, for each dimension, the variance of the means over the mean variance."""
        noise = 1e-6 if self.deviation is None else self.deviation.square().mean(0)
        return self.mean.var(0, correction=0) / noise

    def rate_by_dimension(self) -> Tensor:
        """Return each dimension's mean KL from the Gaussian that fits it best, an upper bound."""
        if self.deviation is None:
            raise ValueError("patches that are points have no finite rate; build the pair with gaussian=True")
        total = self.mean.var(0, correction=0) + self.deviation.square().mean(0)
        return total.log() / 2 - self.deviation.log().mean(0)

    def draw(self) -> tuple[Tensor, Tensor]:
        """Return a code for each item, and log-densities, [codes, every item's posterior]."""
        assert self.deviation is not None
        mean, deviation = self.mean.double(), self.deviation.double()
        z = mean + deviation * torch.randn_like(mean)
        rows = [((part[:, None] - mean) / deviation).square().sum(-1) for part in z.split(32)]
        return z, -torch.cat(rows) / 2 - deviation.log().sum(-1) - z.shape[1] * math.log(2 * math.pi) / 2


def code_of(pair: Pair, data: Any, most: int) -> Code | None:
    """Return the code of at most ``most`` evenly spaced items: MIB's first view's, or GIB's last."""
    require_pair(pair)
    inputs = gathered(pair, data)
    if isinstance(pair, DiscreteIB) or (isinstance(pair, GraphPair) and not pair.model.plan.xib):
        return None
    count = len(inputs[0]) if has_rows(inputs) else inputs[0].nodes
    items = torch.linspace(0, count - 1, min(count, most)).round().long()
    method: Any = pair
    with pair._evaluating():
        if isinstance(pair, GraphPair):
            name = pair.model.plan.code_sites(pair.model.plan.encoded)[0]
            law = pair._at_means(inputs[0])[1][name]["fn"]
            priors: Any = pair.model.priors
            return Code(law.mean[items, 0], law.stddev[items, 0], priors[name](), items)
        if isinstance(pair, DGI):
            law = pair.posterior(inputs[0])
            if not pair.model.stochastic:
                return Code(law.mean[items], None, None, items)
            return Code(law.mean[items], law.stddev[items], code_law(pair.model.prior(), "prior"), items)
        law = method.posterior(inputs[0][items])
        prior = None if isinstance(pair, MIB) else code_law(method.model.prior(), "prior")
        return Code(law.mean, law.stddev, prior, items)
