import math

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from torch import nn

import pyro_ib as ib
from tests.cases import assert_same_state, blobs, fit, one_line_error, small_vib, snapshot


class Channel(nn.Module):
    """z = gain · x + noise."""

    def __init__(self, gain, noise):
        super().__init__()
        self.gain, self.noise = nn.Parameter(torch.tensor(gain)), nn.Parameter(torch.tensor(noise))

    def forward(self, x):
        return self.gain * x, self.noise.abs().expand_as(x)


def correlated(rows, rho=0.9):
    x = torch.randn(rows, 1)
    return x, rho * x[:, 0] + math.sqrt(1 - rho**2) * torch.randn(rows)


@pytest.mark.parametrize(("steps", "slack"), [(80, math.inf), (1600, 0.04)])
def test_both_bounds_lie_on_the_right_side_on_a_linear_gaussian_problem(steps, slack):
    channel = Channel(2.0, 0.5)
    pair = ib.VIB(1, None, encoder=channel)
    fit(pair, correlated(4000), beta=0.3, epochs=steps // 8, batch_size=500, learning_rate=0.05)
    signal, noise = channel.gain.item() ** 2, channel.noise.item() ** 2
    rate, relevance = (
        0.5 * math.log(1 + signal / noise),
        -0.5 * math.log(1 - 0.81 * signal / (signal + noise)),
    )
    bounds = pair.bounds(*correlated(50_000), draws=4, entropy=0.5 * math.log(2 * math.pi * math.e))
    assert (bounds.rate.kind, bounds.relevance.kind) == ("upper bound", "lower bound")
    assert -3 * bounds.rate.standard_error < bounds.rate.value - rate < slack
    assert -3 * bounds.relevance.standard_error < relevance - bounds.relevance.value < slack
    assert max(bounds.rate.standard_error, bounds.relevance.standard_error) < 0.03
    assert relevance > 0.4


def test_an_untrained_regression_has_the_same_stddev_however_large_the_code():
    stddev = small_vib(None).model.likelihood(100 * torch.randn(50, 2)).stddev
    torch.testing.assert_close(stddev, torch.full([50], 0.3), atol=2e-3, rtol=0)


def test_regression_without_a_known_entropy_gets_a_lower_bound():
    pair = ib.VIB(1, None, encoder=Channel(1.0, 1.0))
    pair.model.likelihood.linear.load_state_dict(
        {"weight": torch.tensor([[0.45], [0]]), "bias": torch.tensor([0, 0.15])}
    )
    found = pair.bounds(*correlated(3000), draws=8).relevance
    assert found.kind == "lower bound"
    assert found.value == pytest.approx(-0.5 * math.log(1 - 0.81 / 2), abs=3 * found.standard_error)


def test_a_classifiers_relevance_nears_the_entropy_of_the_label():
    pair = small_vib()
    fit(pair, blobs(300), epochs=100, learning_rate=0.02)
    relevance = pair.bounds(*blobs(300, seed=1)).relevance
    assert relevance.ceiling == pytest.approx(math.log(3))
    assert 1.0 < relevance.value < relevance.ceiling
    assert "nats per row (lower bound, ceiling 1.099)" in str(relevance)


def test_prediction_is_the_mean_probability_over_the_code():
    pair = ib.VIB(1, 2, encoder=Channel(1.0, 2.0))
    pair.model.likelihood.linear.load_state_dict(
        {"weight": torch.tensor([[0.0], [3]]), "bias": torch.zeros(2)}
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(150)
    exact = weights @ (1 / (1 + np.exp(-3 * (1 + 2 * nodes)))) / weights.sum()
    assert pair.predict([[1.0]], draws=20_000)[0, 1].item() == pytest.approx(exact, abs=0.005)


def test_a_rows_prediction_ignores_the_other_rows_and_dropout():
    pair, (x, _) = small_vib(dropout=0.5), blobs(1100)
    torch.testing.assert_close(pair.predict(x)[[1050, 7]], pair.predict(x[[1050, 7]]))
    torch.testing.assert_close(pair.encode(x), pair.posterior(x).mean)
    assert pair.training


@pytest.mark.parametrize(("classes", "missing"), [(3, -1), (3, math.nan), (None, math.nan)])
def test_unlabelled_rows_add_to_the_rate_alone(classes, missing):
    pair, (x, y) = small_vib(classes), blobs()
    pair.model.likelihood.linear.weight.data.zero_()
    elbo = ib.BetaELBO(0.1)
    terms = elbo.terms(pair.model, pair.guide, x, torch.where(torch.arange(60) < 10, y, missing))
    torch.testing.assert_close(
        terms.distortion, elbo.terms(pair.model, pair.guide, x[:10], y[:10]).distortion
    )
    torch.testing.assert_close(terms.rates, elbo.terms(pair.model, pair.guide, x).rates)
    terms.loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in pair.parameters())


def test_multilabel_learns_from_partly_known_rows():
    x, _ = blobs(300)
    truth = x[:, :3] > 2
    pair = small_vib(multilabel=True, latent=4)
    fit(pair, (x, truth.float().where(torch.rand(300, 3) < 0.7, -1)), epochs=100, learning_rate=0.02)
    assert ((pair.predict(x) > 0.5) == truth).float().mean() > 0.95


def test_regression_works_in_any_unit():
    x, _ = blobs(300)
    y = 5e5 + 1e4 * (x[:, 0] - x[:, 1])
    x = x * torch.tensor([1e-3, 1e4, 1, 1]) + 10
    pair = ib.VIB(4, None)
    fit(pair, (x, y[:, None]), epochs=40)
    assert (pair.predict(x) - y).square().mean() / y.var() < 0.02


def test_the_convolutional_encoder_finds_a_bar_anywhere():
    y, images = torch.arange(200) % 2, torch.zeros(200, 1, 9, 9)
    images[torch.arange(200), 0, torch.randint(9, (200,))] = 255
    images = torch.where(y.view(-1, 1, 1, 1) == 1, images, images.mT).byte()
    pair = ib.VIB((1, 9, 9), 2, hidden=(16,))
    fit(pair, (images, y), epochs=20)
    assert torch.equal(pair.predict(images).argmax(-1), y)


def test_a_users_encoder_is_never_reset():
    encoder = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    before = snapshot(encoder)
    pair = small_vib(encoder=encoder)
    assert_same_state(encoder, before)
    fit(pair, blobs(), epochs=1, learning_rate=1e-4)
    assert 0 < (encoder[0].weight - before["0.weight"]).abs().max() < 2e-4


def test_arrays_come_in_any_form():
    pair, (x, y) = small_vib(), blobs()
    read_only = x.double().numpy()[::-1]
    read_only.flags.writeable = False
    for form in (pd.DataFrame(x.numpy()), x.tolist(), x.to_sparse()):
        torch.testing.assert_close(pair.predict(form), pair.predict(x))
    torch.testing.assert_close(pair.predict(read_only).flip(0), pair.predict(x))
    for form in (y.numpy().astype(np.uint8), y[:, None].double(), pd.Series(y.numpy(), dtype="Int64")):
        assert pair.bounds(x, form) == pair.bounds(x, y)


def spoilt(values, entry):
    values = values.float().clone()
    values[5] = entry
    return values


X, Y = blobs()
BAD_DATA = [
    (X[:, :3], Y, r"x must have shape \[rows, 4\], not \[60, 3\]"),
    (X[0], Y, r"x must have shape \[rows, 4\], not \[4\]"),
    (X, Y[:50], r"y must have shape \[60\].*not \[50\]"),
    (X, nn.functional.one_hot(Y), r"y must have shape \[60\]"),
    (spoilt(X, math.nan), Y, r"x\[5, 0\] is nan"),
    (spoilt(X, math.inf), Y, r"x\[5, 0\] is inf"),
    (X, spoilt(Y, 3), r"y\[5\] is 3.*range 0 to 2"),
    (X, spoilt(Y, -2), r"y\[5\] is -2"),
    (X, spoilt(Y, 0.5), r"y\[5\] is 0.5"),
    (X, ["cat"] * 60, "y holds 1 different labels|y must be .* numbers"),
    (X[:0], Y[:0], "empty"),
]


@pytest.mark.parametrize(("x", "y", "message"), BAD_DATA)
def test_bad_data_is_named_by_fit_and_under_stock_svi(x, y, message):
    pair = small_vib()
    before = snapshot(pair)
    with pyro.validation_enabled(False), one_line_error(message):
        fit(pair, (x, y))
    with one_line_error(message):
        pyro.infer.SVI(pair.model, pair.guide, pyro.optim.Adam({}), ib.BetaELBO()).step(x, y)
    assert_same_state(pair, before)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ib.VIB(0, 3), "in_features"),
        (lambda: ib.VIB((8, 8), 3), "channels, height, width"),
        (lambda: ib.VIB(4, 1), "num_classes must be a whole number of at least 2"),
        (lambda: ib.VIB(4, 3, hidden=64), "sequence"),
        (lambda: ib.VIB(4, None, multilabel=True), "needs num_classes"),
        (lambda: small_vib(prior=ib.NormalPrior(5)), "latent has 2, the prior has 5"),
        (lambda: small_vib(encoder=nn.Linear(9, 2)), r"cannot take rows of shape \[4\]"),
        (lambda: fit(small_vib(multilabel=True), (X, X[:, :3])), "must be 0 or 1"),
        (lambda: fit(small_vib(None), (X, spoilt(Y, math.inf))), r"y\[5\] is inf"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with one_line_error(message):
        build()
