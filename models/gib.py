"""The default GIB's model."""

from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.mixture import GaussianMixture
from pyro_ib.graphs.candidates import Graph
from pyro_ib.graphs.plan import Plan
from pyro_ib.models.gib_paper import sample_prior_neighbors
from pyro_ib.models.likelihoods import Likelihood
from pyro_ib.models.priors import MixturePrior
from pyro_ib.nn.spreading import NodeEncoder, Spreading

LEAST_DEVIATION = 0.5


class BroadMixture(MixturePrior):
    """Its components cannot shrink onto the codes, which would leave the rate with no pull on their noise."""

    def forward(self) -> GaussianMixture:
        return GaussianMixture(self.logits, self.loc, LEAST_DEVIATION + self.log_scale.exp())


class TrustModel(Program):
    r"""Draws from the priors, spreads the last code along the last neighbours, and decodes it.

    It reads the features only if S_X is empty.

    Attributes:
        temperatures: What validation data does to the likelihood's sharpness, outside training.
    """

    temperatures: Tensor

    def __init__(
        self, plan: Plan, encoder: NodeEncoder, spreading: Spreading, components: int, likelihood: Likelihood
    ) -> None:
        super().__init__()
        self.plan, self.spreading, self.likelihood = plan, spreading, likelihood
        self.encoder = None if plan.xib_layers else encoder
        names = [plan.code_sites(number)[0] for number in plan.xib_layers]
        self.priors = nn.ModuleDict(
            {name: BroadMixture(len(encoder.bias), components, spread=0.3) for name in names}
        )
        self.register_buffer("temperatures", torch.zeros(2))

    def forward(self, data: Any) -> Tensor:
        graph = self.plan.prepare(data, self.temperatures)
        nodes = pyro.plate("nodes", graph.nodes, dim=-1)
        state = self.spreading.mixed(self.states(graph, nodes))
        with nodes:
            return self.likelihood.observe(state, graph.y, None if self.training else self.temperatures)

    def states(self, graph: Graph, nodes: pyro.plate) -> Tensor:
        """Draw the latents, and return what the decoder mixes, [steps + 1, ..., nodes, width]."""
        plan, spreading = self.plan, self.spreading
        code: Any = self.encoder and self.encoder(graph, spreading.weights(graph.hops[0]))
        for number in range(1, plan.depth + 1):
            draws = sample_prior_neighbors(plan, number, spreading.heads, graph, self.temperatures)
            for name in plan.code_sites(number):
                with nodes:
                    code = pyro.sample(name, self.priors[name]().expand([1]).to_event(1)).squeeze(-2)
        if plan.depth in plan.xib_layers:  # The guide has spread it already.
            return code.expand(spreading.steps + 1, *code.shape)
        return spreading(code, graph.hops, draws)
