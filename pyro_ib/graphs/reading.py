"""Checks of a ``torch_geometric`` ``Data``, and its parts in the forms that the rest works on."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyro
import torch
from scipy import sparse
from sklearn.preprocessing import normalize
from torch import Tensor

from pyro_ib.nn.sparse import Pattern, SparseRows
from pyro_ib.utils import checks

POSITION_WIDTH = 256
"""The width of the features that stand in for a graph's own when it has none."""
SPARSE_BELOW = 0.25

Rows: TypeAlias = np.ndarray | sparse.csr_array
T = TypeVar("T")
_recent: dict[Hashable, tuple[list[Any], Any]] = {}


def cached(parts: Sequence[Any], settings: Hashable, build: Callable[[], T]) -> T:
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
    if hasattr(data, "edge_types"):
        raise TypeError(
            "this pair takes one type of node; for a HeteroData, build ib.GIB(data.num_node_features, "
            "num_classes, labelled_type=..., edge_types=data.edge_types)"
        )
    if getattr(data, "edge_index", None) is None:
        raise TypeError(
            f"expected a torch_geometric Data with an edge_index, not {type(data).__name__} without one"
        )
    x, y = getattr(data, "x", None), getattr(data, "y", None)
    if x is not None:
        nodes = np.shape(x)[0]
    elif y is not None and "num_nodes" not in data:
        nodes = len(y)
    else:
        nodes = data.num_nodes
    if not nodes:
        raise ValueError("the graph is empty: it has no nodes")
    return int(nodes)


def edge_list(data: Any, nodes: int) -> np.ndarray:
    """Return the sources and targets, [2, edges]."""
    return node_pairs("edge_index", data.edge_index, nodes)


def node_pairs(name: str, value: Any, nodes: int | Sequence[int]) -> np.ndarray:
    """Return pairs of node numbers, [2, pairs]. ``nodes`` may count the sources and the targets apart."""
    edges = checks.tensor(name, value).cpu()
    if edges.ndim != 2 or len(edges) != 2:
        raise ValueError(f"{name} must have shape [2, edges], not {list(edges.shape)}")
    counts = [nodes] if isinstance(nodes, int) else list(nodes)
    bad = (edges < 0) | (edges >= torch.tensor(counts, device="cpu")[:, None]) | (edges != edges.long())
    ranges = " and ".join(f"0 to {count - 1}" for count in counts)
    checks.refuse(bad, edges, name, f"the graph's nodes are numbered {ranges}")
    return edges.long().numpy()


def parts(data: Any) -> list[Any]:
    """Return the tensors that a prepared graph is made from, labels aside."""
    return [getattr(data, name, None) for name in ("x", "edge_index", "edge_weight", "edge_attr", "batch")]


def edge_weights(value: Any, edges: int) -> Tensor | None:
    """Return a weight for each edge, if there are any."""
    if value is None:
        return None
    weights = checks.tensor("edge_weight", value)
    if weights.shape not in ((edges,), (edges, 1)):
        raise ValueError(
            f"edge_weight must have shape [{edges}], one for each edge, not {list(weights.shape)}"
        )
    weights = weights.reshape(edges)
    bad = ~weights.isfinite() | (weights < 0)
    checks.refuse(
        bad, weights, "edge_weight", "weights must be finite and not negative; put signs in edge_attr"
    )
    return weights


def edge_rows(value: Any, edges: int, width: int) -> Tensor | None:
    """Return the edges' features, [edges, width], for a pair that was built to read them."""
    if not width:
        checks.unused("unless the pair is built with edge_features=", edge_attr=value is not None)
        return None
    if value is None:
        raise ValueError(f"the graph has no edge_attr, but the pair has edge_features={width}")
    rows = checks.tensor("edge_attr", value)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.shape != (edges, width):
        raise ValueError(f"edge_attr must have shape [{edges}, {width}], not {list(rows.shape)}")
    checks.refuse(~rows.isfinite(), rows, "edge_attr", "features must be finite; fill missing values")
    return rows


def members(batch: Any, nodes: int) -> np.ndarray:
    """Return the number, from 0, of each node's graph."""
    if batch is None:
        return np.zeros(nodes, np.int64)
    given = checks.tensor("batch", batch).cpu().numpy()
    if given.shape != (nodes,):
        raise ValueError(f"batch must name each node's graph, with shape [{nodes}], not {list(given.shape)}")
    return np.unique(given, return_inverse=True)[1]


