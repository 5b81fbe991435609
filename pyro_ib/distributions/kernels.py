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
    """``linear(rows, weight, bias).logsumexp(-1)``, a block of rows at a time.

    The gradients are taken while a block is in the cache, for an upstream gradient that is the same in
    every row, as that of a rate is. Any other upstream gradient takes a second pass.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, learns: bool) -> Tensor:
        found, *gradients = _log_sum_exp(rows, weight, bias, rows.new_ones(len(rows)) if learns else None)
        ctx.save_for_backward(rows, weight, bias, *gradients)
        return found

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight, bias, *gradients), (low, high) = ctx.saved_tensors, upstream.aminmax()
        if low == high:
            return *(each * low for each in gradients), None
        return *_log_sum_exp(rows, weight, bias, upstream)[1:], None


def _log_sum_exp(rows: Tensor, weight: Tensor, bias: Tensor, upstream: Tensor | None) -> list[Tensor]:
    """Return the result and, given ``upstream``, the three gradients. Tiny numbers are slow, and are cut."""
    size = max(1, BLOCK // len(weight))
    totals, peaks = rows.new_empty(2, len(rows))
    for_rows, for_weight, for_bias = torch.empty_like(rows), torch.zeros_like(weight), torch.zeros_like(bias)
    scaled, offsets = BITS * weight, BITS * bias[:, None]
    parts = rows, totals, peaks, for_rows, totals if upstream is None else upstream
    for block, total, peak, gradient, pull in zip(*(each.split(size) for each in parts), strict=True):
        shares = torch.addmm(offsets, scaled, block.T)
        shares.sub_(torch.amax(shares, 0, out=peak)).clamp_(min=-50).exp2_()
        torch.sum(shares, 0, out=total)
        if upstream is not None:
            shares *= pull / total
            torch.mm(shares.T, weight, out=gradient)
            for_weight.addmm_(shares, block)
            for_bias += shares.sum(1)
    return [totals.log_().add_(peaks, alpha=1 / BITS), for_rows, for_weight, for_bias]


def uniform(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return noise in (0, 1) from NumPy's quickest generator, which torch's own stream seeds."""
    stream, count = np.random.SFC64(int(torch.randint(2**62, (), device="cpu"))), math.prod(shape)
    bits = torch.from_numpy(stream.random_raw((count + 1) // 2).view(np.int32))[:count]
    # 23 random bits under the exponent of 1 are a float in [1, 2).
    above = bits.bitwise_and_(0x7FFFFF).bitwise_or_(0x3F800000).view(torch.float32)
    return above.sub_(1 - 2.0**-24).to(dtype).view(shape)


class SoftDraws(torch.autograd.Function):
    """The sum of Gumbel-softmax draws at temperature 1, within each node's candidates.

    There a draw is p / E over its node's total, for exponential noise E. With heads as the last axis,
    totals are embedding bags. ``logits`` are log-probabilities, [heads, candidates].
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, count: int, row: Tensor, starts: Tensor) -> Tensor:
        chances = (BITS * logits.T).contiguous().clamp_(min=-50).exp2_()
        spare, ctx.draws = torch.empty_like(chances), []
        for _ in range(count):
            draw = uniform(chances.shape, chances.dtype)
            np.log(draw.numpy(), out=draw.numpy())  # This is −E, whose sign cancels.
            torch.div(chances, draw, out=draw)
            ctx.draws.append(draw.mul_(_rows(_bags(draw, starts).reciprocal_(), row, spare)))
        total = reduce(Tensor.add_, ctx.draws[1:], chances.copy_(ctx.draws[0]))
        ctx.save_for_backward(total, row, starts)
        return total.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (total, row, starts), upstream = ctx.saved_tensors, packed(upstream.T)
        gradient, spare = upstream * total, torch.empty_like(total)
        for draw in ctx.draws:
            pulled = _bags(torch.mul(draw, upstream, out=spare), starts)
            gradient.addcmul_(draw, _rows(pulled, row, spare), value=-1)
        return gradient.T, None, None, None


class Divergence(torch.autograd.Function):
    """``(own.exp() * (own - prior)).sum()`` for log-probabilities [candidates, heads] and a fixed prior."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, prior: Tensor) -> Tensor:
        chances = (BITS * own).exp2_()
        shares = (own - prior).mul_(chances)
        ctx.save_for_backward(chances.add_(shares))
        return shares.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * upstream, None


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


def _rows(table: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """NumPy copies short rows three times as fast."""
    given = packed(table).numpy()
    return torch.from_numpy(given.take(index.numpy(), 0, None if out is None else out.numpy(), "clip"))


def packed(values: Tensor) -> Tensor:
    """Return ``values.contiguous()``, without a gradient. NumPy transposes a narrow array faster."""
    values = values.detach()
    if values.is_contiguous() or values.dtype == torch.bfloat16 or not pays(values, values.numel()):
        return values.contiguous()
    return torch.from_numpy(np.ascontiguousarray(values.numpy()))


@lru_cache(4)
def _counting(count: int) -> Tensor:
    return torch.arange(count, device="cpu")
