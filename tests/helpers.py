"""Small problems and assertions that several test files use."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

import pyro_ib as ib


def blobs(rows=60, seed=0):
    """Three classes, each around its own corner in four dimensions."""
    y = torch.arange(rows) % 3
    noise = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return 4 * torch.eye(4)[y] + noise, y


def small_vib(classes=3, **options):
    sizes = {"latent": 2} if "encoder" in options else {"latent": 2, "hidden": (16,)}
    return ib.VIB(4, classes, **{**sizes, **options})


def fit(pair, data, **options):
    return ib.fit(pair, data, **{"progress": False, "seed": 0, **options})


def snapshot(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def assert_same_state(module, state):
    torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)


@contextmanager
def one_line_error(match, kind=ValueError):
    with pytest.raises(kind, match=match) as caught:
        yield
    assert "\n" not in str(caught.value)


def communities(nodes=60, seed=0, **parts):
    """The rows of ``blobs``, each linked to two of its own class. Half the labels are for training."""
    x, y = blobs(nodes, seed)
    source = torch.arange(nodes).repeat(2)
    steps = torch.randint(1, nodes // 3, source.shape, generator=torch.Generator().manual_seed(seed))
    edge_index = to_undirected(torch.stack([source, (source + 3 * steps) % nodes]))
    whole = {"x": x, "y": y, "edge_index": edge_index, "train_mask": torch.arange(nodes) < nodes // 2}
    return Data(**{**whole, **parts})


def shop(rows=80):
    """A table with every kind of column. ``kind`` follows from ``colour``, and ``price`` from ``weight``."""
    rng = np.random.default_rng(0)
    colour, weight = rng.choice(["red", "green", "blue"], rows), rng.uniform(1, 9, rows).round(2)
    return pd.DataFrame(
        {
            "order id": np.arange(rows) + 1000,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=rows), "D"),
            "colour": colour,
            "weight": np.where(np.arange(rows) % 40 == 7, np.nan, weight),
            "gift": rng.random(rows) < 0.3,
            "price": (400 * weight + rng.normal(0, 50, rows)).round(2),
            "kind": np.where(colour == "red", "warm", "cool"),
        }
    )


def marked_graphs(count=40, seed=0, edge_features=False):
    """Chains of coloured nodes, of class 1 if a red node touches a green one. ``truth`` marks that edge."""
    stream, graphs = torch.Generator().manual_seed(seed), []
    for number in range(count):
        size = int(torch.randint(5, 9, (), generator=stream))
        red = int(torch.randint(size - 3, (), generator=stream))
        colours = torch.zeros(size, dtype=torch.long)
        colours[red], colours[red + (1 if number % 2 else 3)] = 1, 2
        edges = to_undirected(torch.stack([torch.arange(size - 1), torch.arange(1, size)]))
        attr = torch.rand(edges.shape[1], 2, generator=stream) if edge_features else None
        truth = colours[edges].prod(0) > 0
        graphs.append(Data(torch.eye(3)[colours], edges, attr, torch.tensor(number % 2), truth=truth))
    return graphs
