"""Small things to do with any ``nn.Module``."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


@contextmanager
def evaluated(*modules: nn.Module) -> Iterator[None]:
    """Put modules into evaluation mode for a while."""
    modes = [(part, part.training) for module in modules for part in module.modules()]
    for module in modules:
        module.eval()
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode


def own_tensors(module: nn.Module) -> list[Tensor]:
    """Return the parameters and buffers that belong to the module itself, and not to one inside it."""
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]
