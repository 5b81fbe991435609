r"""The guide of the default Graph Information Bottleneck, which learns which neighbours to trust.

It never reads a label. The encoder maps each node's features to the mean μ of its code, which is also its
first state. Then each layer l takes three steps:

.. math::
    Z_{A,vu}^l &\sim \text{Bernoulli}(\text{gate}(v, u, \text{state}, \text{features})) \\
    Z_{X,v}^l &\sim N(\mu_v, \sigma_l^2) \quad \text{if } l \in S_X, \text{ which then replaces } \mu \\
    \text{state} &= (\mu + P_l \mu) / 2

where P_l is the mean over a node and the neighbours Z_A that it drew. So a layer judges each candidate by
what the layer before has gathered around its two ends. Categorical neighbours are k draws in proportion to
the gate's probabilities. A code in the last layer is drawn around the propagated μ, and not around μ itself.

With the priors r of ``models/gib.py`` and N nodes, the two rates are

.. math::
    AIB = \sum_{l \in S_A} KL(q(Z_A^l) \| r) / N, \qquad
    XIB = \sum_{l \in S_X} [\log q(Z_X^l) - \log r(Z_X^l)] / N.
"""

import math
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.distributions.neighbors import Neighbors
from pyro_ib.graphs.candidates import SELF, WeightedCandidates, WeightedGraph
from pyro_ib.graphs.evidence import FeatureEvidence, mean_codes
from pyro_ib.graphs.node_encoder import NodeEncoder
from pyro_ib.graphs.plan import Sampling, WeightedPlan, without_node_axis
from pyro_ib.graphs.propagation import SIDE_WEIGHT, Propagation
from pyro_ib.guides.gib_paper import counted_nodes, neighbor_posterior
from pyro_ib.nn.scaling import Standardize
from pyro_ib.nn.similarity import COSINES, SimilarityNorm, similarities, unit

FIRST_LOG_SCALE = -2.0


class GIBGuide(Program):
    """Draws each layer's neighbours and, in the layers of S_X, a Gaussian code.

    Args:
        plan: What the model and the guide agree on: how a graph is prepared, how neighbours are drawn, the
            layers S_A and S_X, and the names of the sites.
        one_rate: Whether AIB and XIB are one rate, ``total``, as a budget needs.
    """

    def __init__(
        self, plan: WeightedPlan, encoder: NodeEncoder, propagation: Propagation, gate: "Gate", one_rate: bool
    ) -> None:
        super().__init__()
        self.plan = plan
        self.aib, self.xib = ("total", "total") if one_rate else ("aib", "xib")
        self.encoder = encoder if plan.xib_layers else None  # Without a code, the model owns the encoder.
        self.shared = encoder, propagation
        self.feature_evidence = FeatureEvidence(len(encoder.linear.weight))
        self.gate = gate
        first_scales = {
            str(number): torch.full_like(encoder.bias, FIRST_LOG_SCALE) for number in plan.xib_layers
        }
        self.log_scales = nn.ParameterDict(first_scales)
        self.norms = nn.ModuleList(SimilarityNorm() for _ in range(plan.depth + 1))

    def forward(self, data: Any) -> None:
        plan, (encoder, propagation) = self.plan, self.shared
        graph = plan.prepare(data, encoder.bias)
        nodes = pyro.plate("nodes", graph.nodes, dim=-1)
        weights = propagation.edge_weights(graph.hops[0])

        code = encoder(graph, weights)
        state = self.read_only(code)
        centre = self.read_only(mean_codes(graph, encoder, weights))
        of_features = self.norms[0](self.feature_evidence(graph, encoder.scaler, propagation), weights)

        for number in plan.layers:
            directions = unit(state - centre)
            of_state = self.norms[number](similarities(directions, graph.hops, weights), weights)
            neighbors = []
            for hop, candidates in enumerate(graph.hops):
                scores = self.gate(hop, candidates, weights, directions, of_state[hop], of_features[hop])
                neighbors.append(self.sample_neighbors(number, hop, scores, graph))

            if number in plan.xib_layers:
                if number == plan.depth:
                    code = propagation.mixture(propagation(code, graph.hops, neighbors))
                with nodes, counted_nodes(graph):
                    code = self.sample_code(number, code, graph)
            if number < plan.depth:
                drawn = [self.read_only(each) for each in neighbors]
                state = propagation(self.read_only(code), graph.hops, drawn, steps=1).mean(0)

    def sample_neighbors(self, number: int, hop: int, scores: "Scores", graph: WeightedGraph) -> Tensor:
        """Draw Z_A at one hop. A layer outside S_A is masked, so its draws cost nothing."""
        plan = self.plan
        dims = [f"head_{number}", plan.candidate_dims[hop]]
        infer = {"rate": self.aib, "per": graph.measured(), "dims": dims, "scores": scores}
        with poutine.mask(mask=number in plan.aib_layers):
            drawn = pyro.sample(
                plan.neighbor_sites(number)[hop], scores.posterior(plan.sampling), infer=infer
            )
        return without_node_axis(drawn)

    def sample_code(self, number: int, mean: Tensor, graph: WeightedGraph) -> Tensor:
        """Draw Z_X, whose site has an axis of one head."""
        posterior = diagonal_normal(mean.unsqueeze(-2), self.log_scales[str(number)].exp()).to_event(1)
        infer = {"rate": self.xib, "per": graph.measured(), "dims": ["code_head", "latent"]}
        return pyro.sample(f"xib_{number}", posterior, infer=infer).squeeze(-2)

    def read_only(self, value: Tensor) -> Tensor:
        """Stop the gradient in training, so that the gate cannot bend the codes to suit itself.

        No value changes. An attack or an explainer gets the whole gradient.
        """
        return value.detach() if self.training else value


