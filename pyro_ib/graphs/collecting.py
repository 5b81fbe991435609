"""Checks a user's many small graphs, and lays them end to end."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler, Subset, SubsetRandomSampler

from pyro_ib.graphs import reading
from pyro_ib.graphs.collection import NODES, Graphs, stacked, stacked_censoring
from pyro_ib.utils import checks


class _Checked(NamedTuple):
    """One ``Data`` or ``Batch``, on the host.

    Attributes:
        sizes: The nodes and edges of each of its graphs, [graphs, 2].
        order: Numbers that sort each graph's nodes into their canonical order.
    """

    sizes: np.ndarray
    x: Tensor
    edge_index: np.ndarray
    order: np.ndarray
    edge_attr: Tensor | None
    edge_weight: Tensor | None
    y: Tensor | None
    censored: Tensor | None


@dataclass(frozen=True)
class Collector:
    """Checks a ``Data``, a ``Batch``, or a list, dataset or loader of them, and returns their ``Graphs``.

    Attributes:
        targets: Checks the targets of so many graphs. Without it they are not read.
        integers: Whether integer features stay integers, as an embedding layer needs.
        scaled: Whether a scaler comes first, so that features with a large offset can stay in float64.
    """

    in_features: int
    edge_features: int
    targets: Callable[[Any, int], Tensor] | None
    integers: bool = False
    scaled: bool = True

    def __call__(self, data: Any, like: Tensor) -> Graphs:
        if isinstance(data, Graphs):
            return data.to(like.device)
        if _is_one(data):
            return self._joined([self._checked(data)], like.dtype).to(like.device)

        parts = list(_unshuffled(data))
        if not parts:
            raise ValueError("there are no graphs: the list is empty")
        if all(isinstance(part, Graphs) for part in parts):
            return Graphs.joined(parts).to(like.device)
        checked = []
        for place, part in enumerate(parts):
            try:
                checked.append(self._checked(part))
            except (TypeError, ValueError) as error:
                raise type(error)(f"graph {place}: {error}") from None
        return self._joined(checked, like.dtype).to(like.device)

    def _checked(self, data: Any) -> _Checked:
        nodes = _node_count(data)
        edge_index = reading.edge_list(data, nodes)
        edges = edge_index.shape[1]
        sizes = _sizes(getattr(data, "batch", None), edge_index, nodes)

        edge_attr = getattr(data, "edge_attr", None)
        if self.edge_features and not edges:
            edge_attr = torch.zeros(0, self.edge_features, dtype=torch.long, device="cpu")
        edge_attr = reading.edge_rows(edge_attr, edges, self.edge_features)
        edge_weight = reading.edge_weights(getattr(data, "edge_weight", None), edges)

        y = _by_graph(data, "y", len(sizes)) if self.targets else None
        censored = None if y is None else _censoring(data, y)
        return _Checked(
            sizes,
            self._node_features(getattr(data, "x", None), nodes),
            edge_index,
            _canonical_order(data, nodes),
            None if edge_attr is None else edge_attr.cpu(),
            None if edge_weight is None else edge_weight.cpu(),
            y,
            censored,
        )

    def _node_features(self, x: Any, nodes: int) -> Tensor:
        if x is None or not self.in_features:
            reading.feature_rows(x, self.in_features)  # Raises unless both say that there are none.
            return torch.ones(nodes, 1, device="cpu")
        x = checks.tensor("x", x)
        return checks.features(x, [self.in_features], x.dtype).cpu()

    def _joined(self, parts: Sequence[_Checked], dtype: torch.dtype) -> Graphs:
        sizes = np.concatenate([part.sizes for part in parts])
        starts = np.cumsum([0, *(len(part.x) for part in parts)])
        shifted = [part.edge_index + start for part, start in zip(parts, starts[:-1], strict=True)]
        edge_index = np.concatenate(shifted, 1)
        bond_ends, edge_bond = _bonds(edge_index, starts[-1])

        node_graph = np.repeat(np.arange(len(sizes)), sizes[:, NODES])
        bond_graph = node_graph[bond_ends[0]]
        node_rank = _ranks(node_graph, np.concatenate([part.order for part in parts]))
        bond_rank = _ranks(bond_graph, *np.sort(node_rank[bond_ends], axis=0))

        edge_attr = stacked("edge_attr", [part.edge_attr for part in parts])
        edge_weight = stacked("edge_weight", [part.edge_weight for part in parts])
        y, censored = self._joined_targets(parts, len(sizes))
        return Graphs(
            np.c_[sizes, np.bincount(bond_graph)],
            x=self._typed("x", torch.cat([part.x for part in parts]), dtype),
            edge_index=torch.from_numpy(edge_index),
            bond_ends=torch.from_numpy(bond_ends),
            edge_bond=torch.from_numpy(edge_bond),
            node_rank=torch.from_numpy(node_rank),
            bond_rank=torch.from_numpy(bond_rank),
            edge_attr=None if edge_attr is None else self._typed("edge_attr", edge_attr, dtype),
            edge_weight=None if edge_weight is None else edge_weight.to(dtype),
            y=y,
            censored=censored,
        )

    def _joined_targets(self, parts: Sequence[_Checked], graphs: int) -> tuple[Tensor | None, Tensor | None]:
        widths = sorted({part.y.shape[1] for part in parts if part.y is not None})
        if len(widths) > 1:
            raise ValueError(
                f"y must hold the targets of a whole graph, but it has {widths[0]} values in one graph and "
                f"{widths[-1]} in another; for the labels of nodes, use GIB"
            )
        given = stacked("y", [part.y for part in parts])
        if given is None or self.targets is None:
            return None, None
        y = self.targets(given, graphs)
        censored = stacked_censoring([part.y for part in parts], [part.censored for part in parts])
        return y, None if censored is None else censored.reshape(y.shape).to(y.dtype)

    def _typed(self, name: str, features: Tensor, dtype: torch.dtype) -> Tensor:
        if self.integers and not features.is_floating_point():
            return features.long()
        if not self.scaled:
            return checks.narrowed(name, features, dtype)
        return features.to(torch.float64 if checks.blurred(features.detach(), dtype) else dtype)


def _is_one(data: Any) -> bool:
    """Whether ``data`` is one ``Data`` or ``Batch``, or else nothing that could hold several."""
    is_dataset = hasattr(data, "indices")
    is_graph = hasattr(data, "edge_types") or (hasattr(data, "edge_index") and not is_dataset)
    return is_graph or not isinstance(data, Iterable | Dataset)


def _unshuffled(data: Any) -> Iterable[Any]:
    """Results follow the order of the graphs, which a loader's shuffle would lose."""
    if isinstance(data, DataLoader) and isinstance(data.sampler, RandomSampler):
        data = data.dataset
    elif isinstance(data, DataLoader) and isinstance(data.sampler, SubsetRandomSampler):
        data = Subset(data.dataset, data.sampler.indices)
    return data


