"""Priors that see a class or a group."""

import numpy as np
import pyro
import pytest
import torch
from torch.distributions import kl_divergence

import pyro_ib as ib
from pyro_ib.information.dependence import dependence
from tests.cases import blobs, fit, one_line_error, small_vib


def test_ceb_pays_only_for_what_lies_beyond_the_class():
    pair, (x, y) = ib.CEB(4, 3, latent=2, hidden=(16,)), blobs(300, 1)
    fit(pair, blobs(300), beta=1.0, epochs=100, learning_rate=0.02)
    assert (pair.predict(x).argmax(1) == y).float().mean() > 0.95  # VIB keeps nothing at this β.
    within, whole = pair.bounds(x, y), pair.bounds(x)
    assert (within.rate.quantity, within.rate_lower.quantity, whole.rate.quantity) == ("I(X;Z|Y)",) * 2 + (
        "I(X;Z)",
    )
    assert within.bracket[0] < 0.3 < 0.9 < whole.bracket[1]
    prior = pair.model.prior(y).base_dist
    assert within.rate.value == pytest.approx(
        kl_divergence(pair.posterior(x).base_dist, prior).sum(1).mean().item()
    )


def sites(rows, seed):
    x, y = blobs(rows, seed)
    group = torch.arange(rows) // 3 % 2
    return x + 3 * group[:, None] * torch.tensor([1.0, 0, 0, 1]), y, group


def test_a_code_forgets_its_group_and_beta_zero_does_not():
    (x, y, group), found = sites(1500, 1), {}
    for beta in (None, 0.0):
        pair = ib.VIB(4, 3, latent=2, hidden=(32,), num_groups=2)
        fit(pair, sites(4000, 0), beta=beta, epochs=60 if beta is None else 10, learning_rate=0.01)
        assert (pair.predict(x).argmax(1) == y).float().mean() > 0.93
        found[beta] = ib.diagnose(pair, (x, y, group))
    assert found[None].table.at["group", "value"] < 0.56 < 0.6 < found[0.0].table.at["group", "value"]
    assert "group" in set(found[0.0].warnings) - set(found[None].warnings)
    assert pair.bounds((x, y, group)).rate.quantity == "I(X;Z|S)"
    with one_line_error("a group for each row"):
        fit(pair, (x, y))
    with one_line_error(r"group\[3\] is 2"):
        fit(pair, (x, y, 2 * group))


def test_a_forgetting_fit_gets_no_credit_for_what_the_group_tells():
    x, group = torch.randn(600, 4), torch.arange(600) % 2
    data = x, group.where(torch.arange(600) % 20 > 1, 1 - group), group
    options = {"epochs": 30, "learning_rate": 0.02, "seeds": 1, "progress": False}
    with pytest.warns(UserWarning, match="no better than chance"):
        swept = ib.sweep(small_vib(2, num_groups=2), data, [0.01], **options)
    assert "chance" in ib.diagnose(swept.best, (torch.randn(600, 4), *data[1:])).warnings


def test_the_dependence_is_unbiased_and_sees_shapes_and_shrunken_directions():
    group = torch.arange(400) % 2

    def mean(change):
        return np.mean([dependence(change(torch.randn(400, 2)), group, 2).item() for _ in range(20)])

    assert abs(mean(lambda z: z)) < 0.005
    assert mean(lambda z: z * (1 + group[:, None])) > 0.03
    assert mean(lambda z: torch.stack([z[:, 0], z[:, 0] + 0.01 * (z[:, 1] + group)], 1)) > 0.03


def test_the_forgetting_penalty_is_a_rate_that_pyros_own_elbo_counts_alike():
    pair, data = small_vib(num_groups=2), sites(60, 0)
    torch.manual_seed(0)
    terms = ib.BetaELBO(1.0, max_plate_nesting=1).terms(pair.model, pair.guide, *data)
    torch.manual_seed(0)
    stock = pyro.infer.TraceMeanField_ELBO().loss(pair.model, pair.guide, *data)
    assert stock == pytest.approx(60 * terms.loss.item(), rel=1e-5)
    torch.manual_seed(0)
    penalty = 100 * dependence(pair.guide.posterior(data[0]).mean, data[2], 2)
    torch.testing.assert_close(terms.rates["group"], penalty)


def test_diagnose_makes_no_probe_of_a_single_group():
    x, y, group = sites(30, 0)
    pair = small_vib(num_groups=2)
    assert not list(pair.findings(x, y, 0 * group))
    assert len(list(pair.findings(x, y, group))) == 1
