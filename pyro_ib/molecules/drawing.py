"""Structures, with each atom coloured by a signed value."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch_geometric.data import Data

from pyro_ib.molecules.smiles import read_molecule
from pyro_ib.molecules.toolkit import Chem
from pyro_ib.utils import checks

RAISING = np.array([0.94, 0.54, 0.24])
LOWERING = np.array([0.31, 0.58, 0.85])
SIZE = (280, 200)
BITMAP_SCALE = 2


def draw(graph: Data, values: Any, limit: float | None = None) -> str:
    """Draw a molecule with each atom orange where its value is positive, and blue where it is negative.

    Args:
        graph: One of the graphs that ``from_smiles`` returned.
        values: A number for each of its nodes, such as its ``contributions``.
        limit: The size that gets the full colour; by default the largest. Give one to compare drawings.

    Returns:
        SVG text, whose legend gives the limit. ``plots.plot_molecule`` draws the same with matplotlib.

    Example:
        >>> import pyro_ib as ib
        >>> (graph,) = ib.molecules.from_smiles(["CCO"])
        >>> "<svg" in ib.molecules.draw(graph, [0.5, 0.1, -1.0])
        True
    """
    structure, shades, limit = shaded(graph, values, limit)
    return picture(structure, shades, legend=f"full orange is +{limit:.2g}, full blue -{limit:.2g}")


def shaded(graph: Data, values: Any, limit: float | None) -> tuple[Chem.Mol, dict[int, float], float]:
    """Return a graph's structure as it was given, each atom's value over the limit, and the limit."""
    molecule = read_molecule(getattr(graph, "smiles", None), standardize=False)
    if molecule is None:
        raise ValueError("graph must be one of the graphs that from_smiles returned")
    numbers = checks.tensor("values", values).detach().cpu().numpy()
    if numbers.shape != (graph.num_nodes,) or not np.isfinite(numbers).all():
        raise ValueError(
            f"values must be {graph.num_nodes} finite numbers, one for each node; they have shape "
            f"{list(numbers.shape)}"
        )
    if limit is None:
        limit = float(np.abs(numbers).max()) or 1.0
    limit = checks.number("limit", limit, positive=True)
    return molecule.given, dict(zip(graph.atom.tolist(), (numbers / limit).tolist(), strict=True)), limit


def picture(structure: Chem.Mol, shades: Mapping[int, float], legend: str = "") -> str:
    """Return an SVG drawing, in which atoms are shaded from blue at -1 through white to orange at 1."""
    from rdkit.Chem.Draw import rdMolDraw2D  # It needs system libraries that the rest of RDKit does not.

    return _drawn(rdMolDraw2D.MolDraw2DSVG(*SIZE), structure, shades, legend)


def bitmap(structure: Chem.Mol, shades: Mapping[int, float]) -> bytes:
    """Return the same drawing as a PNG."""
    from rdkit.Chem.Draw import rdMolDraw2D

    width, height = SIZE
    drawer = rdMolDraw2D.MolDraw2DCairo(BITMAP_SCALE * width, BITMAP_SCALE * height)
    options: Any = drawer.drawOptions()
    options.bondLineWidth *= BITMAP_SCALE
    options.maxFontSize *= BITMAP_SCALE
    return _drawn(drawer, structure, shades)


def _drawn(drawer: Any, structure: Chem.Mol, shades: Mapping[int, float], legend: str = "") -> Any:
    from rdkit.Chem.Draw import rdMolDraw2D

    colours = {atom: _colour(shade) for atom, shade in shades.items()}
    options = drawer.drawOptions()
    options.useBWAtomPalette()
    options.atomHighlightsAreCircles = True
    options.highlightRadius = 0.45
    rdMolDraw2D.PrepareAndDrawMolecule(
        drawer,
        structure,
        legend,
        highlightAtoms=list(colours),
        highlightAtomColors=colours,
        highlightBonds=[],
    )
    drawer.FinishDrawing()
    return drawer.GetDrawingText()


def _colour(shade: float) -> tuple[float, ...]:
    full = RAISING if shade > 0 else LOWERING
    return tuple((1 + min(abs(shade), 1) * (full - 1)).tolist())
