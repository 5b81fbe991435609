"""Many small graphs, laid end to end, which the rest of the library cuts and joins as rows."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pyro_ib.information.columns import row_hashes
from pyro_ib.utils.inputs import Ragged

NODES, EDGES, BONDS = range(3)
"""The columns of ``Graphs.sizes``."""
HASH_ROUNDS = 6


class Members:
    """The nodes, the edges or the bonds of a batch, graph after graph.

    Attributes:
        sizes: How many each graph has, [graphs].
        graph: The graph of each, [members].
    """

    def __init__(self, sizes: np.ndarray, device: torch.device, ranks: Tensor | None = None) -> None:
        self.sizes = torch.tensor(sizes, device=device)
        self.graph = torch.tensor(np.repeat(np.arange(len(sizes)), sizes), device=device)
        self._ranks = ranks

    @property
    def places(self) -> Tensor:
        """Each one's number within its graph."""
        starts = self.sizes.cumsum(0) - self.sizes
        return torch.arange(len(self.graph), device=self.graph.device) - starts[self.graph]

    @property
    def ranks(self) -> Tensor:
        """Each one's number in its graph's canonical order, if there is one, and otherwise its place."""
        return self.places if self._ranks is None else self._ranks

    def sum(self, values: Tensor) -> Tensor:
        """Add up [members, width] within each graph."""
        return values.new_zeros(len(self.sizes), values.shape[1]).index_add(0, self.graph, values)

    def mean(self, values: Tensor) -> Tensor:
        """Average [members, width] within each graph."""
        return self.sum(values) / self.sizes[:, None]

    def max(self, values: Tensor) -> Tensor:
        """Return the greatest of 0 and [members, width] within each graph."""
        return positive_max(values, self.graph, len(self.sizes))

    def broadcast(self, values: Tensor) -> Tensor:
        """Give each member its graph's row of ``values``."""
        return values.index_select(0, self.graph)


class Subgraph(NamedTuple):
    """How much of each node and edge is kept: 0 or 1, or between them for a relaxed draw or a probability."""

    nodes: Tensor
    edges: Tensor


def positive_max(values: Tensor, index: Tensor, count: int) -> Tensor:
    """Return, for each of ``count`` places, the greatest of 0 and the rows that ``index`` sends there."""
    places = index.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    return values.new_zeros(count, *values.shape[1:]).scatter_reduce(0, places, values, "amax")


