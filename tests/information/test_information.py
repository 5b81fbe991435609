import math
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from sklearn.metrics import mutual_info_score
from torch import nn

import pyro_ib as ib
from tests.cases import assert_same_state, blobs, fit, one_line_error, small_vib, snapshot

near = partial(pytest.approx, abs=1e-9)


def counts(*shape):
    return arrays(np.int64, shape, elements=st.integers(0, 9)).filter(np.any)


@given(counts(3, 4))
def test_mutual_information_is_symmetric_not_negative_and_scikit_learns(table):
    value = ib.mutual_information(table)
    assert (
        value
        == near(ib.mutual_information(table.T))
        == near(mutual_info_score(None, None, contingency=table))
    )
    assert value == near(ib.entropy(table.sum(0)) - ib.conditional_entropy(table))
    assert value == near(ib.kl_divergence(table, np.outer(table.sum(1), table.sum(0))))
    assert 0 <= value == near(ib.mutual_information(table, "bits") * math.log(2))
    assert ib.entropy(table, "bits") == near(stats.entropy(table.ravel(), base=2))


@given(counts(2, 3, 4))
def test_the_chain_rule(table):
    parts = ib.mutual_information(table.sum(1)) + ib.conditional_mutual_information(table)
    assert ib.mutual_information(table.reshape(2, -1)) == near(parts)


@given(counts(4, 3), counts(4, 2))
def test_data_processing(table, weights):
    channel = (weights + 0.01) / (weights + 0.01).sum(1, keepdims=True)
    caps = ib.mutual_information(table), ib.mutual_information(table.sum(1)[:, None] * channel)
    assert ib.mutual_information(channel.T @ table) <= min(caps) + 1e-9


def test_kl_is_infinite_outside_the_support():
    assert (ib.kl_divergence([1, 1], [1, 0]), ib.kl_divergence([1, 0], [1, 1], "bits")) == (math.inf, 1)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-4, 0), (300, -77)])
def test_binning_counts_patterns_in_any_range(scale, shift):
    t, y = torch.randint(3, (500, 2)), torch.randint(2, (500,))
    y = y.where(t[:, 0] > 0, 0)
    found = ib.binned_information(t * scale + shift, y, unit="bits")
    patterns = 3 * t[:, 0] + t[:, 1]
    assert found.rate.value == near(stats.entropy(patterns.bincount(), base=2))
    assert found.relevance.value == near(mutual_info_score(patterns, y) / math.log(2))
    assert (found.rate.ceiling, found.rate.unit, found.rate.kind) == (
        near(math.log2(500)),
        "bits per row",
        "estimate",
    )
    assert ib.binned_information(t, width=10).rate.value == ib.binned_information(0 * t).rate.value == 0


def test_the_kernel_bounds_match_their_formula_and_hold_the_truth(monkeypatch):
    monkeypatch.setattr("pyro_ib.information.estimators.BLOCK", 700)
    t = torch.randn(200, 1, dtype=torch.float64) + 1000
    y = t[:, 0] > 1000

    def bound(rows, spread):
        return -(-(rows - rows.T).square() / spread).exp().mean(1).log().mean().item()

    found = ib.kernel_information(t, y, 0.1)
    assert [found.rate.value, found.rate_lower.value] == pytest.approx(
        [bound(t, 0.2), bound(t, 0.8)], abs=1e-5
    )
    within = sum((y == k).double().mean().item() * bound(t[y == k], 0.2) for k in (0, 1))
    assert found.relevance.value == pytest.approx(bound(t, 0.2) - within, abs=1e-5)
    density = stats.norm.pdf(np.linspace(992, 1008, 4001), t.numpy(), 0.1**0.5)
    assert found.rate_lower.value < ib.mutual_information(density) < found.rate.value


