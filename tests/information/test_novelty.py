"""Novelty: how unlike the training rows a row is."""

import math

import pytest
import torch
from sklearn.metrics import roc_auc_score

import pyro_ib as ib
from tests.cases import blobs, communities, fit, one_line_error, small_vib


def test_novelty_finds_an_unseen_class_and_far_rows_and_is_saved(tmp_path):
    pair, (new, _) = small_vib(), blobs(900, 1)
    fit(pair, blobs(900), epochs=15, validation=0.4, learning_rate=0.01)
    unseen = new[:100] - 4 * torch.eye(4)[torch.arange(100) % 3] + 6 * torch.eye(4)[3]
    confident = 4 * new[:100]
    usual = pair.novelty(new)
    for rows in (unseen, confident):
        assert roc_auc_score([0] * 900 + [1] * 100, torch.cat([usual, pair.novelty(rows)])) > 0.97
    assert (usual > pair.novelty_threshold).float().mean() < 0.04
    assert (usual > 1).float().mean() == pytest.approx(math.exp(-1), abs=0.08)
    ib.save(pair, tmp_path)
    torch.testing.assert_close(ib.load(tmp_path).novelty(new), usual)
    torch.testing.assert_close(pair.novelty(new[:1]), usual[:1], atol=1e-3, rtol=0)


def test_novelty_says_what_it_lacks():
    pair, (x, _) = small_vib(), blobs()
    with one_line_error("pair.remember"):
        pair.novelty(x)
    pair.remember(x)
    assert pair.novelty(x + 50).min() > pair.novelty(x).max()
    fit(graph := ib.GIB(4, 3), communities(), epochs=1)
    with one_line_error("is for rows"):
        graph.novelty(communities())
