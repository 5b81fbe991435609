"""What the methods share that take a file of nodes and a file of edges."""

import copy
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask, to_undirected

from pyro_ib.cli.console import say
from pyro_ib.cli.dependence import by_first_layer, dependence_section
from pyro_ib.cli.inputs import Source, require_rows
from pyro_ib.cli.layout import Layout
from pyro_ib.cli.options import GraphJob, GraphUse
from pyro_ib.cli.page import Section
from pyro_ib.cli.scores import Scores
from pyro_ib.cli.splitting import Parts, divide
from pyro_ib.cli.tasks.base import Applier, PairT, Saved, Task, with_ids
from pyro_ib.core.pair import Pair
from pyro_ib.tables.edges import Edges
from pyro_ib.tables.spelling import shown

VALIDATION = 0.25
GraphJobT = TypeVar("GraphJobT", bound=GraphJob)


def graph(x: np.ndarray, edges: Edges, directed: bool) -> Data:
    """Return a PyG graph. An undirected edge that is listed more than once has the mean of its weights."""
    index = torch.tensor(edges.ends, device="cpu")
    weight = None if edges.weights is None else torch.tensor(edges.weights, dtype=torch.float32, device="cpu")
    if not directed:
        index, weight = to_undirected(index, weight, num_nodes=len(x), reduce="mean")
    features = torch.from_numpy(x) if x.shape[1] else None
    return Data(features, index, edge_weight=weight, num_nodes=len(x))


class GraphApplier(Applier[GraphUse, Pair]):
    def __init__(self, pair: Pair, saved: Saved) -> None:
        super().__init__(pair, saved)
        self.layout = Layout(**saved["tables"][0])
        self.directed = bool(saved["directed"])
        self.fitted_ids: list[str] | None = saved["nodes"]
        width = self.layout.blank_row().shape[1]
        if width != pair.arguments["in_features"] or not (width or self.fitted_ids):
            raise ValueError("its features are not the model's")

    def tables(self, use: GraphUse) -> Iterator[pd.DataFrame]:
        notices: list[str] = []
        ids, x, edges = self.layout.graph(use, use.nodes, use.edges, notices, self.directed)
        say(*notices)
        places = np.arange(len(ids))
        if self.fitted_ids is not None:
            every_id = pd.Index(self.fitted_ids, dtype=object).union(ids, sort=False)
            places = every_id.get_indexer(ids)
            x, edges = np.zeros((len(every_id), 0)), Edges(places[edges.ends], edges.weights)
        table = self.answers(use.command, graph(x, edges, self.directed))
        yield with_ids(table.iloc[places], ids)


class GraphTask(Task[GraphJobT, PairT]):
    applier = GraphApplier
    item = "node"

    def __init__(self, job: GraphJobT) -> None:
        super().__init__(job)
        self.source = source = Source(job, job.nodes, named=True)
        self.name, self.notices = source.name, source.notices
        ids = source.unique_ids(source.id or "")
        self.ids, self.id_name = ids.to_numpy(), source.id
        edges = source.edges(job.edges, ids, job.directed)
        require_rows(len(source), "nodes")

        self.shown_rows = nodes = np.arange(len(source))
        if job.target is None:
            if job.split_columns():
                raise ValueError("only labelled nodes are split; give --target")
            self.parts = Parts(nodes, nodes[:0], nodes[:0])
        else:
            self.y, self.classes = self.read_target(source)
            self.parts = divide(job, self.y, self.item, VALIDATION, sources=[source])
        held_out = np.concatenate([self.parts.validation, self.parts.test])
        self.x = source.learn(np.setdiff1d(nodes, held_out), needed=False)
        self.data = self.shown = graph(self.x, edges, job.directed)
        kind = "edges" if edges.weights is None else "weighted edges"
        self.summary = (
            f"Task: a graph of {len(nodes):,} nodes, {edges.ends.shape[1]:,} {kind} "
            f"and {self.x.shape[1]:,} features."
        )
        if self.y is not None:
            self._add_labels(self.y)

    def _add_labels(self, y: np.ndarray) -> None:
        self.data.y = torch.from_numpy(y)
        self.data.train_mask = self.mask(self.parts.train)
        self.data.val_mask = self.mask(self.parts.validation)
        self.shown = copy.copy(self.data).update({"val_mask": self.mask(self.parts.test)})

        target = shown(self.source.target)
        if not self.classes:
            kind, baseline, constant = f"Regression of {target}", "ridge", "the mean"
        else:
            kind = f"Classification of {target} into {len(self.classes)} classes"
            kind += ", any number a node" if self.multilabel else ""
            baseline, constant = "ridge" if self.multilabel else "logistic", "the commonest class"
        self.summary += f" {kind}; {self.parts.sizes(self.item)}."
        self.baseline_name = f"{baseline} regression on features" if self.x.shape[1] else constant

    def read_target(self, source: Source) -> tuple[np.ndarray, list[str] | None]:
        """Hook: return each node's target, and the names of the classes."""
        return source.labels("classification")

    def groups(self, rows: np.ndarray) -> None:
        """A graph's information figures have no rows to group."""

    def mask(self, nodes: np.ndarray) -> Tensor:
        return index_to_mask(torch.from_numpy(nodes), len(self.ids))

    def baseline_features(self) -> np.ndarray:
        return self.x if self.x.shape[1] else np.ones((len(self.x), 1))

    def baseline(self) -> Scores:
        return self.probe(self.baseline_features())

    def saved(self, pair: PairT) -> Saved:
        # Without features a node is known by its place, so the order must be kept.
        nodes = None if self.x.shape[1] else list(self.ids)
        own = {"tables": [self.source.layout()], "directed": self.job.directed, "nodes": nodes}
        return super().saved(pair) | own

    def column_sections(self, weight: Tensor) -> list[Section]:
        """Return the section on the columns that a first layer reads, given its weight, [units, features]."""
        if not self.source.spans:
            return []
        shares = by_first_layer(weight, self.x, self.source.spans)
        return [
            dependence_section(shares, "Each column's share of the variance that enters the first layer.")
        ]
