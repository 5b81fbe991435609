"""A VIB with the user's own likelihood, prior or encoder, with weights, and with parts frozen."""

import copy
import math

import numpy as np
import pytest
import torch
from pyro import distributions as dist
from pyro.distributions import transforms
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import Adam
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_ib as ib
from tests.helpers import assert_same_state, blobs, communities, fit, one_line_error, small_vib, snapshot

X, Y = blobs(300)
QUICK = {"epochs": 60, "learning_rate": 0.02}


class Decoder(nn.Linear):
    def __init__(self, law):
        super().__init__(2, 1)
        self.law = law

    def forward(self, z):
        return self.law(super().forward(z)[..., 0])


class Censored(dist.TorchDistribution):
    """A waiting time, and whether its end was seen. It has no sampler."""

    def __init__(self, log_rate):
        self.log_rate = log_rate
        super().__init__(log_rate.shape, torch.Size([2]), validate_args=False)

    @property
    def mean(self):
        return torch.stack([(-self.log_rate).exp(), torch.ones_like(self.log_rate)], -1)

    def log_prob(self, y):
        return y[..., 1] * self.log_rate - y[..., 0] * self.log_rate.exp()


def counts():
    y = torch.poisson(1.0 + 4 * Y).where(torch.arange(300) % 9 > 0, math.nan)
    return (lambda h: torch.distributions.Poisson(h.exp())), y, lambda mean: mean, [1, 5, 9]


def ordinal():
    cuts = torch.tensor([-2.0, 2.0])
    return (
        (lambda h: dist.OrderedLogistic(h, cuts)),
        Y,
        lambda chances: 1 + chances.argmax(1).float(),
        [1, 2, 3],
    )


def censored():
    times = torch.empty(300).exponential_() * (1 + Y)
    return Censored, torch.stack([times.clamp(max=3), times < 3], 1), lambda mean: mean[:, 0], [1, 2, 3]


@pytest.mark.parametrize("case", [counts, ordinal, censored])
def test_a_likelihood_of_ones_own_goes_through_every_call(case, tmp_path):
    law, y, read, expected = case()
    pair = small_vib(None, likelihood=Decoder(law))
    fit(pair, (X, y), beta=0.05, **QUICK)
    found = read(pair.predict(X))
    assert [found[k == Y].mean().item() for k in range(3)] == pytest.approx(expected, rel=0.3)
    relevance = pair.bounds(X, y).relevance
    assert (relevance.kind, 0.02 < relevance.value < 1.2) == ("lower bound", True)
    assert np.isfinite(ib.to_arviz(pair, (X, y), 5)["log_likelihood"]["y"]).all()
    assert not ib.diagnose(pair, (X, y), (X, y)).table["value"].isna().any()
    ib.save(pair, tmp_path)
    assert torch.equal(ib.load(tmp_path, likelihood=Decoder(law)).predict(X), pair.predict(X))


def test_a_target_outside_the_likelihoods_support_is_named():
    with one_line_error(r"y\[0\] is -1: the likelihood's support"):
        fit(small_vib(None, likelihood=Decoder(counts()[0])), (X, Y - 1))
    with one_line_error("cannot take a code of 32; give latent="):
        ib.VIB(4, likelihood=Decoder(dist.Poisson))


class ByLabel(nn.Embedding):
    def forward(self, y):
        return torch.distributions.Normal(super().forward(y), 1.0)


def test_a_prior_that_sees_the_label_pays_only_for_what_is_beyond_it():
    pair = ib.VIB(4, 3, hidden=(16,), prior=ByLabel(3, 2))
    fit(pair, (X, Y), beta=1.0, epochs=150, learning_rate=0.03)
    bounds = pair.bounds(X, Y)
    assert bounds.rate.quantity == "I(X;Z|Y)"
    assert bounds.rate.value < 0.2 < 0.9 < bounds.relevance.value
    assert pair.bounds(X).rate.value > bounds.relevance.value
    assert (pair.predict(X).argmax(1) == Y).float().mean() > 0.97
    with one_line_error("needs every label"):
        fit(pair, (X, Y.where(Y > 0, -1)))


