"""What each release stored still opens, and gives the same answers."""

import json
import shutil

import pandas as pd
import pytest
import torch

import pyro_ib as ib
from tests import release
from tests.cases import FIXTURES, ceb, one_line_error

RELEASES = ("8e050f7", "b6523f1")
PROMISES = {commit: json.loads((FIXTURES / commit / "promises.json").read_text()) for commit in RELEASES}
FIRST_GIB = [("8e050f7", "gib-bern"), ("8e050f7", "gib-cat")]


def stored(kind):
    folders = (path for commit in RELEASES for path in sorted((FIXTURES / commit / kind).iterdir()))
    return [(path.parents[1].name, path.name) for path in folders if path.is_dir()]


def loaded(folder):
    fresh = ceb()
    return ib.load(folder, **({"model": fresh.model, "guide": fresh.guide} if folder.name == "own" else {}))


def assert_same_answers(pair, commit, name, but=None, **tolerance):
    expected = {call: each for call, each in PROMISES[commit]["answers"][name].items() if call != but}
    found = release.answers(pair, release.PAIRS[name][1], expected)
    for call in expected:
        torch.testing.assert_close(torch.tensor(found[call]), torch.tensor(expected[call]), **tolerance)


@pytest.mark.parametrize(("commit", "name"), stored("models"))
def test_a_saved_model_gives_its_answers_and_is_saved_again(commit, name, tmp_path):
    pair = loaded(FIXTURES / commit / "models" / name)
    assert_same_answers(pair, commit, name, atol=1e-4, rtol=1e-4)
    ib.save(pair, tmp_path / name)
    assert_same_answers(loaded(tmp_path / name), commit, name, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("commit", "name"), [each for each in stored("checkpoints") if each not in FIRST_GIB]
)
def test_a_checkpoint_resumes_to_where_its_release_ended(commit, name, tmp_path):
    shutil.copytree(FIXTURES / commit / "checkpoints" / name, tmp_path, dirs_exist_ok=True)
    pair, history = release.checkpointed(name, tmp_path)
    assert set(PROMISES[commit]["history"][name]) <= set(history)
    # Novelty is no part of a checkpoint: it is prepared afresh when a fit ends.
    assert_same_answers(pair, commit, name, but="novelty", atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("commit", "name"), stored("runs"))
def test_a_runs_folder_gives_the_same_answers(commit, name, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES / commit / "runs")
    _, use, given = release.RUNS[name]
    release.command(f"{use} {name} {given} --out {tmp_path / 'new.csv'}")
    expected = pd.read_csv(f"{name}/answers.csv")
    found = pd.read_csv(tmp_path / "new.csv").loc[:5, list(expected)]
    pd.testing.assert_frame_equal(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("commit", "name"), stored("checkpoints"))
def test_a_checkpoint_opens_as_a_model_with_its_history(commit, name):
    pair = loaded(FIXTURES / commit / "checkpoints" / name)
    assert pair.history["epoch"].tolist() == [1, 2]
    assert pair.trained
    assert set(pair.history) <= set(PROMISES[commit]["history"][name])


@pytest.mark.parametrize(("commit", "name"), FIRST_GIB)
def test_resuming_the_first_gib_is_refused_by_name_and_nothing_is_lost(commit, name, tmp_path):
    shutil.copytree(FIXTURES / commit / "checkpoints" / name, tmp_path, dirs_exist_ok=True)
    before = (tmp_path / "checkpoint.safetensors").read_bytes()
    with one_line_error("first release's GIB network.*ib.load opens"):
        release.checkpointed(name, tmp_path)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before
