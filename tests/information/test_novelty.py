"""Novelty: how unlike the training rows a row is."""

import math

import pytest
import torch
from sklearn.metrics import roc_auc_score

import pyro_ib as ib
from pyro_ib.information.clusters import Clusters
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


def flagged(pair, x):
    return (pair.novelty(x) > pair.novelty_threshold).float().mean()


@pytest.mark.parametrize("validation", [None, 0.4])
def test_one_new_row_in_a_hundred_is_flagged_though_the_network_knows_its_rows_by_heart(validation):
    pair, x = ib.VIB(30, 2, latent=4, hidden=(128,)), torch.randn(900, 30)
    fit(pair, (x, torch.randint(2, (900,))), beta=0.0, epochs=20, learning_rate=0.02, validation=validation)
    assert 0.001 < flagged(pair, torch.randn(5000, 30)) < 0.03
    assert flagged(pair, 2 * torch.randn(200, 30)) > 0.9


def test_copies_and_neighbours_do_not_make_new_rows_look_unusual():
    pair, people = ib.VIB(30, 2, hidden=(8,)), torch.randn(90, 30).repeat_interleave(10, 0)
    for x in (people[torch.randperm(900)], people + 0.05 * torch.randn(900, 30)):
        pair.remember(x)
        assert flagged(pair, torch.randn(2000, 30)) < 0.08


def test_tokens_are_scored_without_validation_rows():
    class Words(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).mean(1)

    pair = ib.VIB(6, 2, encoder=Words(80, 4))
    pair.remember(torch.randint(40, (600, 6)))
    assert flagged(pair, torch.randint(40, (1000, 6))) < 0.04
    assert flagged(pair, torch.randint(40, 80, (100, 9))) > 0.9


@pytest.mark.parametrize("jitter", [0, 1e-7])
@pytest.mark.parametrize("copies", [[10] * 60, [500] + [1] * 100, [200] * 3])
def test_no_stored_vector_is_a_training_row(copies, jitter):
    people = torch.randn(len(copies), 30, dtype=torch.float64)
    x = people.repeat_interleave(torch.tensor(copies), 0)
    clusters = Clusters.fit(x + jitter * torch.randn_like(x), one_unit=False)
    stored = torch.cat([clusters.loc[None], clusters.loc + clusters.scale * clusters.centres])
    assert torch.cdist(stored, people).min() > 1


def test_a_pair_may_leave_rows_out_of_what_it_describes():
    class Halved(ib.VIB):
        def novelty_features(self, inputs):
            return super().novelty_features((inputs[0][::2],))

    pair = Halved(4, 3, hidden=(8,))
    pair.remember(blobs())
    assert flagged(pair, blobs()[0] + 50) == 1
