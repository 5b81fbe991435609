import numpy as np
import pandas as pd
import pytest
import torch

import pyro_ib as ib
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
