"""``fit subgraph``, on a table of SMILES, an SDF file or a folder in the TU format."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from pyro_ib.cli import folder
from pyro_ib.cli.console import say
from pyro_ib.cli.inputs import Source, require_rows
from pyro_ib.cli.layout import Layout
from pyro_ib.cli.page import Section
from pyro_ib.cli.scores import Scores, class_scores
from pyro_ib.cli.splitting import divide, labelled
from pyro_ib.cli.tasks import subgraph_files as files
from pyro_ib.cli.tasks.base import Applier, Result, Saved, Task, with_ids
from pyro_ib.cli.tasks.subgraph_options import SubgraphJob, SubgraphUse
from pyro_ib.cli.tasks.subgraph_report import AUC_NAME, Tested, column_scores, explained_column
from pyro_ib.information.bounds import Bounds
from pyro_ib.methods.subgraph import SubgraphIB
from pyro_ib.tables.spelling import shown
from pyro_ib.tables.tu import Folder, read_folder
from pyro_ib.utils.files import replacing

LEVEL = 0.9


class SubgraphApplier(Applier[SubgraphUse, SubgraphIB]):
    def __init__(self, pair: SubgraphIB, saved: Saved) -> None:
        super().__init__(pair, saved)
        self.smiles: str | None = saved["smiles"]
        self.levels: files.Levels = saved["levels"]
        self.outputs: list[str] | None = saved["outputs"]
        self.half_widths: list[float] | None = saved["interval_scores"]
        self.standardize = bool(saved["standardize"])
        self.format1_atoms = bool(saved["format1_atoms"])
        self.layout = Layout(**saved["tables"][0]) if self.smiles else None
        if isinstance(self.levels, dict) == bool(self.smiles):
            raise ValueError("it names neither SMILES nor a folder's files")

    def predictions(self, x: Any) -> pd.DataFrame:
        if self.classes:
            return super().predictions(x)
        means = self.pair.predict(x).cpu().numpy().reshape(len(x), -1)
        suffixes = ["", *(f"_{name}" for name in (self.outputs or [])[1:])]
        table = pd.DataFrame(means, columns=[f"prediction{suffix}" for suffix in suffixes])
        for suffix, mean, half_width in zip(suffixes, means.T, self.half_widths or [], strict=False):
            table[f"lower_90{suffix}"] = mean - half_width
            table[f"upper_90{suffix}"] = mean + half_width
        return table

    def tables(self, use: SubgraphUse) -> Iterator[pd.DataFrame]:
        """A SMILES that does not parse keeps its row, with nothing in it."""
        if use.atoms:
            folder.require_new(use.atoms)
            if use.atoms.resolve() == use.out.resolve():
                raise ValueError("--atoms and --out must be different files")
            use.atoms.parent.mkdir(parents=True, exist_ok=True)
        first_row = 0
        with replacing(use.atoms) if use.atoms else nullcontext() as atoms_file:
            for ids, graphs in self._pieces(use):
                say(*graphs.notices)
                if atoms_file:
                    atoms_file.write(folder.csv_bytes(self._atoms(graphs, first_row), header=not first_row))
                representatives = graphs.representatives()
                distinct = np.unique(representatives[graphs.readable])
                table = self.answers(use.command, self._collected(graphs, distinct))[: len(distinct)]
                yield with_ids(table.set_axis(distinct).reindex(representatives).reset_index(drop=True), ids)
                first_row += len(representatives)

    def _pieces(self, use: SubgraphUse) -> Iterator[tuple[pd.Series | None, files.GraphSet]]:
        """Yield the new graphs with their ids, a few thousand at a time."""
        if use.table.is_dir() == bool(self.smiles):
            takes = "a TABLE of SMILES" if self.smiles else "a folder in the TU format"
            raise ValueError(f"this model takes {takes}")
        if self.layout is None:
            yield None, files.from_folder(read_folder(use.table), self.levels)
            return
        from pyro_ib.cli.tasks.subgraph_molecules import from_column  # RDKit is optional.

        column = use.smiles or ("smiles" if use.table.suffix.lower() == ".sdf" else str(self.smiles))
        first_row = 0
        for ids, cells in self.layout.column(use, use.table, column):
            yield ids, from_column(cells, self.standardize, first_row, self.format1_atoms)
            first_row += len(cells)

    def _collected(self, graphs: files.GraphSet, rows: np.ndarray) -> Any:
        """With no row to read, one blank node stands in, so that the columns get their names."""
        blank = files.blank_graph(self.pair.arguments["in_features"])
        return self.pair.inputs_for(graphs.take(rows) or [blank])[0]

    def _atoms(self, graphs: files.GraphSet, first_row: int) -> pd.DataFrame:
        """Return a row for each atom or node of the input. One that standardising removed has zeros."""
        rows = np.flatnonzero(graphs.readable)
        collected = self._collected(graphs, rows)
        node_graph = collected.nodes.graph.numpy()
        shares = self.pair.contributions(collected).cpu().numpy().reshape(len(node_graph), -1)
        baselines = self.pair.baseline().cpu().numpy().reshape(-1)
        predicted = baselines + collected.nodes.sum(torch.from_numpy(shares)).numpy()
        columns = explained_column(predicted, one_class=bool(self.classes) and not self.multilabel)

        values = {
            "probability": self.pair.node_probabilities(collected).cpu().numpy(),
            "contribution": shares[np.arange(len(shares)), columns[node_graph]],
        }
        names = self.classes or self.outputs or []
        values |= {f"contribution_{name}": shares[:, column] for column, name in enumerate(names)}
        read = [(row, atom) for row in rows.tolist() for atom in graphs.nodes_read(row)]
        by_atom = pd.DataFrame(values)[: len(read)].set_axis(
            pd.MultiIndex.from_tuples(read, names=["row", "atom"])
        )

        given = [(row, atom, label) for row in rows for atom, label in enumerate(graphs.node_names[row])]
        table = pd.DataFrame(given, columns=["row", "atom", "label"]).join(by_atom, on=["row", "atom"])
        table = table.fillna(dict.fromkeys(values, 0))
        table.insert(5, "baseline", table["row"].map(dict(zip(rows, baselines[columns], strict=False))))
        return table.assign(row=table["row"] + first_row + 1)


class SubgraphTask(Task[SubgraphJob, SubgraphIB]):
    title = "Subgraph IB"
    applier = SubgraphApplier
    item = "graph"
    score_names: ClassVar = AUC_NAME | {"coverage_90": "inside the 90% interval"}
    y: np.ndarray

    def __init__(self, job: SubgraphJob) -> None:
        super().__init__(job)
        self.source: Source | None = None
        self.smiles: str | None = None
        self.levels: files.Levels | None = None
        if job.table.is_dir():
            self.graphs, self.targets = self._read_folder(read_folder(job.table))
        else:
            self.graphs, self.targets = self._read_table()
        self.notices += self.graphs.notices
        item = self.graphs.item
        self.baseline_name = self.graphs.baseline_name(self.targets)

        self.y, self.classes, self.multilabel = self.targets.y, self.targets.classes, self.targets.multilabel
        self.y[~self.graphs.readable] = -1 if self.targets.one_class else np.nan
        require_rows(int(labelled(self.y).sum()), f"labelled {item}s")
        self._label_graphs()

        sources: list[Source] = [] if self.source is None else [self.source]
        groups = self.graphs.groups(scaffolds=job.split == "scaffold")
        self.parts = divide(job, self.y, item, sources=sources, together=groups)
        self.shown_rows = self.parts.shown()
        self.data = self.graphs.take(self.parts.train)
        self.validation = self.graphs.take(self.parts.validation)
        self.shown = self.graphs.take(self.shown_rows)

        kind = (
            f"{self.num_classes} {'labels' if self.multilabel else 'classes'}"
            if self.classes
            else "regression"
        )
        by = ", by scaffold" if job.split == "scaffold" else ""
        self.summary = f"Task: {kind}, for {len(self.y):,} {item}s; {self.parts.sizes(item)}{by}."

    def _read_folder(self, tu: Folder) -> tuple[files.GraphSet, files.Targets]:
        given = [name for name in ("smiles", "target", "also", "id", "split") if getattr(self.job, name)]
        if given or not self.job.standardize:
            option = given[0] if given else "no-standardize"
            raise ValueError(f"--{option} is for a table of SMILES; a TU folder has its own files of targets")
        self.name = tu.name
        self.notices = []
        self.ids = np.arange(1, len(tu) + 1)
        self.levels = files.folder_levels(tu)
        return files.from_folder(tu, self.levels), files.folder_targets(tu, self.job.task, self.notices)

    def _read_table(self) -> tuple[files.GraphSet, files.Targets]:
        from pyro_ib.cli.tasks.subgraph_molecules import from_column  # RDKit is optional.

        job = self.job
        if not job.target:
            raise ValueError("a table needs --target COLUMN, and --smiles COLUMN unless that is named smiles")
        self.source = source = Source(job, job.table)
        self.name = source.name
        self.notices = source.notices
        self.ids, self.id_name = source.names(), source.id
        self.smiles = source.require(job.smiles or ("0" if job.table.suffix.lower() == ".smi" else "smiles"))
        columns = [source.require(name) for name in (job.target, *(job.also or []))]
        if len({self.smiles, *columns}) <= len(columns):
            raise ValueError("--smiles, --target and --also must name different columns")

        graphs = from_column(source.column(self.smiles), job.standardize)
        source.aside.update(set(source.inputs.columns) - set(columns))
        for_split = map(source.find, (job.id, job.group, job.time, job.split_column))
        read = {self.smiles, *columns, *for_split}
        if unread := [name for name in source.table.columns if name not in read]:
            self.notices.append(f"only the SMILES are read, and not {shown(*unread)}")
        targets = files.read_targets(list(map(source.column, columns)), job.task, source.style, self.notices)
        return graphs, targets

    def _label_graphs(self) -> None:
        rows = np.flatnonzero(labelled(self.y))
        for row, graph in zip(rows, self.graphs.take(rows), strict=True):
            graph.y = torch.tensor(self.y[row], device="cpu")
            if self.targets.censored is not None:
                graph.censored = torch.tensor(self.targets.censored[row], device="cpu")

    def build(self, control: bool = False) -> SubgraphIB:
        first = self.data[0]
        return SubgraphIB(
            first.num_node_features,
            self.num_classes,
            first.num_edge_features,
            multilabel=self.multilabel,
            outputs=len(self.targets.outputs) if self.targets.outputs else 1,
        )

    def _predicted(self, pair: SubgraphIB, rows: np.ndarray) -> np.ndarray:
        return pair.predict(self.graphs.take(rows)).cpu().numpy().reshape(len(rows), -1)

    def scores(self, pair: SubgraphIB) -> Scores:
        predicted = self._predicted(pair, self.parts.test)
        scores = self._scored(predicted)
        if not self.classes:
            errors = np.abs(predicted - self.targets.exact(self.parts.test))
            inside = (errors <= self._half_widths(pair))[~np.isnan(errors)]
            scores |= {"coverage_90": float(inside.mean())} if len(inside) else {}
        return scores

    def _half_widths(self, pair: SubgraphIB) -> list[float]:
        """Return the error that 90% of the validation rows stay within, for each target (split conformal).

        Where too few of them are exact for that, it is the likelihood's own interval, or their largest error.
        """
        rows = self.parts.validation
        errors = np.abs(self._predicted(pair, rows) - self.targets.exact(rows))
        with pair.evaluating():
            own = pair.model.likelihood.entries(pair.model.prior.loc[0]).stddev.cpu().numpy().reshape(-1)
        half_widths = []
        for column, stddev in zip(errors.T, own, strict=True):
            known = np.sort(column[~np.isnan(column)])
            rank = math.ceil(LEVEL * (len(known) + 1))
            half_widths.append(
                float(known[rank - 1] if rank <= len(known) else max([1.645 * stddev, *known]))
            )
        return half_widths

    def _scored(self, predicted: np.ndarray) -> Scores:
        test = self.parts.test
        if not self.targets.one_class:
            return pd.DataFrame(column_scores(self.targets, test, predicted)).mean().to_dict()
        y = self.y[test]
        scores = class_scores(predicted, y, self.parts.units(test))
        if self.num_classes == len(set(y)) == 2:
            scores["auc"] = float(roc_auc_score(y, predicted[:, 1]))
        return scores

    @cached_property
    def _baseline_predictions(self) -> np.ndarray:
        return self.graphs.baseline(self.targets, self.parts.train, self.parts.test, self.job.seed)

    def baseline(self) -> Scores:
        return self._scored(self._baseline_predictions)

    def bounds(self, pair: SubgraphIB) -> Bounds:
        return pair.bounds(self.shown, groups=self.parts.units(self.shown_rows))

    def saved(self, pair: SubgraphIB) -> Saved:
        return super().saved(pair) | {
            "tables": [{} if self.source is None else self.source.layout()],
            "smiles": self.smiles,
            "standardize": self.job.standardize,
            "format1_atoms": False,
            "levels": self.levels,
            "outputs": self.targets.outputs,
            "interval_scores": None if self.classes else self._half_widths(pair),
        }

    def tables(self, pair: SubgraphIB) -> dict[str, pd.DataFrame]:
        split = super().tables(pair)["split"]
        split["split"] = split["split"].where(self.graphs.readable, "not parsed")
        changes = self.graphs.changes()
        if changes is None:
            return {"split": split}
        return {"split": split, "standardized": changes.assign(id=self.ids[changes.index])[["id", *changes]]}

    def sections(self, result: Result[SubgraphIB]) -> list[Section]:
        rows = self.parts.test
        tested = Tested(
            result.pair,
            self.graphs,
            self.targets,
            target_name="target" if self.source is None else str(self.source.target),
            rows=rows,
            names=[f"{self.id_name or 'row'} {name}" for name in self.ids[rows]],
            predicted=self._predicted(result.pair, rows),
            baseline=self._baseline_predictions,
        )
        return list(tested.sections())

    def calibration_note(self) -> str:
        return (
            ""
            if self.classes
            else "These are the model's own intervals; predict's are set on validation rows."
        )
