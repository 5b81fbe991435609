"""The encoder side of Deep Graph Infomax."""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.distributions import Delta, TorchDistribution
from torch import Tensor, nn

from pyro_ib.distributions import kernels
from pyro_ib.graphs import reading
from pyro_ib.graphs.patches import Patches, PatchPreparation, normalised
from pyro_ib.guides.encoders import gaussian_code
from pyro_ib.nn.graph_layers import NodeLinear
from pyro_ib.nn.sparse import SparseRows
from pyro_ib.program import Program

Corruption = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class GCNEncoder(nn.Module):
    """PReLU(ÂXW + b), in two halves, so that XW can be shuffled instead of made twice.

    The mean features of a node's edges join its own.
    """

    row_sums_to_one: Tensor

    def __init__(self, inputs: int, latent: int, dropout: float, edge_features: int) -> None:
        super().__init__()
        self.linear, self.activation = NodeLinear(inputs, latent, dropout), nn.PReLU()
        self.bias = nn.Parameter(torch.zeros(latent))
        self.register_buffer("row_sums_to_one", torch.tensor(False))
        self.edge_linear = NodeLinear(edge_features, latent, dropout) if edge_features else None

    def adapt(self, x: Tensor | SparseRows, edge_means: Any) -> None:
        """Take sparse counts as shares of their row, as the paper does, and standardise anything else."""
        values = x if isinstance(x, Tensor) else x.values
        few = not isinstance(x, Tensor) or x.count_nonzero() < reading.SPARSE_BELOW * x.numel()
        self.row_sums_to_one.fill_(bool(few and (values >= 0).all()))
        if not self.row_sums_to_one:
            self.linear.adapt(x)
        if self.edge_linear is not None:
            self.edge_linear.adapt(edge_means)

    def messages(self, x: Tensor | SparseRows, edge_means: Tensor | None) -> Tensor:
        sums = x.abs().sum(-1) if isinstance(x, Tensor) else x.pattern.row_sums(x.values.abs())
        sums = sums.where(self.row_sums_to_one & (sums > 0), 1)
        own = self.linear(
            x / sums[:, None]
            if isinstance(x, Tensor)
            else SparseRows(x.pattern, x.values / sums[x.pattern.row])
        )
        return own if self.edge_linear is None else own + self.edge_linear(edge_means)

    def gather(self, messages: Tensor, links: SparseRows) -> Tensor:
        state = links.pattern.times(links.values, messages) + self.bias
        if kernels.pays(state, state.numel()):
            return kernels.PReLU.apply(state, self.activation.weight)
        return self.activation(state)


class DGIGuide(Program):
    """Encodes the graph as ``z``, and a corruption of it as ``z_corrupted``.

    Given a ``deviation`` layer both are Gaussian, each at half weight in the rate ``patches``.
    """

    like: Tensor

    def __init__(
        self,
        prepare: PatchPreparation,
        encoder: nn.Module,
        corruption: Corruption | None,
        deviation: nn.Module | None,
    ) -> None:
        super().__init__()
        self.prepare, self.encoder, self.corruption, self.deviation = prepare, encoder, corruption, deviation
        self.register_buffer("like", torch.zeros(()), persistent=False)

    def forward(self, data: Any) -> None:
        graph = self.prepare(data, self.like)
        if graph.nodes < 2:
            raise ValueError("a graph or batch needs at least 2 nodes, so that shuffling makes a negative")
        both, stochastic = self._both(graph), self.deviation is not None
        with (
            pyro.plate("nodes", graph.nodes, dim=-1),
            pyro.poutine.mask(mask=stochastic),
            pyro.poutine.scale(scale=0.5),
        ):
            for name, patches in zip(("z", "z_corrupted"), both, strict=True):
                pyro.sample(name, self.law(patches), infer={"rate": "patches", "hidden": name != "z"})

    def law(self, patches: Tensor) -> TorchDistribution:
        """Return each node's posterior, which is a point unless the patches are Gaussian."""
        if self.deviation is None:
            return Delta(patches, event_dim=1, validate_args=False)
        return gaussian_code(patches, self.deviation(patches))

    def patches(self, graph: Patches) -> Tensor:
        """Return the clean patches, or their means."""
        if isinstance(self.encoder, GCNEncoder):
            return self.encoder.gather(self.encoder.messages(graph.x, graph.edge_means), graph.links)
        return graph.kept(self.encoder(graph.x, graph.edge_index, **graph.edge_values()))

    def _both(self, graph: Patches) -> list[Tensor]:
        encoder, x = self.encoder, graph.x
        count = len(graph.links.pattern.column_starts)
        order = torch.randperm(count, device=self.like.device)
        if isinstance(encoder, GCNEncoder) and self.corruption is None:
            messages = encoder.messages(x, graph.edge_means)
            return [encoder.gather(each, graph.links) for each in (messages, messages.index_select(0, order))]
        assert isinstance(x, Tensor)
        x, edges = (
            (x[order], graph.edge_index)
            if self.corruption is None
            else self.corruption(x.clone(), graph.edge_index)
        )
        if len(x) != count:
            raise ValueError(f"the corruption must keep the graph's {count} nodes, not return {len(x)}")
        same = edges is graph.edge_index
        if not same and graph.edge_values():
            raise ValueError(
                "a corruption that changes the edges cannot be used with edge_weight or edge_attr"
            )
        if not isinstance(encoder, GCNEncoder):
            return [self.patches(graph), graph.kept(encoder(x, edges, **graph.edge_values()))]
        links = (
            graph.links if same else normalised(edges.cpu().numpy(), None, len(x), x.dtype)[0].to(x.device)
        )
        corrupted = encoder.gather(encoder.messages(x, graph.edge_means), links)
        return [self.patches(graph), corrupted if same else graph.kept(corrupted)]
