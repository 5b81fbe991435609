r"""The guide of the subgraph bottleneck: it draws a subgraph, and then a code of that subgraph alone.

A graph network gives each node a state :math:`h_v`, first on the whole graph :math:`G` and then on the
subgraph :math:`G_S` that the mask :math:`S` leaves. The parts :math:`i` are the bonds, or the nodes:

.. math::
    S_i \sim \mathrm{Bernoulli}(\mathrm{sigmoid}(\mathrm{gate}_i(h(G)))), \qquad
    z \sim N(\mu, \mathrm{diag}\,\sigma^2), \quad
    (\mu, \sigma) = \mathrm{encoder}(\mathrm{pool}_v\, h_v(G_S)).

With the pooling ``"linear"``, :math:`\mu` also gains :math:`\sum_{v \in G_S} (W x_v + b)`, a term in the
kept nodes' own features. The network then has only to correct it.

The site ``kept`` has the rate ``subgraph``, and the site ``z`` has the rate ``code``.

In evaluation mode the mask is 0 or 1. In training mode it is relaxed, and a fifth of the graphs, chosen at
random, are not masked at all, so that the network also learns to read what the gate drops. The rate is the KL
of the Bernoulli variables in both modes.
"""

from typing import Any

import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.distributions.subgraphs import BernoulliMask
from pyro_ib.graphs.collecting import Collector
from pyro_ib.graphs.collection import Graphs, Subgraph
from pyro_ib.guides.encoders import GaussianEncoder
from pyro_ib.nn.subgraph import GIN, SUM_DIVISOR, Gate, LinearTerm, NodeStates, OwnNetwork

INITIAL_TEMPERATURE = 1.0
FINAL_TEMPERATURE = 0.3
UNMASKED_SHARE = 0.2
GATE_FROZEN_UNTIL = 0.15
"""A share of the run. Before the network can read a graph, the gate might drop the very part that decides."""
MEAN_FACTOR = 2
"""Brings the mean of a graph's states to about the size of their maximum."""


class SubgraphGuide(Program):
    """Draws each graph's mask, and its code given the mask.

    Args:
        collect: Checks a user's graphs, and lays them end to end.
        masks_nodes: Whether the parts are nodes. Otherwise they are bonds, each of which is all the edges
            between two nodes. A node without edges counts as a bond, and so has a variable of its own.
            It is true for ``SubgraphIB(coins="nodes")``.
        pooling: Some of ``"max"``, ``"sum"`` and ``"mean"``, which are laid side by side, and ``"linear"``.
    """

    def __init__(
        self,
        collect: Collector,
        network: GIN | OwnNetwork,
        masks_nodes: bool,
        pooling: frozenset[str],
        latent: int,
    ) -> None:
        super().__init__()
        self.collect = collect
        self.masks_nodes = masks_nodes
        self.pooling = pooling
        self.temperature = FINAL_TEMPERATURE
        self.gate_is_frozen = False

        width = network.width
        pooled_width = width * len(pooling - {"linear"})
        self.network = network
        self.gate = Gate(width if masks_nodes else 2 * width, width)
        self.encoder = GaussianEncoder(
            nn.Sequential(nn.Linear(pooled_width, width), nn.ReLU()), width, latent
        )
        self.linear = LinearTerm(collect.in_features or 1, latent) if "linear" in pooling else None

    def forward(self, data: Any) -> Tensor:
        graphs = self.collect(data, like=self.gate.first.weight)
        states = self.network(graphs)

        # The mask of the whole batch is one event. "per" divides its rate by the number of graphs.
        infer = {"rate": "subgraph", "per": len(graphs), "dims": ["part"]}
        mask = pyro.sample("kept", self.mask_posterior(graphs, states), infer=infer)

        with pyro.plate("rows", len(graphs), dim=-1):
            return pyro.sample("z", self.code_posterior(graphs, states, mask), infer={"rate": "code"})

    def mask_posterior(self, graphs: Graphs, states: NodeStates) -> BernoulliMask:
        """Return q(S | G). The gate sees a bond as the sum and the absolute difference of its ends."""
        h = states.whole()
        if self.masks_nodes:
            parts, features = graphs.nodes, h
        else:
            first, second = (h.index_select(0, ends) for ends in graphs.bond_ends)
            parts, features = graphs.bonds, torch.cat([first + second, (first - second).abs()], 1)
        logits = self.gate(features, parts)

        if not self.training:
            return BernoulliMask(logits, parts)
        if self.gate_is_frozen:
            logits = logits.detach()
        return BernoulliMask(logits, parts, self.temperature, UNMASKED_SHARE)

    def code_posterior(self, graphs: Graphs, states: NodeStates, mask: Tensor) -> TorchDistribution:
        """Return q(z | G_S). If ``mask`` is [particles, 1, parts], the network runs once a particle."""
        subgraphs = [self.subgraph(graphs, each) for each in mask.reshape(-1, mask.shape[-1])]
        posteriors = [self.code_given(graphs, states, subgraph) for subgraph in subgraphs]
        shape = (*mask.shape[:-2], len(graphs), -1)
        loc = torch.stack([each.mean for each in posteriors]).reshape(shape)
        scale = torch.stack([each.base_dist.scale for each in posteriors]).reshape(shape)
        return diagonal_normal(loc, scale)

    def code_given(self, graphs: Graphs, states: NodeStates, subgraph: Subgraph) -> TorchDistribution:
        """Return q(z | G_S) for one subgraph of each graph."""
        posterior = self.encoder(self.pooled(graphs, states, subgraph))
        if self.linear is None:
            return posterior
        loc = posterior.mean + graphs.nodes.sum(self.linear(graphs.x, subgraph.nodes))
        return diagonal_normal(loc, posterior.base_dist.scale)

    def subgraph(self, graphs: Graphs, mask: Tensor) -> Subgraph:
        """Return G_S. An edge stays if both its nodes are kept, or a node if any of its bonds is."""
        return graphs.keeping_nodes(mask) if self.masks_nodes else graphs.keeping_bonds(mask)

    def pooled(self, graphs: Graphs, states: NodeStates, subgraph: Subgraph) -> Tensor:
        """Return each graph's features. A dropped node's state is 0, and it counts for nothing."""
        h = states.masked(subgraph.nodes, subgraph.edges)
        nodes = graphs.nodes
        total = nodes.sum(h)
        features = []
        if "max" in self.pooling:
            features.append(nodes.max(h))
        if "sum" in self.pooling:
            features.append(total / SUM_DIVISOR)
        if "mean" in self.pooling:
            kept_count = nodes.sum(subgraph.nodes[:, None]).clamp(min=1)
            features.append(MEAN_FACTOR * total / kept_count)
        return torch.cat(features, 1)

    def anneal(self, progress: float) -> None:
        """Cool the relaxed masks geometrically over the run, and give the gate no gradient at its start."""
        self.temperature = INITIAL_TEMPERATURE * (FINAL_TEMPERATURE / INITIAL_TEMPERATURE) ** progress
        self.gate_is_frozen = progress < GATE_FROZEN_UNTIL
