import copy
import itertools
import math

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import Trace_ELBO
from scipy import stats
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import Subset, SubsetRandomSampler
from torch_geometric.data import Batch, Data, InMemoryDataset
from torch_geometric.explain import fidelity
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GAT, GCN, global_add_pool

import pyro_ib as ib
from pyro_ib.core.sites import Fixed
from tests.cases import assert_same_state, fit, marked_graphs, one_line_error, snapshot

GRAPHS, NEW = marked_graphs(120), marked_graphs(30, 1)
NO_EDGES = torch.zeros(2, 0, dtype=torch.long)
ODD = [
    Data(torch.eye(3)[:1], NO_EDGES, y=torch.tensor(0)),
    Data(torch.eye(3), NO_EDGES, y=torch.tensor(0)),
    Data(torch.eye(3), torch.tensor([[1, 0, 1, 1], [0, 0, 0, 1]]), y=torch.tensor(1)),
]


def small(*sizes, **options):
    return ib.SubgraphIB(*(sizes or (3, 2)), **{"width": 16, "depth": 2, "latent": 4, **options})


@pytest.fixture(scope="module")
def trained():
    fit(pair := small(), GRAPHS, beta={"subgraph": 0.05}, epochs=50, batch_size=30, learning_rate=0.01)
    return pair


def test_it_finds_the_edge_that_decides_under_hard_draws(trained):
    positive = NEW[1::2]
    assert roc_auc_score(torch.cat([g.truth for g in positive]), trained.edge_probabilities(positive)) > 0.95
    assert (trained.predict(NEW, 1).argmax(1) == torch.arange(30) % 2).float().mean() > 0.9
    bounds = trained.bounds(NEW)
    assert 0.4 < bounds.relevance.value < math.log(2) < bounds.rate.value
    assert bounds.rate.value == pytest.approx(trained.rates(NEW).mean().item(), rel=0.1)
    assert ib.diagnose(trained, NEW).warnings == []


@pytest.mark.parametrize("coins", ["edges", "nodes"])
@pytest.mark.parametrize("own", [False, True])
def test_a_graphs_results_do_not_depend_on_its_batch(coins, own):
    pair = ib.SubgraphIB(3, 2, coins=coins, network=GAT(3, 4, 2) if own else None)
    graphs = [*NEW[:3], *ODD]
    fit(pair, graphs, epochs=2)
    calls = (
        "predict",
        "encode",
        "rates",
        "novelty",
        "edge_probabilities",
        "node_probabilities",
        "contributions",
    )
    for call in (*(getattr(pair, name) for name in calls), lambda data: pair.posterior(data).mean):
        torch.testing.assert_close(call(graphs), torch.cat([call(g) for g in graphs]), atol=2e-3, rtol=1e-3)


def test_both_directions_share_a_variable_and_results_follow_the_edges_order(trained):
    graph = NEW[1].clone()
    probabilities = trained.edge_probabilities(graph)
    graph.edge_index = graph.edge_index[:, order := torch.randperm(graph.num_edges)].flip(0)
    torch.testing.assert_close(trained.edge_probabilities(graph), probabilities[order])
    drawn = ib.to_arviz(trained, graph, 50)["posterior"]["kept"].values[0]
    edges = graph.edge_index.T.tolist()
    assert (drawn == drawn[:, [edges.index([b, a]) for a, b in edges]]).all()
    assert set(drawn.ravel()) == {0, 1}


