"""Arguments that would have no effect are named."""

import pytest
from torch import nn

import pyro_ib as ib
from tests.cases import blobs, communities, fit, one_line_error, small_vib

X, Y = blobs(300)


def normed():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU())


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