class Shaped(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.net, self.kind = nn.Linear(4, 2), kind
        self.flow = transforms.planar(2) if kind == "planar" else transforms.affine_coupling(2)

    def forward(self, x):
        if self.kind in ("laplace", "cauchy"):
            return {"laplace": dist.Laplace, "cauchy": dist.Cauchy}[self.kind](self.net(x), 0.2)
        return dist.TransformedDistribution(dist.Normal(self.net(x), 0.3).to_event(1), [self.flow])


@pytest.mark.parametrize("kind", ["coupling", "planar", "laplace", "cauchy"])
def test_a_posterior_that_is_not_gaussian_goes_through_every_call(kind):
    pair = small_vib(encoder=Shaped(kind), prior=ib.MixturePrior(2, 2))
    fit(pair, (X, Y), beta=1e-5 if kind == "cauchy" else 0.01, epochs=30, learning_rate=0.02)
    assert (pair.predict(X).argmax(1) == Y).float().mean() > 0.9
    if kind != "cauchy":
        torch.testing.assert_close(
            pair.encode(X), pair.posterior(X).sample((2000,)).mean(0), atol=0.4, rtol=0.05
        )
    assert pair.bounds(X, Y).rate.value > pair.bounds(X, Y).relevance.value
    assert np.isfinite(ib.to_arviz(pair, (X, Y), 5)["constant_data"]["rate"]).all()
    found = ib.diagnose(pair, (X, Y)).table["value"]
    assert found.notna().all()
    assert found["information kept"] > 0.5
    assert ib.plots.plot_codes(pair, X, Y).collections
    assert ib.plots.plot_dimensions(pair, X).patches


def gradient(pair, data, **options):
    """That of the first step. With no weight on the code, the noise of the draws plays no part."""
    pair, found = copy.deepcopy(pair), []
    pair.model.likelihood.linear.weight.requires_grad_(False).zero_()
    keep = lambda _: found.extend(each.grad.clone() for each in pair.parameters() if each.requires_grad)  # noqa: E731
    fit(pair, data, beta=0.5, epochs=1, batch_size=1000, callback=keep, **options)
    return found


def test_a_weight_is_a_number_of_copies():
    pair, (x, y), weights = small_vib(standardize=False), blobs(30), torch.arange(30) % 4
    copies = x.repeat_interleave(weights, 0), y.repeat_interleave(weights)
    torch.testing.assert_close(gradient(pair, (x, y), sample_weight=weights), gradient(pair, copies))
    torch.testing.assert_close(
        gradient(pair, (x, y), sample_weight=weights, class_weight={1: 3}),
        gradient(pair, (x, y), sample_weight=weights * (1 + 2 * (y == 1))),
    )
    rare = x[y > 0][:13], torch.tensor([0] * 10 + [1] * 2 + [2])
    torch.testing.assert_close(
        gradient(pair, rare, class_weight="balanced"), gradient(pair, rare, class_weight=[1, 5, 10])
    )


@pytest.mark.filterwarnings("ignore:the chosen fit is no better than chance")  # Too few rows or epochs.
def test_weights_follow_their_rows_into_validation_replay_and_sweeps():
    wrong = torch.arange(300) % 5 > 1
    data, weights = (X, Y.where(~wrong, (Y + 1) % 3)), (~wrong).float()
    pair = small_vib()
    history = fit(pair, data, sample_weight=weights, validation=0.2, batch_size=30, patience=60, **QUICK)
    assert history["val_loss"].min() < 0.3
    swept = ib.sweep(small_vib(), data, [0.01], seeds=1, sample_weight=weights, progress=False, **QUICK)
    assert swept.history["val_loss"].min() < 0.3
    for each in (pair, swept.best):
        assert (each.predict(X).argmax(1) == Y).float().mean() > 0.9


def test_class_weights_reach_graphs_loaders_and_the_estimators():
    graph, loader = communities(), DataLoader(TensorDataset(X, Y), 100)
    for pair, data, rows in ((ib.GIB(4, 3, latent=2), graph, graph), (small_vib(), loader, X)):
        fit(pair, data, class_weight=[1, 1, 0], **QUICK)
        assert pair.predict(rows)[:, 2].max() < 0.4
    x, y = np.random.default_rng(0).normal(size=(400, 1)), np.array(["a", "a", "a", "b"] * 100)
    model = ib.VIBClassifier(epochs=20, class_weight="balanced", random_state=0).fit(x, y)
    assert model.predict_proba(x)[:, 1].mean() == pytest.approx(0.5, abs=0.08)
    model = ib.VIBRegressor(epochs=20, random_state=0).fit(
        x, 1.0 * (y == "b"), sample_weight=1 + 8 * (y == "b")
    )
    assert model.predict(x).mean() == pytest.approx(0.75, abs=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": [1, 2]}, r"sample_weight must have shape \[300\]"),
        ({"sample_weight": -X[:, 0].abs()}, r"sample_weight\[0\] .* not negative"),
        ({"sample_weight": 0 * Y}, "all zero"),
        ({"validation_weight": Y}, "validation_weight applies"),
        ({"class_weight": {3: 1}}, "names the class 3"),
        ({"class_weight": "even"}, "or 'balanced'"),
    ],
)
def test_bad_weights_are_named(options, message):
    with one_line_error(message):
        fit(small_vib(), (X, Y), **options)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 8)

    def forward(self, ids, mask=None):
        return (self.table(ids) * (1 if mask is None else mask[..., None])).sum(1)


