"""``fit gib-bern`` and ``fit gib-cat``."""

from typing import ClassVar

import numpy as np
import pandas as pd

from pyro_ib.cli.inputs import Source
from pyro_ib.cli.page import Section
from pyro_ib.cli.scores import Scores, class_scores, number_scores, ridge
from pyro_ib.cli.splitting import labelled
from pyro_ib.cli.tasks.base import LISTED, Result, prediction_table, with_ids
from pyro_ib.cli.tasks.gib_options import GIBJob
from pyro_ib.cli.tasks.graph import GraphTask
from pyro_ib.information.bounds import Bounds
from pyro_ib.methods.gib import GIB


class GIBTask(GraphTask[GIBJob, GIB]):
    title = "Graph IB"
    score_names: ClassVar = {"label_accuracy": "labels right"}
    y: np.ndarray

    def read_target(self, source: Source) -> tuple[np.ndarray, list[str] | None]:
        self.multilabel = self.job.task == "multilabel"
        if self.multilabel:
            return source.label_sets()
        return source.labels(
            self.job.task or ("regression" if source.target_is_measured() else "classification")
        )

    def build(self, control: bool = False) -> GIB:
        budget = None if control else self.job.max_rate
        return GIB(
            self.x.shape[1], self.num_classes, self.job.neighbors, multilabel=self.multilabel, max_rate=budget
        )

    def scores(self, pair: GIB) -> Scores:
        return self._scored(pair.predict(self.data).cpu().numpy()[self.parts.test])

    def baseline(self) -> Scores:
        if self.classes and not self.multilabel:
            return super().baseline()
        x, train = self.baseline_features(), self.parts.train
        return self._scored(ridge(x[train], self.y[train], x[self.parts.test]))

    def _scored(self, predicted: np.ndarray) -> Scores:
        y = self.y[self.parts.test]
        if self.multilabel:
            return {"label_accuracy": float(((predicted > 0.5) == y).mean())}
        if self.classes:
            return class_scores(predicted, y, self.parts.units(self.parts.test))
        return number_scores(predicted, y)

    def bounds(self, pair: GIB) -> Bounds:
        return pair.bounds(self.data, self.mask(self.parts.test))

    def tables(self, pair: GIB) -> dict[str, pd.DataFrame]:
        predictions = prediction_table(pair.predict(self.data).cpu().numpy(), self.classes, self.multilabel)
        unlabelled = with_ids(predictions, list(self.ids))[~labelled(self.y)]
        return super().tables(pair) | {"predictions": unlabelled, "doubted_edges": self._doubted_edges(pair)}

    def _doubted_edges(self, pair: GIB) -> pd.DataFrame:
        """Return the edges under the user's ids, the least likely first. An undirected one is listed once."""
        edges = pair.doubted_edges(self.data, None)
        if not self.job.directed:
            edges[["source", "target"]] = np.sort(edges[["source", "target"]].to_numpy(), 1)
            edges = edges.groupby(["source", "target"], as_index=False).mean()
        edges = edges.assign(source=self.ids[edges["source"]], target=self.ids[edges["target"]])
        return edges.sort_values("probability", kind="stable")

    def sections(self, result: Result[GIB]) -> list[Section]:
        doubted = Section(
            "Doubted edges",
            "The edges that the model is least likely to draw. doubted_edges.csv ranks them all.",
            table=result.tables["doubted_edges"].head(LISTED),
        )
        encoder, _ = result.pair.guide.shared
        weight = encoder.linear.gain * encoder.linear.weight / encoder.scaler.scale[:, None]
        return [doubted, *self.column_sections(weight.T)]
