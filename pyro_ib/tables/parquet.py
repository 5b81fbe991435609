"""Parquet files, through DuckDB."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

ROWS = "read_parquet(?, hive_partitioning=false)"
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
VECTOR = 2048
"""DuckDB hands over rows in multiples of this."""


def columns(path: Path) -> tuple[list[str], list[str]]:
    """Return the columns' names, and those that pandas wrote for its index."""
    with _asked(path, f"DESCRIBE SELECT * FROM {ROWS}") as answer:
        names = [row[0] for row in answer.fetchall()]
    with _asked(path, "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'pandas'::BLOB") as answer:
        index = [name for (kept,) in answer.fetchall() for name in json.loads(kept).get("index_columns", [])]
    return names, [name for name in names if name in index or UNNAMED_INDEX.fullmatch(name)]


def length(path: Path) -> int:
    with _asked(path, f"SELECT count(*) FROM {ROWS}") as answer:
        return answer.fetchone()[0]


def frames(path: Path, rows: int) -> Iterator[pd.DataFrame]:
    """Yield about that many rows at a time."""
    with _asked(path, f"SELECT * FROM {ROWS}") as answer:
        while len(frame := answer.fetch_df_chunk(max(rows // VECTOR, 1))):
            yield frame


@contextmanager
def _asked(path: Path, query: str) -> Iterator[Any]:
    import duckdb

    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as database:
            yield database.execute(query, [glob.escape(str(path.resolve()))])
    except duckdb.Error as error:
        raise ValueError(f"{path} cannot be read as Parquet ({str(error).splitlines()[0][:240]})") from None
