"""The estimators of a layer's information, and the plane."""

import pytest
import torch

import pyro_ib as ib
from tests.cases import blobs, fit, small_vib


@pytest.mark.filterwarnings("ignore:.*near its ceiling")
def test_estimators_warn_of_their_own_bias():
    t, y = torch.randn(400, 3), torch.arange(400) % 4
    for estimate in (lambda: ib.binned_information(t, y, bins=12), lambda: ib.kernel_information(t, y, 0.02)):
        with pytest.warns(UserWarning, match="mostly bias"):
            found = estimate().relevance
        assert found.baseline == pytest.approx(found.value, rel=0.15)
    honest = ib.binned_information(y[:, None] + 0.1 * t[:, :1], y, bins=4).relevance
    assert honest.baseline < 0.05 < 1.3 < honest.value
    assert ib.decoder_information(t, y).baseline < 0.02


def test_the_plane_measures_a_codes_draws():
    pair, data = small_vib(), blobs(600)
    fit(pair, data, beta=10.0, epochs=15, learning_rate=0.02)
    plane = ib.InformationPlane(
        pair, [pair.guide.encoder], data, estimator=lambda t, y: ib.binned_information(t, y, 2)
    )
    plane.record(0)
    assert plane.table["relevance"][0] < 0.02
