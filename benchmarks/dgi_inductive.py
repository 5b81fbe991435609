"""The two inductive presets on graphs that the encoder never saw, beside raw features and no training.

Learning rates and lengths were chosen with seed 10: on Twitch ES itself, and on PROTEINS's training graphs.
"""

from argparse import Namespace
from functools import cache
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, StratifiedShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_mean_pool

import pyro_ib as ib
from benchmarks import graph_sets, graphs
from benchmarks.common import by_case, options

TWITCH_FEATURES = 3170
"""The Twitch graphs share one list of features, though not each has its last."""
PROTEINS_WIDTH = 128
STRENGTHS = (1e-4, 1e-3, 1e-2, 1e-1)
"""scikit-learn's C, the inverse of the weight decay."""


def probe(codes: Tensor, labels: Tensor, score: str) -> float:
    """Return the mean over 5 folds of a logistic regression on standardised codes.

    In each fold, a quarter of the training rows chooses the weight decay.
    """
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    choice = StratifiedShuffleSplit(1, test_size=0.25, random_state=0)
    regression = GridSearchCV(LogisticRegression(max_iter=500), {"C": STRENGTHS}, scoring=score, cv=choice)
    model = make_pipeline(StandardScaler(), regression)
    return cross_val_score(model, codes.cpu().numpy(), labels.numpy(), scoring=score, cv=folds).mean()


@cache
def twitch(folder: Path, language: str) -> Data:
    data = graphs.load(folder, f"Twitch {language}")
    x = torch.nn.functional.pad(data.x.to_dense(), (0, TWITCH_FEATURES - data.x.shape[1]))
    return Data(x=x, edge_index=data.edge_index, y=data.y)


def large_graph(arguments: Namespace, case: str, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    pair, source = ib.DGI(TWITCH_FEATURES, preset="large_graph"), twitch(arguments.data, "ES")
    if case == "trained":
        ib.fit(pair, source, batch_size=256, seed=seed, device=arguments.device, progress=False)
    else:
        pair.adapt(*pair.prepare(source))
    found = {}
    for language in ("RU", "PTBR"):
        data = twitch(arguments.data, language)
        codes = data.x[:, data.x.any(0)] if case == "raw" else pair.encode(data)
        found[language] = probe(codes, data.y, "roc_auc")
    return found


@cache
def proteins(folder: Path) -> tuple[list[Data], Batch]:
    """Return half the graphs to train the encoder on, and the other half to probe."""
    shuffled = [graph for part in graph_sets.proteins(folder) for graph in part]
    return shuffled[::2], Batch.from_data_list(shuffled[1::2])


def many_graphs(arguments: Namespace, case: str, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    (source, unseen), pair = proteins(arguments.data), ib.DGI(3, PROTEINS_WIDTH, preset="many_graphs")
    if case == "trained":
        ib.fit(pair, DataLoader(source, 32, shuffle=True), seed=seed, device=arguments.device, progress=False)
    else:
        pair.adapt(*pair.prepare(Batch.from_data_list(source)))
    pooled = global_mean_pool(unseen.x if case == "raw" else pair.encode(unseen).cpu(), unseen.batch)
    return {name: probe(pooled, unseen.y, name) for name in ("accuracy", "roc_auc")}


def main() -> None:
    parser = options(__doc__, seeds=3)
    parser.add_argument("--sets", nargs="+", default=["Twitch", "PROTEINS"], choices=["Twitch", "PROTEINS"])
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    cases = {"raw features": "raw", "untrained encoder": "untrained", "DGI": "trained"}
    if "Twitch" in arguments.sets:
        by_case(arguments, "dgi_inductive", "AUC after training on Twitch ES", large_graph, cases)
    if "PROTEINS" in arguments.sets:
        by_case(arguments, "dgi_inductive", "Unseen graphs of PROTEINS", many_graphs, cases)


if __name__ == "__main__":
    main()