@dataclass(frozen=True, eq=False)
class Graphs(Ragged):
    """A batch of graphs. A *bond* is all the edges between two nodes, or else a node that has no edge.

    Attributes:
        sizes: The nodes, edges and bonds of each graph, [graphs, 3].
        bond_ends: The two nodes of each bond, [2, bonds].
        edge_bond: The bond of each edge.
        node_rank: Each node's number in its graph's canonical order.
        bond_rank: The same for each bond.
        censored: For each entry of ``y``: -1 if the true value lies below it, 1 if above, 0 if it is exact.
    """

    sizes: np.ndarray
    x: Tensor
    edge_index: Tensor
    bond_ends: Tensor
    edge_bond: Tensor
    node_rank: Tensor
    bond_rank: Tensor
    edge_attr: Tensor | None
    edge_weight: Tensor | None
    y: Tensor | None
    censored: Tensor | None

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def nodes(self) -> Members:
        return Members(self.sizes[:, NODES], self.x.device, self.node_rank)

    @cached_property
    def edges(self) -> Members:
        return Members(self.sizes[:, EDGES], self.x.device)

    @cached_property
    def bonds(self) -> Members:
        return Members(self.sizes[:, BONDS], self.x.device, self.bond_rank)

    def keeping_nodes(self, mask: Tensor) -> Subgraph:
        """Return the subgraph of some nodes, in which an edge stays if both its ends do."""
        source, target = self.edge_index
        return Subgraph(mask, mask[source] * mask[target])

    def keeping_bonds(self, mask: Tensor) -> Subgraph:
        """Return the subgraph of some bonds, in which a node stays if any of its bonds does."""
        nodes = positive_max(mask.repeat(2), self.bond_ends.flatten(), len(self.x))
        return Subgraph(nodes, mask[self.edge_bond])

    def tensors(self) -> list[Tensor]:
        """Return what a checkpoint knows its training data by. The ranks play no part in training."""
        return [each for name, each in self._tensors().items() if not name.endswith("_rank")]

    def _tensors(self) -> dict[str, Tensor]:
        held = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: each for name, each in held.items() if isinstance(each, Tensor)}

    def to(self, device: torch.device) -> Self:
        if self.x.device == device:
            return self
        moved: dict = {name: each.to(device) for name, each in self._tensors().items()}
        return replace(self, **moved)

    def take(self, rows: Tensor | slice) -> "Graphs":
        chosen = np.arange(len(self))[rows] if isinstance(rows, slice) else rows.cpu().numpy()
        sizes = self.sizes[chosen]
        moves = self._starts[chosen] - (sizes.cumsum(0) - sizes)
        device = self.x.device

        def move(kind: int, for_each: int) -> Tensor:
            """How far the numbers of one kind of member fall, repeated for each member of another kind."""
            return torch.from_numpy(np.repeat(moves[:, kind], sizes[:, for_each])).to(device)

        def members(kind: int) -> Tensor:
            return torch.arange(sizes[:, kind].sum(), device=device) + move(kind, kind)

        nodes, edges, bonds = members(NODES), members(EDGES), members(BONDS)
        graphs = torch.from_numpy(chosen).to(device)
        return Graphs(
            sizes,
            x=self.x.index_select(0, nodes),
            edge_index=self.edge_index.index_select(1, edges) - move(NODES, EDGES),
            bond_ends=self.bond_ends.index_select(1, bonds) - move(NODES, BONDS),
            edge_bond=self.edge_bond.index_select(0, edges) - move(BONDS, EDGES),
            node_rank=self.node_rank.index_select(0, nodes),
            bond_rank=self.bond_rank.index_select(0, bonds),
            edge_attr=_rows(self.edge_attr, edges),
            edge_weight=_rows(self.edge_weight, edges),
            y=_rows(self.y, graphs),
            censored=_rows(self.censored, graphs),
        )

    @cached_property
    def _starts(self) -> np.ndarray:
        return self.sizes.cumsum(0) - self.sizes

    @classmethod
    def joined(cls, parts: Sequence["Graphs"]) -> "Graphs":
        totals = np.array([part.sizes.sum(0) for part in parts])
        starts = totals.cumsum(0) - totals

        def renumbered(numbers: list[Tensor], kind: int) -> Tensor:
            shifted = zip(numbers, starts[:, kind].tolist(), strict=True)
            return torch.cat([each + start for each, start in shifted], -1)

        return Graphs(
            np.concatenate([part.sizes for part in parts]),
            x=torch.cat([part.x for part in parts]),
            edge_index=renumbered([part.edge_index for part in parts], NODES),
            bond_ends=renumbered([part.bond_ends for part in parts], NODES),
            edge_bond=renumbered([part.edge_bond for part in parts], BONDS),
            node_rank=torch.cat([part.node_rank for part in parts]),
            bond_rank=torch.cat([part.bond_rank for part in parts]),
            edge_attr=stacked("edge_attr", [part.edge_attr for part in parts]),
            edge_weight=stacked("edge_weight", [part.edge_weight for part in parts]),
            y=stacked("y", [part.y for part in parts]),
            censored=stacked_censoring([part.y for part in parts], [part.censored for part in parts]),
        )

    def description(self) -> Tensor:
        """Return each graph's log size, its log number of edges and its mean node features."""
        sizes = torch.from_numpy(np.log1p(self.sizes[:, [NODES, EDGES]])).to(self.x.device, torch.float32)
        return torch.cat([sizes, self.nodes.mean(self.x.float())], 1)

    def as_table(self) -> tuple[np.ndarray, Tensor | None]:
        """Return a Weisfeiler-Lehman hash of each graph, as fractions, and the targets.

        The splitter reads them, to keep copies of a graph together whatever the order of their nodes.
        """
        source, target = self.edge_index.cpu().numpy()
        edge_values = [each for each in (self.edge_attr, self.edge_weight) if each is not None]
        edge_hashes = np.zeros(len(source), np.uint64)
        for values in edge_values if len(source) else ():
            edge_hashes = _scrambled(edge_hashes + _hashes(values))

        node_hashes = _scrambled(_hashes(self.x))
        for _ in range(HASH_ROUNDS):
            received = node_hashes.copy()
            np.add.at(received, target, _scrambled(node_hashes[source] + edge_hashes))
            node_hashes = _scrambled(received)
        graph_hashes = np.add.reduceat(node_hashes, self._starts[:, NODES])
        return (graph_hashes / 2.0**64)[:, None], self.y


def stacked(name: str, parts: Sequence[Tensor | None]) -> Tensor | None:
    """Join an attribute that all the graphs must have, or none."""
    present = [part for part in parts if part is not None]
    if present and len(present) < len(parts):
        first = next(place for place, part in enumerate(parts) if part is None)
        remedy = "; mark an unknown target with -1 or NaN" if name == "y" else ""
        raise ValueError(f"graph {first} has no {name}, but others have{remedy}")
    return torch.cat(present) if present else None


def stacked_censoring(y: Sequence[Tensor | None], censored: Sequence[Tensor | None]) -> Tensor | None:
    """Join the graphs' ``censored``. The targets of a graph that has none are exact."""
    if all(each is None for each in censored):
        return None
    pairs = [(values, sides) for values, sides in zip(y, censored, strict=True) if values is not None]
    return torch.cat([torch.zeros_like(values) if sides is None else sides for values, sides in pairs])


def _rows(values: Tensor | None, rows: Tensor) -> Tensor | None:
    return None if values is None else values.index_select(0, rows)


def _hashes(values: Tensor) -> np.ndarray:
    return row_hashes([values.detach().cpu().reshape(len(values), -1).numpy()])


def _scrambled(hashes: np.ndarray) -> np.ndarray:
    """Mix the bits of 64-bit words, so that sums of different words differ (SplitMix64's finaliser)."""
    hashes = (hashes ^ (hashes >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (hashes ^ (hashes >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (hashes ^ (hashes >> np.uint64(31))) + np.uint64(1)
