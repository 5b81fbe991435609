"""Any rows as matrices of numbers, so that they can be compared with each other."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

Matrix: TypeAlias = np.ndarray | sparse.csr_array
"""[rows, columns]."""
CHUNK_ENTRIES = 1 << 20


@runtime_checkable
class Tabulated(Protocol):
    """Ragged rows that can describe themselves in a fixed number of columns."""

    def as_table(self) -> tuple[object, ...]:
        """Return a matrix that is equal for equal inputs, followed by the targets if the rows hold them."""


def arguments_of(data: object) -> list[list[Matrix]]:
    """Return the matrices of each argument that has rows. The first is the input, the second the target."""
    given = data if isinstance(data, tuple) else (data,)
    spread = [each for part in given for each in (part.as_table() if isinstance(part, Tabulated) else [part])]
    return [found for part in spread if (found := _matrices(part))]


def _matrices(part: object) -> list[Matrix]:
    if isinstance(part, Mapping):
        return [matrix for each in part.values() for matrix in _matrices(each)]
    if isinstance(part, pd.DataFrame):
        return [matrix for _, column in part.items() for matrix in _matrices(column)]
    if isinstance(part, Tensor):
        return [_from_tensor(part)] if part.ndim and part.numel() else []
    if sparse.issparse(part):
        return [sparse.csr_array(part)]
    if isinstance(part, np.ndarray | pd.Series | pd.Index | list):
        array = np.asarray(part)
        return [_numeric(array).reshape(len(array), -1)] if array.ndim and array.size else []
    return []


def _from_tensor(tensor: Tensor) -> Matrix:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return tensor.reshape(len(tensor), -1).numpy()
    entries = tensor.to_sparse_coo().coalesce()
    rows, *places = entries.indices().numpy()
    columns = np.ravel_multi_index(places, tensor.shape[1:]) if places else np.zeros_like(rows)
    shape = len(tensor), tensor.shape[1:].numel()
    return sparse.csr_array((entries.values().numpy(), (rows, columns)), shape=shape)


def _numeric(array: np.ndarray) -> np.ndarray:
    """Dates become their ticks, and each text an arbitrary whole number."""
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind in "mM":
        return array.astype(np.int64)
    return (pd.util.hash_array(array.ravel().astype(str).astype(object)) >> np.uint64(16)).astype(np.int64)


def width(matrices: Sequence[Matrix]) -> int:
    """Count the columns."""
    return sum(matrix.shape[1] for matrix in matrices)


def column_range(matrices: Sequence[Matrix], start: int, stop: int) -> list[Matrix]:
    """Return the columns from ``start`` to before ``stop``, numbered across all the matrices."""
    parts = []
    for matrix in matrices:
        parts.append(matrix[:, max(start, 0) : max(stop, 0)])
        start, stop = start - matrix.shape[1], stop - matrix.shape[1]
    return [part for part in parts if part.shape[1]]


def dense_columns(matrices: Sequence[Matrix], rows: np.ndarray, most: int) -> np.ndarray:
    """Return some rows of at most ``most`` columns, which are evenly spread, in float64."""
    total = width(matrices)
    wanted = np.linspace(0, total - 1, min(most, total)).round().astype(int)
    parts = []
    for matrix in matrices:
        own = wanted[(wanted >= 0) & (wanted < matrix.shape[1])]
        wanted = wanted - matrix.shape[1]
        if isinstance(matrix, np.ndarray):
            parts.append(matrix[np.ix_(rows, own)])
        else:
            parts.append(matrix[rows][:, own].toarray())
    return np.concatenate(parts, axis=1, dtype=np.float64)


def row_hashes(matrices: Sequence[Matrix]) -> np.ndarray:
    """Return 64 bits for each row, which are equal for equal rows and almost never otherwise."""
    stream = np.random.RandomState(0)  # NumPy never changes this generator's numbers.
    hashes = np.zeros(matrices[0].shape[0], np.uint64)
    for matrix in matrices:
        multipliers = stream.randint(0, 2**64, (2, matrix.shape[1]), dtype=np.uint64) | np.uint64(1)
        if isinstance(matrix, np.ndarray):
            step = max(CHUNK_ENTRIES // matrix.shape[1], 1)
            for start in range(0, len(matrix), step):
                for word, multiplier in zip(_words(matrix[start : start + step]), multipliers, strict=False):
                    hashes[start : start + step] += word @ multiplier
        else:
            for word, multiplier in zip(_words(matrix.data), multipliers, strict=False):
                hashes += sparse.csr_array((word, matrix.indices, matrix.indptr), matrix.shape) @ multiplier
    return hashes


def _words(values: np.ndarray) -> list[np.ndarray]:
    """Return the values' bits, 32 at a time. Zero has none set, and every NaN has the same."""
    if values.dtype.kind == "f":
        values = values.astype(np.float32 if values.itemsize <= 4 else np.float64)
        values += 0  # This turns -0 into 0.
        values[np.isnan(values)] = np.nan
        if values.dtype == np.float32:
            return [values.view(np.uint32).astype(np.uint64)]
        bits = values.view(np.uint64)
    else:
        bits = values.astype(np.int64).view(np.uint64)
    return [bits >> np.uint64(32), bits & np.uint64(2**32 - 1)]


def numbered(labels: np.ndarray) -> np.ndarray:
    """Number the distinct labels from 0, in the order in which they first appear."""
    return pd.factorize(labels)[0]
