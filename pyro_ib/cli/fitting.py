"""``fit`` and ``sweep``: train, compare with a control and a baseline, and fill the run's folder."""

import os
import pkgutil
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pyro_ib.cli import folder, report
from pyro_ib.cli.column_tasks import ColumnsTask, ForgettingTask
from pyro_ib.cli.inputs import say
from pyro_ib.cli.options import Job
from pyro_ib.cli.table_tasks import ConditionalTask, TableTask, ViewsTask
from pyro_ib.cli.task import Task
from pyro_ib.diagnostics.export import to_arviz
from pyro_ib.inference.beta import reaching
from pyro_ib.inference.fit import fit
from pyro_ib.inference.sweep import sweep
from pyro_ib.information.bounds import Bounds
from pyro_ib.storage.saving import save
from pyro_ib.tables.spelling import printable
from pyro_ib.utils import checks
from pyro_ib.utils.files import write_atomically


def _on_graphs(name: str) -> Any:
    """PyG is slow to import, and a table has no use for it."""
    return lambda job: pkgutil.resolve_name(f"pyro_ib.cli.{name}")(job)


TASKS: dict[str, Any] = {
    "vib": TableTask,
    "ceb": ConditionalTask,
    "dib": ColumnsTask,
    "subgraph": _on_graphs("subgraph_task:SubgraphTask"),
    "mib": ViewsTask,
    "gib-bern": _on_graphs("graph_tasks:LabelTask"),
    "gib-cat": _on_graphs("graph_tasks:LabelTask"),
    "dgi": _on_graphs("graph_tasks:EmbeddingTask"),
}
OURS, CONTROL = "this model", "β = 0"
POSTERIOR_BYTES = 5e7


def run(job: Job) -> None:
    checks.device(job.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        raise ValueError("the command runs in one process; under torchrun, call fit from a script")
    folder.require_free(job)
    if folder.finished(job.out):
        say(f"The run in {job.out} has finished already.")
        return
    task: Task = (TASKS[job.method] if job.forget is None else ForgettingTask)(job)
    pair = task.build()
    with folder.claimed(job.out):
        folder.require_free(job)  # Another command may have come and gone while the files were read.
        _fill(task, pair)


def _fill(task: Task, pair: Any) -> None:
    job = task.job
    notices = [notice for source in task.sources for notice in source.notices]
    say(task.summary, *(f"Note: {notice}" for notice in notices))
    folder.write_json(job.out / folder.SETTINGS, folder.settings(job))

    swept, tables = None, {}
    if job.command == "sweep":
        seeds = range(job.seed, job.seed + job.seeds)
        swept = sweep(
            pair,
            task.data,
            job.swept(),
            seeds=seeds,
            n_jobs=job.jobs,
            validation=task.validation or 0.2,
            **_options(task, "sweep"),
        )
        pair, history, tables["sweep"] = swept.best, swept.history, swept.runs
    else:
        beta = task.settings.get("beta") if job.beta is None else reaching(pair.recipe.beta, job.beta)
        pair, history = task.fitted(pair, partial(_fitted, task, "fit", beta))
    save(pair, job.out)
    folder.write_json(job.out / folder.PREPROCESSING, task.saved(pair))
    say(*[str(swept)] * (swept is not None))

    scores = {OURS: task.scores(pair)}
    if any(pair.beta.values()):
        say("Fitting the same network at β = 0, as a control.")
        control, run = task.build(control=True), partial(_fitted, task, "control", 0.0)
        if swept is None:
            control = task.fitted(control, run)[0]
        else:
            run(control, "", False)
        scores[CONTROL] = task.scores(control)
    if task.baseline_name:
        with warnings.catch_warnings(action="ignore"):
            scores[task.baseline_name] = task.baseline()
    bounds = task.bounds(pair)
    tables |= {"history": history, **task.tables(pair)}

    table, posterior = pd.DataFrame(scores).T, None
    lost: list[str] = []
    for name, each in tables.items():
        with _costing(f"{name}.csv", lost):
            folder.write_csv(job.out / f"{name}.csv", each)
    with _costing("posterior.nc", lost):
        folder.write_posterior(job.out / "posterior.nc", posterior := _posterior(task, pair))
    with _costing("report.html", lost):
        page = report.page(task, pair, table, bounds, tables, notices, posterior, swept)
        write_atomically(job.out / "report.html", page.encode())
    figures = {
        name: vars(each)
        for name in ("rate", "relevance")
        if (each := getattr(bounds, name, None)) is not None
    }
    metrics = {
        "method": job.method,
        "task": "classification" if task.classes else "regression" if task.y is not None else "embedding",
        "items": {"train": len(task.train), "validation": len(task.held), "test": len(task.test)},
        **scores[OURS],
        **figures,
        "bracket": bounds and bounds.bracket,
        "beta": pair.beta,
        "control": scores.get(CONTROL),
        "baseline": task.baseline_name and {"name": task.baseline_name, **scores[task.baseline_name]},
        "notices": notices,
    }
    folder.write_json(job.out / folder.METRICS, metrics)
    say("", report.scores_heading(task) + ":", table.to_string(float_format="{:.4g}".format, na_rep=""))
    say(*[Bounds.__str__(bounds)] if bounds else ())
    if lost:
        raise OSError(f"the model is saved in {job.out}, but not {', '.join(lost)}; --resume tries again")
    shutil.rmtree(job.out / folder.CHECKPOINTS)
    say(f"Written to {job.out}; open report.html there.")


@contextmanager
def _costing(name: str, lost: list[str]) -> Iterator[None]:
    """Let a failure cost one file and no more."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, MemoryError) as error:
        lost.append(f"{name} ({printable(str(error), 200)})")


def _options(task: Task, name: str) -> dict[str, Any]:
    job = task.job
    settings = {k: v for k, v in task.settings.items() if k != "beta"} | (
        {"epochs": job.epochs} if job.epochs else {}
    )
    return {**settings, "device": job.device, "checkpoint": job.out / folder.CHECKPOINTS / name}


def _fitted(
    task: Task, name: str, default: Any, pair: Any, stage: str, whole: bool, **changes: Any
) -> pd.DataFrame:
    data, validation = task.data, task.validation
    if whole:
        say("Fitting it again on the training and validation rows together.")
        data, validation = tuple(map(np.concatenate, zip(data, validation, strict=True))), None
    options = {"beta": default, **_options(task, f"{name} {stage}".strip()), **changes}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fit was interrupted")
        history = fit(pair, data, validation=validation, seed=task.job.seed, **options)
    if history.attrs["stopped"] == "interrupted":
        say("Interrupted. The same command with --resume goes on from here.")
        raise KeyboardInterrupt
    return history


def _posterior(task: Task, pair: Any) -> Any:
    coords: dict[str, Any] = {task.item: task.sources[0].names()[task.shown_rows]}
    if task.classes and pair.predicts:
        coords["label" if task.multilabel else "class"] = task.classes
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"drew \d+ times")
        # Room for one draw of a large graph, which takes a few kilobytes a node.
        return to_arviz(
            pair, task.shown, 100, coords=coords, max_bytes=max(POSTERIOR_BYTES, 1e4 * len(task.shown_rows))
        )
