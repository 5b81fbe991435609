"""``SubgraphIB`` as a PyG ``Explainer``."""

from typing import Any

from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.explain import Explainer, Explanation
from torch_geometric.explain.algorithm import ExplainerAlgorithm
from torch_geometric.nn import MessagePassing

from pyro_ib.core.sites import base
from pyro_ib.models.likelihoods import MultiLabelLikelihood
from pyro_ib.nn.subgraph import Kept, peaks
from pyro_ib.utils.modules import evaluated


class _Socket(MessagePassing):
    """PyG leaves its edge mask on every ``MessagePassing`` that it finds in a model."""


class Reader(nn.Module):
    """Predicts from the part of a graph that PyG's mask keeps, or from all of it, at the code's mean."""

    def __init__(self, pair: Any) -> None:
        super().__init__()
        self.socket = _Socket()
        # The pair is no submodule, so that PyG neither masks a user's own layers nor changes their mode.
        vars(self)["pair"] = pair

    def forward(self, x: Tensor, edge_index: Tensor, **parts: Any) -> Tensor:
        pair: Any = self.pair
        graphs = pair.prepare(Data(x, edge_index, **parts))[0].to(pair.device)
        edges = self.socket._edge_mask if self.socket.explain else graphs.x.new_ones(edge_index.shape[1])
        edges = edges.sigmoid() if self.socket.explain and self.socket._apply_sigmoid else edges
        ends = graphs.edge_index.flatten()
        lone = ends.bincount(minlength=len(graphs.x)) == 0
        with evaluated(pair), pair.running():
            code = pair.guide.code(graphs, Kept(peaks(edges.repeat(2), ends, len(lone)) + lone, edges))
            law = base(pair.model.likelihood(code.mean))
        return law.probs if hasattr(law, "probs") else law.mean


class _Posterior(ExplainerAlgorithm):
    def forward(
        self, model: Any, x: Tensor, edge_index: Tensor, *, target: Any, index: Any = None, **parts: Any
    ) -> Any:
        kept = model.pair._chances(Data(x, edge_index, **parts))
        return Explanation(edge_mask=kept.edges, node_probability=kept.nodes)

    def supports(self) -> bool:
        return True


def explainer(pair: Any, **options: Any) -> Explainer:
    """Return the explainer of ``SubgraphIB.as_explainer``."""
    likelihood = pair.model.likelihood
    if isinstance(likelihood, MultiLabelLikelihood):
        raise ValueError("PyG's Explainer takes one class or number for each graph; use edge_probabilities")
    mode, kind = ("multiclass_classification", "probs") if likelihood.classes else ("regression", "raw")
    settings = {"explanation_type": "model", "edge_mask_type": "object", **options}
    config = {"mode": mode, "task_level": "graph", "return_type": kind}
    return Explainer(Reader(pair), _Posterior(), model_config=config, **settings)
