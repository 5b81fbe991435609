"""``pyro-ib demo``: Deep VIB on scikit-learn's bundled digits."""

import json
import math
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from pyro_ib.cli import folder
from pyro_ib.diagnostics.export import to_arviz
from pyro_ib.inference.fit import fit
from pyro_ib.methods.vib import VIB
from pyro_ib.plots import plot_codes, plot_history
from pyro_ib.storage.saving import save

BETA = 0.03
MARK = ".pyro-ib-demo"


def run(out: Path) -> None:
    """Fit, report on rows that took no part in the fit, and write the results to ``out``."""
    if out.exists() and any(out.iterdir()) and not (out / MARK).exists():
        raise FileExistsError(
            f"{out} exists and holds files that the demo did not write; choose another --out"
        )
    with folder.claimed(out):
        (out / MARK).touch()
        _fill(out)


def _fill(out: Path) -> None:
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images, labels, test_size=0.2, stratify=labels, random_state=0)
    print(
        f"Fitting a VIB with a 2-dimensional code to {len(x)} handwritten digits, at beta = {BETA}.",
        flush=True,
    )
    pair = VIB(64, 10, latent=2, dropout=0.2)
    history = fit(pair, (x, y), beta=BETA, epochs=150, validation=0.1, seed=0, learning_rate=5e-3)
    if history.attrs["stopped"] == "interrupted":
        raise KeyboardInterrupt

    accuracy = float((pair.predict(x_test).argmax(-1).numpy() == y_test).mean())
    bounds = pair.bounds(x_test, y_test)
    rate, relevance = bounds.rate, bounds.relevance
    assert relevance is not None
    print(
        f"\nOn {len(x_test)} held-out digits (± one standard error; 1 nat is 1.44 bits):\n"
        f"  Accuracy: {accuracy:.1%} ± {math.sqrt(accuracy * (1 - accuracy) / len(x_test)):.1%}.\n"
        f"  Rate: the code keeps at most {rate.value:.2f} ± {rate.standard_error:.2f} nats of each image.\n"
        f"  Relevance: at least {relevance.value:.2f} ± {relevance.standard_error:.2f} nats of that "
        f"tell which digit it is, of a possible {relevance.ceiling:.2f}.\n"
    )

    save(pair, out)
    history.to_csv(out / "history.csv", index=False)
    metrics = {"accuracy": accuracy, "rate": vars(rate), "relevance": vars(relevance)}
    (out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        folder.write_posterior(out / "posterior.nc", to_arviz(pair, (x_test, y_test)))
    _picture(pair, x_test, y_test, history).savefig(out / "demo.png", dpi=110)
    print(
        f"Written to {out}:\n"
        "  model.json    the model, with its weights beside it; pyro_ib.load opens the folder\n"
        "  posterior.nc  draws for the held-out digits; arviz.from_netcdf opens it\n"
        "  demo.png      the codes and the training curves\n"
        "  history.csv, metrics.json"
    )


def _picture(pair: VIB, x: Any, y: Any, history: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    axes = figure.subplot_mosaic([["codes", "distortion"], ["codes", "rate"]], width_ratios=[1.25, 1])
    plot_codes(pair, x, y, axes["codes"]).set_title("Codes of held-out digits, and q(z | x) for one of each")
    plot_history(history, "distortion", axes["distortion"]).set_title(
        "Distortion: what the code misses of the label"
    )
    plot_history(history, "rate", axes["rate"]).set_title("Rate: at most what it keeps of the image")
    return figure
