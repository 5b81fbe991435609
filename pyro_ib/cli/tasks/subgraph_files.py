"""Many small graphs from the user's files: a column of SMILES, or a folder in the TU format."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch_geometric.data import Data

from pyro_ib.molecules import smiles as molecules
from pyro_ib.tables.spelling import shown
from pyro_ib.tables.tu import Folder

LISTED = 10


@dataclass
class GraphSet:
    """A place for each row of the input. ``graphs`` has ``None`` where a SMILES does not parse."""

    graphs: list[Any]
    node_names: list[Any]
    notices: list[str] = field(default_factory=list)
    molecules: list[Any] | None = None
    ids: Any = None

    @property
    def read(self) -> np.ndarray:
        return np.array([graph is not None for graph in self.graphs])


def from_smiles(cells: pd.Series, first: int = 0) -> GraphSet:
    """Read a column, which has ``first`` rows before it."""
    found = molecules.parsed(cells.tolist())
    graphs = [each and Data(*map(torch.from_numpy, molecules.arrays(each))) for each in found]
    names = [each and [atom.GetSymbol() for atom in each.GetAtoms()] for each in found]
    bad = [place for place, each in enumerate(found) if each is None]
    lines = cells.index.name == "line"
    rows = [
        f"row {first + place + 1}{f' (line {cells.index[place]})' * lines}, {shown(str(cells.iloc[place]))}"
        for place in bad[:LISTED]
    ]
    notice = f"{len(bad):,} SMILES in {cells.name!r} do not parse: {'; '.join(rows)}" + "; ..." * (
        len(bad) > LISTED
    )
    return GraphSet(graphs, names, [notice] * bool(bad), found)


def folder_levels(folder: Folder) -> dict[str, Any]:
    """Return the labels that occur in each column of labels, and the number of columns of attributes."""
    return {
        part: [sorted(set(column)) for _, column in cells.items()] if "labels" in part else cells.shape[1]
        for part, cells in folder.parts.items()
        if not part.startswith("graph")
    }


def from_folder(folder: Folder, levels: dict[str, Any]) -> GraphSet:
    """Labels become indicators, with none set for a label that is new. Attributes follow them."""
    blocks: dict[str, list[np.ndarray]] = {"node": [], "edge": []}
    notices = []
    for part, known in levels.items():
        cells, file = folder.parts.get(part), f"{folder.name}_{part}.txt"
        if cells is None or cells.shape[1] != (width := known if isinstance(known, int) else len(known)):
            raise ValueError(f"the model needs {file}, with as many columns as when it was fitted")
        if isinstance(known, int):
            blocks[part[:4]].append(folder.numbers(part))
            continue
        for column in range(width):
            places = pd.Index(known[column]).get_indexer(cells[column])
            blocks[part[:4]].append(places[:, None] == np.arange(len(known[column])))
            notices += [f"{file} has {(places < 0).sum():,} labels that the model has not seen"] * bool(
                (places < 0).any()
            )
    x, attr = (
        torch.tensor(np.hstack(each), dtype=torch.float32, device="cpu") if each else None
        for each in blocks.values()
    )
    members, labels = folder.members(), folder.parts.get("node_labels")
    graphs = [
        Data(
            x if x is None else x[n],
            torch.from_numpy(ends),
            attr if attr is None else attr[e],
            num_nodes=len(n),
        )
        for n, e, ends in members
    ]
    names = np.full(len(folder.graph), "") if labels is None else labels[0].to_numpy()
    return GraphSet(graphs, [names[nodes] for nodes, _, _ in members], notices)
