"""``ShiftGuard``: a fixed rule, outside the guide, for graphs unlike the one that a GIB was fitted to.

The gate is trained on one graph, so it has never seen features drowned in noise or edges that were rewired
wholesale. The guard compares three averages of a graph with those of the fitted graph, and discounts the
gate's scores by the difference. On the fitted graph it changes nothing, and training never meets it.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from pyro_ib.graphs.candidates import Discount, WeightedGraph
from pyro_ib.graphs.evidence import centred
from pyro_ib.graphs.plan import Sampling
from pyro_ib.guides.gib import GIBGuide, Scores
from pyro_ib.nn.similarity import GraphSums, unit

RANDOM_COSINE = 0.03
"""A mean cosine across edges that a graph with no relation to its features could have."""
PENALTY_SLOPE = 12.0
"""The log-odds that every edge loses when the mean cosine across edges falls by 1."""
LEAST_CEILING = 0.2
"""However far that cosine falls, an edge can keep this probability while the cosine is above random."""


class Averages(NamedTuple):
    """The three figures of each graph, as sums."""

    energy: GraphSums
    """How much of the nodes' features lies in the fitted principal components. Noise lies outside them."""
    feature_cosine: GraphSums
    """The cosine between the components of an edge's two ends."""
    code_cosine: GraphSums
    """The same for their codes."""

    @classmethod
    def of(cls, graph: WeightedGraph, guide: GIBGuide) -> "Averages":
        """Measure a graph, or each graph of a batch."""
        encoder, propagation = guide.shared
        hop = graph.hops[0]
        weights = propagation.edge_weights(hop)

        def across_edges(directions: Tensor) -> GraphSums:
            return GraphSums.of(hop.dots(directions, directions), graph.batch[hop.row], graph.graphs, weights)

        projected = guide.feature_evidence.projected(graph, encoder.scaler)
        return cls(
            GraphSums.of(projected.square().sum(-1), graph.batch, graph.graphs),
            across_edges(guide.feature_evidence.directions(projected, graph)),
            across_edges(unit(centred(encoder(graph, weights, dropout=False), graph))),
        )


class ShiftGuard(nn.Module):
    """Holds the fitted graph's averages, and nothing about single nodes or edges.

    Attributes:
        reference: The energy and the two cosines of the fitted graph.
        exemption: How far the fitted graph's own edges join ends that are no more similar than any two nodes.
            A model that was fitted to such edges has learnt what they are worth, so they lose nothing by it.
    """

    reference: Tensor
    exemption: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("reference", torch.zeros(len(Averages._fields)))
        self.register_buffer("exemption", torch.ones(()))

    def fit(self, measured: Iterable[Averages]) -> None:
        """Take the averages over all these graphs as the reference."""
        for index, sums in enumerate(zip(*measured, strict=True)):
            total = torch.cat([each.total for each in sums]).sum()
            weight = torch.cat([each.weight for each in sums]).sum()
            self.reference[index] = total / weight.clamp(min=1e-9)
        self.exemption.copy_(1 - _above_random(self.reference))

    def forward(self, averages: Averages) -> Discount:
        """Return the discount of each graph."""
        reference = self.reference
        now = torch.stack([each.means(usual) for each, usual in zip(averages, reference, strict=True)], 1)
        feature_weight = (now[:, 0] / reference[0].clamp(min=1e-9)).clamp(max=1)

        # Cosines of features that are mostly noise say nothing about the edges.
        confidence = feature_weight.square()
        penalty = PENALTY_SLOPE * confidence * (reference - now)[:, 1:].amax(1).relu()
        related = _above_random(reference).expand(len(now)).lerp(_above_random(now), confidence)
        ceiling = (related + self.exemption).clamp(max=1)
        ceiling = ceiling * (LEAST_CEILING + (1 - LEAST_CEILING) * (-penalty).exp())
        return Discount(feature_weight, penalty, ceiling)


def _above_random(figures: Tensor) -> Tensor:
    """Return 0 if neither cosine is positive, and nearly 1 if one is well above ``RANDOM_COSINE``."""
    cosine = figures[..., 1:].amax(-1).relu()
    return 1 - (-(cosine / RANDOM_COSINE).square()).exp()


class Discounted(Messenger):
    """Replaces each posterior over neighbours by that of the gate's discounted scores."""

    def __init__(self, discount: Discount, graph: WeightedGraph, sampling: Sampling) -> None:
        super().__init__()
        self.discount = discount
        self.graph = graph
        self.sampling = sampling

    def _pyro_sample(self, msg: Any) -> None:
        scores: Scores | None = msg["infer"].get("scores")
        if scores is None:
            return
        owner = self.graph.batch[scores.candidates.row]
        feature_weight = self.discount.feature_weight[owner]
        scores = replace(
            scores,
            base=scores.base - self.discount.penalty[owner],
            evidence=feature_weight * scores.evidence,
            of_similar=feature_weight * scores.of_similar,
            ceiling=self.discount.ceiling[owner],
        )
        msg["infer"]["scores"] = scores
        msg["fn"] = scores.posterior(self.sampling)
