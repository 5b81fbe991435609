"""Hand-written forward and backward passes for a step of Deep Graph Infomax on the CPU.

Their plain twins are in ``GCNEncoder`` and ``DGIModel``. Those run everywhere else, and are the oracles.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from pyro_ib.nn.sparse import SparseRows

COLUMNS = 64
"""So many columns of a layer stay in the processor's cache from one sparse product to the next."""

Bags = tuple[Tensor, Tensor, Tensor]
"""A sparse matrix as its columns, the starts of its rows, and its entries."""


def _bags(matrix: SparseRows) -> Bags:
    return matrix.pattern.column, matrix.pattern.row_starts, matrix.values


def _transposed(matrix: SparseRows) -> Bags:
    pattern = matrix.pattern
    return pattern.rows_by_column, pattern.column_starts, matrix.values.index_select(0, pattern.by_column)


def _times(matrix: Bags, dense: Tensor) -> Tensor:
    columns, starts, entries = matrix
    return nn.functional.embedding_bag(columns, dense, starts, mode="sum", per_sample_weights=entries)


def _blocks(*tensors: Tensor) -> Any:
    return zip(*(each.detach().split(COLUMNS, -1) for each in tensors), strict=True)


class CleanAndShuffled(torch.autograd.Function):
    """PReLU(ÂM + b) and PReLU(ÂM[order] + b) for M = XW with sparse X, a block of columns at a time.

    The shuffle is applied to the column numbers of Â, and M is never held whole.
    """

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor, slope: Tensor, x: SparseRows, links: SparseRows, order: Tensor
    ) -> tuple[Tensor, ...]:
        columns, starts, entries = clean = _bags(links)
        shuffled, states = (order.index_select(0, columns), starts, entries), []
        patches = [weight.new_empty(len(starts), len(bias)) for _ in range(2)]
        for block, shift, *outputs in _blocks(weight, bias, *patches):
            messages = _times(_bags(x), block.contiguous())
            for matrix, output in zip((clean, shuffled), outputs, strict=True):
                states.append(_times(matrix, messages).add_(shift))
                output.copy_(nn.functional.leaky_relu(states[-1], slope.item()))
        ctx.save_for_backward(slope, order, *states)
        ctx.x, ctx.links = x, links
        return tuple(patches)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (slope, order, *saved), x, links = ctx.saved_tensors, _transposed(ctx.x), _transposed(ctx.links)
        states, back, width = iter(saved), order.argsort(), upstream[0].shape[1]
        for_weight, for_bias, for_slope = slope.new_empty(len(x[1]), width), slope.new_zeros(width), 0 * slope
        for block, shift, *parts in _blocks(for_weight, for_bias, *upstream):
            sent = []
            for part in parts:
                state, part = next(states), part.contiguous()
                for_slope += state.clamp(max=0).ravel().dot(part.ravel())
                part = torch.ops.aten.leaky_relu_backward(part, state, slope.item(), False)
                shift += part.sum(0)
                sent.append(_times(links, part))
            block.copy_(_times(x, sent[0].add_(sent[1].index_select(0, back))))
        return for_weight, for_bias, for_slope, None, None, None


class AgainstSummary(torch.autograd.Function):
    """hᵀBs for the clean and the corrupted patches of one graph, where s is the sigmoid of the clean mean.

    Each kind's gradient, that through the summary included, is written in one pass.
    """

    @staticmethod
    def forward(ctx: Any, clean: Tensor, corrupted: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        summary = clean.mean(0, keepdim=True).sigmoid()
        key = summary @ weight.T
        ctx.save_for_backward(clean, corrupted, weight, summary, key)
        return (key @ clean.T)[0], (key @ corrupted.T)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, joint: Tensor, shuffled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        clean, corrupted, weight, summary, key = ctx.saved_tensors
        for_key = joint[None] @ clean + shuffled[None] @ corrupted
        for_mean = for_key @ weight * summary * (1 - summary) / len(clean)
        return for_mean.addcmul(joint[:, None], key), shuffled[:, None] * key, for_key.T * summary
