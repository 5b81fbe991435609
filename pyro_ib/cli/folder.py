"""A run's folder, and the files in it that are not the model's."""

import hashlib
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

from pyro_ib.cli.options import Job
from pyro_ib.storage.format1 import runs as format1
from pyro_ib.storage.saving import MANIFEST
from pyro_ib.utils.files import replacing, write_atomically

FORMAT = 2
SETTINGS = "run.json"
"""Written before anything else."""
PREPROCESSING = "preprocessing.json"
METRICS = "metrics.json"
"""Written last of all."""
CHECKPOINTS = "checkpoints"
LOCK = ".lock"
CSV_ROWS = 2**16


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Keep other commands out of a folder. The system lets go of the claim if this one is killed."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(out / LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise FileExistsError(f"another pyro-ib is writing to {out}; choose another --out") from None
    try:
        with lock:
            yield
    finally:
        if (out / METRICS).exists():
            with suppress(OSError):
                (out / LOCK).unlink()


def finished(out: Path) -> bool:
    """The checkpoints are removed once every file is written."""
    written = all((out / name).exists() for name in (MANIFEST, PREPROCESSING, METRICS))
    return written and not (out / CHECKPOINTS).exists()


def require_new(path: Path) -> None:
    if path.exists():
        raise FileExistsError(f"{path} exists already; choose another --out")


def require_free(job: Job) -> None:
    """Raise unless the folder is new or empty, or holds this same job and is to be resumed."""
    out = job.out
    if not out.exists() or (
        out.is_dir() and all(path.name.endswith((".partial", LOCK)) for path in out.iterdir())
    ):
        return
    if not (out / SETTINGS).is_file():
        raise FileExistsError(f"{out} exists and holds no run of pyro-ib; choose another --out")
    if not job.resume:
        hint = "" if finished(out) else ", or give --resume to finish its run"
        raise FileExistsError(f"{out} exists already; choose another --out{hint}")
    before = read_json(out / SETTINGS)
    if before["format_version"] == 1 and not finished(out):
        format1.refuse_resuming(out)
    before = {each.name: each.default for each in fields(job)} | before
    if different := [name for name, value in settings(job).items() if before[name] != value]:
        raise ValueError(
            f"the run in {out} had a different {', '.join(different)}; repeat its command, "
            "or choose another --out"
        )


def settings(job: Job) -> dict[str, Any]:
    """Return what defines a job. A file counts by its content."""
    free = ("out", "resume", "device", "jobs")
    return {name: _by_content(value) for name, value in asdict(job).items() if name not in free}


def _by_content(value: Any) -> Any:
    if isinstance(value, list):
        return [_by_content(each) for each in value]
    if not isinstance(value, Path):
        return value
    if value.is_dir():
        return _by_content([path for path in sorted(value.rglob("*")) if path.suffix.lower() == ".txt"])
    return _checksum(value)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(_finite({"format_version": FORMAT, **content}), indent=1)
    write_atomically(path, text.encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    with naming_damage(path):
        content = json.loads(path.read_bytes())
        newer = content["format_version"] > FORMAT
    if newer:
        raise ValueError(f"{path} is from a newer pyro-ib; upgrade to read it")
    return content


def write_preprocessing(out: Path, saved: dict[str, Any]) -> None:
    """Write how the features were made, tied by checksums to the model and the settings beside it."""
    write_json(out / PREPROCESSING, saved | {"checksums": _checksums(out)})


def read_preprocessing(run: Path) -> dict[str, Any]:
    """Return what ``write_preprocessing`` was given, unless the file comes from another run."""
    path = run / PREPROCESSING
    if not path.is_file():
        hint = (
            "finish it with --resume" if (run / SETTINGS).exists() else "give a folder that pyro-ib fit wrote"
        )
        raise FileNotFoundError(f"{run} holds no finished run; {hint}")
    saved, present = read_json(path), _checksums(run)
    formats = {saved["format_version"]}
    if (run / SETTINGS).exists():
        formats.add(read_json(run / SETTINGS)["format_version"])
    with naming_damage(path):
        if saved["format_version"] == 1:
            saved = format1.upgraded_preprocessing(saved)
        recorded = saved["checksums"] or present
        is_foreign = len(formats) > 1 or any(recorded[name] != present[name] for name in present)
    if is_foreign:
        raise ValueError(
            f"{path} was written for another model or run than the one beside it; put back its own"
        )
    return saved


def _checksums(run: Path) -> dict[str, str]:
    """Return the checksums of those of the weights and the settings that are in the folder."""
    checksums = {}
    if (run / MANIFEST).exists():
        with naming_damage(run / MANIFEST):
            checksums["weights"] = json.loads((run / MANIFEST).read_bytes())["weights_sha256"]
    if (run / SETTINGS).exists():
        # Of the content, so that a change of line ends on the way to another machine does not count.
        checksums["settings"] = hashlib.sha256(json.dumps(read_json(run / SETTINGS)).encode()).hexdigest()
    return checksums


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Put the failure to use a file's content down to that file."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise ValueError(f"{path} is damaged ({reason})") from error


def write_csv(path: Path, table: pd.DataFrame) -> None:
    with replacing(path) as file:
        for start in range(0, max(len(table), 1), CSV_ROWS):
            file.write(csv_bytes(table.iloc[start : start + CSV_ROWS], header=not start))


def stream_csv(path: Path, tables: Iterable[pd.DataFrame]) -> int:
    """Write tables end to end into a new file, and return the number of rows."""
    rows = 0
    with replacing(path) as file:
        for table in tables:
            file.write(csv_bytes(table, header=not rows))
            rows += len(table)
        require_new(path)
    return rows


def write_posterior(path: Path, posterior: Any) -> None:
    """HDF5 gets a buffer, since it takes the process down with it when a disk fails."""
    tree = posterior.to_datatree() if hasattr(posterior, "to_datatree") else posterior
    tree.to_netcdf(buffer := io.BytesIO(), engine="h5netcdf")
    write_atomically(path, buffer.getvalue())


def csv_bytes(table: pd.DataFrame, header: bool) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    texts = {
        name: cells.map(_inert) for name, cells in table.items() if not pd.api.types.is_numeric_dtype(cells)
    }
    table = pd.DataFrame({**dict(table.items()), **texts}).rename(columns=_inert)
    return table.to_csv(index=False, header=header).encode()


def _inert(cell: Any) -> Any:
    risky = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell)
    return f"'{cell}" if risky and not re.fullmatch(r"[+-]\d+(\.\d+)?", cell) else cell


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
