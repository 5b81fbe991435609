"""Reading a user's graph, and its candidate sets."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import shortest_path
from sklearn.preprocessing import normalize
from torch_geometric.data import Data

import pyro_ib as ib
from pyro_ib.graphs import hops, nearest, reading
from tests.cases import communities, fit, one_line_error


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), max_size=25))
def test_hop_sets_hold_the_nodes_at_each_distance(pairs):
    links = reading.adjacency(np.array(pairs, dtype=int).reshape(-1, 2).T, 8)
    distances = shortest_path(links.toarray(), unweighted=True)
    for hop, found in enumerate(hops.hop_sets(links, 3, 100), 1):
        np.testing.assert_array_equal(found.toarray(), distances == hop)


def star(leaves):
    spokes = torch.stack([torch.zeros(leaves, dtype=torch.long), torch.arange(1, leaves + 1)])
    return Data(x=torch.randn(leaves + 1, 4), edge_index=torch.cat([spokes, spokes.flip(0)], 1))


def test_a_hub_does_not_blow_up_the_second_hop():
    with pytest.warns(UserWarning, match="hub_degree=200"):
        table = ib.GIB.paper(4, 3).neighborhood(star(20_000), 1)
    assert table["source"].tolist() == [0]
    with one_line_error("over the limit"):
        ib.GIB.paper(4, 3, hub_degree=10**6).predict(star(20_000))


def test_similar_nodes_are_the_nearest_and_a_large_graph_gets_most_of_them(monkeypatch):
    x = np.random.default_rng(0).normal(size=(1500, 8))
    rows = nearest.unit_rows(x)
    rows = normalize(rows - rows.mean(0))
    cosines = rows @ rows.T - 3 * np.eye(1500)
    expected = np.flatnonzero(cosines >= np.sort(cosines)[:, -5, None])
    assert np.isin(expected, nearest.nearest_pairs(x, np.zeros(1500, int), 5)).mean() > 0.995
    monkeypatch.setattr(nearest, "EXACT_UP_TO", 100)
    assert 0.8 < np.isin(expected, nearest.nearest_pairs(x, np.zeros(1500, int), 5)).mean() < 0.995
    assert not len(nearest.nearest_pairs(np.eye(3)[np.arange(60) % 3], np.zeros(60, int), 5))


@pytest.mark.parametrize(
    "form", [torch.Tensor.to_sparse, torch.Tensor.numpy, sparse.csr_array, torch.Tensor.bool]
)
def test_every_form_of_features_gives_the_same_prediction(form):
    pair, words = ib.GIB(40, 3), (torch.rand(60, 40) < 0.1).float()
    torch.testing.assert_close(pair.predict(communities(x=form(words))), pair.predict(communities(x=words)))


def test_an_edit_in_place_is_noticed():
    pair, data = ib.GIB(4, 3), communities()
    before = pair.predict(data)
    data.edge_index[0, :40] = 7
    data.x[0] += 5
    assert not torch.allclose(pair.predict(data), before)
    torch.testing.assert_close(pair.predict(data), pair.predict(data.clone()))


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"x": torch.zeros(60, 5)}, r"shape \[rows, 4\]"),
        ({"x": torch.full((60, 4), torch.nan)}, "NaN"),
        ({"x": None}, "in_features=0"),
        ({"edge_index": torch.tensor([[0], [60]])}, "numbered 0 to 59"),
        ({"edge_index": torch.tensor([[0], [-1]])}, "numbered 0 to 59"),
        ({"edge_index": torch.zeros(5, 2, dtype=torch.long)}, r"shape \[2, edges\]"),
        ({"y": torch.full((60,), 3)}, "range 0 to 2"),
        ({"y": None}, "no labels"),
        ({"train_mask": torch.zeros(60, dtype=torch.bool)}, "no labels"),
        ({"train_mask": torch.ones(60, 10, dtype=torch.bool)}, r"10 splits.*train_mask\[:, 0\]"),
    ],
)
def test_a_bad_graph_is_refused_by_its_cause(parts, cause):
    with one_line_error(cause):
        fit(ib.GIB(4, 3), communities(**parts), epochs=1)
