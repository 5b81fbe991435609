"""Bottlenecks for tables: the settings, fits and intervals that the command line and the estimators share."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from pyro_ib.core.draws import BATCH_ROWS
from pyro_ib.methods.ceb import CEB
from pyro_ib.methods.dib import DistributedIB
from pyro_ib.methods.vib import VIB
from pyro_ib.tables.frames import Matrix
from pyro_ib.utils.inputs import select
from pyro_ib.utils.sparse import SparseTable

VALIDATION = 0.15
KEPT_SCORES = 999
SMALL = 10_000
"""With fewer training rows than this, the validation rows are too precious to leave out of the last fit."""
LIGHT_BETA = 0.005
DRAWS = 64
DIB_BATCH_CELLS, LEAST_BATCH = 2**20, 32
"""Each feature has a network of its own, so a wide table gets smaller batches, which bound the memory."""
TablePair = VIB | DistributedIB
PairT = TypeVar("PairT", bound=TablePair)
Run = Callable[..., pd.DataFrame]
Arrays = tuple[Any, ...]
"""Features, dense or sparse, then the targets, then any groups to forget."""


def table_vib(
    features: int,
    classes: int | None,
    rows: int,
    max_rate: float | None = None,
    latent: int | None = None,
    groups: int | None = None,
    conditional: bool = False,
    scaled: bool = True,
) -> VIB:
    """Return a pair for a table's features, which may be ``scaled`` already. Fewer rows get more dropout."""
    dropout = 0.0 if groups else float(np.interp(math.log10(rows), (3, 4.5), (0.2, 0.0)))
    shared: dict[str, Any] = {"max_rate": max_rate, "dropout": round(dropout, 2), "standardize": not scaled}
    if conditional:
        return CEB(features, classes or 0, latent=latent or 16, **shared)
    return VIB(features, classes, latent=latent or (None if groups else 16), num_groups=groups, **shared)


def table_dib(spans: Mapping[str, slice], classes: int | None) -> DistributedIB:
    """Return a pair with a code for each of a table's columns, whose features lie in ``spans``."""
    groups = {name: list(range(span.start, span.stop)) for name, span in spans.items()}
    return DistributedIB(sum(map(len, groups.values())), classes, groups)


