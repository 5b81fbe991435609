"""The benchmark graphs, and changes made to them at test time."""

import copy
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.utils import index_to_mask, remove_self_loops, to_undirected

PLANETOID = ("Cora", "CiteSeer", "PubMed")
MUSAE = {
    "Facebook": ("facebook/facebook", "id", "page_type"),
    **{f"Twitch {each}": (f"twitch/{each}", "new_id", "mature") for each in ("PTBR", "ES", "RU")},
    "Chameleon": ("chameleon/chameleon", "id", "target"),
}
HETEROPHILOUS = {"Minesweeper": "minesweeper", "Actor": "actor", "Chameleon, filtered": "chameleon_filtered"}


@cache
def load(folder: Path, name: str) -> Data:
    """Return a graph by name. Attacked ones are like ``cora meta 0.25``."""
    if name in ("unlike", "few features"):
        return unlike_neighbours() if name == "unlike" else few_telling_features()
    if name in MUSAE:
        return musae(folder / "plain_graphs", name)
    if name in HETEROPHILOUS:
        return heterophilous(folder / "heterophilous" / f"{HETEROPHILOUS[name]}.npz")
    if name == "Airports":
        return airports(folder / "airports")
    if name not in PLANETOID:
        return attacked(folder / "attacked" / "prognn", *name.split())
    with tempfile.TemporaryDirectory() as scratch:  # Planetoid writes beside its raw files.
        shutil.copytree(folder / "planetoid" / name / "raw", Path(scratch, name, "raw"))
        data = Planetoid(scratch, name)[0]
    return changed(data, x=rows_summing_to_one(data.x))


def attacked(folder: Path, graph: str, attack: str, size: str) -> Data:
    """Return one of Pro-GNN's graphs. ``planted`` marks the edges that the attack added."""
    stored = np.load(folder / "clean" / f"{graph}.npz")
    links, words = (
        sparse.csr_array(
            tuple(stored[f"{part}_{piece}"] for piece in ("data", "indices", "indptr")),
            stored[f"{part}_shape"],
        )
        for part in ("adj", "attr")
    )
    component = connected_components(links, directed=False)[1]
    kept = np.flatnonzero(component == np.bincount(component).argmax())
    clean = edges = (links + links.T)[kept][:, kept]
    if float(size):
        edges = sparse.load_npz(folder / attack / f"{graph}_{attack}_adj_{float(size)}.npz")
    edge_index = remove_self_loops(torch.tensor(np.array(edges.nonzero())).long())[0]
    split = json.loads((folder / "splits" / f"{graph}_prognn_splits.json").read_text())
    if attack == "nettack":
        targets = json.loads((folder / attack / f"{graph}_nettacked_nodes.json").read_text())
        split["idx_test"] = targets["attacked_test_nodes"]
    return Data(
        x=rows_summing_to_one(torch.tensor(words[kept].toarray()).float()),
        edge_index=edge_index,
        y=torch.tensor(stored["labels"][kept]).long(),
        planted=torch.tensor(clean[*edge_index.numpy()] == 0),
        **{
            f"{part}_mask": index_to_mask(torch.tensor(split[f"idx_{part}"]), len(kept))
            for part in ("train", "val", "test")
        },
    )


def heterophilous(path: Path) -> Data:
    """Return one of Platonov et al.'s graphs, with the first of its splits."""
    stored = np.load(path)
    return Data(
        x=torch.tensor(stored["node_features"]).float(),
        edge_index=to_undirected(remove_self_loops(torch.tensor(stored["edges"]).long().T)[0]),
        y=torch.tensor(stored["node_labels"]).long(),
        **{f"{part}_mask": torch.tensor(stored[f"{part}_masks"][0]) for part in ("train", "val", "test")},
    )


def airports(folder: Path) -> Data:
    """Return the US airports, whose one feature is the log of the degree. Half are for training."""
    labels = pd.read_csv(folder / "labels-usa-airports.txt", sep=" ", index_col=0).iloc[:, 0]
    names = np.loadtxt(folder / "usa-airports.edgelist", dtype=int)
    ends = torch.tensor(labels.index.get_indexer(names.ravel())).view(-1, 2).T
    edge_index = to_undirected(remove_self_loops(ends)[0])
    x = edge_index[0].bincount(minlength=len(labels)).log1p()[:, None]
    return Data(x=x, edge_index=edge_index, y=torch.tensor(labels.to_numpy()), **split(len(x), 0.5, 0.25))


