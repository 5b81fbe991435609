"""What the default GIB learns about neighbours, and the ways in which a graph reaches it."""

import copy

import numpy as np
import pyro
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, GINEConv

import pyro_ib as ib
from benchmarks import graphs
from benchmarks.graphs import changed
from pyro_ib.methods.graph_pair import AtMeans
from pyro_ib.nn.similarity import similarities, unit
from tests.cases import FIXTURES, assert_same_state, communities, fit, one_line_error, snapshot

FORMS = {
    "bernoulli": {},
    "categorical": {"neighbors": "categorical", "heads": 2},
    "two hops": {"hops": 2, "depth": 3},
    "categorical, two hops": {"neighbors": "categorical", "hops": 2},
    "a code on top": {"xib_layers": [1, 2]},
    "a gate with a hidden layer": {"gate_hidden": 4},
    "no code": {"xib_layers": [], "similar": 0},
}


def validated(nodes=60, **parts):
    return communities(nodes, val_mask=torch.arange(nodes) >= 3 * nodes // 4, **parts)


def fitted(data=None, classes=3, epochs=10, **options):
    data = validated() if data is None else data
    pair = ib.GIB(data.num_features, classes, **options)
    fit(pair, data, epochs=epochs)
    return pair


def accuracy(pair, data):
    return (pair.predict(data).argmax(1) == data.y)[data.test_mask].float().mean()


@pytest.fixture(scope="module")
def hidden():
    """Few features tell the class, so that only a learnt state can tell which edges are random."""
    data = graphs.few_telling_features(1000)
    return fitted(data, 5, None), data


def test_the_gate_starts_neutral_and_learns_from_the_labels(hidden):
    pair, data = hidden
    fresh = ib.GIB(200, 5, similar=0)
    assert fresh.edge_probabilities(data).std() < 1e-6
    blind = ib.GIB(200, 5)
    with pytest.warns(UserWarning, match="no better than always giving the majority class"):
        fit(blind, changed(data, y=torch.where(torch.rand(1000) < 0.5, 0, data.y[torch.randperm(1000)])))
    learnt, shuffled = (roc_auc_score(data.planted, -each.edge_probabilities(data)) for each in (pair, blind))
    assert learnt > 0.8 > 0.7 > shuffled


def test_the_posterior_reads_the_state_and_the_draws_before_it(hidden):
    pair, data = copy.deepcopy(hidden[0]), hidden[1]
    with torch.no_grad():
        first, second = (ib.to_arviz(pair, data, 1, seed=seed)["posterior"]["aib_1"] for seed in (0, 1))
        logits = [
            pyro.poutine.trace(
                pyro.condition(
                    pair.guide,
                    {"aib_1": torch.tensor(drawn.values[0, 0]).float(), "xib_1": pair.posterior(data).mean},
                )
            )
            .get_trace(data)
            .nodes["aib_2"]["fn"]
            .logits
            for drawn in (first, second)
        ]
        assert not torch.allclose(*logits, atol=0.1)
        pair.guide.encoder.linear.weight.normal_()
    assert roc_auc_score(data.planted, -pair.edge_probabilities(data)) < 0.7


@pytest.mark.covers("GIB:shift_guard")
def test_the_guard_discounts_a_graph_that_disagrees_with_its_features(hidden):
    pair, data = hidden
    scrambled = changed(data, edge_index=torch.randperm(1000)[data.edge_index])
    assert pair.edge_probabilities(scrambled).mean() < pair.edge_probabilities(data).mean() / 5
    assert accuracy(pair, scrambled) > accuracy(pair, changed(data, edge_index=data.edge_index[:, :0])) - 0.02

    unguarded = ib.GIB(200, 5, shift_guard=False)
    unguarded.load_state_dict(pair.state_dict(), strict=False)
    torch.testing.assert_close(unguarded.predict(data), pair.predict(data), atol=0.02, rtol=0)
    assert unguarded.edge_probabilities(scrambled).mean() > 5 * pair.edge_probabilities(scrambled).mean()


def test_the_guide_that_predicts_is_the_guide_that_was_trained():
    pair, data = fitted(dropout=0.0), communities(30, 1, x=torch.randn(30, 4))
    before = snapshot(pair.guide)
    pair.calibrate([pair.prepare(data)])
    assert_same_state(pair.guide, before)

    def logits(training):
        pair.guide.train(training).norms.eval()  # Their running statistics would move.
        with AtMeans():
            return pyro.poutine.trace(pair.guide).get_trace(data).nodes["aib_2"]["fn"].logits

    torch.testing.assert_close(logits(True), logits(False))


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [None, 0.5])
def test_a_budget_is_held_on_the_rate_without_dropout(dropout):
    data = communities(200, 1, x=torch.randn(200, 64))
    pair = ib.GIB(64, 3, max_rate=4.0, dropout=dropout)
    history = fit(pair, data)
    assert history["rate_without_dropout"].tail(20).mean() == pytest.approx(4.0, rel=0.05)
    assert pair.bounds(data).rate.value == pytest.approx(4.0, rel=0.05)