def distinct(edges: np.ndarray, weights: Tensor | None, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return ``target * nodes + source`` of each linked pair, in order, and the heaviest edge that links it.

    Self-loops are left out.
    """
    order = np.flatnonzero(edges[0] != edges[1])
    if weights is not None:
        order = order[np.argsort(-weights.detach().cpu().double().numpy()[order], kind="stable")]
    keys, first = np.unique(edges[1, order] * nodes + edges[0, order], return_index=True)
    return keys, order[first]


def adjacency(edges: np.ndarray, nodes: int) -> sparse.csr_array:
    """Return the 0/1 matrix whose row v holds the sources of v's edges, without self-loops or repeats."""
    source, target = edges[:, edges[0] != edges[1]]
    return nonzero_pattern(
        sparse.coo_array((np.ones(len(source), np.float32), (target, source)), (nodes, nodes))
    )


def nonzero_pattern(matrix: Any) -> sparse.csr_array:
    """Return 1 wherever ``matrix`` is positive, with sorted columns."""
    return sparse.csr_array(sparse.csr_array(matrix) > 0, dtype=np.float32).sorted_indices()


def feature_rows(x: Any, width: int, name: str = "x") -> Rows | None:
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
            raise ValueError(f"{name} must have shape [rows, {width}], not {list(x.shape)}")
        x = sparse.csr_array(x, dtype=np.float64, copy=True)
        x.sum_duplicates()
        x.eliminate_zeros()
        if not np.isfinite(x.data).all():
            raise ValueError(
                f"{name} holds NaN or an infinite value: features must be finite; fill missing values"
            )
        return x if x.nnz < SPARSE_BELOW * x.shape[0] * width else x.toarray()
    x = checks.tensor(name, x).detach()
    dtype = torch.float64 if x.dtype in (torch.float64, torch.int64, torch.int32) else torch.float32
    with pyro.validation_enabled(True):
        dense = checks.features(x.cpu(), [width], dtype, name).numpy()
    return sparse.csr_array(dense) if np.count_nonzero(dense) < SPARSE_BELOW * dense.size else dense


def positions(links: sparse.csr_array, batch: np.ndarray) -> np.ndarray:
    """Return features for a graph with none: a fixed random code for each place in a graph, smoothed."""
    order = np.argsort(batch, kind="stable")
    places = (np.arange(len(batch)) - np.searchsorted(batch[order], batch[order]))[np.argsort(order)]
    codes = np.random.default_rng(0).standard_normal((places.max() + 1, POSITION_WIDTH), np.float32)[places]
    mean = normalize(nonzero_pattern(links + links.T + sparse.eye_array(links.shape[0])), "l1")
    for _ in range(4):
        codes = mean @ codes
    return normalize(codes)


def as_features(rows: Rows, dtype: torch.dtype) -> Tensor | SparseRows:
    """Return features in the form that the layers take."""
    if isinstance(rows, np.ndarray):
        return torch.tensor(rows, dtype=dtype, device="cpu")
    return SparseRows(Pattern.of(rows), torch.tensor(rows.data, dtype=dtype, device="cpu"))


def precision(rows: Rows, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that features must keep until they are centred: float64, if ``dtype`` blurs them."""
    if isinstance(rows, np.ndarray):
        return torch.float64 if checks.blurred(torch.from_numpy(rows), dtype) else dtype
    # Only a column that is stored for many nodes can have an offset, and it is judged on those nodes.
    by_column = rows.tocsc()
    frequent = np.flatnonzero(np.diff(by_column.indptr) >= 0.05 * rows.shape[0])
    stored = (by_column.data[by_column.indptr[column] : by_column.indptr[column + 1]] for column in frequent)
    return torch.float64 if any(checks.blurred(torch.from_numpy(each), dtype) for each in stored) else dtype


def as_rows(x: Tensor | SparseRows) -> Rows:
    """Undo ``as_features``."""
    if isinstance(x, Tensor):
        return x.cpu().numpy()
    pattern = x.pattern.to("cpu")
    shape = len(pattern.row_starts), len(pattern.column_starts)
    return sparse.csr_array((x.values.cpu().numpy(), (pattern.row.numpy(), pattern.column.numpy())), shape)


def node_mask(name: str, value: Any, nodes: int) -> Tensor:
    """Return a flag for each node, from flags or from a list of node numbers."""
    mask = checks.tensor(name, value)
    whole = mask.ndim == 1 and mask.dtype != torch.bool and bool((mask == mask.long()).all())
    if mask.shape in ((nodes,), (nodes, 1)) and (
        mask.dtype == torch.bool or ((mask == 0) | (mask == 1)).all()
    ):
        return mask.reshape(nodes).bool()
    if mask.ndim == 2 and len(mask) == nodes:
        raise ValueError(
            f"{name} holds {mask.shape[1]} splits, where one flag a node is needed; "
            f"choose one, as in data.{name} = data.{name}[:, 0]"
        )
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
    mask = torch.ones(nodes, dtype=torch.bool, device="cpu")
    for name in ("val_mask", "test_mask"):
        if getattr(data, name, None) is not None:
            mask &= ~node_mask(name, getattr(data, name), nodes).cpu()
    return mask


def masked_targets(data: Any, mask: Tensor) -> Tensor | None:
    """Return the targets under ``mask`` and NaN elsewhere, so that the others are not even checked.

    In a batch from a neighbour loader, only the first ``batch_size`` nodes are there for their labels.
    """
    if getattr(data, "y", None) is None:
        return None
    y = checks.tensor("y", data.y)
    if y.shape[:1] != mask.shape:
        raise ValueError(f"y must have {len(mask)} rows, one for each node, not shape {list(y.shape)}")
    if "batch_size" in data:
        mask = mask & (torch.arange(len(mask), device=mask.device) < int(data["batch_size"]))
    y = y if y.is_floating_point() else y.double() if y.is_cpu else y.float()
    return y.where(mask.to(y.device).view(-1, *[1] * (y.ndim - 1)), torch.nan)


def has_target(y: Tensor) -> Tensor:
    """Return which nodes have a class, or any number."""
    return ~y.isnan().reshape(len(y), -1).all(-1) if y.is_floating_point() else y >= 0
