"""What VIB, CEB and DistributedIB share."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import pyro_ib as ib
from pyro_ib.utils.sparse import SparseTable
from tests.cases import blobs, fit, one_line_error, small_vib

METHODS = [ib.VIB, ib.CEB, ib.DistributedIB]
X, Y = blobs(90)
NAMES = np.array(["wren", "auk", "owl"])


@pytest.mark.parametrize(
    "build",
    [
        small_vib,
        lambda: small_vib(None),
        lambda: small_vib(num_groups=2),
        lambda: ib.CEB(4, 3, hidden=(8,)),
        lambda: ib.DistributedIB(4, 3, hidden=(8,)),
    ],
)
def test_as_module_has_the_gradient_of_its_own_output(build):
    module = build().double().as_module(draws=4)
    x = torch.randn(2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(module(x).square().sum(), x)[0].abs().sum() > 0
    assert torch.autograd.gradcheck(module, x, fast_mode=True)


@pytest.mark.parametrize("method", METHODS)
def test_labels_may_be_strings_and_are_saved(method, tmp_path):
    named, numbered = method(4, 3, hidden=(8,)), method(4, 3, hidden=(8,))
    fit(named, (X, NAMES[Y]), epochs=2)
    fit(numbered, (X, torch.tensor([2, 0, 1])[Y]), epochs=2)
    ib.save(named, tmp_path)
    loaded = ib.load(tmp_path)
    assert loaded.classes == ["auk", "owl", "wren"]
    assert torch.equal(loaded.predict(X), numbered.predict(X))
    assert loaded.prepare((X[:2], ["wren", "owl"]))[1].tolist() == [2, 1]
    with one_line_error("fitted to class numbers"):
        numbered.bounds(X, NAMES[Y])


@pytest.mark.covers("VIB:classes", "CEB:classes", "DistributedIB:classes")
@pytest.mark.parametrize("method", METHODS)
def test_the_classes_may_be_named_in_any_order(method):
    pair = method(4, 3, classes=NAMES)
    assert pair.prepare((X[:2], ["wren", "owl"]))[1].tolist() == [0, 2]
    with one_line_error(r"y\[1\] is 'emu'"):
        pair.prepare((X[:2], ["wren", "emu"]))
    with one_line_error("3 different strings"):
        method(4, 3, classes=["auk", "auk", "owl"])


@pytest.mark.parametrize(
    "form", [list, pd.Series, pd.Categorical, pd.DataFrame, lambda y: pd.Series(y, dtype="string")]
)
def test_a_missing_string_is_an_unlabelled_row(form):
    assert small_vib(2).prepare((X[:3], form(["yes", None, "no"])))[1].tolist() == [1, -1, 0]


def test_a_wild_target_is_refused_by_its_row_in_the_data_given():
    y = X[:, 0].clone()
    y[71] = 999999
    for options in ({}, {"validation": 0.3}, {"epochs": 2}):
        with one_line_error(r"y\[71\] is 999999"):
            ib.fit(small_vib(None), (X, y), progress=False, **options)


@pytest.mark.parametrize("method", METHODS)
def test_sparse_rows_give_the_dense_fit_and_stay_sparse(method):
    dense = X.where(X > 1, 0)
    table = sparse.csr_array(dense.numpy())
    pair, twin = method(4, 3, hidden=(8,)), method(4, 3, hidden=(8,))
    assert isinstance(pair.prepare((table, Y))[0], SparseTable)
    fit(pair, (table, Y), epochs=2)
    fit(twin, (dense, Y), epochs=2)
    for call in ("predict", "encode", "rates", "novelty"):
        torch.testing.assert_close(
            getattr(pair, call)(table), getattr(twin, call)(dense), atol=1e-3, rtol=1e-3
        )
    assert pair.bounds(table, Y).rate.value == pytest.approx(twin.bounds(dense, Y).rate.value, rel=1e-3)
    if method is ib.DistributedIB:
        pd.testing.assert_frame_equal(pair.feature_information(table), twin.feature_information(dense))
        pd.testing.assert_frame_equal(pair.told_apart(table, 1), twin.told_apart(dense, 1))


@pytest.mark.parametrize("count", [3, 30])
def test_a_code_for_missing_cells_does_not_ruin_a_fit(count):
    x, new = torch.randn(500, 3), torch.randn(500, 3)
    y = x[:, 0] > 0
    x[:count, 0] = -9999
    pair = ib.VIB(3, 2, hidden=(16,))
    fit(pair, (x, y), epochs=20, learning_rate=0.02)
    assert (pair.predict(new).argmax(1) == (new[:, 0] > 0)).float().mean() > 0.95


def test_a_regression_holds_out_rows_unless_it_is_told_its_length():
    data, options = (X, X[:, 0]), {"seed": 0, "progress": False}
    default, validated = small_vib(None), small_vib(None)
    ib.fit(default, data, **options)
    ib.fit(validated, data, validation=0.15, **options)
    assert torch.equal(default.predict(X), validated.predict(X))
    assert "val_loss" not in ib.fit(small_vib(None), data, epochs=1, **options)
    assert ib.DistributedIB(4).recipe.validation == 0.15


@pytest.mark.covers("VIB.bounds:groups", "VIB.bounds:ordered")
def test_the_error_of_a_bound_counts_groups_or_blocks():
    pair, x = small_vib(), torch.randn(10, 4).repeat_interleave(20, 0) + 0.01 * torch.randn(200, 4)
    by_row = pair.bounds(x, ordered=False).rate.standard_error
    assert pair.bounds(x, ordered=True).rate.standard_error > 1.5 * by_row
    assert pair.bounds(x, ordered=False, groups=torch.arange(200) // 20).rate.standard_error > 3 * by_row


def test_a_lone_far_target_is_brought_in_and_a_long_tail_is_not():
    pair, y = small_vib(None, outputs=2), torch.linspace(-1, 1, 90)[:, None].repeat(1, 2)
    y[:, 1] = (5 * y[:, 1]).exp()
    y[3, 1] = torch.nan
    spoilt = y.clone()
    spoilt[71, 0] = 15
    found = pair.screened((X, spoilt), training=True)[1]
    assert found[71, 0] == pytest.approx(3, abs=0.15)
    found[71, 0] = y[71, 0]
    torch.testing.assert_close(found, y, equal_nan=True, atol=0, rtol=0)
