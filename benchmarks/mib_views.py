"""MIB on paired tables: few-label probes on mfeat, and retrieval or multi-label probes on feature files.

``--features FILE.npz`` takes any paired features in place of Wikipedia's. It holds ``view_1``, ``view_2``
and ``labels``, and the same three with ``test_`` in front. Labels are classes, or 0/1 of shape [rows, tags].
"""

import itertools
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.io import loadmat
from sklearn.cross_decomposition import CCA
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

import pyro_ib as ib
from benchmarks.common import options, print_table, remembered, summary

Set = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Two views and their labels."""
Encoders = list[Callable[[np.ndarray], np.ndarray]]
MFEAT = ("pix", "fou", "fac", "kar", "zer", "mor")
PAIRS = ["-".join(pair) for pair in itertools.combinations(MFEAT, 2)]


def split(whole: Set, seed: int, share: float) -> tuple[Set, Set]:
    order = np.random.default_rng(seed).permutation(len(whole[0]))
    return tuple(tuple(part[rows] for part in whole) for rows in np.split(order, [int(share * len(order))]))


def mfeat(folder: Path, pair: str) -> tuple[Set, Set]:
    files = [folder / "multiview" / "mfeat" / f"mfeat-{name}.csv" for name in pair.split("-")]
    first, second = (np.loadtxt(file, delimiter=",", skiprows=1) for file in files)
    return split((first[:, :-1], second[:, :-1], first[:, -1].astype(int)), 0, 0.7)


def wikipedia(folder: Path) -> tuple[Set, Set]:
    folder = folder / "multiview" / "wikipedia"
    stored = loadmat(folder / "raw_features.mat")
    return tuple(
        (
            stored[f"I_{short}"],
            stored[f"T_{short}"],
            np.loadtxt(folder / f"{part}set_txt_img_cat.list", int, usecols=2),
        )
        for short, part in (("tr", "train"), ("te", "test"))
    )


def cca(views: list[np.ndarray], width: int, ridge: float) -> Encoders:
    """Return ridge CCA on standardised views, with each direction weighted by its correlation."""
    scalers = [StandardScaler().fit(view) for view in views]
    first, second = rows = [scaler.transform(view) for scaler, view in zip(scalers, views, strict=True)]
    spectra = [np.linalg.eigh(x.T @ x / len(x)) for x in rows]
    whiten = [vectors / np.sqrt(values + ridge) for values, vectors in spectra]
    left, correlations, right = np.linalg.svd(
        (first @ whiten[0]).T @ (second @ whiten[1]) / len(first), False
    )
    maps = [(w @ turn * correlations)[:, :width] for w, turn in zip(whiten, (left, right.T), strict=True)]
    return [
        lambda x, s=scaler, m=each: s.transform(x) @ m for scaler, each in zip(scalers, maps, strict=True)
    ]


def plain_cca(views: list[np.ndarray], width: int) -> Encoders:
    fit = CCA(min(width, *(view.shape[1] for view in views)), max_iter=5000).fit(*views)
    return [fit.transform, lambda y: fit.transform(np.zeros((len(y), views[0].shape[1])), y)[1]]


def pca(views: list[np.ndarray], width: int) -> Encoders:
    scalers = [StandardScaler().fit(view) for view in views]
    fits = [
        PCA(min(width, v.shape[1]), random_state=0).fit(s.transform(v))
        for s, v in zip(scalers, views, strict=True)
    ]
    return [
        lambda x, s=scaler, f=fit: f.transform(s.transform(x))
        for scaler, fit in zip(scalers, fits, strict=True)
    ]


def mib(views: list[np.ndarray], beta: float | None, seed: int, device: str = "cpu") -> Encoders:
    pair = ib.MIB(*(view.shape[1] for view in views))
    ib.fit(pair, tuple(views), beta, seed=seed, device=device, progress=False)
    return [partial(pair.encode, view=view) for view in (0, 1)]


LINEAR = {
    "raw view": [lambda views: [StandardScaler().fit(view).transform for view in views]],
    "PCA": [partial(pca, width=width) for width in (5, 10, 20, 40)],
    "CCA": [partial(cca, width=width, ridge=ridge) for width in (5, 10, 20) for ridge in (0.01, 0.1, 1.0)],
}
RETRIEVAL = {"scikit-learn's CCA": [partial(plain_cca, width=width) for width in (3, 5, 7, 9)]}


def probes(encoders: Encoders, train: Set, test: Set, seed: int, labels: int | None = 2) -> list[float]:
    chosen = {} if labels is None else {"repeats": 10, "seed": seed}
    return [
        100 * ib.linear_probe(f(train[v]), train[2], f(test[v]), test[2], labels, **chosen).mean()
        for v, f in enumerate(encoders)
    ]


def retrieval(encoders: Encoders, train: Set, test: Set, seed: int) -> list[float]:
    first, second = (encode(test[view]) for view, encode in enumerate(encoders))
    return [
        100 * ib.retrieval_precision(a, test[2], b, test[2]) for a, b in ((first, second), (second, first))
    ]


def measure(
    arguments: Namespace, sets: tuple[Set, Set], score: Callable, method: str, seed: int
) -> dict[str, float]:
    """Score a method on the test rows. A linear one first has its settings chosen on validation rows."""
    train, test = sets
    if candidates := (LINEAR | RETRIEVAL).get(method):
        inner, held = split(train, 0, 0.75)
        best = max(candidates, key=lambda make: sum(score(make(list(inner[:2])), inner, held, seed)))
        encoders = best(list(train[:2]))
    else:
        encoders = mib(list(train[:2]), None if method == "MIB" else 0.0, seed, arguments.device)
    return dict(zip(("view 1", "view 2"), score(encoders, train, test, seed), strict=True))


def report(
    arguments: Namespace, title: str, cases: dict[str, tuple[Set, Set]], score: Callable, linear: list[str]
) -> None:
    runs = [
        remembered(
            arguments.results / "mib_views",
            {"title": title.split(",")[0], "case": case, "method": method, "seed": seed},
            partial(measure, arguments, sets, score, method, seed),
        )
        for (case, sets), method, seed in itertools.product(
            cases.items(), [*linear, "β = 0", "MIB"], arguments.seeds
        )
    ]
    long = (
        pd.DataFrame(runs)
        .melt(["case", "method", "seed"], ["view 1", "view 2"])
        .sort_values("case", kind="stable")
    )
    cells = long.groupby([long["case"] + ", " + long["variable"], "method"], sort=False)["value"]
    print_table(f"{title}, seeds {arguments.seeds}", cells.agg(summary).unstack(sort=False))
    if len(cases) > 1:
        means = cells.mean().unstack(sort=False)
        by_seed = long.groupby(["method", "seed"], sort=False)["value"].mean().groupby("method", sort=False)
        overall = {
            "mean": by_seed.agg(summary),
            "rows where MIB is above": means.lt(means["MIB"], axis=0).sum(),
        }
        print_table(f"Over the {len(means)} rows above", pd.DataFrame(overall).T)


def main() -> None:
    parser = options(__doc__, seeds=3)
    parser.add_argument("--pairs", nargs="*", default=PAIRS)
    parser.add_argument("--features", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    if arguments.features:
        stored = np.load(arguments.features)
        parts = ("view_1", "view_2", "labels")
        cases = {
            arguments.features.stem: tuple(tuple(stored[p + name] for name in parts) for p in ("", "test_"))
        }
        report(arguments, "Probe, with all labels (%)", cases, partial(probes, labels=None), list(LINEAR))
    else:
        cases = {pair: mfeat(arguments.data, pair) for pair in arguments.pairs}
        report(arguments, "mfeat, accuracy with two labels a class (%)", cases, probes, list(LINEAR))
        cases = {"Wikipedia": wikipedia(arguments.data)}
    report(
        arguments,
        "Retrieval, mean average precision (%) with this view as the query",
        cases,
        retrieval,
        [*RETRIEVAL, "CCA"],
    )


if __name__ == "__main__":
    main()