def contrasting(nodes=400):
    """A node's class is whether its one feature is above the mean of its neighbours'."""
    stream = torch.Generator().manual_seed(0)
    x, source = torch.randn(nodes, 1, generator=stream), torch.randint(nodes, (2, nodes), generator=stream)
    edges = torch.stack([source.ravel(), torch.arange(nodes).repeat(2)])
    return Data(x, edges, y=(x > x[source].mean(0))[:, 0].long(), **graphs.split(nodes, 0.5, 0.2))


@pytest.mark.covers("GIB:hidden")
def test_the_decoder_contrasts_a_node_with_its_neighbours_and_diagnose_says_when_it_loses():
    data = contrasting()
    own_weights, mixture = (fitted(data, 2, None, **options) for options in ({}, {"hidden": 0}))
    assert accuracy(own_weights, data) > 0.9 > 0.85 > accuracy(mixture, data)
    data.val_mask = data.val_mask | data.test_mask
    table = ib.diagnose(mixture, data).table
    assert table.loc["plain graph network", "value"] > 0.05
    assert table.loc[["plain graph network", "features alone"], "advice"].isna().tolist() == [False, True]


def test_with_few_labels_for_each_feature_the_prior_holds_the_departure():
    narrow = validated(300)
    wide = changed(narrow, x=torch.cat([narrow.x, torch.randn(300, 600)], 1))
    few, many = (fitted(data, epochs=15).model.departure.weight.abs().mean() for data in (wide, narrow))
    assert few < many / 5


@pytest.mark.parametrize("loaded", [False, True])
def test_without_validation_nodes_a_rehearsal_calibrates(loaded, monkeypatch):
    data = graphs.unlike_neighbours(500)
    del data.val_mask

    def log_loss():
        fit(pair := ib.GIB(64, 5), DataLoader([data]) if loaded else data, epochs=25)
        return nn.functional.nll_loss(pair.predict(data).log()[data.test_mask], data.y[data.test_mask])

    rehearsed = log_loss()
    monkeypatch.setattr(ib.GIB, "rehearsal", ib.Pair.rehearsal)
    assert rehearsed < log_loss() - 0.05


def test_a_loaders_val_mask_validates():
    assert "val_log_loss" in fit(ib.GIB(4, 3), DataLoader([validated(), validated(30)]), epochs=2)


@pytest.mark.covers(
    "GIB.bounds:groups", "GIB.bounds:ordered", "GIB.paper().bounds:groups", "GIB.paper().bounds:ordered"
)
def test_the_relevance_on_training_nodes_is_marked_and_nodes_have_no_groups():
    pair, data = fitted(epochs=2), validated()
    kinds = [pair.bounds(data, mask, 2).relevance.kind for mask in (data.train_mask, data.val_mask)]
    assert kinds == ["in-sample", "lower bound"]
    for options in ({"groups": data.y}, {"ordered": True}):
        with one_line_error("apply to rows"):
            pair.bounds(data, **options)


def test_probabilities_are_calibrated_on_validation_nodes(hidden):
    pair, data = hidden
    confidence, guess = pair.predict(data)[data.test_mask].max(1)
    assert confidence.mean().item() == pytest.approx(
        (guess == data.y[data.test_mask]).float().mean().item(), abs=0.03
    )
    raw = copy.deepcopy(pair)
    raw.model.temperatures.zero_()
    assert pair.scores(*pair.held_out(data))["log_loss"] < raw.scores(*raw.held_out(data))["log_loss"]


