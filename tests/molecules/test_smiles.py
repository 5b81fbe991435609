import math
import re

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from rdkit import Chem
from torch_geometric.data import Batch

import pyro_ib as ib
from pyro_ib.molecules import ATOM_FEATURES, BOND_FEATURES, draw, from_smiles
from pyro_ib.molecules.sdf import read_sdf
from tests.cases import fit, one_line_error

IBUPROFEN = "CC(C)Cc1ccc(cc1)[C@H](C)C(=O)"


@pytest.fixture(scope="module")
def pair():
    pair = ib.SubgraphIB(len(ATOM_FEATURES), edge_features=len(BOND_FEATURES), width=8)
    fit(pair, from_smiles(["CCO", "CCCl", "c1ccccc1", "CC(=O)O"], [1.0, -1, "<-2", 2]), epochs=3)
    return pair


def names(row, columns=ATOM_FEATURES):
    return {columns[place] for place in row.nonzero()}


def test_every_element_has_its_own_features():
    table = Chem.GetPeriodicTable()
    graphs = from_smiles([f"[{table.GetElementSymbol(n)}]" for n in range(1, 113)], standardize=False)
    places = [place for place, name in enumerate(ATOM_FEATURES) if name.startswith(("period", "column"))]
    assert len(torch.cat([graph.x[:, places] for graph in graphs]).unique(dim=0)) == 112
    zinc, mercury = (names(graph.x[1]) for graph in from_smiles(["Cl[Zn]Cl", "Cl[Hg]Cl"]))
    assert zinc ^ mercury == {"period 4", "period 6"}


def test_an_atom_and_a_bond_say_what_they_are():
    (graph,) = from_smiles(["[NH3+][C@@H](C)/C=C/c1ccco1"], standardize=False)
    assert {"N", "degree 1", "3 hydrogens on a heteroatom", "positive", "SP3"} <= names(graph.x[0])
    assert {"O", "aromatic heteroatom", "ring of 5"} <= names(graph.x[-1])
    assert names(graph.edge_attr[3], BOND_FEATURES) == {"DOUBLE", "conjugated", "E"}
    l_alanine, d_alanine = from_smiles(["N[C@@H](C)C(=O)O", "N[C@H](C)C(=O)O"])
    assert "S centre" in names(l_alanine.x[1])
    assert "R" in names(d_alanine.x[1])


@pytest.mark.parametrize("smiles", [f"{IBUPROFEN}O", "C/C=C\\C1CC2CCC1C2", "O=[N+]([O-])c1ccc2ccccc2c1"])
def test_every_spelling_gets_one_prediction_with_its_atoms_in_its_own_order(pair, smiles):
    spellings = Chem.MolToRandomSmilesVect(Chem.MolFromSmiles(smiles), 6, randomSeed=1)
    graphs = from_smiles(spellings)
    predicted = pair.predict(graphs, 2)
    torch.testing.assert_close(predicted, predicted[:1].expand(6))
    shares = pair.contributions(graphs, 2).view(6, -1)
    canonical = shares.gather(1, torch.stack([graph.canonical_rank.argsort() for graph in graphs]))
    torch.testing.assert_close(canonical, canonical[:1].expand(6, -1))
    for spelling, graph in zip(spellings, graphs, strict=True):
        carbons = [atom.GetSymbol() == "C" for atom in Chem.MolFromSmiles(spelling).GetAtoms()]
        assert graph.x[:, 0].bool().tolist() == carbons


@pytest.mark.covers("molecules.from_smiles:standardize")
def test_an_acid_its_anion_and_its_salts_are_one_molecule(pair):
    forms = [
        f"{IBUPROFEN}O",
        f"{IBUPROFEN}[O-]",
        f"[Na+].{IBUPROFEN}[O-]",
        f"{IBUPROFEN}O[Na]",
        f"O.{IBUPROFEN}O",
    ]
    graphs = from_smiles(forms)
    predicted = pair.predict(Batch.from_data_list(graphs), 2)
    torch.testing.assert_close(predicted, predicted[:1].expand(5))
    assert [graph.changes for graph in graphs[:3]] == [
        "",
        "charges neutralised",
        "salt or solvent removed, charges neutralised",
    ]
    assert graphs[2].atom.tolist() == list(range(1, 16))
    assert len({graph.standard_smiles for graph in from_smiles(forms, standardize=False)}) == 5


