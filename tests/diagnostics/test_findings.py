"""A fit that has learnt nothing is named."""

import pytest
import torch

import pyro_ib as ib
from tests.cases import blobs, fit, small_vib


def test_a_sweep_says_when_its_choice_is_no_better_than_chance():
    with pytest.warns(UserWarning, match="no better than chance"):
        swept = ib.sweep(
            small_vib(),
            (torch.randn(40, 4), torch.arange(40) % 3),
            [0, 0.1],
            seeds=1,
            epochs=5,
            progress=False,
        )
    assert not swept.beats_chance
    assert "no better than chance" in repr(swept)


@pytest.mark.parametrize(("beta", "signal"), [(10.0, True), (0.95, True), (0.3, False), (0.0, False)])
def test_a_dead_fit_is_named_and_beta_is_blamed_only_if_it_is_the_cause(beta, signal):
    (x, y), (new, truth) = blobs(300), blobs(300, 1)
    x, new = (0.3 * each * signal + torch.randn(300, 4) for each in (x, new))
    fit(pair := small_vib(), (x, y), beta=beta, epochs=60, learning_rate=0.02, validation=0.3)
    found = ib.diagnose(pair, (new, truth))
    assert ("information kept" if beta == 0.95 else "chance") in found.warnings
    assert ("lower beta" in repr(found).lower()) == signal
    assert "ok       0 of the code's" not in repr(found)
