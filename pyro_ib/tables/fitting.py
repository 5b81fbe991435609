"""Bottlenecks for tables: the settings, fits and intervals that the command line and the estimators share."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from pyro_ib.core.draws import BATCH_ROWS
from pyro_ib.information.novelty import Usual
from pyro_ib.methods.ceb import CEB
from pyro_ib.methods.dib import DistributedIB
from pyro_ib.methods.vib import VIB

VALIDATION = 0.15
KEPT_SCORES = 999
SMALL = 10_000
"""With fewer training rows than this, the validation rows are too precious to leave out of the last fit."""
LIGHT_BETA = 0.005


def table_vib(
    features: int,
    classes: int | None,
    rows: int,
    max_rate: float | None = None,
    latent: int | None = None,
    groups: int | None = None,
    conditional: bool = False,
) -> VIB:
    """Return a pair for features that are scaled already. Fewer rows get more dropout."""
    dropout = 0.0 if groups else float(np.interp(math.log10(rows), (3, 4.5), (0.2, 0.0)))
    shared: dict[str, Any] = {"max_rate": max_rate, "dropout": round(dropout, 2), "standardize": False}
    if conditional:
        return CEB(features, classes or 0, latent=latent or 16, **shared)
    return VIB(features, classes, latent=latent or (None if groups else 16), num_groups=groups, **shared)


def table_dib(spans: Mapping[str, slice], classes: int | None) -> DistributedIB:
    """Return a pair with a code for each of a table's columns, whose features lie in ``spans``."""
    groups = {name: list(range(span.start, span.stop)) for name, span in spans.items()}
    return DistributedIB(sum(map(len, groups.values())), classes, groups)


def table_settings(pair: Any, rows: int, early: bool = False) -> dict[str, Any]:
    """Return arguments for ``fit``. A larger table gets larger batches and, for regression, a smaller β.

    A larger batch has less noise, so it takes longer steps, fewer of them and fewer draws. An ``early`` run,
    which release 0.1.0 began, goes on without that.
    """
    if not _plain(pair):
        return {}
    batch_size = min(max(rows // 64, 64), 512)
    growth = 1 if early else batch_size / 64
    settings: dict[str, Any] = {
        "batch_size": batch_size,
        "epochs": min(max(math.ceil(2500 / growth ** (1 / 3) * batch_size / rows), 5), 80),
        "learning_rate": pair.recipe.learning_rate * growth**0.5,
        "particles": math.ceil(pair.recipe.particles / growth**0.5),
    }
    if pair.arguments["num_classes"] is None and pair.arguments["max_rate"] is None:
        settings["beta"] = round(min(max(100 / rows, 0.01), 0.1), 3)
    return settings


def _plain(pair: Any) -> bool:
    return isinstance(pair, VIB) and not pair.arguments.get("num_groups")


class Fitted(NamedTuple):
    """``history`` and a regression's ``scores``, which size intervals, come from the validated fit."""

    pair: Any
    history: pd.DataFrame
    scores: list[float] | None


def fitted(
    pair: Any, train: tuple[Any, ...], held: tuple[Any, ...], run: Callable[..., Any], free: bool
) -> Fitted:
    """Fit a small table twice: once to choose the settings on ``held``, and once on all the rows.

    Args:
        run: ``run(pair, name, whole, **changes)`` calls ``fit``, on all the rows if ``whole``.
        free: Whether β and the length of the run were left to their defaults. If not, there is one fit.
    """
    small = free and _plain(pair) and len(train[0]) < SMALL and pair.max_rate is None
    changes: dict[str, Any] = {}
    if pair.model.likelihood.classes:
        history, scores = run(pair, "", False, **({"patience": 10**6} if small else {})), None
        if small:
            # The loss turns up long before the accuracy falls, and where rows repeat the accuracy never does.
            accuracy = history["val_accuracy"].rolling(9, center=True, min_periods=1).mean()
            length = history["epoch"][accuracy >= accuracy.max() - 0.005].max()
            changes["epochs"] = int(max(length, min(2 * history.attrs["kept_epoch"], len(history))))
    else:
        history = run(pair, "", False)
        if small:
            # Dropout and a large β suit a noisy target, and shrink one that the columns decide.
            light = type(pair)(**{**pair.arguments, "dropout": 0.0})
            lighter = {"beta": min(LIGHT_BETA, *pair.beta.values())}
            other = run(light, "light", False, **lighter)
            if _error(light, *held[:2]) < _error(pair, *held[:2]):
                pair, history, changes = light, other, lighter
            changes["epochs"] = min(
                2 * history.attrs["kept_epoch"], table_settings(pair, len(train[0]))["epochs"]
            )
        scores = residual_scores(pair, *held[:2])
    if not small:
        return Fitted(pair, history, scores)
    whole = type(pair)(**pair.arguments)
    run(whole, "whole", True, **changes)
    if isinstance(whole.novelty_reference, Usual) and isinstance(pair.novelty_reference, Usual):
        whole.novelty_reference.borrow_scale(pair.novelty_reference)
    # The errors of the fit that never saw these rows, in the deviations of the one that is kept.
    return Fitted(
        whole, history, scores and residual_scores(whole, held[0], held[1], moments(pair, held[0])[0])
    )


def _error(pair: VIB, x: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean((moments(pair, x)[0] - y) ** 2))


def moments(pair: Any, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a regression's predictive means and deviations."""
    rows = pair.inputs_for(x)[0]
    found = torch.empty(2, len(rows), dtype=torch.float64, device="cpu")
    with pair.evaluating():
        for batch, out in zip(rows.split(BATCH_ROWS), found.split(BATCH_ROWS, 1), strict=True):
            law = pair.model.likelihood.entries(pair._decoded(batch, 64))
            out.copy_(torch.stack([law.mean.mean(0), (law.mean.var(0) + law.variance.mean(0)).sqrt()]))
    return found[0].numpy(), found[1].numpy()


def residual_scores(
    pair: Any, x: np.ndarray, y: np.ndarray, guesses: np.ndarray | None = None
) -> list[float]:
    """Return held-out errors in predictive deviations, sorted, or 999 of their quantiles."""
    mean, deviation = moments(pair, x)
    scores = np.sort(np.abs(y - (mean if guesses is None else guesses)) / deviation)
    if len(scores) > KEPT_SCORES:
        scores = np.quantile(scores, np.arange(1, KEPT_SCORES + 1) / (KEPT_SCORES + 1))
    return scores.tolist()


def intervals(pair: Any, x: np.ndarray, scores: list[float], level: float) -> np.ndarray:
    """Return [rows, 2]: split conformal intervals, which are as wide as the held-out errors ask."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}")
    mean, deviation = moments(pair, x)
    reach = np.quantile(scores, level, method="weibull") * deviation
    return np.c_[mean - reach, mean + reach]
