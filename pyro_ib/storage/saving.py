"""Saved models: a folder with ``model.json`` and one safetensors file. Nothing is pickled.

The weights file is named after its checksum and written first. Replacing ``model.json``, which
names it, is the one step that switches the folder from the old model to the new.
"""

import hashlib
import inspect
import json
import os
import pkgutil
import re
import warnings
from base64 import b64decode, b64encode
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from pyro_ib import methods, storage
from pyro_ib.core.autoguides import unbuilt
from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.core.recipe import Recipe
from pyro_ib.inference.beta import Anneal
from pyro_ib.inference.checkpoint import Checkpoint
from pyro_ib.inference.state import WeightAverage
from pyro_ib.information.fitted_rows import FittedRows
from pyro_ib.information.novelty import NoveltyReference
from pyro_ib.storage.format1.pairs import MANIFEST_DEFAULTS, upgraded
from pyro_ib.utils import checks
from pyro_ib.utils.buildable import Buildable, describe
from pyro_ib.utils.files import pack, write_atomically
from pyro_ib.utils.inputs import InputSpec, constants
from pyro_ib.utils.rng import seeded
from pyro_ib.version import __version__

FORMAT = 2
MANIFEST = "model.json"
LONGEST_REASON = 300
DTYPES = {"float32": torch.float32, "float64": torch.float64}


def save(pair: Pair, folder: str | os.PathLike[str]) -> None:
    """Write a pair to a folder, from which ``load`` builds it again.

    The folder gets ``model.json`` and one safetensors file. Nothing is pickled, so the weights of your own
    modules are stored and their code is not. A model that is saved there already is replaced, and all other
    files are left alone.

    Args:
        pair: Any pair in float32 or float64, trained or not.
        folder: Where to write. It is made if it does not exist.

    Raises:
        FileExistsError: If the folder holds a ``model.json`` that this version cannot read as a saved pair.

    Example:
        >>> from pathlib import Path
        >>> from tempfile import TemporaryDirectory
        >>> import pyro_ib as ib
        >>> with TemporaryDirectory() as folder:
        ...     ib.save(ib.VIB(5, 2), folder)
        ...     sorted(path.suffix for path in Path(folder).iterdir())
        ['.json', '.safetensors']
    """
    require_pair(pair)
    if stored := pair.stored_parameters():
        raise ValueError(
            f"nothing was saved: the parameter {stored[0]!r} is in Pyro's global store, not in the pair"
        )
    dtype = str(pair.dtype).removeprefix("torch.")
    if dtype not in DTYPES:
        raise ValueError(f"a model is saved in float32 or float64, not {dtype}; call .float() first")
    folder = Path(folder)
    if (folder / MANIFEST).exists():
        try:
            _read_manifest(folder)
        except ValueError as error:
            raise FileExistsError(f"nothing was saved, so as not to overwrite a file: {error}") from error
    # What novelty compares with is no weight, so it travels in the header.
    usual = (
        {"usual": b64encode(pack(pair.novelty_reference.tensors)).decode()}
        if isinstance(pair.novelty_reference, NoveltyReference)
        else None
    )
    weights = pack(pair.state_dict(), usual)
    checksum = hashlib.sha256(weights).hexdigest()
    manifest = {
        "format": "pyro-ib",
        "format_version": FORMAT,
        "library_version": __version__,
        "pair": describe(pair),
        "trained": pair.trained,
        "inputs": pair.input_spec,
        "columns": pair.column_names,
        "fitted_rows": pair.fitted_rows.as_json(),
        "dtype": dtype,
        "beta": pair.beta,
        "weights_sha256": checksum,
    }
    text = json.dumps(manifest, indent=2) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(_weights_file(folder, checksum), weights)
    write_atomically(folder / MANIFEST, text.encode())
    for path in folder.iterdir():
        if re.fullmatch(r"weights-[0-9a-f]{16}\.safetensors", path.name) and checksum[:16] not in path.name:
            path.unlink()


