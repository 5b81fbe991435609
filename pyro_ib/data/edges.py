"""A graph's edges, from a file that names its nodes by the user's own ids."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_ib.data.cells import is_value, key
from pyro_ib.data.files import Table, read_table

ENDS = (("source", "target"), ("src", "dst"), ("from", "to"))


def _id(cell: object) -> str:
    """Ids keep their letter case and leading zeros; a spreadsheet's 7.0 is 7."""
    return "" if pd.isna(cell) else re.sub(r"^(-?\d+)\.0+$", r"\1", str(cell).strip())


def node_ids(nodes: Table, column: str) -> pd.Index:
    """Return the nodes' ids, which must be present and distinct."""
    ids = pd.Index([_id(cell) for cell in nodes.cells[column]], dtype=object)
    if "" in ids:
        raise ValueError(f"{nodes.name}: data row {(ids == '').argmax() + 1} has no id in column {column!r}")
    if ids.has_duplicates:
        raise ValueError(
            f"{nodes.name}: the id {ids[ids.duplicated()][0]!r} appears twice in column {column!r}; "
            "--id names the column of ids"
        )
    return ids


def read_edges(path: Path, ids: pd.Index, separator: str | None) -> tuple[np.ndarray, list[str]]:
    """Return [2, edges] as places in ``ids``, and notices. The ends are named as such, or come first."""

    def is_header(first: list[str]) -> bool:
        cells = first if len(first) > 1 else first[0].split()
        return not any(_id(cell) in ids or is_value(cell) for cell in cells[:2])

    table = read_table(path, separator, is_header)
    cells, notices = table.cells, [notice for notice in table.notices if "no header" not in notice]
    if table.header:
        notices.append(f"{table.name}: took {', '.join(map(repr, cells.columns[:4]))} as its header")
    if cells.shape[1] == 1:
        cells = cells.iloc[:, 0].astype(str).str.split(expand=True)
    if cells.shape[1] < 2:
        raise ValueError(
            f"{table.name} needs two columns, a source and a target; give --separator if it has them"
        )
    names = {key(name): name for name in cells}
    unindexed = [name for name in cells if name != "unnamed 0"]
    ends = next(([names[end] for end in pair] for pair in ENDS if set(pair) <= set(names)), unindexed[:2])
    if len(unindexed) > 2:
        notices.append(
            f"{table.name}: the ends are in {ends[0]!r} and {ends[1]!r}; other columns are not read"
        )
    edges = []
    for end in ends:
        rows, distinct = pd.factorize(cells[end], use_na_sentinel=False)
        places = ids.get_indexer([_id(cell) for cell in distinct])[rows]
        if (places < 0).any():
            row = int(places.argmin())
            raise ValueError(
                f"{table.name}: the edge in data row {row + 1} names the node {_id(cells[end].iloc[row])!r}, "
                "which is not among the nodes' ids"
            )
        edges.append(places)
    return np.array(edges), notices
