"""At β = 1, times the rows, BetaELBO is Pyro's own ELBO in value and gradient. Or it refuses by name."""

import itertools

import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro import poutine
from pyro.infer import SVI, JitTrace_ELBO, Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO, config_enumerate
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal

import pyro_ib as ib
from tests.cases import blobs, one_line_error, small_vib

ROWS, ALL = 6, {"enumerate": "parallel"}
Y = torch.linspace(-1, 2, ROWS)


def p(name, *value):
    return pyro.param(name, torch.tensor(value).squeeze())


def rows(**options):
    return pyro.plate("data", ROWS, dim=-1, **options)


def code(name="z"):
    return pyro.sample(name, dist.Normal(p(f"{name}_loc", 0.3) * Y, p(f"{name}_log", -0.5).exp()))


def code_guide():
    with rows():
        code()


def nothing():
    pass


def mixture():
    with rows():
        k = pyro.sample("k", dist.Categorical(logits=p("w", 0.1, -0.4, 0.7)), infer=ALL)
        pyro.sample("y", dist.Normal(p("m", -1.0, 0.5, 2.0)[k], 1.0), obs=Y)


def mixture_prior():
    with rows():
        k = pyro.sample("k", dist.Categorical(logits=p("w", 0.1, -0.4, 0.7)), infer=ALL)
        z = pyro.sample("z", dist.Normal(p("m", -1.0, 0.5, 2.0)[k], 1.0))
        pyro.sample("y", dist.Normal(z + p("shift", 0.0, 1.0, -1.0)[k], 1.0), obs=Y)


def global_and_local_choice():
    g = pyro.sample("g", dist.Bernoulli(logits=p("a", 0.2)), infer=ALL)
    with rows():
        k = pyro.sample("k", dist.Bernoulli(logits=p("b", 0.5) + g), infer=ALL)
        with pyro.plate("repeats", 2, dim=-2):
            pyro.sample("y", dist.Normal(p("c", 1.5) * k - g, 1.0), obs=torch.stack([Y, -Y]))


def chain():
    with rows():
        state = torch.tensor(0.0)
        for t in pyro.markov(range(5)):
            state = pyro.sample(f"s{t}", dist.Bernoulli(logits=p("a", 0.7) * state - 0.2), infer=ALL)
            pyro.sample(f"y{t}", dist.Normal(p("c", 1.5) * state, 1.0), obs=Y + t / 3)


def coin():
    with rows():
        k = pyro.sample("k", dist.Bernoulli(logits=p("w", 0.2)))
        z = pyro.sample("z", dist.Normal(k, 1.0))
        pyro.sample("y", dist.Normal(z * p("c", 1.5) + k, 1.0), obs=Y)


def coin_guide():
    with rows():
        pyro.sample("k", dist.Bernoulli(logits=p("v", 0.4) * Y))
        code()


def two_coins(name):
    with rows():
        a = pyro.sample("a", dist.Bernoulli(logits=p(f"{name}_a", 0.2 * len(name)) * Y))
        b = pyro.sample("b", dist.Bernoulli(logits=p(f"{name}_b", 0.3 * len(name)) * a))
        if name == "model":
            pyro.sample("y", dist.Normal(a - b, 1.0), obs=Y)


def downward():
    with rows():
        z = pyro.sample("z", dist.Normal(p("c", 0.8) * pyro.sample("top", dist.Normal(0.0, 1.0)), 0.6))
        pyro.sample("y", dist.Normal(z, 1.0), obs=Y)


def upward():
    with rows():
        pyro.sample("top", dist.Normal(p("d", 0.8) * code(), 0.6))


def hierarchy(**options):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    with pyro.plate("groups", 2, dim=-2):
        effects = pyro.sample("effect", dist.Normal(0.0, scale))
    with rows(**options) as some:
        z = pyro.sample("z", dist.Normal(effects.sum(-2, keepdim=True).squeeze(0), 1.0))
        pyro.sample("y", dist.Normal(z, p("noise", 0.1).exp()), obs=Y[some])
    pyro.factor("penalty", -p("noise", 0.1).square())


