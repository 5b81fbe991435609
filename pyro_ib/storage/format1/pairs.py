"""Brings a pair of format 1 up to date."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pyro_ib.storage.format1 import critics, graphs, rows, subgraph
from pyro_ib.storage.format1.stored import StoredPair

MANIFEST_DEFAULTS = {"trained": True}
"""What the first release left out of ``model.json``."""
MIGRATIONS: tuple[Callable[[StoredPair], None], ...] = (
    rows.upgrade,
    critics.upgrade,
    graphs.upgrade,
    subgraph.upgrade,
)


def upgraded(
    description: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a pair's description and weights as this release would have written them."""
    stored = StoredPair(description.get("class", ""), dict(description.get("arguments", {})), dict(tensors))
    for migrate in MIGRATIONS:
        migrate(stored)
    if stored.kind:
        description = {"class": stored.kind, "arguments": stored.arguments}
    return description, stored.tensors
