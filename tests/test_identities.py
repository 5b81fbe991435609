"""The identities that MIB and DGI rest on, on tables small enough to sum over."""

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy

import pyro_ib as ib
from pyro_ib.models.critic import jensen_shannon


def information(joint, first, second, given=()):
    """I(first; second | given), for tuples of axes."""

    def of(*axes):
        return entropy(joint.sum(tuple(set(range(joint.ndim)) - set(axes))).ravel())

    return of(*first, *given) + of(*second, *given) - of(*first, *second, *given) - of(*given)


def conditional(stream, *shape):
    return stream.dirichlet(np.ones(shape[-1]), shape[:-1])


seeds = given(st.integers(0, 10_000).map(np.random.default_rng))


@seeds
def test_the_sufficiency_identity(stream):
    joint = conditional(stream, 12).reshape(4, 3, 1) * conditional(stream, 4, 1, 3)
    x, y, z = (0,), (1,), (2,)
    lost = information(joint, x, y, z)
    assert information(joint, x, z) == pytest.approx(
        information(joint, x, z, y) + information(joint, x, y) - lost
    )
    assert lost == pytest.approx(information(joint, x, y) - information(joint, y, z))


@seeds
def test_a_code_sufficient_for_a_mutually_redundant_view_keeps_all_of_the_label(stream):
    # Each view is a shared symbol and private noise, and the label depends on the symbol alone.
    symbol, (first, second, label) = conditional(stream, 3), (conditional(stream, 3, 2) for _ in range(3))
    views = np.einsum("s,sa,st,sb,sy->satby", symbol, first, np.eye(3), second, label).reshape(6, 6, 2)
    v1, v2, y, z = (0,), (1,), (2,), (3,)
    assert information(views, v1, y, v2) == pytest.approx(0, abs=1e-12) == information(views, v2, y, v1)
    for code, sufficient in ((np.arange(6) // 2, True), (np.arange(6) // 4, False)):
        joint = views[..., None] * np.eye(3)[code][:, None, None]
        assert (information(joint, v1, v2, z) < 1e-12) == sufficient
        assert (information(joint, v1 + v2, y) - information(joint, z, y) < 1e-12) == sufficient


@given(st.lists(st.integers(0, 5), min_size=2, max_size=6))
def test_dgis_error_bound_is_least_for_an_injective_readout(readout):
    count, summaries = len(readout), np.bincount(readout) / len(readout)
    joint = np.eye(len(summaries))[readout] / count
    best_error = np.minimum(joint, summaries / count).sum() / 2
    assert best_error <= (summaries**2).sum() / 2 + 1e-12
    assert (best_error == pytest.approx(1 / (2 * count))) == (len(set(readout)) == count)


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
