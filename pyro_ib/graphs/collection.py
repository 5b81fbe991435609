"""Many small graphs, laid end to end, which the rest of the library cuts and joins as rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler, Subset, SubsetRandomSampler

from pyro_ib.graphs import reading
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Ragged

NODES, EDGES, BONDS = range(3)


class Members:
    """Nodes, edges or bonds in the order of their graphs, as the neighbour laws take them."""

    def __init__(self, sizes: np.ndarray, device: torch.device) -> None:
        starts, row = sizes.cumsum() - sizes, np.repeat(np.arange(len(sizes)), sizes)
        self.sizes, self.row_starts, self.row = (torch.tensor(a, device=device) for a in (sizes, starts, row))

    def row_sizes(self) -> Tensor:
        return self.sizes

    def row_sums(self, entries: Tensor) -> Tensor:
        return entries.new_zeros(*entries.shape[:-1], len(self.sizes)).index_add(-1, self.row, entries)

    @property
    def places(self) -> Tensor:
        """Each one's number within its graph."""
        return torch.arange(len(self.row), device=self.row.device) - self.row_starts[self.row]


@dataclass(frozen=True, eq=False)
class Graphs(Ragged):
    """A bond is all the edges between two nodes, in either direction, or else a node that has no edge.

    Attributes:
        sizes: [graphs, 3], the nodes, edges and bonds of each.
        ends: [2, bonds].
        bond: Each edge's bond.
    """

    sizes: np.ndarray
    x: Tensor
    edge_index: Tensor
    ends: Tensor
    bond: Tensor
    edge_attr: Tensor | None
    edge_weight: Tensor | None
    y: Tensor | None

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def nodes(self) -> Members:
        return Members(self.sizes[:, NODES], self.x.device)

    @cached_property
    def edges(self) -> Members:
        return Members(self.sizes[:, EDGES], self.x.device)

    @cached_property
    def bonds(self) -> Members:
        return Members(self.sizes[:, BONDS], self.x.device)

    @cached_property
    def _starts(self) -> np.ndarray:
        return self.sizes.cumsum(0) - self.sizes

    def tensors(self) -> list[Tensor]:
        return [each for field in fields(self) if isinstance(each := getattr(self, field.name), Tensor)]

    def to(self, device: torch.device) -> Self:
        if self.x.device == device:
            return self
        held = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: Any = {name: each.to(device) for name, each in held.items() if isinstance(each, Tensor)}
        return replace(self, **moved)

    def take(self, rows: Tensor | slice) -> "Graphs":
        chosen = np.arange(len(self))[rows] if isinstance(rows, slice) else rows.cpu().numpy()
        sizes = self.sizes[chosen]
        shifts = self._starts[chosen] - (sizes.cumsum(0) - sizes)

        def shift(kind: int, of: int) -> Tensor:
            return torch.from_numpy(np.repeat(shifts[:, kind], sizes[:, of])).to(self.x.device)

        nodes, edges, bonds = (
            shift(kind, kind) + torch.arange(sizes[:, kind].sum(), device=self.x.device) for kind in range(3)
        )
        return Graphs(
            sizes,
            self.x.index_select(0, nodes),
            self.edge_index.index_select(1, edges) - shift(NODES, EDGES),
            self.ends.index_select(1, bonds) - shift(NODES, BONDS),
            self.bond.index_select(0, edges) - shift(BONDS, EDGES),
            None if self.edge_attr is None else self.edge_attr.index_select(0, edges),
            None if self.edge_weight is None else self.edge_weight[edges],
            None if self.y is None else self.y[torch.from_numpy(chosen).to(self.y.device)],
        )

    @classmethod
    def joined(cls, parts: Sequence["Graphs"]) -> "Graphs":
        totals = np.array([part.sizes.sum(0) for part in parts])
        starts = totals.cumsum(0) - totals

        def numbered(name: str, kind: int) -> Tensor:
            shifted = zip(parts, starts[:, kind].tolist(), strict=True)
            return torch.cat([getattr(part, name) + start for part, start in shifted], -1)

        def stacked(name: str) -> Any:
            return _all_or_none(name, [getattr(part, name) for part in parts], torch.cat)

        return Graphs(
            np.concatenate([part.sizes for part in parts]),
            stacked("x"),
            numbered("edge_index", NODES),
            numbered("ends", NODES),
            numbered("bond", BONDS),
            *map(stacked, ("edge_attr", "edge_weight", "y")),
        )


