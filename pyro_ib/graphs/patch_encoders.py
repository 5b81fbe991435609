"""The three encoders of the Deep Graph Infomax paper.

Each works in two steps. ``messages`` maps every node's own features, and ``gather`` passes the results along
the links. A shuffle of the nodes can then be applied to the messages, which need not be made twice.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from pyro_ib.graphs import reading
from pyro_ib.graphs.patches import PreparedGraph
from pyro_ib.nn.graph_layers import NodeLinear
from pyro_ib.nn.prelu import PReLU
from pyro_ib.nn.scaling import Standardize
from pyro_ib.nn.sparse import SparseRows, dropout
from pyro_ib.utils import checks

DEPTH = 3
"""The layers of a mean-pooling encoder."""
LARGEST_SHARE = 0.5
"""A column that holds more of the average row, such as a year beside words, is no count."""


class PatchEncoder(nn.Module, ABC):
    """A message is a linear map of a node's features, plus one of the mean features of its edges."""

    row_sums_to_one: Tensor

    def __init__(self, inputs: int, width: int, dropout: float, edge_features: int, blocks: int = 1) -> None:
        super().__init__()
        self.standardize = Standardize([inputs])
        self.linear = NodeLinear(inputs, blocks * width, dropout, blocks)
        self.activation = PReLU()
        self.register_buffer("row_sums_to_one", torch.tensor(False, device=self.linear.weight.device))
        self.edge_standardize = Standardize([edge_features])
        self.edge_linear = (
            NodeLinear(edge_features, blocks * width, dropout, blocks) if edge_features else None
        )

    def adapt(self, x: Tensor | SparseRows, edge_means: Tensor | None) -> None:
        """Take sparse counts as shares of their row, as the paper does, and standardise anything else."""
        self.row_sums_to_one.fill_(_are_counts(x))
        if not self.row_sums_to_one:
            self.standardize.adapt(x if isinstance(x, Tensor) else _as_torch(x))
            _give_unit_length(self.linear, self._scaled(x, 0.0))
        if self.edge_linear is not None and edge_means is not None:
            self.edge_standardize.adapt(edge_means)
            _give_unit_length(self.edge_linear, self.edge_standardize(edge_means))

    def forward(self, graph: PreparedGraph, dropped: float = 0.0) -> Tensor:
        """Return the patches of the graph's ``nodes``."""
        return self.gather(self.messages(graph.x, graph.edge_means, dropped), graph)

    def messages(self, x: Tensor | SparseRows, edge_means: Tensor | None, dropped: float = 0.0) -> Tensor:
        """Return what each node sends. ``dropped`` is a dropout of its features that evaluation keeps."""
        own = self.linear(self._scaled(x, dropped))
        return own if self.edge_linear is None else own + self.edge_linear(self.edge_standardize(edge_means))

    @abstractmethod
    def gather(self, messages: Tensor, graph: PreparedGraph) -> Tensor:
        """Return the patches, given what every node sends."""

    def clean_and_shuffled(self, graph: PreparedGraph, order: Tensor) -> tuple[Tensor, Tensor]:
        """Return the graph's patches, and those of the graph whose features are taken in ``order``."""
        messages = self.messages(graph.x, graph.edge_means)
        return self.gather(messages, graph), self.gather(messages.index_select(0, order), graph)

    def _scaled(self, x: Tensor | SparseRows, dropped: float) -> Tensor | SparseRows:
        """Whichever of the two scalings ``adapt`` did not choose changes nothing."""
        if isinstance(x, Tensor):
            x = self.standardize(x)
            return dropout(x / self._divisors(x.abs().sum(-1))[:, None], dropped)
        values = self.standardize.entries(x.values, x.pattern.column)
        divisors = self._divisors(x.pattern.row_sums(values.abs()))
        return SparseRows(x.pattern, dropout(values / divisors.index_select(0, x.pattern.row), dropped))

    def _divisors(self, row_sums: Tensor) -> Tensor:
        return row_sums.where(self.row_sums_to_one & (row_sums > 0), 1)


