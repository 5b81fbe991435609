"""Minibatches of a large graph: some seed nodes, all their neighbours, and a sample of those further out.

A seed keeps its whole neighbourhood, so its rate covers all its candidates. Only seeds are scored.
The graph is prepared once, whole, and stays on the CPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_ib.graphs import reading
from pyro_ib.graphs.candidates import SELF, Graph, Origin
from pyro_ib.nn.sparse import Pattern, SparseRows
from pyro_ib.utils import checks


class Rows:
    """Picks out the entries of some of a pattern's rows, in time that does not depend on its size."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, self.sizes = pattern, pattern.row_sizes()

    def entries(self, rows: Tensor, most: int | None = None) -> tuple[Tensor, Tensor]:
        """Return places in ``rows`` and their entries: all, or ``most`` at even steps from a random start."""
        sizes = self.sizes[rows]
        taken = sizes if most is None else sizes.clamp(max=most)
        owner = torch.repeat_interleave(taken)
        rank = torch.arange(len(owner), device="cpu") - (taken.cumsum(0) - taken)[owner]
        if most is not None:
            start = (torch.rand(len(rows), dtype=torch.float64, device="cpu") * sizes).long()
            rank = (rank * sizes[owner] + start[owner]) // taken[owner]
        return owner, self.pattern.row_starts[rows][owner] + rank


class Sampler(ABC):
    """``seeds`` are the nodes that an epoch passes over."""

    seeds: Tensor

    def __init__(self, graph: Any, patterns: Sequence[Pattern], fanout: Sequence[int | None]) -> None:
        if not isinstance(fanout, Sequence):
            raise ValueError(f"fanout must be a sequence such as (10, 5), not {fanout!r}")
        self.fanout = [None if most is None else checks.count("each fanout", most) for most in fanout]
        self.graph, self.links = graph, [Rows(pattern) for pattern in patterns]
        self.features = Rows(graph.x.pattern) if isinstance(graph.x, SparseRows) else None
        self.places = torch.empty(graph.nodes, dtype=torch.long, device="cpu")

    @abstractmethod
    def batch(self, seeds: Tensor) -> Any:
        """Return the prepared subgraph on which ``seeds`` are trained."""

    def ranges(self, batch_size: int) -> Iterator[Tensor]:
        """Yield all the nodes in order."""
        yield from torch.arange(self.graph.nodes, device="cpu").split(checks.count("batch_size", batch_size))

    def _around(self, seeds: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the nodes reached, in order, and each pattern's entries. ``places`` numbers them."""
        nodes = frontier = seeds.unique()
        found: list[list[Tensor]] = [[] for _ in self.links]
        for most in (None, *self.fanout):
            reached = []
            for rows, entries in zip(self.links, found, strict=True):
                entries.append(rows.entries(frontier, most)[1])
                reached.append(rows.pattern.column[entries[-1]])
            new = torch.cat(reached).unique()
            frontier = new[nodes[torch.searchsorted(nodes, new).clamp(max=len(nodes) - 1)] != new]
            nodes = torch.cat([nodes, frontier]).sort().values
        self.places[nodes] = torch.arange(len(nodes), device="cpu")
        return nodes, [torch.cat(entries) for entries in found]

    def _features(self, nodes: Tensor) -> Tensor | SparseRows:
        x = self.graph.x
        if self.features is None:
            return x[nodes]
        owner, entries = self.features.entries(nodes)
        pattern = Pattern.of_sorted(
            owner, x.pattern.column[entries], len(nodes), len(x.pattern.column_starts)
        )
        return SparseRows(pattern, x.values[entries])


class CandidateSampler(Sampler):
    """For GIB. Labelled nodes are the seeds, and as many uniformly drawn nodes measure the rates."""

    def __init__(self, graph: Graph, fanout: Sequence[int | None]) -> None:
        super().__init__(graph, graph.hops, fanout)
        self.seeds = torch.zeros(0, dtype=torch.long, device="cpu")
        if graph.y is not None:
            self.seeds = reading.has_target(graph.y).nonzero()[:, 0]
        self.loops = [(hop.kind == SELF).nonzero()[:, 0] for hop in graph.hops]

    def batch(self, seeds: Tensor) -> Graph:
        return self.around(seeds, torch.randint(self.graph.nodes, seeds.shape, device="cpu").unique())

    def around(self, seeds: Tensor, measured: Tensor) -> Graph:
        """Return the subgraph that holds the labels of ``seeds``, and counts the rates of ``measured``."""
        graph: Graph = self.graph
        nodes, reached = self._around(torch.cat([seeds, measured]))
        counted = torch.zeros(len(nodes), dtype=torch.bool, device="cpu")
        counted[self.places[measured]] = True

        hops, kept = [], []
        for hop, entries, loops in zip(graph.hops, reached, self.loops, strict=True):
            entries = (torch.cat([entries, loops[nodes]]) if len(loops) else entries).unique()
            row, column = self.places[hop.row[entries]], self.places[hop.column[entries]]
            hops.append(
                hop.cut(entries, Pattern.of_sorted(row, column, len(nodes), len(nodes)), counted[row])
            )
            kept.append(entries)

        y = None
        if graph.y is not None:
            y = torch.full_like(graph.y[nodes], torch.nan if graph.y.is_floating_point() else -1)
            y[self.places[seeds]] = graph.y[seeds]
        return replace(
            graph.of_nodes(nodes),
            nodes=len(nodes),
            x=self._features(nodes),
            hops=tuple(hops),
            places=graph.places[:0],
            y=y,
            counted=counted,
            origin=Origin(graph, kept),
            share=len(measured) / graph.nodes,
        )
