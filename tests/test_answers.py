"""What only a bottleneck tells: brackets, rates and novelty for each row, CEB, and forgetting."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats
from sklearn.metrics import roc_auc_score
from torch.distributions import Normal, kl_divergence

import pyro_ib as ib
from benchmarks.bottleneck_gains import channel
from pyro_ib.information.dependence import dependence
from tests.helpers import blobs, communities, fit, one_line_error, small_vib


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


def test_novelty_finds_an_unseen_class_and_far_rows_and_is_saved(tmp_path):
    pair, (new, _) = small_vib(), blobs(900, 1)
    fit(pair, blobs(900), epochs=15, validation=0.4, learning_rate=0.01)
    unseen = new[:100] - 4 * torch.eye(4)[torch.arange(100) % 3] + 6 * torch.eye(4)[3]
    confident = 4 * new[:100]
    usual = pair.novelty(new)
    for rows in (unseen, confident):
        assert roc_auc_score([0] * 900 + [1] * 100, torch.cat([usual, pair.novelty(rows)])) > 0.97
    assert (usual > pair.novelty_threshold).float().mean() < 0.04
    assert (usual > 1).float().mean() == pytest.approx(math.exp(-1), abs=0.08)
    ib.save(pair, tmp_path)
    torch.testing.assert_close(ib.load(tmp_path).novelty(new), usual)
    torch.testing.assert_close(pair.novelty(new[:1]), usual[:1], atol=1e-3, rtol=0)


def test_novelty_says_what_it_lacks():
    pair, (x, _) = small_vib(), blobs()
    with one_line_error("pair.remember"):
        pair.novelty(x)
    pair.remember(x)
    assert pair.novelty(x + 50).min() > pair.novelty(x).max()
    fit(graph := ib.GIB(4, 3), communities(), epochs=1)
    with one_line_error("is for rows"):
        graph.novelty(communities())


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


def test_the_estimator_forgets_a_column_and_does_not_need_it_again():
    x, y, group = sites(120, 0)
    frame = pd.DataFrame(x.numpy(), columns=list("abcd")).assign(site=np.array(["north", "south"])[group])
    model = ib.VIBClassifier(forget="site", epochs=2, random_state=0).fit(frame, y.numpy())
    assert model.pair_._arguments["num_groups"] == 2
    np.testing.assert_array_equal(model.predict_proba(frame), model.predict_proba(frame.drop(columns="site")))
    assert model.novelty(frame).shape == model.rates(frame).shape == (120,)


def views(rows, seed):
    """Four noisy views of a class, of which each row lacks two."""
    stream, y = torch.Generator().manual_seed(seed), torch.arange(rows) % 3
    present = torch.rand(rows, 4, generator=stream).argsort(1) < 2
    whole = [2.5 * torch.eye(3 + n)[y] + torch.randn(rows, 3 + n, generator=stream) for n in range(4)]
    return tuple(view.where(present[:, [n]], torch.nan) for n, view in enumerate(whole)), y


def test_many_views_with_gaps_are_fused(tmp_path):
    pair, (train, y), (new, truth) = ib.MIB(3, 4, 5, 6, hidden=(16,), latent=4), views(400, 0), views(400, 1)
    fit(pair, train, epochs=30, learning_rate=0.01)
    fused = pair.encode(new, None)
    has = ~new[2].isnan().all(1)
    alone = ib.linear_probe(pair.encode(train, None), y, pair.encode(new[2][has], 2), truth[has])[0]
    assert ib.linear_probe(pair.encode(train, None), y, fused, truth)[0] > alone > 0.8
    assert pair.bounds(*new).relevance.value > 0.3
    ib.save(pair, tmp_path)
    torch.testing.assert_close(ib.load(tmp_path).encode(new, None), fused)
    only = tuple(view[has] if n == 2 else torch.full_like(view[has], torch.nan) for n, view in enumerate(new))
    torch.testing.assert_close(pair.encode(only, None), pair.encode(new[2][has], 2))


def test_a_row_that_lacks_one_of_two_views_costs_nothing():
    pair, (x, _) = ib.MIB(4, 2, hidden=(8,), dropout=0.0), blobs()
    second = x[:, :2].where(torch.arange(60)[:, None] < 40, torch.nan)
    gapped, whole = (
        ib.BetaELBO().terms(pair.model, pair.guide, *v) for v in ((x, second), (x[:40], x[:40, :2]))
    )
    torch.testing.assert_close(gapped.rates, whole.rates)
    assert pair.rates((x, second)).isnan().tolist() == [False] * 40 + [True] * 20
    with one_line_error("row 40 lacks view 1"):
        pair.encode((x, second), 1)
    second[0, 0] = torch.nan
    with one_line_error(r"view_2\[0, 0\] is nan"):
        fit(pair, (x, second))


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


def test_a_sweep_says_when_its_choice_is_no_better_than_chance():
    with pytest.warns(UserWarning, match="no better than chance"):
        swept = ib.sweep(
            small_vib(),
            (torch.randn(40, 4), torch.arange(40) % 3),
            [0, 0.1],
            seeds=1,
            epochs=5,
            progress=False,
        )
    assert not swept.beats_chance
    assert "no better than chance" in repr(swept)


@pytest.mark.parametrize(("beta", "signal"), [(10.0, True), (0.95, True), (0.3, False), (0.0, False)])
def test_a_dead_fit_is_named_and_beta_is_blamed_only_if_it_is_the_cause(beta, signal):
    (x, y), (new, truth) = blobs(300), blobs(300, 1)
    x, new = (0.3 * each * signal + torch.randn(300, 4) for each in (x, new))
    fit(pair := small_vib(), (x, y), beta=beta, epochs=60, learning_rate=0.02, validation=0.3)
    found = ib.diagnose(pair, (new, truth))
    assert ("information kept" if beta == 0.95 else "chance") in found.warnings
    assert ("lower beta" in repr(found).lower()) == signal
    assert "ok       0 of the code's" not in repr(found)
