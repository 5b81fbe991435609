"""Writing a file so that a reader finds all of the old one or all of the new one."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor


def write_atomically(path: Path, content: bytes) -> None:
    """Replace ``path`` with ``content`` in one step."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def pack(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Return tensors in the safetensors format. They are copied, since it refuses tied weights."""
    import safetensors.torch  # A fit that saves nothing runs without it.

    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies, metadata)
