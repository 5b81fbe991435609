"""Hand-written forward and backward passes for the hot spots of a graph step on the CPU.

Each has a plain twin in torch operations, which runs everywhere else, is given the same noise, and is its
oracle in the tests. A kernel is used only at sizes where it is at least 1.5 times as quick as its twin.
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


class SoftDraws(torch.autograd.Function):
    """The sum of Gumbel-softmax draws at temperature 1, within each node's candidates.

    There a draw is p / E over its node's total, for exponential noise E. With heads as the last axis,
    totals are embedding bags. ``logits`` are log-probabilities, [heads, candidates], and ``uniform`` is the
    noise, [draws, heads, candidates].
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, uniform: Tensor, row: Tensor, starts: Tensor) -> Tensor:
        probs = (BITS * logits.T).contiguous().clamp_(min=-50).exp2_()
        spare, ctx.draws = torch.empty_like(probs), []
        for noise in uniform:
            draw = packed(noise.T)
            np.log(draw.numpy(), out=draw.numpy())  # This is −E, whose sign cancels.
            torch.div(probs, draw, out=draw)
            ctx.draws.append(draw.mul_(take_rows(segment_sums(draw, starts).reciprocal_(), row, spare)))
        total = reduce(Tensor.add_, ctx.draws[1:], probs.copy_(ctx.draws[0]))
        ctx.save_for_backward(total, row, starts)
        return total.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (total, row, starts), upstream = ctx.saved_tensors, packed(upstream.T)
        gradient, spare = upstream * total, torch.empty_like(total)
        for draw in ctx.draws:
            pulled = segment_sums(torch.mul(draw, upstream, out=spare), starts)
            gradient.addcmul_(draw, take_rows(pulled, row, spare), value=-1)
        return gradient.T, None, None, None


class LogSoftmax(torch.autograd.Function):
    """The log-softmax of [candidates, heads] within each node, for logits of a narrow range."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, row: Tensor, starts: Tensor) -> Tensor:
        logits = logits - logits.max()
        weights = (BITS * logits).exp2_()
        totals = segment_sums(weights, starts)
        ctx.save_for_backward(weights, totals, row, starts)
        return logits.sub_(take_rows(totals.log(), row))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (weights, totals, row, starts), upstream = ctx.saved_tensors, upstream.contiguous()
        return (
            upstream.addcmul(weights, take_rows(segment_sums(upstream, starts) / totals, row), value=-1),
            None,
            None,
        )


def segment_sums(entries: Tensor, starts: Tensor, order: Tensor | None = None) -> Tensor:
    """Sum the rows of ``entries``, taken in ``order``, over the stretches that begin at ``starts``."""
    order = _counting(len(entries)) if order is None else order
    return torch.nn.functional.embedding_bag(
        order, entries.detach().ravel().view(entries.shape), starts, mode="sum"
    )


def take_rows(table: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Return ``table[index]``. NumPy copies short rows three times as fast."""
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
