"""The encoder side of the Graph Information Bottleneck."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import pyro
import torch
from pyro.distributions import Normal, TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions import kernels
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.graphs.candidates import Candidates, Graph
from pyro_ib.graphs.evidence import COLUMNS, SELF
from pyro_ib.graphs.plan import Plan, beside_nodes
from pyro_ib.nn.graph_layers import GraphLayer


class GIBGuide(Program):
    r"""In each layer, :math:`Z_A^l \sim q(Z_A \mid A, Z_X^{l-1})`, then :math:`Z_X^l \sim N(\mu, \sigma^2)`.

    It never reads a label.
    """

    one_rate = False

    def __init__(
        self,
        plan: Plan,
        layers: Sequence[GraphLayer],
        scorers: Sequence[nn.Module],
        coders: Mapping[str, nn.Module],
    ) -> None:
        super().__init__()
        self.plan = plan
        self.layers = nn.ModuleList(layers[: plan.encoded])
        self.scorers, self.coders = nn.ModuleList(scorers), nn.ModuleDict(coders)
        # The layers above the last code belong to the model; attention only looks at their messages.
        self._all_layers = tuple(layers)

    def forward(self, data: Any) -> None:
        plan = self.plan
        graph = plan.prepare(data, next(self.parameters()))
        nodes, state = pyro.plate("nodes", graph.nodes, dim=-1), graph.x
        aib, xib = ("total", "total") if self.one_rate else ("aib", "xib")
        attends = not plan.prepare.with_evidence
        for number, (layer, scorer) in enumerate(zip(self._all_layers, self.scorers, strict=True), 1):
            messages: Any = layer.messages(state) if attends or number <= plan.encoded else None
            draws = []
            for name, dim, hop, logits in zip(
                plan.neighbor_sites(number),
                plan.candidate_dims,
                graph.hops,
                scorer(messages, graph.hops),
                strict=True,
            ):
                posterior = plan.sampling.posterior(logits.unsqueeze(-3) if logits.ndim > 2 else logits, hop)
                per = self._authors_count(graph, hop) if plan.authors_units else graph.measured()
                infer = {"rate": aib, "per": per, "dims": [f"head_{number}", dim]}
                with pyro.poutine.mask(mask=number in plan.aib):
                    draws.append(beside_nodes(pyro.sample(name, posterior, infer=infer)))
            if number <= plan.encoded or (attends and number < plan.depth):
                state = layer.gather(messages, graph.hops, draws)
            if number in plan.xib:
                laws = zip(plan.code_sites(number), self.coders[str(number)](state), strict=True)
                per = graph.measured() * (layer.heads if plan.authors_units else 1)
                infer = {"rate": xib, "per": per, "dims": ["code_head", "latent"]}
                with nodes, nullcontext() if graph.counted is None else pyro.poutine.mask(mask=graph.counted):
                    state = plan.joined([pyro.sample(name, law, infer=infer) for name, law in laws])

    def _authors_count(self, graph: Graph, hop: Candidates) -> Any:
        """They sum categorical terms over the whole graph's nodes, and average coins over edges."""
        if draws := self.plan.sampling.draws:
            return self.plan.depth * draws * graph.share
        return self.plan.depth * (len(hop) if hop.counted is None else hop.counted.sum())


class EvidenceScorer(nn.Module):
    """A candidate's log-odds, as a learnt weighted sum of the evidence about the pair.

    For categorical draws the score is the log of that probability, and 0 for the node itself. A draw
    then falls on each candidate in proportion to the weight that coins would give it on average.
    """

    def __init__(self, heads: int, categorical: bool) -> None:
        super().__init__()
        self.categorical = categorical
        self.weight = nn.Parameter(torch.empty(heads, len(COLUMNS)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # The softmax of categorical draws already discounts for degree.
        start = {**COLUMNS, "edge": 2.0, "similar": -3.6, "degree": -0.2} if self.categorical else COLUMNS
        with torch.no_grad():
            self.weight.normal_(0, 0.1).add_(self.weight.new_tensor(list(start.values())))

    def forward(self, messages: Tensor | None, hops: Sequence[Any]) -> list[Tensor]:
        odds = [self.weight @ hop.evidence.T for hop in hops]
        if not self.categorical:
            return odds
        return [
            nn.functional.logsigmoid(each) * (hop.kind != SELF) for each, hop in zip(odds, hops, strict=True)
        ]


class AttentionScorer(nn.Module):
    """The authors' score of an edge u → v: LeakyReLU(a · [h_v, h_u]), with an ``a`` for each hop and head."""

    def __init__(self, hops: int, heads: int, width: int, categorical: bool) -> None:
        super().__init__()
        self.limit = None if categorical else math.log(99)  # Coins stay within [0.01, 0.99].
        self.weight = nn.Parameter(torch.empty(hops, heads, 2, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = math.sqrt(6 / (self.weight.shape[1] + 2 * self.weight.shape[3]))
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, messages: Tensor, hops: Sequence[Candidates]) -> list[Tensor]:
        scores = []
        for hop, ends in zip(hops, (self.weight @ messages.mT).unbind(-4), strict=True):
            target, source = ends.unbind(-2)
            if target.ndim == 2 and kernels.pays(target, len(target) * len(hop)):
                score = kernels.SumOfEnds.apply(target.T, source.T, hop).T
            else:
                shape = (*target.shape[:-1], -1)
                score = target.gather(-1, hop.row.expand(shape)) + source.gather(-1, hop.column.expand(shape))
            score = nn.functional.leaky_relu(score, 0.2)
            scores.append(score.clamp(-self.limit, self.limit) if self.limit else score)
        return scores


class NoisyCoder(nn.Linear):
    """A Gaussian of event shape [1, width], with a node's state as its mean and a learnt deviation."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width)

    def forward(self, state: Tensor) -> list[TorchDistribution]:  # type: ignore[override]
        state = state.unsqueeze(-2)
        return [diagonal_normal(state, nn.functional.softplus(super().forward(state)) + 1e-5).to_event(1)]


class SplitCoder(nn.Module):
    """Reads each head of each branch as a mean and, through softplus, a deviation."""

    def __init__(self, hops: int, heads: int) -> None:
        super().__init__()
        self.shape = (hops, heads, 2, -1)

    def forward(self, state: Tensor) -> list[TorchDistribution]:
        halves = [branch.unbind(-2) for branch in state.unflatten(-1, self.shape).unbind(-4)]
        softplus = nn.functional.softplus
        return [
            Normal(loc.contiguous(), softplus(raw.contiguous()) + 1e-10, validate_args=False).to_event(2)
            for loc, raw in halves
        ]
