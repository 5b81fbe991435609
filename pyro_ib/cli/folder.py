"""A run's folder, and the files in it that are not the model's."""

import hashlib
import json
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_ib.cli.options import Job
from pyro_ib.files import write_atomically

FORMAT = 1
SETTINGS, PREPROCESSING, METRICS, CHECKPOINTS = (
    "run.json",
    "preprocessing.json",
    "metrics.json",
    "checkpoints",
)
"""The first is written before anything else, and the metrics last of all."""


def require_free(job: Job) -> None:
    """Raise unless the folder is new or empty, or holds this same job and is to be resumed."""
    out = job.out
    if not out.exists() or (out.is_dir() and all(path.suffix == ".partial" for path in out.iterdir())):
        return
    if not (out / SETTINGS).is_file():
        raise FileExistsError(f"{out} exists and holds no run of pyro-ib; choose another --out")
    if not job.resume:
        hint = "" if (out / METRICS).exists() else ", or give --resume to finish its run"
        raise FileExistsError(f"{out} exists already; choose another --out{hint}")
    before = read_json(out / SETTINGS)
    if different := [name for name, value in settings(job).items() if before.get(name) != value]:
        raise ValueError(
            f"the run in {out} had a different {', '.join(different)}; repeat its command, "
            "or choose another --out"
        )


def settings(job: Job) -> dict[str, Any]:
    """Return what defines a job. A file counts by its content."""
    found = {name: value for name, value in asdict(job).items() if name not in ("out", "resume", "device")}
    for name, value in found.items():
        if isinstance(value, Path):
            with value.open("rb") as file:
                found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(_finite({"format_version": FORMAT, **content}), indent=1)
    write_atomically(path, text.encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        newer = content["format_version"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error})") from error
    if newer:
        raise ValueError(f"{path} is from a newer pyro-ib; upgrade to read it")
    return content


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    texts = {
        name: cells.map(_inert) for name, cells in table.items() if not pd.api.types.is_numeric_dtype(cells)
    }
    table = pd.DataFrame({**dict(table.items()), **texts}).rename(columns=_inert)
    write_atomically(path, table.to_csv(index=False).encode())


def _inert(cell: Any) -> Any:
    risky = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell)
    return f"'{cell}" if risky and not re.fullmatch(r"[+-]\d+(\.\d+)?", cell) else cell


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
