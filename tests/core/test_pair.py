"""A user's own model and guide go through every call."""

import copy
import json

import numpy as np
import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro.infer import MCMC, NUTS, SVI
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_ib as ib
from tests.cases import (
    assert_same_state,
    blobs,
    ceb,
    communities,
    fit,
    mean_model,
    one_line_error,
    regression,
    snapshot,
)

TRAIN, NEW = blobs(150), blobs(90, 1)


QUICK = {"beta": 0.1, "epochs": 40, "batch_size": 50, "learning_rate": 0.05}


@pytest.mark.parametrize("base", [ib.Program, nn.Module, PyroModule], ids=lambda kind: kind.__name__)
def test_every_call_takes_it(base, tmp_path):
    pair, other, (x, y) = ceb(base), ceb(base), NEW
    before = snapshot(other)
    history = fit(pair, TRAIN, validation=0.2, particles=2, **QUICK)
    assert {"rate", "val_loss"} <= set(history)
    assert_same_state(other, before)
    assert list(pyro.get_param_store().keys()) == []

    assert (pair.predict(x).argmax(1) == y).float().mean() > 0.95
    torch.testing.assert_close(pair.encode(x), pair.guide.net(x))
    law, prior = pair.posterior(x), dist.Normal(pair.model.centres(y), 1.0).to_event(1)
    bounds = pair.bounds(x, y)
    assert bounds.rate.value == pytest.approx(torch.distributions.kl_divergence(law, prior).mean().item())
    assert (bounds.rate.quantity, bounds.relevance.quantity) == ("I(X;Z|Y)", "I(Z;Y)")
    assert 0.8 < bounds.relevance.value < np.log(3)

    draws = ib.to_arviz(pair, NEW, 300, batch_size=40)
    assert draws["posterior"]["code"].dims == ("chain", "draw", "row", "latent")
    np.testing.assert_allclose(draws["posterior"]["code"].mean("draw")[0], law.mean, atol=0.2)
    np.testing.assert_allclose(draws["prior"]["code"].mean("draw")[0], prior.mean.detach(), atol=0.3)
    assert {"information kept", "calibration", "generalisation"} <= set(
        ib.diagnose(pair, NEW, TRAIN).table.index
    )
    assert ib.plots.plot_codes(pair, x, y).collections

    ib.save(pair, tmp_path)
    loaded = ib.load(tmp_path, model=other.model, guide=other.guide)
    assert torch.equal(loaded.predict(x), pair.predict(x))
    assert loaded.beta == pair.beta

    curve = ib.sweep(ceb(base), TRAIN, [0, 3], seeds=1, epochs=30, learning_rate=0.05, progress=False).curve
    assert curve["rate"].iloc[1] < curve["rate"].iloc[0] / 2


@pytest.mark.parametrize("base", [ib.Program, nn.Module])
def test_stock_svi_trains_it_and_its_copy_apart(base):
    pair = ceb(base)
    twin, before = copy.deepcopy(pair), snapshot(pair)
    SVI(twin.model, twin.guide, pyro.optim.Adam({}), ib.BetaELBO()).step(*TRAIN)
    assert not any(torch.equal(value, before[name]) for name, value in twin.named_parameters())
    assert_same_state(pair, before)


def test_it_meets_a_budget_and_resumes_from_a_checkpoint(tmp_path):
    def build():
        torch.manual_seed(0)
        return ceb(PyroModule, max_rate=0.2, recipe=ib.Recipe(learning_rate=0.03, epochs=100, batch_size=30))

    def die(row):
        if row["epoch"] == 95:
            raise SystemExit

    with pytest.raises(SystemExit):
        fit(build(), TRAIN, checkpoint=tmp_path, callback=die)
    ran, pair = [], build()
    fit(pair, TRAIN, checkpoint=tmp_path, callback=ran.append)
    assert len(ran) == 5
    assert pair.bounds(*TRAIN).rate.value == pytest.approx(0.2, rel=0.2)


