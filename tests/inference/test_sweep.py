import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_ib as ib
from pyro_ib.inference.splits import split_rows
from pyro_ib.inference.sweep import chosen, summarised
from tests.cases import assert_same_state, blobs, communities, fit, one_line_error, small_vib, snapshot

QUICK = {"progress": False, "epochs": 12, "learning_rate": 0.03}


def test_the_choice_is_the_least_rate_within_one_error_of_the_best():
    runs = pd.DataFrame(
        {
            "beta": [0, 0, 0.1, 0.1, 1, 1],
            "seed": [0, 1] * 3,
            "rate": [9, 9, 4, 4, 1, 1],
            "relevance": [0.96, 1.04, 0.955, 0.955, 0.945, 0.945],
        }
    ).assign(rate_error=0.1, relevance_error=0.03)
    assert summarised(runs).loc[0, "relevance_error"] == pytest.approx(0.05)
    assert chosen(summarised(runs)) == 0.1


@pytest.mark.parametrize(
    ("build", "data"),
    [
        (small_vib, blobs()),
        (lambda: ib.VDB(4, hidden=(8,)), (blobs()[0], blobs()[1] == 0)),
        (lambda: ib.MIB(4, 2, hidden=(8,)), (blobs()[0], blobs()[0][:, :2])),
        (lambda: ib.GIB(4, 3, latent=2), communities(val_mask=torch.arange(60) >= 30)),
        (lambda: ib.DGI(4, 4, gaussian=True), communities()),
        (lambda: ib.DiscreteIB([[9, 1], [1, 9]]), None),
    ],
    ids=["vib", "vdb", "mib", "gib", "dgi", "discrete"],
)
@pytest.mark.filterwarnings("ignore:the chosen fit is no better than chance")  # Too few rows or epochs.
def test_every_method_compresses_as_beta_rises(build, data):
    pair = build()
    before = snapshot(pair)
    result = ib.sweep(pair, data, [2, 0.001], seeds=2, **QUICK)
    assert result.curve["rate"].is_monotonic_decreasing
    assert result.runs["rate"].nunique() == 4
    assert max(result.best.beta.values()) == pytest.approx(result.beta)
    assert "chosen" in repr(result)
    assert_same_state(pair, before)
    np.testing.assert_allclose(
        ib.plots.plot_curve(result).lines[0].get_xdata().astype(float), result.curve["rate"]
    )


@pytest.mark.filterwarnings("ignore:the chosen fit is no better than chance")  # Too few rows or epochs.
def test_an_interrupted_sweep_resumes_where_it_was(tmp_path):
    epochs = []

    def interrupt(row):
        epochs.append(row["epoch"])
        if len(epochs) == 17:
            raise KeyboardInterrupt

    arguments = {"betas": [0.01, 0.1], "seeds": 1, "checkpoint": tmp_path, "callback": interrupt, **QUICK}
    with pytest.raises(KeyboardInterrupt):
        ib.sweep(small_vib, blobs(), **arguments)
    resumed = ib.sweep(small_vib, blobs(), **arguments)
    assert len(epochs) == 24
    assert resumed.runs.equals(ib.sweep(small_vib, blobs(), [0.01, 0.1], seeds=1, **QUICK).runs)
    with one_line_error("different data"):
        ib.sweep(small_vib, blobs(seed=1), **arguments)


