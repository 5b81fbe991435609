import copy
import itertools
import math

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import TraceMeanField_ELBO
from sklearn.metrics import roc_auc_score
from torch_geometric.data import Data

import pyro_ib as ib
from benchmarks.graphs import unlike_neighbours
from pyro_ib.core.sites import traced
from tests.cases import assert_same_state, communities, fit, one_line_error, snapshot

BUILDS = {
    "bern": lambda features=4, **options: ib.GIB(features, 3, **options),
    "cat": lambda features=4, **options: ib.GIB(features, 3, "categorical", **options),
    "paper-bern": lambda features=4, **options: ib.GIB.paper(
        features, 3, "bernoulli", components=3, **options
    ),
    "paper-cat": lambda features=4, **options: ib.GIB.paper(features, 3, components=3, **options),
}
every_form = pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
our_forms = pytest.mark.parametrize("build", list(BUILDS.values())[:2], ids=list(BUILDS)[:2])


def accuracy(pair, data):
    return (pair.predict(data).argmax(-1) == data.y)[~data.train_mask].float().mean()


@every_form
def test_it_learns_and_carries_over_to_a_new_graph(build):
    pair = build()
    history = fit(pair, communities(), epochs=60)
    assert {"rate_aib", "rate_xib", "beta_aib", "beta_xib"} <= set(history)
    assert accuracy(pair, communities(90, seed=1)) > 0.9


@every_form
def test_relabelling_nodes_and_reordering_edges_changes_nothing(build):
    pair, data = build(), communities()
    fit(pair, data, epochs=5)
    order, shuffle = torch.randperm(60), torch.randperm(data.num_edges)
    moved = Data(x=data.x[order], edge_index=order.argsort()[data.edge_index[:, shuffle]])
    torch.testing.assert_close(pair.predict(moved), pair.predict(data)[order])
    torch.testing.assert_close(pair.edge_probabilities(moved), pair.edge_probabilities(data)[shuffle])