@dataclass(frozen=True)
class Collector:
    """Checks a ``Data``, a ``Batch``, or a list, dataset or loader of them, and returns their ``Graphs``."""

    in_features: int
    edge_features: int
    targets: Callable[[Any, int], Tensor] | None

    def __call__(self, data: Any, like: Tensor) -> Graphs:
        if isinstance(data, Graphs):
            return data.to(like.device)
        # Results follow the order of the graphs, which a shuffle would lose.
        if isinstance(data, DataLoader) and isinstance(data.sampler, RandomSampler | SubsetRandomSampler):
            whole = isinstance(data.sampler, RandomSampler)
            data = data.dataset if whole else Subset(data.dataset, data.sampler.indices)  # type: ignore[union-attr]
        one = hasattr(data, "edge_index") and not hasattr(data, "indices")
        several = isinstance(data, Iterable | Dataset) and not (one or hasattr(data, "edge_types"))
        parts = list(data) if several else [data]
        if not parts:
            raise ValueError("there are no graphs: the list is empty")
        if all(isinstance(part, Graphs) for part in parts):
            return (parts[0] if len(parts) == 1 else Graphs.joined(parts)).to(like.device)
        read = []
        for place, part in enumerate(parts):
            try:
                read.append(self._read(part))
            except (TypeError, ValueError) as error:
                raise (error if one else type(error)(f"graph {place}: {error}")) from None
        counts, x, edges, attr, weight, y = zip(*read, strict=True)
        starts = np.cumsum([0, *map(len, x)])
        edge_index = np.concatenate([each + start for each, start in zip(edges, starts, strict=False)], 1)
        sizes: Any = np.concatenate(counts)
        ends, bond = _bonds(edge_index, starts[-1])
        bonds = np.bincount(np.repeat(np.arange(len(sizes)), sizes[:, NODES])[ends[0]])
        labels = _all_or_none("y", y, _targets)
        return Graphs(
            np.c_[sizes, bonds],
            checks.narrowed("x", torch.cat(x), like.dtype),
            torch.from_numpy(edge_index),
            torch.from_numpy(ends),
            torch.from_numpy(bond),
            _all_or_none(
                "edge_attr", attr, lambda each: checks.narrowed("edge_attr", torch.cat(each), like.dtype)
            ),
            _all_or_none("edge_weight", weight, lambda each: torch.cat(each).to(like.dtype)),
            self.targets(labels, len(sizes)) if self.targets and labels is not None else None,
        ).to(like.device)

    def _read(self, data: Any) -> tuple[Any, ...]:
        nodes = reading.node_count(data)
        edges = reading.edge_list(data, nodes)
        sizes = _sizes(getattr(data, "batch", None), edges, nodes)
        x, y = getattr(data, "x", None), self.targets and getattr(data, "y", None)
        if x is None or not self.in_features:
            reading.feature_rows(x, self.in_features)
            x = torch.ones(nodes, 1, device="cpu")
        attr = getattr(data, "edge_attr", None)
        attr = (
            torch.zeros(0, self.edge_features, device="cpu")
            if self.edge_features and not edges.size
            else attr
        )
        attr = reading.edge_rows(attr, edges.shape[1], self.edge_features)
        weight = reading.edge_weights(getattr(data, "edge_weight", None), edges.shape[1])
        if y is not None:
            y = checks.tensor("y", y).cpu()
            if y.numel() % len(sizes):
                raise ValueError(f"y has shape {list(y.shape)}, but there are {len(sizes)} graphs")
            y = y.reshape(len(sizes), -1)
        x = checks.tensor("x", x)
        x = checks.features(x, [self.in_features or 1], x.dtype).cpu()
        return sizes, x, edges, *(each if each is None else each.cpu() for each in (attr, weight)), y


def _sizes(batch: Any, edges: np.ndarray, nodes: int) -> np.ndarray:
    if batch is None:
        return np.array([[nodes, edges.shape[1]]])
    graph = reading.members(batch, nodes)
    first, second = graph[edges]
    if (first != second).any() or (np.diff(graph) < 0).any() or (np.diff(first) < 0).any():
        raise ValueError(
            "a batch must list its nodes and edges graph by graph, with no edge between two graphs, "
            "as Batch.from_data_list does"
        )
    return np.stack([np.bincount(each, minlength=graph[-1] + 1) for each in (graph, first)], 1)


def _bonds(edges: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    lone = np.flatnonzero(np.bincount(edges.ravel(), minlength=nodes) == 0)
    keys, bond = np.unique(
        np.r_[edges.min(0) * nodes + edges.max(0), lone * (nodes + 1)], return_inverse=True
    )
    return np.stack(np.divmod(keys, nodes)), bond[: edges.shape[1]]


def _targets(parts: Sequence[Tensor]) -> Tensor:
    if len(widths := sorted({part.shape[1] for part in parts})) > 1:
        raise ValueError(
            f"y must hold the targets of a whole graph, but it has {widths[0]} values in one graph and "
            f"{widths[-1]} in another; for the labels of nodes, use GIB"
        )
    return torch.cat(list(parts))


def _all_or_none(name: str, parts: Sequence[Any], join: Callable[[Any], Tensor]) -> Tensor | None:
    absent = [place for place, part in enumerate(parts) if part is None]
    if absent and len(absent) < len(parts):
        mark = "; mark an unknown target with -1 or NaN" * (name == "y")
        raise ValueError(f"graph {absent[0]} has no {name}, but others have{mark}")
    return None if absent else join(list(parts))
