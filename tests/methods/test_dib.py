"""DistributedIB: which columns carry the information."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

import pyro_ib as ib
from tests.cases import fit, one_line_error

BIT = math.log(2)


def circuit(rows=1000, seed=0):
    """The XOR of a bit and of whether a number is positive, with a copy of the bit, and noise."""
    rng = np.random.default_rng(seed)
    bit, number = rng.integers(2, size=rows), rng.standard_normal(rows)
    columns = {"bit": bit, "number": number, "copy": bit, "flip": rng.integers(2, size=rows)}
    return pd.DataFrame({**columns, "noise": rng.random(rows)}), bit ^ (number > 0)


@pytest.fixture(scope="module")
def traced():
    pair = ib.DistributedIB(5, 2, hidden=(32, 32))
    return pair, fit(pair, circuit(), epochs=240, validation=0.2, learning_rate=0.01)


def test_each_column_is_paid_for_once_and_noise_not_at_all(traced):
    pair, (x, y) = traced[0], circuit(seed=1)
    bits = pair.feature_information(x) / BIT
    assert list(bits.index) == list(x)
    assert bits.loc[["flip", "noise"], "upper"].max() < 0.02
    assert sorted(bits.loc[["bit", "copy"], "lower"]) == pytest.approx([0, 1], abs=0.05)
    assert (bits["upper"] - bits["lower"]).drop("number").max() < 0.15
    assert 0.9 < bits.at["number", "lower"] < 1.4
    assert bits.loc[["bit", "copy"], "rate"].max() > 1.3  # The KL alone would overstate a bit.
    assert (pair.predict(x).argmax(1).numpy() == y).mean() > 0.97


def test_one_run_traces_the_path_down_to_nothing(traced):
    pair, history = traced
    path = history.dropna(subset="path_distortion")
    assert path.filter(like="information_").iloc[-1].max() < 0.05
    assert path["path_distortion"].iloc[-1] == pytest.approx(BIT, abs=0.05)
    assert history.attrs["kept_epoch"] == path.loc[path["path_cost"].idxmin(), "epoch"]
    assert "number" in pair.dropping_order(history).index[:2]
    assert {"number", "distortion"} <= {line.get_label() for line in ib.plots.plot_path(history).lines}


def test_the_code_tells_apart_only_the_sign(traced):
    table = traced[0].told_apart(circuit()[0], "number", 8)
    positive = table.index.astype(float) > 0
    assert ((table.to_numpy() > 0.7) == (positive[:, None] != positive)).all()


def test_no_code_reads_another_groups_columns():
    pair, x = ib.DistributedIB(5, groups={"colour": [3, 1]}), torch.randn(9, 5)
    assert pair.names == ["0", "colour", "2", "4"]
    for column, group in enumerate([0, 1, 2, 1, 3]):
        moved = pair.encode(x + 0.5 * torch.eye(5)[column]) != pair.encode(x)
        assert moved.view(9, 4, 2).any(2).any(0).tolist() == [each == group for each in range(4)]


def test_groups_are_spelt_three_ways_and_saved(tmp_path):
    for groups in ([[0, 2]], [7, 3, 7], np.array([0, 1, 0]), {"a": [0, 2]}):
        ib.save(pair := ib.DistributedIB(3, 2, groups), tmp_path)
        loaded = ib.load(tmp_path)
        assert (loaded.groups, loaded.names) == ([[0, 2], [1]], pair.names)
    for groups in ([[0, 1], [1]], [[3]], [0, 1], [[]]):
        with one_line_error("groups must"):
            ib.DistributedIB(3, 2, groups)


def test_at_a_fixed_beta_the_last_epoch_is_kept():
    history = fit(ib.DistributedIB(5, 2), circuit(50), beta=0.0, epochs=3)
    assert history.attrs["kept_epoch"] == 3
    with one_line_error("no path"):
        ib.plots.plot_path(history)


def test_the_estimator_gives_a_category_one_code():
    x, y = circuit(200)
    x["flip"] = np.random.default_rng(1).choice(["red", "green", "blue"], 200)
    model = ib.VIBClassifier(method="dib", epochs=2, random_state=0).fit(x, y)
    assert list(model.feature_information(x).index) == list(x)
    with one_line_error("method='dib'"):
        ib.VIBClassifier(epochs=1).fit(x, y).feature_information(x)


def history_of(kept_epoch, **nats):
    history = pd.DataFrame({"epoch": [1, 2], **{f"information_{name}": each for name, each in nats.items()}})
    history.attrs["kept_epoch"] = kept_epoch
    return history


@pytest.mark.covers("DistributedIB.selection_frequency:histories")
def test_a_column_counts_as_kept_at_the_selected_epoch_of_each_fit():
    histories = [history_of(1, a=[0.01, 0.9], b=[0.5, 0]), history_of(2, a=[0, 0.3], b=[0, 0.1])]
    table = ib.DistributedIB.selection_frequency(histories)
    assert table["frequency"].to_dict() == {"b": 1.0, "a": 0.5}
    assert table["mean"].tolist() == pytest.approx([0.3, 0.155])
    with one_line_error("the same columns"):
        ib.DistributedIB.selection_frequency([histories[0], history_of(1, c=[1, 1])])


@pytest.mark.covers("DistributedIB.stability:seeds", "DistributedIB.stability:options")
def test_stability_fits_afresh_for_each_seed():
    x, _ = circuit(200)
    data = x[["number", "noise"]], x["number"] > 0
    options = {"epochs": 20, "learning_rate": 0.03, "progress": False}
    pair = ib.DistributedIB(2, 2, hidden=(8,))
    table = pair.stability(data, [3, 4], **options)
    histories = [ib.fit(ib.DistributedIB(2, 2, hidden=(8,)), data, seed=seed, **options) for seed in (3, 4)]
    pd.testing.assert_frame_equal(table, pair.selection_frequency(histories))
    assert table.at["number", "frequency"] == 1
    assert table.at["number", "std"] > 0
    assert not pair.trained


def test_measuring_in_small_batches_changes_nothing(traced, monkeypatch):
    pair, (x, y) = traced[0], circuit(100)
    inputs = pair.prepare((x, y))
    with pair.evaluating():
        whole = pair.path_point(*inputs)
        monkeypatch.setattr("pyro_ib.methods.dib.MOST_CELLS", 800)
        monkeypatch.setattr("pyro_ib.nn.columns.BLOCK_CELLS", 1)
        assert pair.path_point(*inputs) == pytest.approx(whole, abs=1e-4)


def test_a_wide_code_is_drawn_for_a_few_rows_at_a_time(monkeypatch):
    pair, x, sizes = ib.DistributedIB(5, 2, hidden=(8,)), torch.randn(40, 5), []
    whole = pair.predict(x)
    monkeypatch.setattr("pyro_ib.core.draws.MOST_DRAWN", 64 * 10 * 8)
    pair.model.decoder.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape))
    torch.testing.assert_close(pair.predict(x), whole)
    assert sizes == [(64, 8, 10)] * 5
