"""Format 1 of the scaling of features."""

from pyro_ib.storage.format1.stored import StoredPair


def upgrade(stored: StoredPair) -> None:
    """Nothing has changed."""
