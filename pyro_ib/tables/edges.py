"""A graph's edges, from a file that names its nodes by the user's own ids."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import ParseError

import networkx as nx
import numpy as np
import pandas as pd
from scipy import io, sparse

from pyro_ib.tables import readers
from pyro_ib.tables.columns import Column
from pyro_ib.tables.dialect import PARQUET, SHEETS, Dialect
from pyro_ib.tables.files import Cells, Table, read_table, require_file
from pyro_ib.tables.header import TITLE_ROWS
from pyro_ib.tables.parsing import is_value
from pyro_ib.tables.readers import Rows
from pyro_ib.tables.spelling import key, shown, without_point_zero
from pyro_ib.tables.style import Style

ENDS = (("source", "target"), ("src", "dst"), ("from", "to"))
WEIGHTS = ("weight", "weights", "edge_weight")
GRAPH_READERS = {".graphml": nx.read_graphml, ".gexf": nx.read_gexf, ".gml": nx.read_gml}
MOST_UNNAMED_COLUMNS = 8
"""A wider file without a header is no list of edges."""


class Edges(NamedTuple):
    """``ends`` is [2, edges], as places among the nodes."""

    ends: np.ndarray
    weights: np.ndarray | None


def node_ids(nodes: Table, column: str) -> pd.Index:
    """Return the nodes' ids, which must be present and distinct. 7.0 is 7, unless both are there."""
    rows, texts = Column(nodes.cells[column]).indexed
    ids = pd.Index([without_point_zero(text) for text in texts[rows]], dtype=object)
    if ids.has_duplicates:
        ids = pd.Index(texts[rows], dtype=object)
    if "" in ids:
        raise ValueError(f"{nodes.name}: data row {(ids == '').argmax() + 1} has no id in column {column!r}")
    if ids.has_duplicates:
        raise ValueError(
            f"{nodes.name}: the id {ids[ids.duplicated()][0]!r} appears twice in column {column!r}; "
            "--id names the column of ids"
        )
    return ids


def read_edges(
    path: Path, ids: pd.Index, dialect: Dialect, style: Style, directed: bool, notices: list[str]
) -> Edges:
    """Read a file of edges, by its extension.

    Args:
        ids: The nodes'.
        dialect: Only its separator, encoding and comment apply. The rest is about the file of nodes.
        directed: Whether an edge that the file says has no direction must be listed both ways.
        notices: A list to which is added what the user should know.
    """
    require_file(path)
    own = Dialect(dialect.separator, encoding=dialect.encoding, comment=dialect.comment)
    file, suffix = _EdgeFile(path, ids, own, style, directed, notices), readers.extension(path)
    try:
        if suffix == ".mtx":
            edges = file.from_matrix(sparse.coo_array(io.mmread(path)), file.numbered_nodes())
        elif suffix in GRAPH_READERS:
            edges = file.from_networkx(GRAPH_READERS[suffix](path))
        elif suffix == ".adjlist":
            edges = file.from_networkx(nx.read_adjlist(path, create_using=nx.DiGraph))
        elif suffix in PARQUET:
            edges = file.from_columns(file.parquet_cells(), has_header=True)
        else:
            edges = file.from_text()
    except (nx.NetworkXError, ParseError) as error:
        raise ValueError(f"{path.name} cannot be read as {suffix} ({error})") from None
    if not edges.ends.size:
        raise ValueError(f"{path} is empty: it has no edges")
    return file.checked(edges)


