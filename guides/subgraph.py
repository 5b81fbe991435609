"""The encoder side of the subgraph bottleneck."""

from typing import Any

import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.distributions.neighbors import KeptMembers
from pyro_ib.graphs.collection import Collector, Graphs, Members
from pyro_ib.guides.encoders import GaussianEncoder
from pyro_ib.nn.subgraph import Gate, Kept, Start, peaks

HOT, COLD = 1.0, 0.3
WHOLE = 0.2
"""The share of training graphs that are kept whole, so that the reader also knows what the gate drops."""


class SubgraphGuide(Program):
    r""":math:`S \sim q(S \mid G)`, a coin for each node or bond, and then :math:`z \sim q(z \mid G_S)`.

    Draws are soft in training mode, and 0 or 1 otherwise.
    """

    def __init__(self, collect: Collector, network: Any, by_node: bool, pooling: str, latent: int) -> None:
        super().__init__()
        self.collect, self.network, self.by_node, self.pooling = collect, network, by_node, pooling
        width = network.width
        self.gate = Gate(width * (1 if by_node else 2), width)
        body = nn.Sequential(nn.Linear(width * (1 + (pooling == "both")), width), nn.ReLU())
        self.encoder = GaussianEncoder(body, width, latent)
        self.temperature, self.waiting = COLD, False

    def forward(self, data: Any) -> Tensor:
        graphs = self.collect(data, self.gate.first.weight)
        start = self.network.start(graphs)
        coins = pyro.sample(
            "kept",
            self.coins(graphs, start),
            infer={"rate": "subgraph", "per": len(graphs), "dims": ["head", "coin"]},
        )
        laws = [
            self.code(graphs, self.kept(graphs, draw), start) for draw in coins.reshape(-1, coins.shape[-1])
        ]
        shape = (*coins.shape[:-3], len(graphs), -1)
        loc, scale = (
            torch.stack(part).view(shape)
            for part in zip(*((q.mean, q.base_dist.scale) for q in laws), strict=True)
        )
        with pyro.plate("rows", len(graphs), dim=-1):
            return pyro.sample("z", diagonal_normal(loc, scale), infer={"rate": "code"})

    def members(self, graphs: Graphs) -> Members:
        return graphs.nodes if self.by_node else graphs.bonds

    def coins(self, graphs: Graphs, start: Start | None = None) -> KeptMembers:
        state = self.network(graphs, None, start)
        if not self.by_node:
            first, second = (state.index_select(0, end) for end in graphs.ends)
            state = torch.cat([first + second, (first - second).abs()], 1)
        members = self.members(graphs)
        logits = self.gate(state, members)
        logits = logits.detach() if self.waiting and self.training else logits
        return KeptMembers(logits, members, self.temperature if self.training else None, WHOLE)

    def kept(self, graphs: Graphs, coins: Tensor) -> Kept:
        """An edge stays with both its ends, or a node with any of its bonds."""
        if self.by_node:
            return Kept(coins, coins[graphs.edge_index[0]] * coins[graphs.edge_index[1]])
        return Kept(peaks(coins.repeat(2), graphs.ends.flatten(), len(graphs.x)), coins[graphs.bond])

    def code(self, graphs: Graphs, kept: Kept, start: Start | None = None) -> TorchDistribution:
        """Return q(z | G_S). Nothing that was dropped reaches it."""
        state, pooled = self.network(graphs, kept, start) * kept.nodes[:, None], []
        if self.pooling != "sum":
            pooled.append(peaks(state, graphs.nodes.row, len(graphs)))
        if self.pooling != "max":
            pooled.append(
                state.new_zeros(len(graphs), state.shape[1]).index_add(0, graphs.nodes.row, state) / 10
            )
        return self.encoder(torch.cat(pooled, 1))
