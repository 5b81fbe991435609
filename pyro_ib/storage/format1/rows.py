"""Format 1 of VIB, CEB and DistributedIB."""

from pyro_ib.storage.format1.stored import StoredPair

LATER_ARGUMENTS = {
    "VIB": ("classes", "encoder_features"),
    "CEB": ("classes", "encoder_features"),
    "DistributedIB": ("classes",),
}


def upgrade(stored: StoredPair) -> None:
    """Leave the arguments that came later at ``None``."""
    for name in LATER_ARGUMENTS.get(stored.kind, ()):
        stored.arguments.setdefault(name, None)