def _node_count(data: Any) -> int:
    """Here ``y`` belongs to the graph, so the nodes of a featureless one are those that its edges name."""
    edge_index = getattr(data, "edge_index", None)
    if edge_index is None or getattr(data, "x", None) is not None or "num_nodes" in data:
        return reading.node_count(data)
    if getattr(data, "batch", None) is not None:
        return len(data.batch)
    edges = checks.tensor("edge_index", edge_index)
    if not edges.numel():
        raise ValueError("a graph with neither features nor edges needs num_nodes")
    return int(edges.max()) + 1


def _sizes(batch: Any, edge_index: np.ndarray, nodes: int) -> np.ndarray:
    if batch is None:
        return np.array([[nodes, edge_index.shape[1]]])
    node_graph = reading.members(batch, nodes)
    source_graph, target_graph = node_graph[edge_index]
    in_order = (np.diff(node_graph) >= 0).all() and (np.diff(source_graph) >= 0).all()
    if not in_order or (source_graph != target_graph).any():
        raise ValueError(
            "a batch must list its nodes and edges graph by graph, with no edge between two graphs, "
            "as Batch.from_data_list does"
        )
    node_counts = np.bincount(node_graph)
    return np.c_[node_counts, np.bincount(source_graph, minlength=len(node_counts))]


def _by_graph(data: Any, name: str, graphs: int) -> Tensor | None:
    """Return an attribute as [graphs, values]."""
    given = getattr(data, name, None)
    if given is None:
        return None
    values = checks.tensor(name, given).cpu()
    if values.numel() % graphs:
        raise ValueError(f"{name} has shape {list(values.shape)}, but there are {graphs} graphs")
    return values.reshape(graphs, -1)


def _censoring(data: Any, y: Tensor) -> Tensor | None:
    censored = _by_graph(data, "censored", len(y))
    if censored is None:
        return None
    if censored.shape != y.shape or censored.dtype == torch.bool or (censored != censored.sign()).any():
        raise ValueError(
            "censored must hold a number for each target: -1 if the true value is below y, "
            "1 if it is above, and 0 if y is exact"
        )
    return censored


def _canonical_order(data: Any, nodes: int) -> np.ndarray:
    given = getattr(data, "canonical_rank", None)
    if given is None:
        return np.arange(nodes)
    order = checks.tensor("canonical_rank", given).cpu().numpy()
    if order.shape != (nodes,):
        raise ValueError(f"canonical_rank must have shape [{nodes}], not {list(order.shape)}")
    return order


def _bonds(edge_index: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of each bond, [2, bonds], and the bond of each edge."""
    isolated = np.flatnonzero(np.bincount(edge_index.ravel(), minlength=nodes) == 0)
    lower = np.r_[edge_index.min(0), isolated]
    upper = np.r_[edge_index.max(0), isolated]
    keys, bond = np.unique(lower * nodes + upper, return_inverse=True)
    return np.stack(np.divmod(keys, nodes)), bond[: edge_index.shape[1]]


def _ranks(graph: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Return each member's number within its graph, once that is sorted by ``keys``."""
    order = np.lexsort([*reversed(keys), graph])
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(graph)) - np.searchsorted(graph, graph)
    return ranks
