"""``fit`` and ``sweep``: train, compare with a control and a baseline, and fill the run's folder."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pandas as pd
import xarray
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from pyro_ib.cli import folder, report
from pyro_ib.cli.console import say
from pyro_ib.cli.options import Job
from pyro_ib.cli.tasks.base import Result, Task
from pyro_ib.core.findings import Finding
from pyro_ib.core.pair import Pair
from pyro_ib.diagnostics.diagnose import diagnose
from pyro_ib.diagnostics.export import to_arviz
from pyro_ib.inference.beta import reaching
from pyro_ib.inference.fit import fit
from pyro_ib.inference.sweep import Sweep, sweep
from pyro_ib.storage.saving import save
from pyro_ib.tables.spelling import printable
from pyro_ib.utils import checks
from pyro_ib.utils.files import write_atomically

OURS = "this model"
CONTROL = "β = 0"
LEAST_DIAGNOSED = 8
POSTERIOR_DRAWS = 100
POSTERIOR_BYTES = 5e7
BYTES_PER_ITEM = 1e4
"""Room in the posterior for one draw of a large graph, which takes a few kilobytes a node."""
SWEEP_VALIDATION = 0.2
"""The share that ``sweep`` holds out, where the task has no validation data of its own."""


def run(job: Job) -> None:
    checks.device(job.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        raise ValueError("the command runs in one process; under torchrun, call fit from a script")
    folder.require_free(job)
    if folder.finished(job.out):
        say(f"The run in {job.out} has finished already.")
        return
    task: Task = resolve_name(job.task_class).for_job(job)
    pair = task.build()
    with folder.claimed(job.out):
        folder.require_free(job)  # Another command may have come and gone while the files were read.
        say(f"{task.summary} {task.parts.reason}".strip(), *(f"Note: {notice}" for notice in task.notices))
        folder.write_json(job.out / folder.SETTINGS, folder.settings(job))
        _write(task, _trained(task, pair))


@dataclass(frozen=True)
class _Fit:
    """The ``Fit`` that a task is handed. ``name`` tells the model's checkpoints from the control's."""

    task: Task
    name: str
    beta: Any

    def __call__(self, pair: Pair, stage: str, whole: bool, **changes: Any) -> pd.DataFrame:
        data, validation = self.task.data, self.task.validation
        if whole:
            say("Fitting it again on the training and validation rows together.")
            data, validation = tuple(map(np.concatenate, zip(data, validation, strict=True))), None
        settings = _settings(self.task, f"{self.name} {stage}".strip())
        arguments = {"beta": self.beta, "seed": self.task.job.seed} | settings | changes
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fit was interrupted")
            history = fit(pair, data, validation=validation, **arguments)
        if history.attrs["stopped"] == "interrupted":
            say("Interrupted. The same command with --resume goes on from here.")
            raise KeyboardInterrupt
        return history


def _settings(task: Task, checkpoint: str) -> dict[str, Any]:
    """Return the arguments that ``fit`` and ``sweep`` share."""
    job = task.job
    settings = {name: value for name, value in task.settings.items() if name != "beta"}
    if job.epochs:
        settings["epochs"] = job.epochs
    return settings | {"device": job.device, "checkpoint": job.out / folder.CHECKPOINTS / checkpoint}


def _trained(task: Task, pair: Pair) -> Result:
    """Train and save the model, and then score it beside its control and the baseline."""
    job, swept = task.job, None
    beta = task.settings.get("beta") if job.beta is None else reaching(pair.recipe.beta, job.beta)
    fit_model = _Fit(task, "fit", beta)
    if job.command == "sweep":
        swept = _swept(task, pair)
        pair, history = swept.best, swept.history
        say(str(swept))
    else:
        pair, history = task.fitted(pair, fit_model)
    save(pair, job.out)
    folder.write_preprocessing(job.out, {"method": job.method} | task.saved(pair))
    if job.command == "fit":
        task.fit_further(history, fit_model)

    scores = {OURS: task.scores(pair)}
    if any(pair.beta.values()):
        scores[CONTROL] = task.scores(_control(task))
    if task.baseline_name:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.simplefilter("ignore", LinAlgWarning)
            scores[task.baseline_name] = task.baseline()
    tables = {"history": history} | task.tables(pair)
    if swept is not None:
        tables["sweep"] = swept.runs
    return Result(pair, history, swept, pd.DataFrame(scores).T, task.bounds(pair), tables)


def _swept(task: Task, pair: Pair) -> Sweep:
    job = task.job
    return sweep(
        pair,
        task.data,
        job.swept(),
        seeds=range(job.seed, job.seed + job.seeds),
        n_jobs=job.jobs,
        validation=task.validation or SWEEP_VALIDATION,
        groups=None if task.validation is None else task.groups(task.parts.validation),
        **_settings(task, "sweep"),
    )


def _control(task: Task) -> Pair:
    """Return the same network at β = 0, trained in as many stages as the model was."""
    say("Fitting the same network at β = 0, as a control.")
    control, fit_control = task.build(control=True), _Fit(task, "control", 0.0)
    if task.job.command == "sweep":
        fit_control(control, "", False)
        return control
    return task.fitted(control, fit_control)[0]


def _write(task: Task, result: Result) -> None:
    """Write everything but the model. A failure costs one file, and is raised once the others are written."""
    out = task.job.out
    lost: list[str] = []

    @contextmanager
    def writing(name: str) -> Iterator[Path]:
        try:
            yield out / name
        except (OSError, ValueError, RuntimeError, MemoryError) as error:
            lost.append(f"{name} ({printable(str(error), 200)})")

    for name, table in result.tables.items():
        with writing(f"{name}.csv") as path:
            folder.write_csv(path, table)
    rates = None
    with writing("posterior.nc") as path:
        posterior = _posterior(task, result.pair)
        rates = _rates_in(posterior)
        folder.write_posterior(path, posterior)
    findings: tuple[Finding, ...] = ()
    with writing("report.html") as path:
        findings = _findings(task, result.pair)
        write_atomically(path, report.page(task, result, findings, rates).encode())
    warned = {each.check: f"{each.message} {each.advice}" for each in findings if each.advice}
    folder.write_json(out / folder.METRICS, _metrics(task, result) | {"warnings": warned})

    say(
        "",
        report.scores_heading(task) + ":",
        result.scores.to_string(float_format="{:.4g}".format, na_rep=""),
    )
    if result.bounds is not None:
        say(str(result.bounds))
    say(*(f"Warning: {warning}" for warning in warned.values()))
    if lost:
        raise OSError(f"the model is saved in {out}, but not {', '.join(lost)}; --resume tries again")
    shutil.rmtree(out / folder.CHECKPOINTS)
    say(f"Written to {out}; open report.html there.")


def _rates_in(posterior: xarray.DataTree) -> xarray.DataArray | None:
    found = posterior["constant_data"].get("rate") if "constant_data" in posterior else None
    return found if isinstance(found, xarray.DataArray) else None


def _findings(task: Task, pair: Pair) -> tuple[Finding, ...]:
    if len(task.shown_rows) < LEAST_DIAGNOSED:
        return ()
    return diagnose(pair, task.shown, task.data, groups=task.groups(task.shown_rows)).findings


def _metrics(task: Task, result: Result) -> dict[str, Any]:
    scores = {name: row.dropna().to_dict() for name, row in result.scores.iterrows()}
    bounds = result.bounds
    figures = {} if bounds is None else {"rate": bounds.rate, "relevance": bounds.relevance}
    return {
        "method": task.job.method,
        "task": "classification" if task.classes else "embedding" if task.y is None else "regression",
        "items": {name: len(rows) for name, rows in task.parts.named().items()},
        "split": {
            "kind": task.parts.kind,
            "reason": task.parts.reason,
            "test_units": len(np.unique(task.parts.units(task.parts.test))),
        },
        **scores[OURS],
        **{name: asdict(figure) for name, figure in figures.items() if figure is not None},
        "bracket": bounds and bounds.bracket,
        "beta": result.pair.beta,
        "control": scores.get(CONTROL),
        "baseline": task.baseline_name and {"name": task.baseline_name, **scores[task.baseline_name]},
        "notices": task.notices,
    }


def _posterior(task: Task, pair: Pair) -> xarray.DataTree:
    coords = {task.item: list(task.ids[task.shown_rows])}
    if task.classes and pair.predicts:
        coords["label" if task.multilabel else "class"] = task.classes
    room = max(POSTERIOR_BYTES, BYTES_PER_ITEM * len(task.shown_rows))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"drew \d+ times")
        return to_arviz(pair, task.shown, POSTERIOR_DRAWS, coords=coords, max_bytes=room)
