"""One structure for the salts, ions and drawings of a molecule, by RDKit's ``MolStandardize``."""

from dataclasses import dataclass
from functools import cached_property

from pyro_ib.molecules.toolkit import Chem, MurckoScaffold, rdBase, rdMolStandardize

GIVEN_NUMBER = "given_number"
"""The atom property that carries an atom's number through the steps that remove atoms."""

_NORMALIZER = rdMolStandardize.Normalizer()
_PARENT_CHOOSER = rdMolStandardize.LargestFragmentChooser(preferOrganic=True)
_UNCHARGER = rdMolStandardize.Uncharger()

# RDKit's own rules would also cut mercury or platinum out of its compound, which then loses the metal.
_SALT_BOND = Chem.MolFromSmarts("[Li,Na,K,Rb,Cs,Mg,Ca,Sr,Ba]~[#7,#8,#16,F,Cl,Br,I]")
_DISCONNECTOR = rdMolStandardize.MetalDisconnector()
_DISCONNECTOR.SetMetalNof(_SALT_BOND)
_DISCONNECTOR.SetMetalNon(_SALT_BOND)


@dataclass(frozen=True)
class Molecule:
    """A molecule as the user gave it, and as the model reads it.

    Attributes:
        given: What was parsed. Its atoms are in the user's order.
        structure: What is left after standardising, with its atoms in the same order.
        changes: What standardising did, in words.
    """

    given: Chem.Mol
    structure: Chem.Mol
    changes: tuple[str, ...] = ()

    @cached_property
    def atoms(self) -> list[int]:
        """The number that each atom of ``structure`` has in ``given``."""
        return [atom.GetIntProp(GIVEN_NUMBER) for atom in self.structure.GetAtoms()]

    @cached_property
    def smiles(self) -> str:
        """The canonical SMILES of ``structure``, which duplicates share."""
        return Chem.MolToSmiles(self.structure)

    @cached_property
    def scaffold(self) -> str:
        """The Bemis-Murcko scaffold: the rings and what links them. It is empty without rings."""
        return MurckoScaffold.MurckoScaffoldSmiles(mol=self.structure, includeChirality=False)


def as_given(given: Chem.Mol) -> Molecule:
    """Return a molecule that keeps its fragments and charges."""
    return Molecule(given, _numbered(given))


def standardized(given: Chem.Mol) -> Molecule:
    """Return the neutral parent of a molecule, with groups such as nitro drawn in one way."""
    structure = _numbered(given)
    smiles = Chem.MolToSmiles(structure)
    changes = []
    steps = {
        "groups redrawn": _redraw_groups,
        "salt or solvent removed": _keep_parent,
        "charges neutralised": _UNCHARGER.unchargeInPlace,
    }
    with rdBase.BlockLogs():
        for change, step in steps.items():
            changed = Chem.Mol(structure)
            step(changed)
            changed_smiles = Chem.MolToSmiles(changed)
            if changed_smiles != smiles and _is_valid(changed):
                structure, smiles = changed, changed_smiles
                changes.append(change)
        if changes:
            Chem.AssignStereochemistry(structure, cleanIt=True, force=True)
    return Molecule(given, structure, tuple(changes))


def _numbered(given: Chem.Mol) -> Chem.Mol:
    """Return a copy whose atoms know their numbers, and have no map numbers to tell duplicates apart."""
    structure = Chem.Mol(given)
    for number in range(structure.GetNumAtoms()):
        atom = structure.GetAtomWithIdx(number)
        atom.SetIntProp(GIVEN_NUMBER, number)
        atom.SetAtomMapNum(0)
    return structure


def _is_valid(structure: Chem.Mol) -> bool:
    """Sanitise a structure. Neutralising an ion such as [SbH6+3] can leave it an impossible valence."""
    return Chem.SanitizeMol(structure, catchErrors=True) == Chem.SanitizeFlags.SANITIZE_NONE


def _redraw_groups(structure: Chem.Mol) -> None:
    _NORMALIZER.normalizeInPlace(structure)


def _keep_parent(structure: Chem.Mol) -> None:
    if structure.HasSubstructMatch(_SALT_BOND):
        _DISCONNECTOR.DisconnectInPlace(structure)
    if len(Chem.GetMolFrags(structure)) > 1:
        _PARENT_CHOOSER.chooseInPlace(structure)
