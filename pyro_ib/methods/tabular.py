"""Deep VIB for tables: the settings and the intervals that the command line and the estimators share."""

import math
from typing import Any

import numpy as np
import torch

from pyro_ib.methods.vib import VIB
from pyro_ib.tracing.draws import BATCH_ROWS

VALIDATION = 0.15
KEPT_SCORES = 999


def table_vib(
    features: int, classes: int | None, rows: int, max_rate: float | None = None, latent: int = 16
) -> VIB:
    """Return a pair for features that are scaled already. Fewer rows get more dropout."""
    dropout = float(np.interp(math.log10(rows), (3, 4.5), (0.2, 0.0)))
    return VIB(
        features, classes, max_rate=max_rate, latent=latent, dropout=round(dropout, 2), standardize=False
    )


def table_settings(pair: VIB, rows: int) -> dict[str, Any]:
    """Return arguments for ``fit``. A larger table gets larger batches and, for regression, a smaller β."""
    batch_size = min(max(rows // 64, 64), 512)
    settings: dict[str, Any] = {
        "batch_size": batch_size,
        "epochs": min(max(math.ceil(2500 * batch_size / rows), 5), 80),
    }
    if pair._arguments["num_classes"] is None and pair._arguments["max_rate"] is None:
        settings["beta"] = round(min(max(100 / rows, 0.01), 0.1), 3)
    return settings


def moments(pair: VIB, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a regression's predictive means and deviations."""
    parts = []
    with pair._evaluating():
        for rows in pair._given(x)[0].split(BATCH_ROWS):
            law = pair.model.likelihood.entries(pair._decoded(rows, 64))
            parts.append(torch.stack([law.mean.mean(0), (law.mean.var(0) + law.variance.mean(0)).sqrt()]))
    mean, deviation = torch.cat(parts, 1).double().cpu().numpy()
    return mean, deviation


def residual_scores(pair: VIB, x: np.ndarray, y: np.ndarray) -> list[float]:
    """Return held-out errors in predictive deviations, sorted, or 999 of their quantiles."""
    mean, deviation = moments(pair, x)
    scores = np.sort(np.abs(y - mean) / deviation)
    if len(scores) > KEPT_SCORES:
        scores = np.quantile(scores, np.arange(1, KEPT_SCORES + 1) / (KEPT_SCORES + 1))
    return scores.tolist()


def intervals(pair: VIB, x: np.ndarray, scores: list[float], level: float) -> np.ndarray:
    """Return [rows, 2]: split conformal intervals, which are as wide as the held-out errors ask."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}")
    mean, deviation = moments(pair, x)
    reach = np.quantile(scores, level, method="weibull") * deviation
    return np.c_[mean - reach, mean + reach]
