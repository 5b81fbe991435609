"""Checks of users' arguments and arrays. Each failure is one line that names the cause."""

import math
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyro
import torch
from scipy import sparse
from torch import Tensor

from pyro_ib.utils.inputs import Ragged, leaves, spaced
from pyro_ib.utils.sparse import SparseTable, is_sparse

T = TypeVar("T")
NOT_FINITE = "features must be finite, with no NaN; fill or drop missing values"


def count(name: str, value: Any, least: int = 1) -> int:
    """Return ``value``, a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def number(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> float:
    """Return ``value``, a finite number that is not negative and is under ``below``."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, Real) or not 0 <= float(value) < below or (positive and value == 0):
        low = "above 0" if positive else "that is not negative"
        high = "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{name} must be a finite number {low}{high}, not {value!r}")
    return float(value)


def shape(name: str, value: Any) -> list[int]:
    """Return the shape of one row, from a number of columns or a sequence of sizes."""
    return [count(name, size) for size in (value if isinstance(value, Sequence) else [value])]


def layer_widths(shape: Sequence[int], hidden: Any) -> list[int]:
    """Return the dense widths of a default encoder, which takes rows or images of the given shape."""
    if not isinstance(hidden, Sequence):
        raise ValueError(f"hidden must be a sequence of layer widths such as (256, 256), not {hidden!r}")
    if len(shape) not in (1, 3):
        raise ValueError(f"the features must be a number or (channels, height, width), not {tuple(shape)}")
    return [count("each width in hidden", width) for width in hidden]


def device(name: str | torch.device) -> torch.device:
    """Return the device called ``name`` if this machine has it. ``"auto"`` prefers CUDA."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    unknown = ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'auto', not {name!r}")
    try:
        found = torch.device(name)
    except (RuntimeError, TypeError):
        raise unknown from None
    backend: Any = getattr(torch, found.type, None)
    if not hasattr(backend, "device_count"):
        raise unknown
    gpus = backend.device_count()
    if found.type != "cpu" and (found.index or 0) >= gpus:
        kind = found.type.upper()
        raise ValueError(
            f"device '{found}' is not available: torch finds {gpus} {kind} GPUs; try device='cpu'"
        )
    return found


def tensor(name: str, value: Any) -> Tensor:
    """Return a NumPy or SciPy array, DataFrame, nested list or tensor as a tensor. What is masked is NaN."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, SparseTable):
        return value.to(torch.device("cpu"))
    refuse_anndata(name, value)
    try:
        if np.ma.is_masked(value):
            value = value.astype(np.result_type(value.dtype, np.float32)).filled(np.nan)
        array = np.asarray(value.toarray() if sparse.issparse(value) else value)
        if array.dtype == object and value is not None:
            array = np.where(pd.isna(array), np.nan, array).astype(np.float64)
        # torch takes neither read-only memory nor reversed strides.
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a rectangular array of numbers, with no text in it") from None


def refuse_anndata(name: str, value: Any) -> None:
    """Raise for an ``AnnData``, which NumPy would take minutes to walk through."""
    if hasattr(type(value), "obs_names") and hasattr(type(value), "var_names"):
        raise ValueError(
            f"{name} is an AnnData; pass its matrix adata.X, which may be sparse, "
            "and a column of adata.obs as the target"
        )


def argument(name: str, value: Any, dtype: torch.dtype) -> Any:
    """Return an array, or each in a dict, as a tensor with fractions in ``dtype``.

    A graph stays as it is, and a SciPy sparse matrix stays sparse until a batch is cut.
    """
    if isinstance(value, Mapping):
        return {key: argument(f"{name}[{key!r}]", part, dtype) for key, part in value.items()}
    if value is None or isinstance(value, str | Real) or hasattr(value, "edge_index"):
        return value
    if is_sparse(value) and not isinstance(value, Tensor):
        return sparse_features(value, value.shape[1:], dtype, name)
    found = tensor(name, value)
    return narrowed(name, found, dtype) if found.is_floating_point() else found