def hierarchy_guide(**options):
    pyro.sample("scale", dist.LogNormal(p("s", 0.2), 0.3))
    with pyro.plate("groups", 2, dim=-2):
        pyro.sample("effect", dist.Normal(p("e", 0.1, -0.3)[:, None], 0.5))
    with rows(**options) as some:
        pyro.sample("z", dist.Normal(p("z_loc", 0.3) * Y[some], 0.7))


def flat_prior():
    with rows():
        with poutine.mask(mask=Y > 0):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z, 1.0), obs=Y)


def flow_guide():
    with rows():
        pyro.sample(
            "z",
            dist.TransformedDistribution(dist.Normal(p("l", 0.1) * Y, 1.0), dist.transforms.TanhTransform()),
        )


def simple():
    with rows():
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=Y)


def positive():
    scale = pyro.sample("scale", dist.Gamma(2.0, 1.0))
    with rows():
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, scale)), 1.0), obs=Y)


CASES = {
    "enumerated in the model": lambda: (mixture, nothing, TraceEnum_ELBO),
    "under a code": lambda: (mixture_prior, code_guide, TraceEnum_ELBO),
    "global and local choices": lambda: (global_and_local_choice, nothing, TraceEnum_ELBO),
    "a Markov chain": lambda: (chain, nothing, TraceEnum_ELBO),
    "enumerated in the guide": lambda: (
        lambda: two_coins("model"),
        config_enumerate(lambda: two_coins("q")),
        TraceEnum_ELBO,
    ),
    "no rsample": lambda: (coin, coin_guide, Trace_ELBO),
    "codes in another order": lambda: (downward, upward, Trace_ELBO),
    "global latents": lambda: (hierarchy, hierarchy_guide, TraceMeanField_ELBO),
    "subsampled": lambda: (hierarchy, lambda: hierarchy_guide(subsample_size=3), TraceMeanField_ELBO),
    "a masked prior": lambda: (flat_prior, code_guide, Trace_ELBO),
    "a flow": lambda: (simple, flow_guide, Trace_ELBO),
    "AutoNormal": lambda: (positive, AutoNormal(positive), Trace_ELBO),
    "AutoMultivariateNormal": lambda: (positive, AutoMultivariateNormal(positive), Trace_ELBO),
    "AutoDelta": lambda: (positive, AutoDelta(positive), Trace_ELBO),
}


def value_and_gradients(elbo, model, guide):
    pyro.set_rng_seed(1)
    loss = elbo.differentiable_loss(model, guide)
    leaves = [value for _, value in sorted(pyro.get_param_store().named_parameters())]
    return [loss, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


@pytest.mark.parametrize(("particles", "vectorised"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize("name", CASES)
def test_it_is_pyros_own_elbo(name, particles, vectorised):
    model, guide, theirs = CASES[name]()
    guide()
    options = {"num_particles": particles, "vectorize_particles": vectorised, "max_plate_nesting": 2}
    ours = value_and_gradients(ib.BetaELBO(1.0, **options), model, guide)
    expected = value_and_gradients(theirs(**options), model, guide)
    torch.testing.assert_close([ROWS * each for each in ours], expected, rtol=1e-4, atol=1e-4)
    assert any(each.any() for each in ours[1:])


def test_a_guide_that_equals_a_two_level_prior_has_no_rate():
    def levels(first, second):
        with rows():
            pyro.sample(second, dist.Normal(0.8 * pyro.sample(first, dist.Normal(0.0, 1.0)), 0.6))

    terms = ib.BetaELBO().terms(lambda: levels("b", "a"), lambda: levels("a", "b"))
    assert terms.loss.item() == pytest.approx(0, abs=1e-5)


def test_the_rate_under_an_enumerated_prior_is_that_of_its_mixture():
    def summed_by_hand():
        with rows():
            law = dist.Normal(p("m", -1.0, 0.5, 2.0), 1.0)
            pyro.sample("z", dist.MixtureSameFamily(dist.Categorical(logits=p("w", 0.1, -0.4, 0.7)), law))

    rates = []
    for model in (mixture_prior, summed_by_hand):
        pyro.set_rng_seed(0)
        rates.append(ib.BetaELBO(0.2, max_plate_nesting=1).terms(model, code_guide).rates)
    torch.testing.assert_close(*rates)


def test_the_score_function_gradient_is_the_exact_one_on_average_at_any_beta():
    model, guide = (lambda: two_coins("model")), (lambda: two_coins("q"))
    exact = value_and_gradients(ib.BetaELBO(0.3), model, config_enumerate(guide))
    sampled = value_and_gradients(ib.BetaELBO(0.3, 40_000), model, guide)
    torch.testing.assert_close(sampled, exact, atol=0.01, rtol=0)
    assert exact[-1].abs() > 0.03


def test_a_global_latent_keeps_beta_one_unless_it_is_named():
    for beta, expected in ((0.1, (1, 1, 0.1)), ({"z": 0.1}, (1, 1, 0.1)), ({"z": 0, "scale": 3}, (3, 1, 0))):
        terms = ib.BetaELBO(beta).terms(hierarchy, hierarchy_guide)
        assert [terms.betas[name].item() for name in ("scale", "effect", "z")] == pytest.approx(expected)
    assert ib.BetaELBO(0.1).terms(positive, AutoNormal(positive)).betas == pytest.approx(
        {"scale": 1, "z": 0.1}
    )


@pytest.mark.parametrize("subsample", [None, 100])
def test_a_global_mean_gets_its_exact_posterior(subsample):
    y = 2 + torch.randn(500)

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 500, subsample_size=subsample) as some:
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[some])

    def guide():
        pyro.sample("mean", dist.Normal(p("loc", 1.0), p("log_scale", -2.0).exp()))

    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.994}), ib.BetaELBO(0.01, 16))
    for _ in range(500):
        svi.step()
    found = pyro.param("loc").item(), pyro.param("log_scale").exp().item()
    assert found == pytest.approx((y.sum().item() / 501, 501**-0.5), abs=0.015)