@pytest.mark.parametrize("coins", ["edges", "nodes"])
@pytest.mark.parametrize("network", [None, GCN(3, 4, 2), GAT(3, 4, 2)], ids=["ours", "GCN", "GAT"])
def test_the_code_is_that_of_the_subgraph_alone(coins, network):
    pair, graph = ib.SubgraphIB(3, 2, coins=coins, network=network).eval(), NEW[1]

    def code(data, kept):
        with torch.no_grad(), Fixed({"kept": kept.float()}):
            return pyro.poutine.trace(pair.guide).get_trace(data).nodes["z"]["fn"].mean

    # The first three nodes of the chain, with their two bonds.
    count, total = (2, graph.num_edges // 2) if coins == "edges" else (3, graph.num_nodes)
    part = Data(graph.x[:3], graph.edge_index[:, (graph.edge_index < 3).all(0)])
    torch.testing.assert_close(code(graph, torch.arange(total) < count), code(part, torch.ones(count)))
    torch.testing.assert_close(code(graph, torch.zeros(total)), code(part, torch.zeros(count)))


def test_the_rate_of_the_mask_is_its_exact_kl(trained):
    graph = marked_graphs(1, 3)[0]
    q = trained.edge_probabilities(graph)[graph.edge_index[0] < graph.edge_index[1]].double()
    kl = 0.0
    for kept in map(torch.tensor, itertools.product([False, True], repeat=len(q))):
        posterior, prior = q.where(kept, 1 - q).prod(), torch.where(kept, 0.7, 0.3).prod()
        kl += posterior * (posterior / prior).log()
    found = ib.BetaELBO().terms(trained.model, trained.guide, Batch.from_data_list([graph] * 3))
    assert found.rates["subgraph"].item() == pytest.approx(kl.item(), rel=1e-4)


def test_at_beta_one_it_is_pyros_elbo_for_each_graph(trained):
    batch = Batch.from_data_list(NEW[:4])
    ours = ib.BetaELBO(1.0, 150).loss(trained.model, trained.guide, batch)
    theirs = Trace_ELBO(150, 1, vectorize_particles=True).loss(trained.model, trained.guide, batch)
    assert 4 * ours == pytest.approx(theirs, rel=0.05)


def test_a_weight_of_two_counts_a_graph_twice():
    def rate(graphs, **options):
        return fit(small(depth=1), graphs, epochs=1, learning_rate=1e-9, **options)["rate_subgraph"][0]

    # Equal nodes get equal probabilities, so a graph's rate follows its size in any batch.
    rings = [
        Data(torch.ones(n, 3), torch.stack([torch.arange(n), torch.arange(n).roll(1)]), y=n % 2)
        for n in (3, 8)
    ]
    assert rate(rings, sample_weight=[2, 1]) == pytest.approx(rate([rings[0], *rings]), rel=0.01)


def test_a_list_a_dataset_and_a_loader_are_read_alike(trained):
    dataset = InMemoryDataset()
    dataset._data, dataset.slices = dataset.collate(NEW)
    for data in (
        dataset,
        tuple(NEW),
        Subset(NEW + GRAPHS, range(30)),
        DataLoader(NEW + GRAPHS, 7, sampler=SubsetRandomSampler(range(30))),
        DataLoader(NEW, 7),
        DataLoader(NEW, 7, True),
        Batch.from_data_list(NEW),
    ):
        torch.testing.assert_close(trained.predict(data, 2), trained.predict(NEW, 2))
    assert fit(small(), dataset, epochs=2).equals(fit(small(), NEW, epochs=2))
    history = fit(small(), DataLoader(NEW, 8, True), epochs=2, validation=DataLoader(GRAPHS[:9], 4))
    assert history["val_loss"].notna().all()


def test_draws_of_many_batches_are_laid_end_to_end(trained):
    found = ib.to_arviz(trained, NEW, 100, batch_size=7)
    kept, data = found["posterior"]["kept"].mean(["chain", "draw"]).values, found["constant_data"]
    np.testing.assert_allclose(kept, trained.edge_probabilities(NEW), atol=0.2)
    assert found["prior"]["kept"].values.mean() == pytest.approx(0.7, abs=0.02)
    assert data["edge_graph"].values.tolist() == [n for n, g in enumerate(NEW) for _ in range(g.num_edges)]
    assert data["edge_source"].values.tolist() == torch.cat([g.edge_index[0] for g in NEW]).tolist()
    assert found["posterior"]["node_kept"].shape == (1, 100, sum(g.num_nodes for g in NEW))
    assert ib.to_arviz([trained, trained], NEW[:3], 4)["posterior"]["probability"].shape == (2, 4, 3, 2)


def test_regression_counts_and_labels_may_have_gaps():
    sized = [g.clone().update({"y": torch.tensor(10.0 * g.num_nodes)}) for g in GRAPHS]
    fit(pair := small(3, None), sized, epochs=25, batch_size=30, learning_rate=0.01)
    assert np.corrcoef(pair.predict(NEW), [g.num_nodes for g in NEW])[0, 1] > 0.85
    flags = [[math.nan if n % 3 == 0 else float(g.y), 1.0 - g.y] for n, g in enumerate(GRAPHS)]
    both = [g.clone().update({"y": torch.tensor([each])}) for g, each in zip(GRAPHS, flags, strict=True)]
    fit(pair := small(multilabel=True), both, epochs=25, batch_size=30, learning_rate=0.01)
    assert roc_auc_score(np.arange(30) % 2, pair.predict(NEW)[:, 0]) > 0.9


def test_edge_features_and_weights_are_read():
    graph, pair = marked_graphs(1, edge_features=True)[0], small(3, 2, 2)
    for name, values in (("edge_attr", graph.edge_attr + 1), ("edge_weight", torch.rand(graph.num_edges))):
        assert not pair.encode(graph.clone().update({name: values})).allclose(pair.encode(graph))
    assert fit(pair, ODD[:2], epochs=1)["loss"].notna().all()
    with pytest.warns(UserWarning, match="edge_attr has no effect"):
        small().predict(graph)


def test_a_users_network_learns_and_is_saved(tmp_path):
    pair = ib.SubgraphIB(3, 2, network=GCN(3, 16, 2))
    fit(pair, GRAPHS, epochs=30, batch_size=30, learning_rate=0.02)
    assert (pair.predict(NEW, 4).argmax(1) == torch.arange(30) % 2).float().mean() > 0.85
    ib.save(pair, tmp_path)
    assert_same_state(ib.load(tmp_path, network=GCN(3, 16, 2)), snapshot(pair))


def test_pygs_fidelity_applies(trained):
    explainer = trained.as_explainer(threshold_config={"threshold_type": "topk_hard", "value": 2})
    for graph in NEW[1:9:2]:
        explanation = explainer(graph.x, graph.edge_index)
        assert explanation.edge_mask.bool().equal(graph.truth)
        assert fidelity(explainer, explanation) == (1, 0)  # Needed, and enough.
    batch = Batch.from_data_list(NEW)
    found = trained.as_explainer()(batch.x, batch.edge_index, batch=batch.batch)
    torch.testing.assert_close(found.edge_mask, trained.edge_probabilities(NEW))


def test_the_plot_shades_each_edge_by_its_probability(trained):
    lines = ib.plots.plot_subgraph(trained, NEW[1]).collections[0]
    np.testing.assert_allclose(lines.get_array(), trained.edge_probabilities(NEW[1]))
    for graph in ODD:
        assert np.isfinite(ib.plots.plot_subgraph(trained, graph).collections[1].get_offsets()).all()


@pytest.mark.covers("plots.plot_subgraph:contributions_to")
def test_the_plot_shows_signed_contributions(trained):
    dots = ib.plots.plot_subgraph(trained, NEW[1], contributions_to=1).collections[1]
    np.testing.assert_allclose(dots.get_array(), trained.contributions(NEW[1])[:, 1])
    assert dots.norm(0) == 0.5


def targeted(graphs, y):
    return [graph.clone().update({"y": each}) for graph, each in zip(graphs, y, strict=True)]


@pytest.mark.covers("SubgraphIB.contributions:draws", "SubgraphIB.contributions:seed")
@pytest.mark.parametrize(
    ("options", "y"),
    [
        ({"num_classes": 3}, torch.arange(9) % 3),
        ({"num_classes": 2, "multilabel": True, "pooling": "both"}, torch.eye(9)[:, :2]),
        ({"coins": "nodes", "alpha": 0.2}, 100 + torch.arange(9.0)),
        ({"outputs": 2, "pooling": "sum"}, torch.arange(18.0).view(9, 2)),
        ({"num_classes": 2, "network": GCN(3, 4, 2)}, torch.arange(9) % 2),
    ],
)
def test_contributions_add_up_to_the_prediction_less_the_baseline(options, y):
    graphs = targeted([*NEW[:6], *ODD], y)
    fit(pair := ib.SubgraphIB(3, **options), graphs, epochs=8, learning_rate=0.03)
    for draws, seed in ((1, 0), (5, 3)):
        shares = pair.contributions(graphs, draws, seed=seed).split([graph.num_nodes for graph in graphs])
        totals = torch.stack([each.sum(0) for each in shares]) + pair.baseline()
        torch.testing.assert_close(totals, pair.predict(graphs, draws, seed=seed), atol=1e-4, rtol=1e-5)


def test_a_dropped_node_contributes_nothing(trained):
    graph = NEW[0]
    with Fixed({"kept": (torch.arange(graph.num_edges // 2) < 2).float()}):
        shares = trained.contributions(graph, 1)
    assert shares[:3].any()
    assert not shares[3:].any()


def test_contributions_have_the_signs_of_a_known_sum():
    terms = torch.tensor([0.0, 2.0, -1.0])
    chain = NEW[0].edge_index[:, (NEW[0].edge_index < 4).all(0)]
    kinds = torch.randint(3, (150, 4), generator=torch.Generator().manual_seed(0))
    graphs = [Data(torch.eye(3)[each], chain, y=terms[each].sum()) for each in kinds]
    fit(pair := small(3, None), graphs, epochs=30, batch_size=50, learning_rate=0.02)
    shares = pair.contributions(graphs)
    neutral, raising, lowering = (shares[kinds.flatten() == kind].mean() for kind in range(3))
    assert raising > 0 > lowering
    assert raising > neutral > lowering


@pytest.mark.parametrize("offset", [0, 300])
def test_the_baseline_starts_at_the_intercept_of_a_sum_over_nodes(offset):
    graphs = [Data(torch.ones(n, 3), NO_EDGES, y=offset + 2.0 * n) for n in [*range(1, 11)] * 10]
    fit(pair := small(3, None), graphs, epochs=1, learning_rate=1e-9)
    assert pair.baseline().item() == pytest.approx(offset, abs=2.5)  # The targets' mean is 11 above it.


def test_a_posterior_that_keeps_everything_is_a_warning(trained):
    pair = copy.deepcopy(trained)
    with torch.no_grad():
        pair.guide.gate.second.bias += 20
    (finding,) = pair.findings(*pair.prepare(NEW))
    assert finding.value == 1
    assert "keeps nearly everything" in finding.advice


@pytest.mark.covers("SubgraphIB.as_module:draws", "SubgraphIB.as_module:seed")
def test_the_module_is_predict_with_the_gradient_of_finite_differences(trained):
    pair, batch = copy.deepcopy(trained).double(), Batch.from_data_list(NEW[:3])
    module = pair.as_module(3, seed=1)
    torch.testing.assert_close(module(NEW[:3]).exp(), pair.predict(batch, 3, seed=1))

    def output(x):
        return module(x, batch.edge_index, batch=batch.batch)[:, 1].sum()

    x = batch.x.double() + 0.1 * torch.rand(batch.x.shape)  # Equal nodes would tie for the maximum.
    step = 1e-7 * torch.randn_like(x)
    (gradient,) = torch.autograd.grad(output(x.requires_grad_()), x)
    assert gradient.any()
    torch.testing.assert_close((gradient * step).sum(), output(x + step) - output(x), atol=0, rtol=1e-3)


@pytest.mark.covers("SubgraphIB.bounds:y")
def test_bounds_takes_targets_apart_from_the_graphs(trained):
    y = torch.arange(30) % 2
    assert trained.bounds(NEW, y, 4).relevance.value == trained.bounds(NEW, draws=4).relevance.value
    assert trained.bounds(NEW, 1 - y, 4).relevance.value < trained.bounds(NEW, y, 4).relevance.value


@pytest.mark.covers("SubgraphIB.bounds:groups", "SubgraphIB.bounds:ordered")
def test_the_error_of_a_bound_counts_groups_or_blocks(trained):
    alike = [graph.clone() for graph in NEW[:10] for _ in range(20)]
    for graph in alike:  # Exact copies would count as one without being told.
        graph.x = graph.x + 0.01 * torch.randn_like(graph.x)
    by_graph, by_group, by_block = (
        trained.bounds(alike, draws=64, **options).rate.standard_error
        for options in ({"ordered": False}, {"groups": torch.arange(200) // 20}, {"ordered": True})
    )
    assert by_group > 3 * by_graph
    assert by_block > 1.5 * by_graph


def test_a_regression_starts_at_what_each_kind_of_node_adds():
    effects, graphs = torch.tensor([0.5, -1.0, 2.0]), marked_graphs(300)
    graphs = [graph.subgraph(torch.arange(2 + place % 3)) for place, graph in enumerate(graphs)]
    for graph in graphs:
        graph.x = torch.eye(3)[torch.randint(3, [graph.num_nodes])]
        graph.y = 1 + (graph.x @ effects).sum()
    pair = small(3, None)
    pair.adapt(*pair.prepare(graphs))
    likelihood = pair.model.likelihood
    added = likelihood(pair.guide.linear(torch.eye(3), torch.ones(3))).mean
    intercept = likelihood(torch.zeros(4)).mean
    torch.testing.assert_close(added - intercept, effects, atol=0.2, rtol=0)
    assert intercept.item() == pytest.approx(1, abs=0.3)


def test_a_bound_costs_the_probability_of_its_side():
    pair, graphs = small(3, None).eval(), targeted(NEW[:4], torch.tensor([0.5, -1.0, 2.0, math.nan]))
    graphs[0].censored, graphs[1].censored = torch.tensor(-1), torch.tensor(1)
    z = torch.randn(4, 4)
    with Fixed({"z": z}), torch.no_grad():
        distortion = ib.BetaELBO().terms(pair.model, pair.guide, graphs).distortion
        normal = pair.model.likelihood(z)
    below, above, exact, _ = map(stats.norm, normal.mean, normal.stddev)
    assert distortion.item() == pytest.approx(
        -(below.logcdf(0.5) + above.logsf(-1) + exact.logpdf(2)) / 3, 1e-4
    )


def test_a_network_with_an_embedding_gets_integers():
    class Atoms(nn.Module):
        def __init__(self):
            super().__init__()
            self.kinds, self.layer = nn.Embedding(3, 4), GCN(4, 4, 1)

        def forward(self, x, edge_index):
            return self.layer(self.kinds(x[:, 0]), edge_index)

    graphs = [graph.clone().update({"x": graph.x.argmax(1, keepdim=True)}) for graph in NEW[:8]]
    for pair in (
        ib.SubgraphIB(1, 2, network=Atoms()),
        ib.SubgraphIB(1, 2, network=GCN(1, 4, 1)),
        small(1, 2),
    ):
        fit(pair, graphs, epochs=1)
        assert pair.predict(graphs, 2).shape == (8, 2)


def test_a_featureless_graph_has_the_nodes_that_its_edges_name():
    graphs = [Data(edge_index=graph.edge_index, y=graph.y.view(1)) for graph in NEW[:4]]
    assert len(small(0, 2).node_probabilities(graphs)) == sum(graph.num_nodes for graph in NEW[:4])


def test_wild_cells_and_a_large_offset_do_not_reach_the_network():
    graphs = [graph.clone().update({"x": 1.7e9 + graph.x.double()}) for graph in GRAPHS]
    graphs[0].x[0] = -9999
    fit(pair := small(), graphs, epochs=20, batch_size=30, learning_rate=0.01)
    assert roc_auc_score(np.arange(120) % 2, pair.predict(graphs, 2)[:, 1]) > 0.9


def test_copies_of_a_graph_have_one_hash_whatever_the_order_of_their_nodes():
    graph = NEW[1]
    order = torch.randperm(graph.num_nodes)
    renumbered = Data(graph.x[order], order.argsort()[graph.edge_index].flip(1))
    moved = Data(graph.x.roll(1, 0), graph.edge_index)
    hashes, _ = small().inputs_for([graph, renumbered, moved, *ODD])[0].as_table()
    assert hashes[0] == hashes[1]
    assert len(np.unique(hashes)) == 5


def test_a_fit_resumes_and_is_not_compiled(tmp_path):
    first, second = small(), small()
    fit(first, NEW, epochs=3, batch_size=10)

    def stop(row):
        raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="interrupted"):
        fit(copy.deepcopy(second), NEW, epochs=3, batch_size=10, checkpoint=tmp_path, callback=stop)
    with pytest.warns(UserWarning, match="not compiled"):
        fit(second, NEW, epochs=3, batch_size=10, checkpoint=tmp_path, compile=True)
    assert_same_state(second, snapshot(first))


class Pooling(nn.Module):
    def forward(self, x, edge_index, batch):
        return global_add_pool(x, batch)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: small().predict([]), "no graphs"),
        (lambda: small().predict([NEW[0], Data(torch.ones(2, 4), NO_EDGES)]), r"graph 1: x must have shape"),
        (lambda: small().predict(Data(torch.ones(2, 3), torch.tensor([[0], [2]]))), "numbered 0 to 1"),
        (lambda: fit(small(), [NEW[0], Data(torch.ones(2, 3), NO_EDGES)]), "graph 1 has no y"),
        (lambda: fit(small(), [g.clone().update({"y": g.x[:, 0]}) for g in NEW]), "targets of a whole graph"),
        (
            lambda: small().predict(Data(torch.ones(2, 3), torch.tensor([[0], [1]]), batch=torch.arange(2))),
            "graph by graph",
        ),
        (lambda: small(coins="atoms"), "coins must be"),
        (lambda: ib.SubgraphIB(3, 2, network=Pooling()), "leave its pooling out"),
        (lambda: ib.SubgraphIB(3, 2, network=GCN(4, 4, 1)), "cannot take nodes of 3"),
    ],
)
def test_bad_input_is_named(call, message):
    with one_line_error(message):
        call()
