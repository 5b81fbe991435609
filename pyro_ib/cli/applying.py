"""``predict`` and ``embed``: a finished run's model on new files."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_ib.cli import folder, graph_sets
from pyro_ib.cli.graph_tasks import graph
from pyro_ib.cli.inputs import prediction_table, say
from pyro_ib.cli.layout import Layout
from pyro_ib.cli.options import Job
from pyro_ib.storage.saving import load
from pyro_ib.tables import fitting as tabular
from pyro_ib.tables.edges import node_ids, read_edges
from pyro_ib.utils.files import replacing

Part = tuple[Any, Any, Any]
"""The model's input, the user's ids if any, and where each of their rows is in that input."""


def run(job: Job, source: Path, view: int) -> None:
    folder.require_new(job.out)
    if not (source / folder.PREPROCESSING).is_file():
        unfinished = (source / folder.SETTINGS).exists()
        hint = "finish it with --resume" if unfinished else "give a folder that pyro-ib fit wrote"
        raise FileNotFoundError(f"{source} holds no finished run; {hint}")
    saved, pair = folder.read_json(source / folder.PREPROCESSING), load(source, job.device)
    try:
        layouts = _tried(saved, pair)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise ValueError(f"{source / folder.PREPROCESSING} is damaged ({reason})") from error
    if job.command == "predict" and not pair.predicts:
        raise ValueError(f"a {saved['method']} model predicts no target; use embed")
    if view not in range(len(layouts) or 1):
        views = " or ".join(f"{number} (VIEW{number + 1})" for number in range(len(layouts)))
        raise ValueError(f"--view must be {views if len(layouts) > 1 else 'left out'}, not {view}")
    if saved["method"] != "subgraph" and (job.atoms or job.smiles):
        raise ValueError(
            f"--{'atoms' if job.atoms else 'smiles'} is for a subgraph model, not {saved['method']}"
        )
    job.out.parent.mkdir(parents=True, exist_ok=True)
    if saved["method"] == "subgraph":
        tables = _graph_sets(job, saved, pair)
    else:
        parts = _graph(job, saved, layouts[view]) if "nodes" in saved else _rows(job, saved, layouts[view])
        tables = (_answers(job.command, saved, pair, view, part) for part in parts)
    flagged: list[int] = []

    def counted(table: pd.DataFrame) -> pd.DataFrame:
        flagged.append(int(table["novel"].eq(True).sum()) if "novel" in table else 0)
        return table

    say(f"Wrote {folder.stream_csv(job.out, map(counted, tables)):,} rows to {job.out}.")
    if sum(flagged):
        say(f"{sum(flagged):,} are marked as novel, unlike the rows trained on; about 1 in 100 is by chance.")


def _tried(saved: dict[str, Any], pair: Any) -> list[Layout]:
    """Return the tables' layouts, once a blank row has gone through each and through the model."""
    layouts = [Layout(**each) for each in saved["tables"] if each]
    if saved["method"] == "subgraph":
        if bool(saved["smiles"]) != bool(layouts) or isinstance(saved["levels"], dict) == bool(layouts):
            raise ValueError("it names neither SMILES nor a folder's files")
        layouts = []
    elif not (layouts and isinstance(saved["method"], str) and isinstance(saved["directed"], bool)):
        raise ValueError("its tables, method or directed is not as written")
    for view, layout in enumerate(layouts):
        x: Any = layout.blank_row()
        if "nodes" in saved or saved["method"].startswith(("gib", "dgi")):
            if len(saved["nodes"] or x[0]) == 0 or x.shape[1] != pair.arguments["in_features"]:
                raise ValueError("its features are not the model's")
        else:
            _answers("predict" if pair.predicts else "embed", saved, pair, view, (x, None, slice(None)))
    if pair.predicts and len(saved["classes"] or ()) != (pair.arguments["num_classes"] or 0):
        raise ValueError("its classes are not the model's")
    return layouts


