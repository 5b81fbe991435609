"""A fit's whole state in one safetensors file, with its settings and history as JSON in the header."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from pyro_ib.files import pack, write_atomically

FORMAT = 1
FILE = "checkpoint.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """The state after a whole epoch. Random streams are named by seed and epoch, so none is stored."""

    settings: dict[str, Any]
    progress: dict[str, Any]
    sections: dict[str, dict[str, Tensor]]

    def write(self, folder: Path) -> None:
        tensors = {f"{part}/{name}": t for part, named in self.sections.items() for name, t in named.items()}
        header = {"format_version": FORMAT, "settings": self.settings, "progress": self.progress}
        write_atomically(folder / FILE, pack(tensors, {"pyro-ib": json.dumps(header)}))

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint | None":
        """Return the checkpoint in ``folder``, or ``None`` if there is none yet."""
        path = folder / FILE
        if not path.exists():
            return None
        import safetensors

        sections: dict[str, dict[str, Tensor]] = defaultdict(dict)
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["pyro-ib"])
                if header["format_version"] > FORMAT:
                    raise ValueError(f"the checkpoint {path} is from a newer pyro-ib; upgrade to resume it")
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    part, _, name = key.partition("/")
                    sections[part][name] = file.get_tensor(key).clone()
            return cls(header["settings"], header["progress"], sections)
        except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(
                f"the checkpoint {path} is damaged ({error}); delete it to start again"
            ) from error

    def require(self, settings: dict[str, Any], folder: Path) -> None:
        """Raise unless this checkpoint was written under ``settings``."""
        wanted, saved = json.loads(json.dumps(settings)), dict(self.settings)
        for each in (wanted, saved):
            each["model"] = [each["model"][0], sorted(map(str, each["model"][1]))]
        different = [name for name in wanted if not _same(wanted[name], saved.get(name, wanted[name]))]
        if different:
            raise ValueError(
                f"the checkpoint in {folder} is of a run with different {', '.join(different)}; "
                "repeat that run's arguments, or choose another folder"
            )


def _same(wanted: Any, saved: Any) -> bool:
    """An argument that the checkpoint's release did not have is passed over."""
    if isinstance(wanted, dict) and isinstance(saved, dict):
        return all(name in wanted and _same(wanted[name], value) for name, value in saved.items())
    if isinstance(wanted, list) and isinstance(saved, list):
        return len(wanted) == len(saved) and all(map(_same, wanted, saved))
    return wanted == saved
