"""Scores on the test rows, and the plain models that a fit is set beside."""

import math

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

from pyro_ib.information.bounds import mean_and_error

BASELINE_ROWS = 50_000
SCORE_NAMES = {
    "accuracy_standard_error": "± standard error",
    "log_loss": "log-loss (nats)",
    "r2": "R²",
    "rmse": "root mean squared error",
}
"""The report's heading for each of these scores."""
Scores = dict[str, float]


def thinned(rows: np.ndarray) -> np.ndarray:
    """Return as many rows as a baseline or a bound needs, from all over a table that may be sorted."""
    return rows[:: math.ceil(len(rows) / BASELINE_ROWS)]


def logistic(x: np.ndarray, y: np.ndarray, new: np.ndarray, classes: int) -> np.ndarray:
    """Return a logistic regression's probabilities for the ``new`` rows."""
    model = make_pipeline(MaxAbsScaler(), LogisticRegression(max_iter=1000)).fit(x, y)
    probabilities = np.zeros((len(new), classes))
    for start in range(0, len(new), BASELINE_ROWS):
        rows = slice(start, start + BASELINE_ROWS)
        probabilities[rows, model.classes_] = model.predict_proba(new[rows])
    return probabilities


def ridge(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return a ridge regression's means. The target is scaled, as it is fitted in the features' precision."""
    mean, scale = y.mean(0), y.std() or 1.0
    return Ridge().fit(x, (y - mean) / scale).predict(new).astype(float) * scale + mean


def number_scores(means: np.ndarray, y: np.ndarray) -> Scores:
    return {"r2": float(r2_score(y, means)), "rmse": float(np.sqrt(np.mean((y - means) ** 2)))}


def class_scores(probabilities: np.ndarray, y: np.ndarray, units: np.ndarray | None = None) -> Scores:
    """Score the probabilities of classes. The standard error counts the ``units``, by default the rows."""
    right = torch.from_numpy(probabilities.argmax(1) == y).double()
    accuracy, error = mean_and_error(right, None if units is None else torch.from_numpy(units))
    of_truth = probabilities[np.arange(len(y)), y]
    return {
        "accuracy": accuracy,
        "accuracy_standard_error": error,
        "log_loss": float(-np.log(of_truth.clip(1e-12)).mean()),
    }
