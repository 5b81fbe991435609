import arviz as az
import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.utils.data import DataLoader, TensorDataset

import pyro_ib as ib
from tests.helpers import blobs, fit, small_vib


@pytest.fixture
def pair():
    pair = small_vib()
    fit(pair, blobs(), beta=0.2, epochs=60, learning_rate=0.03)
    return pair


def test_each_group_holds_what_it_says(pair):
    x, y = blobs(20)
    found = ib.to_arviz(pair, (x, y), draws=2000, batch_size=7)
    z, posterior = found["posterior"]["z"], pair.posterior(x)
    assert z.dims == found["prior"]["z"].dims == ("chain", "draw", "row", "latent")
    mean, deviation = posterior.mean.numpy(), posterior.stddev.numpy()
    assert stats.kstest(((z.values - mean) / deviation).ravel(), "norm").pvalue > 0.001
    assert stats.kstest(found["prior"]["z"].values.ravel(), "norm").pvalue > 0.001
    rate = ((mean**2 + deviation**2 - 1) / 2 - np.log(deviation)).sum(-1)
    np.testing.assert_allclose(found["constant_data"]["rate"], rate, rtol=1e-4)
    log_p = special.log_softmax(pair.model.likelihood.linear(torch.tensor(z.values)).detach(), -1)
    np.testing.assert_allclose(found["log_likelihood"]["y"], log_p[..., np.arange(20), y], atol=1e-5)
    shares = np.eye(3)[found["posterior_predictive"]["y"].values[0]].mean(0)
    np.testing.assert_allclose(shares, pair.predict(x, draws=2000), atol=0.04)
    np.testing.assert_array_equal(found["observed_data"]["y"], y)


def test_arviz_summarises_it_and_opens_its_file(pair, tmp_path):
    found = ib.to_arviz(pair, DataLoader(TensorDataset(*blobs(5)), 2), draws=50)
    found.to_netcdf(str(tmp_path / "posterior.nc"), engine="h5netcdf")
    opened = az.from_netcdf(str(tmp_path / "posterior.nc"))
    means = az.summary(opened, var_names=["z"], kind="stats", round_to="none")["mean"]
    np.testing.assert_allclose(
        means, found["posterior"]["z"].mean(("chain", "draw")).values.ravel(), atol=1e-4
    )


def test_unlabelled_rows_are_predicted_but_not_scored(pair):
    found = ib.to_arviz(pair, (blobs(5)[0], [-1, -1, 2, -1, 1]), draws=9, batch_size=2)
    assert found["posterior_predictive"]["y"].shape == (1, 9, 5)
    assert found["log_likelihood"]["row"].values.tolist() == [2, 4]
    assert found["observed_data"]["y"].sel(row=4) == 1
    assert "log_likelihood" not in ib.to_arviz(pair, blobs(5)[0], draws=9)


@pytest.mark.parametrize(
    ("options", "dim"),
    [({"classes": 2, "multilabel": True}, "label"), ({"classes": None, "outputs": 2}, "output")],
)
def test_a_targets_own_axis_is_named(options, dim):
    found = ib.to_arviz(small_vib(**options), (blobs(5)[0], torch.ones(5, 2)), draws=9)
    assert found["posterior_predictive"]["y"].dims == ("chain", "draw", "row", dim)
    assert found["log_likelihood"]["y"].dims == ("chain", "draw", "row")
