r"""The model of the default Graph Information Bottleneck.

A node's *candidates* are its neighbours and a few nodes with similar features. In each of L layers it draws
its neighbours Z_A from them: by default by a Bernoulli variable for each, of prior probability α, or else in
k categorical draws. The layers in S_A pay for those draws, at the *structure* rate AIB. Those in S_X end in a
Gaussian code Z_X, and pay the *feature* rate XIB. By default L = 2, S_A = {1, 2} and S_X = {1}.

===========  ============================================  ============================================
Site         Value                                         Prior r, or likelihood
===========  ============================================  ============================================
``aib_<l>``  Z_A: how often each candidate is drawn        Bernoulli(α) for each, or k uniform draws
``xib_<l>``  Z_X: for l in S_X, each node's code           a learnt mixture of diagonal Gaussians
``y``        each node's target, observed where labelled   from a linear map of the state h below
===========  ============================================  ============================================

The codes and ``y`` lie in the plate ``nodes``. The neighbours lie outside it, since nodes have unequal
numbers of candidates: a site holds all of them in one flat list.

With P for the mean over a node and the neighbours that the last layer drew, and Z_X for the last code,

.. math::
    s_k &= P^k Z_X, \quad k = 0, \ldots, K \\
    h &= \sum_k \pi_k s_k + g \, f_W(s_0, \ldots, s_K, \text{degree})

The convex mixture π is calibrated on validation nodes, as is the gain g, which is 1 in training. The
departure f starts at 0. Its weights W have a Gaussian prior around 0, which ``fit`` applies as the weight
decay of ``departure_decay``. So with few labels the decoder smooths, and with many it has its own weights for
each step. Without that prior, the loss is

.. math:: -\frac{1}{n} \sum_{v \text{ labelled}} E_q \log p(y_v \mid h_v) + \beta_A AIB + \beta_X XIB,

for n labelled nodes. ``guides/gib.py`` defines q, and the two rates AIB and XIB.
"""

from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.mixture import GaussianMixture
from pyro_ib.graphs.candidates import WeightedGraph
from pyro_ib.graphs.node_encoder import NodeEncoder
from pyro_ib.graphs.plan import WeightedPlan
from pyro_ib.graphs.propagation import Departure, Propagation
from pyro_ib.models.gib_paper import sample_prior_neighbors
from pyro_ib.models.likelihoods import Likelihood
from pyro_ib.models.priors import MixturePrior

LEAST_SCALE = 0.5


def departure_decay(features: int, labelled: int) -> float:
    """Return the weight decay that the departure's prior comes to, in a loss that is a mean over the labels.

    The more features there are for each label, the more easily a node's own step would memorise it. Even a
    small departure then leaves the gate less to learn from, so the decay rises steeply as labels get scarce.
    """
    scarcity = 100 * features / max(labelled, 1) ** 2
    return scarcity * (1 + 10 * scarcity)


class BroadMixture(MixturePrior):
    """Its components cannot shrink onto the codes, which would leave the rate with no pull on their noise."""

    def forward(self) -> GaussianMixture:
        return GaussianMixture(self.logits, self.loc, LEAST_SCALE + self.log_scale.exp())


class Steps(NamedTuple):
    """What the decoder combines."""

    states: Tensor
    """s_0 to s_K, as [K + 1, ..., nodes, width]."""
    departure: Tensor
    """f, as [..., nodes, width]."""


class GIBModel(Program):
    """Draws from the priors, propagates the last code along the last neighbours, and decodes the steps.

    It reads the features only if S_X is empty.

    Args:
        plan: What the model and the guide agree on: how a graph is prepared, how neighbours are drawn, the
            layers S_A and S_X, and the names of the sites.
        components: The number of Gaussians in the prior of a code.
        hidden: The width of the departure's hidden layer; 0 for no departure.

    Attributes:
        temperatures: The likelihood's calibration, which applies outside training.
    """

    temperatures: Tensor

    def __init__(
        self,
        plan: WeightedPlan,
        encoder: NodeEncoder,
        propagation: Propagation,
        likelihood: Likelihood,
        components: int,
        hidden: int,
    ) -> None:
        super().__init__()
        width = len(encoder.bias)
        code_sites = [name for number in plan.xib_layers for name in plan.code_sites(number)]
        self.plan = plan
        self.propagation = propagation
        self.likelihood = likelihood
        self.encoder = None if plan.xib_layers else encoder
        self.priors = nn.ModuleDict(
            {name: BroadMixture(width, components, spread=0.3) for name in code_sites}
        )
        self.departure = Departure(propagation.steps, width, hidden) if hidden else None
        self.register_buffer("temperatures", torch.zeros(2))

    def forward(self, data: Any) -> Tensor:
        graph = self.plan.prepare(data, self.temperatures)
        nodes = pyro.plate("nodes", graph.nodes, dim=-1)
        state = self.combined(self.sample_steps(graph, nodes))
        with nodes:
            return self.likelihood.observe(state, graph.y, None if self.training else self.temperatures)

    def sample_steps(self, graph: WeightedGraph, nodes: pyro.plate) -> Steps:
        """Draw every latent site, and return the states that they lead to."""
        plan, propagation = self.plan, self.propagation
        weights = propagation.edge_weights(graph.hops[0])
        if self.encoder is not None:
            code = self.encoder(graph, weights)
        for number in plan.layers:
            neighbors = sample_prior_neighbors(plan, number, propagation.heads, graph, self.temperatures)
            for name in plan.code_sites(number):
                with nodes:
                    code = pyro.sample(name, self.priors[name]().expand([1]).to_event(1)).squeeze(-2)

        if plan.depth in plan.xib_layers:  # The guide has propagated this code already.
            states = code.expand(propagation.steps + 1, *code.shape)
        else:
            states = propagation(code, graph.hops, neighbors)
        if self.departure is None:
            return Steps(states, torch.zeros_like(code))
        departure = self.departure(states, graph.hops[0].row_sums(weights))
        return Steps(states, departure)

    def combined(self, steps: Steps, shifts: Tensor | None = None, log_gain: Tensor | None = None) -> Tensor:
        """Return h, under the model's own calibration unless another is being tried."""
        mixture = self.propagation.mixture(steps.states, shifts)
        if self.departure is None:
            return mixture
        if self.training:
            return mixture + steps.departure
        return mixture + (self.departure.log_gain if log_gain is None else log_gain).exp() * steps.departure
