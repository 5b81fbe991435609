r"""The model of the Graph Information Bottleneck, after its authors' code.

A graph has N nodes. The *candidates* of a node at hop t are the nodes at distance t from it; with a single
hop, they include the node itself. In each of L layers a node draws its neighbours Z_A from its candidates:
by default in k = 3 categorical draws, or else by a Bernoulli variable for each, of prior probability α. The
layers in S_A pay for those draws, at the *structure* rate AIB. Those in S_X end in a Gaussian code Z_X, and
pay the *feature* rate XIB. By default L = 2, there are two hops, S_A = {1, 2} and S_X = {1}.

==================  ========================================  ==========================================
Site                Value                                     Prior r, or likelihood
==================  ========================================  ==========================================
``aib_<l>_hop<t>``  Z_A: how often each candidate is drawn,   k uniform draws for each node and head, or
                    in each head; every layer has these       Bernoulli(α) for each candidate and head
``xib_<l>_hop<t>``  Z_X: for l in S_X, each node's code in    a learnt mixture of diagonal Gaussians for
                    each head of the branch of hop t          each site, shared by its nodes and heads
``y``               each node's class, observed where         Categorical, from the last code and the
                    labelled                                  neighbours of the layers above it
==================  ========================================  ==========================================

With a single hop the names lack ``_hop<t>``. The codes and ``y`` lie in the plate ``nodes``. The neighbours
lie outside it, since nodes have unequal numbers of candidates: a site holds all of them in one flat list.
With Z for all the draws and n labelled nodes, the loss is

.. math:: -\frac{1}{n} \sum_{v \text{ labelled}} E_q \log p(y_v \mid Z) + \beta_A AIB + \beta_X XIB.

``guides/gib_paper.py`` defines q and the two rates. The prior of a code departs from the authors' code in two
ways: it is the paper's multivariate mixture, not one mixture for each dimension, and it has no weight decay.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.neighbors import BernoulliNeighbors, CategoricalNeighbors, Neighbors
from pyro_ib.graphs.candidates import Candidates, Graph
from pyro_ib.graphs.plan import Plan, Sampling, without_node_axis
from pyro_ib.models.priors import MixturePrior
from pyro_ib.nn.graph_layers import GraphLayer, joined_codes


class PaperModel(Program):
    """Draws every layer's neighbours and code from their priors, and decodes the last code.

    It reads the features only if S_X is empty.

    Args:
        plan: What the model and the guide agree on: how a graph is prepared, how neighbours are drawn, the
            layers S_A and S_X, and the names of the sites.
        layers: All L layers. Those above the last code are the decoder, and their weights belong here.
        priors: The prior of each code site, by the site's name.
        readout: A linear map to the logits if the last layer ends in a code, and otherwise the identity.
    """

    def __init__(
        self, plan: Plan, layers: Sequence[GraphLayer], priors: Mapping[str, MixturePrior], readout: nn.Module
    ) -> None:
        super().__init__()
        self.plan = plan
        self.priors = nn.ModuleDict(priors)
        self.layers = nn.ModuleList(layers[plan.last_code_layer :])
        self.all_layers = tuple(layers)
        self.readout = readout

    def forward(self, data: Any) -> Tensor:
        plan = self.plan
        like = next(self.parameters()).detach()
        graph = plan.prepare(data, like)
        nodes = pyro.plate("nodes", graph.nodes, dim=-1)

        state = graph.x
        for number, layer in enumerate(self.all_layers, 1):
            neighbors = sample_prior_neighbors(plan, number, layer.heads, graph, like)
            if number in plan.xib_layers:
                with nodes:
                    state = joined_codes([self.sample_code(name, layer) for name in plan.code_sites(number)])
            elif number > plan.last_code_layer:
                state = layer.propagate(layer.messages(state), graph.hops, neighbors)

        likelihood = dist.Categorical(logits=self.readout(state), validate_args=False)
        with nodes:
            if graph.y is None:
                return pyro.sample("y", likelihood)
            labelled = graph.y >= 0
            mean_over_labelled = {"per": labelled.sum()}
            return pyro.sample(
                "y", likelihood.mask(labelled), obs=graph.y.clamp(min=0), infer=mean_over_labelled
            )

    def sample_code(self, name: str, layer: GraphLayer) -> Tensor:
        """Draw each head's code independently from the site's mixture, [..., nodes, heads, latent]."""
        mixture = self.priors[name]()
        return pyro.sample(name, mixture.expand([layer.code_heads]).to_event(1))


def sample_prior_neighbors(plan: Plan, number: int, heads: int, graph: Graph, like: Tensor) -> list[Tensor]:
    """Draw one layer's neighbours at each hop. A layer outside S_A is masked, so its draws cost nothing."""
    neighbors = []
    for name, candidates in zip(plan.neighbor_sites(number), graph.hops, strict=True):
        prior = neighbor_prior(plan.sampling, heads, candidates, like)
        with poutine.mask(mask=number in plan.aib_layers):
            neighbors.append(without_node_axis(pyro.sample(name, prior)))
    return neighbors


def neighbor_prior(sampling: Sampling, heads: int, candidates: Candidates, like: Tensor) -> Neighbors:
    """Return Bernoulli(α) for each candidate, or k uniform draws among each node's candidates."""
    if sampling.draws is None:
        log_odds = like.new_full([1, 1], math.log(sampling.alpha / (1 - sampling.alpha)))
        return BernoulliNeighbors(log_odds.expand(heads, len(candidates)), candidates, sampling.temperature)
    log_probs = -torch.log(candidates.row_sizes().to(like)).index_select(0, candidates.row)
    return CategoricalNeighbors(
        log_probs.expand(heads, -1), candidates, sampling.draws, sampling.temperature, normalised=True
    )