def unlike_neighbours(nodes: int = 2000, classes: int = 5, alike: float = 0.1) -> Data:
    """Return a graph in which a tenth of the edges join equal labels, with noisy Gaussian features."""
    stream = torch.Generator().manual_seed(0)
    y = torch.arange(nodes) % classes
    x = 0.25 * torch.randn(classes, 64, generator=stream)[y] + torch.randn(nodes, 64, generator=stream)
    source = torch.arange(nodes).repeat(3)
    shift = torch.randint(1, classes, source.shape, generator=stream)
    shift[torch.rand(source.shape, generator=stream) < alike] = 0
    target = classes * torch.randint(nodes // classes, source.shape, generator=stream)
    target += (y[source] + shift) % classes
    edge_index = to_undirected(remove_self_loops(torch.stack([source, target]))[0])
    part = torch.rand(nodes, generator=stream)
    masks = {"train_mask": part < 0.2, "val_mask": (part >= 0.2) & (part < 0.4), "test_mask": part >= 0.4}
    return Data(x=x, edge_index=edge_index, y=y, **masks)


def few_telling_features(nodes: int = 2000, classes: int = 5) -> Data:
    """Return a graph where 10 of 200 features tell the class, and half the edges, ``planted``, are random.

    A fifth of those join equal labels by chance, so an AUC of 0.9 is all that can be reached.
    """
    stream, y = torch.Generator().manual_seed(0), torch.arange(nodes) % classes
    x = torch.randn(nodes, 200, generator=stream)
    x[:, :10] += torch.randn(classes, 10, generator=stream)[y]
    ends = torch.randint(nodes, (2, 5 * nodes), generator=stream)
    planted = torch.arange(5 * nodes) % 2 == 0
    ends[1] = ends[1].where(planted, ends[1] // classes * classes + y[ends[0]])
    edge_index, planted = to_undirected(*remove_self_loops(ends, planted.long()), reduce="min")
    return Data(x=x, edge_index=edge_index, y=y, planted=planted.bool(), **split(nodes, 0.2, 0.2))


def split(nodes: int, train: float, validation: float) -> dict[str, torch.Tensor]:
    part = torch.randperm(nodes, generator=torch.Generator().manual_seed(0)) / nodes
    held = part >= train
    return {
        "train_mask": ~held,
        "val_mask": held & (part < train + validation),
        "test_mask": part >= train + validation,
    }


def with_shuffled_labels(data: Data) -> Data:
    return changed(data, y=data.y[torch.randperm(data.num_nodes, generator=torch.Generator().manual_seed(0))])


def with_feature_noise(data: Data, size: float, seed: int) -> Data:
    """Add Gaussian noise to every feature, of ``size`` times the mean of each node's largest one."""
    noise = torch.randn(data.x.shape, generator=torch.Generator().manual_seed(seed))
    return changed(data, x=data.x + size * data.x.max(1).values.mean() * noise)


def with_random_edges(data: Data, share: float, seed: int) -> Data:
    """Add ``share`` times as many edges as there are, between nodes drawn uniformly."""
    shape = (2, int(share * data.num_edges / 2))
    added = torch.randint(data.num_nodes, shape, generator=torch.Generator().manual_seed(seed))
    return changed(data, edge_index=to_undirected(torch.cat([data.edge_index, added], 1)))


def with_scrambled_edges(data: Data, seed: int) -> Data:
    """Renumber the ends of the edges at random, so that they say nothing about the labels."""
    order = torch.randperm(data.num_nodes, generator=torch.Generator().manual_seed(seed))
    return changed(data, edge_index=order[data.edge_index])


def rows_summing_to_one(x: torch.Tensor) -> torch.Tensor:
    return x / x.sum(1, keepdim=True).clamp(min=1e-12)


def changed(data: Data, **parts: torch.Tensor) -> Data:
    return copy.copy(data).update(parts)


def generated(nodes: int, edges: int, features: int = 32, classes: int = 7) -> Data:
    """Return a graph in which 70% of edges join equal labels. A tenth of the nodes are for training."""
    stream = torch.Generator().manual_seed(0)
    y, (source, target) = (
        torch.arange(nodes) % classes,
        torch.randint(nodes, (2, edges // 2), generator=stream),
    )
    alike = torch.rand(len(source), generator=stream) < 0.65
    target = (target - (target - source) % classes * alike).clamp(min=0)
    x = 0.3 * torch.randn(classes, features, generator=stream)[y] + torch.randn(
        nodes, features, generator=stream
    )
    edge_index = torch.stack([torch.cat([source, target]), torch.cat([target, source])])
    return Data(x=x, edge_index=edge_index, y=y, train_mask=torch.arange(nodes) < nodes // 10)


def musae(folder: Path, name: str) -> Data:
    """Return one of MUSAE's graphs. Chameleon's target is the logarithm of a page's traffic.

    Half the nodes are for training and a quarter for validation; of Facebook's pages, a tenth for each.
    """
    stem, key, column = MUSAE[name]
    words = json.loads((folder / f"{stem}.json").read_text())
    places = torch.tensor([(int(node), word) for node, own in words.items() for word in own]).unique(dim=0).T
    y = pd.read_csv(folder / f"{stem}_target.csv").drop_duplicates(key).sort_values(key)[column]
    y = torch.tensor(y.to_numpy()).log() if name == "Chameleon" else torch.tensor(y.factorize(sort=True)[0])
    shape = len(y), int(places[1].max()) + 1
    x = torch.sparse_coo_tensor(places, torch.ones(places.shape[1]), shape, check_invariants=True).coalesce()
    edges = to_undirected(
        remove_self_loops(torch.tensor(pd.read_csv(folder / f"{stem}_edges.csv").to_numpy().T))[0]
    )
    return Data(
        x=x, edge_index=edges, y=y, **split(len(y), *((0.1, 0.1) if name == "Facebook" else (0.5, 0.25)))
    )