def test_a_step_that_would_leave_an_impossible_valence_is_left_out():
    (graph,) = from_smiles(["[SbH6+3]"])
    assert (graph.standard_smiles, graph.changes) == ("[SbH6+3]", "")


@pytest.mark.covers("molecules.from_smiles:y")
def test_targets_may_be_classes_rows_blanks_or_bounds():
    assert [graph.y.item() for graph in from_smiles(["C", "N"], [True, False])] == [1, 0]
    first, second = from_smiles(["C", "N"], pd.DataFrame({"a": ["<=0.5", "2"], "b": [math.nan, "> -1e2"]}))
    np.testing.assert_equal(torch.cat([first.y, second.y]).numpy(), [[0.5, math.nan], [2, -100]])
    assert torch.cat([first.censored, second.censored]).tolist() == [[-1, 0], [0, 1]]


@pytest.mark.covers("molecules.from_smiles:skip_invalid")
def test_a_skipped_smiles_takes_its_target_with_it():
    graphs = from_smiles(["C1CC", "N", math.nan, "O"], [0.0, 1, 2, 3], skip_invalid=True)
    assert [(graph.row, graph.y.item()) for graph in graphs] == [(1, 1), (3, 3)]


@pytest.mark.covers("molecules.draw:limit")
def test_a_drawing_has_a_colour_for_each_sign():
    def colours(**options):
        (graph,) = from_smiles(["[Na+].C[O-]"])
        return re.findall(
            r"<ellipse[^>]*class='atom-(\d)'[^>]*fill:#(\w{6})", draw(graph, [2, -2], **options)
        )

    (first, orange), (second, blue) = colours()
    assert (first, second) == ("1", "2")
    assert orange[:2] > orange[4:]
    assert blue[:2] < blue[4:]
    assert colours(limit=8)[0][1][4:] > orange[4:]


@pytest.mark.covers("plots.plot_molecule:ax", "plots.plot_molecule:limit")
def test_a_plot_has_the_colours_that_its_bar_gives_to_the_values():
    (graph,) = from_smiles(["CO"])
    given = Figure().subplots()
    assert ib.plots.plot_molecule(graph, [2, -1], given, limit=4) is given
    (image,) = given.images
    assert image.get_clim() == (-4, 4)
    pixels = image.get_array()[..., :3].reshape(-1, 3)
    for value in (2, -1):
        assert (np.abs(pixels - image.cmap(image.norm(value))[:3]).max(1) < 0.02).sum() > 100


def test_an_sdf_record_keeps_its_fields_and_the_order_of_its_atoms(tmp_path):
    molecule = Chem.RenumberAtoms(Chem.MolFromSmiles("N[C@@H](C)C(=O)OCl"), [6, 2, 0, 5, 1, 4, 3])
    molecule.SetProp("_Name", "first")
    molecule.SetProp("pIC50", ">7")
    with Chem.SDWriter(str(tmp_path / "a.sdf")) as writer:
        writer.write(molecule)
    table = read_sdf(tmp_path / "a.sdf")
    assert table[["name", "pIC50"]].to_numpy().tolist() == [["first", ">7"]]
    (graph,) = from_smiles(table["smiles"])
    assert [ATOM_FEATURES[row.argmax()] for row in graph.x] == [
        atom.GetSymbol() for atom in molecule.GetAtoms()
    ]
    assert graph.standard_smiles == Chem.MolToSmiles(molecule)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_smiles(["CC", "CO>>C=O"]), r"smiles\[1\], 'CO>>C=O', does not parse"),
        (lambda: from_smiles("CCO"), "not one str"),
        (lambda: from_smiles(["C"], [1, 2]), r"y must have shape \[1\]"),
        (lambda: from_smiles(["C"], ["active"]), "not 'active'"),
        (lambda: from_smiles(pd.Series(["C", "N"]), pd.Series([0, 1], [1, 0])), "different indexes"),
        (lambda: draw(from_smiles(["CC"])[0], [1.0]), "2 finite numbers"),
    ],
)
def test_bad_input_is_named(call, message):
    with one_line_error(message):
        call()