def _answers(command: str, saved: dict[str, Any], pair: Any, view: int, part: Part) -> pd.DataFrame:
    x, ids, order = part
    if command == "embed":
        codes = (pair.encode(x, view) if view else pair.encode(x)).cpu().numpy()
        table = pd.DataFrame(codes[order]).add_prefix("z")
    elif not saved.get("interval_scores"):
        table = prediction_table(
            pair.predict(x).cpu().numpy()[order],
            saved["classes"],
            saved.get("multilabel", False),
            saved.get("outputs"),
        )
    else:
        low, high = tabular.intervals(pair, x, saved["interval_scores"], 0.9).T
        table = pd.DataFrame({"prediction": (low + high) / 2, "lower_90": low, "upper_90": high})
    if command == "predict" and pair.novelty_reference is not None:
        novelty = pair.novelty(x).cpu().numpy()
        table = table.assign(
            rate=pair.rates(x, 16).cpu().numpy(), novelty=novelty, novel=novelty > pair.novelty_threshold
        )
    if ids is not None:
        table.insert(int(command == "predict"), "id", np.asarray(ids, object))
    return table


def _graph_sets(job: Job, saved: dict[str, Any], pair: Any) -> Iterator[pd.DataFrame]:
    """A SMILES that does not parse keeps its row, with nothing in it."""
    if job.atoms:
        folder.require_new(job.atoms)
        if job.atoms.resolve() == job.out.resolve():
            raise ValueError("--atoms and --out must be different files")
        job.atoms.parent.mkdir(parents=True, exist_ok=True)
    first = 0
    with replacing(job.atoms) if job.atoms else nullcontext() as file:
        for found in graph_sets.new_graphs(job, saved):
            say(*found.notices)
            rows = np.flatnonzero(found.read)
            # With nothing to read, a stand-in gives the columns their names.
            graphs = pair.prepare(
                [found.graphs[row] for row in rows] or graph_sets.from_smiles(pd.Series(["C"])).graphs
            )[0]
            table = _answers(job.command, saved, pair, 0, (graphs, None, slice(None)))[: len(rows)]
            table = table.set_axis(rows).reindex(range(len(found.graphs)))
            if found.ids is not None:
                table.insert(int(job.command == "predict"), "id", np.asarray(found.ids, object))
            if file:
                names = [found.node_names[row] for row in rows]
                atoms = pd.DataFrame(
                    [
                        (first + row + 1, atom, name)
                        for row, each in zip(rows, names, strict=True)
                        for atom, name in enumerate(each)
                    ],
                    columns=["row", "atom", "label"],
                )
                atoms["probability"] = pair.node_probabilities(graphs).cpu().numpy()[: len(atoms)]
                file.write(folder.csv_bytes(atoms, header=not first))
            first += len(table)
            yield table


def _rows(job: Job, saved: dict[str, Any], layout: Layout) -> Iterator[Part]:
    if job.table is None or job.nodes or job.edges:
        raise ValueError(f"a {saved['method']} model takes a TABLE, and not --nodes or --edges")
    table = layout.open(job, job.table)
    for cells, x in layout.pieces(job, table):
        yield x, cells[layout.id] if layout.id in cells.pieces else None, slice(None)
    say(*table.notices)


def _graph(job: Job, saved: dict[str, Any], layout: Layout) -> Iterator[Part]:
    if job.table or not (job.nodes and job.edges):
        raise ValueError(f"a {saved['method']} model takes --nodes and --edges, and not a TABLE")
    table = layout.open(job, job.nodes).load()
    ((_, x),) = layout.pieces(job, table, whole=True)
    ids = node_ids(table, layout.id_column(table))
    places = ids if saved["nodes"] is None else pd.Index(saved["nodes"], dtype=object).union(ids, sort=False)
    edges, notices = read_edges(job.edges, ids, job.dialect())
    say(*table.notices, *notices)
    order = places.get_indexer(ids)
    x = x if saved["nodes"] is None else np.zeros((len(places), 0))
    yield graph(x, order[edges], saved["directed"]), ids, order
