"""The relevance of decoders that are right by construction, against closed forms and brute force."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.signal import lfilter

import pyro_ib as ib
from pyro_ib.core.measuring import Measured
from pyro_ib.diagnostics.findings import chance
from pyro_ib.information.baselines import constant_log_likelihood
from pyro_ib.information.contrastive import Predictions
from tests.cases import blobs, communities, fit, one_line_error, small_vib


def pair_of(likelihood, noise=1e-3):
    """A code that is the input, with a little noise, and a fixed decoder. NaN marks a gap."""

    def guide(x, y):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(x, noise).to_event(1))

    def model(x, y):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(x.shape[1]), 1.0).to_event(1))
            pyro.sample("y", likelihood(z).mask(~y.isnan()).to_event(1), obs=y.nan_to_num(1))

    return ib.Pair(model, guide, vectorize=True)


def assert_close_below(figure, truth, share=0.85):
    assert figure.kind == "lower bound"
    assert share * truth < figure.value + 2 * figure.standard_error
    assert figure.value - 3 * figure.standard_error < truth


@pytest.mark.parametrize("gaps", [0.0, 0.3])
def test_outputs_with_one_shared_noise_count_once(gaps):
    x = torch.randn(1000, 1)
    y = (x + torch.randn(1000, 1) + 0.01 * torch.randn(1000, 5)).where(torch.rand(1000, 5) >= gaps, torch.nan)
    found = pair_of(lambda z: dist.Normal(z.expand(*z.shape[:-1], 5), 1.0)).bounds(x, y, 1)
    assert_close_below(found.relevance, math.log(2) / 2)


def test_an_output_that_reveals_anothers_noise_is_used():
    x, noise = torch.randn(2, 1000, 1)
    y = torch.cat([x + noise, noise + 0.3 * torch.randn(1000, 1)], 1)
    found = pair_of(lambda z: dist.Normal(z * torch.tensor([1.0, 0.0]), 1.0)).bounds(x, y, 1)
    assert_close_below(found.relevance, math.log(1 + 1.09 / 0.09) / 2)


def test_a_skewed_target_is_not_credited_with_a_gaussians_entropy():
    x = torch.randint(2, (1000, 1)).float()
    y = 10 * x + 0.01 * torch.randn(1000, 1)
    assert_close_below(pair_of(lambda z: dist.Normal(10 * z, 0.02)).bounds(x, y, 1).relevance, math.log(2))


def test_many_labels_and_counts_reach_their_known_information():
    x = torch.randint(2, (1000, 40)).float()
    flips = (torch.rand(1000, 40) < 0.3).float()
    labels = pair_of(lambda z: dist.Bernoulli(logits=(2 * z - 1) * math.log(7 / 3)))
    truth = 40 * (math.log(2) - stats.entropy([0.3, 0.7]))
    assert_close_below(labels.bounds(x, (x - flips).abs(), 1).relevance, truth)
    assert "chance" not in ib.diagnose(labels, (x[:200], (x - flips).abs()[:200])).warnings

    joint = stats.poisson.pmf(np.arange(40), [[1], [5]])
    found = pair_of(lambda z: dist.Poisson(1 + 4 * z)).bounds(x[:, :1], torch.poisson(1 + 4 * x[:, :1]), 1)
    assert_close_below(found.relevance, ib.mutual_information(joint))


def test_a_code_whose_noise_imitates_correlated_labels_is_no_better_than_chance():
    y = torch.bernoulli(torch.sigmoid(3 * torch.randn(200, 1)).expand(200, 8))
    pair = pair_of(lambda z: dist.Bernoulli(logits=3 * z.expand(*z.shape[:-1], 8)), noise=1.0)
    found = ib.diagnose(pair, (0.01 * torch.randn(200, 1), y))
    assert found.table.loc["chance", "value"] > 1
    assert "chance" in found.warnings


@pytest.mark.parametrize(
    "family",
    [
        lambda a: dist.Bernoulli(logits=a),
        lambda a: dist.Poisson(a.exp()),
        lambda a: dist.Normal(a, a.exp()),
        lambda a: dist.Laplace(a, 2.0),
        lambda a: dist.Categorical(logits=torch.stack([a, -a, 0 * a], -1)),
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_scores_are_the_log_likelihoods_of_the_known_entries(family, axis):
    parameters, known, items = torch.randn(6, 3).double(), torch.rand(6, 3) < 0.7, torch.tensor([4, 0, 3])
    y = family(parameters).sample()
    expected = (family(parameters).log_prob(y[:, None]) * known[:, None]).sum(-1)[items][:, items]
    parameters, y, known = (each.movedim(0, axis) for each in (parameters, y, known))
    found = Predictions(family(parameters), y, known, axis).scores(items)
    torch.testing.assert_close(found.log_softmax(1), expected.log_softmax(1))


def test_chance_is_the_same_family_at_its_maximum_likelihood():
    y, known = dist.Gamma(3.0, 2.0).sample((300, 2)), torch.rand(300, 2) < 0.8
    columns = [y[known[:, column], column].numpy() for column in range(2)]
    for start, family, fixed in [
        (dist.Gamma(torch.ones(5, 2), 1.0), stats.gamma, {"floc": 0}),
        (dist.LogNormal(torch.ones(5, 2), 1.0), stats.lognorm, {"floc": 0}),
        (dist.Normal(torch.ones(5, 2), 1.0), stats.norm, {}),
    ]:
        expected = sum(family.logpdf(each, *family.fit(each, **fixed)).sum() for each in columns)
        assert constant_log_likelihood(start, y, known).sum().item() == pytest.approx(expected, abs=0.01)
    assert constant_log_likelihood(dist.Binomial(3, torch.full((5, 2), 0.5)), y.round(), known) is None


def linear_vae(posterior_scale):
    """x = z + noise, both standard, so p(x) = N(0, 2) and the exact posterior is N(x / 2, 1 / 2)."""

    def model(x):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(z, 1.0).to_event(1), obs=x.flatten(1))

    def guide(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(x.flatten(1) / 2, posterior_scale).to_event(1))

    return ib.Pair(model, guide, vectorize=True)


def test_a_vaes_predictive_density_is_log_p_of_x():
    x = 2**0.5 * torch.randn(300, 2, 1)
    exact = dist.Normal(0.0, 2**0.5).log_prob(x).sum().item() / 300
    assert ib.log_predictive_density(linear_vae(0.5**0.5), (x,), draws=2).value == pytest.approx(
        exact, abs=1e-4
    )
    assert ib.log_predictive_density(linear_vae(1.5), (x,)).value == pytest.approx(exact, abs=0.03)
    found = linear_vae(0.5**0.5).bounds(x)
    assert found.elbo.value == pytest.approx(exact, abs=0.03)
    assert found.elbo.value == pytest.approx(-found.distortion.value - found.rate.value)
    assert small_vib().bounds(*blobs()).elbo is None


@pytest.mark.covers("log_predictive_density:groups", "log_predictive_density:ordered")
def test_standard_errors_count_groups_and_blocks():
    pair = pair_of(lambda z: dist.Normal(z, 1.0))
    groups = torch.randperm(1000) % 20
    x = torch.randn(1000, 1)
    y = x + torch.randn(20, 1)[groups]
    by_group = dist.Normal(x, 1.0).log_prob(y)[groups.argsort(), 0].view(20, 50).mean(1)
    found = ib.log_predictive_density(pair, (x, y), draws=1, groups=groups)
    assert found.standard_error == pytest.approx(by_group.std().item() / 20**0.5, rel=0.01)

    rng, found, by_row = np.random.default_rng(0), [], []
    for _ in range(30):
        y = x + torch.tensor(lfilter([0.31], [1, -0.95], rng.normal(size=(1100, 1)), axis=0)[100:]).float()
        found.append(ib.log_predictive_density(pair, (1e-3 * x, y - x), draws=1))
        by_row.append(ib.log_predictive_density(pair, (1e-3 * x, y - x), draws=1, ordered=False))
    spread = np.std([each.value for each in found])
    assert 0.65 < np.mean([each.standard_error for each in found]) / spread < 1.4
    assert np.mean([each.standard_error for each in by_row]) / spread < 0.4


@pytest.mark.covers("Pair.bounds:groups", "Pair.bounds:ordered")
def test_every_figure_of_bounds_counts_groups_and_blocks():
    pair, groups = pair_of(lambda z: dist.Normal(z, 1.0), noise=0.3), torch.arange(400) // 20
    x = torch.randn(20, 1)[groups] + 0.01 * torch.randn(400, 1)
    data = x, x + torch.randn(20, 1)[groups]
    by_row = pair.bounds(*data, ordered=False)
    for options in ({"groups": groups, "ordered": False}, {"ordered": True}, {}):
        found = pair.bounds(*data, **options)
        for name in ("rate", "rate_lower", "relevance"):
            assert getattr(found, name).standard_error > 1.5 * getattr(by_row, name).standard_error


def test_figures_on_training_rows_are_marked_even_after_saving(tmp_path):
    fit(pair := small_vib(), blobs(200), validation=0.2, epochs=2)
    ib.save(pair, tmp_path / "pair")
    for each in (pair, ib.load(tmp_path / "pair")):
        seen, new = each.bounds(*blobs(200)), each.bounds(*blobs(200, 1))
        assert (seen.relevance.kind, new.relevance.kind) == ("in-sample", "lower bound")
        assert "do not hold for new data" in str(seen)
        assert "new data" not in str(new)
    assert ib.log_predictive_density(pair, blobs(200), draws=2).kind == "in-sample"
    assert "held out" in ib.diagnose(pair, blobs(200)).warnings


def test_a_graphs_training_nodes_are_not_scored_as_new_ones():
    data = communities()
    data.val_mask = ~data.train_mask
    fit(pair := ib.GIB(data.num_features, int(data.y.max()) + 1), data, epochs=2)
    assert ib.log_predictive_density(pair, data, data.train_mask, draws=2).kind == "in-sample"
    assert ib.log_predictive_density(pair, data, draws=2).kind == "estimate"
    with pytest.raises(ValueError, match="was trained on these items"):
        ib.bayesian_head(pair, (data, data.y.where(data.train_mask, -1)))


def test_an_entropy_does_not_serve_targets_with_gaps():
    with one_line_error("some rows have gaps"):
        pair_of(lambda z: dist.Normal(z, 1.0)).bounds(
            torch.ones(2, 2), [[1.0, 1.0], [1.0, np.nan]], entropy=1.0
        )


def with_decoder(observe):
    def guide(x, y):
        with pyro.plate("rows", len(x), dim=-1):
            pyro.sample("z", dist.Normal(x, 1e-3))

    def model(x, y):
        with pyro.plate("rows", len(x), dim=-1):
            observe(pyro.sample("z", dist.Normal(x.new_zeros(()), 1.0)), y)

    return ib.Pair(model, guide)


def autoregressive(z, y):
    pyro.sample("y", dist.Normal(torch.stack([z, y[:, 0]], -1), torch.tensor([1.0, 0.1])).to_event(1), obs=y)


def in_a_second_plate(z, y):
    with pyro.plate("outputs", 2, dim=-2):
        pyro.sample("y", dist.StudentT(100.0, z, 1.0), obs=y.T)


def joint_gaussian(z, y):
    covariance = torch.tensor([[1.0, 1.0], [1.0, 1.01]])
    pyro.sample("y", dist.MultivariateNormal(torch.stack([z, z], -1), covariance), obs=y)


def enumerated_mixture(z, y):
    side = pyro.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
    pyro.sample("y", dist.Normal((z + 0.2 * side - 0.1)[..., None], torch.ones(2)).to_event(1), obs=y)


@pytest.mark.parametrize("observe", [autoregressive, in_a_second_plate, joint_gaussian, enumerated_mixture])
def test_a_users_likelihood_of_any_form_gets_a_close_lower_bound(observe):
    x = torch.randn(256)
    first = x + torch.randn(256)
    data = x, torch.stack([first, first + 0.1 * torch.randn(256)], 1)
    pair = with_decoder(observe)
    assert_close_below(pair.bounds(*data, 1).relevance, math.log(2) / 2)


def test_a_family_that_cannot_be_refitted_is_judged_by_the_contrastive_bound():
    def mixture(z, y):
        parts = dist.Normal(torch.stack([z, -z], -1), 0.3)
        pyro.sample("y", dist.MixtureSameFamily(dist.Categorical(torch.ones(len(z), 2)), parts), obs=y)

    x = torch.randn(100)
    y = x * torch.randn(100).sign() + 0.3 * torch.randn(100)
    assert chance(Measured(with_decoder(mixture), (x, y), 1), None).advice is None
    assert chance(Measured(with_decoder(mixture), (x, y.roll(1)), 1), None).advice
