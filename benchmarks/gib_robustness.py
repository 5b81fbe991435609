"""GIB beside the usual node classifiers, on clean, attacked, noisy and shifted graphs."""

from argparse import Namespace
from functools import cache, partial
from typing import Any

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch_geometric.data import Data

import pyro_ib as ib
from benchmarks import graphs
from benchmarks.common import options, print_table, remembered, summary
from benchmarks.graph_baselines import BASELINES

OURS = {
    "GIB, β = 0": (ib.GIB, "bernoulli", 0.0),
    "GIB-Bern": (ib.GIB, "bernoulli", None),
    "GIB-Cat": (ib.GIB, "categorical", None),
    "paper Bern": (ib.GIB.paper, "bernoulli", None),
    "paper Cat": (ib.GIB.paper, "categorical", None),
    "paper Cat, β = 0": (ib.GIB.paper, "categorical", 0.0),
}
MODELS = [*BASELINES, "GIB, β = 0", "GIB-Bern", "GIB-Cat"]
METATTACK = [
    f"{name} meta {share}" for name in ("cora", "citeseer") for share in (0, 0.05, 0.1, 0.15, 0.2, 0.25)
]
GRAPHS = [*graphs.PLANETOID, *METATTACK, "cora nettack 5", "unlike"]
CHANGES = {
    **{f"feature noise {size}": partial(graphs.with_feature_noise, size=size) for size in (0.5, 1.0, 1.5)},
    **{f"{share:.0%} random edges": partial(graphs.with_random_edges, share=share) for share in (0.5, 1.0)},
}


def trained(model: str, data: Data, seed: int, **settings: Any) -> Any:
    """Return a model of the given name, fitted to ``data``. ``settings`` go to ``ib.fit``."""
    torch.manual_seed(seed)
    sizes = data.num_features, int(data.y.max()) + 1
    if model in BASELINES:
        return BASELINES[model](*sizes).fit(data)
    build, neighbors, beta = OURS[model]
    pair = build(*sizes, neighbors)
    ib.fit(pair, data, **{"beta": beta, "seed": seed, "progress": False, **settings})
    return pair


def accuracy(model: Any, data: Data, mask: str = "test_mask") -> float:
    return 100 * (model.predict(data).argmax(-1).cpu() == data.y)[data[mask]].float().mean().item()


def measure(arguments: Namespace, data: Data, changed: Any, model: str, seed: int) -> dict[str, float]:
    epochs = arguments.paper_epochs if model.startswith("paper") else None
    fitted = trained(model, data, seed, epochs=epochs, device=arguments.device)
    row = {"accuracy": accuracy(fitted, data, arguments.mask)}
    row |= {name: accuracy(fitted, graph, arguments.mask) for name, graph in changed().items()}
    if model in OURS and "planted" in data and data.planted.any():
        row["AUC"] = roc_auc_score(data.planted, -fitted.edge_probabilities(data).cpu())
    return row


def changed_graphs(data: Data, name: str, seed: int) -> dict[str, Data]:
    return {key: change(data, seed=seed) for key, change in CHANGES.items() if name in graphs.PLANETOID}


def main() -> None:
    parser = options(__doc__, seeds=5)
    parser.add_argument("--graphs", nargs="+", default=GRAPHS)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=[*BASELINES, *OURS])
    parser.add_argument("--paper-epochs", type=int, default=2000)
    parser.add_argument("--mask", default="test_mask", choices=["test_mask", "val_mask"])
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    runs = []
    for name in arguments.graphs:
        data = graphs.load(arguments.data, name)
        for seed in arguments.seeds:
            changed = cache(partial(changed_graphs, data, name, seed))
            for model in arguments.models:
                key = {"mask": arguments.mask, "graph": name, "model": model, "seed": seed}
                key |= {"epochs": arguments.paper_epochs} if model.startswith("paper") else {}
                run = partial(measure, arguments, data, changed, model, seed)
                runs.append(remembered(arguments.results / "gib_robustness", key, run))
    table = pd.DataFrame(runs)

    def cells(column: str, digits: int = 1) -> pd.DataFrame:
        groups = table.dropna(subset=column).groupby(["graph", "model"], sort=False)[column]
        return groups.agg(partial(summary, digits=digits)).unstack(sort=False)

    print_table(f"Accuracy (%) on the {arguments.mask}, seeds {arguments.seeds}", cells("accuracy"))
    if changes := {name: cells(name) for name in CHANGES if name in table}:
        rows = pd.concat(changes).swaplevel().sort_index(level=0, sort_remaining=False)
        print_table("The same models on changed graphs", rows.set_axis(map(", ".join, rows.index)))
    if "AUC" in table:
        print_table("AUC of planted edges", cells("AUC", 3))


if __name__ == "__main__":
    main()
