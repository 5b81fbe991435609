"""``predict`` and ``embed``: a finished run's model on new files."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_ib.cli import folder
from pyro_ib.cli.inputs import Layout, graph, prediction_table, say
from pyro_ib.cli.options import Job
from pyro_ib.data.edges import node_ids, read_edges
from pyro_ib.methods import tabular
from pyro_ib.storage import load


def run(job: Job, source: Path, view: int) -> None:
    if job.out.exists():
        raise FileExistsError(f"{job.out} exists already; choose another --out")
    if not (source / folder.PREPROCESSING).is_file():
        unfinished = (source / folder.SETTINGS).exists()
        hint = "finish it with --resume" if unfinished else "give a folder that pyro-ib fit wrote"
        raise FileNotFoundError(f"{source} holds no finished run; {hint}")
    saved, pair = folder.read_json(source / folder.PREPROCESSING), load(source, job.device)
    try:
        method, layouts, classes = (
            saved["method"],
            [Layout(**each) for each in saved["tables"]],
            saved["classes"],
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"{source / folder.PREPROCESSING} is damaged ({error})") from error
    if job.command == "predict" and not hasattr(pair, "predict"):
        raise ValueError(f"a {method} model predicts no target; use embed")
    if view not in range(len(layouts)):
        raise ValueError(
            f"--view must be {'0 (VIEW1) or 1 (VIEW2)' if len(layouts) > 1 else 'left out'}, not {view}"
        )
    x, ids, order = _inputs(job, saved, layouts[view])

    if job.command == "embed":
        codes = (pair.encode(x, view) if view else pair.encode(x)).cpu().numpy()
        table = pd.DataFrame(codes[order]).add_prefix("z")
    elif not saved.get("interval_scores"):
        table = prediction_table(
            pair.predict(x).cpu().numpy()[order], classes, saved.get("multilabel", False)
        )
    else:
        low, high = tabular.intervals(pair, x, saved["interval_scores"], 0.9).T
        table = pd.DataFrame({"prediction": (low + high) / 2, "lower_90": low, "upper_90": high})
    if ids is not None:
        table.insert(int(job.command == "predict"), "id", np.asarray(ids))
    job.out.parent.mkdir(parents=True, exist_ok=True)
    folder.write_csv(job.out, table)
    say(f"Wrote {len(table):,} rows to {job.out}.")


def _inputs(job: Job, saved: dict[str, Any], layout: Layout) -> tuple[Any, Any, Any]:
    """Return the model's input, the user's ids if any, and where each of their rows is in that input."""
    if "nodes" not in saved:
        if job.table is None or job.nodes or job.edges:
            raise ValueError(f"a {saved['method']} model takes a TABLE, and not --nodes or --edges")
        table, x = layout.read(job, job.table)
        return x, table.cells.get(layout.id), slice(None)
    if job.table or not (job.nodes and job.edges):
        raise ValueError(f"a {saved['method']} model takes --nodes and --edges, and not a TABLE")
    table, x = layout.read(job, job.nodes)
    ids = node_ids(table, layout.id_column(table))
    places = ids if saved["nodes"] is None else pd.Index(saved["nodes"], dtype=object).union(ids, sort=False)
    edges, notices = read_edges(job.edges, ids, job.separator)
    say(*notices)
    order = places.get_indexer(ids)
    return (
        graph(x if saved["nodes"] is None else np.zeros((len(places), 0)), order[edges], saved["directed"]),
        ids,
        order,
    )
