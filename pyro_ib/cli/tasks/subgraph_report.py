"""The scores of ``fit subgraph``, and its own sections of the report."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.metrics import roc_auc_score

from pyro_ib import plots
from pyro_ib.cli.page import Picture, Section, plotted
from pyro_ib.cli.scores import SCORE_NAMES, Scores, number_scores
from pyro_ib.cli.tasks.subgraph_files import GraphSet, Targets
from pyro_ib.methods.subgraph import SubgraphIB
from pyro_ib.plots.style import axes, plain
from pyro_ib.tables.spelling import printable

DRAWN = 12
WORST_DRAWN = 6
MOST_DRAWN_NODES = 300
MOST_SCATTER_PLOTS = 6
AUC_NAME = {"auc": "area under the ROC curve"}


def column_scores(targets: Targets, rows: np.ndarray, predicted: np.ndarray) -> list[Scores]:
    """Score each label or number where it is known exactly. One with too few such rows has no score."""
    scores: list[Scores] = []
    for y, found in zip(targets.exact(rows).T, predicted.reshape(len(rows), -1).T, strict=True):
        known = ~np.isnan(y)
        if targets.multilabel:
            both = len(np.unique(y[known])) == 2
            scores.append({"auc": float(roc_auc_score(y[known], found[known]))} if both else {})
        else:
            scores.append(number_scores(found[known], y[known]) if known.sum() > 1 else {})
    return scores


def explained_column(predicted: np.ndarray, one_class: bool) -> np.ndarray:
    """Return each row's column to explain: the second of two classes, the likeliest of more, or else 0."""
    if one_class and predicted.shape[1] > 2:
        return predicted.argmax(1)
    return np.full(len(predicted), 1 if one_class else 0)


