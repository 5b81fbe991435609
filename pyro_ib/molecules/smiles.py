"""From SMILES to molecules, and from molecules to the graphs that ``SubgraphIB`` reads."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch_geometric.data import Data

from pyro_ib.molecules import features
from pyro_ib.molecules.standardizing import Molecule, as_given, standardized
from pyro_ib.molecules.toolkit import Chem, rdBase
from pyro_ib.utils import checks
from pyro_ib.utils.censoring import split_bounds

MOST_CHARACTERS = 5000
FILE_ORDER = "file_order"
"""The CXSMILES property in which a structure from an SDF file keeps the order of its atoms."""


def from_smiles(
    smiles: Iterable[str], y: Any = None, *, standardize: bool = True, skip_invalid: bool = False
) -> list[Data]:
    """Turn SMILES into graphs for ``SubgraphIB``, exactly as the command ``pyro-ib fit subgraph`` does.

    Every spelling of a molecule gets the same prediction. The nodes are in the order of the SMILES.

    Args:
        smiles: The molecules.
        y: A class number or a measurement for each, or a row of several, with NaN where one is unknown. A
            measurement that is only a bound is text, such as ``"<0.5"``.
        standardize: Whether to keep the parent fragment alone, neutralise it, and draw groups such as nitro
            in one way, so that an acid, its anion and its salts are one molecule.
        skip_invalid: Whether to leave out a SMILES that does not parse, in place of raising.

    Returns:
        A ``Data`` for each molecule. The columns of its ``x`` and ``edge_attr`` are ``ATOM_FEATURES`` and
        ``BOND_FEATURES``. It also has its ``row`` in the input, from 0; ``atom``, each node's number in the
        SMILES; the ``smiles`` as given; the canonical ``standard_smiles``; and ``changes``, which says what
        standardising did.

    Example:
        >>> import pyro_ib as ib
        >>> graphs = ib.molecules.from_smiles(["CCO", "[Na+].CC(=O)[O-]"], y=[1.1, ">0.5"])
        >>> graphs[1].standard_smiles, graphs[1].atom.tolist()
        ('CC(=O)O', [1, 2, 3, 4])
        >>> pair = ib.SubgraphIB(graphs[0].num_node_features, edge_features=graphs[0].num_edge_features)
        >>> pair.contributions(graphs).shape
        torch.Size([7])
    """
    if isinstance(smiles, str | pd.DataFrame):
        raise ValueError(f"smiles must be a list or a column of SMILES, not one {type(smiles).__name__}")
    y_has_index = isinstance(y, pd.Series | pd.DataFrame)
    if isinstance(smiles, pd.Series) and y_has_index and not y.index.equals(smiles.index):
        raise ValueError("smiles and y have different indexes; align them, or pass y.to_numpy()")
    texts = list(smiles)
    targets = None if y is None else _targets(y, len(texts))

    graphs = []
    for row, text in enumerate(texts):
        molecule = read_molecule(text, standardize)
        if molecule is None and skip_invalid:
            continue
        if molecule is None:
            raise ValueError(
                f"smiles[{row}], {str(text)[:80]!r}, does not parse; mend it, or give skip_invalid=True"
            )
        graph = graph_of(molecule).update({"smiles": text, "row": row})
        graphs.append(graph.update({name: values[row : row + 1] for name, values in (targets or {}).items()}))
    return graphs


def read_molecule(text: object, standardize: bool) -> Molecule | None:
    """Return the molecule that a cell spells, or ``None`` if it spells none."""
    if not isinstance(text, str) or not text.strip().isascii() or len(text.split(" |")[0]) > MOST_CHARACTERS:
        return None
    options: Any = Chem.SmilesParserParams()  # RDKit's stubs give its fields the wrong types.
    options.parseName = False  # Otherwise "C C O" is methane, named "C O".
    with rdBase.BlockLogs():
        given = Chem.MolFromSmiles(text.strip(), options)
    if given is None or not given.GetNumAtoms():
        return None
    if given.GetAtomWithIdx(0).HasProp(FILE_ORDER):
        places = [atom.GetIntProp(FILE_ORDER) for atom in given.GetAtoms()]
        given = Chem.RenumberAtoms(given, np.argsort(places).tolist())
        # In older RDKits, a renumbered molecule has to perceive its rings and stereocentres again.
        Chem.SanitizeMol(given)
        Chem.AssignStereochemistry(given)
    return standardized(given) if standardize else as_given(given)


def graph_of(molecule: Molecule) -> Data:
    """Return a molecule's graph. Its ``canonical_rank`` gives an atom the same noise in every spelling."""
    x, edge_index, edge_attr = map(torch.from_numpy, features.arrays(molecule.structure))
    return Data(
        x,
        edge_index,
        edge_attr,
        atom=torch.tensor(molecule.atoms, device="cpu"),
        canonical_rank=torch.tensor(list(Chem.CanonicalRankAtoms(molecule.structure)), device="cpu"),
        standard_smiles=molecule.smiles,
        changes=", ".join(molecule.changes),
    )


def _targets(y: Any, rows: int) -> dict[str, torch.Tensor]:
    """Return ``y`` and, if any entry is a bound, ``censored``."""
    given = y.detach().cpu().numpy() if isinstance(y, torch.Tensor) else np.asarray(y)
    if given.ndim not in (1, 2) or len(given) != rows:
        raise ValueError(f"y must have shape [{rows}] or [{rows}, targets], not {list(given.shape)}")
    if given.dtype.kind in "biuf":
        return {"y": checks.tensor("y", given.astype(np.int64) if given.dtype.kind != "f" else given)}

    cells, sides = split_bounds(pd.Series(given.ravel(), dtype=object))
    numbers = pd.to_numeric(cells, errors="coerce")
    is_blank = cells.isna() | cells.astype(str).str.strip().str.lower().isin(["", "nan"])
    if len(words := cells[numbers.isna() & ~is_blank]):
        raise ValueError(f"y must hold numbers or bounds, not {words.iloc[0]!r}; number the classes from 0")
    found = (
        {"y": numbers.to_numpy(float), "censored": sides} if sides.any() else {"y": numbers.to_numpy(float)}
    )
    return {name: checks.tensor(name, values.reshape(given.shape)) for name, values in found.items()}
