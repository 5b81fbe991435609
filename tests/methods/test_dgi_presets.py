import pytest
import torch
from scipy.linalg import sqrtm
from torch import nn
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader
from torch_geometric.nn import APPNP, GCNConv
from torch_geometric.utils import to_dense_adj

import pyro_ib as ib
from pyro_ib.core.sites import traced
from tests.cases import Case, both_ways, communities, fit, one_line_error, snapshot, train, unmoved

POOLED = ["large_graph", "many_graphs"]
PRESETS = ["tuned", *POOLED]


def three_graphs():
    """Each has features around a centre of its own."""
    parts = [communities(size, seed) for seed, size in enumerate((12, 21, 15))]
    return Batch.from_data_list([each.update({"x": each.x + 30 * n}) for n, each in enumerate(parts)])


def weighted():
    data = communities()
    data.edge_weight = torch.rand(data.num_edges) + 0.1
    links = to_dense_adj(data.edge_index, edge_attr=data.edge_weight)[0].T.fill_diagonal_(1)
    return data, links / links.sum(1, keepdim=True)


def test_the_large_graph_encoder_joins_a_node_to_the_mean_of_its_neighbourhood():
    (data, mean), pair = weighted(), ib.DGI(4, 7, preset="large_graph")
    encoder, state = pair.guide.encoder, data.x
    later = [(own.weight, pooled.weight) for own, pooled in zip(encoder.own, encoder.pooled, strict=True)]
    for own, pooled in (encoder.linear.weight.split([3, 4], 1), *later):
        state = nn.functional.leaky_relu(torch.cat([state @ own, mean @ state @ pooled], 1), 0.25)
    torch.testing.assert_close(pair.encode(data), state)


def test_the_many_graphs_encoder_adds_the_features_and_all_earlier_layers():
    (data, mean), pair = weighted(), ib.DGI(4, 6, preset="many_graphs")
    (skip, one), (two, three) = pair.guide.encoder.linear.weight.chunk(2, 1), pair.guide.encoder.pooled
    first = nn.functional.leaky_relu(mean @ data.x @ one, 0.25)
    second = nn.functional.leaky_relu(mean @ (first + data.x @ skip) @ two.weight, 0.25)
    third = nn.functional.leaky_relu(mean @ (second + first + data.x @ skip) @ three.weight, 0.25)
    torch.testing.assert_close(pair.encode(data), third)


@pytest.mark.parametrize("preset", POOLED)
def test_a_sample_of_every_neighbour_is_exact_and_a_smaller_one_is_not(preset):
    data, pair = weighted()[0], ib.DGI(4, 6, preset=preset, edge_features=1)
    data.edge_attr, data.x = torch.rand(data.num_edges), data.x * (torch.rand(60, 4) < 0.2)
    torch.testing.assert_close(pair.encode(data, batch_size=7, fanout=[None] * 3), pair.encode(data))
    assert not pair.encode(data, batch_size=7, fanout=(2, 2, 2)).allclose(pair.encode(data), atol=1e-3)


def test_each_layer_takes_a_mean_over_no_more_than_its_fanout():
    sampler = ib.DGI(4, 6, preset="large_graph").sampler(communities(600), (1, 2, 3))
    batch = sampler.batch(torch.tensor([5, 0, 77, 300]))
    for links, most in zip((*batch.outer, batch.links), (3, 2, 1), strict=True):
        assert links.pattern.row_sizes().max() == most
        assert links.pattern.row_sums(links.values).allclose(torch.ones(()))
    assert len(batch.x) <= 4 * 2 * 3 * 4


def test_negatives_come_from_one_other_graph_under_dropout():
    pair, data, seen = ib.DGI(4, 6, preset="many_graphs"), three_graphs(), set()

    def nearest():
        sites = traced(pair.model, pair.guide, data)[1]
        return (sites["z_corrupted"]["value"][:, None] - sites["z"]["value"]).norm(dim=-1).min(1)

    assert nearest().values.median() > 0.01
    pair.guide.other_graph_dropout = 0.0
    for _ in range(20):
        distances, nodes = nearest()
        pairs = set(zip(data.batch.tolist(), data.batch[nodes].tolist(), strict=True))
        assert (distances.max(), len(pairs)) == (0, 3)
        seen |= pairs
    assert seen == {(a, b) for a in range(3) for b in range(3) if a != b}


def test_many_graphs_learns_from_a_loader_whose_last_batch_is_one_graph():
    loader = DataLoader([three_graphs()[n % 3] for n in range(4)], 3)
    history = fit(ib.DGI(4, 16, preset="many_graphs"), loader, epochs=40, learning_rate=0.01)
    assert history["distortion"].iloc[-5:].mean() < 1.2


