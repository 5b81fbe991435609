"""The networks of ``SubgraphIB``. Each reads a batch twice: whole, for the gate, and then masked."""

import copy
import inspect
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from pyro_ib.nn.scaling import Standardize
from pyro_ib.nn.widths import ZerosAsIndices
from pyro_ib.utils.modules import evaluated

REMOVED_BELOW = 0.1
"""A user's network does not see what a relaxed draw keeps less of than this."""
SUM_DIVISOR = 10
"""Brings a sum over the nodes of a small graph to about the size of their maximum."""
INITIAL_LOGIT = 2.0
"""Nearly everything is kept at first, so that there is a prediction to be explained."""


class Groups(Protocol):
    """The nodes or the bonds of a batch, grouped by graph."""

    @property
    def graph(self) -> Tensor: ...

    def mean(self, values: Tensor) -> Tensor: ...

    def broadcast(self, values: Tensor) -> Tensor: ...


class Batch(Protocol):
    """Graphs laid end to end."""

    @property
    def x(self) -> Tensor: ...

    @property
    def edge_index(self) -> Tensor: ...

    @property
    def edge_attr(self) -> Tensor | None: ...

    @property
    def edge_weight(self) -> Tensor | None: ...

    @property
    def nodes(self) -> Groups: ...


class NodeStates(Protocol):
    """What a network returns for a batch. Both methods give the nodes' states, [nodes, width]."""

    def whole(self) -> Tensor:
        """Pass messages along every edge."""

    def masked(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """Pass messages along the kept edges alone. States are not negative, and 0 for a dropped node."""


class GINLayer(nn.Module):
    """A GIN layer with edge features. Whole and masked graphs share its weights, but not its statistics."""

    def __init__(self, width: int, edge_features: int) -> None:
        super().__init__()
        self.edge = nn.Linear(edge_features, width) if edge_features else None
        self.first = nn.Linear(width, width, bias=False)
        self.second = nn.Linear(width, width)
        masked_norm, whole_norm = nn.BatchNorm1d(width), nn.BatchNorm1d(width)
        whole_norm.weight, whole_norm.bias = masked_norm.weight, masked_norm.bias
        self.norms = nn.ModuleList([masked_norm, whole_norm])

    def forward(self, state: Tensor, targets: Tensor, messages: Tensor, whole: bool) -> Tensor:
        norm = self.norms[1 if whole else 0]
        received = state.index_add(0, targets, messages)
        hidden = norm(self.first(received)).relu_()
        return self.second(hidden).relu_()


class GIN(nn.Module):
    """A graph isomorphism network. Messages are summed, so an edge of weight 0 is exactly no edge."""

    def __init__(self, in_features: int, edge_features: int, width: int, depth: int) -> None:
        super().__init__()
        self.width = width
        self.unit = Standardize([in_features])
        self.edge_unit = Standardize([edge_features]) if edge_features else None
        self.embed = nn.Linear(in_features, width)
        self.layers = nn.ModuleList(GINLayer(width, edge_features) for _ in range(depth))

    def adapt(self, graphs: Batch) -> None:
        """Read the features' scales off the training graphs. Those between -1 and 1 stay as they are."""
        _adapt(self.unit, graphs.x)
        if self.edge_unit is not None and graphs.edge_attr is not None:
            _adapt(self.edge_unit, graphs.edge_attr)

    def forward(self, graphs: Batch) -> NodeStates:
        return _GINStates(self, graphs)


class _GINStates:
    """Holds what the two readings share, since no mask changes it: the embeddings and the first messages."""

    def __init__(self, network: GIN, graphs: Batch) -> None:
        self.layers = [layer for layer in network.layers if isinstance(layer, GINLayer)]
        self.sources, self.targets = graphs.edge_index
        self.edge_weight = graphs.edge_weight
        self.embedded = network.embed(network.unit(graphs.x))
        edge_attr = None if network.edge_unit is None else network.edge_unit(graphs.edge_attr)
        self.edge_terms = [None if layer.edge is None else layer.edge(edge_attr) for layer in self.layers]
        self.first_messages = self._messages(self.embedded, 0)

    def whole(self) -> Tensor:
        return self._propagated(self.edge_weight, whole=True)

    def masked(self, nodes: Tensor, edges: Tensor) -> Tensor:
        weights = edges if self.edge_weight is None else edges * self.edge_weight
        return self._propagated(weights, whole=False) * nodes[:, None]

    def _propagated(self, weights: Tensor | None, whole: bool) -> Tensor:
        state = self.embedded
        for depth, layer in enumerate(self.layers):
            messages = self._messages(state, depth) if depth else self.first_messages
            if weights is not None:
                messages = messages * weights[:, None]
            state = layer(state, self.targets, messages, whole)
        return state

    def _messages(self, state: Tensor, depth: int) -> Tensor:
        sent = state.index_select(0, self.sources)
        edge_term = self.edge_terms[depth]
        return sent if edge_term is None else sent.add_(edge_term).relu_()


class OwnNetwork(nn.Module):
    """A user's PyG network, which reads masked graphs, and a copy of it, which reads whole ones for the gate.

    It is called once on a graph of three blank nodes, to learn its width.
    """

    def __init__(self, network: nn.Module, in_features: int, edge_features: int) -> None:
        super().__init__()
        self.for_code = network
        self.takes = {"edge_attr", "edge_weight", "batch"} & {*inspect.signature(network.forward).parameters}
        if edge_features and "edge_attr" not in self.takes:
            raise ValueError(f"edge_features={edge_features}, but the network's forward takes no edge_attr")
        self.width = self._output_width(in_features, edge_features)
        self.for_gate = copy.deepcopy(network)

    def _output_width(self, in_features: int, edge_features: int) -> int:
        like = next(self.for_code.parameters(), torch.empty(0))
        edge_index = torch.tensor([[0, 1], [1, 0]], device=like.device)
        edge_attr = like.new_zeros(2, edge_features) if edge_features else None
        blank = _Arguments(
            like.new_zeros(3, in_features), edge_index, edge_attr, None, edge_index.new_zeros(3)
        )
        try:
            with evaluated(self.for_code), torch.no_grad(), ZerosAsIndices():
                state = self.call(self.for_code, blank)
        except (RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"the network cannot take nodes of {in_features} features: {reason}") from error
        if state.ndim != 2 or len(state) != 3:
            raise ValueError("the network must return a row of features for each node; leave its pooling out")
        return state.shape[1]

    def adapt(self, graphs: Batch) -> None:
        """It gets its features unscaled."""

    def forward(self, graphs: Batch) -> NodeStates:
        return _OwnStates(self, graphs)

    def call(self, network: nn.Module, given: "_Arguments") -> Tensor:
        """Call one of the two copies with the arguments that its ``forward`` names."""
        if given.edge_weight is not None and "edge_weight" not in self.takes:
            raise ValueError("the graphs have an edge_weight, but the network's forward takes none")
        optional = {name: getattr(given, name) for name in self.takes if getattr(given, name) is not None}
        return network(given.x, given.edge_index, **optional)


class _Arguments(NamedTuple):
    x: Tensor
    edge_index: Tensor
    edge_attr: Tensor | None
    edge_weight: Tensor | None
    batch: Tensor

    def within(self, nodes: Tensor, edges: Tensor) -> "_Arguments":
        """Return the graph of the nodes and edges that two boolean masks select."""
        new_numbers = nodes.cumsum(0) - 1
        return _Arguments(
            self.x[nodes],
            new_numbers[self.edge_index[:, edges]],
            None if self.edge_attr is None else self.edge_attr[edges],
            None if self.edge_weight is None else self.edge_weight[edges],
            self.batch[nodes],
        )


class _OwnStates:
    """What is dropped is taken out of the graph, since a mask would leave it in degrees and attention."""

    def __init__(self, network: OwnNetwork, graphs: Batch) -> None:
        self.network = network
        self.given = _Arguments(
            graphs.x, graphs.edge_index, graphs.edge_attr, graphs.edge_weight, graphs.nodes.graph
        )

    def whole(self) -> Tensor:
        return self.network.call(self.network.for_gate, self.given)

    def masked(self, nodes: Tensor, edges: Tensor) -> Tensor:
        from torch_geometric.explain.algorithm.utils import clear_masks, set_masks  # Slow to import.

        present_nodes, present_edges = nodes > REMOVED_BELOW, edges > REMOVED_BELOW
        state = nodes.new_zeros(len(nodes), self.network.width)
        if not present_nodes.any():
            return state
        subgraph = self.given.within(present_nodes, present_edges)
        module = self.network.for_code
        try:
            if edges.requires_grad:  # PyG's mask on the messages carries the gradient to the gate.
                set_masks(module, edges[present_edges], subgraph.edge_index, apply_sigmoid=False)
            output = self.network.call(module, subgraph)
        finally:
            clear_masks(module)
        return state.index_put((present_nodes,), nn.functional.softplus(output, 4)) * nodes[:, None]


class LinearTerm(nn.Module):
    """What each kept node adds to the code by its own features, whatever its neighbours. It starts at 0."""

    def __init__(self, in_features: int, latent: int) -> None:
        super().__init__()
        self.unit = Standardize([in_features])
        self.weight = nn.Parameter(torch.zeros(latent, in_features + 1))

    def adapt(self, graphs: Batch) -> None:
        _adapt(self.unit, graphs.x)

    def features(self, x: Tensor) -> Tensor:
        """Return the scaled features and a column of ones, whose sum counts the nodes."""
        return nn.functional.pad(self.unit(x), (0, 1), value=1.0)

    def forward(self, x: Tensor, kept: Tensor) -> Tensor:
        return nn.functional.linear(self.features(x), self.weight) * kept[:, None] / SUM_DIVISOR


class Gate(nn.Module):
    """Gives each node or bond the log-odds of being kept, from how it differs from the rest of its graph."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width, bias=False)
        self.second = nn.Linear(width, 1)

    def forward(self, state: Tensor, parts: Groups) -> Tensor:
        hidden = self.first(state)
        centred = hidden - parts.broadcast(parts.mean(hidden))
        variance = parts.mean(centred * centred)
        normalised = centred * parts.broadcast((variance + 1e-3).rsqrt())
        return self.second(normalised.relu()).squeeze(-1) + INITIAL_LOGIT


def _adapt(unit: Standardize, features: Tensor) -> None:
    if len(features) and not _in_unit_range(features):
        unit.adapt(features)


def _in_unit_range(features: Tensor) -> bool:
    """Indicators and shares are such. Dividing by their spread would let the rare ones drown the others."""
    return bool(0.1 < features.abs().max() <= 1)
