"""Odd but ordinary numbers give the right answer, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score

import pyro_ib as ib
from pyro_ib.utils.target_checks import wild_targets
from tests.cases import (
    blobs,
    communities,
    fit,
    one_line_error,
    small_vib,
)

QUICK = {"epochs": 30, "learning_rate": 0.02}


def accuracy(pair, x, y):
    return (pair.predict(x).argmax(1) == y).float().mean().item()


@pytest.mark.parametrize("cells", [3, 30])
@pytest.mark.parametrize("build", [small_vib, lambda: ib.CEB(4, 3, hidden=(16,))])
def test_codes_such_as_minus_9999_cost_nothing(build, cells):
    (x, y), (new, truth) = blobs(150), blobs(150, 1)
    x[:cells, :3] = -9999
    fit(pair := build(), (x, y), beta=0.01, **QUICK)
    assert accuracy(pair, new, truth) > 0.93


@pytest.mark.parametrize("wild", [[5], range(5, 35)])
def test_wild_targets_are_refused_by_the_right_row(wild):
    x = blobs(150)[0]
    y = x[:, 0].index_fill(0, torch.tensor(wild), -9999)
    with one_line_error(r"y\[5\] is -9999"):
        fit(small_vib(None), (x, y), epochs=1)


def test_long_tails_and_rare_events_are_not_wild():
    tail = torch.randn(2000, generator=torch.Generator().manual_seed(0)).mul(2).exp()
    for y in (tail, tail * (torch.arange(2000) < 100), (torch.arange(2000) < 3).float()):
        assert not len(wild_targets(y))


def test_an_anndata_is_refused_with_what_to_pass():
    anndata = type("AnnData", (), {"obs_names": (), "var_names": ()})()
    for call in (lambda: fit(small_vib(), (anndata, [0])), lambda: ib.VIBClassifier().fit(anndata, [0, 1])):
        with one_line_error("adata.X"):
            call()


@pytest.mark.parametrize("build", [small_vib, lambda: ib.DistributedIB(4, 3, hidden=(16,))])
def test_a_large_offset_costs_nothing(build, tmp_path):
    (x, y), (new, truth) = blobs(150), blobs(150, 1)
    x, new = (1.7e9 + 0.01 * each.double().numpy() for each in (x, new))
    fit(pair := build(), (x, y), beta=0.01, **QUICK)
    assert accuracy(pair, new, truth) > 0.93
    ib.save(pair, tmp_path)
    torch.testing.assert_close(ib.load(tmp_path).predict(new[:1]), pair.predict(new)[:1])


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e19), (0, 1e-19), (1.7e9, 1), (0, 1e30)])
def test_a_target_may_be_of_any_size(offset, unit):
    x = blobs(150)[0].double().numpy()
    y = offset + unit * x[:, 0]
    fit(pair := small_vib(None), (x, y), epochs=100, learning_rate=0.02, validation=0.2)
    assert r2_score((y - offset) / unit, (pair.predict(x).double().numpy() - offset) / unit) > 0.9
    assert 0.5 < pair.bounds(x, y).relevance.value < 10


def test_a_dataframes_columns_are_found_by_name(tmp_path):
    x, y = blobs()
    frame = pd.DataFrame(x.numpy(), columns=list("abcd"))
    fit(pair := small_vib(), (frame, y), epochs=1)
    ib.save(pair, tmp_path)
    for each in (pair, ib.load(tmp_path)):
        torch.testing.assert_close(each.predict(frame[list("dbca")]), pair.predict(x))
        torch.testing.assert_close(
            each.predict(frame[list("dbca")].rename(columns=str.upper)), pair.predict(x)
        )
        with one_line_error(r"\['a'\] are missing and \['e'\] are new"):
            each.predict(frame.set_axis(list("bcde"), axis=1))
    fit(pair := small_vib(), (numbered := pd.DataFrame(x.numpy()), y), epochs=1)
    torch.testing.assert_close(pair.predict(numbered[[3, 2, 1, 0]]), pair.predict(x))
    fit(views := ib.MIB(2, 2, hidden=(4,)), (frame[["a", "b"]], frame[["c", "d"]]), epochs=1)
    torch.testing.assert_close(views.encode(frame[["d", "c"]], 1), views.encode(x[:, 2:], 1))


def test_minus_one_as_a_class_is_named():
    x, y = blobs()
    signs = 2 * (y == 0).long() - 1
    for pair, data in ((small_vib(2), (x, signs)), (ib.GIB(4, 2), communities(y=signs))):
        with one_line_error("if -1 is a class"):
            fit(pair, data)
    with one_line_error("write an absent label as 0"):
        fit(small_vib(2, multilabel=True), (x, torch.stack([signs, -signs], 1)))
    with pytest.warns(UserWarning, match="only 2 of the 3 classes"):
        fit(small_vib(), (x, y - 1), epochs=1)


def test_what_is_masked_is_missing():
    x, y = blobs()
    hidden = np.arange(60) % 4 == 0
    expected = fit(small_vib(), (x, y.where(torch.tensor(~hidden), -1)), epochs=2)
    for labels in (np.ma.masked_array(y, hidden), pd.Series(y, dtype="Int64").mask(hidden)):
        assert fit(small_vib(), (x, labels), epochs=2).equals(expected)
    with one_line_error(r"x\[0, 0\] is nan"):
        fit(small_vib(), (np.ma.masked_array(x, x == x[0, 0]), y))


def test_the_estimators_leave_the_global_stream_alone():
    x, y = (each.numpy() for each in blobs())
    before = torch.get_rng_state()
    ib.VIBClassifier(epochs=1, random_state=0).fit(x, y).predict(x)
    ib.VIBRegressor(epochs=1, random_state=0).fit(x, x[:, 0]).predict_interval(x)
    assert torch.get_rng_state().equal(before)


def test_a_large_series_is_learnt_to_its_end(monkeypatch):
    """The last tenth has a class of its own, and is held out of the first fit."""
    monkeypatch.setattr("pyro_ib.tables.fitting.SMALL", 100)
    x = np.random.default_rng(0).standard_normal((600, 2))
    x[540:, 1] += 6
    y = np.where(np.arange(600) < 540, x[:, 0] > 0, 2)
    model = ib.VIBClassifier(random_state=0).fit(x, y, ordered=True)
    assert model.predict([[-2, 0], [2, 0], [0, 6]]).tolist() == [0, 1, 2]


def test_a_small_skewed_table_is_refitted_and_not_shrunk():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1300, 3))
    y = np.exp(0.8 * x[:, 0].clip(-2.5, 2.5) + 0.05 * rng.standard_normal(1300))
    model = ib.VIBRegressor(random_state=0).fit(x[:300], y[:300])
    dear = y[300:] > np.quantile(y, 0.9)
    assert model.predict(x[300:])[dear].mean() / y[300:][dear].mean() > 0.9
    assert model.pair_.input_spec[0].split()[1] == "300"
    low, high = model.predict_interval(x[300:]).T
    assert 0.8 < np.mean((low < y[300:]) & (y[300:] < high)) < 0.99