def test_large_graph_learns_from_minibatches_and_encodes_a_new_graph():
    pair, new = ib.DGI(4, 16, preset="large_graph"), communities(90, 9)
    history = fit(pair, communities(), batch_size=30, fanout=(3, 3, 3), epochs=30, learning_rate=0.01)
    assert history["distortion"].iloc[-5:].mean() < 1.0
    codes = pair.encode(new)
    assert ib.linear_probe(codes[:45], new.y[:45], codes[45:], new.y[45:], 1).mean() > 0.9


def test_tuned_patches_of_word_counts_are_not_drowned_by_their_noise():
    topics = torch.arange(300) % 3 == communities().y[:, None]
    data = communities(x=(torch.rand(60, 300) < 0.01 + 0.3 * topics).float())
    pairs = [ib.DGI(300, 128, preset="tuned") for _ in range(2)]
    free, tight = (fit(pair, data, beta=beta, epochs=80) for pair, beta in zip(pairs, (0, 1e-3), strict=True))
    assert free["distortion"].iloc[-5:].mean() < 1.2
    assert tight["rate"].iloc[-1] < 0.95 * free["rate"].iloc[-1]
    posterior = pairs[1].posterior(data)
    mean, variance = posterior.mean / 0.05, posterior.variance / 0.05**2
    exact = ((mean**2 + variance - 1 - variance.log()) / 2).sum(-1).mean().item()
    assert pairs[1].bounds(data).rate.value == pytest.approx(exact, rel=1e-4)


def directions(rows):
    return nn.functional.normalize(rows - rows.mean(0))


def test_whitening_divides_by_the_root_of_the_scatter_across_links():
    pair, (data, links) = ib.DGI(4, 6, preset="large_graph"), weighted()
    rows = directions(pair.encode(data, 2))
    gaps = rows[:, None] - rows
    scatter = torch.einsum("uv,uvi,uvj->ij", links, gaps, gaps)
    ridged = scatter / torch.linalg.matrix_norm(scatter, 2) + 0.3 * torch.eye(6)
    expected = directions(torch.linalg.solve(torch.tensor(sqrtm(ridged)).float(), rows.T).T)
    for options in ({}, {"batch_size": 16, "fanout": [None] * 3}):
        torch.testing.assert_close(pair.encode(data, 2, whiten=True, **options), expected)


def test_without_links_whitening_only_centres_and_scales():
    pair, data = ib.DGI(4, 6), communities(edge_index=torch.zeros(2, 0, dtype=torch.long))
    torch.testing.assert_close(pair.encode(data, whiten=True), directions(directions(pair.encode(data))))


def test_a_restart_gives_the_personalised_pagerank_of_the_patches_directions():
    pair, data = ib.DGI(4, 6), communities()
    expected = directions(APPNP(4, 0.3)(directions(pair.encode(data)), data.edge_index))
    for options in ({}, {"batch_size": 16}):
        torch.testing.assert_close(pair.encode(data, 4, restart=0.3, **options), expected)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_trains_under_svi_and_is_saved_and_loaded(preset, tmp_path):
    pair, data = ib.DGI(4, 6, preset=preset), three_graphs()
    before = snapshot(pair)
    train(pair, [data], particles=2)
    assert unmoved(pair, before) == []
    ib.save(pair, tmp_path)
    loaded = ib.load(tmp_path)
    assert loaded.encode(data).equal(pair.encode(data))
    assert fit(loaded, data, epochs=2).equals(fit(pair, data, epochs=2))


@pytest.mark.parametrize("preset", PRESETS)
def test_a_presets_step_can_be_recorded_and_reads_no_value(preset, monkeypatch):
    monkeypatch.setattr("pyro_ib.inference.replay.WORTH_RECORDING", 0)
    both_ways(Case(lambda: ib.DGI(4, 6, preset=preset), lambda: [three_graphs()]), replay=True)
    pair = ib.DGI(4, 6, preset=preset)
    graph = pair.prepare(three_graphs())[0].to("meta")
    ib.BetaELBO().differentiable_loss(pair.to("meta").model, pair.guide, graph).backward()
    assert all(each.grad.is_meta for each in pair.parameters())


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("preset must be one of", lambda: ib.DGI(4, preset="reddit")),
        ("its own encoder", lambda: ib.DGI(4, preset="large_graph", encoder=GCNConv(4, 4))),
        ("its own corruption", lambda: ib.DGI(4, preset="many_graphs", corruption=lambda *parts: parts)),
        ("latent must be .* at least 2", lambda: ib.DGI(4, 1, preset="large_graph")),
        ("from another graph", lambda: fit(ib.DGI(4, 4, preset="many_graphs"), communities())),
        (
            "3 layers",
            lambda: fit(ib.DGI(4, 4, preset="large_graph"), communities(), batch_size=8, fanout=[5]),
        ),
        ("give smooth too", lambda: ib.DGI(4, 4).encode(communities(), restart=0.2)),
        ("restart must be", lambda: ib.DGI(4, 4).encode(communities(), 3, restart=1)),
    ],
)
def test_a_mistake_is_named(message, call):
    with one_line_error(message):
        call()
