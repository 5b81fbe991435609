import math

import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import distributions as dist
from pyro.contrib.autoname import scope
from pyro.infer import ELBO, SVI, TraceMeanField_ELBO

import pyro_ib as ib
from tests.cases import assert_same_state, blobs, one_line_error, small_vib, snapshot


def loss_and_gradients(elbo, pair, *inputs):
    pyro.set_rng_seed(3)
    loss = elbo.differentiable_loss(pair.model, pair.guide, *inputs)
    return [loss, *torch.autograd.grad(loss, list(pair.parameters()))]


@pytest.mark.parametrize("mixture", [False, True])
@pytest.mark.parametrize(("particles", "vectorised"), [(1, False), (3, False), (3, True)])
def test_equals_pyros_mean_field_elbo_at_beta_one(mixture, particles, vectorised):
    pair, (x, y) = small_vib(prior=ib.MixturePrior(2, 3) if mixture else None).double(), blobs()
    options = {"num_particles": particles, "vectorize_particles": vectorised, "max_plate_nesting": 1}
    ours = ib.BetaELBO(1.0, **options)
    assert isinstance(ours, ELBO)
    theirs = loss_and_gradients(TraceMeanField_ELBO(**options), pair, x, y)
    torch.testing.assert_close(loss_and_gradients(ours, pair, x, y), [value / len(x) for value in theirs])


@given(st.integers(1, 40), st.floats(0, 5))
def test_the_loss_per_item_ignores_the_batch_size(copies, beta):
    pair, (x, y) = small_vib().double(), blobs(3)
    pair.model.likelihood.linear.weight.data.zero_()  # The draw no longer matters, so the match is exact.
    elbo = ib.BetaELBO(beta)
    assert elbo.loss(pair.model, pair.guide, x.repeat(copies, 1), y.repeat(copies)) == pytest.approx(
        elbo.loss(pair.model, pair.guide, x, y)
    )


def two_rate_model(subsample=None):
    with pyro.plate("rows", 10, subsample_size=subsample):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("b", dist.Normal(0.0, 1.0))
        pyro.sample("c", dist.Normal(0.0, 1.0), infer={"per": 5})
        pyro.sample("y", dist.Normal(0 * a, 1.0), obs=torch.tensor(0.0))
    pyro.factor("bonus", torch.tensor(0.25))


def two_rate_guide(subsample=None):
    with pyro.plate("rows", 10, subsample_size=subsample):
        pyro.sample("a", dist.Normal(1.0, 1.0))
        pyro.sample("b", dist.Normal(2.0, 1.0), infer={"rate": "rest"})
        pyro.sample("c", dist.Normal(3.0, 1.0), infer={"rate": "rest", "per": 5})


@pytest.mark.parametrize("subsample", [None, 4])
def test_named_rates_denominators_and_factors_match_the_closed_form(subsample):
    terms = ib.BetaELBO({"a": 0.1, "rest": 0.01}).terms(two_rate_model, two_rate_guide, subsample)
    distortion = 0.5 * math.log(2 * math.pi) - 0.25 / 10
    assert terms.distortion.item() == pytest.approx(distortion)
    assert {name: rate.item() for name, rate in terms.sites.items()} == pytest.approx(
        {"a": 0.5, "b": 2, "c": 9}
    )
    assert terms.loss.item() == pytest.approx(distortion + 0.1 * 0.5 + 0.01 * 11)


def test_a_deterministic_site_costs_nothing_and_an_infinite_rate_is_left_out_at_beta_zero():
    def model():
        pyro.deterministic("double", 2 * pyro.sample("z", dist.Uniform(0.0, 1.0)))
        pyro.factor("f", torch.tensor(-2.0))

    terms = ib.BetaELBO(0).terms(model, lambda: pyro.sample("z", dist.Normal(0.5, 1e-3)))
    assert (terms.loss.item(), terms.rates["z"].item()) == (2.0, math.inf)


def test_beta_zero_gives_the_prior_no_gradient():
    pair = small_vib(prior=ib.MixturePrior(2, 3))
    ib.BetaELBO(0).loss_and_grads(pair.model, pair.guide, *blobs())
    assert not pair.model.prior.loc.grad.any()
    assert pair.guide.encoder.head.weight.grad.any()


def test_particles_lower_the_variance():
    pair, data = small_vib(), blobs(6)
    one, many = (
        torch.tensor([ib.BetaELBO(0, n).loss(pair.model, pair.guide, *data) for _ in range(100)])
        for n in (1, 25)
    )
    assert 3.5 < one.std() / many.std() < 7


def test_the_module_form_owns_every_parameter():
    pair = small_vib()
    loss = ib.BetaELBO(0.1)(pair.model, pair.guide)
    loss(*blobs()).backward()
    assert (
        set(loss.parameters())
        == {p for p in pair.parameters() if p.grad is not None}
        == set(pair.parameters())
    )


def test_two_pairs_in_one_step_both_train():
    pairs = [small_vib(), small_vib()]

    def both(half):
        def run(*data):
            for index, pair in enumerate(pairs):
                with scope(prefix=str(index)):
                    getattr(pair, half)(*data)

        return run

    before = [snapshot(pair) for pair in pairs]
    SVI(both("model"), both("guide"), pyro.optim.Adam({"lr": 0.1}), ib.BetaELBO(0.1)).step(*blobs())
    for pair, state in zip(pairs, before, strict=True):
        assert not any(torch.equal(value, state[name]) for name, value in pair.named_parameters())


def test_stock_svi_takes_no_step_on_a_non_finite_loss():
    pair, (x, y) = small_vib(), blobs()
    before = snapshot(pair)
    svi = SVI(pair.model, pair.guide, pyro.optim.Adam({}), ib.BetaELBO(0.1))
    with pyro.validation_enabled(False), one_line_error("no step was taken", FloatingPointError):
        svi.step(x * math.nan, y)
    assert_same_state(pair, before)


def draws(name, law, **options):
    return lambda: pyro.sample(name, law, **options)


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (draws("typo", dist.Normal(0.0, 1.0)), "no prior of that name"),
        (draws("z", dist.Normal(torch.zeros(2), 1.0).to_event(1)), "event shape"),
        (pyro.poutine.scale(draws("z", dist.Normal(0.0, 1.0)), 0.1), "scaled differently"),
        (draws("f", dist.Normal(0.0, 1.0), obs=torch.tensor(1.0)), "belong in the model"),
    ],
)
def test_a_guide_that_would_give_a_wrong_rate_is_refused(guide, message):
    with one_line_error(message):
        ib.BetaELBO().loss(draws("z", dist.Normal(0.0, 1.0)), guide)


def test_a_beta_for_an_unknown_rate_is_refused():
    with one_line_error(r"\['a', 'rset'\].*\['a', 'rest'\]"):
        ib.BetaELBO({"a": 1, "rset": 1}).loss(two_rate_model, two_rate_guide)