def test_a_sweep_on_gaussian_data_follows_the_analytic_curve():
    x, noise = torch.randn(2, 30_000)
    y = 0.9 * x + 0.19**0.5 * noise
    pair = ib.VIB(1, latent=2, hidden=(16,))
    options = {"epochs": 40, "learning_rate": 0.02, "batch_size": 1000, "particles": 1, "progress": False}
    curve = ib.sweep(pair, (x[:, None], y), [0.1, 0.4], seeds=1, validation=0.5, **options).curve
    gap = -np.log(1 - 0.81 * (1 - np.exp(-2 * curve["rate"]))) / 2 - curve["relevance"]
    assert ((gap < 0.03) & (gap > -2 * curve["relevance_error"])).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "data", "budget"),
    [
        (lambda budget: small_vib(max_rate=budget), blobs(300), 0.7),
        (lambda budget: small_vib(max_rate=budget, dropout=0.3), blobs(300), 3.0),
        (lambda budget: ib.GIB(4, 3, max_rate=budget, latent=4), communities(), 4.0),
    ],
    ids=["vib", "vib-dropout", "gib"],
)
def test_a_fit_ends_within_a_tenth_of_max_rate(build, data, budget):
    pair = build(budget)
    fit(pair, data, learning_rate=0.02)
    assert pair.bounds(data[0] if isinstance(data, tuple) else data).rate.value == pytest.approx(
        budget, rel=0.1
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ib.sweep(ib.DGI(4, 4), communities()), "gaussian=True"),
        (lambda: ib.sweep(ib.GIB(4, 3), communities()), "needs a val_mask"),
        (lambda: ib.sweep(small_vib(), blobs(), []), "at least one beta"),
        (lambda: ib.sweep(small_vib(), blobs(), validation=None), "needs validation data"),
        (lambda: small_vib(max_rate=-1), "max_rate must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with one_line_error(message):
        call()


def test_a_trained_pair_is_refused_unless_it_was_trained_elsewhere():
    fit(pair := small_vib(), blobs(seed=1), epochs=2)
    for source in (pair, lambda: pair):
        with one_line_error("needs an untrained pair"):
            ib.sweep(source, blobs(), [0.01], seeds=1, **QUICK)
    pair.trained = False
    assert ib.sweep(pair, blobs(300, 2), [0.01], seeds=1, **QUICK).bounds.relevance.kind == "lower bound"


def test_a_builder_may_put_one_encoder_into_every_pair():
    x, y = blobs(300)
    encoder = torch.nn.Linear(x.shape[1], 16)
    before = snapshot(encoder)

    def build():
        return ib.VIB(x.shape[1], int(y.max()) + 1, encoder=encoder, latent=2)

    both = ib.sweep(build, (x, y), [0, 0.01], seeds=1, **QUICK)
    alone = ib.sweep(build, (x, y), [0.01], seeds=1, **QUICK)
    assert both.curve.loc[0.01].equals(alone.curve.loc[0.01])
    assert_same_state(encoder, before)


@pytest.mark.covers("sweep:groups", "sweep:ordered")
@pytest.mark.filterwarnings("ignore:the chosen fit is no better than chance")
@pytest.mark.parametrize("declared", ["groups", "nothing"])
def test_rows_that_give_each_other_away_do_not_beat_chance(declared):
    patient = torch.arange(600) // 30
    patient = patient[torch.randperm(600)] if declared == "groups" else patient
    data = torch.randn(20, 8)[patient] + 0.1 * torch.randn(600, 8), (torch.randperm(20) % 2)[patient]

    def swept(**options):
        return ib.sweep(ib.VIB(8, 2, hidden=(32,), latent=2), data, [0.001], seeds=1, **QUICK, **options)

    leaky, sound = swept(ordered=False), swept(**({"groups": patient} if declared == "groups" else {}))
    assert leaky.bounds.relevance.at_least > 0.5
    assert not sound.beats_chance
    rows = split_rows(data, 0.2, groups=patient if declared == "groups" else None, seed=0).validation
    by_row = sound.best.bounds(data[0][rows], ordered=False).rate
    assert sound.bounds.rate.value == by_row.value
    assert sound.bounds.rate.standard_error > 2 * by_row.standard_error
    assert ("groups" if declared == "groups" else "last rows") in repr(sound)


def test_a_vae_is_chosen_by_its_elbo():
    class Autoencoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = torch.nn.Linear(4, 4), torch.nn.Linear(2, 4)

        def model(self, x):
            with pyro.plate("rows", len(x)):
                z = pyro.sample("z", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
                pyro.sample("x", dist.Normal(self.decoder(z), 1.0).to_event(1), obs=x)

        def guide(self, x):
            loc, log_scale = self.encoder(x).chunk(2, -1)
            with pyro.plate("rows", len(x)):
                pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))

    def build():
        network = Autoencoder()
        return ib.Pair(network.model, network.guide, vectorize=True)

    found = ib.sweep(build, blobs(300)[0], [0, 1], seeds=1, **{**QUICK, "epochs": 40})
    assert found.beta == 1
    assert found.curve["distortion"].idxmin() == 0
    np.testing.assert_allclose(
        found.curve["elbo"], -found.curve["distortion"] - found.curve["rate"], rtol=1e-5
    )
    assert "by the ELBO" in repr(found)