def test_nothing_that_is_saved_grows_with_the_training_graph():
    small, large = (snapshot(fitted(validated(nodes), epochs=1)) for nodes in (60, 300))
    assert {name: each.shape for name, each in small.items()} == {
        name: each.shape for name, each in large.items()
    }


def test_similarity_leaves_the_other_end_out_of_each_neighbourhood():
    graph, rows = ib.GIB(4, 3).prepare(communities(21))[0], unit(torch.randn(21, 5) + 1)
    hop = graph.hops[0]
    weights = hop.weight * torch.rand(len(hop))
    matrix = torch.zeros(21, 21).index_put_((hop.row, hop.column), weights)
    matrix = (matrix + matrix.T) / 2
    found = similarities(rows, graph.hops, matrix[hop.row, hop.column])[0]
    for place, (v, u) in enumerate(zip(hop.row, hop.column, strict=True)):
        own, other = (unit(rows[a] + matrix[a] @ rows - matrix[a, b] * rows[b]) for a, b in ((v, u), (u, v)))
        expected = [rows[v] @ rows[u], (own @ rows[u] + other @ rows[v]) / 2, own @ other]
        torch.testing.assert_close(found[:, place], torch.stack(expected), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("options", FORMS.values(), ids=FORMS)
def test_the_module_is_predict_and_a_weight_of_zero_is_no_edge(options):
    pair, data = fitted(**options).double(), communities(30, 1)
    module, x, weights = pair.as_module().train(), data.x.double(), torch.rand(data.num_edges).double()
    torch.testing.assert_close(module(x, data.edge_index).exp(), pair.predict(data))
    weights[::3] = 0
    found = module(x.clone().requires_grad_(), data.edge_index, weights).exp()
    torch.testing.assert_close(found, pair.predict(changed(data, edge_weight=weights)))
    kept = weights > 0
    torch.testing.assert_close(
        found, pair.predict(Data(x, data.edge_index[:, kept], edge_weight=weights[kept]))
    )
    assert not torch.allclose(found, pair.predict(data))
    assert not pair.edge_probabilities(changed(data, edge_weight=weights))[~kept].any()


@pytest.mark.parametrize("name", ["bernoulli", "categorical"])
@pytest.mark.parametrize("least", [0, 10**9], ids=["kernels", "plain"])
def test_the_modules_gradients_are_those_of_finite_differences(name, least, monkeypatch):
    monkeypatch.setattr("pyro_ib.distributions.kernels.LEAST", least)
    module, data = fitted(**FORMS[name]).double().as_module(), communities(21, 1)
    x, weights = (
        data.x.double().requires_grad_(),
        (0.5 + torch.rand(data.num_edges).double()).requires_grad_(),
    )
    assert torch.autograd.gradcheck(
        lambda a, b: module(a.clone(), data.edge_index, b), (x, weights), fast_mode=True
    )
    absent = weights.detach().index_fill(0, torch.tensor([0]), 0).requires_grad_()
    before = module(x, data.edge_index, absent)[:, 0].sum()
    after = module(x, data.edge_index, absent + 1e-7 * (absent == 0))[:, 0].sum()
    assert torch.autograd.grad(before, absent)[0][0].item() == pytest.approx(
        (after - before).item() / 1e-7, rel=1e-3
    )


@pytest.mark.filterwarnings("ignore:.*torch_geometric.contrib")
def test_pygs_attack_and_explainer_take_the_module():
    from torch_geometric.contrib.nn import PRBCDAttack

    pair, data = fitted(epochs=None), communities()
    attack = PRBCDAttack(pair.as_module(), 1000, 15, 10, log=False, lr=30)
    edges = attack.attack(data.x, data.edge_index, data.y, 12, torch.tensor([0]))[0]
    assert pair.predict(changed(data, edge_index=edges))[0, 0] < pair.predict(data)[0, 0]
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "log_probs"}
    explainer = Explainer(pair.as_module(), GNNExplainer(5), "model", config, "attributes", "object")
    found = explainer(data.x, data.edge_index, index=0)
    assert min(found.edge_mask.std(), found.node_mask.std()) > 0
    masked = explainer.get_masked_prediction(data.x, data.edge_index, edge_mask=found.edge_mask)
    torch.testing.assert_close(masked.exp(), pair.predict(changed(data, edge_weight=found.edge_mask)))


