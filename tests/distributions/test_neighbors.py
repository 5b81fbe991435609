"""The two distributions over neighbours, and the sparse product, against brute force."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from torch.distributions import kl_divergence

from pyro_ib.graphs.plan import Sampling
from pyro_ib.guides.gib_paper import neighbor_posterior
from pyro_ib.models.gib_paper import neighbor_prior
from pyro_ib.nn.sparse import Pattern

# Node 0 has three candidates, node 1 none, node 2 two, and node 3 none.
SETS = Pattern.of(sparse.csr_array(np.array([[0, 1, 1, 1], [0] * 4, [1, 0, 0, 1], [0] * 4])))
LOGITS = torch.tensor([[0.3, -1.0, 1.2, 0.5, -0.7]], dtype=torch.float64)
KINDS = {"bernoulli": Sampling(None, 0.3, None), "draws": Sampling(2, 0.5, None)}
both_kinds = pytest.mark.parametrize("sampling", KINDS.values(), ids=KINDS)


def outcomes(sampling, logits):
    """Return the probability of every vector of counts, by listing each toss or each ordered draw."""
    table = Counter()
    if sampling.draws is None:
        for kept in itertools.product((0, 1), repeat=5):
            table[kept] = math.prod(p if c else 1 - p for c, p in zip(kept, logits.sigmoid(), strict=True))
        return table
    probs = torch.cat([logits[:3].softmax(0), logits[3:].softmax(0)])
    for picks in itertools.product(range(3), range(3), (3, 4), (3, 4)):
        table[tuple(picks.count(place) for place in range(5))] += probs[list(picks)].prod()
    return table


@both_kinds
def test_the_kl_and_log_prob_match_enumeration(sampling):
    posterior, prior = neighbor_posterior(sampling, LOGITS, SETS), neighbor_prior(sampling, 1, SETS, LOGITS)
    q = outcomes(sampling, LOGITS[0])
    r = outcomes(sampling, torch.full_like(LOGITS[0], sampling.alpha).logit())
    torch.testing.assert_close(kl_divergence(posterior, prior), sum(q[k] * (q[k] / r[k]).log() for k in q))
    values = torch.tensor(list(q), dtype=torch.float64)[:, None]
    torch.testing.assert_close(posterior.log_prob(values).exp(), torch.stack(list(q.values())))
    torch.testing.assert_close(prior.log_prob(values).exp(), torch.stack(list(r.values())))
    torch.testing.assert_close(posterior.inclusion[0], sum(q[k] * (torch.tensor(k) > 0) for k in q))


@both_kinds
def test_draws_are_whole_and_have_the_exact_frequencies(sampling):
    draws = neighbor_posterior(sampling, LOGITS, SETS).rsample((40_000,))[:, 0]
    seen, exact = Counter(map(tuple, draws.tolist())), outcomes(sampling, LOGITS[0])
    assert seen.keys() <= exact.keys()
    for key, probability in exact.items():
        assert abs(seen[key] / 40_000 - probability) < 4 * (probability / 40_000) ** 0.5


@both_kinds
def test_a_hard_draw_carries_the_gradient_of_its_mean(sampling):
    logits, weights = LOGITS.clone().requires_grad_(), torch.arange(5.0)
    found = torch.autograd.grad(
        (neighbor_posterior(sampling, logits, SETS).rsample() * weights).sum(), logits
    )
    mean = sum(p * (torch.tensor(k) * weights).sum() for k, p in outcomes(sampling, logits[0]).items())
    torch.testing.assert_close(found, torch.autograd.grad(mean, logits))


@pytest.mark.parametrize("draws", [None, 2])
def test_cold_soft_draws_stay_finite_and_near_the_mean(draws):
    logits = (8 * LOGITS).float().requires_grad_()
    posterior = neighbor_posterior(Sampling(draws, 0.5, 0.05), logits, SETS)
    soft = posterior.rsample((20_000,))
    assert (soft != soft.round()).any()
    torch.testing.assert_close(soft.mean(0), posterior.mean, atol=0.01, rtol=0)
    assert torch.autograd.grad(posterior.log_prob(soft).sum(), logits)[0].isfinite().all()


@given(st.integers(1, 6), st.integers(1, 6), st.floats(0, 1), st.sampled_from([(), (2,), (3, 1)]))
def test_the_sparse_product_and_its_gradients_match_the_dense_ones(rows, columns, density, batch):
    pattern = Pattern.of(sparse.csr_array(np.random.default_rng(0).random((rows, columns)) < density))
    entries = torch.randn(*batch, len(pattern), dtype=torch.float64, requires_grad=True)
    dense = torch.randn(2, columns, 3, dtype=torch.float64, requires_grad=True)
    matrix = entries.new_zeros(*batch, rows, columns)
    matrix[..., pattern.row, pattern.column] = entries
    results = [pattern.times(entries, dense), matrix @ dense]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(r.sin().sum(), [entries, dense]) for r in results))
