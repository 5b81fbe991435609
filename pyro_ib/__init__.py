"""Information bottlenecks as Pyro model/guide pairs.

``__init__.pyi`` lists the public names, a line each. They load on first use, so that the command
line answers without importing torch.
"""

import ast
from importlib import import_module
from importlib.resources import files
from typing import Any

from pyro_ib.version import __version__ as __version__

_MODULES = {
    alias.name: str(line.module)
    for line in ast.parse((files(__name__) / "__init__.pyi").read_bytes()).body
    if isinstance(line, ast.ImportFrom)
    for alias in line.names
}
__all__ = sorted(_MODULES.keys() - {"imitation", "molecules", "__version__"})


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pyro_ib' has no attribute {name!r}")
    if _MODULES[name] == __name__:
        return import_module(f"{__name__}.{name}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
