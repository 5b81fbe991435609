import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot as plt
from matplotlib.text import Text
from torch.distributions import Normal, kl_divergence

import pyro_ib as ib
from pyro_ib.plots.reliability import _pooled
from tests.cases import blobs, fit, one_line_error, small_vib


@pytest.mark.parametrize("colours", [None, np.arange(60) / 7, np.array(["_a", r"$\b$", "c"] * 20)])
def test_ellipses_span_two_deviations_around_the_means(colours):
    pair, (x, _) = small_vib(), blobs()
    ax = ib.plots.plot_codes(pair, x, colours)
    ax.figure.canvas.draw()
    ellipses, posterior = ax.collections[-2], pair.posterior(x)
    distances = np.linalg.norm(ellipses.get_offsets()[:, None] - posterior.mean.numpy(), axis=-1)
    few = distances.argmin(1)
    np.testing.assert_allclose(distances.min(1), 0, atol=1e-6)
    if colours is None or colours.dtype.kind == "f":
        assert len(set(few)) == 5
    else:
        assert sorted(colours[few]) == sorted(set(colours))
    assert sum(len(dots.get_offsets()) for dots in ax.collections[:-2]) == 60
    np.testing.assert_allclose(
        np.c_[ellipses.get_widths(), ellipses.get_heights()], 4 * posterior.stddev[few].sort().values, 1e-5
    )
    assert list(np.isclose(ellipses.get_angles() % 180, 0)) == list(posterior.stddev[few].argmin(1) == 0)
    radii = [np.hypot(*path.vertices.T).mean() for path in ax.collections[-1].get_paths()]
    np.testing.assert_allclose(radii, np.sqrt(-2 * np.log([0.05, 0.5])), rtol=0.05)


def test_the_history_plot_draws_both_curves():
    history = fit(small_vib(), blobs(), epochs=4, validation=0.2)
    training, validation, _ = ib.plots.plot_history(history, "rate").lines
    np.testing.assert_array_equal(training.get_ydata(), history["rate"])
    np.testing.assert_array_equal(validation.get_ydata(), history["val_rate"])
    with one_line_error("no column 'rat'"):
        ib.plots.plot_history(history, "rat")


def test_the_dimensions_of_a_centred_code_add_up_to_its_rate_under_the_best_diagonal_prior():
    pair, (x, _) = small_vib(latent=3), blobs()
    posterior = pair.posterior(x).base_dist
    best = Normal(
        posterior.mean.mean(0), (posterior.mean.var(0, correction=0) + posterior.variance.mean(0)).sqrt()
    )
    expected = kl_divergence(posterior, best).mean(0).sort(descending=True).values
    np.testing.assert_allclose(ib.plots.plot_dimensions(pair, x).lines[0].get_ydata(), expected, 1e-4)


class Repeated(torch.nn.Module):
    def forward(self, x):
        scale = torch.tensor([0.5, 1.0, 2.0, 4.0])
        return x[:, :1] * scale, scale.expand(len(x), 4)


def test_a_signal_repeated_in_every_dimension_is_one_bar_of_the_gaussian_channels_capacity():
    x = torch.randn(300, 2)
    ax = ib.plots.plot_dimensions(ib.VIB(2, 2, encoder=Repeated()), x)
    capacity = np.log1p(4 * x[:, 0].var(correction=0).item()) / 2
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], [capacity, 0, 0, 0], atol=1e-5)


def test_sparse_bins_of_confidence_are_pooled_and_lose_no_prediction():
    table = pd.DataFrame(
        {"stated": [0.4, 0.6, 0.7, 0.8, 0.9], "observed": [0, 1, 0.5, 0.8, 1], "count": [2, 18, 4, 30, 6]}
    )
    np.testing.assert_allclose(_pooled(table), [[0.58, 0.9, 20], [0.805, 0.8, 40]])


def test_the_labels_of_fits_that_coincide_stand_apart():
    betas = [0, 0.0001, 0.0003, 0.001, 0.003, 3, 10, 30]
    swept = ib.sweep(small_vib(), blobs(150), betas, seeds=1, epochs=8, learning_rate=0.03, progress=False)
    ax = ib.plots.plot_curve(swept)
    ax.figure.canvas.draw()
    boxes = [Text.get_window_extent(text) for text in ax.texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(betas)


def test_the_reliability_curve_of_an_exact_regression_is_the_diagonal():
    pair, x = small_vib(None), blobs(3000)[0]
    y = pair.model.likelihood(pair.posterior(x).sample()).sample()
    stated, observed = ib.plots.plot_reliability(pair, (x, y)).lines[1].get_xydata().T
    np.testing.assert_allclose(stated, np.arange(1, 10) / 10)
    np.testing.assert_allclose(observed, stated, atol=0.03)


@pytest.mark.covers("plots.plot_reliability:groups", "plots.plot_reliability:ordered")
def test_the_reliability_bars_count_groups_or_blocks_and_not_their_rows():
    pair, x = small_vib(None), blobs(300)[0]
    y = pair.model.likelihood(pair.posterior(x).sample()).sample()
    patients = np.arange(300).repeat(9)
    visits = x[patients] + 1e-3 * torch.randn(len(patients), x.shape[1]), y[patients]

    def bar(**options):
        segments = ib.plots.plot_reliability(pair, visits, **options).collections[0].get_segments()
        return np.ptp(segments[4][:, 1])

    by_row = bar(ordered=False)
    assert bar(groups=patients) == pytest.approx(3 * by_row, rel=0.1)
    assert bar(ordered=True) > 2 * by_row


@pytest.mark.parametrize("epochs", [1, 5])
def test_a_short_run_is_ticked_at_whole_epochs(epochs):
    history = pd.DataFrame({"epoch": np.arange(1, epochs + 1), "rate": 1.0, "beta": 0.1})
    for ax in (ib.plots.plot_history(history, "rate"), ib.plots.plot_budget(history, 0.5)):
        low, high = ax.get_xlim()
        assert [tick for tick in ax.get_xticks() if low <= tick <= high] == list(history["epoch"])


def test_the_key_of_an_animation_shows_any_name_and_leaves_the_ceiling_clear():
    rows = {"epoch": 0, "split": "training", "layer": ["_a", r"$\b$"], "rate": [2.0, 1.0], "relevance": 0.5}
    kinds = {"ceiling": 8.0, "unit": "nats per row", "rate_kind": "estimate", "relevance_kind": "estimate"}
    ax = plt.subplots()[1]
    ib.plots.animate_plane(pd.DataFrame(rows | kinds), ax=ax).to_jshtml()
    key, (ceiling,) = ax.get_legend(), ax.texts
    assert [text.get_text() for text in key.get_texts()] == [" _a", r"\$\b\$"]
    assert not key.get_window_extent().overlaps(ceiling.get_window_extent())
