"""Views that some rows lack."""

import pytest
import torch

import pyro_ib as ib
from tests.cases import blobs, fit, one_line_error


def views(rows, seed):
    """Four noisy views of a class, of which each row lacks two."""
    stream, y = torch.Generator().manual_seed(seed), torch.arange(rows) % 3
    present = torch.rand(rows, 4, generator=stream).argsort(1) < 2
    whole = [2.5 * torch.eye(3 + n)[y] + torch.randn(rows, 3 + n, generator=stream) for n in range(4)]
    return tuple(view.where(present[:, [n]], torch.nan) for n, view in enumerate(whole)), y


def test_many_views_with_gaps_are_fused(tmp_path):
    pair, (train, y), (new, truth) = ib.MIB(3, 4, 5, 6, hidden=(16,), latent=4), views(400, 0), views(400, 1)
    fit(pair, train, epochs=30, learning_rate=0.01)
    fused = pair.encode(new, None)
    has = ~new[2].isnan().all(1)
    alone = ib.linear_probe(pair.encode(train, None), y, pair.encode(new[2][has], 2), truth[has])[0]
    assert ib.linear_probe(pair.encode(train, None), y, fused, truth)[0] > alone > 0.8
    assert pair.bounds(new).relevance.value > 0.3
    ib.save(pair, tmp_path)
    torch.testing.assert_close(ib.load(tmp_path).encode(new, None), fused)
    only = tuple(view[has] if n == 2 else torch.full_like(view[has], torch.nan) for n, view in enumerate(new))
    torch.testing.assert_close(pair.encode(only, None), pair.encode(new[2][has], 2))


def test_a_row_that_lacks_one_of_two_views_costs_nothing():
    pair, (x, _) = ib.MIB(4, 2, hidden=(8,), dropout=0.0), blobs()
    second = x[:, :2].where(torch.arange(60)[:, None] < 40, torch.nan)
    gapped, whole = (
        ib.BetaELBO().terms(pair.model, pair.guide, *v) for v in ((x, second), (x[:40], x[:40, :2]))
    )
    torch.testing.assert_close(gapped.rates, whole.rates)
    assert pair.rates((x, second)).isnan().tolist() == [False] * 40 + [True] * 20
    with one_line_error("row 40 lacks view 1"):
        pair.encode((x, second), 1)
    second[0, 0] = torch.nan
    with one_line_error(r"view_2\[0, 0\] is nan"):
        fit(pair, (x, second))


@pytest.mark.covers("MIB.remember:validation")
def test_novelty_is_set_by_the_rows_that_have_the_first_view():
    pair, (train, _), (new, _) = ib.MIB(3, 4, 5, 6, hidden=(8,), latent=2), views(600, 0), views(600, 1)
    first, scores = new[0][~new[0].isnan().all(1)], []
    for validation in (None, views(600, 2)[0]):
        pair.remember(train, validation)
        scores.append(pair.novelty(first))
        assert (scores[-1] > pair.novelty_threshold).float().mean() < 0.05
        assert pair.novelty(first + 10).min() > pair.novelty_threshold
    assert not torch.equal(*scores)
