"""Evasion attacks that adapt to each model, by PyG's PRBCD, on Cora with Pro-GNN's split.

A model's score is its worst under two losses. GIB also faces an attack through a smoothed copy of itself,
in case its gate hides gradients, and the GCN's attacks.
"""

import copy
from argparse import Namespace
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch_geometric.contrib.nn import PRBCDAttack
from torch_geometric.data import Data

from benchmarks import graphs
from benchmarks.common import options, print_table, remembered, summary
from benchmarks.gib_robustness import accuracy, calibration_error, trained
from benchmarks.graph_baselines import sparse_if_it_pays

GRAPH, BLOCK, STEPS = "cora meta 0", 100_000, 40
LOSSES = {"tanh": lambda *given: PRBCDAttack._margin_loss(*given).tanh().mean(), "probability": "prob_margin"}


def attacked(module: Any, data: Data, mask: str, share: float, loss: str, seed: int) -> Tensor:
    torch.manual_seed(seed)
    attack = PRBCDAttack(module, BLOCK, STEPS, STEPS * 3 // 4, LOSSES[loss], log=False, max_final_samples=5)
    budget, nodes = int(share * data.num_edges / 2), data[mask].nonzero()[:, 0]
    return attack.attack(sparse_if_it_pays(data.x), data.edge_index, data.y, budget, nodes)[0]


def smoothed(pair: Any) -> Any:
    """Return a copy whose gate is a third as steep."""
    twin = copy.deepcopy(pair)
    for weight in (twin.guide.gate.state_weight, twin.guide.gate.feature_weight):
        weight /= 3
    return twin


@cache
def fitted(model: str, folder: Path, unseen: bool, seed: int) -> Any:
    """With ``unseen``, the test nodes and their edges are absent in training."""
    data = graphs.load(folder, GRAPH)
    return trained(model, data.subgraph(~data.test_mask) if unseen else data, seed).requires_grad_(False)


@cache
def against_gcn(folder: Path, mask: str, unseen: bool, share: float, seed: int) -> dict[str, Tensor]:
    data = graphs.load(folder, GRAPH)
    return {
        loss: attacked(fitted("GCN", folder, unseen, seed), data, mask, share, loss, seed) for loss in LOSSES
    }


def measure(arguments: Namespace, model: str, unseen: bool, share: float, seed: int) -> dict[str, float]:
    data, mask = graphs.load(arguments.data, GRAPH), arguments.mask
    target, edges = (
        fitted(model, arguments.data, unseen, seed),
        against_gcn(arguments.data, mask, unseen, share, seed),
    )
    if model != "GCN":
        edges = {f"from the GCN, {loss}": each for loss, each in edges.items()}
        edges |= {loss: attacked(target.as_module(), data, mask, share, loss, seed) for loss in LOSSES}
        edges["smoothed"] = attacked(smoothed(target).as_module(), data, mask, share, "tanh", seed)
    changed = {name: graphs.changed(data, edge_index=each) for name, each in edges.items()}
    scores = {name: accuracy(target, graph, mask) for name, graph in changed.items()}
    worst = min(scores, key=scores.get)
    error = calibration_error(target, changed[worst], mask)
    return {"clean": accuracy(target, data, mask), "worst": scores[worst], "its calibration": error, **scores}


def main() -> None:
    parser = options(__doc__, seeds=5)
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.1, 0.4], help="shares of the edges")
    parser.add_argument("--models", nargs="+", default=["GCN", "GIB, β = 0", "GIB-Bern"])
    parser.add_argument("--unseen", action="store_true", help="train without the test nodes")
    parser.add_argument("--mask", default="test_mask", choices=["test_mask", "val_mask"])
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    runs = [
        remembered(
            arguments.results / "gib_attack",
            {
                "mask": arguments.mask,
                "unseen": arguments.unseen,
                "budget": share,
                "model": model,
                "seed": seed,
            },
            partial(measure, arguments, model, arguments.unseen, share, seed),
        )
        for seed in arguments.seeds
        for share in arguments.budgets
        for model in arguments.models
    ]
    table = (
        pd.DataFrame(runs).drop(columns=["mask", "unseen", "seed"]).groupby(["budget", "model"], sort=False)
    )
    table = table.agg(summary)
    table.index = [f"{share:.0%}, {model}" for share, model in table.index]
    print_table(f"Accuracy (%) by the share of edges flipped, seeds {arguments.seeds}", table)


if __name__ == "__main__":
    main()
