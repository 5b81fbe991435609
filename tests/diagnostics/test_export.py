import warnings

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam
from scipy import special, stats
from torch.distributions import Bernoulli, Normal
from torch.utils.data import DataLoader, TensorDataset

import pyro_ib as ib
from pyro_ib.diagnostics.export import assembled
from tests.cases import CASES, as_data, blobs, communities, fit, one_line_error, small_vib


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
    np.testing.assert_allclose(found["decoder_log_likelihood"]["y"], log_p[..., np.arange(20), y], atol=1e-5)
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
    assert found["predictions"]["y"].shape == (1, 9, 5)
    assert found["posterior_predictive"]["row"].equals(found["observed_data"]["row"])
    assert found["decoder_log_likelihood"]["row"].values.tolist() == [2, 4]
    assert found["observed_data"]["y"].sel(row=4) == 1
    assert "decoder_log_likelihood" not in ib.to_arviz(pair, blobs(5)[0], draws=9)


def test_loo_cannot_run_on_one_fit_or_on_chains(pair):
    for fits in (pair, [pair, pair]):
        with pytest.raises((TypeError, KeyError, AttributeError), match=r"log.likelihood"):
            az.loo(ib.to_arviz(fits, blobs(10), 30))


def test_a_reparametrised_site_is_no_target():
    def model(x, y):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_ones(()), 2.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    def guide(x, y):
        with pyro.plate("rows", len(x)):
            pyro.sample("z_decentered", dist.Normal(x, 1.0))

    pair = ib.Pair(poutine.reparam(model, {"z": LocScaleReparam(0.0)}), guide)
    assert list(ib.to_arviz(pair, tuple(torch.randn(2, 9)), 3)["observed_data"].data_vars) == ["y"]


def test_a_graphs_observations_line_up_with_their_predictions():
    found = ib.to_arviz(ib.GIB(4, 3, latent=2), communities(), 3)
    assert found["posterior_predictive"]["node"].equals(found["observed_data"]["node"])
    assert found["predictions"].sizes["node"] == 60 > found["observed_data"].sizes["node"]


def test_the_head_refuses_the_rows_that_the_pair_was_fitted_to(pair):
    with one_line_error("was trained on these items"):
        ib.bayesian_head(pair, blobs())


def test_arvizs_predictive_checks_take_unlabelled_rows_and_chains():
    x = blobs(40)[0]
    data, pair = (x, x[:, 0].where(torch.arange(40) % 4 > 0, torch.nan)), small_vib(None)
    found = ib.to_arviz(pair, data, 100)
    assert (found["posterior_predictive"]["y"] < found["observed_data"]["y"]).shape == (1, 100, 30)
    assert ib.to_arviz([pair, pair], data, 5)["posterior_predictive"]["y"].shape == (2, 5, 30)


@pytest.mark.parametrize(
    ("options", "dim"),
    [({"classes": 2, "multilabel": True}, "label"), ({"classes": None, "outputs": 2}, "output")],
)
def test_a_targets_own_axis_is_named(options, dim):
    found = ib.to_arviz(small_vib(**options), (blobs(5)[0], torch.ones(5, 2)), draws=9)
    assert found["posterior_predictive"]["y"].dims == ("chain", "draw", "row", dim)
    assert found["decoder_log_likelihood"]["y"].dims == ("chain", "draw", "row")


def test_the_users_names_are_coordinates_and_survive_a_file(tmp_path):
    x, y = blobs(6)
    frame = pd.DataFrame(x.numpy(), index=list("abcdef"))
    ib.to_arviz(small_vib(), (frame, y.where(y > 0, -1)), 5, coords={"class": ["p", "q/r", "s"]}).to_netcdf(
        str(tmp_path / "named.nc"), engine="h5netcdf"
    )
    found = az.from_netcdf(str(tmp_path / "named.nc"))
    assert list(found["prior_predictive"]["row"].values) == list("abcdef")
    assert list(found["decoder_log_likelihood"]["row"].values) == list("bcef")
    assert found["predictions"]["probability"].sel({"class": "q/r", "row": "a"}).shape == (1, 5)
    for coords, message in (({"row": range(7)}, "7 names for 6"), ({"node": []}, "dimension 'node'")):
        with one_line_error(message):
            ib.to_arviz(small_vib(), x, coords=coords)