@every_form
def test_test_labels_are_never_read(build):
    data, first, second = communities(val_mask=torch.arange(60) // 10 == 3), build(), build()
    poisoned = data.clone()
    poisoned.y[40:] = 99
    assert fit(first, data, epochs=6).equals(fit(second, poisoned, epochs=6))
    assert_same_state(second, snapshot(first))


@every_form
@pytest.mark.parametrize("edges", [[[], []], [[0, 0, 1, 2, 2, 5], [1, 1, 1, 0, 3, 5]]], ids=["none", "odd"])
def test_directed_repeated_and_missing_edges_train(build, edges):
    data, pair = communities(edge_index=torch.tensor(edges, dtype=torch.long)), build()
    data.y[::4] = -1
    assert np.isfinite(fit(pair, data, epochs=3)["loss"]).all()
    assert pair.edge_probabilities(data).shape == (len(edges[0]),)
    torch.testing.assert_close(pair.predict(data).sum(-1), torch.ones(60))


def test_messages_follow_the_direction_of_an_edge_once():
    pair, x = ib.GIB.paper(4, 3), torch.randn(2, 4)

    def predicted(x, edges=((0,), (1,))):
        return pair.predict(Data(x=x, edge_index=torch.tensor(edges)))

    torch.testing.assert_close(predicted(x, ((0, 0, 1), (1, 1, 1))), predicted(x))
    pair = ib.GIB.paper(4, 3, hops=1)
    torch.testing.assert_close(predicted(x * torch.tensor([[1], [9]]))[0], predicted(x)[0])
    assert not torch.allclose(predicted(x * torch.tensor([[9], [1]]))[1], predicted(x)[1])


@pytest.mark.parametrize("draws", [None, 2])
@every_form
def test_the_module_is_predict_with_a_gradient(build, draws):
    pair, data = build(), communities(21)
    x = data.x.clone().requires_grad_()
    found = pair.as_module(draws, seed=3)(x, data.edge_index)
    torch.testing.assert_close(found.exp(), pair.predict(data, draws, seed=3))
    assert torch.autograd.grad(found[0, 0], x)[0].any()


def test_the_papers_module_refuses_edge_weights():
    data = communities(21)
    with one_line_error("reads no edge weights"):
        ib.GIB.paper(4, 3).as_module()(data.x, data.edge_index, torch.ones(data.num_edges))


def test_a_graph_without_features_is_learnt_from_its_edges():
    data, pair = communities(x=None), ib.GIB(0, 3)
    fit(pair, data, epochs=60)
    assert accuracy(pair, data) > 0.9


@our_forms
def test_edges_planted_between_classes_are_doubted(build):
    data, pair = communities(), build()
    sound, source = data.num_edges, torch.arange(30, 60)
    data.edge_index = torch.cat([data.edge_index, torch.stack([source, source - 10])], 1)
    fit(pair, data, epochs=30)
    probabilities, table = pair.edge_probabilities(data), pair.doubted_edges(data, 10)
    assert roc_auc_score(torch.arange(data.num_edges) < sound, probabilities) > 0.95
    assert table.index.tolist() == probabilities.argsort(stable=True)[:10].tolist()
    assert table[["source", "target"]].to_numpy().T.tolist() == data.edge_index[:, table.index].tolist()


def test_similarity_of_neighbours_is_learnt_and_not_assumed():
    data, pair = unlike_neighbours(1000), ib.GIB(64, 5)
    fit(pair, data, epochs=60)
    assert accuracy(pair, data) > 0.6


@our_forms
def test_the_model_sees_features_only_through_the_draws(build):
    pair, data = build(similar=0).eval(), communities(y=None)
    draws = pyro.poutine.trace(pair.guide).get_trace(data)
    runs = [
        pyro.poutine.trace(pyro.poutine.replay(pair.model, draws)).get_trace(graph).nodes["y"]["fn"].logits
        for graph in (data, communities(y=None, x=torch.randn(60, 4)))
    ]
    assert torch.equal(*runs)
    assert all(torch.equal(z := draws.nodes[name]["value"], z.round()) for name in ("aib_1", "aib_2"))


@our_forms
def test_rates_are_per_node_and_match_pyros_elbo(build):
    pair, data = build(hops=2, heads=2).eval(), communities(train_mask=None)
    pyro.set_rng_seed(1)
    ours = ib.BetaELBO(1.0, max_plate_nesting=1).loss(pair.model, pair.guide, data)
    pyro.set_rng_seed(1)
    with pyro.validation_enabled(False):
        assert 60 * ours == pytest.approx(TraceMeanField_ELBO().loss(pair.model, pair.guide, data), rel=1e-4)


@pytest.mark.parametrize("neighbors", ["categorical", "bernoulli"])
def test_the_papers_rates_have_the_authors_reductions(neighbors):
    pair, data = ib.GIB.paper(4, 3, neighbors).eval(), communities()
    pyro.set_rng_seed(1)
    rates = ib.BetaELBO(max_plate_nesting=1).terms(pair.model, pair.guide, data).rates
    pyro.set_rng_seed(1)
    model, guide = traced(pair.model, pair.guide, data)
    aib = xib = 0
    for name, site in guide.items():
        q, z = site["fn"], site["value"]
        if name.startswith("xib"):
            xib += (q.log_prob(z) - model[name]["fn"].log_prob(z)).mean() / 8
        elif neighbors == "categorical":
            aib += (q.probs * (q.probs * q.sets.row.bincount()[q.sets.row]).log()).sum() / 2
        else:
            aib += (math.log(2) - torch.distributions.Bernoulli(q.probs).entropy()).sum(0).mean() / 2
    torch.testing.assert_close(rates, {"aib": aib, "xib": xib})


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, "upper bound"),
        ({"depth": 3, "xib_layers": [1, 2], "aib_layers": [3]}, "upper bound"),
        ({"depth": 1, "aib_layers": []}, "upper bound"),
        ({"aib_layers": [1]}, "penalty"),
        ({"aib_layers": []}, "penalty"),
        ({"xib_layers": []}, "penalty"),
        ({"temperature": 0.5}, "penalty"),
    ],
)
def test_the_sum_is_called_a_bound_only_when_it_is_one(options, kind):
    pair, data = ib.GIB(4, 3, **options), communities()
    fit(pair, data, epochs=2)
    found = pair.bounds(data, draws=2)
    assert found.rate.kind == kind
    assert found.rate.value == pytest.approx(found.layers.query("counted")["rate"].sum(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("term", ["aib", "xib"])
@our_forms
def test_a_larger_beta_lowers_its_rate(build, term):
    rates = [fit(build(), communities(), epochs=100, beta={term: b})[f"rate_{term}"].iloc[-1] for b in (0, 1)]
    assert rates[1] < 0.9 * rates[0]


@pytest.mark.slow
@our_forms
def test_both_bounds_hold_on_graphs_few_enough_to_enumerate(build):
    """Two linked nodes, each of either class. The code is a mixture over the neighbour draws."""
    few = {} if build is BUILDS["bern"] else {"draws": 2}
    pair = build(1, similar=0, depth=1, steps=1, latent=1, dropout=0.0, **few).double()
    labels = torch.tensor(list(itertools.product((0, 1), repeat=2)))
    graphs = [Data(x=2.0 * y[:, None] - 1, y=y, edge_index=torch.tensor([[0, 1], [1, 0]])) for y in labels]
    svi = pyro.infer.SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 0.05}), ib.BetaELBO(0.05))
    for graph in graphs * 100:
        svi.step(graph)
    pair.eval()
    axis = torch.linspace(-15, 15, 1201, dtype=torch.float64)
    grid, densities = axis.view(-1, 1, 1, 1), []
    bernoulli = pair.model.plan.sampling.draws is None
    choices = [(0,), (1,)] if bernoulli else [(0, 2), (1, 1), (2, 0)]
    for graph in graphs:
        density = 0
        for first, second in itertools.product(choices, repeat=2):
            drawn = torch.tensor([first + second], dtype=torch.float64)
            with torch.no_grad():
                sites = (
                    pyro.poutine.trace(pyro.condition(pair.guide, {"aib_1": drawn})).get_trace(graph).nodes
                )
                each = sites["xib_1"]["fn"].log_prob(grid).exp()
                density += sites["aib_1"]["fn"].log_prob(drawn).exp() * each[:, 0, None] * each[:, 1]
        densities.append(density * 0.025**2)
    joint = torch.stack(densities) / 4
    assert joint.sum() == pytest.approx(1, abs=1e-3)
    # Labels and features determine each other, so I(D;Z) = I(Y;Z), and the two bounds enclose it.
    exact = torch.xlogy(joint, 4 * joint / joint.sum(0).clamp(min=1e-300)).sum().item() / 2
    found = [pair.bounds(graph, torch.ones(2, dtype=torch.bool), draws=100) for graph in graphs]
    fit_term = np.mean([each.relevance.value - each.relevance.ceiling for each in found])
    assert 0.1 < math.log(2) + fit_term < exact < np.mean([each.rate.value for each in found])


