import torch
from torch.distributions import kl_divergence

from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.nn.spherical import Spherical


def test_a_spherical_gaussian_has_the_draws_and_the_kl_of_the_diagonal_one():
    parts = [torch.rand(shape, dtype=torch.float64) + 0.1 for shape in ((5, 3), (5, 1), (3,), (1,))]
    parts, results = [each.requires_grad_() for each in parts], []
    for kind in (diagonal_normal, Spherical):
        torch.manual_seed(0)
        posterior, prior = kind(*parts[:2]).expand([2, 5]), kind(*parts[2:]).expand([2, 5])
        draw, rate = posterior.rsample(), kl_divergence(posterior, prior)
        results.append([draw, rate, *torch.autograd.grad((draw.sum(-1) * rate).sum(), parts)])
    torch.testing.assert_close(*results)
