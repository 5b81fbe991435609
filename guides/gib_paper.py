r"""The guide of the Graph Information Bottleneck, after its authors' code. It never reads a label.

Layer l maps the nodes' states linearly to messages h, in a branch for each hop t. The first states are the
features, and later ones pass through an ELU before that map. Attention on the messages gives the neighbours'
posterior, and the drawn neighbours' messages are summed:

.. math::
    s_{vu} &= \text{LeakyReLU}(a \cdot [h_v, h_u]) \\
    Z_A^{l,t} &\sim \text{Bernoulli}(\text{sigmoid}(s_{vu})), \text{ or k draws from softmax}_u(s_{vu}) \\
    [\mu_v, \rho_v] &= \sum_u Z_{A,vu}^{l,t} h_u + b \\
    Z_{X,v}^{l,t} &\sim N(\mu_v, \text{softplus}(\rho_v)^2) \quad \text{if } l \in S_X

With Bernoulli neighbours the sum is divided by the number of v's candidates. The next state is the codes of
all branches and heads end to end or, outside S_X, their sums. A last layer outside S_X adds up its branches
and heads, which gives the logits. The draws of Z_A are relaxed (Gumbel-softmax) unless the pair is built with
``hard=True``, but their KL is always the exact one of the discrete distributions.

Unlike the authors' code, which shares one dropout mask, the last layer's attention here and its messages in
the model each have their own.

Each site adds its KL from the prior r of ``models/gib_paper.py``, divided by ``infer["per"]``, to the rate
that ``infer["rate"]`` names. The divisors are the authors', so that their values of β carry over. For N
nodes, L layers, H heads and :math:`E_t` candidates at hop t, with each KL summed over all of a site:

.. math::
    AIB &= \sum_{l \in S_A} \sum_t KL(q(Z_A^{l,t}) \| r) / (L k) \quad \text{for categorical neighbours} \\
    AIB &= \sum_{l \in S_A} \sum_t KL(q(Z_A^{l,t}) \| r) / (L E_t) \quad \text{for Bernoulli neighbours} \\
    XIB &= \sum_{l \in S_X} \sum_t [\log q(Z_X^{l,t}) - \log r(Z_X^{l,t})] / (N H)

So the categorical AIB is a sum over the nodes, not a mean. XIB is estimated at the draw, since the KL from a
mixture has no closed form. ``fit`` raises β_A and β_X from 0 to 0.01 and 0.001.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pyro
import torch
from pyro import distributions as dist
from pyro import poutine
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, softplus

from pyro_ib.core.program import Program
from pyro_ib.distributions.neighbors import BernoulliNeighbors, CategoricalNeighbors, Neighbors
from pyro_ib.graphs.candidates import Candidates, Graph
from pyro_ib.graphs.plan import Plan, Sampling, with_node_axis, without_node_axis
from pyro_ib.nn.graph_layers import GraphLayer, joined_codes

LARGEST_LOG_ODDS = math.log(99)
"""The authors keep a Bernoulli probability within [0.01, 0.99]."""


class PaperGuide(Program):
    """Draws each layer's neighbours and, in the layers of S_X, its codes.

    Args:
        plan: What the model and the guide agree on: how a graph is prepared, how neighbours are drawn, the
            layers S_A and S_X, and the names of the sites.
        layers: All L layers. The weights of those up to the last code belong here. The others are the model's
            decoder, whose messages the attention reads too.
        scorers: The attention of each layer.
    """

    def __init__(self, plan: Plan, layers: Sequence[GraphLayer], scorers: Sequence["Attention"]) -> None:
        super().__init__()
        self.plan = plan
        self.layers = nn.ModuleList(layers[: plan.last_code_layer])
        self.all_layers = tuple(layers)
        self.scorers = nn.ModuleList(scorers)

    def forward(self, data: Any) -> None:
        plan = self.plan
        graph = plan.prepare(data, next(self.parameters()))
        nodes = pyro.plate("nodes", graph.nodes, dim=-1)

        state = graph.x
        for number, (layer, attention) in enumerate(zip(self.all_layers, self.scorers, strict=True), 1):
            messages = layer.messages(state)
            neighbors = self.sample_neighbors(number, attention(messages, graph.hops), graph)
            if number in plan.xib_layers:
                with nodes, counted_nodes(graph):
                    sums = layer.propagate(messages, graph.hops, neighbors)
                    state = self.sample_codes(number, sums, layer.heads, graph)
            elif number < plan.depth:  # The last layer's output is the model's to compute.
                state = layer.propagate(messages, graph.hops, neighbors)

    def sample_neighbors(self, number: int, scores: Sequence[Tensor], graph: Graph) -> list[Tensor]:
        """Draw Z_A at each hop. A layer outside S_A is masked, so its draws cost nothing."""
        plan = self.plan
        neighbors = []
        for hop, (name, candidates) in enumerate(zip(plan.neighbor_sites(number), graph.hops, strict=True)):
            logits = scores[hop]
            per: Tensor | float
            if plan.sampling.draws is None:
                logits = logits.clamp(-LARGEST_LOG_ODDS, LARGEST_LOG_ODDS)
                per = plan.depth * candidates.measured()
            else:
                # A minibatch sums over its share of the nodes, so dividing by that estimates the whole sum.
                per = plan.depth * plan.sampling.draws * graph.share
            posterior = neighbor_posterior(plan.sampling, logits, candidates)
            infer = {"rate": "aib", "per": per, "dims": [f"head_{number}", plan.candidate_dims[hop]]}
            with poutine.mask(mask=number in plan.aib_layers):
                neighbors.append(without_node_axis(pyro.sample(name, posterior, infer=infer)))
        return neighbors

    def sample_codes(self, number: int, sums: Tensor, heads: int, graph: Graph) -> Tensor:
        """Draw Z_X in each branch, and return all of a node's codes end to end."""
        names = self.plan.code_sites(number)
        branches = sums.unflatten(-1, (len(names), heads, 2, -1)).unbind(-4)
        infer = {"rate": "xib", "per": graph.measured() * heads, "dims": ["code_head", "latent"]}
        codes = []
        for name, branch in zip(names, branches, strict=True):
            loc, raw_scale = (half.contiguous() for half in branch.unbind(-2))
            posterior = dist.Normal(loc, softplus(raw_scale) + 1e-10, validate_args=False).to_event(2)
            codes.append(pyro.sample(name, posterior, infer=infer))
        return joined_codes(codes)


