"""``GIB.paper`` for its full 2,000 epochs on Cora, under the paper's Nettack and its feature noise."""

import pickle
from argparse import Namespace
from functools import partial
from statistics import fmean
from typing import Any

import pandas as pd
import torch

import pyro_ib as ib
from benchmarks import graphs
from benchmarks.common import options, print_table, remembered, summary
from benchmarks.gib_robustness import accuracy, trained
from benchmarks.nettack import Nettack

BUDGET = 4
FOR_NOISE = {
    "paper Cat": ({"neighbors": "categorical", "temperature": 0.1, "draws": 2}, 0.01),
    "paper Bern": ({"neighbors": "bernoulli", "temperature": 0.05}, 0.001),
}
"""The authors' options and final β of XIB for feature noise on Cora. Those for Nettack are the defaults."""


def setting(arguments: Namespace, seed: int) -> tuple[Any, list[int]]:
    """Return Cora with features of 0 and 1, and the paper's 40 targets for a seed."""
    data = graphs.load(arguments.data, "Cora")
    path = arguments.data / "attacked" / "gib_targets" / "Cora-bool" / f"test-node_n10_seed_{seed}.pkl"
    targets = [int(node) for node in pickle.loads(path.read_bytes())]
    return graphs.changed(data, x=(data.x > 0).float()), targets


def right(model: Any, data: Any, node: int) -> float:
    return 100.0 * bool(model.predict(data)[node].argmax() == data.y[node])


def evasive(arguments: Namespace, model: str, seed: int) -> dict[str, float]:
    data, targets = setting(arguments, seed)
    folder = arguments.results / "gib_paper" / f"{model.replace(' ', '-')}-{seed}"
    fitted = ib.load(folder) if folder.exists() else trained(model, data, seed)
    if model != "GCN":
        ib.save(fitted, folder)
    attack = Nettack(data, seed)
    hits = [[right(fitted, each, node) for each in (data, *attack.flips(node, BUDGET))] for node in targets]
    names = ["targets, clean", *(f"evasive, {flips}" for flips in range(1, BUDGET + 1))]
    return {"test nodes": accuracy(fitted, data), **pd.DataFrame(hits, columns=names).mean()}


def poisoned(arguments: Namespace, model: str, place: int) -> dict[str, float]:
    data, targets = setting(arguments, 0)
    node = targets[torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))[place]]
    (attacked,) = Nettack(data, 0).flips(node, 1)
    return {"right": right(trained(model, attacked, 0), attacked, node)}


def noisy(arguments: Namespace, model: str, seed: int) -> dict[str, float]:
    """Train on clean rows that sum to 1, and test on 5 draws of noise at each size."""
    data = graphs.load(arguments.data, "Cora")
    if model in FOR_NOISE:
        chosen, xib = FOR_NOISE[model]
        torch.manual_seed(seed)
        fitted = ib.GIB.paper(data.num_features, int(data.y.max()) + 1, **chosen)
        beta = fitted.recipe.beta | {"xib": ib.Anneal(0.0, xib, during=(0.25, 0.5), shape="cubic")}
        ib.fit(fitted, data, beta=beta, seed=seed, progress=False)
    else:
        fitted = trained(model, data, seed)
    return {
        f"noise {size}": fmean(
            accuracy(fitted, graphs.with_feature_noise(data, size, draw)) for draw in range(5)
        )
        for size in (0.5, 1.0, 1.5)
    }


def main() -> None:
    parser = options(__doc__, seeds=5)
    parser.add_argument("--poisoned", type=int, default=0, help="targets to poison; each costs a whole fit")
    parser.add_argument("--noise", action="store_true", help="print the table of feature noise instead")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    folder, models = arguments.results / "gib_paper", ("GCN", "paper Cat", "paper Bern")
    results, measure = (folder / "noise", noisy) if arguments.noise else (folder, evasive)
    runs = [
        remembered(results, {"model": model, "seed": seed}, partial(measure, arguments, model, seed))
        for seed in arguments.seeds
        for model in models
    ]
    table = pd.DataFrame(runs).drop(columns="seed").groupby("model", sort=False).agg(summary)
    print_table(f"Accuracy (%) on Cora, seeds {arguments.seeds}", table)
    runs = [
        remembered(folder, {"poisoned": place, "model": model}, partial(poisoned, arguments, model, place))
        for place in range(arguments.poisoned)
        for model in models
    ]
    if runs:
        table = pd.DataFrame(runs).groupby("model", sort=False)[["right"]].mean().round(1)
        print_table(f"Accuracy (%) on {arguments.poisoned} targets poisoned by one flip, seed 0", table)


if __name__ == "__main__":
    main()
