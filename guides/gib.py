"""The default GIB's guide, which learns which neighbours to trust."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.graphs import reading
from pyro_ib.graphs.candidates import SELF, Graph
from pyro_ib.graphs.nearest import TOPICS
from pyro_ib.graphs.plan import Plan, without_node_axis
from pyro_ib.guides.gib_paper import neighbor_posterior
from pyro_ib.nn.likeness import Standardised, Sums, Topics, Usual, likeness, unit
from pyro_ib.nn.spreading import SIDE_WEIGHT, NodeEncoder, Spreading
from pyro_ib.utils.modules import evaluated

CHANCE = 0.03
"""A mean cosine across edges that a graph with no relation to its features could have."""
LEAST_TRUST = 0.2
"""Doubt leaves this much. So does training, or edges whose worth shows only later would never be tried."""
ALARM = 12.0
"""The log-odds that every edge loses, and the log of the trust, when the edges' mean cosine falls by 1."""


class Evidence(NamedTuple):
    """What the features alone say: the likeness of each hop's candidates, and two sums for each graph."""

    cosines: list[Tensor]
    energy: Sums
    """How much of the nodes' features lies in the training graph's topics. Noise lies outside them."""
    agreement: Sums


class Gate(nn.Module):
    """A candidate's log-odds. It starts at the prior's for all, with no weight on any evidence."""

    def __init__(self, heads: int, hops: int, edge_features: int, alpha: float) -> None:
        super().__init__()
        self.start = math.log(alpha / (1 - alpha))
        self.state, self.topic = nn.Parameter(torch.empty(heads, 3)), nn.Parameter(torch.empty(heads, 3))
        self.bias = nn.Parameter(torch.empty(heads, hops))
        self.attr = nn.Parameter(torch.empty(heads, edge_features)) if edge_features else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.constant_(parameter, self.start * (parameter is self.bias))


