"""``fit subgraph``, on a table of SMILES or a folder in the TU format."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from pyro_ib import plots
from pyro_ib.cli import folder
from pyro_ib.cli.console import say
from pyro_ib.cli.inputs import Source, require_rows
from pyro_ib.cli.layout import Layout
from pyro_ib.cli.page import Picture, Section, plotted
from pyro_ib.cli.scores import Scores, class_scores, logistic, number_scores, ridge
from pyro_ib.cli.splitting import Parts, divide, labelled
from pyro_ib.cli.tasks import subgraph_files as graph_sets
from pyro_ib.cli.tasks.base import Applier, Result, Saved, Task, with_ids
from pyro_ib.cli.tasks.subgraph_options import SubgraphJob, SubgraphUse
from pyro_ib.information.bounds import Bounds
from pyro_ib.methods.subgraph import SubgraphIB
from pyro_ib.molecules import smiles as molecules
from pyro_ib.plots.subgraph import MOST_NODES
from pyro_ib.tables.features import Features
from pyro_ib.tables.spelling import shown
from pyro_ib.tables.style import Style
from pyro_ib.tables.targets import read_label_sets, read_target
from pyro_ib.tables.tu import Folder, read_folder
from pyro_ib.utils.files import replacing

DRAWN = 12


class SubgraphApplier(Applier[SubgraphUse, SubgraphIB]):
    def __init__(self, pair: SubgraphIB, saved: Saved) -> None:
        super().__init__(pair, saved)
        self.smiles, self.levels, self.outputs = saved["smiles"], saved["levels"], saved["outputs"]
        self.layout = Layout(**saved["tables"][0]) if self.smiles else None
        if isinstance(self.levels, dict) == bool(self.smiles):
            raise ValueError("it names neither SMILES nor a folder's files")

    def predictions(self, x: Any) -> pd.DataFrame:
        if not self.outputs:
            return super().predictions(x)
        columns = ["prediction", *(f"prediction_{name}" for name in self.outputs[1:])]
        return pd.DataFrame(self.pair.predict(x).cpu().numpy(), columns=columns)

    def _graph_sets(self, use: SubgraphUse) -> Iterator[graph_sets.GraphSet]:
        """Yield the new graphs, a few thousand at a time."""
        if use.table.is_dir() == bool(self.smiles):
            raise ValueError(
                f"this model takes {'a TABLE of SMILES' if self.smiles else 'a folder in the TU format'}"
            )
        if self.layout is None:
            yield graph_sets.from_folder(read_folder(use.table), self.levels)
            return
        first = 0
        for ids, cells in self.layout.column(use, use.table, use.smiles or self.smiles):
            found = graph_sets.from_smiles(cells, first)
            found.ids, first = ids, first + len(cells)
            yield found

    def tables(self, use: SubgraphUse) -> Iterator[pd.DataFrame]:
        """A SMILES that does not parse keeps its row, with nothing in it."""
        if use.atoms:
            folder.require_new(use.atoms)
            if use.atoms.resolve() == use.out.resolve():
                raise ValueError("--atoms and --out must be different files")
            use.atoms.parent.mkdir(parents=True, exist_ok=True)
        first = 0
        with replacing(use.atoms) if use.atoms else nullcontext() as file:
            for found in self._graph_sets(use):
                say(*found.notices)
                rows = np.flatnonzero(found.read)
                # With nothing to read, a stand-in gives the columns their names.
                graphs = self.pair.prepare(
                    [found.graphs[row] for row in rows] or graph_sets.from_smiles(pd.Series(["C"])).graphs
                )[0]
                table = self.answers(use.command, graphs)[: len(rows)]
                table = with_ids(table.set_axis(rows).reindex(range(len(found.graphs))), found.ids)
                if file:
                    atoms = pd.DataFrame(
                        [
                            (first + row + 1, atom, name)
                            for row in rows
                            for atom, name in enumerate(found.node_names[row])
                        ],
                        columns=["row", "atom", "label"],
                    )
                    atoms["probability"] = self.pair.node_probabilities(graphs).cpu().numpy()[: len(atoms)]
                    file.write(folder.csv_bytes(atoms, header=not first))
                first += len(table)
                yield table


class SubgraphTask(Task[SubgraphJob, SubgraphIB]):
    title = "Subgraph IB"
    applier = SubgraphApplier
    item = "graph"
    score_names: ClassVar = {"auc": "area under the ROC curve"}
    y: np.ndarray
    smiles: str | None = None
    levels: dict[str, Any] | None = None

    def __init__(self, job: SubgraphJob) -> None:
        super().__init__(job)
        self.set = self._folder(read_folder(job.table)) if job.table.is_dir() else self._table()
        self.notices += self.set.notices
        self.y = y = np.where(
            self.set.read.reshape(-1, *[1] * (self.y.ndim - 1)),
            self.y,
            -1 if self.y.dtype.kind == "i" else np.nan,
        )
        known = labelled(y)
        require_rows(int(known.sum()), "labelled graphs")
        if job.split == "scaffold":
            self.parts = self._divide_by_scaffold(np.flatnonzero(known))
        else:
            self.parts = divide(job, y, self.item)
        self.shown_rows = self.parts.shown()
        for row in np.flatnonzero(known):
            self.set.graphs[row].y = torch.tensor(y[row], device="cpu")
        self.data, self.validation, self.tested, self.shown = (
            [self.set.graphs[row] for row in rows] for rows in (*self.parts.named().values(), self.shown_rows)
        )
        self.baseline_name = f"{'logistic' if self.classes and y.ndim == 1 else 'ridge'} regression on counts"
        kind = (
            f"{len(self.classes)} {'labels' if self.multilabel else 'classes'}"
            if self.classes
            else "regression"
        )
        by = ", by scaffold" * (job.split == "scaffold")
        items = "molecules" if self.smiles else "graphs"
        self.summary = f"Task: {kind}, for {len(y):,} {items}; {self.parts.sizes(self.item)}{by}."

    def _folder(self, tu: Folder) -> graph_sets.GraphSet:
        job = self.job
        for name in ("smiles", "target", "also", "id", "split"):
            if getattr(job, name):
                raise ValueError(
                    f"--{name} is for a table of SMILES; a TU folder has its own files of targets"
                )
        part = (
            "graph_attributes"
            if job.task == "regression" and "graph_attributes" in tu.parts
            else "graph_labels"
        )
        part = part if part in tu.parts else "graph_attributes"
        if part not in tu.parts:
            raise ValueError(f"the folder has no {tu.name}_graph_labels.txt, and no graph attributes")
        self.name, self.notices, self.ids = tu.name, [], np.arange(1, len(tu) + 1)
        self.layout: dict[str, Any] = {}
        self.levels = graph_sets.folder_levels(tu)
        columns = [cells.rename(f"{part} {number + 1}") for number, cells in tu.parts[part].items()]
        self._targets(columns, Style("."), "regression" if part == "graph_attributes" else job.task)
        return graph_sets.from_folder(tu, self.levels)

    def _table(self) -> graph_sets.GraphSet:
        job = self.job
        if not (job.smiles and job.target):
            raise ValueError("a table needs --smiles COLUMN and --target COLUMN")
        source = Source(job, job.table)
        self.name, self.notices, self.ids, self.id_name = (
            source.name,
            source.notices,
            source.names(),
            source.id,
        )
        self.smiles, *targets = (
            source.find(name) or "" for name in (job.smiles, job.target, *(job.also or []))
        )
        if len({self.smiles, *targets}) <= len(targets):
            raise ValueError("--smiles, --target and --also must name different columns")
        if unread := [name for name in source.inputs.columns if name not in (self.smiles, *targets)]:
            source.notices.append(f"only the SMILES are read, and not {shown(*unread)}")
        source.aside.update([*unread, self.smiles])
        self._targets([source.column(name) for name in targets], source.style, job.task)
        source.features = Features({}, {}, vars(source.style))
        self.layout = source.layout()
        return graph_sets.from_smiles(source.column(self.smiles))

    def _targets(self, columns: list[pd.Series], style: Style, task: str | None) -> None:
        """Several columns are labels if they hold only 0 and 1, and otherwise numbers."""
        notices = self.notices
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

    def _divide_by_scaffold(self, known: np.ndarray) -> Parts:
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
        test, held, train = (known[part[kinds] == number] for number in range(3))
        if min(len(test), len(held), len(train)) < 2:
            raise ValueError(f"{len(sizes)} scaffolds are too few to hold any out; leave --split out")
        return Parts(train, held, test)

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
        y = self.y[self.parts.test]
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
        y = self.y[self.parts.train]
        if self.classes and not self.multilabel:
            return self._scored(logistic(train, y, test, len(self.classes)))
        return self._scored(ridge(train, np.where(np.isnan(y), np.nan_to_num(np.nanmean(y, 0)), y), test))

    def bounds(self, pair: SubgraphIB) -> Bounds:
        whole = self.y.ndim == 1 or (~np.isnan(self.y[self.shown_rows])).all(1).any()
        return pair.bounds(
            self.shown if whole else [graph.clone().update({"y": None}) for graph in self.shown]
        )

    def saved(self, pair: SubgraphIB) -> Saved:
        own = {"tables": [self.layout], "smiles": self.smiles, "levels": self.levels, "outputs": self.outputs}
        return super().saved(pair) | own

    def tables(self, pair: SubgraphIB) -> dict[str, pd.DataFrame]:
        split = super().tables(pair)["split"]
        return {"split": split.assign(split=split["split"].where(self.set.read, "not parsed"))}

    def sections(self, result: Result[SubgraphIB]) -> list[Section]:
        """Show the test graphs whose subgraphs stand out most from the prior, with each class in turn."""
        rows = np.array(
            [row for row in self.shown_rows if self.set.graphs[row].num_nodes <= min(MOST_NODES, 300)], int
        )
        if not len(rows):
            return []
        pair = result.pair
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
        pictures = []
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
            caption = f"{self.id_name or 'row'} {self.ids[row]}: predicted {said}{truth}"
            if self.set.molecules:
                shades = ((chances[place] - alpha) / (1 - alpha)).clamp(0, 1).numpy()
                pictures.append(Picture(molecules.picture(self.set.molecules[row], shades), caption))
            else:
                draw = partial(plots.plot_subgraph, pair, graphs[place], labels=self.set.node_names[row])
                pictures.append(plotted(draw, caption))
        text = (
            "Held-out graphs whose posteriors stand out most. The shade runs from the prior's chance of "
            f"being kept, {alpha:g}, to certainty. It shows what this model needs, which may be part of a "
            "larger group."
        )
        return [Section("The parts that decided", text, pictures=pictures)]


def _counts(graph: Any) -> np.ndarray:
    sums = [each.sum(0).numpy() for each in (graph.x, graph.edge_attr) if each is not None]
    return np.concatenate([[graph.num_nodes, graph.num_edges], *sums])
