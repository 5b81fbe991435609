"""Which pairs ``fit`` replays unasked, and what a recording of a pair holds fixed."""

from numbers import Number
from typing import Any

import torch
from pyro.nn import PyroModule
from torch import nn

from pyro_ib.core.pair import Pair
from pyro_ib.utils.buildable import is_ours

STOCK_LAYERS = {
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
    *(nn.Linear, nn.BatchNorm1d, nn.Dropout, nn.Flatten, nn.Identity),
    *(nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.Tanh),
}
"""The layers of torch from which the library builds its networks for tables."""
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def runs_only_our_code(pair: Pair) -> bool:
    """Whether the library built all of the pair, and nobody has added a layer or a hook since."""
    given = [argument for argument in pair.arguments.values() if callable(argument)]
    return (
        all(is_ours(argument) for argument in given)
        and all(is_ours(module) or type(module) in STOCK_LAYERS for module in pair.modules())
        and not hooks_on(pair)
    )


def hooks_on(pair: Pair) -> list[Any]:
    """Return the functions that run beside the pair's modules, or in place of their methods."""
    found: list[Any] = []
    for name in MODULE_HOOKS:
        found += getattr(nn.modules.module, f"_global{name}").values()
    for module in pair.modules():
        for name in MODULE_HOOKS:
            found += getattr(module, name).values()
        found += [
            value for name, value in vars(module).items() if callable(getattr(type(module), name, None))
        ]
    for parameter in pair.parameters():
        for name in TENSOR_HOOKS:
            found += (getattr(parameter, name) or {}).values()
    return found


def constants_of(pair: Pair) -> list[Any]:
    """Return what a recording takes as fixed: the modules, their settings, and where their tensors lie."""
    found: list[Any] = [id(hook) for hook in hooks_on(pair)]
    for module in pair.modules():
        found.append((id(module), type(module)))
        for name, value in vars(module).items():
            if isinstance(value, Number | str | None):
                found.append((name, value))
            elif not isinstance(module, Pair | PyroModule):  # Those two keep records that no step reads.
                found.append((name, id(value)))
    for tensor in (*pair.parameters(), *pair.buffers()):
        memory = tensor.data_ptr() if tensor.layout == torch.strided else None
        found.append((id(tensor), memory, tensor.requires_grad))
    return found
