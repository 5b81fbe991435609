"""Molecules as graphs for ``SubgraphIB``, and drawings of what their atoms contribute. It needs RDKit."""

from pyro_ib.molecules.drawing import draw
from pyro_ib.molecules.features import ATOM_FEATURES, BOND_FEATURES
from pyro_ib.molecules.smiles import from_smiles

__all__ = ["ATOM_FEATURES", "BOND_FEATURES", "draw", "from_smiles"]
