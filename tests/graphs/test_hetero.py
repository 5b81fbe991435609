"""A HeteroData with one labelled type of node."""

import pytest
import torch
from torch_geometric.data import Batch, HeteroData

import pyro_ib as ib
from tests.cases import communities, fit, one_line_error

WRITES, SPAMS, CITES = ("author", "writes", "paper"), ("author", "spams", "paper"), ("paper", "in", "venue")


def library(papers=150, seed=0):
    """A paper's own features are noise. Its writer's tell its class, and its spammer's tell a random one."""
    stream = torch.Generator().manual_seed(seed)
    place, field = torch.arange(papers), torch.arange(30) % 3
    writer, spammer = torch.randint(30, (2, papers), generator=stream)
    data = HeteroData()
    data["author"].x = 500 + torch.eye(3)[field] + 0.1 * torch.randn(30, 3, generator=stream)
    data["venue"].num_nodes = 4
    data["paper"].x = torch.randn(papers, 2, generator=stream)
    data["paper"].y = field[writer]
    data["paper"].train_mask, data["paper"].val_mask = place % 5 < 3, place % 5 == 3
    data[WRITES].edge_index = torch.stack([writer, place])
    data[SPAMS].edge_index = torch.stack([spammer, place])
    data[CITES].edge_index = torch.stack([place, place % 4])
    return data


def built(data, **options):
    options = {"labelled_type": "paper", "edge_types": data.edge_types} | options
    return ib.GIB(data.num_node_features, 3, **options)


@pytest.fixture(scope="module")
def pair():
    fit(found := built(library()), library(), epochs=60)
    return found


@pytest.mark.covers("GIB:labelled_type", "GIB:edge_types")
def test_each_type_has_its_encoder_and_the_gate_reads_an_edges_type(pair):
    new = library(90, seed=1)
    assert (pair.predict(new).argmax(1) == new["paper"].y).float().mean() > 0.9
    written, spammed, _ = pair.edge_probabilities(new).view(3, 90).mean(1)
    assert spammed < written / 2
    doubted = pair.doubted_edges(new, 5)
    assert set(doubted["type"]) == {SPAMS}
    assert doubted["source"].tolist() == new[SPAMS].edge_index[0, doubted["target"].tolist()].tolist()


def test_every_call_speaks_of_the_labelled_type(pair, tmp_path):
    data = library()
    expected = pair.predict(data)
    assert expected.shape == (150, 3)
    assert len(pair.encode(data)) == 150
    assert pair.bounds(data, data["paper"].val_mask, draws=2).relevance.value > 0.3
    torch.testing.assert_close(pair.predict(data, batch_size=100, fanout=[None] * 6), expected)
    both = pair.predict(Batch.from_data_list([data, library(30, 1)]))
    torch.testing.assert_close(both[:150], expected)
    ib.save(pair, tmp_path)
    assert torch.equal(ib.load(tmp_path).predict(data), expected)

    x = data.x_dict | {"author": data["author"].x.clone().requires_grad_(), "venue": torch.zeros(4, 0)}
    found = pair.as_module()(x, data.edge_index_dict)
    torch.testing.assert_close(found.exp(), expected, atol=1e-4, rtol=1e-3)
    assert torch.autograd.grad(found[0, 0], x["author"])[0].any()


def test_a_graph_of_other_types_is_refused_by_name(pair):
    extra, astray = library(), library()
    extra["topic"].num_nodes = 2
    astray[CITES].edge_index[1, 0] = 4
    for call, message in [
        (lambda: pair.predict(extra), "'topic'"),
        (lambda: pair.predict(astray), "venue.*0 to 149 and 0 to 3"),
        (lambda: built(library(), labelled_type=None), "labelled_type must be one of"),
        (lambda: built(library(), edge_types=None), "edge_types=data.edge_types"),
        (lambda: fit(built(library(), labelled_type="author"), library()), "'paper'.*labelled_type"),
    ]:
        with one_line_error(message):
            call()
    with one_line_error("built for a HeteroData", TypeError):
        pair.predict(communities())
