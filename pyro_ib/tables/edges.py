"""A graph's edges, from a file that names its nodes by the user's own ids."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_ib.tables.cells import Column
from pyro_ib.tables.files import Table, read_table
from pyro_ib.tables.records import Dialect
from pyro_ib.tables.spelling import is_value, key, shown, without_point_zero

ENDS = (("source", "target"), ("src", "dst"), ("from", "to"))


def node_ids(nodes: Table, column: str) -> pd.Index:
    """Return the nodes' ids, which must be present and distinct. 7.0 is 7, unless both are there."""
    rows, texts = Column(nodes.cells[column]).indexed
    ids = pd.Index([without_point_zero(text) for text in texts[rows]], dtype=object)
    ids = pd.Index(texts[rows], dtype=object) if ids.has_duplicates else ids
    if "" in ids:
        raise ValueError(f"{nodes.name}: data row {(ids == '').argmax() + 1} has no id in column {column!r}")
    if ids.has_duplicates:
        raise ValueError(
            f"{nodes.name}: the id {ids[ids.duplicated()][0]!r} appears twice in column {column!r}; "
            "--id names the column of ids"
        )
    return ids


def read_edges(path: Path, ids: pd.Index, dialect: Dialect) -> tuple[np.ndarray, list[str]]:
    """Return [2, edges] as places in ``ids``, and notices. The ends are named as such, or come first.

    Of the dialect, what concerns one file alone is left to the nodes: its header, sheet and rows to skip.
    """

    def is_header(first: list[str]) -> bool:
        return not any(without_point_zero(cell) in ids or is_value(cell) for cell in first[:2])

    own = replace(dialect, header=is_header, sheet=None, skip_rows=None, skip_footer=None, ragged=True)
    table = read_table(path, own, [end for pair in ENDS for end in pair if end not in ids])
    if len(table.columns) == 1:
        table = read_table(path, replace(own, separator=" "))
    if table.header:
        table.note(f"took {shown(*table.columns, most=4)} as its header")
    if len(table.columns) < 2:
        raise ValueError(
            f"{table.name} needs two columns, a source and a target; give --separator if it has them"
        )
    names = {key(name): name for name in table.columns}
    unindexed = [name for name in table.columns if name not in ("unnamed 0", *table.index)]
    ends = next(([names[end] for end in pair] for pair in ENDS if set(pair) <= set(names)), None)
    if ends is None:
        ends = unindexed[:2]
        _refuse_adjacency_list(table, ids, unindexed)
    if len(unindexed) > 2:
        table.note(f"the ends are in {ends[0]!r} and {ends[1]!r}; other columns are not read")
    edges = []
    for end in ends:
        column = Column(table.cells[end])
        if ((places := _places(column, ids)) < 0).any():
            row = int(places.argmin())
            raise ValueError(
                f"{table.name}: the edge in data row {row + 1} names the node "
                f"{shown(column.cells.iloc[row])}, "
                "which is not among the nodes' ids"
            )
        edges.append(places)
    return np.array(edges), [notice for notice in table.notices if "no header" not in notice]


def _places(column: Column, ids: pd.Index) -> np.ndarray:
    rows, texts = column.indexed
    places = ids.get_indexer(texts)
    places[places < 0] = ids.get_indexer([without_point_zero(text) for text in texts[places < 0]])
    return places[rows]


def _refuse_adjacency_list(table: Table, ids: pd.Index, columns: list[str]) -> None:
    """There, a node starts one row at most, and the cells past the second are various nodes too."""
    if len(columns) < 3 or table.cells[columns[0]].duplicated().any():
        return
    third = Column(table.cells[columns[2]])
    rows, texts = third.indexed
    filled = (texts != "")[rows]
    various = not filled.all() or len(texts) > max(1, len(rows) / 4)
    if filled.any() and various and (_places(third, ids)[filled] >= 0).all():
        raise ValueError(
            f"{table.name} looks like an adjacency list: {third.at(int(filled.argmax()))} "
            "as a third node; write one edge a row, or name its columns source and target"
        )
