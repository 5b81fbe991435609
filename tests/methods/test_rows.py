"""What VIB, CEB and DistributedIB share."""

import numpy as np
import pandas as pd
import pytest
import torch

import pyro_ib as ib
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
