"""The decoder side of the Graph Information Bottleneck."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyro
from pyro import distributions as dist
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.graphs.candidates import Graph
from pyro_ib.graphs.plan import Plan, beside_nodes
from pyro_ib.nn.graph_layers import GraphLayer


class GIBModel(Program):
    r"""Draws every layer's neighbours and code from their priors, then decodes the last code.

    .. math:: Z_A^l \sim Q(Z_A), \quad Z_X^l \sim \sum_i w_i N(\mu_i, \sigma_i^2), \quad
              y \sim p(y \mid Z_X^m, Z_A^{m+1}, \ldots, Z_A^L), \quad m = \max S_X

    It reads the features only if S_X is empty.
    """

    def __init__(
        self,
        plan: Plan,
        heads: Sequence[int],
        priors: Mapping[str, nn.Module],
        code_heads: int,
        layers: Sequence[GraphLayer],
        readout: nn.Module,
    ) -> None:
        super().__init__()
        self.plan, self.heads, self.code_heads = plan, tuple(heads), code_heads
        self.priors, self.layers, self.readout = nn.ModuleDict(priors), nn.ModuleList(layers), readout

    def forward(self, data: Any) -> Tensor:
        plan, like = self.plan, next(self.parameters()).detach()
        graph = plan.prepare(data, like)
        nodes, state, decoder = pyro.plate("nodes", graph.nodes, dim=-1), graph.x, iter(self.layers)
        for number in range(1, plan.depth + 1):
            draws = neighbors_from_prior(plan, number, self.heads[number - 1], graph, like)
            if number in plan.xib:
                with nodes:
                    state = plan.joined([self._code(name) for name in plan.code_sites(number)])
            elif number > plan.encoded:
                layer: Any = next(decoder)
                state = layer.gather(layer.messages(state), graph.hops, draws)
        law = dist.Categorical(logits=self.readout(state), validate_args=False)
        with nodes:
            if graph.y is None:
                return pyro.sample("y", law)
            known = graph.y >= 0
            return pyro.sample("y", law.mask(known), obs=graph.y.clamp(min=0), infer={"per": known.sum()})

    def _code(self, name: str) -> Tensor:
        return pyro.sample(name, self.priors[name]().expand([self.code_heads]).to_event(1))


def neighbors_from_prior(plan: Plan, number: int, heads: int, graph: Graph, like: Tensor) -> list[Tensor]:
    """Hold one layer's neighbour sites, one for each hop."""
    draws = []
    for name, hop in zip(plan.neighbor_sites(number), graph.hops, strict=True):
        with pyro.poutine.mask(mask=number in plan.aib):
            draws.append(beside_nodes(pyro.sample(name, plan.sampling.prior(heads, hop, like))))
    return draws
