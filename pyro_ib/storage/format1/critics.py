"""Format 1 of DGI and VGAN. They are known by their tensors, so that a user's subclass is upgraded too."""

import torch

from pyro_ib.storage.format1.stored import StoredPair

ENCODER = "guide.encoder"


def upgrade(stored: StoredPair) -> None:
    """Rename the layer that makes DGI's patches Gaussian, and add the units that were 1."""
    if stored.kind == "DGI" or f"{ENCODER}.row_sums_to_one" in stored.tensors:
        stored.tensors = {
            name.replace("guide.deviation.", "guide.head.", 1): each for name, each in stored.tensors.items()
        }
    tensors = stored.tensors
    if f"{ENCODER}.row_sums_to_one" in tensors:  # DGI's own encoders, whose linear maps did the scaling.
        loc = tensors[f"{ENCODER}.linear.loc"]
        edge_loc = tensors.get(f"{ENCODER}.edge_linear.loc", loc[:0])
        for scaler, like in (("standardize", loc), ("edge_standardize", edge_loc)):
            tensors[f"{ENCODER}.{scaler}.loc"] = torch.zeros_like(like)
            tensors[f"{ENCODER}.{scaler}.scale"] = torch.ones_like(like)
    if "dual.value" in tensors and any(name.startswith("generator.") for name in tensors):
        tensors["model.unit"] = torch.ones_like(tensors["guide.standardize.scale"])
