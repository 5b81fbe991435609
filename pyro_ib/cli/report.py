"""``report.html``: one page with no script and no outside file. The template escapes the user's text."""

import base64
import io
import warnings
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pyro_ib import plots
from pyro_ib.cli.task import Task
from pyro_ib.core.pair import Pair
from pyro_ib.diagnostics.diagnose import diagnose
from pyro_ib.inference.sweep import Sweep
from pyro_ib.information.bounds import Bounds
from pyro_ib.tables.spelling import printable
from pyro_ib.version import __version__

LISTED = 15
MEANINGS = {
    "accuracy_standard_error": "± standard error",
    "log_loss": "log-loss (nats)",
    "r2": "R²",
    "rmse": "root mean squared error",
    "coverage_90": "inside the 90% interval",
    "label_accuracy": "labels right",
    "matching_auc": "partner ranked above a stranger",
    "auc": "area under the ROC curve",
    "group_linear": "group found, linear",
    "group_trees": "group found, forest",
    "group_chance": "group found by chance",
    "critic_gain": "critic's gain on the fitted graph (nats)",
}


def scores_heading(task: Task) -> str:
    return f"Scores on {len(task.test):,} held-out {task.item}s" if len(task.test) else "Scores"


def page(
    task: Task,
    pair: Pair,
    scores: pd.DataFrame,
    bounds: Bounds | None,
    tables: dict[str, pd.DataFrame],
    notices: list[str],
    posterior: Any,
    swept: Sweep | None,
) -> str:
    history, predicts = tables["history"], pair.predicts
    labels = None if task.y is None else task.y[task.shown_rows]
    if labels is not None and labels.ndim > 1:
        labels = None
    elif task.classes and labels is not None:
        names = [printable(name, 30) for name in task.classes]
        if len(set(names)) < len(names):
            names = [f"{number}: {name}" for number, name in enumerate(names, 1)]
        labels = np.array([*names, "(blank)"])[labels]
    curves = [
        name
        for name in history
        if name in ("distortion", "rate", "rate_aib", "rate_xib", "rate_subgraph", "rate_z")
    ]
    pictures = {
        "sweep": swept and _picture(lambda ax: plots.plot_curve(swept, ax)),
        "code": _picture(lambda ax: plots.plot_codes(pair, task.shown, labels, ax), 6.5, 5),
        "dimensions": bounds and _picture(lambda ax: plots.plot_dimensions(pair, task.shown, ax)),
        "calibration": predicts and _picture(lambda ax: plots.plot_reliability(pair, task.shown, ax)),
    }
    source = (files("pyro_ib.cli") / "report.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, finalize=_legible).render(
        title=task.title,
        short=printable,
        task=task,
        version=__version__,
        beta=", ".join(
            f"{beta:.3g}" + f" for {name}" * (len(pair.beta) > 1) for name, beta in pair.beta.items()
        ),
        notices=notices,
        scores_heading=scores_heading(task),
        scores=scores.rename(columns=MEANINGS).rename_axis("").reset_index(),
        figures=[each for each in (bounds.rate, bounds.relevance) if each is not None] if bounds else [],
        findings=diagnose(pair, task.shown, task.data).findings if len(task.shown_rows) >= 8 else (),
        pictures=pictures,
        curves=[_picture(lambda ax, name=name: plots.plot_history(history, name, ax)) for name in curves],  # type: ignore[misc]
        dependence=task.dependence(pair).nlargest(LISTED),
        bracket=bounds and bounds._bracket_in_words(),
        sections=[
            each._replace(pictures=[(_picture(draw, *each.size), text) for draw, text in each.pictures])
            for each in task.sections(pair, history)
        ],
        dearest=_dearest(task, posterior, labels),
        novel=_novel(task, pair, labels),
        edges=tables["doubted_edges"].head(LISTED) if "doubted_edges" in tables else None,
    )


def _legible(value: Any) -> Any:
    return printable(value, len(value) * 10) if type(value) is str and not value.isprintable() else value


def _dearest(task: Task, posterior: Any, labels: Any) -> pd.DataFrame | None:
    if posterior is None or "rate" not in posterior["constant_data"]:
        return None
    rates = posterior["constant_data"]["rate"]
    return _highest(task, rates[task.item].to_numpy(), "rate (nats)", rates.to_numpy(), labels)


def _novel(task: Task, pair: Pair, labels: Any) -> pd.DataFrame | None:
    if pair.novelty_reference is None:
        return None
    novelty = pair.novelty(task.shown[0] if isinstance(task.shown, tuple) else task.shown).cpu().numpy()
    return _highest(task, task.sources[0].names()[task.shown_rows], "novelty (nats)", novelty, labels)


def _highest(task: Task, names: Any, title: str, values: np.ndarray, labels: Any) -> pd.DataFrame:
    table = pd.DataFrame({task.sources[0].id or "data row": names, title: values})
    if labels is not None:
        table.insert(1, "label", labels, allow_duplicates=True)
    return table.iloc[np.argsort(-values)[:LISTED]]


def _picture(draw: Callable[[Any], Any] | bytes, width: float = 4.6, height: float = 3.3) -> str:
    """Return a plot as the address of an image. Its text is left for the browser to set, in any script."""
    return (
        "data:image/svg+xml;base64,"
        + base64.b64encode(draw if isinstance(draw, bytes) else _svg(draw, width, height)).decode()
    )


def _svg(draw: Callable[[Any], Any], width: float, height: float) -> bytes:
    figure, file = Figure(figsize=(width, height), layout="constrained"), io.BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")
        draw(figure.subplots())
        unsigned = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(file, format="svg", metadata=unsigned, bbox_inches="tight")
    return file.getvalue()