def local_then_global():
    with (data := rows()):
        k = pyro.sample("k", dist.Bernoulli(0.5), infer=ALL)
    g = pyro.sample("g", dist.Bernoulli(0.5), infer=ALL)
    with data:
        pyro.sample("y", dist.Normal(k + g, 1.0), obs=Y)


def one_enumerated():
    with rows():
        pyro.sample("a", dist.Bernoulli(0.5), infer=ALL)
        pyro.sample("b", dist.Bernoulli(0.5))


def forgotten_last():
    simple()
    pyro.sample("extra", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    ("model", "guide", "message"),
    [
        (downward, code_guide, "latent 'top' has no site in the guide"),
        (simple, nothing, "latent 'z' has no site"),
        (forgotten_last, code_guide, "latent 'extra' has no site"),
        (coin, config_enumerate(coin_guide, "sequential"), "'k' needs enumerate='parallel'"),
        (lambda: two_coins("model"), one_enumerated, "enumerates 'a' and samples 'b'"),
        (local_then_global, nothing, "'g' depends on the enumerated 'k'"),
        (poutine.scale(mixture, torch.rand(ROWS)), nothing, "summed with the enumerated 'k'"),
        (poutine.scale(simple, torch.rand(ROWS)), code_guide, "'z' is scaled differently"),
        (flat_prior, poutine.mask(code_guide, Y < 0), "'z' is masked differently"),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(model, guide, message):
    with one_line_error(message):
        ib.BetaELBO().loss(model, guide)


def test_a_chain_is_summed_as_brute_force_sums_it():
    paths = torch.tensor(list(itertools.product([0.0, 1.0], repeat=5)))
    before = torch.nn.functional.pad(paths[:, :-1], (1, 0))
    prior = dist.Bernoulli(logits=0.7 * before - 0.2).log_prob(paths).sum(1)
    fits = dist.Normal(1.5 * paths, 1.0).log_prob(Y[:, None, None] + torch.arange(5) / 3).sum(-1)
    assert ib.BetaELBO().loss(chain, nothing) == pytest.approx(-(prior + fits).logsumexp(1).mean().item())


def test_pyros_jit_is_refused_by_name():
    pair = small_vib()
    with pytest.raises(ValueError, match="JitTrace_ELBO"):
        SVI(pair.model, pair.guide, pyro.optim.Adam({}), JitTrace_ELBO()).step(*blobs())
