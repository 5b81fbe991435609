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
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pyro_ib import methods, storage
from pyro_ib.core.autoguides import unbuilt
from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.core.recipe import Recipe
from pyro_ib.inference.beta import Anneal
from pyro_ib.information.novelty import Usual
from pyro_ib.storage.format1.pairs import upgraded
from pyro_ib.utils import checks
from pyro_ib.utils.buildable import Buildable, describe
from pyro_ib.utils.files import pack, write_atomically
from pyro_ib.utils.inputs import constants
from pyro_ib.utils.rng import seeded
from pyro_ib.version import __version__

FORMAT = 2
MANIFEST = "model.json"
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
        if isinstance(pair.novelty_reference, Usual)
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

    Args:
        folder: The folder that was given to ``save``.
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
    manifest = _read_manifest(folder)
    try:
        subclass = "user_module" in manifest["pair"]
        arguments = {"pair": manifest["pair"]} if subclass else manifest["pair"]["arguments"]
        own = {
            k: v["user_module"] for k, v in arguments.items() if isinstance(v, dict) and "user_module" in v
        }
        checksum, dtype, beta = manifest["weights_sha256"], DTYPES[manifest["dtype"]], dict(manifest["beta"])
        path = _weights_file(folder, checksum)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(folder, f"{MANIFEST} has a missing or wrong entry ({error})") from error
    if own.keys() != modules.keys():
        call = "".join(f", {name}={kind}(...)" for name, kind in own.items())
        raise ValueError(f"this model has {len(own)} modules of your own, so call load(folder{call})")
    if not path.is_file():
        raise _damaged(folder, f"its weights file {path.name} is missing")
    if hashlib.sha256(path.read_bytes()).hexdigest() != checksum:
        raise _damaged(folder, f"its weights file {path.name} does not match its checksum")
    try:
        description, tensors = manifest["pair"], safetensors.torch.load_file(path)
        if manifest["format_version"] == 1:
            description, tensors = upgraded(description, tensors)
        with (
            seeded(torch.device("cpu"), 0),
            warnings.catch_warnings(action="ignore", category=checks.IgnoredArgumentWarning),
        ):
            pair = (modules["pair"] if subclass else _build(description, modules)).to(dtype)
        require_pair(pair)
        pair.input_spec = manifest.get("inputs")
        pair.column_names = {int(place): list(names) for place, names in manifest.get("columns", {}).items()}
        if unbuilt(pair) and pair.input_spec is not None:
            pair.structure(constants(pair.input_spec, fill=0))
        pair.load_state_dict(tensors)
        with safetensors.safe_open(path, "pt") as file:
            if usual := (file.metadata() or {}).get("usual"):
                pair.novelty_reference = Usual(safetensors.torch.load(b64decode(usual)))
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300]
        if modules:
            raise ValueError(f"the modules given do not fit the model saved in {folder}: {reason}") from error
        raise _damaged(folder, f"{MANIFEST} does not describe its weights ({reason})") from error
    pair.beta, pair._initial_weights = beta, None
    pair.trained = bool(manifest.get("trained", True))
    return pair.to(device).eval()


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
    bound = inspect.BoundArguments(signature, arguments)  # type: ignore[arg-type]
    return kind(*bound.args, **bound.kwargs)


def _weights_file(folder: Path, checksum: str) -> Path:
    return folder / f"weights-{bytes.fromhex(checksum)[:8].hex()}.safetensors"


def _damaged(folder: Path, reason: str) -> ValueError:
    return ValueError(f"the model saved in {folder} is damaged: {reason}")