def test_its_recipe_and_names_are_saved_and_no_code_is(tmp_path):
    recipe = ib.Recipe({"code": ib.WarmUp(0.2, 0.5)}, 0.03, epochs=3)
    ib.save(ceb(recipe=recipe, code="code"), tmp_path)
    with one_line_error(r"load\(folder, model=Model\(...\), guide=Guide"):
        ib.load(tmp_path)
    fresh = ceb()
    loaded = ib.load(tmp_path, model=fresh.model, guide=fresh.guide)
    history = fit(loaded, TRAIN)
    assert (len(history), loaded.code, history["beta"].iloc[-1]) == (3, "code", pytest.approx(0.2))
    assert json.loads((tmp_path / "model.json").read_text())["pair"]["arguments"]["model"] == {
        "user_module": "Model"
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the chosen fit is no better than chance")  # Too few rows or epochs.
def test_a_hierarchical_regression_agrees_with_nuts(tmp_path):
    x, group = torch.randn(240, 2), torch.arange(240) % 3
    data = x, group, x @ torch.tensor([1.5, -0.7]) + group - 1 + 0.85 * torch.randn(240)
    pair = regression()
    fit(pair, data, epochs=300, batch_size=60, learning_rate=0.03)
    found = ib.to_arviz(pair, data, 200, batch_size=100)["posterior"]

    def summed(x, group, y):
        """The same model with each row's code integrated out, which NUTS samples far quicker."""
        w, noise = (
            pyro.sample("w", dist.Normal(torch.zeros(2), 2.0).to_event(1)),
            pyro.sample("noise", dist.LogNormal(0.0, 0.5)),
        )
        effects = pyro.sample("effect", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(x @ w + effects[group], (noise**2 + 0.09).sqrt()).to_event(1), obs=y)

    chain = MCMC(NUTS(summed), 300, 100, disable_progbar=True)
    chain.run(*data)
    for name, draws in chain.get_samples().items():
        ours = torch.tensor(found[name].values[0])
        assert ((ours.mean(0) - draws.mean(0)).abs() < draws.std(0)).all(), name
        torch.testing.assert_close(ours.std(0), draws.std(0), rtol=0.35, atol=0)
    assert (found["effect"].dims[2:], found["z"].dims[2:]) == (("groups",), ("row",))
    # A draw of the globals is the same one in every batch of rows.
    expected = found["w"].values @ x.numpy().T + found["effect"].values[..., group]
    np.testing.assert_allclose(found["mean_y"], expected, atol=1e-5)
    assert pair.bounds((x, group), data[2]).relevance.quantity == "I(X,Z;Y) by InfoNCE"
    assert not ib.diagnose(pair, data).table["value"].isna().any()

    ib.save(pair, tmp_path)
    fresh = regression()
    loaded = ib.load(tmp_path, model=fresh.model, guide=fresh.guide)
    assert torch.equal(loaded.predict((x, group)), pair.predict((x, group)))
    assert len(ib.sweep(regression(), data, [0.5, 1], seeds=1, epochs=2, progress=False).runs) == 2


@pytest.mark.slow
@pytest.mark.parametrize("form", ["arrays", "loader", "weights"])
def test_a_global_latent_counts_once_in_minibatches(form):
    y, weights = 2 + torch.randn(500), 1 + 2 * (torch.arange(500) % 2) * (form == "weights")
    pair = ib.Pair(mean_model, AutoNormal(mean_model))
    data = DataLoader(TensorDataset(y), 100, shuffle=True) if form == "loader" else y
    options = {"sample_weight": weights} if form == "weights" else {}
    fit(pair, data, epochs=160, particles=8, learning_rate=0.05, **options)
    found, count = ib.to_arviz(pair, y, 1000)["posterior"]["mean"], weights.sum().item() + 1
    assert float(found.mean()) == pytest.approx((weights * y).sum().item() / count, abs=0.02)
    assert float(found.std()) == pytest.approx(count**-0.5, rel=0.15)


@pytest.mark.slow
def test_a_guide_with_a_parameter_for_each_row_is_fitted_whole():
    def model(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    y, pair = 2 * torch.randn(200), ib.Pair(model, AutoNormal(model))
    with one_line_error("no validation data or batch_size, because .* a parameter for each row"):
        fit(pair, y, batch_size=50)
    fit(pair, y, epochs=400, particles=16, learning_rate=0.1)
    torch.testing.assert_close(pair.encode(y), y / 2, atol=0.2, rtol=0)


class Clusters(ib.Program):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.tensor([[2.0, 0], [0, 2], [-2, -2]]))

    def forward(self, x, y=None):
        with pyro.plate("batch", len(x)):
            k = pyro.sample("k", dist.Categorical(logits=torch.zeros(3)), infer={"enumerate": "parallel"})
            pyro.sample("code", dist.Normal(self.centres[k], 1.0).to_event(1))
            pyro.sample("y", dist.Categorical(logits=5 * torch.eye(3)[k]), obs=y)


@pytest.mark.slow
def test_a_site_enumerated_in_the_model_is_inferred_from_the_code():
    model, (x, y) = Clusters(), NEW
    pair = ib.Pair(model, ceb().guide)
    fit(pair, TRAIN, **QUICK)
    z = pair.posterior(x).sample((4000,))
    shares = dist.Normal(model.centres, 1.0).log_prob(z[..., None, :]).sum(-1).softmax(-1)
    expected = shares.mean(0) @ (5 * torch.eye(3)).softmax(-1)
    torch.testing.assert_close(pair.predict((x, y.roll(1)), 2000), expected, atol=0.05, rtol=0)
    assert ib.log_predictive_density(pair, NEW, draws=1000).value == pytest.approx(
        expected[torch.arange(90), y].log().mean().item(), abs=0.02
    )


class Coins(ib.Program):
    def __init__(self, observes):
        super().__init__()
        self.net, self.observes = nn.Linear(4, 3 if observes else 4), observes

    def forward(self, x, y=None):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Bernoulli(logits=0 * x if self.observes else self.net(x)).to_event(1))
            if self.observes:
                pyro.sample("y", dist.Categorical(logits=self.net(z)), obs=y)


