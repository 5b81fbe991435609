"""Format 1 of a run's record of how each table was read."""

from typing import Any


def upgraded_layout(layout: dict[str, Any]) -> dict[str, Any]:
    """Return one table's entry of ``preprocessing.json`` as this release would have written it."""
    return layout