def test_weights_have_no_unit_and_an_edges_features_say_whether_to_trust_it():
    weights = torch.rand(validated().num_edges)
    first, second = (fitted(validated(edge_weight=scale * weights)) for scale in (1, 1024))
    torch.testing.assert_close(
        *(p.predict(validated(edge_weight=s * weights)) for p, s in ((first, 1), (second, 1024)))
    )

    data = graphs.few_telling_features(500)  # Without its edges' features, 0.9 is out of reach.
    data.edge_attr = 100 + 5 * torch.stack([data.planted, torch.rand(data.num_edges) < 0.5], 1).float()
    assert roc_auc_score(data.planted, -fitted(data, 5, 50, edge_features=2).edge_probabilities(data)) > 0.92


def test_links_are_scored_as_edges_would_be(hidden):
    pair, data = hidden
    torch.testing.assert_close(pair.link_probabilities(data, data.edge_index), pair.edge_probabilities(data))
    pairs = torch.randint(1000, (2, 3000))
    probabilities = pair.link_probabilities(data, pairs.numpy())
    assert roc_auc_score(data.y[pairs[0]] == data.y[pairs[1]], probabilities) > 0.9
    torch.testing.assert_close(pair.link_probabilities(data, pairs[:, :5]), probabilities[:5])
    with one_line_error("pairs.*numbered 0 to 999"):
        pair.link_probabilities(data, [[0], [1000]])


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 30])
@pytest.mark.parametrize("kind", ["one number", "two numbers", "labels"])
def test_regression_and_several_labels(kind, batch_size, tmp_path):
    data = validated(120)
    y, options = {
        "one number": (1e4 + 500.0 * data.y, {}),
        "two numbers": (torch.stack([1.0 * data.y, -3.0 * (data.y == 1)], 1), {"outputs": 2}),
        "labels": (torch.stack([data.y > 0, data.y < 2], 1).float(), {"num_classes": 2, "multilabel": True}),
    }[kind]
    data.y = y.where(torch.rand(y.shape) < 0.8, torch.nan)
    pair = ib.GIB(4, **options)
    fit(pair, data, batch_size=batch_size, epochs=batch_size and 50)
    assert ((pair.predict(data) - y).square().mean(0) < 0.1 * y.var(0)).all()
    assert pair.bounds(data, data.val_mask, draws=4).relevance.value > 0.2
    assert ib.to_arviz(pair, data, 2)["predictions"]["y"].shape[2:] == y.shape
    assert "calibration" in ib.diagnose(pair, data).table.index
    ib.save(pair, tmp_path)
    assert torch.equal(ib.load(tmp_path).predict(data), pair.predict(data))
    found = pair.as_module()(data.x, data.edge_index)
    torch.testing.assert_close(found.exp() if kind == "labels" else found, pair.predict(data))


def test_the_epoch_is_chosen_by_a_figure_that_moves_while_one_class_is_predicted():
    data = validated(300)
    data.y = ((data.y == 0) & (torch.arange(300) % 4 == 0)).long()
    pair = ib.GIB(4, 2)
    with pytest.warns(UserWarning, match="majority class.*class_weight"):
        history = fit(pair, data)
    assert history.attrs["kept_epoch"] == history["val_log_loss"].idxmin() + 1
    assert roc_auc_score(data.y, pair.predict(data)[:, 1]) > 0.8


@pytest.mark.parametrize("build", [ib.GIB, ib.GIB.paper], ids=["ours", "paper"])
def test_a_validation_loader_scores_validation_nodes(build):
    data = validated()
    data.y[45:] = (data.y[45:] + 1) % 3
    unscored = changed(data, val_mask=torch.zeros(60, dtype=torch.bool))
    direct, loaded = (
        fit(build(4, 3), data, epochs=10, validation=each).iloc[-1]
        for each in (data, DataLoader([unscored, data]))
    )
    assert loaded["val_error"] == pytest.approx(direct["val_error"])
    assert loaded["val_log_loss"] == pytest.approx(direct["val_log_loss"], rel=1e-3)