def blurred(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether ``dtype`` would lose a thousandth of some column's spread."""
    finer = values.dtype in (torch.float64, torch.int64, torch.int32) and dtype != torch.float64
    if not (finer and values.ndim and values.numel() and values.layout == torch.strided):
        return False
    if not reads_values(values):
        return values.dtype == torch.float64
    some = spaced(values, 1000).detach().cpu().double()
    median = some.nanmedian(0).values
    distances = (some - median).abs()
    spread = distances.where(distances > 0, torch.nan).nanmedian(0).values
    error = (some - some.to(dtype)).nan_to_num(0, 0, 0).abs().median(0).values
    is_rounding = spread <= 1e-15 * median.abs()
    return bool(((error > 1e-3 * spread) & ~is_rounding).any())


def narrowed(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``values`` in ``dtype``, with a warning if that blurs them."""
    if reads_values(values) and values.ndim and len(values) >= 20 and blurred(values, dtype):
        warnings.warn(
            f"a column of {name} varies too little beside its size for {dtype}; "
            "subtract its mean, or call pair.double()",
            stacklevel=5,
        )
    return values.to(dtype)


def equal_rows(value: T) -> T:
    """Return nested arrays, having checked that all have the same rows."""
    parts = leaves(value)
    lengths = [
        len(part) for part in parts if isinstance(part, Ragged) or (torch.is_tensor(part) and part.ndim)
    ]
    if len(set(lengths)) > 1 or 0 in lengths:
        raise ValueError(
            f"the arrays must all have the same number of rows, and not be empty; they have {lengths}"
        )
    return value


class IgnoredArgumentWarning(UserWarning):
    """An argument has no effect beside the others."""


def unused(reason: str, **changed: bool) -> None:
    """Warn of each argument that was changed from its default to no effect."""
    for name in filter(changed.get, changed):
        warnings.warn(f"{name} has no effect {reason}", IgnoredArgumentWarning, stacklevel=3)


def reads_values(values: Tensor) -> bool:
    """Whether to check what a tensor holds. That waits for the device, so it follows Pyro's switch."""
    return pyro.infer.is_validation_enabled() and not values.is_meta


def refuse(bad: Tensor, values: Tensor, name: str, reason: str) -> None:
    """Raise at the first entry of ``values`` where ``bad`` holds."""
    if bad.any():
        where = bad.nonzero()[0].tolist()
        raise ValueError(f"{name}{where} is {values[tuple(where)].item():g}: {reason}")


def features(value: Any, shape: Sequence[int], dtype: torch.dtype, name: str = "x") -> Tensor:
    """Return ``value`` as finite rows of the given shape, on the device where it lies."""
    x = tensor(name, value)
    _require_rows(x.shape, shape, name)
    x = x.to_dense().to(dtype)
    if reads_values(x) and not x.sum().isfinite():  # The sum needs no copy of the rows.
        refuse(~x.isfinite(), x, name, NOT_FINITE)
    return x


def sparse_features(value: Any, shape: Sequence[int], dtype: torch.dtype, name: str = "x") -> SparseTable:
    """Return a sparse matrix as finite rows of the given shape, which stay sparse."""
    table = SparseTable.of(value, dtype)
    _require_rows(table.shape, shape, name)
    if not np.isfinite(table.matrix.data).all():
        entries = table.matrix.tocoo()
        first = np.isfinite(entries.data).argmin()
        where = [int(entries.row[first]), int(entries.col[first])]
        raise ValueError(f"{name}{where} is {entries.data[first]:g}: {NOT_FINITE}")
    return table


def _require_rows(found: Sequence[int], shape: Sequence[int], name: str) -> None:
    if found and found[0] == 0:
        raise ValueError(f"{name} is empty: it has no rows")
    if tuple(found[1:]) != tuple(shape):
        raise ValueError(f"{name} must have shape [rows, {', '.join(map(str, shape))}], not {list(found)}")


def weights(name: str, value: Any, count: int, each: str) -> Tensor:
    """Return ``count`` finite weights in float64, none of them negative and not all zero."""
    given = 0.0 if isinstance(value, str) else value  # A word has the wrong shape, like any single number.
    found = tensor(name, given).detach().cpu().double()
    if found.shape != (count,):
        raise ValueError(
            f"{name} must have shape [{count}], a weight for each {each}, not {list(found.shape)}"
        )
    refuse(~found.isfinite() | (found < 0), found, name, "weights must be finite and not negative")
    if not found.any():
        raise ValueError(f"{name} must not be all zero")
    return found


def one_per_row(y: Tensor, rows: int, name: str = "y") -> Tensor:
    """Return ``y``, of shape [rows] or [rows, 1], with shape [rows]."""
    if y.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must have shape [{rows}], one value for each row of x, not {list(y.shape)}")
    return y.reshape(rows)


def labels(value: Any, rows: int, classes: int) -> Tensor:
    """Return class numbers as a long tensor of shape [rows], with -1 where the label is -1 or NaN."""
    y = one_per_row(tensor("y", value), rows)
    y = y.where(~y.isnan(), -1) if y.is_floating_point() else y.long()
    if reads_values(y):
        reason = f"labels must be whole numbers in the range 0 to {classes - 1}, or -1 for an unlabelled row"
        refuse((y < -1) | (y >= classes) | (y != y.long()), y, "y", reason)
    return y.long()


def groups(value: Any, rows: int, count: int) -> Tensor:
    """Return each row's group as a long tensor of shape [rows]."""
    found = one_per_row(tensor("group", value), rows, "group")
    if reads_values(found):
        bad = (found < 0) | (found >= count) | (found != found.long())
        refuse(bad, found, "group", f"every row needs a group, a whole number from 0 to {count - 1}")
    return found.long()
