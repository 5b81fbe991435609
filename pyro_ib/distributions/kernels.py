"""Hand-written forward and backward passes for the hot spots of a graph step on the CPU.

Each has a plain twin in torch operations, which runs everywhere else and is its oracle in the tests.
"""

import math
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.fx.experimental.proxy_tensor import get_proxy_mode

BITS = 1 / math.log(2)
"""exp2 is quicker than exp."""
LEAST = 20_000
"""With fewer entries the plain twin is as quick."""
BLOCK = 1 << 17
"""Entries that stay in the processor's cache between two operations."""


def tracing() -> bool:
    """Whether operations are being recorded into a graph, which cannot branch on values."""
    return get_proxy_mode() is not None


def pays(like: Tensor, entries: int) -> bool:
    """Subclasses, such as those that Pyro tracks provenance with, take the plain twin."""
    return type(like) in (Tensor, torch.nn.Parameter) and like.is_cpu and entries >= LEAST and not tracing()


class LogSumExpOfProduct(torch.autograd.Function):
    """``linear(rows, weight, bias).logsumexp(-1)``, without the tiny numbers that the CPU is slow on."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        shares, totals, peaks = [], [], []
        for block in rows.split(max(1, BLOCK // len(weight))):
            scores = torch.addmm(bias[:, None], weight, block.T, beta=BITS, alpha=BITS)
            peaks.append(scores.amax(0))
            shares.append(scores.sub_(peaks[-1]).clamp_(min=-50).exp2_())
            totals.append(shares[-1].sum(0))
        ctx.save_for_backward(rows, weight, total := torch.cat(totals), *shares)
        return total.log() + torch.cat(peaks) / BITS

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, weight, total, *shares = ctx.saved_tensors
        scale, size = upstream / total, shares[0].shape[1]
        for_rows, for_weight, for_bias = [], torch.zeros_like(weight), weight.new_zeros(len(weight))
        for share, block, factor in zip(shares, rows.split(size), scale.split(size), strict=True):
            for_rows.append(weight.T @ share)
            for_weight.addmm_(share, block * factor[:, None])
            for_bias.addmv_(share, factor)
        return torch.cat(for_rows, 1).mul_(scale).T, for_weight, for_bias


def uniform(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return noise in (0, 1) from NumPy's quickest generator, which torch's own stream seeds."""
    stream, count = np.random.SFC64(int(torch.randint(2**62, (), device="cpu"))), int(np.prod(shape))
    bits = torch.from_numpy(stream.random_raw((count + 1) // 2).view(np.int32))[:count]
    return bits.bitwise_right_shift_(9).to(dtype).mul_(2.0**-23).add_(0.5 + 2.0**-24).view(shape)


class SoftDraws(torch.autograd.Function):
    """The sum of Gumbel-softmax draws at temperature 1, within each node's candidates.

    There a draw is p / E over its node's total, for exponential noise E. With heads as the last axis,
    totals are embedding bags.

    Args:
        logits: Log-probabilities, [heads, candidates].
        noise: Uniform, [draws, candidates, heads]. It is overwritten with the draws.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, noise: Tensor, row: Tensor, starts: Tensor) -> Tensor:
        negated = (BITS * logits.T).contiguous().clamp_(min=-50).exp2_().neg_()
        np.log(noise.numpy(), out=noise.numpy())
        for draw in noise:
            torch.div(negated, draw, out=draw)
            draw.div_(_node_totals(draw, row, starts))
        ctx.save_for_backward(total := reduce(torch.add, noise), row, starts)
        ctx.draws = noise
        return total.T.contiguous()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (total, row, starts), upstream = ctx.saved_tensors, upstream.T.contiguous()
        gradient = upstream * total
        for draw in ctx.draws:
            gradient.addcmul_(draw, _node_totals(draw * upstream, row, starts), value=-1)
        return gradient.T, None, None, None


class LogSoftmax(torch.autograd.Function):
    """The log-softmax of [candidates, heads] within each node, for logits of a narrow range."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, row: Tensor, starts: Tensor) -> Tensor:
        logits = logits - logits.max()
        weights = (BITS * logits).exp2_()
        totals = _bags(weights, starts)
        ctx.save_for_backward(weights, totals, row, starts)
        return logits.sub_(_rows(totals.log(), row))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (weights, totals, row, starts), upstream = ctx.saved_tensors, upstream.contiguous()
        return upstream.addcmul(weights, _rows(_bags(upstream, starts) / totals, row), value=-1), None, None


class SumOfEnds(torch.autograd.Function):
    """``target[row] + source[column]`` for [nodes, heads] and the pattern of a graph's candidates."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, source: Tensor, pattern: Any) -> Tensor:
        ctx.pattern = pattern
        return _rows(target, pattern.row).add_(_rows(source, pattern.column))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        pattern, upstream = ctx.pattern, upstream.contiguous()
        return (
            _bags(upstream, pattern.row_starts),
            _bags(upstream, pattern.column_starts, pattern.by_column),
            None,
        )


class PReLU(torch.autograd.Function):
    """With one slope, whose gradient is then one dot product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, slope)
        return torch.nn.functional.leaky_relu(x, slope.item())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        x, slope = ctx.saved_tensors
        blocks = zip(x.ravel().split(BLOCK), upstream.ravel().split(BLOCK), strict=True)
        for_slope = torch.stack([block.clamp(max=0).mul_(part).sum() for block, part in blocks]).sum()
        return torch.ops.aten.leaky_relu_backward(upstream, x, slope.item(), False), for_slope.view_as(slope)


def _bags(entries: Tensor, starts: Tensor, order: Tensor | None = None) -> Tensor:
    order = _counting(len(entries)) if order is None else order
    return torch.nn.functional.embedding_bag(
        order, entries.detach().ravel().view(entries.shape), starts, mode="sum"
    )


def _rows(table: Tensor, index: Tensor) -> Tensor:
    return table.contiguous().squeeze(1).index_select(0, index).view(len(index), -1)


@lru_cache(4)
def _counting(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _node_totals(entries: Tensor, row: Tensor, starts: Tensor) -> Tensor:
    """Return, for each row of [candidates, heads], the sum over its node's rows."""
    return _rows(_bags(entries, starts), row)