class WholeBatch(Words):
    def forward(self, batch):
        return super().forward(batch["ids"], batch["mask"])


def sentences():
    """Only the first word tells the class, and the mask hides the last, which lies."""
    ids = torch.stack([Y, torch.randint(3, 40, (300,)), torch.randint(3, (300,))], 1)
    return {"ids": ids, "mask": torch.tensor([1, 1, 0]).expand(300, 3)}


@pytest.mark.parametrize("form", ["integers", "keywords", "one dict", "loader"])
def test_batches_may_be_integers_or_dicts(form):
    x = sentences()
    pair = ib.VIB(8, 3, encoder=WholeBatch()) if form == "one dict" else ib.VIB(3, 3, encoder=Words())
    x = x["ids"][:, :2].numpy().astype(np.int32) if form == "integers" else x
    rows = (
        [{"ids": x["ids"][i], "mask": x["mask"][i], "labels": Y[i]} for i in range(300)]
        if form == "loader"
        else None
    )
    fit(pair, DataLoader(rows, 64) if rows else (x, Y), epochs=25, learning_rate=0.02, validation=(x, Y))
    assert (pair.predict(x).argmax(1) == Y).float().mean() > 0.98
    assert pair.encode(x).shape == (300, 32)
    assert ib.to_arviz(pair, (x, Y), 2)["posterior"]["z"].shape == (1, 2, 300, 32)
    assert "calibration" in ib.diagnose(pair, (x, Y)).table.index


def test_the_encoder_has_its_own_learning_rate():
    pair = small_vib(encoder=nn.Linear(4, 8))
    fit(pair, (X, Y), epochs=1, learning_rate=1e-9)
    before = snapshot(pair)
    fit(pair, (X, Y), epochs=1, batch_size=300, learning_rate=1e-2, encoder_learning_rate=1e-4)
    for name, value in pair.named_parameters():  # Adam's first step is as long as the learning rate.
        assert (value - before[name]).abs().max().item() == pytest.approx(
            1e-4 if "body" in name else 1e-2, rel=0.01
        )


def normed():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU())


@pytest.mark.parametrize("options", [{"epochs": 3}, {"epochs": 20, "batch_size": 15, "validation": (X, Y)}])
@pytest.mark.parametrize("frozen", ["all", "norm", "statistics"])
def test_frozen_means_unchanged_bit_for_bit(frozen, options):
    encoder = normed()
    encoder(X).square().sum().backward()
    part = encoder if frozen == "all" else encoder[1]
    part.eval() if frozen == "statistics" else part.requires_grad_(False)
    before = snapshot(encoder)
    fit(small_vib(encoder=encoder), (X, Y), **options)
    same = {name for name, value in encoder.state_dict().items() if torch.equal(value, before[name])}
    learning = {name for name, value in encoder.named_parameters() if value.requires_grad}
    assert same == before.keys() - learning


def test_a_last_batch_of_one_row_passes_a_batch_norm():
    pair = small_vib(encoder=normed())
    fit(pair, DataLoader(TensorDataset(X[:65], Y[:65]), 64), **QUICK)
    assert pair.guide.encoder.body[1].num_batches_tracked == 60


