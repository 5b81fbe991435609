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
import torch
from matplotlib.figure import Figure

from pyro_ib import plots
from pyro_ib.cli.task import Task
from pyro_ib.diagnostics.diagnose import diagnose
from pyro_ib.inference.sweep import Sweep
from pyro_ib.information.bounds import Bounds
from pyro_ib.pair import Pair
from pyro_ib.version import __version__

LISTED, SHUFFLED = 15, 100
TITLES = {"vib": "Deep VIB", "mib": "Multi-view IB", "dgi": "Deep Graph Infomax"}
MEANINGS = {
    "accuracy_standard_error": "± standard error",
    "log_loss": "log-loss (nats)",
    "r2": "R²",
    "rmse": "root mean squared error",
    "coverage_90": "inside the 90% interval",
    "matching_auc": "partner ranked above a stranger",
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
    history, predicts = tables["history"], hasattr(pair, "predict")
    labels = None if task.y is None else task.y[task.shown_rows]
    if task.classes and labels is not None:
        labels = np.array([*(name[:30] for name in task.classes), "(blank)"])[labels]
    curves = [name for name in history if name in ("distortion", "rate", "rate_aib", "rate_xib")]
    rows = task.shown[0] if task.job.method == "vib" else task.shown
    pictures = {
        "sweep": swept and _picture(lambda ax: plots.plot_curve(swept, ax)),
        "code": _picture(lambda ax: plots.plot_codes(pair, rows, labels, ax), 6.5, 5),
        "dimensions": bounds and _picture(lambda ax: plots.plot_dimensions(pair, rows, ax)),
        "calibration": predicts and _picture(lambda ax: plots.plot_reliability(pair, task.shown, ax)),
    }
    source = (files("pyro_ib.cli") / "report.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        title=TITLES.get(task.job.method, "Graph IB"),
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
        dependence=dependence(task, pair).nlargest(LISTED),
        dearest=_dearest(task, posterior, labels),
        edges=tables["doubted_edges"].head(LISTED) if "doubted_edges" in tables else None,
    )


def dependence(task: Task, pair: Any) -> pd.Series:
    """Return each column's share: of the code's movement when it is shuffled, or of a graph's first layer."""
    shares: dict[str, float] = {}
    for view, source in enumerate(task.sources):
        spans, prefix = source.features.spans, f"{source.table.name}: " * (len(task.sources) > 1)
        if task.item == "node":
            layer = pair.guide.encoder.linear if task.job.method == "dgi" else pair.guide.layers[0].linear
            x, weight = getattr(task, "x"), (layer.gain * layer.weight).T  # noqa: B009 (only graphs have it)
        else:
            encoder = pair.guide.encoders[view] if task.job.method == "mib" else pair.guide
            x, weight = task.shown[view], next(encoder.parameters()) / encoder.standardize.scale
        if not spans:
            continue
        read = weight.detach().square().sum(0).cpu().numpy() * x.var(0)
        sizes = pd.Series({name: read[span].sum() for name, span in spans.items()})
        if task.item == "row":
            sizes = _movement(
                lambda rows, view=view: pair.encode(rows, *[view][: len(task.sources) - 1]), x, spans, sizes
            )
        shares |= {prefix + name: size / max(sizes.sum(), 1e-30) for name, size in sizes.items()}
    return pd.Series(shares, dtype=float)


def _movement(
    encode: Callable[..., torch.Tensor], x: np.ndarray, spans: dict[str, slice], read: pd.Series
) -> pd.Series:
    """Of a wide table, only the columns that the first layer reads most are shuffled."""
    codes, order, moved = encode(x), np.random.default_rng(0).permutation(len(x)), {}
    for name in read.nlargest(SHUFFLED).index:
        changed = x.copy()
        changed[:, spans[name]] = x[order, spans[name]]
        moved[name] = (encode(changed) - codes).square().mean().item()
    return pd.Series(moved)


def _dearest(task: Task, posterior: Any, labels: Any) -> pd.DataFrame | None:
    if "rate" not in posterior["constant_data"]:
        return None
    rates = posterior["constant_data"]["rate"]
    table = pd.DataFrame(
        {task.sources[0].id or "data row": rates[task.item].to_numpy(), "rate (nats)": rates.to_numpy()}
    )
    if labels is not None:
        table.insert(1, "label", labels, allow_duplicates=True)
    return table.iloc[np.argsort(-rates.to_numpy())[:LISTED]]


def _picture(draw: Callable[[Any], Any], width: float = 4.6, height: float = 3.3) -> str:
    """Return a plot as the address of an image. Its text is left for the browser to set, in any script."""
    figure, file = Figure(figsize=(width, height), layout="constrained"), io.BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")
        draw(figure.subplots())
        unsigned = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(file, format="svg", metadata=unsigned, bbox_inches="tight")
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()
