"""``fit subgraph``, on a table of SMILES or a folder in the TU format."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from pyro_ib import plots
from pyro_ib.cli import graph_sets
from pyro_ib.cli.inputs import Source, require_rows
from pyro_ib.cli.options import Job
from pyro_ib.cli.task import Scores, Section, Task, class_scores, logistic, number_scores, ridge
from pyro_ib.information.bounds import Bounds
from pyro_ib.methods.subgraph import SubgraphIB
from pyro_ib.molecules import smiles as molecules
from pyro_ib.plots.subgraph import MOST_NODES
from pyro_ib.tables.features import Features
from pyro_ib.tables.spelling import shown
from pyro_ib.tables.style import Style
from pyro_ib.tables.targets import read_label_sets, read_target
from pyro_ib.tables.tu import Folder, read_folder

DRAWN = 12


class FolderSource:
    """What a task asks of a ``Source``, for a folder."""

    id = None

    def __init__(self, folder: Folder) -> None:
        self.table, self.count = SimpleNamespace(name=folder.name), len(folder)
        self.notices: list[str] = []

    def __len__(self) -> int:
        return self.count

    def names(self) -> np.ndarray:
        return np.arange(1, self.count + 1)

    def layout(self) -> dict[str, Any]:
        return {}


class SubgraphTask(Task):
    y: np.ndarray
    title, item = "Subgraph IB", "graph"
    smiles: str | None = None
    levels: dict[str, Any] | None = None

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.table is not None
        self.set = self._folder(read_folder(job.table)) if job.table.is_dir() else self._table()
        self.sources[0].notices += self.set.notices
        self.y = y = np.where(
            self.set.read.reshape(-1, *[1] * (self.y.ndim - 1)),
            self.y,
            -1 if self.y.dtype.kind == "i" else np.nan,
        )
        known = y >= 0 if y.dtype.kind == "i" else ~np.isnan(y).reshape(len(y), -1).all(1)
        require_rows(int(known.sum()), "labelled graphs")
        if job.split == "scaffold":
            self._divide_by_scaffold(np.flatnonzero(known))
        else:
            self.divide(y if y.ndim == 1 else np.where(known, 0, -1))
        for row in np.flatnonzero(known):
            self.set.graphs[row].y = torch.tensor(y[row], device="cpu")
        self.data, self.validation, self.tested, self.shown = (
            [self.set.graphs[row] for row in rows]
            for rows in (self.train, self.held, self.test, self.shown_rows)
        )
        self.baseline_name = f"{'logistic' if self.classes and y.ndim == 1 else 'ridge'} regression on counts"
        kind = (
            f"{len(self.classes)} {'labels' if self.multilabel else 'classes'}"
            if self.classes
            else "regression"
        )
        by = ", by scaffold" * (job.split == "scaffold")
        self.summary = (
            f"Task: {kind}, for {len(y):,} {'molecules' if self.smiles else 'graphs'}; {self.sizes()}{by}."
        )

    def _folder(self, folder: Folder) -> graph_sets.GraphSet:
        job = self.job
        for name in ("smiles", "target", "also", "id", "split"):
            if getattr(job, name):
                raise ValueError(
                    f"--{name} is for a table of SMILES; a TU folder has its own files of targets"
                )
        part = (
            "graph_attributes"
            if job.task == "regression" and "graph_attributes" in folder.parts
            else "graph_labels"
        )
        part = part if part in folder.parts else "graph_attributes"
        if part not in folder.parts:
            raise ValueError(f"the folder has no {folder.name}_graph_labels.txt, and no graph attributes")
        self.sources, self.levels = [FolderSource(folder)], graph_sets.folder_levels(folder)  # type: ignore[list-item]
        columns = [cells.rename(f"{part} {number + 1}") for number, cells in folder.parts[part].items()]
        self._targets(columns, Style("."), "regression" if part == "graph_attributes" else job.task)
        return graph_sets.from_folder(folder, self.levels)

    def _table(self) -> graph_sets.GraphSet:
        job = self.job
        if not (job.smiles and job.target):
            raise ValueError("a table needs --smiles COLUMN and --target COLUMN")
        self.sources = [source := Source(job, job.table)]
        self.smiles, *targets = (
            source.find(name) or "" for name in (job.smiles, job.target, *(job.also or []))
        )
        if len({self.smiles, *targets}) <= len(targets):
            raise ValueError("--smiles, --target and --also must name different columns")
        if unread := [name for name in source.inputs.columns if name not in (self.smiles, *targets)]:
            source.notices.append(f"only the SMILES are read, and not {shown(*unread)}")
        source.aside.update([*unread, self.smiles])
        self._targets([source.table.cells[name] for name in targets], source.style, job.task)
        source.features = Features({}, {}, vars(source.style))
        return graph_sets.from_smiles(source.table.cells[self.smiles])

    def _targets(self, columns: list[pd.Series], style: Style, task: str | None) -> None:
        """Several columns are labels if they hold only 0 and 1, and otherwise numbers."""
        notices = self.sources[0].notices
        self.multilabel, self.outputs = task == "multilabel", None
        if len(columns) == 1:
            one = (
                read_label_sets
                if self.multilabel
                else partial(read_target, task=task, style=style, notices=notices)
            )
            self.y, self.classes = one(columns[0])
            return
        self.y = np.stack([read_target(cells, "regression", style, notices)[0] for cells in columns], 1)
        names = [str(cells.name) for cells in columns]
        self.multilabel = task != "regression" and bool(np.isin(np.nan_to_num(self.y), (0, 1)).all())
        if task in ("classification", "multilabel") and not self.multilabel:
            raise ValueError("several targets must each hold 0, 1 or a blank, or else be a regression")
        self.classes, self.outputs = (names, None) if self.multilabel else (None, names)

    def _divide_by_scaffold(self, known: np.ndarray) -> None:
        """Scaffolds are dealt whole, in random order, to the test, to validation, and then to training."""
        assert self.set.molecules
        kinds = pd.factorize(
            np.array([molecules.scaffold(self.set.molecules[row]) for row in known], object)
        )[0]
        sizes, share = np.bincount(kinds), self.job.test_share
        room, part = len(known) * np.array([share, 0.15 * (1 - share), np.inf]), np.zeros(len(sizes), int)
        for kind in np.random.default_rng(self.job.seed).permutation(len(sizes)):
            part[kind] = np.argmax(room >= sizes[kind])
            room[part[kind]] -= sizes[kind]
        self.test, self.held, self.train = (known[part[kinds] == number] for number in range(3))
        if min(len(self.test), len(self.held), len(self.train)) < 2:
            raise ValueError(f"{len(sizes)} scaffolds are too few to hold any out; leave --split out")
        self.choose_shown()

    def build(self, control: bool = False) -> SubgraphIB:
        first = self.data[0]
        return SubgraphIB(
            first.num_node_features,
            len(self.classes) if self.classes else None,
            first.num_edge_features,
            multilabel=self.multilabel,
            outputs=len(self.outputs or [0]),
        )

    def scores(self, pair: SubgraphIB) -> Scores:
        return self._scored(pair.predict(self.tested).cpu().numpy())

    def _scored(self, predicted: np.ndarray) -> Scores:
        y = self.y[self.test]
        if self.classes and not self.multilabel:
            both = len(self.classes) == len(set(y)) == 2
            return class_scores(predicted, y) | ({"auc": roc_auc_score(y, predicted[:, 1])} if both else {})
        columns = [
            (p[~np.isnan(t)], t[~np.isnan(t)])
            for p, t in zip(*(a.reshape(len(y), -1).T for a in (predicted, y)), strict=True)
        ]
        if self.multilabel:
            scores = [{"auc": roc_auc_score(t, p)} for p, t in columns if len(set(t)) == 2]
        else:
            scores = [number_scores(p, t) for p, t in columns if len(t) > 1]
        return pd.DataFrame(scores).mean().to_dict()

    def baseline(self) -> Scores:
        """Each graph is described by its size and the sums of its features."""
        train, test = (np.array([_counts(graph) for graph in part]) for part in (self.data, self.tested))
        y = self.y[self.train]
        if self.classes and not self.multilabel:
            return self._scored(logistic(train, y, test, len(self.classes)))
        return self._scored(ridge(train, np.where(np.isnan(y), np.nan_to_num(np.nanmean(y, 0)), y), test))

    def bounds(self, pair: SubgraphIB) -> Bounds:
        whole = self.y.ndim == 1 or (~np.isnan(self.y[self.shown_rows])).all(1).any()
        return pair.bounds(
            self.shown if whole else [graph.clone().update({"y": None}) for graph in self.shown]
        )

    def dependence(self, pair: SubgraphIB) -> pd.Series:
        return pd.Series(dtype=float)

    def saved(self, pair: SubgraphIB) -> dict[str, Any]:
        own = {"smiles": self.smiles, "levels": self.levels, "outputs": self.outputs}
        return {**super().saved(pair), **own, "multilabel": self.multilabel}

    def tables(self, pair: SubgraphIB) -> dict[str, pd.DataFrame]:
        split = super().tables(pair)["split"]
        return {"split": split.assign(split=split["split"].where(self.set.read, "not parsed"))}

    def sections(self, pair: SubgraphIB, history: pd.DataFrame) -> list[Section]:
        """Show the test graphs whose subgraphs stand out most from the prior, with each class in turn."""
        rows = np.array(
            [row for row in self.shown_rows if self.set.graphs[row].num_nodes <= min(MOST_NODES, 300)], int
        )
        if not len(rows):
            return []
        graphs, alpha = [self.set.graphs[row] for row in rows], pair.model.alpha
        chances = pair.node_probabilities(graphs).cpu().split([graph.num_nodes for graph in graphs])
        predicted = pair.predict(graphs).cpu().numpy().reshape(len(rows), -1)
        single = bool(self.classes) and not self.multilabel
        table = pd.DataFrame(
            {
                "kind": predicted.argmax(1) * single,
                "spread": [each.std(correction=0).item() for each in chances],
            }
        )
        turns = table.groupby("kind")["spread"].rank(method="first", ascending=False)
        pictures, names = [], self.sources[0].names()
        for place in turns.nsmallest(DRAWN).index:
            row, best = rows[place], predicted[place].argmax()
            said = (
                f"{predicted[place, 0]:.4g}"
                if not self.classes
                else f"{self.classes[best]} ({predicted[place, best]:.0%})"
            )
            truth = (
                f"; it is {self.classes[self.y[row]] if self.classes else format(self.y[row], '.4g')}"
                if self.y.ndim == 1
                else ""
            )
            if self.set.molecules:
                shades = ((chances[place] - alpha) / (1 - alpha)).clamp(0, 1).numpy()
                drawing: Any = molecules.picture(self.set.molecules[row], shades)
            else:
                drawing = partial(plots.plot_subgraph, pair, graphs[place], labels=self.set.node_names[row])
            pictures.append((drawing, f"{self.sources[0].id or 'row'} {names[row]}: predicted {said}{truth}"))
        text = (
            "Held-out graphs whose posteriors stand out most. The shade runs from the prior's chance of "
            f"being kept, {alpha:g}, to certainty. It shows what this model needs, which may be part of a "
            "larger group."
        )
        return [Section("The parts that decided", text, pictures)]


def _counts(graph: Any) -> np.ndarray:
    sums = [each.sum(0).numpy() for each in (graph.x, graph.edge_attr) if each is not None]
    return np.concatenate([[graph.num_nodes, graph.num_edges], *sums])
