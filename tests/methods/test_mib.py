import math

import pyro
import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torch.utils.data import DataLoader, TensorDataset

import pyro_ib as ib
from pyro_ib.core.sites import traced
from tests.cases import fit, one_line_error


def factor_views(rows=1000):
    """Each view holds the shared factor, blurred, and three columns of its own noise."""
    shared = torch.randn(rows, 1)
    return [torch.cat([shared + 0.2 * torch.randn(rows, 1), torch.randn(rows, 3)], 1) for _ in "ab"]


@pytest.mark.parametrize("critic", ["jensen-shannon", "infonce"])
def test_the_loss_is_the_critics_plus_beta_times_the_symmetrised_kl(critic):
    pair, views = ib.MIB(4, 4, latent=3, critic=critic).eval(), factor_views(7)
    pyro.set_rng_seed(1)
    terms = ib.BetaELBO(0.3, max_plate_nesting=1).terms(pair.model, pair.guide, *views)
    pyro.set_rng_seed(1)
    sites = traced(pair.model, pair.guide, *views)[1]
    scores = pair.model.critic(sites["z1"]["value"], sites["z2"]["value"])
    joint, shuffled = scores.diagonal(), scores[~torch.eye(7, dtype=torch.bool)]
    if critic == "infonce":
        distortion = nn.functional.cross_entropy(scores, torch.arange(7))
        bound = {"infonce_lower_bound": math.log(7) - distortion}
    else:
        distortion = nn.functional.softplus(-joint).mean() + nn.functional.softplus(shuffled).mean()
        bound = {"nwj_lower_bound": joint.mean() + 1 - shuffled.exp().mean()}
    first, second = pair.posterior(views[0], 0), pair.posterior(views[1], view=1)
    rate = (kl_divergence(first, second) + kl_divergence(second, first)).mean() / 2
    torch.testing.assert_close((terms.loss, terms.figures), (distortion + 0.3 * rate, bound))


def test_each_view_is_encoded_once_a_step():
    calls, encoders = [], [nn.Linear(4, 5), nn.Linear(4, 5)]
    pair = ib.MIB(4, 4, encoder_1=encoders[0], encoder_2=encoders[1])
    for encoder in encoders:
        encoder.register_forward_hook(lambda module, *_: calls.append(module))
    ib.BetaELBO(0.1, 3, max_plate_nesting=1).loss_and_grads(pair.model, pair.guide, *factor_views(8))
    assert calls == encoders


def test_the_critic_learns_the_density_ratio_of_correlated_gaussians():
    joint_normal = MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.8], [0.8, 1]]))
    pair = ib.MIB(1, 1, latent=8, hidden=(64,), dropout=0.0)
    fit(pair, joint_normal.sample((20_000,)).split(1, 1), beta=0, epochs=6, learning_rate=0.01)
    new = joint_normal.sample((4000,))
    exact = joint_normal.log_prob(new) - Normal(0, 1).log_prob(new).sum(1)
    found = pair.model.critic(
        pair.encode(new[:, :1], 0)[:, None], pair.encode(new[:, 1:], 1)[:, None]
    ).ravel()
    assert (found - exact).abs().mean() < 0.15
    bound = pair.bounds(*new.split(1, 1)).relevance
    assert bound.kind == "lower bound"
    assert -0.08 < bound.value + math.log(1 - 0.8**2) / 2 < 2 * bound.standard_error


def test_it_keeps_the_shared_factor_and_drops_more_noise_than_beta_zero():
    views, new, kept = factor_views(), factor_views()[0], {}
    for beta in (None, 0):
        pair = ib.MIB(4, 4, latent=8)
        fit(pair, views, beta=beta)
        z = pair.posterior(new, 0).sample()
        kept[beta] = [LinearRegression().fit(z, part).score(z, part) for part in new.split([1, 3], 1)]
    assert kept[None][0] > 0.7
    assert kept[None][1] < min(0.05, kept[0][1] / 3)