def test_draws_are_cut_to_the_size_allowed():
    with pytest.warns(UserWarning, match="to stay within max_bytes"):
        found = ib.to_arviz(small_vib(), blobs(), max_bytes=50_000)
    groups = ("posterior", "prior", "posterior_predictive", "prior_predictive", "decoder_log_likelihood")
    assert 40_000 < sum(each.nbytes for group in groups for each in found[group].data_vars.values()) <= 50_000


@pytest.mark.parametrize("name", [name for name in CASES if name != "dgi"])
def test_every_method_exports_alone_and_as_chains(name):
    pairs, data = [CASES[name].build() for _ in range(2)], as_data(CASES[name].inputs())
    assert ib.to_arviz(pairs[0], data, 3)["prior"].sizes["draw"] == 3
    rates = ib.to_arviz(pairs, data, 3)["posterior"]["rate"]
    assert rates.shape[:2] == (2, 3)
    assert np.isfinite(rates).all()


def test_r_hat_over_fits_tells_whether_they_agree():
    (x, y), pairs = blobs(300), [small_vib() for _ in range(3)]
    for seed, pair in enumerate(pairs):
        fit(pair, (x, y if seed < 2 else y.roll(1)), beta=0.3, epochs=60, learning_rate=0.02, seed=seed)
    alike, unlike = (
        az.rhat(ib.to_arviz(each, x[:9]))["probability"].median() for each in (pairs[:2], pairs[1:])
    )
    assert alike < 1.1 < 1.3 < unlike


@pytest.mark.slow
def test_the_mean_of_drawn_edges_is_their_probability():
    pairs, data = [ib.GIB(4, 3, kind, latent=2) for kind in ("bernoulli", "categorical")], communities(20)
    drawn = ib.to_arviz(pairs, data, 300)["posterior"]["edge_drawn"].mean("draw")
    np.testing.assert_allclose(drawn, [pair.edge_probabilities(data) for pair in pairs], atol=0.08)


@pytest.mark.parametrize("tail", [0.2, 0.9])
def test_k_hat_finds_a_known_tail_and_is_arvizs(tail):
    # The tail is 3 √3600 draws, a whole number: the two lines of ArviZ round a fraction differently.
    logs = -tail * np.log(np.random.default_rng(0).random(3600))
    found = assembled(
        {
            "posterior": {"w": (("chain", "draw"), logs[None])},
            "log_likelihood": {"y": (("chain", "draw", "row"), -np.c_[logs, logs][None])},
        },
        small_vib(),
        {},
    )
    with warnings.catch_warnings(action="ignore"):
        theirs = az.loo(found, pointwise=True, reff=1.0).pareto_k.values[0]
    assert ib.pareto_k(logs).item() == pytest.approx(theirs, abs=0.005)
    assert ib.pareto_k(logs).item() == pytest.approx(tail, abs=0.15)
    assert ib.pareto_k(np.zeros((100, 2))).tolist() == [-np.inf] * 2


@pytest.mark.parametrize("classes", [2, None])
def test_loo_with_the_bayesian_head_is_leave_one_out_by_brute_force(classes):
    pair, x = small_vib(classes, latent=1), blobs(40)[0]
    signal = pair.encode(x)[:, 0]
    y = (signal - signal.mean()) / signal.std() + torch.randn(40)
    found = ib.bayesian_head(pair, (x, y > 0 if classes else y), 400, warmup=60)
    features, y = torch.tensor(found["constant_data"]["features"].values[:, 0]), y.double()
    if classes:  # Only the differences between the two classes' parameters matter.
        grid = torch.cartesian_prod(*[torch.linspace(-8, 8, 161)] * 2).double()
        law, spread = Bernoulli(logits=grid[:, :1] + grid[:, 1:] * features), 2.5 * 2**0.5
    else:
        grid = torch.cartesian_prod(*[torch.linspace(-1.5, 1.5, 51)] * 3).double()
        law, spread = (
            Normal(y.mean() + y.std() * (grid[:, :1] + grid[:, 1:2] * features), y.std() * grid[:, 2:].exp()),
            2.5,
        )
    fits = law.log_prob((y > 0).double() if classes else y)
    joint = fits.sum(1, keepdim=True) - grid.square().sum(1, keepdim=True) / (2 * spread**2)
    exact = joint.logsumexp(0) - (joint - fits).logsumexp(0)
    loo = az.loo(found, pointwise=True)
    np.testing.assert_allclose(loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i, exact, atol=0.15)
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(exact.sum().item(), abs=0.4)
    assert az.rhat(found)["weight"].max() < 1.05
    assert az.ess(found)["weight"].min() > 100
    assert not found["sample_stats"]["diverging"].any()