def load(folder: str | os.PathLike[str], device: str | torch.device = "cpu", **modules: Any) -> Any:
    """Build the pair that ``save`` wrote to a folder.

    The folder of a checkpoint opens too, as the pair that its run had reached. ``pair.history`` then holds
    the epochs so far.

    Args:
        folder: The folder that was given to ``save``, or to ``fit`` as its ``checkpoint``.
        device: Where to put the pair, such as ``"cpu"`` or ``"cuda"``.
        **modules: A new instance of each module of your own that the pair was built with, under the same
            argument name, as in ``load(folder, encoder=MyEncoder())``. It gets the saved weights. A ``Pair``
            takes ``model=`` and ``guide=``, and a subclass of your own takes ``pair=``.

    Returns:
        The pair, in evaluation mode.

    Raises:
        FileNotFoundError: If the folder holds no saved model.
        ValueError: If the model is damaged or of a newer format, or if ``modules`` do not fit it.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> import torch
        >>> import pyro_ib as ib
        >>> pair, x = ib.VIB(5, 2), torch.randn(3, 5)
        >>> with TemporaryDirectory() as folder:
        ...     ib.save(pair, folder)
        ...     loaded = ib.load(folder)
        >>> torch.equal(loaded.predict(x), pair.predict(x))
        True
    """
    folder, device = Path(folder), checks.device(device)
    if (folder / MANIFEST).exists() or not (checkpoint := Checkpoint.read(folder)):
        saved = _saved_model(folder)
    else:
        saved = _model_in(checkpoint)
    _require_modules(saved.description, modules)
    try:
        pair = _rebuilt(saved, modules)
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:LONGEST_REASON]
        if modules:
            raise ValueError(f"the modules given do not fit the model saved in {folder}: {reason}") from error
        raise _damaged(folder, f"{MANIFEST} does not describe its weights ({reason})") from error
    return pair.to(device).eval()


@dataclass(frozen=True)
class _Saved:
    """A pair as a file holds it, in today's format."""

    description: dict[str, Any]
    tensors: dict[str, Tensor]
    dtype: torch.dtype
    trained: bool
    beta: dict[str, float]
    input_spec: InputSpec | None
    column_names: dict[str, list[Any]]
    fitted_rows: list[dict[str, object]]
    novelty: dict[str, Tensor] | None = None
    history: list[dict[str, float]] | None = None
    average: dict[str, Tensor] | None = None


def _saved_model(folder: Path) -> _Saved:
    manifest = _read_manifest(folder)
    try:
        path = _weights_file(folder, manifest["weights_sha256"])
        dtype, beta = DTYPES[manifest["dtype"]], dict(manifest["beta"])
        description = dict(manifest["pair"])
        if "user_module" not in description:
            description["arguments"] = dict(description["arguments"])
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(folder, f"{MANIFEST} has a missing or wrong entry ({error})") from error
    if not path.is_file():
        raise _damaged(folder, f"its weights file {path.name} is missing")
    if hashlib.sha256(path.read_bytes()).hexdigest() != manifest["weights_sha256"]:
        raise _damaged(folder, f"its weights file {path.name} does not match its checksum")

    tensors = safetensors.torch.load_file(path)
    with safetensors.safe_open(path, "pt") as file:
        novelty = (file.metadata() or {}).get("usual")
    if manifest["format_version"] == 1:
        manifest = MANIFEST_DEFAULTS | manifest
        description, tensors = upgraded(description, tensors)
    return _Saved(
        description,
        tensors,
        dtype,
        trained=bool(manifest.get("trained")),
        beta=beta,
        input_spec=manifest.get("inputs"),
        column_names=manifest.get("columns") or {},
        fitted_rows=manifest.get("fitted_rows") or [],
        novelty=safetensors.torch.load(b64decode(novelty)) if novelty else None,
    )


def _model_in(checkpoint: Checkpoint) -> _Saved:
    """Return the pair as ``fit`` would have left it, had the run ended at the checkpoint."""
    progress, sections = checkpoint.progress, checkpoint.sections
    best = progress["best"]
    tensors = sections["best" if best else "pair"]
    doubles = all(each.dtype != torch.float32 for each in tensors.values())
    return _Saved(
        checkpoint.settings["pair"],
        tensors,
        torch.float64 if doubles else torch.float32,
        trained=True,
        beta=best[2] if best else progress["beta"],
        input_spec=progress["inputs"],
        column_names=progress["columns"],
        fitted_rows=progress["fitted_rows"],
        history=progress["rows"],
        average=None if best else sections["average"],
    )


