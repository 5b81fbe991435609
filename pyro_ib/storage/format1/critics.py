"""Format 1 of MIB, DGI and the discriminators."""

from pyro_ib.storage.format1.stored import StoredPair


def upgrade(stored: StoredPair) -> None:
    """Rename the layer that makes DGI's patches Gaussian."""
    if stored.kind == "DGI":
        stored.tensors = {
            name.replace("guide.deviation.", "guide.head.", 1): tensor
            for name, tensor in stored.tensors.items()
        }
