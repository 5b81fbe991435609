"""Sparse products whose entries change at every step, and so need gradients.

The product is an embedding bag, its gradient for the dense side is the transposed bag, and its
gradient for the entries is one dot product each. No tensor of size entries × width is made.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from pyro_ib.distributions import kernels
from pyro_ib.utils.precision import as_float64


@dataclass(frozen=True, eq=False)
class Bundle:
    """Tensors that move to a device together. Fields may also be bundles, or tuples of them."""

    def to(self, device: torch.device | str) -> Self:
        def moved(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(moved, value))
            return value.to(device) if isinstance(value, Tensor | Bundle) else value

        return replace(self, **{field.name: moved(getattr(self, field.name)) for field in fields(self)})

    def tensors(self) -> Iterator[Tensor]:
        """Yield what tells one bundle from another, which a field marked "derived" does not."""
        for field in fields(self):
            value = None if field.metadata.get("derived") else getattr(self, field.name)
            for part in value if isinstance(value, tuple) else (value,):
                if isinstance(part, Tensor | Bundle):
                    yield from (part,) if isinstance(part, Tensor) else part.tensors()


@dataclass(frozen=True, eq=False)
class Pattern(Bundle):
    """Where a matrix has entries, sorted by row. In a graph, the row is an edge's target."""

    row: Tensor
    column: Tensor
    row_starts: Tensor
    by_column: Tensor
    """The order that sorts the entries by column."""
    rows_by_column: Tensor
    column_starts: Tensor

    @classmethod
    def of(cls, matrix: sparse.csr_array) -> "Pattern":
        row = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        column = torch.tensor(matrix.indices, dtype=torch.long, device="cpu")
        return cls.of_sorted(torch.tensor(row, dtype=torch.long, device="cpu"), column, *matrix.shape)

    @classmethod
    def of_sorted(cls, row: Tensor, column: Tensor, rows: int, columns: int) -> "Pattern":
        """Return the pattern of entries that are in order of their rows."""
        ordered, order = column.sort(stable=True)
        row_starts = torch.searchsorted(row, torch.arange(rows, device=row.device))
        column_starts = torch.searchsorted(ordered, torch.arange(columns, device=row.device))
        return cls(row, column, row_starts, order, row[order], column_starts)

    def __len__(self) -> int:
        return self.row.shape[0]

    def row_sums(self, entries: Tensor) -> Tensor:
        """Sum [..., entries] to [..., rows]."""
        return entries.new_zeros(*entries.shape[:-1], len(self.row_starts)).index_add(-1, self.row, entries)

    def row_sizes(self) -> Tensor:
        """Count the entries of each row."""
        return self.row_starts.diff(append=self.row_starts.new_full([1], len(self)))

    def column_sizes(self) -> Tensor:
        """Count the entries of each column."""
        return self.column_starts.diff(append=self.column_starts.new_full([1], len(self)))

    def times(self, entries: Tensor, dense: Tensor) -> Tensor:
        """Multiply [..., entries] by [..., columns, width], broadcasting the leading axes."""
        batch = torch.Size(dense.shape[:-2])
        if entries.shape[:-1] != batch:
            batch = torch.broadcast_shapes(entries.shape[:-1], batch)
        entries = entries.expand(*batch, -1).reshape(batch.numel(), len(self))
        dense = dense.expand(*batch, -1, -1).flatten(0, -2)
        product = _Product.apply(entries, dense.contiguous(), self)
        return product.view(*batch, len(self.row_starts), dense.shape[-1])

    def dots(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the entries of ``left @ right.T``, for [..., rows, width] and [..., columns, width]."""
        if left.ndim == right.ndim == 2 and kernels.pays(left, len(self) * left.shape[1]):
            return _Dots.apply(left.contiguous(), right.contiguous(), self)
        return (left.index_select(-2, self.row) * right.index_select(-2, self.column)).sum(-1)

    def sum_of_ends(self, of_rows: Tensor, of_columns: Tensor) -> Tensor:
        """Return each entry's row value plus its column value, for [..., rows] and [..., columns]."""
        if of_rows.ndim == 2 and kernels.pays(of_rows, len(of_rows) * len(self)):
            return _SumOfEnds.apply(of_rows.T, of_columns.T, self).T
        shape = (*of_rows.shape[:-1], -1)
        return of_rows.gather(-1, self.row.expand(shape)) + of_columns.gather(-1, self.column.expand(shape))


def _tiled(index: Tensor, copies: int, stride: int) -> Tensor:
    """Return an index into ``copies`` blocks that lie ``stride`` apart."""
    return (
        index
        if copies == 1
        else (index + stride * torch.arange(copies, device=index.device)[:, None]).ravel()
    )


def _bags(index: Tensor, starts: Tensor, entries: Tensor, dense: Tensor) -> Tensor:
    copies, count = entries.shape
    if copies > 1 and kernels.pays(dense, count):  # One copy at a time stays in the cache.
        return torch.cat(
            [_bags(index, starts, a[None], b) for a, b in zip(entries, dense.chunk(copies), strict=True)]
        )
    index, starts = _tiled(index, copies, len(dense) // copies), _tiled(starts, copies, count)
    # Detached, the bag skips the bookkeeping for its own backward pass.
    return nn.functional.embedding_bag(
        index, dense.detach(), starts, mode="sum", per_sample_weights=entries.detach().ravel()
    )


def _sampled_products(left: Tensor, right: Tensor, pattern: Pattern, copies: int) -> Tensor:
    """Return ``left @ right.T`` where the pattern has entries, [copies, entries]."""
    if copies > 1 and kernels.pays(left, len(pattern)):
        pairs = zip(left.chunk(copies), right.chunk(copies), strict=True)
        return torch.cat([_sampled_products(a, b, pattern, 1) for a, b in pairs])
    starts = nn.functional.pad(
        _tiled(pattern.row_starts, copies, len(pattern)), (0, 1), value=copies * len(pattern)
    )
    columns = _tiled(pattern.column, copies, len(pattern.column_starts))
    with warnings.catch_warnings(action="ignore"):  # torch calls its CSR support beta.
        mask = torch.sparse_csr_tensor(
            starts,
            columns,
            left.new_zeros(len(columns)),
            (len(left), len(right)),
            check_invariants=False,
            device="cpu",
        )
        torch.sparse.sampled_addmm(mask, left, right.T, beta=0, out=mask)
    return mask.values().view(copies, -1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, entries: Tensor, dense: Tensor, pattern: Pattern) -> Tensor:
        ctx.save_for_backward(entries := kernels.packed(entries), dense)
        ctx.pattern = pattern
        return _bags(pattern.column, pattern.row_starts, entries, dense)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (entries, dense), pattern, upstream = ctx.saved_tensors, ctx.pattern, upstream.contiguous()
        copies, for_entries, for_dense = len(entries), None, None
        if ctx.needs_input_grad[0] and kernels.pays(dense, entries.numel()):
            for_entries = _sampled_products(upstream, dense, pattern, copies)
        elif ctx.needs_input_grad[0]:
            for_entries = torch.ops.aten._embedding_bag_per_sample_weights_backward(
                upstream,
                dense,
                _tiled(pattern.column, copies, len(pattern.column_starts)),
                _tiled(pattern.row_starts, copies, len(pattern)),
                _tiled(pattern.row, copies, len(pattern.row_starts)),
                0,
            ).view_as(entries)
        if ctx.needs_input_grad[1]:
            transposed = entries.gather(1, pattern.by_column.expand_as(entries))
            for_dense = _bags(pattern.rows_by_column, pattern.column_starts, transposed, upstream)
        return for_entries, for_dense, None


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, pattern: Pattern) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.pattern = pattern
        return _sampled_products(left.detach(), right.detach(), pattern, 1)[0].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        (left, right), pattern, upstream = ctx.saved_tensors, ctx.pattern, upstream.contiguous()
        for_left = _bags(pattern.column, pattern.row_starts, upstream[None], right)
        return (
            for_left,
            _bags(pattern.rows_by_column, pattern.column_starts, upstream[pattern.by_column][None], left),
            None,
        )


class _SumOfEnds(torch.autograd.Function):
    """With the heads as the last axis, both gradients are embedding bags."""

    @staticmethod
    def forward(ctx: Any, of_rows: Tensor, of_columns: Tensor, pattern: Pattern) -> Tensor:
        ctx.pattern = pattern
        return kernels.take_rows(of_rows, pattern.row).add_(kernels.take_rows(of_columns, pattern.column))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        pattern, upstream = ctx.pattern, upstream.contiguous()
        for_rows = kernels.segment_sums(upstream, pattern.row_starts)
        for_columns = kernels.segment_sums(upstream, pattern.column_starts, pattern.by_column)
        return for_rows, for_columns, None


@dataclass(frozen=True, eq=False)
class SparseRows(Bundle):
    """A matrix of features, most of which are zero."""

    pattern: Pattern
    values: Tensor

    def to_torch(self) -> Tensor:
        """Return the matrix as a sparse COO tensor."""
        pattern = self.pattern
        places = torch.stack([pattern.row, pattern.column])
        shape = len(pattern.row_starts), len(pattern.column_starts)
        return torch.sparse_coo_tensor(
            places, self.values, shape, check_invariants=False, device=places.device
        )


def column_moments(x: Tensor | SparseRows) -> tuple[Tensor, Tensor]:
    """Return each column's mean and variance, in float64."""
    if isinstance(x, Tensor):
        return as_float64(x).mean(0), as_float64(x).var(0, correction=0)
    values, pattern = as_float64(x.values), x.pattern
    mean, squares = (
        values.new_zeros(len(pattern.column_starts)).index_add_(0, pattern.column, each)
        / len(pattern.row_starts)
        for each in (values, values.square())
    )
    return mean, (squares - mean.square()).clamp(min=0)


def dropout(values: Tensor, share: float) -> Tensor:
    """Dropout by uniform noise, which the CPU draws several times faster than Bernoulli noise."""
    if not share:
        return values
    return values * torch.rand_like(values).ge_(share).div_(1 - share)
