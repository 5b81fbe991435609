"""``fit gib-bern``, ``fit gib-cat`` and ``fit dgi``, on a file of nodes and a file of edges."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask, to_undirected

from pyro_ib.cli.dependence import by_first_layer
from pyro_ib.cli.inputs import Source, prediction_table, require_rows
from pyro_ib.cli.options import Job
from pyro_ib.cli.task import Scores, Task, class_scores, number_scores, ridge
from pyro_ib.information.bounds import Bounds
from pyro_ib.methods.dgi import DGI
from pyro_ib.methods.gib import GIB
from pyro_ib.tables.edges import node_ids, read_edges
from pyro_ib.tables.spelling import shown
from pyro_ib.tables.targets import read_label_sets


def graph(x: np.ndarray, edges: np.ndarray, directed: bool) -> Data:
    links = torch.tensor(edges, device="cpu")
    features = torch.from_numpy(x) if x.shape[1] else None
    return Data(features, links if directed else to_undirected(links, num_nodes=len(x)), num_nodes=len(x))


class GraphTask(Task):
    item = "node"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.edges is not None
        self.sources = [source := Source(job, job.nodes, named=True)]
        self.ids = node_ids(source.table, source.id or "")
        edges, notices = read_edges(job.edges, self.ids, job.dialect())
        source.notices += notices
        require_rows(len(source), "nodes")
        self.train = np.arange(len(source))
        self.held = self.test = self.train[:0]
        if job.target is not None:
            self.y, self.classes = self._targets(source)
            self.divide(self.y if self.y.ndim == 1 else self.y[:, 0], validation=0.25)
        self.x = source.learn(np.setdiff1d(np.arange(len(source)), np.r_[self.held, self.test]), needed=False)
        self.data = self.shown = graph(self.x, edges, job.directed)
        self.shown_rows = np.arange(len(source))
        self.summary = (
            f"Task: a graph of {len(source):,} nodes, "
            f"{edges.shape[1]:,} edges and {self.x.shape[1]:,} features."
        )
        if self.y is not None:
            self.data.y = torch.from_numpy(self.y)
            self.data.train_mask, self.data.val_mask = self._mask(self.train), self._mask(self.held)
            self.shown = copy.copy(self.data).update({"val_mask": self._mask(self.test)})
            kind = f"Classification of {shown(source.target)} into {len(self.classes or ())} classes"
            kind = (
                kind + ", any number a node" * self.multilabel
                if self.classes
                else f"Regression of {shown(source.target)}"
            )
            self.summary += f" {kind}; {self.sizes()}."
            single = self.classes and not self.multilabel
            plain = "logistic regression on features" if single else "ridge regression on features"
            self.baseline_name = (
                plain if self.x.shape[1] else "the commonest class" if self.classes else "the mean"
            )

    def _targets(self, source: Source) -> tuple[np.ndarray, list[str] | None]:
        return source.labels("classification")

    def _mask(self, rows: np.ndarray) -> torch.Tensor:
        return index_to_mask(torch.from_numpy(rows), len(self.ids))

    def baseline(self) -> Scores:
        return self.probe(self._columns())

    def _columns(self) -> np.ndarray:
        return self.x if self.x.shape[1] else np.ones((len(self.x), 1))

    def dependence(self, pair: Any) -> pd.Series:
        layer = pair.guide.encoder.linear
        return by_first_layer((layer.gain * layer.weight).T, self.x, self.sources[0].features.spans)

    def saved(self, pair: Any) -> dict[str, Any]:
        # Without features a node is known by its place, so the order must be kept.
        return {**super().saved(pair), "nodes": None if self.x.shape[1] else list(self.ids)}


class LabelTask(GraphTask):
    y: np.ndarray
    title = "Graph IB"

    def _targets(self, source: Source) -> tuple[np.ndarray, list[str] | None]:
        """Whole numbers that repeat are classes here, however many there are."""
        self.multilabel = self.job.task == "multilabel"
        if self.multilabel:
            return read_label_sets(source.table.cells[source.target or ""])
        said = len(source.notices)
        with suppress(ValueError):
            y, classes = source.labels(self.job.task)
            known = y[~np.isnan(y)]
            if self.job.task or (
                not classes and ((known % 1).any() or len(np.unique(known)) > len(known) / 2)
            ):
                return y, classes
        del source.notices[said:]
        return source.labels(self.job.task or "classification")

    def build(self, control: bool = False) -> GIB:
        return GIB(
            self.x.shape[1],
            len(self.classes) if self.classes else None,
            "bernoulli" if self.job.method == "gib-bern" else "categorical",
            multilabel=self.multilabel,
            max_rate=None if control else self.job.max_rate,
        )

    def scores(self, pair: GIB) -> Scores:
        return self._scored(pair.predict(self.data).cpu().numpy()[self.test])

    def baseline(self) -> Scores:
        if self.classes and not self.multilabel:
            return super().baseline()
        x = self._columns()
        return self._scored(ridge(x[self.train], self.y[self.train], x[self.test]))

    def _scored(self, predicted: np.ndarray) -> Scores:
        y = self.y[self.test]
        if self.multilabel:
            return {"label_accuracy": float(((predicted > 0.5) == y).mean())}
        return class_scores(predicted, y) if self.classes else number_scores(predicted, y)

    def saved(self, pair: GIB) -> dict[str, Any]:
        return {**super().saved(pair), "multilabel": self.multilabel}

    def bounds(self, pair: GIB) -> Bounds:
        return pair.bounds(self.data, self._mask(self.test))

    def tables(self, pair: GIB) -> dict[str, pd.DataFrame]:
        blank = prediction_table(pair.predict(self.data).cpu().numpy(), self.classes, self.multilabel)
        blank.insert(1, "id", self.ids)
        edges = pair.doubted_edges(self.data, None)
        if not self.job.directed:
            ends = np.sort(edges[["source", "target"]].to_numpy(), 1)
            edges = (
                edges.assign(source=ends[:, 0], target=ends[:, 1])
                .groupby(["source", "target"], as_index=False)
                .mean()
            )
        edges = edges.assign(source=self.ids[edges["source"]], target=self.ids[edges["target"]])
        doubted = edges.sort_values("probability", kind="stable")
        return {
            **super().tables(pair),
            "predictions": blank.drop(np.r_[self.train, self.held, self.test]),
            "doubted_edges": doubted,
        }


class EmbeddingTask(GraphTask):
    title = "Deep Graph Infomax"

    def build(self, control: bool = False) -> DGI:
        return DGI(self.x.shape[1], gaussian=self.job.command == "sweep" or bool(self.job.beta))

    def scores(self, pair: DGI) -> Scores:
        with pair.evaluating():
            gain = next(pair.findings(*pair.prepare(self.data))).value
        return {
            "critic_gain": gain,
            **(self.probe(pair.encode(self.data).cpu().numpy()) if self.classes else {}),
        }

    def bounds(self, pair: DGI) -> Bounds | None:
        return pair.bounds(self.data) if pair.model.stochastic else None

    def tables(self, pair: DGI) -> dict[str, pd.DataFrame]:
        return super().tables(pair) if self.classes else {}
