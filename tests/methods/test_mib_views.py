"""Which view some rows are of, and which rows belong together."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import pyro_ib as ib
from pyro_ib.utils.sparse import SparseTable
from tests.cases import blobs, fit, one_line_error

SMALL = {"latent": 2, "hidden": (8,)}
X, OTHER = blobs()[0], blobs(seed=1)[0]
pytestmark = pytest.mark.filterwarnings("ignore:the critic is at chance")


def frames():
    index = [f"item {row}" for row in range(60)]
    return pd.DataFrame(X.numpy(), index, list("abcd")), pd.DataFrame(OTHER.numpy(), index, list("efgh"))


@pytest.mark.covers("MIB.encode:view", "MIB.posterior:view", "MIB.novelty:view")
def test_views_of_one_shape_must_be_named():
    pair = ib.MIB(4, 4, **SMALL)
    fit(pair, (X, OTHER), epochs=2)
    for call in (pair.encode, pair.posterior, pair.novelty):
        with one_line_error("give view=0 or view=1"):
            call(OTHER)
    assert not pair.encode(X, 0).allclose(pair.posterior(X, 1).mean)
    assert pair.encode((X, OTHER)).equal(pair.encode(X, 0))
    assert pair.novelty((X, OTHER)).equal(pair.novelty(X, 0))
    with one_line_error("judges rows by view 0"):
        pair.novelty(OTHER, 1)


def test_a_view_is_known_by_its_shape_or_its_columns_or_needs_no_telling():
    pair = ib.MIB(4, 2, 3, **SMALL)
    assert pair.encode(X[:, :3]).equal(pair.encode(X[:, :3], 2))
    with one_line_error(r"\[rows, 4\] or \[rows, 2\] or \[rows, 3\], not \[60, 1\]"):
        pair.encode(X[:, :1])
    pair, (first, second) = ib.MIB(4, 4, **SMALL), frames()
    fit(pair, (first, second), epochs=2)
    assert pair.encode(second[list("hgfe")]).equal(pair.encode(OTHER, 1))
    assert ib.MIB(4, 4, shared=True, **SMALL).encode(X).shape == (60, 2)


def test_frames_are_paired_by_their_indexes():
    pair, (first, second) = ib.MIB(4, 4, **SMALL), frames()
    shuffled = second.sample(frac=1, random_state=0)
    assert pair.prepare((first, shuffled))[1].equal(OTHER)
    assert pair.encode((first, shuffled), 1).equal(pair.encode(OTHER, 1))
    with one_line_error("indexes of view_1 and view_2 disagree: only one has 'item 0'"):
        fit(pair, (first, shuffled.reset_index(drop=True)))
    with one_line_error("labels repeat"):
        fit(pair, (first.set_axis(np.arange(60) % 3), second.set_axis(np.arange(60) // 20)))


def test_a_sparse_view_stays_sparse_and_gives_the_dense_results():
    counts = X.where(X > 2, 0)
    matrix, found = sparse.csr_array(counts.numpy()), []
    for first in (counts, matrix):
        pair = ib.MIB(4, 4, **SMALL)
        fit(pair, (first, OTHER), epochs=2)
        rate = pair.bounds(first, OTHER).rate.value
        found.append([pair.encode(first, 0), pair.novelty(first, 0), pair.rates((first, OTHER)), rate])
    assert isinstance(pair.prepare((matrix, OTHER))[0], SparseTable)
    torch.testing.assert_close(*found)


@pytest.mark.covers("MIB.bounds:y", "MIB.bounds:draws", "MIB.bounds:entropy", "MIB.bounds:seed")
def test_bounds_takes_the_views_as_any_pairs_does():
    pair = ib.MIB(4, 4, **SMALL)
    assert pair.bounds(X, OTHER) == pair.bounds((X, OTHER)) != pair.bounds(X, X)
    spreads = [
        np.std([pair.bounds(X, OTHER, draws, seed=seed).relevance.value for seed in range(8)])
        for draws in (1, 16)
    ]
    assert spreads[0] > 2 * spreads[1] > 0
    with pytest.warns(UserWarning, match="entropy has no effect"):
        pair.bounds(X, OTHER, entropy=1.0)
    with one_line_error("as one tuple"):
        ib.MIB(4, 4, 4, **SMALL).bounds(X, X, X)


@pytest.mark.parametrize("rows", [20, 400])
def test_the_first_view_alone_can_be_plotted_but_not_measured(rows):
    pair = ib.MIB(4, 4, **SMALL)
    fit(pair, (X, OTHER), epochs=1)
    drawn = ib.plots.plot_codes(pair, X, rows=rows).collections
    assert any(len(each.get_offsets()) == min(rows, 60) for each in drawn)
    with one_line_error("needs two views"):
        pair.bounds(X)
