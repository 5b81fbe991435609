"""``sweep``: fit one method at several β and seeds, and choose among the fits on held-out data."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.inference.beta import reaching
from pyro_ib.inference.fit import fit
from pyro_ib.inference.jobs import each_fit, job_count
from pyro_ib.inference.objective import row_rates
from pyro_ib.inference.splits import split_rows
from pyro_ib.information.bounds import Bounds
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import rows_in, select
from pyro_ib.utils.rng import seeded
from pyro_ib.utils.screening import column_names

BETAS = (0.0, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)


@dataclass(frozen=True, repr=False)
class Sweep:
    """Fits at several β, measured on validation data, in nats per item.

    Attributes:
        runs: A row for each β and seed: ``rate``, ``relevance``, and the standard error of each over items.
            A Gaussian code adds the ends of its bracket, ``rate_low`` and ``rate_high``.
        curve: A row for each β: the means over seeds, with errors that add the spread between seeds.
        beta: The β of the least rate whose relevance is within one standard error of the highest.
        best: The most relevant fit at that β.
        history: What ``fit`` returned for it.
        bounds: Its figures, which say what kind of quantity each column is.
    """

    runs: pd.DataFrame
    curve: pd.DataFrame
    beta: float
    best: Any
    history: pd.DataFrame
    bounds: Bounds

    @property
    def beats_chance(self) -> bool:
        """Whether the relevance at the chosen β is two standard errors above 0, which guessing gets."""
        point = self.curve.loc[self.beta]
        return bool(point["relevance"] > max(2 * point["relevance_error"], 1e-3))

    def __repr__(self) -> str:
        table = self.curve.iloc[:, :4].round(3).rename(index="{:g}".format)
        verdict = "" if self.beats_chance else ", which is no better than chance"
        return f"{table}\nchosen: β = {self.beta:g}{verdict}\n{self.bounds}"


def sweep(
    pair: Pair | Callable[[], Pair],
    data: Any = None,
    betas: Iterable[float] = BETAS,
    *,
    seeds: int | Iterable[int] = 3,
    validation: Any = 0.2,
    term: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    n_jobs: int = 1,
    progress: bool = True,
    **options: Any,
) -> Sweep:
    """Choose β: fit the same pair at several values and seeds, and compare the fits on held-out data.

    The choice is the most compressed code that predicts as well as the best one, within a standard error.

    Args:
        pair: A pair, which is copied for each fit, or a function that builds one.
        data: The training data, as for ``fit``.
        betas: The values of β to try.
        seeds: How many fits each β gets, or their seeds.
        validation: Data in the same form, or a share of the rows. A graph has its ``val_mask`` instead.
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

    def built(seed: int) -> Pair:
        with seeded(torch.device("cpu"), checks.count("seed", seed, least=0)):
            made = pair() if callable(pair) and not isinstance(pair, torch.nn.Module) else copy.deepcopy(pair)
        require_pair(made)
        return made  # type: ignore[return-value]

    trial = built(seeds[0])
    columns = column_names(data)
    data, validation = _split(trial, data, validation, options)
    measured_on = data if validation is None else validation
    with warnings.catch_warnings(action="ignore"):
        _measure(trial, measured_on)  # What cannot be measured fails before any training.
    others = {} if term is None else _default_betas(trial, measured_on)
    grid, device, jobs = list(product(betas, seeds)), options.pop("device", None), []
    for beta, seed in grid:
        each = built(seed)
        each.column_names = each.column_names or columns
        policy = reaching(each.recipe.beta, beta)
        settings: dict[str, Any] = {
            "beta": policy if term is None else {**others, term: policy},
            "checkpoint": None
            if checkpoint is None
            else Path(checkpoint, f"beta-{beta!r}-seed-{seed}").absolute(),
        }
        jobs.append(
            (partial(_fitted, data=data, validation=validation, seed=seed, **settings, **options), each)
        )
    rows, fits = [], []
    results = tqdm(each_fit(jobs, n_jobs, device), total=len(jobs), disable=not progress, unit="fit")
    for (each, (history, bounds)), (beta, seed) in zip(results, grid, strict=True):
        assert bounds.relevance is not None
        rate, relevance = bounds.rate, bounds.relevance
        row = {"beta": beta, "seed": seed, "rate": rate.value, "rate_error": rate.standard_error}
        row |= {"relevance": relevance.value, "relevance_error": relevance.standard_error}
        rows.append(row | dict(zip(("rate_low", "rate_high"), bounds.bracket or (), strict=False)))
        fits.append((each, history, bounds))
    runs = pd.DataFrame(rows)
    curve = summarised(runs)
    beta = chosen(curve)
    found = Sweep(runs, curve, beta, *fits[runs.loc[runs["beta"] == beta, "relevance"].idxmax()])
    if not found.beats_chance:
        point = curve.loc[beta]
        warnings.warn(
            f"the chosen fit is no better than chance, within its error: its relevance on the validation "
            f"data is {point['relevance']:.3f} ± {point['relevance_error']:.3f} nats; "
            "give more rows or epochs"
            + (
                ", or try a smaller beta"
                if betas[0] > 0.01
                else ", and check that the data predicts the target"
            ),
            stacklevel=2,
        )
    return found


