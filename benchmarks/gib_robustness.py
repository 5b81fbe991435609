"""GIB beside the usual node predictors, on clean, attacked, noisy and shifted graphs."""

import copy
from argparse import Namespace
from functools import cache, partial
from typing import Any

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, Dataset
from torch_geometric.data import Data

import pyro_ib as ib
from benchmarks import graphs
from benchmarks.common import options, print_table, remembered, summary
from benchmarks.graph_baselines import BASELINES, score

OURS = {
    "GIB, β = 0": (ib.GIB, "bernoulli", 0.0),
    "GIB-Bern": (ib.GIB, "bernoulli", None),
    "hidden gate, β = 0": (partial(ib.GIB, gate_hidden=8), "bernoulli", 0.0),
    "hidden gate": (partial(ib.GIB, gate_hidden=8), "bernoulli", None),
    "perturbed": (ib.GIB, "bernoulli", None),
    "GIB, no guard": (partial(ib.GIB, shift_guard=False), "bernoulli", None),
    "GIB-Cat": (ib.GIB, "categorical", None),
    "paper Bern": (ib.GIB.paper, "bernoulli", None),
    "paper Cat": (ib.GIB.paper, "categorical", None),
}
MODELS = ["MLP", "GCN", "GraphSAGE", "GIB, β = 0", "GIB-Bern"]
CLEAN = [*graphs.PLANETOID, "Facebook", "Twitch PTBR", "Twitch ES", "Chameleon", "unlike"]
CLEAN += [*graphs.HETEROPHILOUS, "Airports"]
PLANTED = ["cora meta 0.25", "citeseer meta 0.25", "cora nettack 5", "few features"]
GRAPHS = [*CLEAN, *PLANTED]
CHANGES = {
    **{f"feature noise {size}": partial(graphs.with_feature_noise, size=size) for size in (0.5, 1.0)},
    **{f"{share:.0%} random edges": partial(graphs.with_random_edges, share=share) for share in (1.0,)},
    "scrambled edges": graphs.with_scrambled_edges,
}


class Perturbed(Dataset):
    """One graph an epoch: a draw from eight copies of a graph, with up to 100% more edges at random."""

    def __init__(self, data: Data) -> None:
        shares = 2 * [0, 0.25, 0.5, 1]
        self.copies = [graphs.with_random_edges(data, share, seed) for seed, share in enumerate(shares)]

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> Data:
        return self.copies[torch.randint(len(self.copies), ())]


def trained(model: str, data: Data, seed: int, **settings: Any) -> Any:
    """Return a model of the given name, fitted to ``data``. ``settings`` go to ``ib.fit``."""
    torch.manual_seed(seed)
    classes = None if data.y.is_floating_point() else int(data.y.max()) + 1
    if model in BASELINES:
        return BASELINES[model](data.num_features, classes or 1).fit(data)
    build, neighbors, beta = OURS[model]
    pair = build(data.num_features, classes, neighbors)
    if model == "perturbed":
        settings = {"validation": data, "epochs": pair.recipe.length(1), **settings}
        data = DataLoader(Perturbed(data), batch_size=None)
    ib.fit(pair, data, **{"beta": beta, "seed": seed, "progress": False, **settings})
    return pair


def unguarded(pair: ib.GIB) -> ib.GIB:
    """Return a copy that answers without its shift guard."""
    twin = copy.deepcopy(pair)
    twin.shift_guard = None
    return twin


def accuracy(model: Any, data: Data, mask: str = "test_mask") -> float:
    return score(model.predict(data).cpu()[data[mask]], data.y[data[mask]])


def calibration_error(model: Any, data: Data, mask: str = "test_mask") -> float:
    """Return the mean gap, in points, between confidence and accuracy over 15 bins."""
    confidence, guess = model.predict(data).cpu()[data[mask]].max(1)
    gaps = confidence - (guess == data.y[data[mask]]).float()
    return 100 * (15 * confidence).long().clamp(max=14).bincount(gaps).abs().sum().item() / len(gaps)


def measure(arguments: Namespace, name: str, changed: Any, model: str, seed: int) -> dict[str, float]:
    data = graphs.load(arguments.data, name)
    fitted = trained(model, data, seed, device=arguments.device)
    row = {"score": accuracy(fitted, data, arguments.mask)}
    row |= {change: accuracy(fitted, graph, arguments.mask) for change, graph in changed().items()}
    if model == "GIB-Bern":
        twin = unguarded(fitted)
        row |= {f"{key}, no guard": accuracy(twin, graph, arguments.mask) for key, graph in changed().items()}
    if not data.y.is_floating_point():
        row["calibration"] = calibration_error(fitted, data, arguments.mask)
    if model in OURS and "planted" in data and data.planted.any():
        row["AUC"] = roc_auc_score(data.planted, -fitted.edge_probabilities(data).cpu())
        if arguments.shuffled and model == "GIB-Bern":
            blind = trained(model, graphs.with_shuffled_labels(data), seed, device=arguments.device)
            row["shuffled"] = roc_auc_score(data.planted, -blind.edge_probabilities(data).cpu())
    return row


def changed_graphs(data: Data, name: str, seed: int) -> dict[str, Data]:
    return {key: change(data, seed=seed) for key, change in CHANGES.items() if name in graphs.PLANETOID}


def main() -> None:
    parser = options(__doc__, seeds=5)
    parser.add_argument("--graphs", nargs="+", default=GRAPHS)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=[*BASELINES, *OURS])
    parser.add_argument("--mask", default="test_mask", choices=["test_mask", "val_mask"])
    parser.add_argument("--shuffled", action="store_true", help="also train on shuffled labels, as a control")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    runs = []
    for name in arguments.graphs:
        data = graphs.load(arguments.data, name)
        for seed in arguments.seeds:
            changed = cache(partial(changed_graphs, data, name, seed))
            for model in arguments.models:
                key = {"mask": arguments.mask, "graph": name, "model": model, "seed": seed}
                run = partial(measure, arguments, name, changed, model, seed)
                runs.append(remembered(arguments.results / "gib_robustness", key, run))
    table = pd.DataFrame(runs)

    def cells(column: str, digits: int = 1) -> pd.DataFrame:
        groups = table.dropna(subset=column).groupby(["graph", "model"], sort=False)[column]
        return groups.agg(partial(summary, digits=digits)).unstack(sort=False)

    print_table(f"Accuracy, AUC or R² (%) on the {arguments.mask}, seeds {arguments.seeds}", cells("score"))
    if "calibration" in table:
        print_table("Calibration error (points)", cells("calibration"))
    names = [name + ending for name in CHANGES for ending in ("", ", no guard")]
    if changes := {name: cells(name) for name in names if name in table}:
        rows = pd.concat(changes).swaplevel().sort_index(level=0, sort_remaining=False)
        print_table("The same models on changed graphs", rows.set_axis(map(", ".join, rows.index)))
    for column, title in (
        ("AUC", "AUC of planted edges"),
        ("shuffled", "The same, trained on shuffled labels"),
    ):
        if column in table:
            print_table(title, cells(column, 3))


if __name__ == "__main__":
    main()
