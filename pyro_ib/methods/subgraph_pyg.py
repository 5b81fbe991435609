"""``SubgraphIB`` for PyG's tools: as a module that takes tensors, and as an ``Explainer``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.explain import Explainer, Explanation
from torch_geometric.explain.algorithm import ExplainerAlgorithm
from torch_geometric.nn import MessagePassing

from pyro_ib.core.pair import Pair
from pyro_ib.graphs.collection import Subgraph, positive_max
from pyro_ib.methods.subgraph_contributions import expected_target
from pyro_ib.models.likelihoods import MultiLabelLikelihood
from pyro_ib.utils.modules import evaluated


class GraphPredictor(nn.Module):
    """The module of ``SubgraphIB.as_module``."""

    def __init__(self, pair: Pair, predictor: nn.Module) -> None:
        super().__init__()
        self.predictor = predictor
        self.inputs_for = pair.inputs_for
        self.training = False

    def forward(
        self,
        x: Any,
        edge_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        """Return log-probabilities or means. Without ``edge_index``, ``x`` is the graphs themselves."""
        if edge_index is not None:
            x = Data(x, edge_index, edge_attr, edge_weight=edge_weight, batch=batch)
        return self.predictor(*self.inputs_for(x))


class _MaskReader(MessagePassing):
    """PyG applies its edge mask to the messages of every ``MessagePassing`` in a model. These are all 1."""

    def forward(self, edge_index: Tensor, ones: Tensor, nodes: int) -> Tensor:
        return self.propagate(edge_index, ones=ones[:, None], size=(nodes, nodes))[:, 0]

    def message(self, ones: Tensor) -> Tensor:
        return ones

    def aggregate(self, inputs: Tensor) -> Tensor:
        return inputs


class MaskedPredictor(nn.Module):
    """Predicts from the part of a graph that PyG's mask keeps, or from all of it, at the code's mean."""

    pair: Pair

    def __init__(self, pair: Pair) -> None:
        super().__init__()
        self.edge_mask = _MaskReader()
        # The pair is no submodule, so that PyG neither masks a user's own layers nor changes their mode.
        vars(self)["pair"] = pair

    def forward(self, x: Tensor, edge_index: Tensor, **attributes: Tensor) -> Tensor:
        pair, guide = self.pair, self.pair.guide
        (graphs,) = pair.on_device(pair.inputs_for(Data(x, edge_index, **attributes)))
        node_count = len(graphs.x)
        ones = torch.ones(edge_index.shape[1], dtype=pair.dtype, device=pair.device)
        edges = self.edge_mask(graphs.edge_index, ones, node_count)

        ends = graphs.edge_index.flatten()
        isolated = ends.bincount(minlength=node_count) == 0
        nodes = positive_max(edges.repeat(2), ends, node_count) + isolated
        with evaluated(pair), pair.running():
            code = guide.code_given(graphs, guide.network(graphs), Subgraph(nodes, edges))
            return expected_target(pair.model.likelihood, code.mean)


class _Posterior(ExplainerAlgorithm):
    """Explains a graph by the probabilities with which the guide keeps its edges and nodes."""

    def __init__(self, edges: Callable[[Data], Tensor], nodes: Callable[[Data], Tensor]) -> None:
        super().__init__()
        self.edges = edges
        self.nodes = nodes

    def forward(
        self,
        model: nn.Module,
        x: Tensor,
        edge_index: Tensor,
        *,
        target: Any,
        index: Any = None,
        **others: Any,
    ) -> Explanation:
        graph = Data(x, edge_index, **others)
        return Explanation(edge_mask=self.edges(graph), node_probability=self.nodes(graph))

    def supports(self) -> bool:
        return True


def explainer(
    pair: Pair, edges: Callable[[Data], Tensor], nodes: Callable[[Data], Tensor], **options: Any
) -> Explainer:
    """Return the explainer of ``SubgraphIB.as_explainer``, given what computes its probabilities."""
    likelihood = pair.model.likelihood
    if isinstance(likelihood, MultiLabelLikelihood):
        raise ValueError("PyG's Explainer takes one class or number for each graph; use edge_probabilities")
    if likelihood.classes:
        config = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "probs"}
    else:
        config = {"mode": "regression", "task_level": "graph", "return_type": "raw"}
    settings = {"explanation_type": "model", "edge_mask_type": "object", **options}
    return Explainer(MaskedPredictor(pair), _Posterior(edges, nodes), model_config=config, **settings)