class Attention(nn.Module):
    """The score of a candidate u of v: LeakyReLU(a · [h_v, h_u]), with an ``a`` for each hop and head."""

    def __init__(self, hops: int, heads: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hops, heads, 2, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _, heads, _, width = self.weight.shape
        glorot_bound = math.sqrt(6 / (heads + 2 * width))
        nn.init.uniform_(self.weight, -glorot_bound, glorot_bound)

    def forward(self, messages: Tensor, hops: Sequence[Candidates]) -> list[Tensor]:
        """Map messages, [..., hops, heads, nodes, width], to each hop's scores, [..., heads, candidates]."""
        scores = []
        for candidates, of_nodes in zip(hops, (self.weight @ messages.mT).unbind(-4), strict=True):
            as_target, as_source = of_nodes.unbind(-2)
            scores.append(leaky_relu(candidates.sum_of_ends(as_target, as_source), 0.2))
        return scores


def neighbor_posterior(sampling: Sampling, logits: Tensor, candidates: Candidates) -> Neighbors:
    """Return Bernoulli(sigmoid(logits)) for each candidate, or k draws from each node's softmax."""
    if sampling.draws is None:
        return BernoulliNeighbors(with_node_axis(logits), candidates, sampling.temperature)
    return CategoricalNeighbors(with_node_axis(logits), candidates, sampling.draws, sampling.temperature)


def counted_nodes(graph: Graph) -> AbstractContextManager[object]:
    """In a minibatch, mask the codes of the nodes that are there only to send messages."""
    return nullcontext() if graph.counted is None else poutine.mask(mask=graph.counted)