@dataclass(frozen=True)
class Scores:
    """The gate's verdict on one hop's candidates. Tensors broadcast to [..., heads, candidates].

    Attributes:
        base: An edge's log-odds before its ends are looked at: a bias, and the edge's own features.
        evidence: What the states and the features of its ends add to that.
        ceiling: The probability of an edge whose log-odds are infinite.
        of_similar: The probability of a similar node, which is the same for all.
        similar_share: How much of a candidate's weight it has as a similar node, and not as an edge.
    """

    candidates: WeightedCandidates
    base: Tensor
    evidence: Tensor
    of_similar: Tensor
    similar_share: Tensor
    ceiling: Tensor | float = 1.0

    def probabilities(self) -> Tensor:
        """Return each candidate's probability. A pair that is both linked and similar has one variable."""
        of_edge = self.ceiling * (self.base + self.evidence).sigmoid()
        return of_edge.lerp(self.of_similar, self.similar_share)

    def posterior(self, sampling: Sampling) -> Neighbors:
        """Return q(Z_A). Among categorical draws, the node itself counts as a certain candidate."""
        probabilities = self.probabilities().clamp(1e-6, 1 - 1e-6)
        if sampling.draws is None:
            return neighbor_posterior(sampling, probabilities.logit(), self.candidates)
        return neighbor_posterior(
            sampling, probabilities.log() * (self.candidates.kind != SELF), self.candidates
        )


class Gate(nn.Module):
    """Scores a candidate by how similar its ends are, by their two states, and by the edge's own features.

    It starts at the prior's probability ``alpha`` for all, with no weight on any evidence.

    Args:
        biases: One for each hop and then, if there are similar nodes, one for those.
        width: That of a state.
        hidden: The width of the network that reads the two states; with 0 the gate is linear in cosines.
    """

    def __init__(
        self, heads: int, biases: int, edge_features: int, width: int, hidden: int, alpha: float
    ) -> None:
        super().__init__()
        self.prior_log_odds = math.log(alpha / (1 - alpha))
        self.state_weight = nn.Parameter(torch.empty(heads, COSINES))
        self.feature_weight = nn.Parameter(torch.empty(heads, COSINES))
        self.bias = nn.Parameter(torch.empty(heads, biases))
        self.edge_weight = nn.Parameter(torch.empty(heads, edge_features)) if edge_features else None
        self.edge_scaler = Standardize([edge_features])
        self.network = GateNetwork(heads, width, hidden) if hidden else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            nn.init.zeros_(parameter)
        nn.init.constant_(self.bias, self.prior_log_odds)

    def forward(
        self,
        hop: int,
        candidates: WeightedCandidates,
        weights: Tensor,
        states: Tensor,
        of_state: Tensor,
        of_features: Tensor,
    ) -> Scores:
        base = self.bias[:, hop, None]
        if self.edge_weight is not None and candidates.edge_attr is not None:
            base = base + self.edge_weight @ self.edge_scaler(candidates.edge_attr).T

        evidence = self.state_weight @ of_state + self.feature_weight @ of_features
        if self.network is not None:
            evidence = evidence + self.network(candidates, states, of_state, of_features)

        as_similar = SIDE_WEIGHT * candidates.similar
        share = as_similar / (as_similar + weights).where(as_similar > 0, 1) if hop == 0 else as_similar
        return Scores(candidates, base, evidence, self.bias[:, -1:].sigmoid(), share)


class GateNetwork(nn.Module):
    """One hidden layer over the states of a candidate's two ends and their cosines. It starts at 0."""

    def __init__(self, heads: int, width: int, hidden: int) -> None:
        super().__init__()
        self.ends = nn.Linear(width, 2 * hidden)
        self.cosines = nn.Linear(2 * COSINES, hidden, bias=False)
        self.weight = nn.Parameter(torch.zeros(heads, hidden))

    def forward(
        self, candidates: WeightedCandidates, states: Tensor, of_state: Tensor, of_features: Tensor
    ) -> Tensor:
        as_target, as_source = self.ends(states).mT.chunk(2, -2)
        cosines = torch.cat(torch.broadcast_tensors(of_state, of_features), -2)
        hidden = candidates.sum_of_ends(as_target, as_source) + self.cosines.weight @ cosines
        return self.weight @ hidden.relu()