def test_a_few_hundred_wide_sparse_rows_are_enough():
    y = torch.arange(600) % 5
    topics = [0.004 + 0.06 * (torch.rand(5, width) < 0.15) for width in (2000, 900)]
    first, second = (torch.bernoulli(topic[y]) for topic in topics)
    pair = ib.MIB(2000, 900)
    fit(pair, (first[:300].to_sparse(), second[:300]), epochs=40)
    found = ib.retrieval_precision(pair.encode(first[300:]), y[300:], pair.encode(second[300:], 1), y[300:])
    assert found > 0.6


def test_unrelated_views_leave_the_critic_at_chance():
    with pytest.warns(UserWarning, match="at chance on the validation rows"):
        fit(ib.MIB(4, 4, hidden=(16,)), torch.randn(2, 600, 4).unbind(), epochs=10, validation=0.3)


def test_a_function_of_the_users_augments_twice_and_is_asked_for_on_loading(tmp_path):
    seen = []

    def jitter(rows):
        seen.append(rows + torch.randn_like(rows))
        return seen[-1]

    pair, x = ib.MIB(4, augment=jitter), factor_views(8)[0]
    pair.guide(x)
    assert not torch.equal(*seen)
    ib.save(pair, tmp_path)
    assert torch.equal(ib.load(tmp_path, augment=jitter).encode(x), pair.encode(x))


def test_image_augmentation_at_zero_changes_nothing_and_rotates_within_its_limit():
    off = dict.fromkeys(("rotation", "shear", "shift", "zoom", "stretch", "stroke", "dropout"), 0)
    dot = torch.zeros(200, 1, 21, 41)
    dot[:, :, 10, 28] = 1
    torch.testing.assert_close(ib.ImageAugmentation(**off)(dot), dot)
    turned = ib.ImageAugmentation(**{**off, "rotation": 30})(dot)[:, 0]
    down, right = (
        (turned * axis).sum((1, 2)) for axis in (torch.arange(21)[:, None] - 10, torch.arange(41) - 20)
    )
    assert 28 < down.atan2(right).rad2deg().abs().max() < 31
    assert ib.ImageAugmentation(**{**off, "dropout": 0.2})(dot * 0 + 1).mean() == pytest.approx(0.8, abs=0.01)


def test_masking_swaps_entries_within_their_column():
    table = torch.arange(4000.0).view(1000, 4)
    masked = ib.TableMasking(0.3)(table)
    assert torch.equal(masked % 4, table % 4)
    assert (masked != table).float().mean() == pytest.approx(0.3, abs=0.03)


def test_arviz_gets_both_codes_and_each_rows_rate():
    pair, views = ib.MIB(4, 4, latent=3), factor_views(9)
    exported = ib.to_arviz(pair, views, draws=5, batch_size=4)
    assert exported["posterior"]["z2"].shape == (1, 5, 9, 3)
    first, second = pair.posterior(views[0], 0), pair.posterior(views[1], 1)
    expected = (kl_divergence(first, second) + kl_divergence(second, first)) / 2
    torch.testing.assert_close(torch.tensor(exported["constant_data"]["rate"].values), expected)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ((torch.zeros(9, 4), torch.zeros(8, 2)), {}, "equal length"),
        ((torch.zeros(9, 4), torch.zeros(9, 4)), {}, r"view_2 must have shape \[rows, 2\]"),
        ((torch.zeros(1, 4), torch.zeros(1, 2)), {}, "at least 2 rows"),
        ((torch.zeros(9, 4), torch.zeros(9, 2)), {"batch_size": 1}, "at least 2 rows"),
        (DataLoader(TensorDataset(torch.zeros(9, 4), torch.zeros(9, 2)), 4), {}, "drop_last"),
        ((torch.zeros(9000, 4), torch.zeros(9000, 2)), {"batch_size": 9000}, "limit of 8,192"),
        (torch.zeros(9, 4), {}, "needs two views"),
    ],
)
def test_bad_views_are_refused_by_their_cause(data, options, cause):
    with one_line_error(cause):
        fit(ib.MIB(4, 2), data, epochs=1, **options)
