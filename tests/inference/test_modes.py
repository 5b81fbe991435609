"""What a fit changes in a pair, and what it leaves alone."""

import copy

import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import Adam
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_ib as ib
from tests.cases import assert_same_state, blobs, fit, small_vib, snapshot

X, Y = blobs(300)


QUICK = {"epochs": 60, "learning_rate": 0.02}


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
        monkeypatch.setattr("pyro_ib.inference.replay.WORTH_RECORDING", worth)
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


def test_cudnn_is_off_for_a_frozen_rnn_whose_backward_pass_it_would_refuse():
    class Recurrent(nn.GRU):
        def forward(self, x):
            enabled.append(torch.backends.cudnn.enabled) if torch.is_grad_enabled() else None
            return super().forward(x[None])[0][0]

    for frozen in (True, False):
        enabled = []
        fit(small_vib(encoder=Recurrent(4, 4).requires_grad_(not frozen)), blobs(), epochs=1)
        assert (enabled, torch.backends.cudnn.enabled) == ([not frozen], True)


@pytest.mark.parametrize(
    ("dropout", "drops"),
    [(0.0, False), (0.2, True), (torch.zeros(3), False), (torch.tensor([0.0, 0.2]), True), ("none", False)],
)
def test_a_budget_reads_dropout_from_a_number_or_a_tensor_of_any_shape(dropout, drops):
    encoder = nn.Linear(4, 8)
    encoder.dropout = dropout
    history = fit(small_vib(encoder=encoder, max_rate=1.0), blobs(), epochs=2)
    assert ("rate_without_dropout" in history) == drops
