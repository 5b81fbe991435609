"""Format 1 of SubgraphIB."""

from pyro_ib.storage.format1.stored import StoredPair

RENAMED = {
    "guide.network.reader.": "guide.network.for_code.",
    "guide.network.surveyor.": "guide.network.for_gate.",
}


def upgrade(stored: StoredPair) -> None:
    """Rename the two copies of a user's network. A user's subclass is known by having the second."""
    if any(name.startswith("guide.network.surveyor.") for name in stored.tensors):
        stored.tensors = {_renamed(name): tensor for name, tensor in stored.tensors.items()}


def _renamed(name: str) -> str:
    for old, new in RENAMED.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name
