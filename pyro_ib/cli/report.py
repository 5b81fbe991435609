"""A run's ``report.html``: the sections that every method has, around those of its task."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import xarray

from pyro_ib import plots
from pyro_ib.cli.page import Section, plotted, render
from pyro_ib.cli.scores import SCORE_NAMES
from pyro_ib.cli.tasks.base import LISTED, Result, Task
from pyro_ib.core.findings import Finding
from pyro_ib.tables.spelling import printable

MOST_RATE_CURVES = 3


def scores_heading(task: Task) -> str:
    tested = len(task.parts.test)
    return f"Scores on {tested:,} held-out {task.item}s" if tested else "Scores"


def page(task: Task, result: Result, findings: Sequence[Finding], rates: xarray.DataArray | None) -> str:
    """Return the report. ``rates`` are those of the items shown, if the posterior has them."""
    betas = result.pair.beta
    named = [f"{beta:.3g}" if len(betas) == 1 else f"{beta:.3g} for {name}" for name, beta in betas.items()]
    summary = f"{task.summary} β is {', '.join(named)}." if named else task.summary
    sections = list(_sections(task, result, findings, rates))
    return render(f"{task.title}: {task.name}", summary, task.notices, sections)


def _sections(
    task: Task, result: Result, findings: Sequence[Finding], rates: xarray.DataArray | None
) -> Iterator[Section]:
    pair, labels = result.pair, _labels(task)
    yield _scores(task, result)
    yield from task.sections(result)
    if result.sweep is not None:
        yield Section(
            "The choice of β",
            "On validation data, the chosen fit keeps the least among those within one standard error of the "
            "most relevant.",
            pictures=[plotted(partial(plots.plot_curve, result.sweep))],
        )
    yield _information(task, result)
    yield _code(task, result, labels)
    if pair.predicts:
        yield Section(
            "Calibration",
            "On the dotted line, stated probabilities come true as often as they say.",
            pictures=[plotted(partial(plots.plot_reliability, pair, task.shown))],
            note=task.calibration_note(),
        )
    if findings:
        yield Section("Checks", findings=findings)
    yield _curves(result)
    if rates is not None:
        yield Section(
            f"The {task.item}s with the highest rate",
            "They cost the code the most to describe. That need not make them unusual.",
            table=_highest(task, "rate (nats)", rates.to_numpy(), labels),
        )
    if pair.novelty_reference is not None:
        novelty = pair.novelty(task.shown_inputs())
        yield Section(
            f"The most novel held-out {task.item}s",
            f"Those least like the ones trained on. One usual {task.item} in 100 passes "
            f"{pair.novelty_threshold:.1f}, where predict flags it.",
            table=_highest(task, "novelty (nats)", novelty.cpu().numpy(), labels),
        )


def _scores(task: Task, result: Result) -> Section:
    table = result.scores.rename(columns=SCORE_NAMES | task.score_names).rename_axis("").reset_index()
    note = "One split and one seed, so small differences are noise."
    units = len(np.unique(task.parts.units(task.parts.test)))
    if units < len(task.parts.test):
        note += f" Standard errors count {units:,} independent sets of {task.item}s."
    if any(result.pair.beta.values()):
        note += " β = 0 is the same network without its bottleneck."
    return Section(scores_heading(task), task.parts.reason, table=table, note=note)


def _information(task: Task, result: Result) -> Section:
    title, bounds = "Information kept", result.bounds
    if bounds is None:
        return Section(
            title, "These embeddings are points, which have no finite rate. --beta makes them Gaussian."
        )
    return Section(
        title,
        "The rate is what the code pays to keep of its input; the relevance is what it tells of the target, "
        "or of the other view. One nat is 1.44 bits.",
        items=str(bounds).splitlines(),
        pictures=[plotted(partial(plots.plot_dimensions, result.pair, task.shown))],
    )


def _code(task: Task, result: Result, labels: np.ndarray | None) -> Section:
    text = f"Each dot is one {task.item}."
    if result.bounds is not None:
        text += (
            " An ellipse spans two standard deviations of a typical one's posterior. Dashed lines, where "
            "there is one prior, hold 50% and 95% of it."
        )
    picture = plotted(partial(plots.plot_codes, result.pair, task.shown, labels), size=(6.5, 5))
    return Section("The code", text, pictures=[picture])


def _curves(result: Result) -> Section:
    rates = [f"rate_{name}" for name in result.pair.beta][:MOST_RATE_CURVES]
    names = [name for name in ("distortion", "rate", *rates) if name in result.history]
    pictures = [plotted(partial(plots.plot_history, result.history, name)) for name in names]
    return Section("Training curves", pictures=pictures)


def _labels(task: Task) -> np.ndarray | None:
    """Return the target of each item that is shown, if it has just one."""
    if task.y is None or task.y.ndim > 1:
        return None
    if not task.classes:
        return task.y[task.shown_rows]
    names = [printable(name, 30) for name in task.classes]
    if len(set(names)) < len(names):
        names = [f"{number}: {name}" for number, name in enumerate(names, 1)]
    return np.array([*names, "(blank)"])[task.y[task.shown_rows]]


def _highest(task: Task, title: str, values: np.ndarray, labels: np.ndarray | None) -> pd.DataFrame:
    table = pd.DataFrame({task.id_name or "data row": task.ids[task.shown_rows], title: values})
    if labels is not None:
        table.insert(1, "label", labels, allow_duplicates=True)
    return table.iloc[np.argsort(-values)[:LISTED]]
