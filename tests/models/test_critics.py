"""The identities that MIB and DGI rest on, on tables small enough to sum over."""

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

import pyro_ib as ib
from pyro_ib.models.critics import GUESSING_LOSS, jensen_shannon


def information(joint, first, second, given=()):
    """I(first; second | given), for tuples of axes."""

    def of(*axes):
        return entropy(joint.sum(tuple(set(range(joint.ndim)) - set(axes))).ravel())

    return of(*first, *given) + of(*second, *given) - of(*first, *second, *given) - of(*given)


def conditional(stream, *shape):
    return stream.dirichlet(np.ones(shape[-1]), shape[:-1])


seeds = given(st.integers(0, 10_000).map(np.random.default_rng))


def ours(joint, first, second, given=()):
    """The library's value of ``information``."""
    groups = [first, second, given] if given else [first, second]
    kept = [axis for group in groups for axis in group]
    table = np.einsum(joint, range(joint.ndim), kept)
    table = table.reshape([np.prod([joint.shape[axis] for axis in group]) for group in groups])
    return float((ib.conditional_mutual_information if given else ib.mutual_information)(table))


@seeds
def test_the_sufficiency_identity_holds_for_a_discrete_pairs_code(stream):
    table = conditional(stream, 12).reshape(4, 3)
    pair = ib.DiscreteIB(table, 4).double()
    pair.guide.logits.data = torch.tensor(stream.normal(size=(4, 4)))
    joint, bounds = table[..., None] * pair.encode().numpy()[:, None], pair.bounds()
    x, y, z = (0,), (1,), (2,)
    assert ours(joint, x, z, y) == pytest.approx(information(joint, x, z, y))
    assert bounds.rate.value == pytest.approx(ours(joint, x, z, y) + bounds.relevance.value)
    assert ours(joint, x, y, z) == pytest.approx(bounds.relevance.ceiling - bounds.relevance.value)


@seeds
def test_a_code_sufficient_for_a_mutually_redundant_view_keeps_all_of_the_label(stream):
    # Each view is a shared symbol and private noise, and the label depends on the symbol alone.
    symbol, (first, second, label) = conditional(stream, 3), (conditional(stream, 3, 2) for _ in range(3))
    views = np.einsum("s,sa,st,sb,sy->satby", symbol, first, np.eye(3), second, label).reshape(6, 6, 2)
    v1, v2, y, z = (0,), (1,), (2,), (3,)
    for code, sufficient in ((np.arange(6) // 2, True), (np.arange(6) // 4, False)):
        joint = views[..., None] * np.eye(3)[code][:, None, None]
        assert ours(joint, v1, v2, z) == pytest.approx(information(joint, v1, v2, z), abs=1e-12)
        assert (ours(joint, v1, v2, z) < 1e-12) == sufficient
        assert (ours(joint, v1 + v2, y) - ours(joint, z, y) < 1e-12) == sufficient


@given(st.lists(st.integers(0, 5), min_size=2, max_size=6))
def test_the_best_critic_gains_twice_the_jensen_shannon_divergence_and_most_for_an_injective_readout(readout):
    count, summaries = len(readout), np.bincount(readout) / len(readout)
    joint = np.eye(len(summaries))[readout] / count
    apart = np.broadcast_to(summaries / count, joint.shape)
    logits = torch.tensor(np.log(joint[:, readout].clip(1e-30) / apart[:, readout]))
    loss = ib.BetaELBO().loss(
        lambda: jensen_shannon(logits.diagonal(), logits, pyro.plate("rows", count)), lambda: None
    )
    assert GUESSING_LOSS - loss == pytest.approx(
        2 * jensenshannon(joint.ravel(), apart.ravel()) ** 2, abs=1e-9
    )
    injective = 2 * jensenshannon(np.eye(count).ravel(), np.ones(count**2)) ** 2
    assert (GUESSING_LOSS - loss > injective - 1e-9) == (len(set(readout)) == count)


def test_the_critics_sites_are_least_at_the_density_ratio_where_the_bound_is_tight():
    counts = torch.tensor([[3.0, 1.0], [1.0, 3.0]])
    first, second = torch.tensor([[0, 0]] * 3 + [[0, 1], [1, 0]] + [[1, 1]] * 3).T
    logits = (counts / 2).log().requires_grad_()

    def model():
        jensen_shannon(logits[first, second], logits[first[:, None], second], pyro.plate("rows", 8))

    terms = ib.BetaELBO().terms(model, lambda: None)
    assert torch.autograd.grad(terms.loss, logits)[0].abs().max() < 1e-6
    assert terms.figures["nwj_lower_bound"] == pytest.approx(
        information(counts.numpy(), (0,), (1,)), abs=1e-6
    )
