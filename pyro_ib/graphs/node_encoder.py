"""The default GIB's map from a node's features to the mean of its code."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from pyro_ib.graphs.candidates import WeightedCandidates, WeightedGraph
from pyro_ib.graphs.reading import SPARSE_BELOW
from pyro_ib.nn.scaling import Standardize
from pyro_ib.nn.sparse import SparseRows, column_moments
from pyro_ib.utils.inputs import spaced

RADIUS = 2.0
"""A code's mean lies near a sphere, so that no neighbour can outweigh the others by its size."""
KNEE = 0.1
"""A state whose squared length is far below this is not stretched to the sphere."""
MOST_DROPOUT = 0.7
SCALED_FROM = 20_000
"""The most nodes that the scale of a column is read from."""


def dropout_for(features: int, labelled: int) -> float:
    """Return the default dropout, which is high only if features are many, and many beside the labels.

    One of a few features cannot be spared, and many labels need no such defence against memorising.
    """
    return MOST_DROPOUT * features / (features + 16 + labelled / 20)


class NodeScaler(Standardize):
    """The library's robust scaler for a matrix that may be sparse, in which an exact 0 stays 0.

    A column that is filled for at least a quarter of the nodes is scaled by itself. The others, such as the
    counts of words, share one scale, so that a rare word does not outweigh a common one.
    """

    def scaled(self, x: Tensor | SparseRows) -> Tensor | SparseRows:
        """Return the features scaled and clipped, as dense or sparse as they were."""
        if isinstance(x, SparseRows):
            return replace(x, values=self.entries(x.values, x.pattern.column))
        return self(x) - (x == 0) * self(x.new_zeros(x.shape[-1]))

    def adapt_to_nodes(self, x: Tensor | SparseRows, blocks: Sequence[tuple[slice, slice]]) -> None:
        """Read the scales of each block of nodes and columns from that block alone."""
        matrix = x.to_torch() if isinstance(x, SparseRows) else x
        loc = torch.zeros(len(self.loc), dtype=torch.float64, device="cpu")
        scale = torch.ones_like(loc)
        for nodes, columns in blocks:
            rows = spaced(torch.arange(len(matrix), device=matrix.device)[nodes], SCALED_FROM)
            block = matrix.index_select(0, rows).narrow_copy(1, columns.start, columns.stop - columns.start)
            loc[columns], scale[columns] = _loc_and_scale(block.cpu().to_sparse().coalesce())
        # Two rows with just these means and half-ranges hand them to the scaler, at the data's precision.
        self.adapt(torch.stack([loc - scale, loc + scale]).to(matrix.dtype))


def _loc_and_scale(block: Tensor) -> tuple[Tensor, Tensor]:
    """Return the shift and scale of each column of a sparse matrix."""
    columns = block.indices()[1]
    filled = columns.bincount(minlength=block.shape[1]) >= SPARSE_BELOW * max(len(block), 1)
    loc = torch.zeros(block.shape[1], dtype=torch.float64, device="cpu")
    scale = torch.ones_like(loc)
    if filled.any():
        own = _adapted(block.index_select(1, filled.nonzero()[:, 0]))
        loc[filled], scale[filled] = own.loc, own.scale
    if len(values := block.values()[~filled[columns]]):
        mostly_zero = nn.functional.pad(values, (0, len(values) + 1))
        scale[~filled] = _adapted(mostly_zero[:, None]).scale
    return loc, scale


def _adapted(x: Tensor) -> Standardize:
    scaler = Standardize(x.shape[1:]).to("cpu", torch.float64)
    scaler.adapt(x)
    return scaler


class CentredLinear(nn.Module):
    """Dropout and a linear map, of rows whose columns are centred, with variances that add up to 1."""

    loc: Tensor
    gain: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.register_buffer("loc", torch.zeros(inputs))
        self.register_buffer("gain", torch.ones(inputs, 1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = len(self.weight) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor | SparseRows, dropout: Tensor | None = None) -> Tensor:
        def dropped(values: Tensor) -> Tensor:
            return (
                values if dropout is None else values * torch.rand_like(values).ge_(dropout).div_(1 - dropout)
            )

        weight = self.gain * self.weight
        if isinstance(x, Tensor):
            return dropped(x - self.loc) @ weight
        return x.pattern.times(dropped(x.values), weight) - self.loc @ weight

    def adapt(self, x: Tensor | SparseRows) -> None:
        """Read the means and the total variance of scaled features."""
        mean, variance = column_moments(x)
        self.loc.copy_(mean)
        self.gain.fill_(variance.sum().rsqrt().nan_to_num(posinf=0))


class NodeEncoder(nn.Module):
    """Maps a node's features, and the mean features of its edges, to the mean of its code.

    Args:
        dropout: The probability of dropping each feature; ``None`` for that of ``dropout_for``.
    """

    dropout: Tensor

    def __init__(self, inputs: int, edge_features: int, width: int, dropout: float | None) -> None:
        super().__init__()
        self.given_dropout = dropout
        self.register_buffer("dropout", torch.tensor(dropout_for(inputs, 0) if dropout is None else dropout))
        self.scaler = NodeScaler([inputs])
        self.linear = CentredLinear(inputs, width)
        self.bias = nn.Parameter(torch.zeros(width))
        self.edge_scaler = Standardize([edge_features])
        self.edge_linear = CentredLinear(edge_features, width) if edge_features else None

    def forward(self, graph: WeightedGraph, weights: Tensor, dropout: bool = True) -> Tensor:
        drops = dropout and self.training and self.given_dropout != 0
        state = self.linear(self.scaler.scaled(graph.x), self.dropout if drops else None) + self.bias
        if self.edge_linear is not None:
            state = state + self.edge_linear(self._edge_means(graph.hops[0], weights))
        return RADIUS * state * (state.square().sum(-1, keepdim=True) + KNEE).rsqrt()

    def adapt(
        self, graph: WeightedGraph, weights: Tensor, blocks: Sequence[tuple[slice, slice]], labelled: int
    ) -> None:
        """Read the features' scales off the training graph, and settle the dropout."""
        self.scaler.adapt_to_nodes(graph.x, blocks)
        self.linear.adapt(self.scaler.scaled(graph.x))
        if self.given_dropout is None:
            self.dropout.fill_(dropout_for(len(self.linear.weight), labelled))
        hop = graph.hops[0]
        if self.edge_linear is not None and hop.edge_attr is not None and (weights > 0).any():
            self.edge_scaler.adapt(hop.edge_attr[weights > 0])
            self.edge_linear.adapt(self._edge_means(hop, weights))

    def _edge_means(self, hop: WeightedCandidates, weights: Tensor) -> Tensor:
        """Return the weighted mean of the features of each node's edges, which is 0 for a node with none."""
        sums = hop.row_sums(weights * self.edge_scaler(hop.edge_attr).T)
        return (sums / (hop.row_sums(weights) + 0.1)).T
