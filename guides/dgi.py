"""The encoder side of Deep Graph Infomax."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyro
import torch
from pyro.distributions import Delta, TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.graphs.patch_encoders import PatchEncoder
from pyro_ib.graphs.patches import Patches, PatchPreparation, normalised
from pyro_ib.guides.encoders import gaussian_code
from pyro_ib.nn.spherical import SphericalHead

Corruption = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class DGIGuide(Program):
    """Encodes the graph as ``z``, and a corruption of it as ``z_corrupted``.

    Given a ``deviation`` layer both are Gaussian, each at half weight in the rate ``patches``. Given
    ``stranger_dropout``, a node's corrupted patch is one of another graph of the batch, under that dropout.
    """

    like: Tensor

    def __init__(
        self,
        prepare: PatchPreparation,
        encoder: nn.Module,
        corruption: Corruption | None,
        deviation: nn.Module | None,
        stranger_dropout: float | None = None,
    ) -> None:
        super().__init__()
        self.prepare, self.encoder, self.corruption, self.deviation = prepare, encoder, corruption, deviation
        self.stranger_dropout = stranger_dropout
        self.register_buffer("like", torch.zeros((), device=torch.get_default_device()), persistent=False)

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
        if isinstance(self.deviation, SphericalHead):
            return self.deviation(patches)
        return gaussian_code(patches, self.deviation(patches))

    def patches(self, graph: Patches) -> Tensor:
        """Return the clean patches, or their means."""
        if isinstance(self.encoder, PatchEncoder):
            return self.encoder.gather(self.encoder.messages(graph.x, graph.edge_means), graph)
        return graph.kept(self.encoder(graph.x, graph.edge_index, **graph.edge_values()))

    def _both(self, graph: Patches) -> list[Tensor]:
        encoder, x = self.encoder, graph.x
        if isinstance(encoder, PatchEncoder) and self.stranger_dropout is not None and graph.graphs > 1:
            dropped = encoder.gather(encoder.messages(x, graph.edge_means, self.stranger_dropout), graph)
            return [self.patches(graph), dropped.index_select(0, graph.strangers())]
        count = len(x if isinstance(x, Tensor) else x.pattern.row_starts)
        order = torch.randperm(count, device=self.like.device)
        if isinstance(encoder, PatchEncoder) and self.corruption is None:
            return encoder.clean_and_shuffled(graph, order)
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
        if not isinstance(encoder, PatchEncoder):
            return [self.patches(graph), graph.kept(encoder(x, edges, **graph.edge_values()))]
        links = (
            graph.links if same else normalised(edges.cpu().numpy(), None, len(x), x.dtype)[0].to(x.device)
        )
        corrupted = encoder.gather(encoder.messages(x, graph.edge_means), replace(graph, links=links))
        return [self.patches(graph), corrupted if same else graph.kept(corrupted)]
