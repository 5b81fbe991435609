r"""The model of the subgraph bottleneck: the priors of the mask and of the code, and the likelihood.

For a graph :math:`G` whose parts :math:`i` are its bonds, or its nodes:

.. math::
    S_i \sim \mathrm{Bernoulli}(\alpha), \qquad z \sim r(z), \qquad y \sim p(y \mid z).

The sites are ``kept``, ``z`` and ``y``. :math:`r` is a learnt mixture of diagonal Gaussians. The likelihood
is linear in :math:`z`: categorical, Bernoulli for each label, or Gaussian with a learnt constant variance.
A target that is censored, which means that only a bound on it was measured, is observed at ``beyond_bound``.
The model reads nothing of a graph but its number of parts and its target. Training minimises, for each graph,

.. math::
    -E \log p(y \mid z)
    + \beta_\text{subgraph} \sum_i KL(q(S_i \mid G) \,\|\, \mathrm{Bernoulli}(\alpha))
    + \beta_\text{code} \, E \, KL(q(z \mid G_S) \,\|\, r(z)).

The first term is a mean over the labelled graphs, and the rates over all graphs. The first KL is exact, and
the second is estimated at the drawn code.
"""

import math
from typing import Any

import pyro
from torch import Tensor

from pyro_ib.core.program import Program
from pyro_ib.distributions.subgraphs import BernoulliMask
from pyro_ib.graphs.collecting import Collector
from pyro_ib.models.censored import observe_censored
from pyro_ib.models.likelihoods import Likelihood
from pyro_ib.models.priors import MixturePrior

INITIAL_ALPHA = 0.9


class SubgraphModel(Program):
    """Draws a mask and a code from their priors, and observes each graph's target given its code.

    Args:
        collect: Checks a user's graphs, and lays them end to end.
        masks_nodes: Whether the parts are nodes. Otherwise they are bonds.
        alpha: The prior probability that a part is kept.
    """

    def __init__(
        self, collect: Collector, masks_nodes: bool, alpha: float, prior: MixturePrior, likelihood: Likelihood
    ) -> None:
        super().__init__()
        self.collect = collect
        self.masks_nodes = masks_nodes
        self.alpha = alpha
        self.annealed_alpha = alpha
        self.prior = prior
        self.likelihood = likelihood

    def forward(self, data: Any) -> Tensor:
        graphs = self.collect(data, like=self.prior.loc)
        parts = graphs.nodes if self.masks_nodes else graphs.bonds

        # Graphs differ in size, so the mask of the whole batch is one event, outside the plate of graphs.
        # "per" divides its cost by the number of graphs.
        alpha = self.annealed_alpha if self.training else self.alpha
        logits = self.prior.loc.new_full([len(parts.graph)], math.log(alpha / (1 - alpha)))
        pyro.sample("kept", BernoulliMask(logits, parts), infer={"per": len(graphs), "dims": ["part"]})

        with pyro.plate("rows", len(graphs), dim=-1):
            z = pyro.sample("z", self.prior())
            if graphs.y is None or graphs.censored is None:
                return self.likelihood.observe(z, graphs.y)
            return observe_censored(self.likelihood, z, graphs.y, graphs.censored)

    def anneal(self, progress: float) -> None:
        """In training, lower the prior linearly from 0.9 to ``alpha`` over the first half of the run."""
        remaining = max(1 - 2 * progress, 0)
        self.annealed_alpha = self.alpha + remaining * max(INITIAL_ALPHA - self.alpha, 0)
