"""What only a bottleneck tells: brackets, rates and novelty for each row, CEB, and forgetting."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch.distributions import Normal, kl_divergence

import pyro_ib as ib
from benchmarks.bottleneck_gains import channel
from tests.cases import blobs, communities, small_vib


@pytest.mark.parametrize(("width", "noise", "widest"), [(1, 1.0, 0.2), (3, 0.5, 0.6), (8, 0.2, math.inf)])
def test_the_bracket_holds_a_gaussian_channels_information(width, noise, widest):
    truth, pair = width * math.log(1 + noise**-2) / 2, channel(noise)
    for seed in range(5):
        bounds = pair.bounds(torch.randn(400, width), draws=1, seed=seed)
        low, high = bounds.bracket
        assert low <= truth <= high < low + widest
        assert bounds.rate_lower.value <= bounds.rate_lower.ceiling == pytest.approx(math.log(400))
    assert "lies between" in str(bounds)


def test_the_bracket_agrees_with_quadrature_where_the_kl_is_loose():
    def density(z):
        return (stats.norm.pdf(z, -1, 0.8) + stats.norm.pdf(z, 1, 0.8)) / 2

    truth = (
        integrate.quad(lambda z: -density(z) * np.log(density(z)), -8, 8)[0] - stats.norm(0, 0.8).entropy()
    )
    bounds = channel(0.8).bounds(torch.tensor([[-1.0], [1.0]]).repeat(1500, 1))
    assert bounds.bracket == pytest.approx((truth, truth), abs=0.04)
    assert bounds.rate.value > 2 * truth


def test_every_gaussian_code_has_a_bracket():
    x, y = blobs()
    found = [
        small_vib().bounds(x, y),
        ib.VDB(4).bounds(x, y == 0),
        ib.GIB(4, 3).bounds(communities()),
        ib.DGI(4, 6, gaussian=True).bounds(communities()),
    ]
    for bounds in found:
        assert 0 <= bounds.bracket[0] <= min(bounds.bracket[1], math.log(60))
        assert bounds.rate_lower.value <= bounds.rate_upper.value


def test_the_curve_draws_the_bracket():
    swept = ib.sweep(
        small_vib(), blobs(150), [0.01, 0.3], seeds=1, epochs=40, learning_rate=0.02, progress=False
    )
    assert (swept.curve["rate_low"] <= swept.curve["rate_high"]).all()
    (bars,) = (each for each in ib.plots.plot_curve(swept).collections if "bracket" in each.get_label())
    ends = np.array(bars.get_segments())[..., 0]
    np.testing.assert_allclose(ends, swept.curve[["rate_low", "rate_high"]])


def test_a_rows_rate_is_its_kl():
    pair, (x, _) = small_vib(), blobs()
    expected = kl_divergence(pair.posterior(x).base_dist, Normal(0.0, 1.0)).sum(1)
    torch.testing.assert_close(pair.rates(x), expected)
    graph, data = ib.GIB(4, 3), communities()
    assert graph.rates(data).mean().item() == pytest.approx(graph.bounds(data).rate.value, rel=0.1)
