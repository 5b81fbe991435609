"""What the default GIB reads off a whole graph, even when it is given a minibatch of it."""

from torch import Tensor, nn

from pyro_ib.graphs import reading
from pyro_ib.graphs.candidates import WeightedGraph
from pyro_ib.graphs.nearest import COMPONENTS, leading_directions, unit_rows
from pyro_ib.graphs.node_encoder import NodeEncoder, NodeScaler
from pyro_ib.graphs.propagation import Propagation
from pyro_ib.nn.similarity import GraphSums, PrincipalComponents, similarities, unit
from pyro_ib.nn.sparse import SparseRows


def graph_means(rows: Tensor, graph: WeightedGraph) -> Tensor:
    """Return the mean of the rows of each graph in the batch, [graphs, width]."""
    return GraphSums.of(rows, graph.batch, graph.graphs).means()


def centred(rows: Tensor, graph: WeightedGraph) -> Tensor:
    """Take from each node's row the mean of its graph."""
    return rows - graph_means(rows, graph)[graph.batch]


def mean_codes(graph: WeightedGraph, encoder: NodeEncoder, weights: Tensor) -> Tensor:
    """Return, for each node, the mean code of its graph without dropout."""
    if graph.summary is not None:
        return graph.summary.mean_codes[graph.batch]
    return graph_means(encoder(graph, weights, dropout=False), graph)[graph.batch]


class FeatureEvidence(nn.Module):
    """The similarity of each candidate's ends, in the principal components of the features."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.components = PrincipalComponents(inputs, COMPONENTS)

    def adapt(self, scaled: Tensor | SparseRows) -> None:
        """Find the principal components of the training graph's scaled features."""
        self.components.adapt(scaled, leading_directions(unit_rows(reading.as_rows(scaled))))

    def projected(self, graph: WeightedGraph, scaler: NodeScaler) -> Tensor:
        """Return each node's components, less the mean of its graph."""
        return centred(self.components(scaler.scaled(graph.x)), graph)

    @staticmethod
    def directions(projected: Tensor, graph: WeightedGraph) -> Tensor:
        """Return rows of length 1, which pool a node's components with those of its similar nodes."""
        hop, own = graph.hops[0], unit(projected)
        return unit(centred(own + hop.times(hop.similar, own), graph))

    def forward(self, graph: WeightedGraph, scaler: NodeScaler, propagation: Propagation) -> list[Tensor]:
        """Return each hop's cosines. They are worked out again only when the graph or the scales change."""
        whole, device = graph.whole, self.components.basis.device

        def of_whole() -> list[Tensor]:
            moved = whole.to(device)
            directions = self.directions(self.projected(moved, scaler), moved)
            return similarities(directions, moved.hops, propagation.edge_weights(moved.hops[0]))

        inputs = [whole.x if isinstance(whole.x, Tensor) else whole.x.values, whole.hops[0].weight]
        if any(each.requires_grad for each in inputs):
            return of_whole()
        scales = [self.components.basis, scaler.scale, propagation.unit]
        cosines = reading.cached([*inputs, *scales], FeatureEvidence, of_whole)
        if graph.origin is None:
            return cosines
        return [each[:, kept.to(device)] for each, kept in zip(cosines, graph.origin.entries, strict=True)]
