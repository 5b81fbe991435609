"""Odd but ordinary numbers give the right answer, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score
from torch.utils.data import DataLoader, TensorDataset

import pyro_ib as ib
from tests.cases import (
    assert_same_state,
    blobs,
    communities,
    fit,
    marked_graphs,
    one_line_error,
    small_vib,
    snapshot,
)

QUICK = {"epochs": 30, "learning_rate": 0.02}


def spoilt(x, row=5, column=1):
    x = x.clone()
    x[row, column] = 9999
    return x


def accuracy(pair, x, y):
    return (pair.predict(x).argmax(1) == y).float().mean().item()


CASES = {
    "VIB": (small_vib, lambda x, y: (x, y)),
    "CEB": (lambda: ib.CEB(4, 3, hidden=(8,)), lambda x, y: (x, y)),
    "DistributedIB": (lambda: ib.DistributedIB(4, 3), lambda x, y: (x, y)),
    "VDB": (lambda: ib.VDB(4, hidden=(8,)), lambda x, y: (x, y == 0)),
    "VGAN": (lambda: ib.VGAN(4, hidden=(8,)), lambda x, y: x),
    "MIB": (lambda: ib.MIB(4, 4, hidden=(8,)), lambda x, y: (blobs(seed=1)[0], x)),
    "GIB": (lambda: ib.GIB(4, 3), lambda x, y: communities(x=x)),
    "GIB.paper": (lambda: ib.GIB.paper(4, 3, components=2), lambda x, y: communities(x=x)),
    "DGI": (lambda: ib.DGI(4, 6), lambda x, y: communities(x=x)),
}


@pytest.mark.parametrize(("build", "data"), CASES.values(), ids=CASES)
def test_an_outlying_cell_is_named_and_fitted_as_the_columns_greatest(build, data):
    (x, y), pair, twin = blobs(), build(), build()
    given = spoilt(x)
    with pytest.warns(UserWarning, match=r"\[5, 1\], in row 5, is 9999"):
        fit(pair, data(given, y), epochs=2)
    assert given[5, 1] == 9999
    given[5, 1] = x[torch.arange(60) != 5, 1].max()
    fit(twin, data(given, y), epochs=2)
    assert_same_state(pair, snapshot(twin))


def test_outliers_elsewhere_are_named():
    x, y = blobs()
    graphs = marked_graphs(10)
    graphs[0].x = spoilt(graphs[0].x, 2)
    calls = {
        r"validation x\[5, 1\]": lambda: fit(small_vib(), (x, y), validation=(spoilt(x), y), epochs=1),
        r"y\[5\]": lambda: fit(small_vib(None), (x, spoilt(x)[:, 1]), epochs=1),
        r"DataLoader, x\[5, 1\]": lambda: fit(
            small_vib(), DataLoader(TensorDataset(spoilt(x), y), 16), epochs=1
        ),
        r"all graphs' x\[2, 1\], in graph 0": lambda: fit(ib.SubgraphIB(3, 2), graphs, epochs=1),
    }
    for message, call in calls.items():
        with pytest.warns(UserWarning, match=message):
            call()


def test_a_columns_real_tail_is_named_and_left_as_it_is():
    x, y = blobs(300)
    x[:9, 0] = 200 + 10 * torch.arange(9)
    with pytest.warns(UserWarning, match="in rows 1, 2, 3, 4, 5, ...; it may harm"):
        assert small_vib().screened((x, y), True)[0].equal(x)


def test_rare_flags_and_skewed_columns_are_no_outliers():
    x = torch.stack([torch.arange(500.0) == 7, torch.randn(500).exp(), torch.rand(500), torch.zeros(500)], 1)
    for rows in (x, x * torch.tensor([1, 1e-3, 1e-3, 1])):
        assert small_vib().screened((rows, torch.arange(500) % 3), True)[0].equal(rows)


@pytest.mark.parametrize("build", [small_vib, lambda: ib.DistributedIB(4, 3, hidden=(16,))])
def test_a_large_offset_costs_nothing(build, tmp_path):
    (x, y), (new, truth) = blobs(150), blobs(150, 1)
    x, new = (1.7e9 + 0.01 * each.double().numpy() for each in (x, new))
    fit(pair := build(), (x, y), beta=0.01, **QUICK)
    assert accuracy(pair, new, truth) > 0.93
    ib.save(pair, tmp_path)
    torch.testing.assert_close(ib.load(tmp_path).predict(new[:1]), pair.predict(new)[:1])


def test_an_offset_that_a_graph_cannot_hold_is_named():
    with pytest.warns(UserWarning, match="subtract its mean"):
        fit(ib.GIB(4, 3), communities(x=1.7e9 + blobs()[0].double()), epochs=1)
    with pytest.warns(UserWarning, match="subtract its mean"):
        ib.SubgraphIB(3, 2).prepare([g.update({"x": 1.7e9 + g.x.double()}) for g in marked_graphs(9)])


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