def table_settings(pair: TablePair, rows: int) -> dict[str, Any]:
    """Return arguments for ``fit``. A larger table gets larger batches and, for regression, a smaller β.

    A larger batch has less noise, so it takes longer steps, fewer of them and fewer draws.
    """
    if isinstance(pair, DistributedIB):
        most = max(DIB_BATCH_CELLS // pair.arguments["in_features"], LEAST_BATCH)
        return {"batch_size": most} if most < (pair.recipe.batch_size or rows) else {}
    if not _plain(pair):
        return {}
    batch_size = min(max(rows // 64, 64), 512)
    growth = batch_size / 64
    settings: dict[str, Any] = {
        "batch_size": batch_size,
        "epochs": min(max(math.ceil(2500 / growth ** (1 / 3) * batch_size / rows), 5), 80),
        "learning_rate": pair.recipe.learning_rate * growth**0.5,
        "particles": math.ceil(pair.recipe.particles / growth**0.5),
    }
    if pair.arguments["num_classes"] is None and pair.arguments["max_rate"] is None:
        settings["beta"] = round(min(max(100 / rows, 0.01), 0.1), 3)
    return settings


def _plain(pair: TablePair) -> bool:
    return isinstance(pair, VIB) and not pair.arguments.get("num_groups")


class Fitted(NamedTuple, Generic[PairT]):
    """``history`` and a regression's ``scores``, which size intervals, come from the validated fit."""

    pair: PairT
    history: pd.DataFrame
    scores: list[float] | None


def fitted(
    pair: PairT, train: Arrays, held_out: Arrays, run: Run, free: bool, ordered: bool
) -> Fitted[PairT]:
    """Fit a table. A small or ordered one is fitted twice: to choose settings on ``held_out``, then whole.

    Args:
        run: ``run(pair, name, whole, **changes)`` calls ``fit``, on all the rows if ``whole``.
        free: Whether β and the length of the run were left to their defaults. If not, there is one fit.
        ordered: Whether ``held_out`` is the end of a series, which may be unlike all the rows before it.
    """
    rows, (x, y) = train[0].shape[0], held_out[:2]
    classifies = bool(pair.model.likelihood.classes)
    needs_every_row = rows < SMALL or ordered
    if not (free and needs_every_row and _plain(pair) and pair.max_rate is None):
        history = run(pair, "", False)
        return Fitted(pair, history, None if classifies else residual_scores(pair, x, y))

    trial = _classification_trial(pair, run) if classifies else _regression_trial(pair, rows, x, y, run)
    whole = type(pair)(**trial.pair.arguments)
    run(whole, "whole", True, **trial.settings)
    if trial.pair.novelty_reference is not None:
        whole.remember(train, held_out)
        assert whole.novelty_reference is not None
        whole.novelty_reference.borrow_calibration(trial.pair.novelty_reference)
    if classifies:
        return Fitted(whole, trial.history, None)
    # The errors of the fit that never saw these rows, in the standard deviations of the one that is kept.
    return Fitted(whole, trial.history, residual_scores(whole, x, y, moments(trial.pair, x)[0]))


class _Trial(NamedTuple):
    """A validated fit, and the settings that it chose for the fit to all the rows."""

    pair: TablePair
    history: pd.DataFrame
    settings: dict[str, float]


def _classification_trial(pair: TablePair, run: Run) -> _Trial:
    history = run(pair, "", False, patience=10**6)
    # The loss turns up long before the accuracy falls, and where rows repeat the accuracy never does.
    accuracy = history["val_accuracy"].rolling(9, center=True, min_periods=1).mean()
    last_accurate = history["epoch"][accuracy >= accuracy.max() - 0.005].max()
    epochs = max(last_accurate, min(2 * history.attrs["kept_epoch"], len(history)))
    return _Trial(pair, history, {"epochs": int(epochs)})


def _regression_trial(pair: TablePair, rows: int, x: Matrix, y: np.ndarray, run: Run) -> _Trial:
    """Dropout and a large β suit a noisy target and shrink an exact one, so a small table tries both ways."""
    trials = [_Trial(pair, run(pair, "", False), {})]
    if rows < SMALL:  # A large table's own settings are light already.
        light_pair = type(pair)(**{**pair.arguments, "dropout": 0.0})
        light_beta = {"beta": min(LIGHT_BETA, *pair.beta.values())}
        trials.append(_Trial(light_pair, run(light_pair, "light", False, **light_beta), light_beta))

    best = min(trials, key=lambda trial: np.mean((moments(trial.pair, x)[0] - y) ** 2))
    epochs = min(2 * best.history.attrs["kept_epoch"], table_settings(best.pair, rows)["epochs"])
    return best._replace(settings=best.settings | {"epochs": epochs})


def moments(pair: TablePair, x: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Return a regression's predictive means and standard deviations."""
    rows = pair.inputs_for(x)[0]
    step = min(BATCH_ROWS, rows.dense_rows) if isinstance(rows, SparseTable) else BATCH_ROWS
    mean, std = np.empty((2, len(rows)))
    with pair.evaluating():
        for start in range(0, len(rows), step):
            batch = slice(start, start + step)
            drawn = pair.model.likelihood.entries(pair._decoded(select(rows, batch), DRAWS))
            mean[batch] = drawn.mean.mean(0).cpu().numpy()
            std[batch] = (drawn.mean.var(0) + drawn.variance.mean(0)).sqrt().cpu().numpy()
    return mean, std


def residual_scores(
    pair: TablePair, x: Matrix, y: np.ndarray, guesses: np.ndarray | None = None
) -> list[float]:
    """Return held-out errors in predictive standard deviations, sorted, or 999 of their quantiles."""
    mean, std = moments(pair, x)
    scores = np.sort(np.abs(y - (mean if guesses is None else guesses)) / std)
    if len(scores) > KEPT_SCORES:
        scores = np.quantile(scores, np.arange(1, KEPT_SCORES + 1) / (KEPT_SCORES + 1))
    return scores.tolist()


def intervals(pair: TablePair, x: Matrix, scores: list[float], level: float) -> np.ndarray:
    """Return [rows, 2]: split conformal intervals, which are as wide as the held-out errors ask."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}")
    mean, std = moments(pair, x)
    reach = np.quantile(scores, level, method="weibull") * std
    return np.c_[mean - reach, mean + reach]