def test_the_decoders_bound_is_tight_for_a_noisy_bit_and_finds_nothing_in_noise():
    t = torch.randint(2, (6000, 1))
    y = t[:, 0] ^ (torch.rand(6000) < 0.1)
    found = ib.decoder_information(t, y)
    assert abs(found.value - ib.mutual_information([[9, 1], [1, 9]])) < 3 * found.standard_error < 0.05
    assert ib.decoder_information(torch.randn(200, 50), y[:200]).value < 0


@pytest.mark.parametrize("estimator", [ib.binned_information, ib.kernel_information])
def test_an_estimate_near_its_ceiling_warns(estimator):
    with pytest.warns(UserWarning, match="ceiling of log N = 3.91"):
        estimator(torch.randn(50, 20))


def test_the_twelve_bit_task():
    x, y = ib.twelve_bit_task()
    assert (x @ 2.0 ** torch.arange(11, -1, -1)).tolist() == list(range(4096))
    # The count of ones, and the sum of their row numbers, in the authors' file.
    assert (y.sum().item(), y.nonzero().sum().item()) == (2118, 5241600)


@pytest.mark.filterwarnings("ignore:.*mostly bias")  # An untrained layer, on few rows.
def test_the_recorder_measures_each_layer_and_disturbs_nothing(tmp_path):
    network = nn.Sequential(nn.Linear(4, 1), nn.ReLU(inplace=True), nn.BatchNorm1d(1), nn.Dropout())
    (x, y), before, stream = blobs(), snapshot(network), torch.get_rng_state()
    plane = ib.InformationPlane(network, ["0", network[1]], (x, y), blobs(90, 1), epochs=100, snapshots=3)
    for epoch in range(101):
        plane.record(epoch)
    table = plane.table.set_index(["epoch", "split", "layer"])
    assert list(table.index.unique("epoch")) == [0, 1, 10, 100]
    assert table.loc[(10, "training", "0"), "rate"] == ib.binned_information(network[0](x)).rate.value
    assert table.loc[(10, "held-out", "1"), "ceiling"] == near(math.log(90))
    assert_same_state(network, before)
    assert network[3].training
    assert torch.equal(stream, torch.get_rng_state())
    assert len(ib.plots.plot_plane(plane, "held-out").collections[0].get_offsets()) == 8
    ib.plots.animate_plane(plane).save(tmp_path / "plane.gif", writer="pillow")
    assert (tmp_path / "plane.gif").stat().st_size > 1000


def test_the_recorder_is_a_callback_of_fit_and_warns_once():
    pair = small_vib()
    plane = ib.InformationPlane(pair, ["guide.encoder.body", "guide.encoder"], blobs())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert fit(pair, blobs(), epochs=3, callback=plane).equals(fit(small_vib(), blobs(), epochs=3))
    assert (len(caught), len(plane.table)) == (1, 6)


def twice():
    layer = nn.Tanh()
    ib.InformationPlane(nn.Sequential(layer, layer), [layer], blobs()).record(0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ib.entropy([1, -1]), r"\[1\] is -1: .* cannot be negative"),
        (lambda: ib.mutual_information(np.zeros((2, 2))), "all zero"),
        (lambda: ib.mutual_information([1, 2]), "must have 2 axes"),
        (lambda: ib.entropy([1, math.nan]), "no NaN"),
        (lambda: ib.entropy([1], "bytes"), "'nats' or 'bits'"),
        (lambda: ib.binned_information([[0.0], [math.nan]]), r"activations\[1, 0\] is nan"),
        (lambda: ib.kernel_information(torch.ones(3, 2), [0.5, 1, 2]), "must be classes"),
        (lambda: ib.decoder_information(torch.ones(3, 2), [0, 1]), r"shape \[3\]"),
        (
            lambda: ib.InformationPlane(nn.Sequential(nn.Tanh()), ["1"], blobs()),
            r"no layer '1'; it has \['0'\]",
        ),
        (twice, "must run once"),
    ],
)
def test_bad_input_is_named(call, message):
    with one_line_error(message):
        call()