class TrustGuide(Program):
    r"""In each layer, :math:`Z_A^l \sim q(Z_A \mid A, Z_X^{l-1})`, and in those of S_X a Gaussian code.

    A layer spreads the code along the neighbours that it draws, and the next one judges the candidates by
    the result. So doubt about an edge is settled by the nodes around it. It never reads a label.
    """

    attr_unit: Tensor

    def __init__(self, plan: Plan, encoder: NodeEncoder, spreading: Spreading, one_rate: bool) -> None:
        super().__init__()
        prepare: Any = plan.prepare
        self.plan, self.rates = plan, ("total", "total") if one_rate else ("aib", "xib")
        self.encoder = encoder if plan.xib_layers else None  # Without a code, the model encodes.
        self.shared = encoder, spreading
        self.topics = Topics(len(encoder.linear.weight), TOPICS)
        self.gate = Gate(
            spreading.heads, prepare.hops + bool(prepare.similar), prepare.edge_features, plan.sampling.alpha
        )
        self.log_scales = nn.ParameterDict(
            {str(n): torch.full_like(encoder.bias, -2.0) for n in plan.xib_layers}
        )
        self.norms = nn.ModuleList(Standardised() for _ in range(plan.depth + 1))
        self.usual = Usual(0.0, 0.0, 0.0)  # The energy, and the agreement of topics and of codes.
        self.register_buffer("attr_unit", torch.tensor([[0.0], [1.0]]).repeat(1, prepare.edge_features))

    def forward(self, data: Any) -> None:
        plan, (encoder, spreading) = self.plan, self.shared
        graph = plan.prepare(data, self.attr_unit)
        nodes, weights = pyro.plate("nodes", graph.nodes, dim=-1), spreading.weights(graph.hops[0])
        # In training the gate reads the state, but cannot bend it to suit itself.
        held = Tensor.detach if self.training else lambda state: state
        code = state = encoder(graph, weights)
        centre, agreement = graph.summary or self.summary(graph, None if self.training else code)
        evidence = self._evidence(graph)
        moods = self._moods(evidence.energy, evidence.agreement, agreement)
        by_topic = [self.gate.topic @ each for each in self.norms[0](evidence.cosines, weights)]

        for number in range(1, plan.depth + 1):
            cosines = likeness(unit(held(state) - centre[graph.batch]), graph.hops, weights)
            by_state = (self.gate.state @ each for each in self.norms[number](cosines, weights))
            scores = [first + second for first, second in zip(by_topic, by_state, strict=True)]
            draws = self._neighbors(number, graph, scores, moods)
            last = number == plan.depth
            if last and number in plan.xib_layers:
                code = spreading.mixed(spreading(code, graph.hops, draws))
            if number in plan.xib_layers:
                law = diagonal_normal(code.unsqueeze(-2), self.log_scales[str(number)].exp()).to_event(1)
                infer = {"rate": self.rates[1], "per": graph.measured(), "dims": ["code_head", "latent"]}
                with nodes, nullcontext() if graph.counted is None else pyro.poutine.mask(mask=graph.counted):
                    code = pyro.sample(plan.code_sites(number)[0], law, infer=infer).squeeze(-2)
            if not last:
                state = spreading(held(code), graph.hops, [held(draw) for draw in draws], steps=1).mean(0)

    def summary(self, graph: Any, code: Tensor | None = None) -> tuple[Tensor, Sums]:
        """Return each graph's mean code, and how well the codes agree across its edges, without dropout."""
        hop, batch, (encoder, spreading) = graph.hops[0], graph.batch, self.shared
        if code is None:
            with torch.no_grad(), evaluated(encoder):
                code = encoder(graph, spreading.weights(hop))
        centre = Sums.of(code, batch, graph.graphs).means()
        own = unit(code - centre[batch])
        return centre, Sums.of(hop.dots(own, own), batch[hop.row], graph.graphs, self.shared[1].weights(hop))

    def _moods(self, *sums: Sums) -> tuple[Tensor, Tensor, Tensor]:
        """Return how familiar each graph's features are, the doubt about its edges, and the trust in them.

        Doubt grows as the ends of its edges are less alike than in training. Trust falls with doubt, and
        is gone if they are no more alike than any two nodes. Unfamiliar features say nothing of either.
        """
        usual = self.usual(lambda: torch.stack([each.overall() for each in sums]))
        now = torch.stack([each.means(before) for each, before in zip(sums, usual, strict=True)], 1)
        familiar = (now[:, 0] / usual[0].clamp(min=1e-9)).clamp(max=1)
        trust, before = (
            1 - (-(each[..., 1:].amax(-1).relu() / CHANCE).square()).exp() for each in (now, usual)
        )
        if self.training:
            return familiar, torch.zeros_like(trust), LEAST_TRUST + (1 - LEAST_TRUST) * trust
        doubt = ALARM * familiar.square() * (usual - now)[:, 1:].amax(1).relu()
        trust = torch.lerp(before.expand_as(trust), trust, familiar.square())
        return familiar, doubt, trust * (LEAST_TRUST + (1 - LEAST_TRUST) * (-doubt).exp())

    def _neighbors(
        self, number: int, graph: Any, scores: Sequence[Tensor], moods: tuple[Tensor, ...]
    ) -> list[Tensor]:
        plan, gate, draws = self.plan, self.gate, []
        for index, (name, hop, score) in enumerate(
            zip(plan.neighbor_sites(number), graph.hops, scores, strict=True)
        ):
            familiar, doubt, trust = (
                each[graph.batch[hop.row]] if graph.graphs > 1 else each for each in moods
            )
            odds = gate.bias[:, index, None] + familiar * score - doubt
            if hop.edge_attr is not None:
                odds = odds + gate.attr @ ((hop.edge_attr - self.attr_unit[0]) / self.attr_unit[1]).T
            chance = as_edge = trust * odds.sigmoid()
            if not index and plan.prepare.similar:
                # A pair that is both linked and similar has one coin, whose weight is the sum of the two.
                as_similar, side = familiar * gate.bias[:, -1:].sigmoid(), SIDE_WEIGHT * hop.similar
                chance = chance.lerp(
                    as_similar, side / (side + self.shared[1].weights(hop)).where(side > 0, 1)
                )
                as_edge = as_edge.lerp(as_similar, side / (side + 1))
            chance = chance.clamp(1e-6, 1 - 1e-6)
            logits = chance.logit() if plan.sampling.draws is None else chance.log() * (hop.kind != SELF)
            law = neighbor_posterior(plan.sampling, logits, hop)
            dims = [f"head_{number}", plan.candidate_dims[index]]
            infer = {"rate": self.rates[0], "per": graph.measured(), "dims": dims, "as_edge": as_edge}
            with pyro.poutine.mask(mask=number in plan.aib_layers):
                draws.append(without_node_axis(pyro.sample(name, law, infer=infer)))
        return draws

    def _evidence(self, graph: Graph) -> Evidence:
        """It is read off the whole graph, and again only when that or the topics change."""
        whole: Any = graph.whole
        sources = [whole.x if isinstance(whole.x, Tensor) else whole.x.values, whole.hops[0].weight]
        if any(each.requires_grad for each in sources):
            return self._read(whole)
        found = reading.cached(
            [*sources, self.topics.basis, self.shared[1].unit], Evidence, lambda: self._read(whole)
        )
        if not graph.origin:
            return found
        device = self.attr_unit.device
        cosines = [
            each[:, entries].to(device)
            for each, entries in zip(found.cosines, graph.origin.entries, strict=True)
        ]
        return Evidence(cosines, *(each.to(device) for each in found[1:]))

    def _read(self, graph: Any) -> Evidence:
        hop, batch, weights = graph.hops[0], graph.batch, self.shared[1].weights(graph.hops[0])

        def centred(rows: Tensor) -> Tensor:
            return rows - Sums.of(rows, batch, graph.graphs).means()[batch]

        topics = centred(self.topics(graph.x))
        energy, topics = Sums.of(topics.square().sum(-1), batch, graph.graphs), unit(topics)
        cosines = likeness(unit(centred(topics + hop.times(hop.similar, topics))), graph.hops, weights)
        return Evidence(cosines, energy, Sums.of(cosines[0][0], batch[hop.row], graph.graphs, weights))
