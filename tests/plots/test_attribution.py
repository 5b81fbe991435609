"""The pictures of an attribution are in bits, and show a user's text as it is."""

import math

import pytest
import torch
from matplotlib import pyplot as plt

from pyro_ib.plots import plot_photo, plot_sentence


@pytest.mark.covers("plots.plot_photo:ax")
@pytest.mark.parametrize("shape", [(3, 4, 5), (4, 5, 3), (4, 5)])
def test_a_photo(shape):
    nats, ax = torch.rand(4, 5), plt.subplots()[1]
    assert plot_photo(nats, torch.randn(shape), ax) is ax
    assert ax.images[1].get_array().data == pytest.approx(nats.numpy() / math.log(2))
    assert ax.figure.axes[1].get_ylim() == pytest.approx((0, nats.max().item() / math.log(2)))


@pytest.mark.covers("plots.plot_sentence:ax")
def test_a_sentence():
    ax = plt.subplots()[1]
    assert plot_sentence([0, math.log(2), 0, 0], ["<b>", r"$\x$", "film", ""], ax) is ax
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.texts] == ["<b>", r"\$\x\$", "film"]
    assert ax.get_title() == "1.0 bits kept"
    pale, dark, _ = (sum(patch.get_facecolor()) for patch in ax.patches)
    assert dark < pale


def test_a_map_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        plot_photo(torch.rand(4, 5), torch.rand(3, 5, 5))
    with pytest.raises(ValueError, match="one text's map"):
        plot_sentence(torch.rand(2, 3), ["a", "b", "c"])
