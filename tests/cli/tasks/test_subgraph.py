"""The command on molecules and TU folders."""

import base64
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from rdkit import Chem

import pyro_ib as ib
from pyro_ib.cli.tasks.subgraph_files import folder_targets
from pyro_ib.tables.tu import read_folder
from tests.cases import FORMULA, MARKUP, marked_graphs, metrics, run

RINGS = [
    "c1ccccc1",
    "C1CCCCC1",
    "C1CCCC1",
    "c1ccncc1",
    "C1CC1",
    "C1CCOC1",
    "c1ccsc1",
    "C1CCC1",
    "C1CCNCC1",
    "C1CCCCCC1",
]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compounds():
    rows = [
        (f"{end}{'C' * n}{ring}", end == "Cl", n)
        for ring in RINGS
        for n in range(1, 5)
        for end in ("Cl", "O")
    ]
    return pd.DataFrame(rows, columns=["smiles", "active", "length"]).astype({"active": int})


def test_molecules_are_fitted_drawn_and_explained_and_a_bad_smiles_keeps_its_place():
    table = compounds().assign(name=[MARKUP, FORMULA, *map(str, range(78))])
    table.loc[4, "smiles"] = "C1CC"
    table.to_csv("all.csv", index=False)
    said = run(
        "fit subgraph all.csv --smiles SMILES --target active --id name --split scaffold "
        "--epochs 40 --out out"
    )
    assert "row 5 (line 6), 'C1CC'" in said
    assert metrics()["auc"] > 0.95
    split = pd.read_csv("out/split.csv")["split"]
    assert split[4] == "not parsed"
    assert (split.drop(4).groupby(np.delete(np.arange(80) // 8, 4)).nunique() == 1).all()
    pictures = re.findall(r'base64,([^"]+)" alt="The parts that decided', Path("out/report.html").read_text())
    assert len(pictures) == 12
    assert b"atom-0" in base64.b64decode(pictures[0])

    Path("new.csv").write_text("name,smiles\na,CCCl\nb,C C O\n,\nd,[Na+]\ne,CCO\n")
    assert "row 2 (line 3), 'C C O'" in run("predict out new.csv --out p.csv --atoms atoms.csv")
    found, atoms = pd.read_csv("p.csv"), pd.read_csv("atoms.csv")
    assert found["prediction"].isna().tolist() == [False, True, True, False, False]
    assert found["probability_1"][0] > found["probability_1"][4]
    assert list(zip(atoms["row"], atoms["label"], strict=True)) == [
        (1, "C"),
        (1, "C"),
        (1, "Cl"),
        (4, "Na"),
        (5, "C"),
        (5, "C"),
        (5, "O"),
    ]
    assert atoms["probability"].between(0, 1).all()
    Path("none.csv").write_text("name,smiles\na,?\n")
    run("embed out none.csv --out z.csv", fails="no row holds a molecule")


@pytest.mark.slow
def test_several_targets_may_have_gaps():
    table = compounds().assign(long=lambda t: (t["length"] > 2).astype(int).where(t.index % 3 > 0))
    table.to_csv("all.csv", index=False)
    for out, targets, columns in (
        ("a", "active --also long", {"probability_active", "probability_long"}),
        ("b", "length --also long", {"prediction", "prediction_long"}),
    ):
        run(f"fit subgraph all.csv --smiles smiles --target {targets} --epochs 1 --beta 0 --out {out}")
        run(f"predict {out} all.csv --out {out}.csv")
        assert columns <= set(pd.read_csv(f"{out}.csv"))
        assert "Scores for each target" in Path(out, "report.html").read_text()


def test_a_regression_has_bounds_intervals_and_one_answer_for_a_molecule():
    table = compounds().assign(value=lambda t: (t["length"] - 1.5 * t["active"] + t.index / 400).round(3))
    table["value"] = table["value"].astype(str).where(table["value"] < 3.5, ">3.5")
    salts = table[:20].assign(smiles=lambda t: t["smiles"] + ".Cl")
    pd.concat([table, salts]).to_csv("all.csv", index=False)
    said = run("fit subgraph all.csv --target value --epochs 6 --beta 0 --out out")
    assert "12 cells are bounds" in said
    assert "20 molecules were standardised" in said
    assert pd.read_csv("out/standardized.csv")["id"].tolist() == list(range(81, 101))
    split = pd.read_csv("out/split.csv")["split"]
    assert split[:20].tolist() == split[80:].tolist()
    for words in ("Predicted against measured", "The largest errors", "random forest"):
        assert words in Path("out/report.html").read_text()

    spellings = ["CC(=O)O", "OC(C)=O", "[Na+].[O-]C(=O)C"]
    pd.DataFrame({"smiles": spellings}).to_csv("new.csv", index=False)
    run("predict out new.csv --out p.csv --atoms atoms.csv")
    found, atoms = pd.read_csv("p.csv"), pd.read_csv("atoms.csv")
    assert found["prediction"].nunique() == 1
    assert ((found["lower_90"] < found["prediction"]) & (found["prediction"] < found["upper_90"])).all()
    totals = atoms.groupby("row")["contribution"].sum() + atoms["baseline"][0]
    np.testing.assert_allclose(totals, found["prediction"], atol=1e-5)
    assert atoms.loc[8, ["label", "probability", "contribution"]].tolist() == ["Na", 0, 0]
    pair, graphs = ib.load("out"), ib.molecules.from_smiles(spellings)
    np.testing.assert_allclose(atoms["contribution"].drop(8), pair.contributions(graphs), atol=1e-5)


def test_an_sdf_file_is_fitted_as_written_and_a_smi_file_is_predicted():
    with Chem.SDWriter("all.sdf") as writer:
        for smiles, active, _ in compounds()[:30].to_numpy():
            molecule = Chem.MolFromSmiles(smiles)
            molecule.SetIntProp("active", active)
            writer.write(molecule)
    assert "30 molecules" in run(
        "fit subgraph all.sdf --target active --no-standardize --epochs 1 --beta 0 --out out"
    )
    Path("new.smi").write_text("CC(=O)O acid\nCC(=O)[O-] anion\n")
    run("predict out new.smi --out p.csv")
    assert pd.read_csv("p.csv")["probability_1"].nunique() == 2


def test_a_column_in_which_nothing_parses_is_refused_with_an_example():
    compounds().assign(smiles="CO>>C=O").to_csv("all.csv", index=False)
    run("fit subgraph all.csv --target active --out out", fails="no row holds a molecule.*'CO>>C=O'")


def test_a_tu_folder_with_many_labels_has_as_many_classes():
    write_tu(marked_graphs(60))
    Path("set/SET_graph_labels.txt").write_text("".join(f"{row % 30}\n" for row in range(60)))
    assert len(folder_targets(read_folder(Path("set")), None, []).classes) == 30


def write_tu(graphs, folder="set"):
    """The edges are written in no order, as the format allows."""
    Path(folder).mkdir()
    starts = np.cumsum([1, *(graph.num_nodes for graph in graphs)])
    edges = torch.cat([graph.edge_index + start for graph, start in zip(graphs, starts, strict=False)], 1)
    files = {
        "A": [f"{a}, {b}" for a, b in edges.T[torch.randperm(edges.shape[1])].tolist()],
        "graph_indicator": [n for n, graph in enumerate(graphs, 1) for _ in range(graph.num_nodes)],
        "graph_labels": [2 * int(graph.y) - 1 for graph in graphs],
        "node_labels": torch.cat([graph.x.argmax(1) for graph in graphs]).tolist(),
    }
    for name, rows in files.items():
        Path(folder, f"SET_{name}.txt").write_text("".join(f"{row}\n" for row in rows))


def test_a_tu_folder_gives_what_python_gives():
    write_tu(graphs := marked_graphs(40))
    run("fit subgraph set --epochs 2 --beta 0 --out out")
    run("predict out set --out p.csv --atoms nodes.csv")
    pair = ib.load("out")
    np.testing.assert_allclose(
        pd.read_csv("p.csv")[["probability_-1", "probability_1"]], pair.predict(graphs), atol=1e-5
    )
    np.testing.assert_allclose(
        pd.read_csv("nodes.csv")["probability"], pair.node_probabilities(graphs), atol=1e-5
    )
    run("fit subgraph set --smiles a --out other", fails="--smiles is for a table")
    run("predict out p.csv --out q.csv", fails="takes a folder")


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("A", "1, 99\n", "names node 99"),
        ("A", "0, 1\n", "counted from 1"),
        ("A", "1, x\n", "row 1 of SET_A.txt holds 'x'"),
        ("A", "1, 10\n", "joins nodes of two graphs"),
        ("graph_labels", "1\n", "has 1 rows, for 2 graphs"),
    ],
)
def test_a_broken_tu_folder_is_named(file, text, message):
    write_tu(marked_graphs(2))
    Path("set", f"SET_{file}.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_folder(Path("set"))
