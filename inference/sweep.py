"""``sweep``: fit one method at several β and seeds, and choose among the fits on held-out data."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.inference.beta import reaching
from pyro_ib.inference.fit import fit
from pyro_ib.inference.jobs import each_fit, job_count
from pyro_ib.inference.objective import row_rates
from pyro_ib.inference.splits import split_rows
from pyro_ib.information.bounds import Bounds
from pyro_ib.information.units import unit_labels
from pyro_ib.utils import checks
from pyro_ib.utils.column_names import column_names
from pyro_ib.utils.inputs import rows_in, select
from pyro_ib.utils.rng import seeded

BETAS = (0.0, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)


@dataclass(frozen=True, repr=False)
class Sweep:
    """Fits at several β, measured on validation data, in nats per item.

    Attributes:
        runs: A row for each β and seed: ``rate``, ``relevance``, and the standard error of each.
            A Gaussian code adds the ends of its bracket, ``rate_low`` and ``rate_high``. Where the target is
            the input, as in a VAE, there are ``distortion`` and ``elbo`` too.
        curve: A row for each β: the means over seeds, with errors that add the spread between seeds.
        beta: The β of the least rate whose relevance is within one standard error of the highest. Where
            there is an ``elbo``, it takes the place of the relevance.
        best: The best fit at that β.
        history: What ``fit`` returned for it.
        bounds: Its figures, which say what kind of quantity each column is.
        split: How a share of the rows was held out, and why.
    """

    runs: pd.DataFrame
    curve: pd.DataFrame
    beta: float
    best: Pair
    history: pd.DataFrame
    bounds: Bounds
    split: str | None = None

    @property
    def beats_chance(self) -> bool:
        """Whether the relevance at the chosen β is two standard errors above 0, which guessing gets."""
        point = self.curve.loc[self.beta]
        return bool(point["relevance"] > max(2 * point["relevance_error"], 1e-3))

    def __repr__(self) -> str:
        shown = self.curve.drop(columns=["rate_low", "rate_high"], errors="ignore")
        table = shown.round(3).rename(index="{:g}".format).to_string()
        if _criterion(self.curve) == "elbo":
            verdict = ", by the ELBO"
        else:
            verdict = "" if self.beats_chance else ", which is no better than chance"
        lines = [table, f"chosen: β = {self.beta:g}{verdict}", str(self.bounds), self.split]
        return "\n".join(filter(None, lines))


def sweep(
    pair: Pair | Callable[[], Pair],
    data: Any = None,
    betas: Iterable[float] = BETAS,
    *,
    seeds: int | Iterable[int] = 3,
    validation: Any = 0.2,
    groups: ArrayLike | None = None,
    ordered: bool | None = None,
    term: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    n_jobs: int = 1,
    progress: bool = True,
    **options: Any,
) -> Sweep:
    """Choose β: fit the same pair at several values and seeds, and compare the fits on held-out data.

    The choice is the most compressed code that predicts as well as the best one, within a standard error.
    Where the target is the input, as in a VAE, fits are compared by their ELBO.

    Args:
        pair: An untrained pair, which is copied for each fit, or a function that builds one.
        data: The training data, as for ``fit``.
        betas: The values of β to try.
        seeds: How many fits each β gets, or their seeds.
        validation: Data in the same form, or a share of the rows. A graph has its ``val_mask`` instead.
        groups: A label for each row, such as its patient. The share is then made of whole groups, and
            standard errors count those. If ``validation`` is data, these label its rows.
        ordered: Whether the rows are in time order, so that the share is taken from the end, and standard
            errors count blocks. By default it is whether the rows depend on their neighbours.
        term: The one rate whose β is swept, such as GIB's ``"xib"``; by default all. The others keep
            the pair's default.
        checkpoint: A folder in which every fit keeps its state. The same call resumes from it.
        n_jobs: How many fits run side by side through joblib, or -1 for one on every core. With
            ``device="cuda"`` they are spread over the GPUs.
        progress: Whether to show a progress bar.
        options: Passed on to ``fit``.

    Returns:
        The ``curve`` of rate and relevance by β, the chosen ``beta``, and the ``best`` fit at it.

    Example:
        >>> import pyro_ib as ib
        >>> from sklearn.datasets import load_iris
        >>> pair, data = ib.VIB(4, 3, hidden=(16,), latent=2), load_iris(return_X_y=True)
        >>> found = ib.sweep(pair, data, [0.01, 1], seeds=1, epochs=30, learning_rate=0.03, progress=False)
        >>> found.beta
        0.01
    """
    n_jobs = job_count(n_jobs)
    betas = sorted({checks.number("beta", beta) for beta in betas})
    seeds = list(seeds) if isinstance(seeds, Iterable) else list(range(checks.count("seeds", seeds)))
    if not betas or not seeds or len(set(seeds)) < len(seeds):
        raise ValueError("a sweep needs at least one beta and one seed, and no seed twice")

    untrained = _built(pair, seeds[0])
    sides = _sides(untrained, data, validation, groups, ordered, options.get("sample_weight"))
    with warnings.catch_warnings(action="ignore"):
        _measure(untrained, sides)  # What cannot be measured fails before any training.
    other_betas = {} if term is None else _default_betas(untrained, sides.measured)
    device = options.pop("device", None)

    grid = list(product(betas, seeds))
    jobs = []
    for beta, seed in grid:
        each = _apart_from(untrained, _built(pair, seed))
        each.column_names = each.column_names or column_names(data)
        policy = reaching(each.recipe.beta, beta)
        folder = None if checkpoint is None else Path(checkpoint, f"beta-{beta!r}-seed-{seed}").absolute()
        policies = policy if term is None else {**other_betas, term: policy}
        settings: dict[str, Any] = options | sides.weights
        jobs.append(
            (partial(_fitted, sides=sides, seed=seed, beta=policies, checkpoint=folder, **settings), each)
        )
    results = tqdm(each_fit(jobs, n_jobs, device), total=len(jobs), disable=not progress, unit="fit")
    fits = [_Fit(trained, history, bounds) for trained, (history, bounds) in results]

    runs = pd.DataFrame(
        {"beta": beta, "seed": seed, **_columns(each.bounds)}
        for (beta, seed), each in zip(grid, fits, strict=True)
    )
    curve = summarised(runs)
    beta = chosen(curve)
    best = fits[runs.loc[runs["beta"] == beta, _criterion(runs)].idxmax()]
    found = Sweep(runs, curve, beta, best.pair, best.history, best.bounds, sides.reason)
    if not found.beats_chance and _criterion(runs) == "relevance":
        point = curve.loc[beta]
        advice = "or try a smaller beta" if betas[0] > 0.01 else "and check that the data predicts the target"
        warnings.warn(
            "the chosen fit is no better than chance, within its error: its relevance on the validation data "
            f"is {point['relevance']:.3f} ± {point['relevance_error']:.3f} nats; "
            f"give more rows or epochs, {advice}",
            stacklevel=2,
        )
    return found


def summarised(runs: pd.DataFrame) -> pd.DataFrame:
    """Average over seeds. All seeds see the same items, so the error over items does not shrink."""
    by_beta = runs.drop(columns="seed").groupby("beta")
    curve = by_beta.mean()
    for name in curve.columns.intersection(["rate", "relevance", "elbo"]):
        curve[f"{name}_error"] = np.hypot(curve[f"{name}_error"].fillna(0), by_beta[name].sem().fillna(0))
    return curve


def chosen(curve: pd.DataFrame) -> float:
    """Return the β of the least rate among those that score within one standard error of the best."""
    score = _criterion(curve)
    top = curve.loc[curve[score].idxmax()]
    return float(curve.loc[curve[score] >= top[score] - top[f"{score}_error"], "rate"].idxmin())


def _criterion(table: pd.DataFrame) -> str:
    """A code that sees its target is the more relevant the more it copies, so the ELBO judges it instead."""
    return "elbo" if "elbo" in table else "relevance"


class _Fit(NamedTuple):
    pair: Pair
    history: pd.DataFrame
    bounds: Bounds


@dataclass(frozen=True)
class _Sides:
    """The data of every fit.

    Attributes:
        validation: ``None`` for data that holds its own, as a graph does.
        units: Each validation row's group or block, if the rows depend on each other.
        weights: The arguments of ``fit`` that weight each side's rows, if they had to be split.
        reason: How a share was held out, and why.
    """

    training: object
    validation: object
    units: Tensor | None = None
    weights: dict[str, Tensor] = field(default_factory=dict)
    reason: str | None = None

    @property
    def measured(self) -> object:
        return self.training if self.validation is None else self.validation


def _built(source: Pair | Callable[[], Pair], seed: int) -> Pair:
    """Return a new, untrained pair."""
    with seeded(torch.device("cpu"), checks.count("seed", seed, least=0)):
        is_builder = callable(source) and not isinstance(source, torch.nn.Module)
        pair = cast(Pair, source() if is_builder else copy.deepcopy(source))
    require_pair(pair)
    if pair.trained:
        raise ValueError(
            "sweep needs an untrained pair, since a trained one may have seen the validation rows; "
            "build a new one, or set pair.trained = False if it was trained on other data"
        )
    return pair


def _apart_from(first: Pair, pair: Pair) -> Pair:
    """Copy a pair whose builder puts the same module, such as a pretrained encoder, into every pair."""
    is_shared = not set(first.parameters()).isdisjoint(pair.parameters())
    return copy.deepcopy(pair) if is_shared else pair


def _sides(
    pair: Pair, data: object, validation: object, groups: object, ordered: bool | None, sample_weight: object
) -> _Sides:
    """Hold out the same rows for every fit, with their weights."""
    if isinstance(validation, DataLoader):
        raise ValueError("a sweep measures its validation data whole, so give arrays and not a DataLoader")
    if not isinstance(validation, int | float | None):
        is_declared = groups is not None or ordered is not None
        return _Sides(
            data, validation, unit_labels(pair.checked(validation), groups, ordered) if is_declared else None
        )
    is_loader = isinstance(data, DataLoader)
    inputs = () if is_loader else pair.checked(data)
    if not is_loader and not rows_in(inputs):
        return _Sides(data, None, unit_labels(inputs, groups, ordered))
    if is_loader or validation is None:
        raise ValueError("a sweep needs validation data, or arrays and a share of them to hold out")

    split = split_rows(inputs, validation, groups=groups, ordered=ordered, seed=0)
    units = split.units.take(split.validation).labels if split.kind in ("groups", "blocks") else None
    weights = {}
    if sample_weight is not None:
        checked = checks.weights("sample_weight", sample_weight, rows_in(inputs), "row")
        weights = {"sample_weight": checked[split.training], "validation_weight": checked[split.validation]}
    return _Sides(
        select(inputs, split.training), select(inputs, split.validation), units, weights, split.reason
    )


def _default_betas(pair: Pair, data: object) -> dict[str, object]:
    """Name the rates of the rows, which ``fit`` asks of a dict, unless the recipe does so itself."""
    if isinstance(default := pair.recipe.beta, Mapping):
        return {}
    return dict.fromkeys(row_rates(pair, pair.checked(data)), 1.0 if default is None else default)


def _fitted(pair: Pair, *, sides: _Sides, **options: Any) -> tuple[pd.DataFrame, Bounds]:
    with warnings.catch_warnings():
        # The large β of a sweep are meant to leave nothing, and an interrupt is passed on below.
        warnings.filterwarnings(
            "ignore", "the critic is at chance|fit was interrupted|the rate ended|the fit is no better"
        )
        history = fit(pair, sides.training, validation=sides.validation, progress=False, **options)
        if history.attrs["stopped"] == "interrupted":
            raise KeyboardInterrupt
        return history, _measure(pair, sides)


def _measure(pair: Pair, sides: _Sides) -> Bounds:
    if pair.recipe.monitor is None:
        raise ValueError(
            "no held-out figure ranks this pair's fits; fit one for each beta and compare samples"
        )
    bounds = (
        pair.measure(sides.measured) if sides.units is None else pair.measure(sides.measured, sides.units)
    )
    if bounds.relevance is None:
        raise ValueError("a sweep compares fits by what they say of a target, so its data needs labels")
    return bounds


def _columns(bounds: Bounds) -> dict[str, float]:
    columns: dict[str, float] = {}
    for name, figure in {"rate": bounds.rate, "relevance": bounds.relevance, "elbo": bounds.elbo}.items():
        if figure is not None:
            columns |= {name: figure.value, f"{name}_error": figure.standard_error}
    if bounds.distortion is not None:
        columns["distortion"] = bounds.distortion.value
    if bounds.bracket is not None:
        columns["rate_low"], columns["rate_high"] = bounds.bracket
    return columns
