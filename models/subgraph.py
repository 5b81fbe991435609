"""The decoder side of the subgraph bottleneck."""

import math
from typing import Any

import pyro
from torch import Tensor

from pyro_ib.core.program import Program
from pyro_ib.distributions.neighbors import KeptMembers
from pyro_ib.graphs.collection import Collector
from pyro_ib.models.likelihoods import Likelihood
from pyro_ib.models.priors import MixturePrior


class SubgraphModel(Program):
    r""":math:`S_i \sim` Bernoulli(α), :math:`z \sim r(z)`, a mixture, and :math:`y \sim p(y \mid z)`."""

    def __init__(
        self, collect: Collector, by_node: bool, alpha: float, prior: MixturePrior, likelihood: Likelihood
    ) -> None:
        super().__init__()
        self.collect, self.by_node, self.prior, self.likelihood = collect, by_node, prior, likelihood
        self.alpha = self.training_alpha = alpha

    def forward(self, data: Any) -> Tensor:
        graphs = self.collect(data, like := self.prior.loc)
        members = graphs.nodes if self.by_node else graphs.bonds
        alpha = self.training_alpha if self.training else self.alpha
        logits = like.new_full((1, len(members.row)), math.log(alpha / (1 - alpha)))
        pyro.sample(
            "kept", KeptMembers(logits, members), infer={"per": len(graphs), "dims": ["head", "coin"]}
        )
        with pyro.plate("rows", len(graphs), dim=-1):
            return self.likelihood.observe(pyro.sample("z", self.prior()), graphs.y)