def _require_modules(description: dict[str, Any], modules: dict[str, Any]) -> None:
    """Raise unless the user has passed exactly the modules whose code the file cannot hold."""
    arguments = {"pair": description} if "user_module" in description else description["arguments"]
    own = {
        name: value["user_module"]
        for name, value in arguments.items()
        if isinstance(value, dict) and "user_module" in value
    }
    if own.keys() != modules.keys():
        call = "".join(f", {name}={kind}(...)" for name, kind in own.items())
        raise ValueError(f"this model has {len(own)} modules of your own, so call load(folder{call})")


def _rebuilt(saved: _Saved, modules: dict[str, Any]) -> Pair:
    quiet = warnings.catch_warnings(action="ignore", category=checks.IgnoredArgumentWarning)
    with seeded(torch.device("cpu"), 0), quiet:
        subclass = "user_module" in saved.description
        pair = modules["pair"] if subclass else _build(saved.description, modules)
    require_pair(pair)
    pair.to(saved.dtype)
    pair.input_spec = saved.input_spec
    pair.column_names = {int(place): list(names) for place, names in saved.column_names.items()}
    if unbuilt(pair) and saved.input_spec is not None:
        pair.structure(constants(saved.input_spec))
    pair.load_state_dict(saved.tensors)
    if saved.average:
        average = WeightAverage(pair, memory=1)
        average.load_state_dict(saved.average)
        average.apply()
    pair.trained = saved.trained
    pair.beta = saved.beta
    pair.fitted_rows = FittedRows.from_json(saved.fitted_rows)
    if saved.novelty is not None:
        pair.novelty_reference = NoveltyReference(saved.novelty)
    if saved.history is not None:
        pair.history = pd.DataFrame(saved.history)
    return pair


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no saved model: {MANIFEST} is missing")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise _damaged(folder, f"{MANIFEST} is not valid JSON ({error})") from error
    if not isinstance(manifest, dict) or manifest.get("format") != "pyro-ib":
        raise ValueError(f"{path} is damaged, or is not a pyro-ib model")
    version = manifest.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise _damaged(folder, f"its format version is {version!r}")
    if version > FORMAT:
        raise ValueError(
            f"the model in {folder} has format version {version}, newer than this pyro-ib reads ({FORMAT}); "
            "upgrade pyro-ib"
        )
    return manifest


@cache
def _classes() -> dict[str, Any]:
    """Return what a file may name: the library's own classes, and nothing else."""
    for package in (methods, storage):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    found: list[type] = [Buildable]
    for kind in found:
        found += kind.__subclasses__()
    ours = {kind.__name__: kind for kind in found[::-1] if kind.__module__.startswith("pyro_ib.")}
    return ours | {"dict": dict, "Recipe": Recipe, "WarmUp": Anneal}


def _build(description: dict[str, Any], modules: dict[str, Any]) -> Any:
    if description["class"] not in _classes():
        raise ValueError(f"{description['class']!r} is unknown here, and may need a newer pyro-ib")
    arguments = {
        name: _build(value, {}) if isinstance(value, dict) and name not in modules else value
        for name, value in description["arguments"].items()
    }
    return _called(_classes()[description["class"]], {**arguments, **modules})


def _called(kind: type, arguments: dict[str, Any]) -> Any:
    """Call a constructor with arguments by name, one of which may be its ``*args``."""
    if kind is dict:
        return arguments
    signature = inspect.signature(kind)
    if unknown := arguments.keys() - signature.parameters.keys():
        raise ValueError(f"{kind.__name__} has no argument {unknown.pop()!r}")
    bound = inspect.BoundArguments(signature, arguments)
    return kind(*bound.args, **bound.kwargs)


def _weights_file(folder: Path, checksum: str) -> Path:
    return folder / f"weights-{bytes.fromhex(checksum)[:8].hex()}.safetensors"


def _damaged(folder: Path, reason: str) -> ValueError:
    return ValueError(f"the model saved in {folder} is damaged: {reason}")
