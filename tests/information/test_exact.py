import itertools
import math

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import SVI, Predictive, TraceEnum_ELBO
from scipy.optimize import minimize_scalar
from scipy.special import entr

import pyro_ib as ib
from tests.cases import fit, one_line_error

NOISY_BIT = np.array([[9, 1], [1, 9]])


def table(seed, shape=(6, 3)):
    return np.random.default_rng(seed).dirichlet(np.full(math.prod(shape), 0.5)).reshape(shape)


@pytest.mark.parametrize("beta", [0, 0.01, 0.3, 0.63, 0.639, 0.641, 0.7, 2])
def test_the_noisy_bit_on_both_sides_of_the_critical_beta(beta):
    def point(q):
        return [math.log(2) - entr(p) - entr(1 - p) for p in (q, 0.9 * q + 0.1 * (1 - q))]

    best = minimize_scalar(lambda q: np.dot([beta, -1], point(q)), bounds=(0, 0.5), options={"xatol": 1e-12})
    found = ib.discrete_ib(NOISY_BIT, beta)
    assert [found.rate, found.relevance] == pytest.approx(point(best.x), abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_no_hard_clustering_beats_the_solver_whose_figures_are_its_encoders(seed):
    joint, betas = table(seed), np.array([0, 0.02, 0.1, 0.3])
    joint[2], joint[:, 1] = 0, joint[:, 1] * (seed > 0)
    found = ib.discrete_ib(joint, betas, 3)

    def point(encoder):
        return ib.mutual_information(joint.sum(1)[:, None] * encoder), ib.mutual_information(
            encoder.T @ joint
        )

    hard = np.array([point(np.eye(3)[list(each)]) for each in itertools.product(range(3), repeat=6)])
    assert (found.objective <= (betas[:, None] * hard[:, 0] - hard[:, 1]).min(1) + 1e-9).all()
    np.testing.assert_allclose(
        [point(e) for e in found.encoder], np.c_[found.rate, found.relevance], atol=1e-9
    )
    np.testing.assert_allclose(found.encoder.sum(-1), 1)


def test_the_curve_rises_is_concave_and_is_the_same_from_samples():
    rng = np.random.default_rng(0)
    x = rng.integers(5, size=400)
    y = (x + rng.integers(3, size=400)) // 2
    curve = ib.discrete_curve(np.histogram2d(x, y, (5, 4))[0])
    steps = curve.diff().iloc[1:]
    assert (steps["relevance"] <= curve["beta"].shift().iloc[1:] * steps["rate"] + 1e-9).all()
    assert (steps["relevance"] >= curve["beta"].iloc[1:] * steps["rate"] - 1e-9).all()
    named = ib.discrete_curve([*np.array(list("abcde"))[x], None], [*y, 1])
    np.testing.assert_allclose(named, curve, atol=1e-4)
    assert len(ib.plots.plot_curve(curve).lines[0].get_xdata()) == 50


def test_the_gaussian_curve_is_the_scalar_formula_and_ignores_linear_maps():
    curve = ib.gaussian_curve([[1, 0.8], [0.8, 1]], 1)
    np.testing.assert_allclose(curve["relevance"], -np.log(1 - 0.64 * (1 - np.exp(-2 * curve["rate"]))) / 2)
    assert list(curve["rate"] > 0) == list(curve["beta"] < 0.64)
    pairs, mix = np.kron([[1, 0.8], [0.8, 1]], np.eye(2)), np.kron(np.eye(2), [[2, 1], [0, 3]])
    np.testing.assert_allclose(ib.gaussian_curve(mix @ pairs @ mix.T, 2), curve * [1, 2, 2], atol=1e-12)


@pytest.mark.parametrize("particles", [1, 3])
def test_the_enumerated_loss_is_the_sum_by_hand(particles):
    joint = torch.tensor(table(0)).float()
    pair = ib.DiscreteIB(joint, 4)
    for parameter in pair.parameters():
        parameter.data.normal_()
    q, r, decoder = pair.encode(), pair.model.prior.softmax(0), pair.model.decoder.log_softmax(1)
    expected = 0.3 * (joint.sum(1) @ (q * (q / r).log()).sum(1)) - (joint * (q @ decoder)).sum()
    assert ib.BetaELBO(0.3, particles).loss(pair.model, pair.guide) == pytest.approx(
        expected.item(), rel=1e-5
    )


def test_enumeration_along_a_chain_matches_pyros():
    first, second, likelihood = torch.rand(3), torch.rand(3, 2), torch.rand(2)

    def model():
        pyro.sample("a", pyro.distributions.Categorical(torch.ones(3)))
        b = pyro.sample("b", pyro.distributions.Categorical(torch.ones(2)))
        with pyro.plate("one", 1):
            pyro.sample("y", pyro.distributions.Bernoulli(likelihood[b]), obs=torch.ones(1))

    @pyro.infer.config_enumerate
    def guide():
        pyro.sample(
            "b",
            pyro.distributions.Categorical(second[pyro.sample("a", pyro.distributions.Categorical(first))]),
        )

    assert ib.BetaELBO().loss(model, guide) == pytest.approx(TraceEnum_ELBO().loss(model, guide), rel=1e-5)


@pytest.mark.parametrize(("clusters", "beta", "stock"), [(6, 0.1, True), (2, 0.05, True), (3, 0.2, False)])
def test_svi_reaches_the_solvers_objective(clusters, beta, stock, tmp_path):
    pair = ib.DiscreteIB(table(1), clusters)
    if stock:
        svi = SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 0.1}), ib.BetaELBO(beta))
        for _ in range(600):
            svi.step()
    else:
        fit(pair, None, beta=beta)
    ib.save(pair, tmp_path)
    bounds, best = ib.load(tmp_path).bounds(), ib.discrete_ib(table(1), beta, clusters).objective
    assert -1e-6 < beta * bounds.rate.value - bounds.relevance.value - best < 1e-3


def test_the_pair_keeps_the_contract():
    pair = ib.DiscreteIB(table(0), 2)
    assert Predictive(pair.model, guide=pair.guide, num_samples=5)()["t"].shape == (5, 6, 1)
    assert "t -> y" in pyro.render_model(pair.model).source
    draws = ib.to_arviz(pair, None, 2000)["posterior"]["t"].mean(["chain", "draw"])
    np.testing.assert_allclose(draws, pair.encode()[:, 1], atol=0.02)
    torch.testing.assert_close(pair.double().predict([4, 0]).sum(1), torch.ones(2).double())
    pair.to("meta")
    ib.BetaELBO(0.1).differentiable_loss(pair.model, pair.guide).backward()
    assert all(parameter.grad.is_meta for parameter in pair.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ib.discrete_ib([[1, -1]], 0.1), "cannot be negative"),
        (lambda: ib.DiscreteIB(np.zeros((2, 2))), "all zero"),
        (lambda: ib.discrete_ib(NOISY_BIT, [0.1, -1]), "beta must be"),
        (lambda: ib.discrete_curve(np.arange(1e5), np.zeros(100_000)), "over the limit.* bins"),
        (lambda: ib.gaussian_curve([[1, 2], [2, 1]], 1), "positive definite"),
        (lambda: fit(ib.DiscreteIB(NOISY_BIT), NOISY_BIT), "give it no data"),
    ],
)
def test_bad_input_is_named(call, message):
    with one_line_error(message):
        call()