class GCNEncoder(PatchEncoder):
    """PReLU(ÂXW + b)."""

    def __init__(self, inputs: int, latent: int, dropout: float, edge_features: int) -> None:
        super().__init__(inputs, latent, dropout, edge_features)
        self.bias = nn.Parameter(self.linear.weight.new_zeros(latent))

    def gather(self, messages: Tensor, graph: PreparedGraph) -> Tensor:
        return self.activation(_spread(graph.links, messages) + self.bias)


class JoinedPooling(PatchEncoder):
    """Three layers PReLU(HΘ' ‖ MP(H)), where MP(H) is a linear map of the mean over a node's neighbourhood.

    Each of the two parts takes half of a layer's width.
    """

    def __init__(self, inputs: int, latent: int, dropout: float, edge_features: int) -> None:
        super().__init__(inputs, checks.count("latent", latent, least=2), dropout, edge_features)
        self.widths = [latent // 2, latent - latent // 2]
        self.own, self.pooled = (_maps(latent, width) for width in self.widths)
        self.activations = nn.ModuleList(PReLU() for _ in self.own)

    def gather(self, messages: Tensor, graph: PreparedGraph) -> Tensor:
        (first, *later), (kept, sent) = _layers(graph), messages.split(self.widths, -1)
        state = self.activation(torch.cat([_targets(first, kept), _spread(first, sent)], -1))
        for links, own, pooled, unit in zip(later, self.own, self.pooled, self.activations, strict=True):
            parts = [own(_targets(links, state)), pooled(_spread(links, state))]
            state = unit(torch.cat(parts, -1))
        return state


class SkipPooling(PatchEncoder):
    """Three layers PReLU(MP(·)). The first takes X, and each other XW plus the outputs of all before it."""

    def __init__(self, inputs: int, latent: int, dropout: float, edge_features: int) -> None:
        super().__init__(inputs, latent, dropout, edge_features, blocks=2)
        self.pooled = _maps(latent, latent)
        self.activations = nn.ModuleList(PReLU() for _ in self.pooled)

    def gather(self, messages: Tensor, graph: PreparedGraph) -> Tensor:
        (first, *later), (total, sent) = _layers(graph), messages.chunk(2, -1)
        state = self.activation(_spread(first, sent))
        for links, pooled, unit in zip(later, self.pooled, self.activations, strict=True):
            total = total[: len(state)] + state
            state = unit(pooled(_spread(links, total)))
        return state


def _as_torch(x: SparseRows) -> Tensor:
    pattern = x.pattern
    shape = len(pattern.row_starts), len(pattern.column_starts)
    indices = torch.stack([pattern.row, pattern.column])
    return torch.sparse_coo_tensor(indices, x.values, shape, device=x.values.device, check_invariants=False)


def _are_counts(x: Tensor | SparseRows) -> bool:
    """Whether the features are sparse and not negative, with no column that outweighs all the others."""
    if isinstance(x, Tensor) and x.count_nonzero() >= reading.SPARSE_BELOW * x.numel():
        return False
    matrix = (x.to_sparse() if isinstance(x, Tensor) else _as_torch(x)).cpu().coalesce()
    (row, column), values = matrix.indices(), matrix.values()
    if (values < 0).any():
        return False
    row_sums = values.new_zeros(len(matrix)).index_add(0, row, values)
    shares = values.new_zeros(matrix.shape[1]).index_add(0, column, (values / row_sums[row]).nan_to_num())
    return bool(shares.max() <= LARGEST_SHARE * len(matrix))


def _give_unit_length(layer: NodeLinear, x: Tensor | SparseRows) -> None:
    """Set the layer's gain, so that it sees rows with a mean length of 1."""
    lengths = x.norm(dim=1) if isinstance(x, Tensor) else x.pattern.row_sums(x.values.square()).sqrt()
    if lengths.any():
        layer.gain.fill_(1 / lengths.mean())


def _maps(inputs: int, outputs: int) -> nn.ModuleList:
    return nn.ModuleList(NodeLinear(inputs, outputs, 0.0) for _ in range(DEPTH - 1))


def _layers(graph: PreparedGraph) -> list[SparseRows]:
    return [*(graph.outer or [graph.links] * (DEPTH - 1)), graph.links]


def _spread(links: SparseRows, rows: Tensor) -> Tensor:
    return links.pattern.times(links.values, rows)


def _targets(links: SparseRows, rows: Tensor) -> Tensor:
    return rows[: len(links.pattern.row_starts)]
