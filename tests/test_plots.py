import numpy as np
import pytest

import pyro_ib as ib
from tests.helpers import blobs, fit, one_line_error, small_vib


@pytest.mark.parametrize("colours", [None, np.arange(60) / 7, np.array(["_a", r"$\b$", "c"] * 20)])
def test_ellipses_span_two_deviations_around_the_means(colours):
    pair, (x, _) = small_vib(), blobs()
    ax = ib.plots.plot_codes(pair, x, colours)
    ax.figure.canvas.draw()
    ellipses, posterior = ax.collections[-1], pair.posterior(x)
    np.testing.assert_allclose(ellipses.get_offsets(), posterior.mean)
    np.testing.assert_allclose(np.c_[ellipses.get_widths(), ellipses.get_heights()], 4 * posterior.stddev)


def test_the_history_plot_draws_both_curves():
    history = fit(small_vib(), blobs(), epochs=4, validation=0.2)
    training, validation, _ = ib.plots.plot_history(history, "rate").lines
    np.testing.assert_array_equal(training.get_ydata(), history["rate"])
    np.testing.assert_array_equal(validation.get_ydata(), history["val_rate"])
    with one_line_error("no column 'rat'"):
        ib.plots.plot_history(history, "rat")
