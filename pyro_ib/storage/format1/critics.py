"""Format 1 of MIB, DGI and the discriminators."""

from pyro_ib.storage.format1.stored import StoredPair

ENCODER = "guide.encoder"


def upgrade(stored: StoredPair) -> None:
    """Rename the layer that makes DGI's patches Gaussian, and give its encoder scalers that do nothing."""
    if stored.kind != "DGI":
        return
    tensors = {
        name.replace("guide.deviation.", "guide.head.", 1): each for name, each in stored.tensors.items()
    }
    if f"{ENCODER}.row_sums_to_one" in tensors:  # The encoder is the library's, whose linear maps scaled.
        loc = tensors[f"{ENCODER}.linear.loc"]
        edge_loc = tensors.get(f"{ENCODER}.edge_linear.loc", loc[:0])
        for scaler, like in (("standardize", loc), ("edge_standardize", edge_loc)):
            tensors[f"{ENCODER}.{scaler}.loc"] = like.new_zeros(like.shape)
            tensors[f"{ENCODER}.{scaler}.scale"] = like.new_ones(like.shape)
    stored.tensors = tensors
