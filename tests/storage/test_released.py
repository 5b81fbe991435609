"""Programs written against a release still run, and what it stored still opens and answers the same."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import pyro_ib as ib
from tests import release

FOLDER = Path(__file__).parents[1] / "fixtures" / "8e050f7"
PROMISES = json.loads((FOLDER / "promises.json").read_text())
RETUNED = {("GIB", name) for name in ("latent", "steps", "alpha", "components", "dropout")}
"""Defaults that came with GIB's new network. A saved model records its own."""


def test_every_call_that_was_valid_still_is():
    now = release.signatures()
    for name, before in PROMISES["signatures"].items():
        by_place = [[p[0] for p in each if p[1] == "POSITIONAL_OR_KEYWORD"] for each in (before, now[name])]
        assert by_place[1][: len(by_place[0])] == by_place[0], name
        defaults, known = {p[0]: p[2] for p in now[name]}, {p[0] for p in before}
        for parameter, _, default in before:
            assert parameter in defaults, (name, parameter)
            assert default in (None, defaults[parameter]) or (name, parameter) in RETUNED, (name, parameter)
        added = [p for p in now[name] if p[0] not in known]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


def test_every_flag_is_still_there():
    assert set(PROMISES["flags"]) <= set(release.flags())


def assert_same_answers(pair, name, **tolerance):
    found = release.answers(pair, release.PAIRS[name][1])
    for call, expected in PROMISES["answers"][name].items():
        torch.testing.assert_close(torch.tensor(found[call]), torch.tensor(expected), **tolerance)


@pytest.mark.parametrize("name", release.PAIRS)
def test_a_saved_model_keeps_its_names_and_its_answers(name, tmp_path):
    pair = ib.load(FOLDER / "models" / name)
    assert set(PROMISES["names"][name]) - set(release.names(pair, release.PAIRS[name][1])) == set()
    assert [f"state {k} {list(v.shape)}" for k, v in pair.state_dict().items() if k.startswith("guide")] == [
        line for line in PROMISES["names"][name] if line.startswith("state guide")
    ]
    assert_same_answers(pair, name)
    ib.save(pair, tmp_path)
    assert_same_answers(ib.load(tmp_path), name)


@pytest.mark.parametrize("name", release.PAIRS)
def test_a_checkpoint_resumes_to_where_its_release_ended(name, tmp_path):
    shutil.copytree(FOLDER / "checkpoints" / name, tmp_path, dirs_exist_ok=True)
    pair, history = release.checkpointed(name, tmp_path)
    assert set(PROMISES["history"][name]) <= set(history)
    assert_same_answers(pair, name, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", release.RUNS)
def test_a_runs_folder_gives_the_same_answers(name, tmp_path, monkeypatch):
    monkeypatch.chdir(FOLDER / "runs")
    _, use, given = release.RUNS[name]
    release.command(f"{use} {name} {given} --out {tmp_path / 'new.csv'}")
    expected = pd.read_csv(f"{name}/answers.csv")
    found = pd.read_csv(tmp_path / "new.csv").loc[:5, list(expected)]
    pd.testing.assert_frame_equal(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["gib-bern", "gib-cat"])
def test_a_new_gib_has_the_sites_and_the_arviz_variables_of_the_old(name):
    build, data = release.PAIRS[name]
    before, now = (
        {line.split(" {")[0] for line in lines if not line.startswith("state")}
        for lines in (PROMISES["names"][name], release.names(build(), data))
    )
    assert before <= now
    assert isinstance(ib.load(FOLDER / "models" / name), ib.GIB)
