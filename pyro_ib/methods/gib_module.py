"""A fitted GIB as the kind of module that PyG's attacks and explainers take."""

from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing

from pyro_ib.core.sites import base
from pyro_ib.utils.modules import evaluated


class EdgeMask(MessagePassing):
    """Explainers mask the messages of such layers. Here those are the edges' weights, left unsummed."""

    def forward(self, edge_index: Tensor, weights: Tensor, nodes: int) -> Tensor:
        return self.propagate(edge_index, weights=weights[:, None], size=(nodes, nodes))[:, 0]

    def message(self, weights: Tensor) -> Tensor:
        return weights

    def aggregate(self, inputs: Tensor) -> Tensor:
        return inputs


class GIBModule(nn.Module):
    """One pass through the means of the draws, in evaluation mode."""

    def __init__(self, pair: Any) -> None:
        super().__init__()
        self.pair, self.mask = pair, EdgeMask()
        self.training = pair.training

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        """Return log-probabilities, [nodes, classes]. Without features, ``x`` has shape [nodes, 0]."""
        pair = self.pair
        if self.mask.explain:
            ones = torch.ones(edge_index.shape[1], device=edge_index.device)
            edge_weight = self.mask(edge_index, ones if edge_weight is None else edge_weight, len(x))
        data = Data(x, edge_index, edge_attr, edge_weight=edge_weight, batch=batch)
        with evaluated(pair), pyro.validation_enabled(False):
            law = base(pair._at_means(pair.model.plan.prepare.differentiable(data, pair.like))[0]["y"]["fn"])
        if isinstance(law, Categorical):
            return law.logits
        return nn.functional.logsigmoid(law.logits) if isinstance(law, Bernoulli) else law.mean
