"""A VIB with the user's own likelihood, prior or encoder, with weights, and with parts frozen."""

import copy

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import pyro_ib as ib
from tests.cases import blobs, communities, fit, one_line_error, small_vib

X, Y = blobs(300)
QUICK = {"epochs": 60, "learning_rate": 0.02}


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
