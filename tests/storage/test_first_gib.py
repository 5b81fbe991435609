"""The frozen network answers on any graph as its release did, and cannot be trained."""

import pytest
import torch

import pyro_ib as ib
from tests.cases import FIXTURES, communities, fit, one_line_error


@pytest.fixture(scope="module")
def pair():
    return ib.load(FIXTURES / "8e050f7" / "models" / "gib-cat")


def test_it_predicts_in_minibatches_and_measures_its_rate(pair):
    data = communities(30)
    torch.testing.assert_close(pair.predict(data, batch_size=8, fanout=[None] * 8), pair.predict(data))
    assert pair.bounds(data, draws=2).rate.kind == "upper bound"


def test_what_it_cannot_do_is_refused_by_name(pair):
    with one_line_error("FirstGIB.*fit a new ib.GIB"):
        fit(pair, communities())
    with one_line_error("no gradient.*fit a new ib.GIB"):
        pair.as_module()
