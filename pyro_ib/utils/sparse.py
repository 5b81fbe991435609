"""Sparse rows, which stay sparse until a batch of them is needed."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor

from pyro_ib.utils.inputs import Ragged

DENSE_CELLS = 2**24
"""How many cells of a sparse table are made dense at once, where the caller can choose."""
RowsLike: TypeAlias = ArrayLike | sparse.sparray | Ragged | Mapping[str, ArrayLike]
"""A batch of rows as a user gives it: a tensor, an array or a DataFrame, sparse rows, or a dict of arrays."""


class SparseTable(Ragged):
    """A sparse matrix on the host. Selecting rows keeps it sparse; moving it to a device makes it dense."""

    def __init__(self, matrix: sparse.csr_array, dtype: torch.dtype) -> None:
        self.matrix = matrix
        self.dtype = dtype

    @classmethod
    def of(cls, value: Any, dtype: torch.dtype) -> "SparseTable":
        """Take a matrix for which ``is_sparse`` holds."""
        if isinstance(value, SparseTable):
            return cls(value.matrix, dtype)
        if isinstance(value, Tensor):
            entries = value.detach().cpu().to_sparse_coo().coalesce()
            value = sparse.coo_array((entries.values().numpy(), entries.indices().numpy()), value.shape)
        return cls(sparse.csr_array(value), dtype)

    def __len__(self) -> int:
        return self.matrix.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return self.matrix.shape

    @property
    def dense_rows(self) -> int:
        """How many rows to make dense at once."""
        return max(DENSE_CELLS // self.shape[1], 1)

    def take(self, rows: Tensor | slice) -> "SparseTable":
        chosen = rows if isinstance(rows, slice) else rows.cpu().numpy()
        return SparseTable(self.matrix[chosen], self.dtype)

    def to(self, device: torch.device) -> Any:
        """Return the rows as a dense tensor."""
        precision = np.float64 if self.dtype == torch.float64 else np.float32
        return torch.from_numpy(self.matrix.astype(precision).toarray()).to(device, self.dtype)

    def tensors(self) -> list[Tensor]:
        """Return what it holds, from which a checkpoint knows its data."""
        return [torch.tensor(part) for part in (self.matrix.indptr, self.matrix.indices, self.matrix.data)]

    @classmethod
    def joined(cls, parts: Sequence["SparseTable"]) -> "SparseTable":
        return cls(sparse.vstack([part.matrix for part in parts], format="csr"), parts[0].dtype)


def is_sparse(value: Any) -> bool:
    """Whether ``value`` is a sparse matrix: SciPy's, torch's or a ``SparseTable``."""
    if isinstance(value, Tensor):
        return value.layout != torch.strided and value.ndim == 2
    return isinstance(value, SparseTable) or (sparse.issparse(value) and value.ndim == 2)
