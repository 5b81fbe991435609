"""What a migration works on."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class StoredPair:
    """A pair as a saved model or a checkpoint holds it. A migration changes it in place.

    Attributes:
        kind: The name of its class; for a user's subclass, the empty string.
        arguments: Those of its constructor, as JSON.
        tensors: Its ``state_dict``.
    """

    kind: str
    arguments: dict[str, Any]
    tensors: dict[str, Tensor]
