"""Format 1 of the Graph IB."""

from pyro_ib.storage.format1.stored import StoredPair


def upgrade(stored: StoredPair) -> None:
    """The first release's network, whose arguments have no ``edge_features``, is frozen in a class."""
    if stored.kind == "GIB" and "edge_features" not in stored.arguments:
        stored.kind = "FirstGIB"
