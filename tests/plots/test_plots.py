import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from torch.distributions import Normal, kl_divergence

import pyro_ib as ib
from tests.cases import blobs, fit, one_line_error, small_vib


@pytest.mark.parametrize("colours", [None, np.arange(60) / 7, np.array(["_a", r"$\b$", "c"] * 20)])
def test_ellipses_span_two_deviations_around_the_means(colours):
    pair, (x, _) = small_vib(), blobs()
    ax = ib.plots.plot_codes(pair, x, colours)
    ax.figure.canvas.draw()
    ellipses, posterior = ax.collections[-2], pair.posterior(x)
    np.testing.assert_allclose(ellipses.get_offsets(), posterior.mean)
    np.testing.assert_allclose(
        np.c_[ellipses.get_widths(), ellipses.get_heights()], 4 * posterior.stddev.sort().values, 1e-5
    )
    assert list(np.isclose(ellipses.get_angles() % 180, 0)) == list(posterior.stddev.argmin(1) == 0)
    radii = [np.hypot(*path.vertices.T).mean() for path in ax.collections[-1].get_paths()]
    np.testing.assert_allclose(radii, np.sqrt(-2 * np.log([0.05, 0.5])), rtol=0.05)


def test_the_history_plot_draws_both_curves():
    history = fit(small_vib(), blobs(), epochs=4, validation=0.2)
    training, validation, _ = ib.plots.plot_history(history, "rate").lines
    np.testing.assert_array_equal(training.get_ydata(), history["rate"])
    np.testing.assert_array_equal(validation.get_ydata(), history["val_rate"])
    with one_line_error("no column 'rat'"):
        ib.plots.plot_history(history, "rat")


def test_the_bars_of_a_centred_code_add_up_to_its_rate_under_the_best_diagonal_prior():
    pair, (x, _) = small_vib(latent=3), blobs()
    posterior = pair.posterior(x).base_dist
    best = Normal(
        posterior.mean.mean(0), (posterior.mean.var(0, correction=0) + posterior.variance.mean(0)).sqrt()
    )
    expected = kl_divergence(posterior, best).mean(0).sort(descending=True).values
    np.testing.assert_allclose(
        [bar.get_height() for bar in ib.plots.plot_dimensions(pair, x).patches], expected, 1e-4
    )


def test_the_reliability_curve_of_an_exact_regression_is_the_diagonal():
    pair, x = small_vib(None), blobs(3000)[0]
    y = pair.model.likelihood(pair.posterior(x).sample()).sample()
    stated, observed = ib.plots.plot_reliability(pair, (x, y)).lines[1].get_xydata().T
    np.testing.assert_allclose(stated, np.arange(1, 10) / 10)
    np.testing.assert_allclose(observed, stated, atol=0.03)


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
