"""The many ways in which Pyro's users write one model all mean the same to a pair."""

import copy
from unittest import mock

import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal, AutoNormalMessenger, init_to_value
from torch import nn

import pyro_ib as ib
from tests.cases import assert_same_state, blobs, ceb, fit, mean_model, one_line_error, regression, snapshot

X, Y = DATA = blobs(30)


class Written(ib.Program):
    """A program whose body is a function of itself and its arguments."""

    def __init__(self, body, inputs, outputs):
        super().__init__()
        self.body, self.net, self.centres = body, nn.Linear(inputs, outputs), nn.Parameter(torch.randn(3, 2))

    def forward(self, x, y=None, group=None):
        self.body(self, x, y, group)


def written(body, plate="data", guides_plate=None, sized=True):
    def rows(name, x):
        return pyro.plate(name, len(x) if sized else None)

    def model(self, x, y, group):
        with rows(plate, x):
            body(self, y, group)

    def guide(self, x, y, group):
        with rows(guides_plate or plate, x):
            pyro.sample("z", dist.Normal(self.net(x), 0.5).to_event(1))

    torch.manual_seed(0)
    return ib.Pair(Written(model, 2, 3), Written(guide, 4, 2))


def code(centre):
    return pyro.sample("z", dist.Normal(centre, 1.0).to_event(1))


def usual(self, y, group):
    pyro.sample("y", dist.Categorical(logits=self.net(code(torch.zeros(2)))), obs=y)


def skips_a_missing_target(self, y, group):
    z = code(torch.zeros(2))
    if y is not None:
        pyro.sample("y", dist.Categorical(logits=self.net(z)), obs=y)


@pytest.mark.parametrize(
    "other", [{"body": skips_a_missing_target}, {"body": usual, "guides_plate": "batch"}]
)
def test_it_is_the_usual_model(other):
    first, second = written(usual), written(**other)
    for pair in (first, second):
        fit(pair, DATA, beta=0.1, epochs=2)
    torch.testing.assert_close(second.predict(X), first.predict(X))
    torch.testing.assert_close(second.encode(X), first.encode(X))


def test_a_plate_without_a_size_is_refused():
    pair = written(usual, sized=False)
    with one_line_error("the plate 'data' has no size"):
        ib.BetaELBO().loss(pair.model, pair.guide, *DATA)
    with one_line_error("the plate 'data' has no size"):
        fit(pair, DATA)


def test_a_label_that_the_model_makes_up_is_not_scored():
    def body(self, y, group):
        y = pyro.sample("label", dist.Categorical(torch.ones(3)), obs=y)
        pyro.sample("y", dist.Categorical(logits=self.net(code(self.centres[y]))), obs=y)

    pair = written(body)
    assert pair.bounds(X).relevance is None
    assert pair.bounds(*DATA).relevance is not None
    assert not hasattr(ib.to_arviz(pair, X, 2), "observed_data")


def test_a_target_drawn_before_the_code_is_not_predicted():
    def body(self, y, group):
        code(self.centres[pyro.sample("y", dist.Categorical(torch.ones(3)), obs=y)])

    with one_line_error("draws 'y' before the code"):
        written(body).predict(X)
    assert "calibration" not in ib.diagnose(written(body), DATA).table.index


@pytest.mark.parametrize(("read", "quantity"), [(0, "I(X;Z|Y)"), (1, "KL from a prior that reads x")])
def test_the_target_need_not_be_the_last_argument(read, quantity):
    def body(self, y, group):
        pyro.sample("y", dist.Categorical(logits=self.net(code(self.centres[(y, group)[read]]))), obs=y)

    assert written(body).bounds((X, Y, torch.arange(30) % 2)).rate.quantity == quantity


def test_weights_of_zero_do_not_hide_a_model_that_mixes_particles_with_rows():
    def body(self, y, group):
        pyro.sample("y", dist.Categorical(logits=self.net(code(torch.zeros(2)).softmax(1))), obs=y)

    pair = written(body)
    nn.init.zeros_(pair.model.net.weight)
    pair.predict(X)
    assert not pair.model.net.weight.any()
    nn.init.normal_(pair.model.net.weight, std=3)
    expected = pair.model.net(pair.posterior(X).sample((2000,)).softmax(-1)).softmax(-1).mean(0)
    torch.testing.assert_close(pair.predict(X), expected, atol=0.06, rtol=0)


def test_a_dict_is_spread_in_every_call():
    pair = written(usual)
    assert torch.equal(pair.predict({"x": X}), pair.predict(X))
    assert pair.bounds({"x": X}, Y) == pair.bounds({"y": Y, "x": X}) == pair.bounds(X, Y)


