import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI

import pyro_ib as ib
from tests.cases import blobs, fit, one_line_error, small_vib


def model():
    pyro.sample("z", dist.Normal(0.0, 1.0))


def guide():
    pyro.sample("z", dist.Normal(2.0, 1.0))  # A rate of 2 nats.


def course(policy, steps):
    """Return the β of each step under stock SVI."""
    svi = SVI(model, guide, pyro.optim.Adam({}), ib.BetaELBO(policy))
    betas = []
    for _ in range(steps):
        svi.evaluate_loss()
        betas.append(svi.step() / 2)
    return betas


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (ib.Constant(0.5), [0.5] * 3),
        (ib.WarmUp(1.0, 0.5, steps=5), [0, 0.5, 1, 1, 1, 1]),
        (ib.Anneal(1e-2, 1, during=(0.25, 0.75), steps=5), [1e-2, 1e-2, 1e-1, 1, 1]),
        (ib.Anneal(0, 1, during=(0, 1), shape="cubic", steps=3), [0, 0.875, 1]),
        (ib.DualAscent(1.5, 0.1, start=0), [0, 0.05, 0.1]),
        (ib.DualAscent(3.0, 0.1, start=0.15), [0.15, 0.05, 0, 0]),
    ],
)
def test_each_policy_follows_its_formula(policy, expected):
    assert course(policy, len(expected)) == pytest.approx(expected)


def test_each_rate_gets_its_own_policy():
    def two(*means):
        return lambda: [
            pyro.sample(name, dist.Normal(mean, 1.0)) for name, mean in zip("ab", means, strict=True)
        ]

    elbo = ib.BetaELBO(ib.DualAscent(1.0, 0.1, start=1.0))
    elbo.loss_and_grads(two(0.0, 0.0), two(0.0, 2.0))
    assert elbo.betas == pytest.approx({"a": 0.9, "b": 1.1})


@pytest.mark.parametrize("budget", [0.7, 2.0])
def test_dual_ascent_ends_at_its_budget(budget):
    pair, (x, y) = small_vib(), blobs()
    fit(pair, (x, y), beta=ib.DualAscent(budget), epochs=800, learning_rate=0.02)
    assert pair.bounds(x).rate.value == pytest.approx(budget, rel=0.1)


def test_a_slack_budget_ends_at_beta_zero():
    assert fit(small_vib(), blobs(), beta=ib.DualAscent(1e3), epochs=200)["beta"].iloc[-1] == 0


@pytest.mark.parametrize("epochs", [5, 21])
def test_a_schedule_stretches_to_the_run_and_the_callers_policy_is_untouched(epochs):
    policy = ib.WarmUp(1.0, 0.5)
    history = fit(small_vib(), blobs(), beta=policy, epochs=epochs)
    assert history["beta"].tolist() == pytest.approx(torch.linspace(0, 2, epochs).clamp(max=1).tolist())
    assert policy.value == 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ib.BetaELBO(-1), "beta must be a finite number that is not negative, not -1"),
        (lambda: ib.BetaELBO({"z": math.nan}), "beta must be"),
        (lambda: ib.WarmUp(-1), "beta must be"),
        (lambda: ib.Anneal(0, 1), "geometric"),
        (lambda: ib.Anneal(1, 2, during=(0.5, 0.2)), "during"),
        (lambda: ib.DualAscent(0), "max_rate must be"),
        (lambda: course(ib.WarmUp(1), 1), "steps="),
    ],
)
def test_bad_policies_are_refused(build, message):
    with one_line_error(message):
        build()


class Pixels(ib.Program):
    """A linear VAE's guide or, with sharp pixels, its model."""

    def __init__(self, observes):
        super().__init__()
        self.observes, self.net = observes, torch.nn.Linear(*((2, 16) if observes else (16, 4)))

    def forward(self, x):
        with pyro.plate("rows", len(x)):
            if self.observes:
                z = pyro.sample("z", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
                pyro.sample("x", dist.Normal(self.net(z), 0.5).to_event(1), obs=x)
            else:
                mean, log_scale = self.net(x).chunk(2, -1)
                pyro.sample("z", dist.Normal(mean, log_scale.exp()).to_event(1))


def test_a_budget_reaches_the_large_beta_that_many_pixels_need():
    torch.manual_seed(0)
    x = torch.randn(256, 1).expand(-1, 16).clone()
    pair = ib.Pair(Pixels(True), Pixels(False), max_rate=1.0)
    history = ib.fit(pair, x, epochs=300, learning_rate=0.03, seed=0, progress=False, replay=True)
    # A Gaussian of variance v costs v exp(-2 R) / (2 sigma^2), whose slope in the rate R is beta.
    slope = 16 * x.var().item() * math.exp(-2) / 0.5**2
    assert history["rate"].iloc[-1] == pytest.approx(1.0, rel=0.1)
    assert history["beta"].iloc[200:].median() == pytest.approx(slope, rel=0.25)
