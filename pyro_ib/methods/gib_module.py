"""A fitted Graph IB as the kind of module that PyG's attacks and explainers take."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import EdgeType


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

    def __init__(self, pair: nn.Module, predict: Callable[[Data | HeteroData], Tensor]) -> None:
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


class HeteroGIBModule(nn.Module):
    """The same for a ``HeteroData``, whose tensors come in dicts by type."""

    def __init__(self, pair: nn.Module, predict: Callable[[Data | HeteroData], Tensor]) -> None:
        super().__init__()
        self.pair = pair
        self._predict = predict
        self.training = pair.training

    def forward(
        self,
        x_dict: Mapping[str, Tensor],
        edge_index_dict: Mapping[EdgeType, Tensor],
        edge_weight_dict: Mapping[EdgeType, Tensor] | None = None,
        edge_attr_dict: Mapping[EdgeType, Tensor] | None = None,
    ) -> Tensor:
        """Return the rows of the labelled type. The ``x`` of a type without features is [nodes, 0]."""
        data = HeteroData()
        data.set_value_dict("x", x_dict)
        data.set_value_dict("edge_index", edge_index_dict)
        data.set_value_dict("edge_weight", edge_weight_dict or {})
        data.set_value_dict("edge_attr", edge_attr_dict or {})
        return self._predict(data)
