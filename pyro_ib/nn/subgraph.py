"""Networks over small graphs. Each reads a whole graph for the gate, and then only what was kept of it."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyro_ib.nn.scaling import Standardize

FAINT = 0.1
"""A user's network does not see what a soft draw keeps less of than this."""


class Kept(NamedTuple):
    """How much of each node and edge is kept: 0 or 1, but for the soft draws of training."""

    nodes: Tensor
    edges: Tensor


def peaks(values: Tensor, index: Tensor, count: int) -> Tensor:
    """Return the greatest of 0 and the rows of ``values`` that ``index`` gives each of ``count`` places."""
    places = index.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    return values.new_zeros(count, *values.shape[1:]).scatter_reduce(0, places, values, "amax")


class _Layer(nn.Module):
    """A GIN layer with edge features. Whole graphs and subgraphs share weights, but not statistics."""

    def __init__(self, width: int, edge_features: int) -> None:
        super().__init__()
        self.edge = nn.Linear(edge_features, width) if edge_features else None
        self.first, self.second = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(2))
        self.norms[1].weight, self.norms[1].bias = self.norms[0].weight, self.norms[0].bias

    def messages(self, state: Tensor, edges: Tensor, bonds: Tensor | None) -> Tensor:
        """Return what each edge would carry, given its own features as ``edge`` maps them."""
        sent = state.index_select(0, edges[0])
        return sent if bonds is None else sent.add_(bonds).relu_()

    def forward(self, state: Tensor, edges: Tensor, messages: Tensor, whole: bool) -> Tensor:
        state = state.index_add(0, edges[1], messages)
        return self.second(self.norms[-whole](self.first(state)).relu_()).relu_()


class Start(NamedTuple):
    """What both readings of a graph have in common, since nothing that is dropped changes it."""

    state: Tensor
    bonds: list[Tensor | None]
    messages: Tensor


class SumNetwork(nn.Module):
    """Messages are summed, so an edge of weight 0 is exactly no edge."""

    def __init__(self, in_features: int, edge_features: int, width: int, depth: int) -> None:
        super().__init__()
        self.width, self.unit = width, Standardize([in_features])
        self.edge_unit = Standardize([edge_features]) if edge_features else None
        self.embed = nn.Linear(in_features, width)
        self.layers = nn.ModuleList(_Layer(width, edge_features) for _ in range(depth))

    def adapt(self, graphs: Any) -> None:
        for unit, values in ((self.unit, graphs.x), (self.edge_unit, graphs.edge_attr)):
            # Indicators and shares are in a sound unit as they are.
            if unit is not None and len(values) and not 0.1 < values.abs().max() <= 1:
                unit.adapt(values)

    def start(self, graphs: Any) -> Start:
        state = self.embed(self.unit(graphs.x))
        attr = self.edge_unit and self.edge_unit(graphs.edge_attr)
        layers: Any = self.layers
        bonds = [layer.edge and layer.edge(attr) for layer in layers]
        return Start(state, bonds, layers[0].messages(state, graphs.edge_index, bonds[0]))

    def forward(self, graphs: Any, kept: Kept | None = None, start: Start | None = None) -> Tensor:
        weight, edges = graphs.edge_weight, graphs.edge_index
        if kept is not None:
            weight = kept.edges if weight is None else kept.edges * weight
        state, bonds, messages = start or self.start(graphs)
        layer: Any
        for depth, layer in enumerate(self.layers):
            messages = layer.messages(state, edges, bonds[depth]) if depth else messages
            state = layer(
                state, edges, messages if weight is None else messages * weight[:, None], kept is None
            )
        return state


class OwnNetwork(nn.Module):
    """A user's PyG network, and a copy of it for the gate.

    What is dropped is taken out of the graph, since a mask would leave it in degrees and attention weights.
    """

    def __init__(self, network: nn.Module, in_features: int, edge_features: int) -> None:
        super().__init__()
        self.reader, like = network, next(network.parameters(), torch.empty(0))
        self.takes = {*inspect.signature(network.forward).parameters} & {"edge_attr", "edge_weight", "batch"}
        if edge_features and "edge_attr" not in self.takes:
            raise ValueError(f"edge_features={edge_features}, but the network's forward takes no edge_attr")
        edges = torch.tensor([[0, 1], [1, 0]], device=like.device)
        attr = like.new_zeros(2, edge_features) if edge_features else None
        modes = [(each, each.training) for each in network.modules()]
        try:
            with torch.no_grad():
                batch = edges.new_zeros(3)
                state = self._called(network.eval(), like.new_ones(3, in_features), edges, attr, None, batch)
        except (RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"the network cannot take nodes of {in_features} features: {reason}") from error
        finally:
            for each, mode in modes:
                each.training = mode
        if state.ndim != 2 or len(state) != 3:
            raise ValueError("the network must return a row of features for each node; leave its pooling out")
        self.width, self.surveyor = state.shape[1], copy.deepcopy(network)

    def adapt(self, graphs: Any) -> None:
        """It gets its features unscaled."""

    def start(self, graphs: Any) -> None:
        """Its two copies share nothing."""

    def forward(self, graphs: Any, kept: Kept | None = None, start: None = None) -> Tensor:
        from torch_geometric.explain.algorithm.utils import clear_masks, set_masks  # Slow to import.

        parts, batch = (graphs.edge_attr, graphs.edge_weight), graphs.nodes.row
        if kept is None:
            return self._called(self.surveyor, graphs.x, graphs.edge_index, *parts, batch)
        nodes, edges = kept.nodes > FAINT, kept.edges > FAINT
        state = graphs.x.new_zeros(len(nodes), self.width)
        if not nodes.any():
            return state
        index = (nodes.cumsum(0) - 1)[graphs.edge_index[:, edges]]
        attr, weight = (each if each is None else each[edges] for each in parts)
        try:
            if kept.edges.requires_grad:
                set_masks(self.reader, kept.edges[edges], index, apply_sigmoid=False)
            found = self._called(self.reader, graphs.x[nodes], index, attr, weight, batch[nodes])
        finally:
            clear_masks(self.reader)
        return state.index_put((nodes,), nn.functional.softplus(found, 4))

    def _called(
        self, network: nn.Module, x: Tensor, edges: Tensor, attr: Any, weight: Any, batch: Any
    ) -> Tensor:
        if weight is not None and "edge_weight" not in self.takes:
            raise ValueError("the graphs have an edge_weight, but the network's forward takes none")
        given = {"edge_attr": attr, "edge_weight": weight, "batch": batch}
        return network(x, edges, **{k: given[k] for k in self.takes if given[k] is not None})


class Gate(nn.Module):
    """Gives each node or bond the log-odds of being kept, from how it differs from the rest of its graph."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(inputs, width, bias=False), nn.Linear(width, 1)

    def forward(self, state: Tensor, members: Any) -> Tensor:
        def mean(values: Tensor) -> Tensor:
            sums = values.new_zeros(len(members.sizes), values.shape[1]).index_add(0, members.row, values)
            return sums / members.sizes[:, None]

        state = self.first(state)
        state = state - mean(state).index_select(0, members.row)
        state = state * (mean(state * state) + 1e-3).rsqrt().index_select(0, members.row)
        # Nearly everything is kept at first, so that there is a prediction to be explained.
        return self.second(state.relu()).T + 2
