"""The exact solver beside embo (pip install embo), sweeps, rate budgets, and the estimators' memory."""

import resource
import time
from argparse import Namespace
from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits

import pyro_ib as ib
from benchmarks import graphs
from benchmarks.common import by_case, options, print_table

EMBO = {"embo": {}, "embo, 1,000 iterations": {"iterations": 1000, "rtol": 1e-7}}


def against_embo(arguments: Namespace, shape: tuple[int, int], seed: int) -> dict[str, float]:
    import embo

    joint = np.random.default_rng(seed).dirichlet(np.full(np.prod(shape), 0.5)).reshape(shape)
    row = {}
    for name, settings in EMBO.items():
        ratios = []
        for _ in range(3):
            start = time.perf_counter()
            peer = embo.InformationBottleneck(
                pxy=joint, minbeta=1, maxbeta=30, numbeta=50, ensure_monotonic_bound=False, **settings
            )
            rate, relevance, _, inverse = map(np.array, peer.get_bottleneck())
            middle = time.perf_counter()
            ours = ib.discrete_ib(joint, 1 / inverse)
            ratios.append((middle - start) / (time.perf_counter() - middle))
        row[f"{name}: time over ours"] = np.median(ratios)
        lead = 1000 * (np.log(2) * (rate / inverse - relevance) - ours.objective)
        row |= {f"{name}: our least lead (millinats)": lead.min(), f"{name}: our greatest": lead.max()}
    return row


def by_svi(arguments: Namespace, clusters: int, seed: int) -> dict[str, float]:
    joint, gaps = np.random.default_rng(seed).dirichlet(np.full(32, 0.5)).reshape(8, 4), []
    for beta in (0.03, 0.1, 0.3):
        pair = ib.DiscreteIB(joint, clusters)
        ib.fit(pair, beta=beta, seed=seed, progress=False)
        found = pair.bounds()
        gaps.append(
            beta * found.rate.value - found.relevance.value - ib.discrete_ib(joint, beta, clusters).objective
        )
    return {"worst gap over three β (millinats)": 1000 * max(gaps)}


def budget(arguments: Namespace, case: tuple[str, float], seed: int) -> dict[str, float]:
    method, nats = case
    if method == "VIB":
        pair, data = ib.VIB(64, 10, max_rate=nats), load_digits(return_X_y=True)
    else:
        pair, data = ib.GIB(1433, 7, method, max_rate=nats), graphs.load(arguments.data, "Cora")
    ib.fit(pair, data, seed=seed, progress=False)
    return {"rate over the budget": pair.bounds(data[0] if method == "VIB" else data).rate.value / nats}


def gaussian(arguments: Namespace) -> None:
    torch.manual_seed(0)
    shares, (x, noise) = torch.tensor([0.9, 0.6]), torch.randn(2, 40_000, 2)
    y, pair = shares.sqrt() * x + (1 - shares).sqrt() * noise, ib.VIB(2, outputs=2, latent=2, hidden=(32,))
    settings = {"epochs": 30, "batch_size": 500, "learning_rate": 0.03, "particles": 1, "progress": False}
    curve = ib.sweep(
        pair, (x, y), [0.03, 0.1, 0.3, 0.5, 0.7], seeds=arguments.seeds, validation=0.5, **settings
    ).curve
    exact = ib.gaussian_curve(
        np.block([[np.eye(2), np.diag(shares.sqrt())], [np.diag(shares.sqrt()), np.eye(2)]]), 2
    )
    curve["under the analytic curve by"] = (
        np.interp(curve["rate"], exact["rate"], exact["relevance"]) - curve["relevance"]
    )
    print_table("A VIB sweep on Gaussian data", curve.round(3))


def estimators(arguments: Namespace) -> None:
    y, rows = torch.arange(50_000) % 10, {}
    t = (0.05 * torch.randn(len(y), 32) + 3 * torch.randn(10, 32).sign()[y]).tanh()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for estimator in (ib.binned_information, ib.kernel_information, ib.decoder_information):
        start = time.perf_counter()
        estimator(t, y)
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        rows[estimator.__name__] = {"seconds": time.perf_counter() - start, "growth of the peak (MB)": grown}
    print_table("50,000 rows of 32", pd.DataFrame(rows).T.round(1))


def cases(title, measure, named, arguments):
    by_case(arguments, "information", title, measure, named)


BUDGETS = [("VIB", 0.5), ("VIB", 3), ("VIB", 30), ("bernoulli", 2), ("bernoulli", 10), ("categorical", 10)]
PARTS = {
    "estimators": estimators,
    "embo": partial(cases, "embo", against_embo, {f"{x} by {y}": (x, y) for x, y in ((8, 4), (32, 8))}),
    "svi": partial(cases, "DiscreteIB by clusters", by_svi, {count: count for count in (2, 3, 8)}),
    "budgets": partial(cases, "budgets", budget, {f"{name} {nats}": (name, nats) for name, nats in BUDGETS}),
    "gaussian": gaussian,
}


def main() -> None:
    parser = options(__doc__, seeds=3)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for part in arguments.parts:
        PARTS[part](arguments)


if __name__ == "__main__":
    main()
