"""Modules that remember their constructor's arguments, so that JSON is enough to rebuild them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn


class Buildable(nn.Module):
    """A module whose constructor passes its ``locals()`` to this one before doing anything else.

    Defaults are recorded too, so a saved model is untouched by a later change of default.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self._arguments = {k: v for k, v in arguments.items() if k not in ("self", "__class__")}


def describe(value: Any) -> Any:
    """Return the JSON form of an argument. A module or function of the user's leaves only its name."""
    if isinstance(value, Buildable) and type(value).__module__.startswith("pyro_ib."):
        arguments = {name: describe(argument) for name, argument in value._arguments.items()}
        return {"class": type(value).__name__, "arguments": arguments}
    if callable(value):
        return {"user_module": getattr(value, "__name__", type(value).__name__)}
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple | set | frozenset | range):
        return [describe(item) for item in value]
    return value
