"""A run's files belong together, and an old run is used or left alone."""

import shutil
from pathlib import Path

import pytest
import torch

import pyro_ib as ib
from tests.cases import FIXTURES, run, shop

FIT = "fit vib shop.csv --target kind --epochs 1 --beta 0"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pyro_ib.cli.report.page", lambda *_: "")
    shop().to_csv("shop.csv", index=False)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_another_runs_preprocessing_is_refused_and_resuming_writes_it_again():
    run(f"{FIT} --out out")
    own = Path("out/preprocessing.json").read_bytes()
    run(f"{FIT} --seed 1 --out reseeded")
    # Its features are the same to the last bit, and so may its weights be.
    shop().assign(price=4 * shop()["price"]).to_csv("scaled.csv", index=False)
    run(f"{FIT.replace('shop', 'scaled')} --out scaled")
    for other in ("reseeded", "scaled", FIXTURES / "b6523f1/runs/vib"):
        shutil.copyfile(Path(other, "preprocessing.json"), "out/preprocessing.json")
        run("predict out shop.csv --out p.csv", fails="preprocessing.json was written for another model")

    Path("out/preprocessing.json").unlink()
    run("predict out shop.csv --out p.csv", fails="finish it with --resume")
    run(f"{FIT} --out out --resume")
    assert Path("out/preprocessing.json").read_bytes() == own

    Path("out/run.json").unlink()
    run("predict out shop.csv --out p.csv")
    shutil.copyfile("reseeded/preprocessing.json", "out/preprocessing.json")
    run("predict out shop.csv --out q.csv", fails="another model")


@pytest.mark.parametrize("release", ["8e050f7", "b6523f1"])
def test_an_old_run_is_finished_already_or_refused_by_name_and_left_alone(release):
    runs = FIXTURES / release / "runs"
    shutil.copytree(runs / "vib", "out")
    command = f"fit vib '{runs}/shop.csv' --target kind --epochs 3 --out out --resume"
    assert "finished already" in run(command)
    run(f"{command} --group colour", fails="different group")

    Path("out/metrics.json").unlink()
    shutil.copytree(FIXTURES / release / "checkpoints" / "vib", "out/checkpoints/fit")
    before = contents("out")
    run(command, fails="begun by pyro-ib 0.1.0.*starts afresh; ib.load..out/checkpoints/fit.*model is saved")
    reached = ib.load("out/checkpoints/fit")
    assert len(reached.history) == 2
    assert reached.predict(torch.zeros(1, reached.arguments["in_features"])).sum() == pytest.approx(1)
    assert contents("out") == before
    run("predict out shop.csv --out p.csv")
