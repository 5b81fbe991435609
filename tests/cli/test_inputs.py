"""``inspect``, and the reading of later tables by a run's layout."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from pyro_ib.cli import folder
from pyro_ib.tables import files, readers
from tests.cases import run, shop

FIT = "fit vib shop.csv --target kind --epochs 1 --beta 0 --out out"
RELEASED = Path(__file__).parents[1] / "fixtures" / "8e050f7" / "runs"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop().to_csv("shop.csv", index=False)


@pytest.mark.parametrize(
    "edit",
    [
        lambda saved: saved.pop("tables"),
        lambda saved: saved["classes"].pop(),
        lambda saved: saved["tables"][0]["features"]["columns"].pop("price"),
        lambda saved: saved["tables"][0]["features"]["columns"]["price"].pop("fill"),
        lambda saved: saved["tables"][0]["features"]["columns"]["price"].update(parts={"value": [0, 0]}),
        lambda saved: saved["tables"][0]["features"]["columns"]["colour"]["levels"].pop(),
    ],
)
def test_an_edited_preprocessing_is_named(edit):
    path = shutil.copytree(RELEASED / "vib", Path("out")) / folder.PREPROCESSING
    edit(saved := json.loads(path.read_text()))
    path.write_text(json.dumps(saved))
    run("predict out shop.csv --out p.csv", fails="preprocessing.json is damaged")


@pytest.mark.parametrize("command", ["predict", "embed"])
def test_a_table_in_pieces_gets_the_same_answers_or_none(command, monkeypatch):
    run(f"{command} '{RELEASED}/vib' shop.csv --out whole.csv")
    monkeypatch.setattr(readers, "PIECE_ROWS", 7)
    monkeypatch.setattr(files, "MOST_ROWS", 7)
    run(f"{command} '{RELEASED}/vib' shop.csv --out pieces.csv")
    pd.testing.assert_frame_equal(pd.read_csv("pieces.csv"), pd.read_csv("whole.csv"), atol=1e-5)
    shop().assign(price=[*range(79), "free"]).to_csv("shop.csv", index=False)
    run(f"{command} '{RELEASED}/vib' shop.csv --out late.csv", fails="data row 80 has 'free'")
    assert not list(Path().glob("*late*"))


def test_inspect_says_what_each_column_becomes():
    lines = [
        " ".join(line.split()) for line in run("inspect shop.csv --target kind --drop gift").splitlines()
    ]
    assert {"order id left out as an id", "gift left out", "kind target 2 classes: 'cool', 'warm'"} < set(
        lines
    )
    weight = shop()["weight"]
    assert f"weight number 7 {weight.min():g} to {weight.max():g}, 2 blank" in lines
    assert [path.name for path in Path().iterdir()] == ["shop.csv"]
