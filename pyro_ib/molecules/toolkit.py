"""RDKit, which is an optional dependency. The other modules of this package import it from here."""

try:
    from rdkit import Chem, rdBase
    from rdkit.Chem import rdFingerprintGenerator, rdMolDescriptors
    from rdkit.Chem.MolStandardize import rdMolStandardize
    from rdkit.Chem.Scaffolds import MurckoScaffold
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("molecules need RDKit: pip install 'pyro-ib[molecules]'") from error

__all__ = [
    "Chem",
    "MurckoScaffold",
    "rdBase",
    "rdFingerprintGenerator",
    "rdMolDescriptors",
    "rdMolStandardize",
]