def test_a_code_without_rsample_is_learnt():
    pair = ib.Pair(Coins(True), Coins(False))
    fit(pair, TRAIN, **{**QUICK, "beta": 0.01, "particles": 8})
    assert (pair.predict(NEW[0]).argmax(1) == NEW[1]).float().mean() > 0.9
    assert ib.diagnose(pair, NEW).table.loc["information kept", "value"] > 0.8


def test_a_dict_is_spread_over_the_arguments_and_a_graph_is_passed_whole():
    first, second = (copy.deepcopy(each) for each in [ceb()] * 2)
    fit(first, TRAIN, epochs=2)
    fit(second, {"y": TRAIN[1].numpy(), "x": TRAIN[0].double().numpy()}, epochs=2)
    assert_same_state(second, snapshot(first))

    class OnGraph(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, data):
            self.inner(data.x, data.y)

    pair, graph = ib.Pair(OnGraph(first.model), OnGraph(first.guide)), communities()
    fit(pair, graph, beta=0.1, epochs=60, learning_rate=0.05)
    assert (pair.predict(graph).argmax(1) == graph.y).float().mean() > 0.95
    assert ib.to_arviz(pair, graph, 3)["posterior"]["code"].shape == (1, 3, 60, 2)


def test_a_subclass_joins_protocols_and_is_loaded_into_an_instance(tmp_path):
    class Mine(ib.Pair):
        def __init__(self):
            parts = ceb()
            super().__init__(parts.model, parts.guide, ib.Recipe(epochs=2, monitor="size"))
            self.register_buffer("seen", torch.zeros(()))

        def adapt(self, x, y):
            self.seen += len(x)

        def scores(self, x, y):
            return {"size": self.guide.net(x).norm()}

        def findings(self, x, y):
            yield ib.Finding("mine", float("nan"), "Not measured.")

        def variables(self, run):
            yield ib.Variable("constant_data", "first", ("row",), run.inputs[0][:, 0])

    pair = Mine()
    assert "val_size" in fit(pair, TRAIN, validation=NEW)
    fit(pair, TRAIN)
    assert "mine" in ib.diagnose(pair, NEW).warnings
    np.testing.assert_array_equal(
        ib.to_arviz(pair, NEW, 2, batch_size=7)["constant_data"]["first"], NEW[0][:, 0]
    )
    ib.save(pair, tmp_path)
    assert ib.load(tmp_path, pair=Mine()).seen == 150


def test_what_fit_could_not_train_or_predict_is_named(tmp_path):
    def stored(y):
        pyro.sample("mean", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 1.0))

    pair = ib.Pair(mean_model, stored)
    with one_line_error("'loc' is in Pyro's global store"):
        fit(pair, torch.randn(9))
    with one_line_error("nothing was saved: the parameter 'loc'"):
        ib.save(pair, tmp_path)
    with one_line_error("same number of rows"):
        fit(ceb(), (TRAIN[0], NEW[1]))
    with one_line_error("code='z' names none of the sites that it could be: code"):
        ceb(code="z").encode(NEW)
    with pytest.warns(UserWarning, match="beta has no effect on global latents"):
        fit(ib.Pair(mean_model, AutoNormal(mean_model)), torch.randn(9), beta=0.1, epochs=1)

    peeking = ceb()
    peeking.guide.register_forward_pre_hook(lambda _, args: (args[0] + args[1][:, None], args[1]))
    fit(peeking, TRAIN, epochs=1)
    with one_line_error("depends on an argument that was left out"):
        peeking.predict(NEW[0])