def test_only_a_batchs_seed_nodes_are_trained_on():
    data, pairs = communities(), [ib.GIB(4, 3), ib.GIB(4, 3)]
    batches = changed(data, batch_size=12), changed(data, train_mask=torch.arange(60) < 12)
    for pair, batch in zip(pairs, batches, strict=True):
        fit(pair, torch.utils.data.DataLoader([batch], None), epochs=3)
    assert_same_state(pairs[0], snapshot(pairs[1]))


@pytest.mark.parametrize("features", [4, 0])
def test_a_graphs_result_does_not_depend_on_its_batch(features):
    parts = [
        communities(nodes, seed, **({} if features else {"x": None}))
        for seed, nodes in enumerate((30, 21, 45))
    ]
    for part in parts:
        part.num_nodes = len(part.y)
    batch, gib, dgi = Batch.from_data_list(parts), ib.GIB(features, 3), ib.DGI(features, 8)
    for pair, call in ((gib, gib.predict), (gib, gib.edge_probabilities), (dgi, dgi.encode)):
        fit(pair, batch, epochs=5)
        torch.testing.assert_close(call(batch), torch.cat([call(part) for part in parts]))
    for pair in (gib, ib.load(FIXTURES / "format-1-gib"))[: 1 + bool(features)]:
        hop = pair.prepare(changed(batch, y=None))[0].hops[0]
        assert torch.equal(batch.batch[hop.row], batch.batch[hop.column])


def test_dgis_weighted_layer_is_pygs():
    data, pair, peer = communities(), ib.DGI(4, 6), GCNConv(4, 6)
    data.edge_weight = torch.rand(data.num_edges) * (torch.rand(data.num_edges) < 0.8)
    peer.lin.weight.data = pair.guide.encoder.linear.weight.data.T
    expected = pair.guide.encoder.activation(peer(data.x, data.edge_index, data.edge_weight))
    torch.testing.assert_close(pair.encode(data), expected)
    torch.testing.assert_close(
        ib.DGI(4, encoder=peer).encode(data), peer(data.x, data.edge_index, data.edge_weight)
    )


@pytest.mark.parametrize(
    "encoder", [None, GATConv(4, 8, edge_dim=2), GINEConv(nn.Linear(4, 8), edge_dim=2)], ids=str
)
def test_dgi_reads_edge_features_whole_and_in_minibatches(encoder):
    data, pair = communities(), ib.DGI(4, 8, edge_features=2, encoder=encoder)
    data.edge_attr = torch.randn(data.num_edges, 2)
    fit(pair, data, epochs=2, batch_size=20)
    assert not torch.allclose(pair.encode(data), pair.encode(changed(data, edge_attr=data.edge_attr.flip(0))))
    torch.testing.assert_close(pair.encode(data, batch_size=16), pair.encode(data))


def test_what_is_not_read_or_cannot_be_is_named():
    data = communities()
    ones = torch.ones(data.num_edges)
    for pair, name in [
        (ib.GIB(4, 3), "edge_attr"),
        (ib.DGI(4, 4), "edge_attr"),
        (ib.GIB.paper(4, 3), "edge_weight"),
        (ib.DGI(4, encoder=GATConv(4, 4)), "edge_weight"),
    ]:
        with pytest.warns(UserWarning, match=f"{name} has no effect"):
            pair.encode(changed(data, **{name: ones}))
    for call, message in [
        (lambda: ib.DGI(4, encoder=GINEConv(nn.Linear(4, 8), edge_dim=2)), "edge_attr, give edge_features="),
        (lambda: ib.GIB(4, 3, edge_features=2).predict(data), "no edge_attr"),
        (lambda: ib.GIB(4, 3).predict(changed(data, edge_weight=-ones)), "not negative"),
        (lambda: ib.GIB(4, 3).predict(changed(data, edge_weight=np.ones(3))), "one for each edge"),
    ]:
        with one_line_error(message):
            call()
    with one_line_error("labelled_type=.*edge_types=", TypeError):
        fit(ib.GIB(4, 3), HeteroData())
