"""Small things to do with any ``nn.Module``."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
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


@contextmanager
def differentiable_rnns(module: nn.Module) -> Iterator[None]:
    """Switch cuDNN off if it would refuse the backward pass, as it does for an RNN in evaluation mode."""
    before = torch.backends.cudnn.enabled
    if any(isinstance(layer, nn.RNNBase) and not layer.training for layer in module.modules()):
        torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
