"""Modules that remember their constructor's arguments, so that JSON is enough to rebuild them."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
from torch import nn


class Buildable(nn.Module):
    """A module whose constructor passes its ``locals()`` to this one.

    Defaults are recorded too, so a saved model is untouched by a later change of default.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self._record(arguments)

    def _record(self, arguments: Mapping[str, Any]) -> None:
        self.arguments = {k: v for k, v in arguments.items() if k not in ("self", "__class__")}


def is_ours(value: Any) -> bool:
    """Whether the library defines the value's class."""
    return type(value).__module__.startswith("pyro_ib.")


def describe(value: Any) -> Any:
    """Return the JSON form of an argument. A module or function of the user's leaves only its name."""
    if isinstance(value, dict) or (is_ours(value) and (isinstance(value, Buildable) or is_dataclass(value))):
        arguments = value if isinstance(value, dict) else getattr(value, "arguments", vars(value))
        return {"class": type(value).__name__, "arguments": {k: describe(v) for k, v in arguments.items()}}
    if callable(value):
        return {"user_module": getattr(value, "__name__", type(value).__name__)}
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple | set | frozenset | range):
        return [describe(item) for item in value]
    return value
