"""A column of SMILES as the graphs of ``fit subgraph``. Importing this needs RDKit."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch_geometric.data import Data

from pyro_ib.cli.scores import thinned
from pyro_ib.cli.tasks.subgraph_files import GraphSet, Targets
from pyro_ib.molecules import forest
from pyro_ib.molecules.drawing import picture
from pyro_ib.molecules.smiles import graph_of, read_molecule
from pyro_ib.molecules.standardizing import Molecule
from pyro_ib.storage.format1 import atoms as format1
from pyro_ib.tables.spelling import shown

LISTED = 10


@dataclass
class MoleculeSet(GraphSet):
    """Graphs with their ``molecules``, by row.

    Attributes:
        canonical: Whether every spelling of a molecule has the same prediction.
    """

    molecules: dict[int, Molecule] = field(default_factory=dict)
    canonical: bool = True

    item = "molecule"

    def nodes_read(self, row: int) -> list[int]:
        return self.molecules[row].atoms

    def representatives(self) -> np.ndarray:
        """Spellings of one molecule would differ by their rounding, so the first answers for all."""
        rows = np.arange(len(self.graphs))
        first_rows: dict[str, int] = {}
        for row, molecule in self.molecules.items() if self.canonical else ():
            rows[row] = first_rows.setdefault(molecule.smiles, row)
        return rows

    def groups(self, scaffolds: bool) -> dict[str, np.ndarray]:
        labels = np.full(len(self.graphs), "", object)
        for row, molecule in self.molecules.items():
            labels[row] = molecule.scaffold if scaffolds else molecule.smiles
        return {"scaffold" if scaffolds else "structure": labels}

    def changes(self) -> pd.DataFrame | None:
        changed = {
            row: {"standard_smiles": molecule.smiles, "changes": ", ".join(molecule.changes)}
            for row, molecule in self.molecules.items()
            if molecule.changes
        }
        return pd.DataFrame.from_dict(changed, orient="index") if changed else None

    def baseline_name(self, targets: Targets) -> str:
        return "random forest on fingerprints and descriptors"

    def baseline(self, targets: Targets, train: np.ndarray, test: np.ndarray, seed: int) -> np.ndarray:
        train = thinned(train)
        x, new = (forest.descriptors([self.molecules[row] for row in rows]) for rows in (train, test))
        y = targets.y[train]
        if targets.one_class:
            return forest.class_probabilities(x, y, new, len(targets.classes or ()), seed)
        return forest.means(x, y.reshape(len(y), -1), new, targets.multilabel, seed)

    def drawer(self) -> Callable[[int, np.ndarray], str]:
        def draw(row: int, shades: np.ndarray) -> str:
            molecule = self.molecules[row]
            return picture(molecule.given, dict(zip(molecule.atoms, shades.tolist(), strict=True)))

        return draw


def from_column(
    cells: pd.Series, standardize: bool, first_row: int = 0, format1_atoms: bool = False
) -> MoleculeSet:
    """Read a column of SMILES, or a piece of one. The first piece must hold a molecule.

    Args:
        first_row: How many rows of the file come before these.
        format1_atoms: Whether to make the features that the runs of format 1 were fitted to.
    """
    found = MoleculeSet([None] * len(cells), [[] for _ in cells], canonical=not format1_atoms)
    for row, cell in enumerate(cells):
        if (molecule := read_molecule(cell, standardize)) is None:
            continue
        found.molecules[row] = molecule
        found.node_names[row] = [atom.GetSymbol() for atom in molecule.given.GetAtoms()]
        if format1_atoms:
            found.graphs[row] = Data(*map(torch.from_numpy, format1.arrays(molecule.given)))
        else:
            found.graphs[row] = graph_of(molecule)

    if len(unread := np.flatnonzero(~found.readable)):
        listed = [_cell(cells, row, first_row) for row in unread[:LISTED]] + ["..."] * (len(unread) > LISTED)
        found.notices.append(f"{len(unread):,} SMILES in {cells.name!r} do not parse: {'; '.join(listed)}")
        if not found.molecules and not first_row:
            raise ValueError(f"no row holds a molecule; {found.notices[0]}")
    if changed := [row for row, molecule in found.molecules.items() if molecule.changes]:
        counts = Counter(change for row in changed for change in found.molecules[row].changes)
        found.notices.append(
            f"{len(changed):,} molecules were standardised "
            f"({', '.join(f'{change} in {count:,}' for change, count in counts.items())}), as "
            f"{_cell(cells, changed[0], first_row)} to {shown(found.molecules[changed[0]].smiles)}; "
            "fit with --no-standardize to keep them as written"
        )
    return found


def _cell(cells: pd.Series, row: int, first_row: int) -> str:
    line = f" (line {cells.index[row]})" if cells.index.name == "line" else ""
    smiles = str(cells.iloc[row]).partition(" |")[0]
    return f"row {first_row + row + 1}{line}, {shown(smiles)}"
