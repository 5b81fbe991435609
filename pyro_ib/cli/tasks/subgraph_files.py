"""What ``fit subgraph`` reads: many small graphs with their targets, here from a folder in the TU format."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch_geometric.data import Data

from pyro_ib.cli.scores import logistic, ridge
from pyro_ib.graphs.collecting import Collector
from pyro_ib.tables.style import Style
from pyro_ib.tables.targets import read_label_sets, read_target
from pyro_ib.tables.tu import Folder
from pyro_ib.utils.censoring import split_bounds

Levels = dict[str, list[list[str]] | int]
"""For each of a folder's files: the labels that occur in each of its columns, or its number of attributes."""


@dataclass
class Targets:
    """The target columns of all the rows.

    Attributes:
        y: Class numbers, -1 where unknown; or numbers, or [rows, targets], NaN where unknown.
        classes: The names of the classes, or of the labels if ``multilabel``.
        outputs: The names of the targets of a regression that has several.
        censored: For each entry of ``y``, the side of it on which the true value lies, if any is a bound.
    """

    y: np.ndarray
    classes: list[str] | None = None
    multilabel: bool = False
    outputs: list[str] | None = None
    censored: np.ndarray | None = None

    @property
    def one_class(self) -> bool:
        """Whether each row has one of the ``classes``."""
        return bool(self.classes) and not self.multilabel

    def exact(self, rows: np.ndarray) -> np.ndarray:
        """Return the numbers or labels of some rows as [rows, targets], with NaN for a bound too."""
        y = self.y if self.censored is None else np.where(self.censored == 0, self.y, np.nan)
        return y[rows].reshape(len(rows), -1)


@dataclass
class GraphSet:
    """A place for each row of the input.

    Attributes:
        graphs: ``None`` where a row could not be read.
        node_names: A label for each node of the input, including any that its graph leaves out.
    """

    graphs: list[Data | None]
    node_names: list[list[str]]
    notices: list[str] = field(default_factory=list)

    item = "graph"

    @property
    def readable(self) -> np.ndarray:
        return np.array([graph is not None for graph in self.graphs], bool)

    def take(self, rows: np.ndarray) -> list[Data]:
        """Return the graphs of some readable rows."""
        return [self.graphs[row] for row in rows]

    def nodes_read(self, row: int) -> list[int]:
        """Return the number in the input of each node of a row's graph."""
        return list(range(len(self.node_names[row])))

    def representatives(self) -> np.ndarray:
        """Return, for each row, the row whose prediction it shares."""
        return np.arange(len(self.graphs))

    def groups(self, scaffolds: bool) -> dict[str, np.ndarray]:
        """Return labels, by name, that no split may part."""
        graphs = self.take(np.arange(len(self.graphs)))
        collect = Collector(graphs[0].num_node_features, graphs[0].num_edge_features, None)
        hashes, _ = collect(graphs, like=torch.empty(0, device="cpu")).as_table()
        return {"nodes and edges": hashes[:, 0]}

    def changes(self) -> pd.DataFrame | None:
        """Return what was changed in reading, indexed by row, if anything was."""
        return None

    def baseline_name(self, targets: Targets) -> str:
        return f"{'logistic' if targets.one_class else 'ridge'} regression on counts"

    def baseline(self, targets: Targets, train: np.ndarray, test: np.ndarray, seed: int) -> np.ndarray:
        """Predict the ``test`` rows from each graph's size and the sums of its features."""
        x, new = (np.array([_counts(graph) for graph in self.take(rows)]) for rows in (train, test))
        y = targets.y[train]
        if targets.one_class:
            return logistic(x, y, new, len(targets.classes or ()))
        return ridge(x, y, new)

    def drawer(self) -> Callable[[int, np.ndarray], str] | None:
        """Return what draws a row as SVG, given a shade for each node, if a plain plot will not do."""
        return None


def blank_graph(in_features: int) -> Data:
    """Return one node whose features are 0."""
    return Data(torch.zeros(1, in_features, device="cpu"), torch.zeros(2, 0, dtype=torch.long, device="cpu"))


