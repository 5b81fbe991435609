"""Checks of a ``torch_geometric`` ``Data``, and its parts in the forms that the rest works on."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyro
import torch
from scipy import sparse
from sklearn.preprocessing import normalize
from torch import Tensor

from pyro_ib import checks
from pyro_ib.graphs.similarity import Rows
from pyro_ib.nn.sparse import Pattern, SparseRows

POSITION_WIDTH = 256
"""The width of the features that stand in for a graph's own when it has none."""
SPARSE_BELOW = 0.25

T = TypeVar("T")
_recent: dict[Hashable, tuple[list[Any], Any]] = {}


def remembered(parts: Sequence[Any], settings: Hashable, build: Callable[[], T]) -> T:
    """Return ``build()``, or its last result if ``parts`` are the same tensors and are unchanged.

    A result is dropped when one of its tensors is, or when eight newer ones exist.
    """
    tensors = [part for part in parts if part is not None]
    if not all(isinstance(part, Tensor) and not part.is_inference() for part in tensors):
        return build()  # Nothing tells when these are written to.
    key = (settings, *(part if part is None else (id(part), part._version) for part in parts))
    entry = _recent.pop(key, None)
    if entry is None:
        with torch.inference_mode(False):
            entry = [weakref.ref(part, lambda _: _recent.pop(key, None)) for part in tensors], build()
    _recent[key] = entry
    for old in list(_recent)[:-8]:
        _recent.pop(old, None)
    return entry[1]


def node_count(data: Any) -> int:
    """Return the number of nodes of ``data``, which must be a graph."""
    if getattr(data, "edge_index", None) is None:
        raise TypeError(
            f"expected a torch_geometric Data with an edge_index, not {type(data).__name__} without one"
        )
    x, y = getattr(data, "x", None), getattr(data, "y", None)
    nodes = (
        np.shape(x)[0]
        if x is not None
        else len(y)
        if y is not None and "num_nodes" not in data
        else data.num_nodes
    )
    if not nodes:
        raise ValueError("the graph is empty: it has no nodes")
    return int(nodes)


def edge_list(data: Any, nodes: int) -> np.ndarray:
    """Return the sources and targets, [2, edges]."""
    edges = checks.tensor("edge_index", data.edge_index).cpu()
    if edges.ndim != 2 or len(edges) != 2:
        raise ValueError(f"edge_index must have shape [2, edges], not {list(edges.shape)}")
    bad = (edges < 0) | (edges >= nodes) | (edges != edges.long())
    checks.refuse(bad, edges, "edge_index", f"the graph's nodes are numbered 0 to {nodes - 1}")
    return edges.long().numpy()


def adjacency(edges: np.ndarray, nodes: int) -> sparse.csr_array:
    """Return the 0/1 matrix whose row v marks the sources of v's edges, without self-loops or repeats."""
    source, target = edges[:, edges[0] != edges[1]]
    return marks(sparse.coo_array((np.ones(len(source), np.float32), (target, source)), (nodes, nodes)))


def marks(matrix: Any) -> sparse.csr_array:
    """Return 1 wherever ``matrix`` is positive, with sorted columns."""
    return sparse.csr_array(sparse.csr_array(matrix) > 0, dtype=np.float32).sorted_indices()


def feature_rows(x: Any, width: int) -> Rows | None:
    """Return finite features of the given width, as a sparse matrix if most are zero."""
    if x is None or not width:
        if x is None and width:
            raise ValueError(
                f"the graph has no features x, but the pair expects {width}; build it with in_features=0"
            )
        if x is not None and np.shape(x)[-1]:
            raise ValueError(
                f"the graph has features x of shape {list(np.shape(x))}, but the pair has in_features=0"
            )
        return None
    if isinstance(x, Tensor) and x.layout != torch.strided and x.ndim == 2:
        x = x.detach().cpu().to_sparse_coo().coalesce()
        x = sparse.coo_array((x.values().double().numpy(), tuple(x.indices().numpy())), tuple(x.shape))
    if sparse.issparse(x):
        if x.shape[1] != width:
            raise ValueError(f"x must have shape [rows, {width}], not {list(x.shape)}")
        x = sparse.csr_array(x, dtype=np.float64, copy=True)
        x.sum_duplicates()
        x.eliminate_zeros()
        if not np.isfinite(x.data).all():
            raise ValueError("x holds NaN or an infinite value: features must be finite; fill missing values")
        return x if x.nnz < SPARSE_BELOW * x.shape[0] * width else x.toarray()
    x = checks.tensor("x", x).detach()
    with pyro.validation_enabled(True):
        dense = checks.features(x, [width], torch.promote_types(x.dtype, torch.float32)).cpu().numpy()
    return sparse.csr_array(dense) if np.count_nonzero(dense) < SPARSE_BELOW * dense.size else dense


def positions(links: sparse.csr_array) -> np.ndarray:
    """Return features for a graph with none: a fixed random code for each node number, smoothed."""
    codes = np.random.default_rng(0).standard_normal((links.shape[0], POSITION_WIDTH), np.float32)
    mean = normalize(marks(links + links.T + sparse.eye_array(links.shape[0])), "l1")
    for _ in range(4):
        codes = mean @ codes
    return normalize(codes)


def as_features(rows: Rows, dtype: torch.dtype) -> Tensor | SparseRows:
    """Return features in the form that the layers take."""
    if isinstance(rows, np.ndarray):
        return torch.tensor(rows, dtype=dtype)
    return SparseRows(Pattern.of(rows), torch.tensor(rows.data, dtype=dtype))


def node_mask(name: str, value: Any, nodes: int) -> Tensor:
    """Return a flag for each node, from flags or from a list of node numbers."""
    mask = checks.tensor(name, value)
    whole = mask.ndim == 1 and mask.dtype != torch.bool and bool((mask == mask.long()).all())
    if mask.shape in ((nodes,), (nodes, 1)) and (
        mask.dtype == torch.bool or ((mask == 0) | (mask == 1)).all()
    ):
        return mask.reshape(nodes).bool()
    if not whole:
        raise ValueError(f"{name} must be one flag a node, of shape [{nodes}], not {list(mask.shape)}")
    checks.refuse(
        (mask < 0) | (mask >= nodes), mask, name, f"the graph's nodes are numbered 0 to {nodes - 1}"
    )
    return torch.zeros(nodes, dtype=torch.bool, device=mask.device).index_fill(0, mask.long(), True)


def training_mask(data: Any, nodes: int) -> Tensor:
    """Return ``train_mask`` or, without one, the nodes that no other mask holds out."""
    if getattr(data, "train_mask", None) is not None:
        return node_mask("train_mask", data.train_mask, nodes)
    mask = torch.ones(nodes, dtype=torch.bool)
    for name in ("val_mask", "test_mask"):
        if getattr(data, name, None) is not None:
            mask &= ~node_mask(name, getattr(data, name), nodes).cpu()
    return mask


def masked_labels(data: Any, mask: Tensor, classes: int) -> Tensor | None:
    """Return the labels under ``mask``, and -1 elsewhere. The others are not even checked."""
    if getattr(data, "y", None) is None:
        return None
    y = checks.one_per_row(checks.tensor("y", data.y), len(mask))
    y = y if y.is_floating_point() else y.long()
    return checks.labels(y.where(mask.to(y.device), -1), len(mask), classes)
