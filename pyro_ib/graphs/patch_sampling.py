"""Minibatches of one large graph for DGI. The graph is prepared once, whole, and stays on the CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_ib.graphs.patches import PreparedGraph
from pyro_ib.graphs.sampling import Sampler
from pyro_ib.nn.sparse import Pattern, SparseRows


class PatchSampler(Sampler):
    """Every node is a seed, and a graph's summary is taken over its seeds in the batch."""

    graph: PreparedGraph

    def __init__(self, graph: PreparedGraph, fanout: Sequence[int | None]) -> None:
        super().__init__(graph, [graph.links.pattern], fanout)
        self.seeds = torch.arange(graph.nodes, device="cpu")

    def batch(self, seeds: Tensor) -> PreparedGraph:
        graph, links = self.graph, self.links[0]
        nodes, (entries,) = self._around(seeds)

        # The library's encoder reads the links into the seeds.
        targets, seed_entries = links.entries(seeds)
        sources = self.places[links.pattern.column[seed_entries]]
        pattern = Pattern.of_sorted(targets, sources, len(seeds), len(nodes))

        # A user's encoder reads all the edges that were drawn.
        entries = entries[graph.origin[entries] >= 0]
        edges = graph.origin[entries]
        batch, members = self._members(seeds)
        return PreparedGraph(
            nodes=len(seeds),
            x=self._features(nodes),
            edge_index=self.places[torch.stack([links.pattern.column[entries], links.pattern.row[entries]])],
            links=SparseRows(pattern, graph.links.values[seed_entries]),
            batch=batch,
            members=members,
            edge_weight=_picked(graph.edge_weight, edges),
            edge_attr=_picked(graph.edge_attr, edges),
            origin=graph.origin[seed_entries],
            edge_means=_picked(graph.edge_means, nodes),
            own=self.places[seeds],
        )

    def _members(self, seeds: Tensor) -> tuple[Tensor, Pattern]:
        """Return each seed's graph, numbered afresh, and each graph's seeds."""
        graphs, batch = self.graph.batch[seeds].unique(return_inverse=True)
        ordered, order = batch.sort(stable=True)
        return batch, Pattern.of_sorted(ordered, order, len(graphs), len(seeds))


class LayerSampler(PatchSampler):
    """For the mean-pooling encoders. Each layer, from the last, draws the neighbours of the nodes it needs.

    So here the first ``fanout`` is that of the seeds themselves. A mean is taken over what was drawn.
    """

    def __init__(self, graph: PreparedGraph, fanout: Sequence[int | None], depth: int) -> None:
        super().__init__(graph, fanout)
        if len(fanout) != depth:
            raise ValueError(
                f"fanout needs a number for each of the encoder's {depth} layers, not {fanout!r}"
            )

    def batch(self, seeds: Tensor) -> PreparedGraph:
        graph, links = self.graph, self.links[0]
        nodes = seeds
        layers: list[SparseRows] = []
        for most in self.fanout:
            targets, entries = links.entries(nodes, most)
            sources = links.pattern.column[entries]
            reached, target_count = sources.unique(), len(nodes)
            nodes = torch.cat([nodes, reached[~torch.isin(reached, nodes)]])
            self.places[nodes] = torch.arange(len(nodes), device="cpu")
            pattern = Pattern.of_sorted(targets, self.places[sources], target_count, len(nodes))
            weights = graph.links.values[entries]
            layers.insert(0, SparseRows(pattern, weights / pattern.row_sums(weights)[targets]))

        batch, members = self._members(seeds)
        return PreparedGraph(
            nodes=len(seeds),
            x=self._features(nodes),
            edge_index=graph.edge_index[:, :0],  # These encoders read the links alone.
            links=layers[-1],
            batch=batch,
            members=members,
            edge_weight=None,
            edge_attr=None,
            origin=graph.origin[:0],
            edge_means=_picked(graph.edge_means, nodes),
            outer=tuple(layers[:-1]),
        )


def _picked(values: Tensor | None, places: Tensor) -> Tensor | None:
    return None if values is None else values[places]