def read_targets(columns: list[pd.Series], task: str | None, style: Style, notices: list[str]) -> Targets:
    """Read the target columns. Several are labels if they hold only 0 and 1, and otherwise numbers."""
    if len(columns) == 1 and task == "multilabel":
        return Targets(*read_label_sets(columns[0]), multilabel=True)

    values, sides = zip(*(_without_bounds(cells, task, notices) for cells in columns), strict=True)
    censored = np.stack(sides, 1) if np.any(sides) else None
    if len(columns) == 1:
        y, classes = read_target(values[0], task if censored is None else "regression", style, notices)
        return Targets(y, classes, censored=None if censored is None else censored[:, 0])

    y = np.stack([read_target(cells, "regression", style, notices)[0] for cells in values], 1)
    names = [str(cells.name) for cells in columns]
    are_flags = censored is None and np.isin(np.nan_to_num(y), (0, 1)).all()
    if are_flags and task != "regression":
        return Targets(y, names, multilabel=True)
    if task in ("classification", "multilabel"):
        raise ValueError("several targets must each hold 0, 1 or a blank, or else be a regression")
    return Targets(y, outputs=names, censored=censored)


def _without_bounds(cells: pd.Series, task: str | None, notices: list[str]) -> tuple[pd.Series, np.ndarray]:
    """Cells such as "<5" are bounds if the column also has plain numbers. Otherwise they name classes."""
    values, sides = split_bounds(cells)
    has_numbers = cells[sides == 0].astype(str).str.fullmatch(r"\s*[-+−]?[\d.,]+([eE][-+]?\d+)?\s*").any()
    if not sides.any() or not (task == "regression" or (task is None and has_numbers)):
        return cells, np.zeros_like(sides)
    notices.append(
        f"in the target {cells.name!r}, {np.count_nonzero(sides):,} cells are bounds, such as "
        f"{cells[sides != 0].iloc[0]!r}; they are fitted as such, and the scores count exact values alone"
    )
    return values, sides


def folder_targets(folder: Folder, task: str | None, notices: list[str]) -> Targets:
    """The graph labels are classes, however many. The graph attributes are numbers."""
    wanted = (
        ["graph_attributes", "graph_labels"] if task == "regression" else ["graph_labels", "graph_attributes"]
    )
    part = next((part for part in wanted if part in folder.parts), None)
    if part is None:
        raise ValueError(f"the folder has no {folder.name}_graph_labels.txt, and no graph attributes")
    columns = [cells.rename(f"{part} {number + 1}") for number, cells in folder.parts[part].items()]
    if part == "graph_attributes":
        task = "regression"
    elif task is None and len(columns) == 1:
        numbers = pd.to_numeric(columns[0], errors="coerce").fillna(0)
        task = "regression" if (numbers % 1).any() else "classification"
    return read_targets(columns, task, Style(), notices)


def folder_levels(folder: Folder) -> Levels:
    """Return what a run keeps of a folder's nodes and edges."""
    return {
        part: [sorted(set(column)) for _, column in cells.items()] if "labels" in part else cells.shape[1]
        for part, cells in folder.parts.items()
        if not part.startswith("graph")
    }


def from_folder(folder: Folder, levels: Levels) -> GraphSet:
    """Labels become indicators, with none set for a label that is new. Attributes follow them."""
    notices: list[str] = []
    x = _features(folder, levels, "node", notices)
    edge_attr = _features(folder, levels, "edge", notices)
    labels = folder.parts.get("node_labels")
    names = np.full(len(folder.graph), "") if labels is None else labels[0].to_numpy()

    found = GraphSet([], [], notices)
    for nodes, edges, edge_index in folder.members():
        graph = Data(edge_index=torch.from_numpy(edge_index), num_nodes=len(nodes))
        graph.x = None if x is None else x[nodes]
        graph.edge_attr = None if edge_attr is None else edge_attr[edges]
        found.graphs.append(graph)
        found.node_names.append(names[nodes].tolist())
    return found


def _features(folder: Folder, levels: Levels, kind: str, notices: list[str]) -> torch.Tensor | None:
    """Return the features of all the nodes, or of all the edges. In float64, a large offset blurs nothing."""
    blocks = []
    for part, known in levels.items():
        if not part.startswith(kind):
            continue
        cells, file = folder.parts.get(part), f"{folder.name}_{part}.txt"
        if cells is None or cells.shape[1] != (known if isinstance(known, int) else len(known)):
            raise ValueError(f"the model needs {file}, with as many columns as when it was fitted")
        if isinstance(known, int):
            blocks.append(folder.numbers(part))
            continue
        for column, labels in enumerate(known):
            places = pd.Index(labels).get_indexer(cells[column])
            blocks.append((places[:, None] == np.arange(len(labels))).astype(np.float32))
            if unseen := (places < 0).sum():
                notices.append(f"{file} has {unseen:,} labels that the model has not seen")
    return torch.from_numpy(np.hstack(blocks)) if blocks else None


def _counts(graph: Data) -> np.ndarray:
    sums = [each.sum(0).numpy() for each in (graph.x, graph.edge_attr) if each is not None]
    return np.concatenate([[graph.num_nodes, graph.num_edges], *sums])
