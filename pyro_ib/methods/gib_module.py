"""A fitted Graph IB as the kind of module that PyG's attacks and explainers take."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing


class EdgeMask(MessagePassing):
    """Explainers mask the messages of such layers. Here those are the edges' weights, left unsummed."""

    def forward(self, edge_index: Tensor, weights: Tensor, nodes: int) -> Tensor:
        return self.propagate(edge_index, weights=weights[:, None], size=(nodes, nodes))[:, 0]

    def message(self, weights: Tensor) -> Tensor:
        return weights

    def aggregate(self, inputs: Tensor) -> Tensor:
        return inputs


class GIBModule(nn.Module):
    """Takes a graph's tensors, and returns what ``predict`` gives for them, with gradients."""

    def __init__(self, pair: nn.Module, predict: Callable[[Data], Tensor]) -> None:
        super().__init__()
        self.pair = pair
        self._predict = predict
        self.mask = EdgeMask()
        self.training = pair.training

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        """Return log-probabilities, [nodes, classes], or means. Without features, ``x`` is [nodes, 0]."""
        if self.mask.explain:
            if edge_weight is None:
                edge_weight = torch.ones(edge_index.shape[1], device=edge_index.device)
            edge_weight = self.mask(edge_index, edge_weight, len(x))
        return self._predict(Data(x, edge_index, edge_attr, edge_weight=edge_weight, batch=batch))
