"""Format 1 of VIB, CEB and DistributedIB."""

from pyro_ib.storage.format1.stored import StoredPair


def upgrade(stored: StoredPair) -> None:
    """Nothing has changed."""
