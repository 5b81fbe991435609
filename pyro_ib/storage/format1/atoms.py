"""The features that runs of format 1 gave a molecule. Their models can read no others."""

from typing import Any

import numpy as np

ELEMENTS = ("C", "N", "O", "S", "F", "P", "Cl", "Br", "I", "B", "Si", "Se", "Na", "K", "H")
BONDS = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")


def arrays(structure: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return ``x``, ``edge_index`` and ``edge_attr`` of an RDKit molecule.

    An atom is one of ``ELEMENTS`` or any other, and the sign of its charge. A bond is its type.
    """
    x = np.zeros((structure.GetNumAtoms(), len(ELEMENTS) + 3), np.float32)
    for row, atom in zip(x, structure.GetAtoms(), strict=True):
        row[_place(ELEMENTS, atom.GetSymbol())] = 1
        row[-2:] = atom.GetFormalCharge() > 0, atom.GetFormalCharge() < 0

    bonds = [
        (bond.GetBeginAtomIdx(), bond.GetEndAtomIdx(), _place(BONDS, bond.GetBondType().name))
        for bond in structure.GetBonds()
    ]
    first, second, kind = np.array(bonds, np.int64).reshape(-1, 3).T
    edge_index = np.stack([np.r_[first, second], np.r_[second, first]])
    return x, edge_index, np.eye(len(BONDS) + 1, dtype=np.float32)[np.r_[kind, kind]]


def _place(names: tuple[str, ...], name: str) -> int:
    return names.index(name) if name in names else len(names)
