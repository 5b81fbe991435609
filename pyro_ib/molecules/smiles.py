"""Molecules from SMILES, by RDKit, as graphs, scaffolds and pictures."""

from collections.abc import Sequence
from typing import Any

import numpy as np

ELEMENTS = ("C", "N", "O", "S", "F", "P", "Cl", "Br", "I", "B", "Si", "Se", "Na", "K", "H")
BONDS = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")
ATOM_FEATURES, BOND_FEATURES = len(ELEMENTS) + 3, len(BONDS) + 1
"""An atom is its element and the sign of its charge. Hydrogen counts, degrees and ring flags are left out,
since they would tell of bonds that were dropped."""
MOST_CHARACTERS = 5000


def _chem() -> Any:
    try:
        from rdkit import Chem
    except ImportError:
        raise ValueError("reading SMILES needs RDKit: pip install 'pyro-ib[molecules]'") from None
    return Chem


def parsed(smiles: Sequence[Any]) -> list[Any]:
    """Return a molecule for each text, or ``None`` where there is none."""
    chem = _chem()
    from rdkit import rdBase

    # By default RDKit takes what follows a space for a name, and so reads "C C O" as methane.
    options = chem.SmilesParserParams()
    options.parseName = False
    texts = [text.strip() if isinstance(text, str) else "" for text in smiles]
    with rdBase.BlockLogs():
        found = [
            chem.MolFromSmiles(text, options) if text.isascii() and len(text) <= MOST_CHARACTERS else None
            for text in texts
        ]
    return [each if each is not None and each.GetNumAtoms() else None for each in found]


def arrays(molecule: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the atoms' features in the order of the SMILES, the edges both ways, and their features."""
    x = np.zeros((molecule.GetNumAtoms(), ATOM_FEATURES), np.float32)
    for row, atom in zip(x, molecule.GetAtoms(), strict=True):
        row[_place(ELEMENTS, atom.GetSymbol())] = 1
        row[-2:] = atom.GetFormalCharge() > 0, atom.GetFormalCharge() < 0
    bonds = [
        (b.GetBeginAtomIdx(), b.GetEndAtomIdx(), _place(BONDS, b.GetBondType().name))
        for b in molecule.GetBonds()
    ]
    first, second, kind = np.array(bonds, np.int64).reshape(-1, 3).T
    edges = np.stack([np.r_[first, second], np.r_[second, first]])
    return x, edges, np.eye(BOND_FEATURES, dtype=np.float32)[np.r_[kind, kind]]


def scaffold(molecule: Any) -> str:
    """Return the Bemis-Murcko scaffold: the rings and what links them. It is empty without rings."""
    from rdkit.Chem.Scaffolds import MurckoScaffold

    return MurckoScaffold.MurckoScaffoldSmiles(mol=molecule, includeChirality=False)


def picture(molecule: Any, shades: np.ndarray) -> bytes:
    """Return an SVG drawing, in which each atom is shaded by a number from 0 to 1."""
    from rdkit.Chem.Draw import rdMolDraw2D

    colours = {atom: (1.0, 1 - 0.45 * s, 1 - 0.8 * s) for atom, s in enumerate(shades.tolist())}
    drawer = rdMolDraw2D.MolDraw2DSVG(280, 200)
    drawer.drawOptions().useBWAtomPalette()
    rdMolDraw2D.PrepareAndDrawMolecule(
        drawer, molecule, highlightAtoms=list(colours), highlightAtomColors=colours
    )
    drawer.FinishDrawing()
    return drawer.GetDrawingText().encode()


def _place(names: Sequence[str], name: str) -> int:
    return names.index(name) if name in names else len(names)
