"""A folder of graphs in the TU format: NAME_A.txt, NAME_graph_indicator.txt and their companions."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

PARTS = (
    "graph_labels",
    "graph_attributes",
    "node_labels",
    "node_attributes",
    "edge_labels",
    "edge_attributes",
)


@dataclass(frozen=True)
class Folder:
    """Nodes and edges are in the files' order, numbered from 0.

    Attributes:
        graph: Each node's graph.
        parts: The optional files that exist, as tables of text.
    """

    name: str
    edges: np.ndarray
    graph: np.ndarray
    parts: dict[str, pd.DataFrame]

    def __len__(self) -> int:
        return int(self.graph.max()) + 1

    def members(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Return each graph's nodes, its edges, and their ends numbered within it."""
        nodes, edges = (_grouped(each, len(self)) for each in (self.graph, self.graph[self.edges[0]]))
        return [(n, e, np.searchsorted(n, self.edges[:, e])) for n, e in zip(nodes, edges, strict=True)]

    def numbers(self, part: str) -> np.ndarray:
        return _numbers(self.parts[part], f"{self.name}_{part}.txt")


def read_folder(folder: Path) -> Folder:
    """Read the one data set in ``folder``, or in its ``raw`` folder."""
    files = {path.name.lower(): path for place in (folder / "raw", folder) for path in place.glob("*")}
    names = [path.name[:-6] for name, path in files.items() if name.endswith("_a.txt")]
    if len(names) != 1:
        raise ValueError(f"{folder} must hold one file NAME_A.txt, as the TU format has, not {len(names)}")
    (name,) = names

    def table(part: str) -> pd.DataFrame:
        path = files.get(f"{name}_{part}.txt".lower())
        if path is None:
            raise FileNotFoundError(f"{folder} has no {name}_{part}.txt, which names each node's graph")
        try:
            cells = pd.read_csv(
                path, header=None, dtype=str, skipinitialspace=True, na_filter=False, encoding="utf-8-sig"
            )
        except ValueError as error:
            raise ValueError(
                f"{path.name} is not UTF-8 text with commas between its cells: {error}"
            ) from None
        return cells.apply(lambda column: column.str.strip())

    edges, graph = (
        _counted(table(part), f"{name}_{part}.txt", n) for part, n in (("A", 2), ("graph_indicator", 1))
    )
    graph = graph[0]
    if edges.max() >= len(graph):
        raise ValueError(f"{name}_A.txt names node {edges.max() + 1}, but there are {len(graph)} nodes")
    if graph.max() >= len(graph) or not np.bincount(graph).all():
        raise ValueError(f"{name}_graph_indicator.txt must number its graphs from 1, with none left out")
    if len(crossing := np.flatnonzero(graph[edges[0]] != graph[edges[1]])):
        raise ValueError(f"row {crossing[0] + 1} of {name}_A.txt joins nodes of two graphs")
    parts = {part: table(part) for part in PARTS if f"{name}_{part}.txt".lower() in files}
    counts = {"graph": graph.max() + 1, "node": len(graph), "edge": edges.shape[1]}
    for part, cells in parts.items():
        if len(cells) != counts[kind := part.partition("_")[0]]:
            raise ValueError(f"{name}_{part}.txt has {len(cells):,} rows, for {counts[kind]:,} {kind}s")
    return Folder(name, edges, graph, parts)


def _numbers(cells: pd.DataFrame, file: str) -> np.ndarray:
    values = cells.apply(pd.to_numeric, errors="coerce").to_numpy(float)
    if len(bad := np.argwhere(~np.isfinite(values))):
        row, column = bad[0]
        raise ValueError(
            f"row {row + 1} of {file} holds {cells.iat[row, column]!r}, which is not a number; "
            "the TU format has numbers alone, with commas between"
        )
    return values


def _counted(cells: pd.DataFrame, file: str, columns: int) -> np.ndarray:
    """Return [columns, rows] from 0, of numbers that the file counts from 1."""
    values = _numbers(cells, file)
    if values.shape[1] != columns or (values < 1).any() or (values % 1).any():
        raise ValueError(f"each row of {file} must hold {columns} whole numbers, counted from 1")
    return values.T.astype(np.int64) - 1


def _grouped(graph: np.ndarray, count: int) -> list[np.ndarray]:
    return np.split(np.argsort(graph, kind="stable"), np.bincount(graph, minlength=count).cumsum()[:-1])