@dataclass(frozen=True)
class Tested:
    """The test rows of a fit.

    Attributes:
        names: What each is called in a caption.
        predicted: The pair's predictions, [rows, columns].
        baseline: The plain model's.
    """

    pair: SubgraphIB
    graphs: GraphSet
    targets: Targets
    target_name: str
    rows: np.ndarray
    names: list[str]
    predicted: np.ndarray
    baseline: np.ndarray

    @property
    def column_names(self) -> list[str]:
        names = self.targets.classes or self.targets.outputs or [self.target_name]
        return [printable(name, 30) for name in names]

    def sections(self) -> Iterator[Section]:
        if self.targets.y.ndim > 1:
            yield self._by_target()
        if not self.targets.classes:
            columns = range(min(self.predicted.shape[1], MOST_SCATTER_PLOTS))
            text = (
                f"Each dot is a held-out {self.graphs.item}, and lies on the line if its prediction is right."
            )
            if self.targets.censored is not None:
                text += " A triangle is a bound, and points to where the true value lies."
            pictures = [plotted(partial(self._scatter, column)) for column in columns]
            yield Section("Predicted against measured", text, pictures=pictures)
        sizes = np.array([graph.num_nodes for graph in self.graphs.take(self.rows)])
        if len(drawable := np.flatnonzero(sizes <= MOST_DRAWN_NODES)):
            yield self._examples(drawable)
            yield from self._worst(drawable)

    def _by_target(self) -> Section:
        headings = SCORE_NAMES | AUC_NAME
        ours = pd.DataFrame(column_scores(self.targets, self.rows, self.predicted)).rename(columns=headings)
        theirs = pd.DataFrame(column_scores(self.targets, self.rows, self.baseline)).rename(columns=headings)
        known = (~np.isnan(self.targets.exact(self.rows))).sum(0)
        table = pd.DataFrame({"target": self.column_names, f"held-out {self.graphs.item}s": known})
        table = pd.concat([table, ours, theirs.add_prefix("baseline's ")], axis=1)
        return Section("Scores for each target", "The scores above are the means of these.", table=table)

    def _scatter(self, column: int, ax: Axes) -> None:
        y = self.targets.y[self.rows].reshape(len(self.rows), -1)[:, column]
        censored = self.targets.censored
        sides = np.zeros(len(y)) if censored is None else censored[self.rows].reshape(len(y), -1)[:, column]
        ax = axes(ax)
        for side, marker in ((0, "o"), (-1, "<"), (1, ">")):
            chosen = sides == side
            x, found = y[chosen], self.predicted[chosen, column]
            ax.scatter(x, found, 14, "C1" if side else "C0", marker=marker, alpha=0.6, linewidths=0)
        middle = float(self.predicted[:, column].mean())
        ax.axline((middle, middle), slope=1, color="0.5", linestyle=":")
        ax.set(xlabel=f"measured {plain(self.column_names[column])}", ylabel="predicted")

    def _examples(self, drawable: np.ndarray) -> Section:
        """Draw rows from the highest prediction to the lowest, or else from each predicted class in turn."""
        columns = explained_column(self.predicted, self.targets.one_class)
        if self.targets.multilabel:
            columns = self.predicted.argmax(1)
        values = self.predicted[drawable, columns[drawable]]
        by_class = self.targets.multilabel or len(np.unique(columns)) > 1
        if by_class:
            turns = pd.Series(values).groupby(columns[drawable]).rank(method="first", ascending=False)
            chosen = turns.nsmallest(DRAWN).index.to_numpy()
        else:
            steps = np.linspace(0, len(values) - 1, min(DRAWN, len(values))).round().astype(int)
            chosen = np.argsort(-values)[steps]
        text = (
            "Orange raises the prediction and blue lowers it. The contributions add up to the prediction "
            "less its baseline, which is what the model predicts when nothing is kept. They show how this "
            "model reaches its answer, which need not be the cause."
        )
        places = drawable[chosen]
        return Section("The parts that decided", text, pictures=self._pictures(places, columns[places]))

    def _worst(self, drawable: np.ndarray) -> Iterator[Section]:
        if self.targets.one_class:
            truth = self.targets.y[self.rows]
            errors = self.predicted.max(1) - self.predicted[np.arange(len(truth)), truth]
            columns = explained_column(self.predicted, one_class=True)
        else:
            unit = 1.0 if self.targets.multilabel else np.nanstd(self.targets.y, 0)
            misses = np.nan_to_num(np.abs(self.predicted - self.targets.exact(self.rows)) / unit)
            errors, columns = misses.max(1), misses.argmax(1)
        worst = drawable[np.argsort(-errors[drawable])[:WORST_DRAWN]]
        if len(worst := worst[errors[worst] > 0]):
            text = "Check their measurements, and whether anything like them was trained on."
            yield Section("The largest errors", text, pictures=self._pictures(worst, columns[worst]))

    def _pictures(self, places: np.ndarray, columns: np.ndarray) -> list[Picture]:
        draw = self.graphs.drawer()
        baselines = self.pair.baseline().cpu().numpy().reshape(-1)
        pictures = []
        for place, column in zip(places.tolist(), columns.tolist(), strict=True):
            row = self.rows[place]
            (graph,) = self.graphs.take(row[None])
            caption = self._caption(place, column, baselines[column])
            if draw is None:
                options = {"labels": self.graphs.node_names[row], "contributions_to": column}
                pictures.append(plotted(partial(plots.plot_subgraph, self.pair, graph, **options), caption))
                continue
            shares = self.pair.contributions(graph).cpu().numpy().reshape(graph.num_nodes, -1)[:, column]
            largest = np.abs(shares).max() or 1.0
            caption += f"; full colour is {largest:.2g}"
            pictures.append(Picture(draw(row, shares / largest).encode(), caption))
        return pictures

    def _caption(self, place: int, column: int, baseline: float) -> str:
        targets, row = self.targets, self.rows[place]
        name, predicted = self.column_names[column], self.predicted[place, column]
        if targets.one_class:
            truth = self.column_names[targets.y[row]]
        else:
            value = np.ravel(targets.y[row])[column]
            side = 0 if targets.censored is None else np.ravel(targets.censored[row])[column]
            truth = "unknown" if np.isnan(value) else {-1: "<", 0: "", 1: ">"}[side] + f"{value:.4g}"
        if targets.classes:
            said = f"{predicted:.0%} for {name}, from a baseline of {baseline:.0%}"
        else:
            which = f" for {name}" if targets.outputs else ""
            said = f"{predicted:.4g}{which}, from a baseline of {baseline:.3g}"
        return f"{self.names[place]}: predicted {said}; it is {truth}"