@dataclass
class _EdgeFile:
    path: Path
    ids: pd.Index
    dialect: Dialect
    style: Style
    directed: bool
    notices: list[str]

    def note(self, text: str) -> None:
        self.notices.append(f"{self.path.name}: {text}")

    def error(self, text: str) -> ValueError:
        return ValueError(f"{self.path.name}: {text}")

    def places(self, texts: np.ndarray | list[str]) -> np.ndarray:
        """Return each id's place among the nodes, or -1."""
        names = np.array(texts, object)
        places = self.ids.get_indexer(names)
        places[places < 0] = self.ids.get_indexer([without_point_zero(name) for name in names[places < 0]])
        return places

    def checked(self, edges: Edges) -> Edges:
        """Refuse weights that are no strengths."""
        if edges.weights is None:
            return edges
        if (bad := ~(np.isfinite(edges.weights) & (edges.weights >= 0))).any():
            source, target = self.ids[edges.ends[:, bad.argmax()]]
            raise self.error(
                f"the edge from {source!r} to {target!r} has the weight {edges.weights[bad.argmax()]:g}, "
                "but a weight is a number of 0 or more; under another header, the column is not read"
            )
        return edges

    def from_networkx(self, graph: nx.Graph) -> Edges:
        found = list(graph.edges(data=True))
        if self.directed and not graph.is_directed():
            found += [(target, source, data) for source, target, data in found]
        weights = [next((data[name] for name in data if key(name) in WEIGHTS), None) for _, _, data in found]
        columns = {end: [str(edge[place]) for edge in found] for place, end in enumerate(ENDS[0])}
        if any(weight is not None for weight in weights):
            columns["weight"] = ["1.0" if weight is None else str(weight) for weight in weights]
        self.style = Style(decimal=".")
        return self.from_columns(Cells.of_frame(list(columns), pd.DataFrame(columns)), has_header=True)

    def numbered_nodes(self) -> np.ndarray:
        """Return the node of each row of a matrix without labels: by its number, or by its place."""
        for first in (0, 1):
            places = self.places([str(first + number) for number in range(len(self.ids))])
            if (places >= 0).all():
                return places
        self.note("took the matrix's rows to be the nodes in the order of their file")
        return np.arange(len(self.ids))

    def from_matrix(self, matrix: sparse.coo_array, nodes: np.ndarray) -> Edges:
        if matrix.shape != (len(nodes), len(nodes)):
            raise self.error(
                f"an adjacency matrix needs a row and a column for each of the {len(nodes):,} nodes, "
                f"but this has {matrix.shape[0]:,} rows and {matrix.shape[1]:,} columns"
            )
        matrix.eliminate_zeros()
        if not self.directed and not (matrix != matrix.T).nnz:
            matrix = sparse.triu(matrix, format="coo")
        return Edges(nodes[np.stack([matrix.row, matrix.col])], matrix.data.astype(float))

    def parquet_cells(self) -> Cells:
        table = read_table(self.path)
        return table.cells.only(name for name in table.columns if name not in table.index)

    def from_text(self) -> Edges:
        """Read delimited text or a sheet."""
        if readers.extension(self.path) in SHEETS:
            self.style = replace(self.style, separator="")
            return self.from_rows([readers.read_sheet(self.path, self.dialect).rows])
        if re.fullmatch(r"\S+\s+\S+\s+\{.*\}\s*", readers.top_lines(self.path, self.dialect)[-1]):
            return self.from_networkx(self._networkx_edge_list())
        separator = readers.separator_of(self.path, self.dialect, [source for source, _ in ENDS])
        self.style = replace(self.style, separator=separator)
        return self.from_rows(list(readers.text_rows(self.path, self.dialect, separator)))

    def _networkx_edge_list(self) -> nx.MultiDiGraph:
        with readers.opened(self.path, self.dialect) as file:
            lines = [line for line in file if line.strip() and not self._is_comment(line.split()[0])]
        if short := [line for line in lines if len(line.split()) < 2]:
            raise self.error(f"the line {shown(short[0].strip())} names only one node")
        try:
            return nx.parse_edgelist(lines, comments=None, create_using=nx.MultiDiGraph)
        except TypeError as error:
            raise self.error(
                f"networkx cannot read its attributes ({str(error)[:200]}); write it with data=['weight']"
            ) from None

    def _is_comment(self, lead: str) -> bool:
        return lead.startswith(("#", "%", self.dialect.comment or "#")) and lead.strip() not in self.ids

    def from_rows(self, pieces: list[Rows]) -> Edges:
        """Read a list of edges, or an adjacency matrix."""
        rows = Rows.joined(pieces)
        if rows.cells[0, 0].startswith("%%MatrixMarket"):
            raise self.error("it is a Matrix Market file; give it the extension .mtx")
        is_comment = np.array([self._is_comment(cell) for cell in rows.cells[:, 0]], bool)
        rows = rows.take(~rows.blank() & ~is_comment)
        width = int(np.flatnonzero(rows.cells.astype(bool).any(0)).max(initial=-1)) + 1
        if not len(rows):
            raise ValueError(f"{self.path} is empty: it has no edges")
        if width < 2:
            raise self.error(
                "it needs two columns, a source and a target; give --separator if it has them, "
                "or the extension .adjlist if it is an adjacency list parted by spaces"
            )
        names_its_ends = any(set(ends) <= set(map(key, rows.row(0))) for ends in ENDS)
        if min(width, len(rows)) >= max(len(self.ids), 4) and not names_its_ends:
            return self._from_grid(rows.cells[:, :width])

        start = self._first_edge(rows)
        names = [str(place) for place in range(width)]
        if start:
            header = [cell.strip() for cell in rows.cells[start - 1, :width]]
            names = [
                name if name and name not in header[:place] else f"unnamed {place}"
                for place, name in enumerate(header)
            ]
            self.note(f"took {shown(*names, most=4)} as its header")
        rows = rows.take(slice(start, None))
        if not len(rows):
            raise ValueError(f"{self.path} is empty: it has no edges")
        cells = Cells.of_text(names, replace(rows, cells=rows.cells[:, :width]))
        return self.from_columns(
            cells.only(name for name in names if name != "unnamed 0"), has_header=bool(start)
        )

    def _first_edge(self, rows: Rows) -> int:
        """Count the rows down to the header: the one that names the ends, or else a first that is no edge."""
        top = [rows.row(place) for place in range(min(len(rows), TITLE_ROWS))]
        for place, row in enumerate(top):
            if any(set(ends) <= set(map(key, row)) - set(self.ids) for ends in ENDS):
                return place + 1
        first = next((place for place, row in enumerate(top) if any(row[1:])), 0)
        is_edge = any(
            (self.places(row[:2]) >= 0).any() or any(map(is_value, row[:2])) for row in top[: first + 1]
        )
        return 0 if is_edge else first + 1

    def _from_grid(self, cells: np.ndarray) -> Edges:
        """Read an adjacency matrix, whose first row and first column may hold the nodes' ids."""
        count = len(self.ids)
        header_rows, label_columns = cells.shape[0] - count, cells.shape[1] - count
        if header_rows > 1 or label_columns > 1:
            return self.from_matrix(sparse.coo_array(cells.shape), np.arange(count))
        labels = [cells[0, label_columns:]] * header_rows + [cells[header_rows:, 0]] * label_columns
        orders = [self.places([label.strip() for label in each]) for each in labels] or [
            self.numbered_nodes()
        ]
        if any(len(set(order) - {-1}) < count for order in orders):
            raise self.error("it is an adjacency matrix, but its labels are not the nodes' ids")
        entries = Column(pd.Series(cells[header_rows:, label_columns:].ravel(), name="weights"), self.style)
        if not (entries.is_number | entries.blank).all():
            word = entries.texts[~entries.is_number & ~entries.blank][0]
            raise self.error(f"it is as wide as an adjacency matrix, but holds {shown(word)}")
        grid = np.zeros((count, count))
        grid[np.ix_(orders[-1], orders[0])] = np.nan_to_num(entries.values("number")).reshape(count, count)
        return self.from_matrix(sparse.coo_array(grid), np.arange(count))

    def from_columns(self, cells: Cells, has_header: bool) -> Edges:
        """The ends are named as such, or come first. So is the weight, or it is the third of three."""
        names = {key(name): name for name in cells.columns}
        ends = next(([names[end] for end in pair] for pair in ENDS if set(pair) <= set(names)), None)
        if ends is None:
            ends = cells.columns[:2]
            self._refuse_other_shapes(cells, has_header)
        weight = next((names[name] for name in WEIGHTS if name in names), None)
        if not has_header and len(cells.columns) > 2 and Column(cells["2"]).kind() == "number":
            weight = "2"
            self.note("took its third column as the edges' weights; under a header, only `weight` is")
        if unread := [name for name in cells.columns if name not in (*ends, weight)]:
            self.note(f"the ends are in {ends[0]!r} and {ends[1]!r}; not read: {shown(*unread)}")

        places = []
        for end in ends:
            column = Column(cells[end])
            found = self.places(column.texts)
            if (found < 0).any():
                row = int((found < 0)[column.indexed[0]].argmax())
                raise self.error(
                    f"the edge at line {cells.lines[row]} names the node {shown(column.cells.iloc[row])}, "
                    "which is not among the nodes' ids"
                )
            places.append(found[column.indexed[0]])
        weights = None if weight is None else Column(cells[weight], self.style).values("number")
        return Edges(np.array(places), None if weights is None or np.isnan(weights).all() else weights)

    def _refuse_other_shapes(self, cells: Cells, has_header: bool) -> None:
        """In an adjacency list, a node starts one row at most, and the third cells are various nodes too."""
        way_on = "write one edge a row, under the header source,target"
        if len(cells.columns) < 2:
            raise self.error("it needs two columns, a source and a target")
        if len(cells.columns) == 2:
            return
        third = Column(cells[cells.columns[2]])
        rows, texts = third.indexed
        filled = (texts != "")[rows]
        are_various = not filled.all() or len(texts) > max(1, len(rows) / 4)
        are_nodes = filled.any() and (self.places(texts)[rows][filled] >= 0).all()
        if are_various and are_nodes and not cells[cells.columns[0]].duplicated().any():
            where = third.at(int(filled.argmax()))
            raise self.error(f"it looks like an adjacency list: {where} as a third node; {way_on}")
        if len(cells.columns) > MOST_UNNAMED_COLUMNS and (not has_header or len(cells) <= len(cells.columns)):
            raise self.error(
                f"it looks like an adjacency matrix, which would need a row and a column for each of the "
                f"{len(self.ids):,} nodes; mend it, or {way_on}"
            )