class Autoencoder(nn.Module):
    """As in Pyro's tutorial."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 2), nn.Linear(2, 4)

    def model(self, x):
        pyro.module("decoder", self.decoder)
        with pyro.plate("data", len(x)):
            z = pyro.sample("latent", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
            pyro.sample("obs", dist.Normal(self.decoder(z), 1.0).to_event(1), obs=x)

    def guide(self, x):
        pyro.module("encoder", self.encoder)
        with pyro.plate("data", len(x)):
            pyro.sample("latent", dist.Normal(self.encoder(x), 0.5).to_event(1))


def test_the_halves_may_be_methods_of_one_module(tmp_path):
    mine, fresh = Autoencoder(), Autoencoder()
    pair, before = ib.Pair(mine.model, mine.guide), snapshot(mine)
    fit(copy.deepcopy(pair), X, epochs=2)
    assert_same_state(mine, before)
    fit(pair, X, epochs=2)
    assert not any(torch.equal(value, before[name]) for name, value in mine.named_parameters())
    assert ib.to_arviz(pair, X, 2)["posterior"]["latent"].dims[2:] == ("row", "latent_dim")
    ib.save(pair, tmp_path)
    ib.load(tmp_path, model=fresh.model, guide=fresh.guide)
    assert_same_state(fresh, snapshot(mine))


@pytest.mark.parametrize("width", [2, 3, 4])
def test_a_factor_on_a_global_latent_counts_once_at_any_width(width):
    def model(y):
        w = pyro.sample("w", dist.Normal(torch.zeros(width), 1.0).to_event(1))
        pyro.factor("penalty", -w.square().sum(-1))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(0.0, 1.0), obs=y)

    start = init_to_value(values={"w": torch.full((width,), 10.0)})
    pair = ib.Pair(model, AutoNormal(model, init_loc_fn=start, init_scale=1e-3))
    history = fit(pair, torch.zeros(100), epochs=1, batch_size=10, learning_rate=1e-9)
    assert history["distortion"].item() == pytest.approx(width + 0.919, abs=0.01)


@pytest.mark.parametrize("law", [dist.Normal, dist.LogNormal])
def test_an_automatic_guides_posterior_is_its_law_and_not_a_draw(law):
    def model(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", law(0.0, 1.0)), 1.0), obs=y)

    pair = ib.Pair(model, AutoNormal(model, init_scale=0.3))
    posterior = pair.posterior(X[:, 0])
    expected = law(pair.guide.locs.z, 0.3).log_prob(torch.ones(30))
    torch.testing.assert_close(posterior.log_prob(torch.ones(30)), expected)


def test_a_guide_that_runs_its_model_is_named():
    with one_line_error("AutoNormalMessenger"):
        fit(ib.Pair(mean_model, AutoNormalMessenger(mean_model)), X[:, 0])


@pytest.mark.filterwarnings("ignore:the chosen fit is no better than chance")  # Too few rows or epochs.
def test_a_model_without_arguments_takes_an_empty_tuple():
    def model():
        with pyro.plate("data", 30):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=X[:, 0])

    pair = ib.Pair(model, AutoNormal(model))
    swept = ib.sweep(pair, betas=[1], seeds=1, epochs=2, progress=False)
    assert swept.best.encode(()).shape == swept.best.predict(()).shape == (30,)
    assert ib.diagnose(swept.best).table.columns.tolist() == ["value", "message", "advice"]


def test_a_missing_argument_is_explained_after_stock_svi():
    with pytest.raises(TypeError, match="give x as a tuple with them"):
        ceb().encode(X)


def grouped():
    return X[:, :2], Y, X[:, 0] + Y


def test_a_pair_takes_up_what_stock_svi_trained(tmp_path):
    pair, data = regression(), grouped()
    svi = SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    svi.step(*data)
    before = pair.predict(data[:2])
    svi.step(*data)
    assert not torch.equal(pair.predict(data[:2]), before)
    ib.save(pair, tmp_path)
    fresh = regression()
    loaded = ib.load(tmp_path, model=fresh.model, guide=fresh.guide)
    assert torch.equal(loaded.predict(data[:2]), pair.predict(data[:2]))


def test_a_recorded_step_with_global_latents_is_the_plain_one():
    histories = []
    for compile in (False, True):
        torch.manual_seed(0)
        with mock.patch("pyro_ib.inference.replay._compiled", lambda graph, _: graph.forward):
            histories.append(fit(regression(), grouped(), epochs=3, batch_size=10, compile=compile))
    torch.testing.assert_close(*(torch.tensor(each.to_numpy()) for each in histories), rtol=1e-4, atol=1e-5)


def test_an_automatic_guide_is_not_built_without_its_targets():
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(torch.zeros(4), 1.0).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)

    pair = ib.Pair(model, AutoDelta(model))
    with one_line_error("fit the pair first"):
        pair.predict(X)
    fit(pair, (X, X[:, 0]), epochs=1)
