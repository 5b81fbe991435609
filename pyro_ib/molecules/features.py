"""The features of atoms and bonds. Each is an indicator, and none depends on how a molecule was written."""

from collections.abc import Iterator

import numpy as np

from pyro_ib.molecules.toolkit import Chem

ORGANIC = ("C", "N", "O", "S", "P", "F", "Cl", "Br", "I")
PERIOD_ENDS = (2, 10, 18, 36, 54, 86, 118)
"""The atomic number of the last element in each row of the periodic table."""
COLUMNS = 32
"""The width of the periodic table, with the lanthanides and actinides in their places."""

ATOM_FEATURES = (
    *ORGANIC,
    *(f"period {period}" for period in range(1, len(PERIOD_ENDS) + 1)),
    *(f"column {column}" for column in range(1, COLUMNS + 1)),
    *(f"degree {count}" for count in range(6)),
    *(f"{count} hydrogens on {owner}" for owner in ("carbon", "a heteroatom") for count in range(4)),
    *(
        f"{count} heteroatoms on {owner}"
        for owner in ("aliphatic carbon", "another atom")
        for count in (1, 2, 3)
    ),
    *("negative", "positive", "multiply charged", "radical", "isotope"),
    *("SP", "SP2", "SP3", "other hybridisation"),
    *("aromatic carbon", "aromatic heteroatom"),
    *(f"ring of {size}" for size in range(3, 9)),
    *("several rings", "R", "S centre"),
)
"""The columns of ``x``. The last of each count stands for that many or more."""

BOND_FEATURES = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC", "other order", "conjugated", "ring", "E", "Z")
"""The columns of ``edge_attr``."""

_ATOM_COLUMNS = {name: column for column, name in enumerate(ATOM_FEATURES)}
_BOND_COLUMNS = {name: column for column, name in enumerate(BOND_FEATURES)}


def arrays(structure: Chem.Mol) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return ``x``, ``edge_index`` and ``edge_attr``. The edges list the bonds forwards, then backwards."""
    structure = Chem.Mol(structure)
    Chem.AssignCIPLabels(structure)
    atoms = [structure.GetAtomWithIdx(number) for number in range(structure.GetNumAtoms())]
    bonds = [structure.GetBondWithIdx(number) for number in range(structure.GetNumBonds())]

    ends = np.array([(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in bonds], np.int64)
    ends = ends.reshape(-1, 2).T
    edge_index = np.concatenate([ends, ends[::-1]], axis=1)
    source, target = edge_index
    is_heteroatom = np.array([atom.GetAtomicNum() not in (1, 6) for atom in atoms])
    heteroatom_neighbours = np.bincount(target[is_heteroatom[source]], minlength=len(atoms))

    rings = structure.GetRingInfo()
    x = np.zeros((len(atoms), len(ATOM_FEATURES)), np.float32)
    for row, atom, neighbours in zip(x, atoms, heteroatom_neighbours.tolist(), strict=True):
        names = [*_element(atom), *_surroundings(atom, neighbours), *_state(atom), *_rings(atom, rings)]
        row[[_ATOM_COLUMNS[name] for name in names]] = 1

    edge_attr = np.zeros((len(bonds), len(BOND_FEATURES)), np.float32)
    for row, bond in zip(edge_attr, bonds, strict=True):
        row[[_BOND_COLUMNS[name] for name in _bond(bond)]] = 1
    return x, edge_index, np.concatenate([edge_attr, edge_attr])


def _element(atom: Chem.Atom) -> Iterator[str]:
    """A period and a column name one element, and let a rare one borrow from those that are like it."""
    number, symbol = atom.GetAtomicNum(), atom.GetSymbol()
    if symbol in ORGANIC:
        yield symbol
    if number == 0:  # A wildcard, such as a polymer's point of attachment.
        return
    period = sum(end < number for end in PERIOD_ENDS)
    from_left = number - (PERIOD_ENDS[period - 1] if period else 0)
    from_right = PERIOD_ENDS[period] - number
    in_s_block = from_left <= 2 and from_right > 0
    yield f"period {period + 1}"
    yield f"column {from_left if in_s_block else COLUMNS - from_right}"


def _surroundings(atom: Chem.Atom, heteroatom_neighbours: int) -> Iterator[str]:
    owner = "carbon" if atom.GetAtomicNum() == 6 else "a heteroatom"
    yield f"degree {min(atom.GetDegree(), 5)}"
    yield f"{min(atom.GetTotalNumHs(), 3)} hydrogens on {owner}"
    if heteroatom_neighbours:
        # An alcohol is not a phenol, nor an amine an aniline.
        owner = "aliphatic carbon" if owner == "carbon" and not atom.GetIsAromatic() else "another atom"
        yield f"{min(heteroatom_neighbours, 3)} heteroatoms on {owner}"


def _state(atom: Chem.Atom) -> Iterator[str]:
    hybridisation = atom.GetHybridization().name
    yield hybridisation if hybridisation in ("SP", "SP2", "SP3") else "other hybridisation"
    if charge := atom.GetFormalCharge():
        yield "positive" if charge > 0 else "negative"
    if abs(charge) > 1:
        yield "multiply charged"
    if atom.GetNumRadicalElectrons():
        yield "radical"
    if atom.GetIsotope():
        yield "isotope"
    # Unlike a chiral tag, the CIP label does not depend on the order of the atoms.
    if atom.HasProp("_CIPCode"):
        yield "R" if atom.GetProp("_CIPCode").upper() == "R" else "S centre"


def _rings(atom: Chem.Atom, rings: Chem.RingInfo) -> Iterator[str]:
    sizes = rings.AtomRingSizes(atom.GetIdx())
    for size in sizes:
        yield f"ring of {min(size, 8)}"
    if len(sizes) > 1:
        yield "several rings"
    if atom.GetIsAromatic():
        yield "aromatic carbon" if atom.GetAtomicNum() == 6 else "aromatic heteroatom"


def _bond(bond: Chem.Bond) -> Iterator[str]:
    order = bond.GetBondType().name
    yield order if order in _BOND_COLUMNS else "other order"
    if bond.GetIsConjugated():
        yield "conjugated"
    if bond.IsInRing():
        yield "ring"
    if bond.HasProp("_CIPCode"):
        yield "E" if bond.GetProp("_CIPCode").upper() == "E" else "Z"