def unscaled():
    return 1000 * X + 5000, 300 * X[:, 0] + 20_000


def edited(pair, _):
    pair.guide.encoder.head.weight.data[0, 0] = 0.123
    return pair


def saved(pair, folder):
    ib.save(pair, folder)
    return ib.load(folder)


def copied(pair, folder):
    torch.save(pair.state_dict(), folder / "weights")
    (twin := small_vib(None)).load_state_dict(torch.load(folder / "weights"))
    return twin


@pytest.mark.parametrize("handled", [edited, saved, copied])
def test_an_untrained_pair_is_standardised_however_it_was_handled(handled, tmp_path):
    pair, (x, y) = handled(small_vib(None), tmp_path), unscaled()
    fit(pair, (x, y), epochs=1, learning_rate=1e-12)
    torch.testing.assert_close(pair.guide.standardize.loc, x.mean(0))
    assert (pair.guide.encoder.head.weight[0, 0].item() == pytest.approx(0.123)) == (handled is edited)


@pytest.mark.parametrize("handled", [lambda pair, _: copy.deepcopy(pair), saved, copied])
@pytest.mark.parametrize("loop", ["svi", "torch"])
def test_a_pair_that_was_trained_elsewhere_is_left_as_it_is(loop, handled, tmp_path):
    pair = small_vib(None)
    if loop == "svi":
        SVI(pair.model, pair.guide, Adam({}), Trace_ELBO()).step(X, X[:, 0])
    else:
        Trace_ELBO()(pair.model, pair.guide)(X, X[:, 0]).backward()
        torch.optim.SGD(pair.parameters(), 1e-5).step()
    before, pair = snapshot(pair), handled(pair, tmp_path)
    fit(pair, (X + 3, X[:, 0]), epochs=1, learning_rate=1e-30)
    assert_same_state(pair, before)


def drop_more(pair):
    pair.guide.encoder.body[0].p = 0.6


def new_prior(pair):
    pair.model.prior.loc = pair.model.prior.loc + 3


CHANGES = [
    drop_more,
    new_prior,
    lambda pair: pair.guide.requires_grad_(False),
    lambda pair: pair.model.requires_grad_(True),
    lambda pair: pair.guide.encoder.body.register_forward_hook(lambda *given: 2 * given[2]),
]


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_callback_changes_reaches_a_replayed_step(change, monkeypatch):
    def run(worth, change):
        monkeypatch.setattr("pyro_ib.inference.defaults.WORTH_RECORDING", worth)
        torch.manual_seed(0)
        pair = small_vib(dropout=0.1)
        pair.model.requires_grad_(change is not CHANGES[3])
        fit(
            pair,
            blobs(),
            beta=0.3,
            epochs=6,
            callback=lambda row: row["epoch"] == 2 and change and change(pair),
        )
        return torch.nn.utils.parameters_to_vector(pair.parameters())

    replayed = run(1, change)
    torch.testing.assert_close(replayed, run(10**9, change))
    assert not torch.allclose(replayed, run(1, None), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: ib.VIB(4, 3, encoder=normed(), hidden=(3,)), "hidden"),
        (lambda: ib.VIB(4, 3, encoder=normed(), dropout=0.1), "dropout"),
        (lambda: ib.VDB(4, encoder=normed(), hidden=(3,)), "hidden"),
        (lambda: ib.VDB(4, None, step_size=0.1), "step_size"),
        (lambda: ib.MIB(4, encoder_1=normed(), dropout=0.1), "dropout"),
        (lambda: ib.GIB(4, 3, draws=2), "draws"),
        (lambda: ib.GIB.paper(4, 3, alpha=0.2), "alpha"),
        (lambda: ib.GIB(4, 3).predict(communities(), fanout=(2,)), "fanout"),
        (lambda: fit(small_vib(), (X, Y), epochs=1, patience=3), "patience"),
        (lambda: ib.log_predictive_density(small_vib(), (X, Y), [1]), "nodes"),
    ],
)
def test_an_argument_without_effect_is_named(call, name):
    with pytest.warns(UserWarning, match=f"{name} has no effect"):
        call()


def test_beta_for_patches_that_are_points_is_refused():
    with one_line_error("gaussian=True"):
        fit(ib.DGI(4, 4), communities(), beta=0.1)
