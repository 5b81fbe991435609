r"""The guide of Deep Graph Infomax: each node's patch, in the graph and in a corrupted copy of it.

.. math:: z \sim q(z \mid h), \; h = E(X, A), \qquad
          \tilde z \sim q(z \mid \tilde h), \; \tilde h = E(\tilde X, A).

By default the encoder E is one GCN layer, :math:`\tilde X` is X with its rows shuffled afresh at each step,
and q is a point at h. For Gaussian patches, q is a Normal around h, and each of the two sites has the weight
½ in the rate ``patches``.
"""

from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta, TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.graphs.patch_encoders import PatchEncoder
from pyro_ib.graphs.patches import Corruption, PatchPreparation, PreparedGraph

FIRST_NOISE = 0.1
"""The standard deviation of a Gaussian patch before training, as a share of the size of its entries."""


class DGIGuide(Program):
    """Encodes the graph as ``z``, and a corruption of it as ``z_corrupted``.

    Args:
        prepare: Checks a user's graph, and puts it on the device.
        encoder: One of the library's, or a user's module of ``(x, edge_index)``.
        corruption: A user's replacement for the shuffle.
        head: Maps h to the Normal around it. Without it, patches are points and their sites are masked.
        other_graph_dropout: If given, a node's corrupted patch is that of a random node in another graph of
            the batch, encoded under this dropout of the features.
    """

    like: Tensor
    """Follows the module's device and dtype."""

    def __init__(
        self,
        prepare: PatchPreparation,
        encoder: nn.Module,
        corruption: Corruption | None,
        head: nn.Module | None,
        other_graph_dropout: float | None = None,
    ) -> None:
        super().__init__()
        self.prepare = prepare
        self.encoder = encoder
        self.corruption = corruption
        self.head = head
        self.other_graph_dropout = other_graph_dropout
        self.register_buffer("like", torch.zeros((), device=torch.get_default_device()), persistent=False)

    def forward(self, data: Any) -> None:
        graph = self.prepare(data, self.like)
        if graph.nodes < 2:
            raise ValueError("a graph or batch needs at least 2 nodes, so that shuffling makes a negative")
        h, h_corrupted = self._clean_and_corrupted(graph)
        gaussian = self.head is not None
        with pyro.plate("nodes", graph.nodes, dim=-1), poutine.mask(mask=gaussian), poutine.scale(scale=0.5):
            pyro.sample("z", self.posterior(h), infer={"rate": "patches"})
            # Hidden: it counts in the loss, but is left out of what is exported.
            pyro.sample("z_corrupted", self.posterior(h_corrupted), infer={"rate": "patches", "hidden": True})

    def posterior(self, h: Tensor) -> TorchDistribution:
        """Return q(z | h) for each node."""
        if self.head is None:
            return Delta(h, event_dim=1, validate_args=False)
        return self.head(h)

    def patches(self, graph: PreparedGraph) -> Tensor:
        """Return h = E(X, A), [nodes, latent]."""
        if isinstance(self.encoder, PatchEncoder):
            return self.encoder(graph)
        return graph.own_rows(self.encoder(graph.x, graph.edge_index, **graph.edge_values()))

    def _clean_and_corrupted(self, graph: PreparedGraph) -> tuple[Tensor, Tensor]:
        if self.corruption is not None:
            return self.patches(graph), self.patches(graph.corrupted(self.corruption))
        if self.other_graph_dropout is not None and graph.graphs > 1:
            dropped = self.encoder(graph, self.other_graph_dropout)
            return self.patches(graph), dropped.index_select(0, graph.nodes_of_other_graphs())

        order = torch.randperm(graph.sources, device=self.like.device)
        if isinstance(self.encoder, PatchEncoder):  # It maps the features only once for both.
            return self.encoder.clean_and_shuffled(graph, order)
        return self.patches(graph), self.patches(graph.shuffled(order))


class GaussianHead(nn.Linear):
    """A diagonal Normal around h, with the standard deviations softplus(Wh + b − 2)."""

    def __init__(self, latent: int) -> None:
        super().__init__(latent, latent)

    def forward(self, h: Tensor) -> TorchDistribution:
        return diagonal_normal(h, nn.functional.softplus(super().forward(h) - 2) + 1e-5)

    @torch.no_grad()
    def adapt(self, h: Tensor) -> None:
        """Start the noise well under the size of the untrained patches, which it would otherwise drown."""
        scale = FIRST_NOISE * h.square().mean().sqrt().clamp(1e-4, 1)
        self.bias.fill_(2 + scale.expm1().log())
