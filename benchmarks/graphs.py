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


@cache
def load(folder: Path, name: str) -> Data:
    """Return a Planetoid graph, ``unlike``, or an attacked one: ``cora meta 0.25``, ``cora nettack 5``."""
    if name == "unlike":
        return unlike_neighbours()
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


def with_feature_noise(data: Data, size: float, seed: int) -> Data:
    """Add Gaussian noise to every feature, of ``size`` times the mean of each node's largest one."""
    noise = torch.randn(data.x.shape, generator=torch.Generator().manual_seed(seed))
    return changed(data, x=data.x + size * data.x.max(1).values.mean() * noise)


def with_random_edges(data: Data, share: float, seed: int) -> Data:
    """Add ``share`` times as many edges as there are, between nodes drawn uniformly."""
    shape = (2, int(share * data.num_edges / 2))
    added = torch.randint(data.num_nodes, shape, generator=torch.Generator().manual_seed(seed))
    return changed(data, edge_index=to_undirected(torch.cat([data.edge_index, added], 1)))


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


def facebook(folder: Path) -> Data:
    """Return MUSAE's Facebook pages, with a tenth of the nodes for training and a tenth for validation."""
    folder = folder / "plain_graphs" / "facebook"
    words = json.loads((folder / "facebook.json").read_text())
    places = torch.tensor([(int(node), word) for node, own in words.items() for word in own]).unique(dim=0).T
    x = torch.sparse_coo_tensor(places, torch.ones(places.shape[1]), check_invariants=True)
    y = pd.read_csv(folder / "facebook_target.csv").sort_values("id")["page_type"].factorize()[0]
    edges = to_undirected(torch.tensor(pd.read_csv(folder / "facebook_edges.csv").to_numpy().T))
    part = torch.arange(len(y)) % 10
    return Data(x=x, edge_index=edges, y=torch.tensor(y), train_mask=part == 0, val_mask=part == 1)
