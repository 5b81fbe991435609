"""``SubgraphIB`` on graphs whose deciding edges are known, beside β = 0, a plain GIN and GNNExplainer."""

import copy
import math
import time
from argparse import Namespace
from functools import partial
from typing import Any

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.nn import GINConv, GINEConv, global_add_pool

import pyro_ib as ib
from benchmarks import graph_sets
from benchmarks.common import options, print_table, remembered, summary

EXPLAINED = 30
"""The positive test graphs that GNNExplainer is run on, for each seed."""
MODELS = ["SubgraphIB", "β = 0", "GIN"]
VARIANTS: dict[str, dict[str, Any]] = {"max pooling": {"pooling": "max"}}
"""Other arguments of ``SubgraphIB``, which run only if ``--models`` names them."""


class GIN(nn.Module):
    """PyG's layers, as wide and as deep as ours, with sum pooling. It trains for as many steps."""

    def __init__(self, features: int, classes: int, edge_features: int, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Linear(features, width)
        layer = partial(GINEConv, edge_dim=edge_features) if edge_features else GINConv
        self.layers = nn.ModuleList(
            layer(
                nn.Sequential(
                    nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width)
                )
            )
            for _ in range(3)
        )
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes))

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Any = None, batch: Any = None) -> Tensor:
        state = self.embed(x)
        for layer in self.layers:
            state = layer(state, edge_index, edge_attr).relu()
        return self.head(global_add_pool(state, batch) / 10)

    def fit(self, pair: ib.SubgraphIB, train: list[Data], validation: list[Data]) -> "GIN":
        (graphs,), held = pair.prepare(train), Batch.from_data_list(validation)
        batches = math.ceil(len(graphs) / pair.recipe.batch_size)
        epochs, best = pair.recipe.length(batches), (math.inf, {})
        adam = torch.optim.Adam(self.parameters(), pair.recipe.learning_rate, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, epochs * batches)
        for _ in range(epochs):
            self.train()
            for part in map(graphs.take, torch.randperm(len(graphs)).tensor_split(batches)):
                adam.zero_grad()
                logits = self(part.x, part.edge_index, part.edge_attr, part.nodes.graph)
                nn.functional.cross_entropy(logits, part.y).backward()
                adam.step()
                schedule.step()
            if (loss := nn.functional.cross_entropy(self.predict(held), held.y).item()) < best[0]:
                best = loss, copy.deepcopy(self.state_dict())
        self.load_state_dict(best[1])
        return self

    @torch.no_grad()
    def predict(self, data: Batch) -> Tensor:
        return self.eval()(data.x, data.edge_index, data.edge_attr, data.batch)

    def edge_probabilities(self, graphs: list[Data]) -> Tensor:
        config = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"}
        explain = Explainer(self.eval(), GNNExplainer(), "model", config, edge_mask_type="object")
        return torch.cat([explain(g.x, g.edge_index, edge_attr=g.edge_attr).edge_mask for g in graphs])


def measure(arguments: Namespace, name: str, model: str, seed: int) -> dict[str, float]:
    train, validation, test = graph_sets.load(arguments.data, name)
    test = validation if arguments.validate else test
    sizes = train[0].num_features, max(int(graph.y) for graph in train) + 1, train[0].num_edge_features
    y, marked = torch.stack([graph.y for graph in test]), [g for g in test if "truth" in g and g.truth.any()]
    torch.manual_seed(seed)
    start, pair = time.perf_counter(), ib.SubgraphIB(*sizes, **VARIANTS.get(model, {}))
    if model == "GIN":
        fitted, marked = GIN(*sizes).fit(pair, train, validation), marked[:EXPLAINED]
    else:
        beta = 0.0 if model == "β = 0" else None
        ib.fit(
            fitted := pair,
            train,
            beta,
            validation=validation,
            seed=seed,
            device=arguments.device,
            progress=False,
        )
    row = {"fit (s)": time.perf_counter() - start}
    row["accuracy"] = (
        100 * (fitted.predict(Batch.from_data_list(test)).argmax(1).cpu() == y).float().mean().item()
    )
    if model != "GIN":
        single = torch.stack([pair.predict(test, 1, seed=each).argmax(1).cpu() == y for each in range(4)])
        row |= {"one draw": 100 * single.float().mean().item(), "rate": pair.rates(test, 4).mean().item()}
    if marked:
        start, probabilities = time.perf_counter(), fitted.edge_probabilities(marked).cpu()
        row["1,000 explanations (s)"] = 1000 * (time.perf_counter() - start) / len(marked)
        row["AUC"] = roc_auc_score(truth := torch.cat([graph.truth for graph in marked]), probabilities)
        if "rule" in marked[0] and model == "SubgraphIB":
            row["the rule's AUC"] = roc_auc_score(truth, torch.cat([graph.rule for graph in marked]))
    return row


def main() -> None:
    parser = options(__doc__, seeds=5)
    parser.add_argument("--sets", nargs="+", default=list(graph_sets.SETS), choices=list(graph_sets.SETS))
    parser.add_argument("--models", nargs="+", default=MODELS, choices=[*MODELS, *VARIANTS])
    parser.add_argument("--validate", action="store_true", help="score the validation graphs")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    folder = arguments.results / ("subgraph_validation" if arguments.validate else "subgraph")
    table = pd.DataFrame(
        remembered(
            folder,
            {"set": name, "model": model, "seed": seed},
            partial(measure, arguments, name, model, seed),
        )
        for seed in arguments.seeds
        for name in arguments.sets
        for model in arguments.models
    )
    for column in table.columns[3:]:
        groups = table.dropna(subset=column).groupby(["set", "model"], sort=False)[column]
        cells = groups.agg(partial(summary, digits=3 if "AUC" in column else 1)).unstack(sort=False)
        print_table(f"{column}, seeds {arguments.seeds}", cells)


if __name__ == "__main__":
    main()
