"""The default GIB's features may come in any unit."""

import pytest
import torch
from torch_geometric.data import Data

import pyro_ib as ib
from tests.cases import fit

NODES = 200
RING = torch.stack([torch.arange(NODES), torch.arange(1, NODES + 1) % NODES])
X = torch.randn(NODES, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
FLAGS = torch.eye(20, dtype=torch.float64)[torch.arange(NODES) % 20]
OFFSET = X * torch.tensor([10, 1, 1]) + torch.tensor([1.7e9, 0, 0], dtype=torch.float64)
FEATURES = {
    "an offset": OFFSET,
    "whole numbers": OFFSET.round().long(),
    "an offset among sparse flags": torch.cat([OFFSET, FLAGS], 1),
    "a code for missing": X.index_put((torch.arange(6), torch.tensor(0)), torch.tensor(-9999.0).double()),
}


def accuracy(data, **options):
    pair = ib.GIB(data.num_features, 2, **options)
    fit(pair, data.update({"val_mask": torch.arange(NODES) % 4 == 0}), epochs=40)
    return (pair.predict(data).argmax(1) == Y).float().mean()


@pytest.mark.parametrize("x", FEATURES.values(), ids=FEATURES)
def test_a_feature_is_learnt_whatever_its_offset_and_outliers(x):
    assert accuracy(Data(x, RING, y=Y)) > 0.9


def test_so_is_an_edges_feature():
    data = Data(X[:, 1:], RING, OFFSET[RING[1], :1], Y)
    assert accuracy(data, edge_features=1) > 0.9


@pytest.mark.parametrize(("features", "expected"), [(1, 0.7 / 27), (234, 0.63)])
def test_dropout_follows_the_features_and_the_labels(features, expected):
    pair = ib.GIB(features, 2, similar=0)
    pair.adapt(*pair.prepare(Data(torch.randn(NODES, features), RING, y=Y)))
    assert pair.guide.encoder.dropout.item() == pytest.approx(expected)