def test_validation_does_not_keep_an_epoch_from_before_a_large_beta_took_effect():
    data, pair = communities(val_mask=torch.arange(60) >= 30), ib.GIB(4, 3)
    history = fit(pair, data, beta={"xib": 30.0}, epochs=100)
    assert history.attrs["kept_epoch"] > 50
    assert pair.bounds(data).layers["rate"]["xib", 1] < history["rate_xib"][4] / 5


def test_sampled_neighbourhoods_in_arviz_follow_the_edge_probabilities():
    pair, data = ib.GIB(4, 3, depth=1), communities()
    exported = ib.to_arviz(pair, data, draws=400)
    lists = exported["constant_data"]
    pairs = zip(lists["source"].values, lists["target"].values, strict=True)
    shares = dict(zip(pairs, exported["posterior"]["aib_1"].values.mean((0, 1, 2)), strict=True))
    found = [shares[tuple(edge)] for edge in data.edge_index.T.tolist()]
    np.testing.assert_allclose(found, pair.edge_probabilities(data), atol=0.1)
    assert exported["decoder_log_likelihood"]["node"].values.tolist() == list(range(30))


def test_the_neighbourhood_plot_shows_each_candidates_probability():
    pair, data = ib.GIB(4, 3), communities()
    probabilities = pair.edge_probabilities(data)[into := data.edge_index[1] == 3]
    expected = {f"{u}\n{p:.2f}" for u, p in zip(data.edge_index[0, into], probabilities, strict=True)}
    assert expected < {text.get_text() for text in ib.plots.plot_neighborhood(pair, data, 3).texts}


def test_a_graph_run_resumes_exactly(tmp_path):
    def stop(row):
        if row["epoch"] == 7:
            raise KeyboardInterrupt

    whole, data = ib.GIB(4, 3), communities(val_mask=torch.arange(60) >= 50)
    broken, resumed = copy.deepcopy(whole), copy.deepcopy(whole)
    fit(whole, data, epochs=12)
    with pytest.warns(UserWarning, match="interrupted"):
        fit(broken, data, epochs=12, checkpoint=tmp_path, callback=stop)
    fit(resumed, data, epochs=12, checkpoint=tmp_path)
    assert_same_state(resumed, snapshot(whole))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"neighbors": "cat"}, "neighbors"),
        ({"alpha": 1}, "alpha"),
        ({"xib_layers": [3]}, "1 to 2"),
        ({"hops": 0}, "hops"),
    ],
)
def test_bad_settings_are_named(options, cause):
    with one_line_error(cause):
        ib.GIB(4, 3, **options)
