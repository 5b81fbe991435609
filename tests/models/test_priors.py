import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as td
from torch import nn

import pyro_ib as ib
from pyro_ib.distributions.mixture import GaussianMixture
from tests.cases import blobs, fit, small_vib


def torchs_mixture(logits, loc, scale):
    return td.MixtureSameFamily(td.Categorical(logits=logits), td.Independent(td.Normal(loc, scale), 1))


@given(st.integers(1, 6), st.integers(1, 5), st.lists(st.integers(1, 3), max_size=2), st.integers(0, 99))
def test_the_mixtures_density_and_gradients_match_torchs(components, dimensions, batch, seed):
    torch.manual_seed(seed)
    shapes = [(components,), (components, dimensions), (components, dimensions), (*batch, dimensions)]
    leaves = logits, loc, log_scale, z = [
        torch.randn(s, dtype=torch.float64).requires_grad_() for s in shapes
    ]
    results = []
    for family in (GaussianMixture, torchs_mixture):
        density = family(logits, loc, log_scale.exp()).log_prob(z)
        results.append([density, *torch.autograd.grad(density.sum(), leaves)])
    torch.testing.assert_close(*results)


def test_the_mixture_keeps_its_digits_far_from_the_origin():
    parameters = torch.zeros(3), 1000 + torch.randn(3, 4), torch.full((3, 4), 0.5)
    z = 1000 + torch.randn(20, 4)
    torch.testing.assert_close(
        GaussianMixture(*parameters).log_prob(z), torchs_mixture(*parameters).log_prob(z)
    )


def test_the_mixtures_draws_have_its_moments():
    parameters = (
        torch.tensor([0.0, 1.0]),
        torch.tensor([[-2.0, 0], [1, 3]]),
        torch.tensor([[0.5, 1], [2, 0.1]]),
    )
    draws, exact = GaussianMixture(*parameters).expand([200]).sample([200]), torchs_mixture(*parameters)
    torch.testing.assert_close(draws.mean((0, 1)), exact.mean, atol=0.05, rtol=0)
    torch.testing.assert_close(draws.var((0, 1)), exact.variance, atol=0, rtol=0.05)


def test_a_learnt_mixture_tightens_the_rate_bound_of_a_clustered_code():
    x, y = blobs(120)
    rates = []
    for prior in (ib.NormalPrior(2), ib.MixturePrior(2, 6)):
        pair = small_vib(prior=prior)
        fit(pair, (x, y), beta=0.05, epochs=400, learning_rate=0.03)
        rates.append(pair.bounds(x).rate.value)
    assert 0.95 * torch.tensor(3.0).log() < rates[1] < 0.85 * rates[0]


@pytest.mark.parametrize(
    "family", [td.Normal, td.Laplace, lambda loc, _: td.MultivariateNormal(loc, torch.eye(2))]
)
def test_a_users_prior_may_return_a_plain_torch_distribution(family):
    class Prior(nn.Module):
        def __init__(self):
            super().__init__()
            self.loc = nn.Parameter(torch.ones(2))

        def forward(self):
            return family(self.loc, 1.0)

    pair, (x, y) = small_vib(prior=Prior()), blobs()
    assert pair.model(x).shape == y.shape
    fit(pair, (x, y), epochs=5)
    assert (pair.model.prior.loc < 1).all()
