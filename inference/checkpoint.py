"""A fit's whole state in one safetensors file, with its settings and history as JSON in the header."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyro_ib.storage.format1 import checkpoints as format1
from pyro_ib.utils.files import pack, write_atomically

FORMAT = 2
FILE = "checkpoint.safetensors"
Settings = dict[str, Any]
"""All that defines a run, as JSON."""
Sections = dict[str, dict[str, Tensor]]


@dataclass(frozen=True)
class Checkpoint:
    """The state after a whole epoch. Random streams are named by seed and epoch, so none is stored."""

    settings: Settings
    progress: dict[str, Any]
    sections: Sections

    def write(self, folder: Path) -> None:
        tensors = {f"{part}/{name}": t for part, named in self.sections.items() for name, t in named.items()}
        header = {"format_version": FORMAT, "settings": self.settings, "progress": self.progress}
        text = json.dumps(header)
        write_atomically(folder / FILE, pack(tensors, {"pyro-ib": text, "sha256": _checksum(text, tensors)}))

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint | None":
        """Return the checkpoint in ``folder``, or ``None`` if there is none yet."""
        path = folder / FILE
        if not path.exists():
            return None
        import safetensors

        sections: Sections = defaultdict(dict)
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata()
                header = json.loads(metadata["pyro-ib"])
                if header["format_version"] > FORMAT:
                    raise ValueError(f"the checkpoint {path} is from a newer pyro-ib; upgrade to resume it")
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
            checked = header["format_version"] > 1 or format1.has_checksum(metadata)
            if checked and metadata["sha256"] != _checksum(metadata["pyro-ib"], tensors):
                raise safetensors.SafetensorError("it does not match its checksum")
            for key, tensor in tensors.items():
                part, _, name = key.partition("/")
                sections[part][name] = tensor
            if header["format_version"] == 1:
                format1.upgrade(header, sections)
            return cls(header["settings"], header["progress"], sections)
        except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(
                f"the checkpoint {path} is damaged ({error}); delete it to start again"
            ) from error

    def require_resumable(self, folder: Path) -> None:
        """Raise if its migration found that no call can go on with this run."""
        if reason := self.progress.get("cannot_resume"):
            raise ValueError(f"the checkpoint in {folder} cannot be resumed: {reason}")

    def require(self, settings: Settings, folder: Path) -> None:
        """Raise unless this checkpoint was written under ``settings``."""
        wanted, saved = json.loads(json.dumps(settings)), self.settings
        different = [name for name in wanted if not _same(wanted[name], saved.get(name, wanted[name]))]
        if different:
            raise ValueError(
                f"the checkpoint in {folder} is of a run with different {', '.join(different)}; "
                "repeat that run's arguments, choose another folder, or open it as a model with ib.load"
            )


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _same(wanted: Any, saved: Any) -> bool:
    """A setting that was added after the checkpoint's release is passed over."""
    if isinstance(wanted, dict) and isinstance(saved, dict):
        return all(name in wanted and _same(wanted[name], value) for name, value in saved.items())
    if isinstance(wanted, list) and isinstance(saved, list):
        return len(wanted) == len(saved) and all(map(_same, wanted, saved))
    return wanted == saved