def _fitted(pair: Pair, *, data: Any, validation: Any, **options: Any) -> tuple[pd.DataFrame, Bounds]:
    with warnings.catch_warnings():
        # The large β of a sweep are meant to leave nothing, and an interrupt is passed on below.
        warnings.filterwarnings(
            "ignore", "the critic is at chance|fit was interrupted|the rate ended|the fit is no better"
        )
        history = fit(pair, data, validation=validation, progress=False, **options)
        if history.attrs["stopped"] == "interrupted":
            raise KeyboardInterrupt
        return history, _measure(pair, data if validation is None else validation)


def summarised(runs: pd.DataFrame) -> pd.DataFrame:
    """Average over seeds. All seeds see the same items, so the error over items does not shrink."""
    groups = runs.drop(columns="seed").groupby("beta")
    curve = groups.mean()
    for name in ("rate", "relevance"):
        curve[f"{name}_error"] = np.hypot(curve[f"{name}_error"].fillna(0), groups[name].sem().fillna(0))
    return curve


def chosen(curve: pd.DataFrame) -> float:
    """Apply the one-standard-error rule."""
    top = curve.loc[curve["relevance"].idxmax()]
    return float(curve.loc[curve["relevance"] >= top["relevance"] - top["relevance_error"], "rate"].idxmin())


def _measure(pair: Pair, data: Any) -> Bounds:
    if pair.recipe.monitor is None:
        raise ValueError(
            "no held-out figure ranks this pair's fits; fit one for each beta and compare samples"
        )
    bounds = pair.measure(data)
    if bounds.relevance is None:
        raise ValueError("a sweep compares fits by what they say of a target, so its data needs labels")
    return bounds


def _default_betas(pair: Pair, data: Any) -> dict[str, Any]:
    """Name the rates of the rows, which ``fit`` asks of a dict, unless the recipe does so itself."""
    if isinstance(default := pair.recipe.beta, Mapping):
        return {}
    return dict.fromkeys(row_rates(pair, pair.checked(data)), 1.0 if default is None else default)


def _split(pair: Pair, data: Any, validation: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """Hold out the same rows for every fit, with their weights."""
    if isinstance(validation, torch.utils.data.DataLoader):
        raise ValueError("a sweep measures its validation data whole, so give arrays and not a DataLoader")
    if not isinstance(validation, int | float | None):
        return data, validation
    loader = isinstance(data, torch.utils.data.DataLoader)
    if not loader and not rows_in(inputs := pair.checked(data)):
        return data, None
    if loader or validation is None:
        raise ValueError("a sweep needs validation data, or arrays and a share of them to hold out")
    split = split_rows(inputs, validation, seed=0)
    if options.get("sample_weight") is not None:
        weights = checks.weights("sample_weight", options["sample_weight"], rows_in(inputs), "row")
        options["sample_weight"], options["validation_weight"] = (
            weights[split.training],
            weights[split.validation],
        )
    return select(inputs, split.training), select(inputs, split.validation)
