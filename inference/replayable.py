"""Which pairs ``fit`` replays unasked, and what a recording of a pair holds fixed."""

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


def hooks_on(pair: Pair) -> list[object]:
    """Return the functions that run beside the pair's modules, or in place of their methods."""
    found: list[object] = []
    for name in MODULE_HOOKS:
        found += getattr(nn.modules.module, f"_global{name}").values()
    for module in pair.modules():
        for name in MODULE_HOOKS:
            found += getattr(module, name).values()
        functions = {name: value for name, value in vars(module).items() if callable(value)}
        found += [value for name, value in functions.items() if hasattr(type(module), name)]
    for parameter in pair.parameters():
        for name in TENSOR_HOOKS:
            found += (getattr(parameter, name) or {}).values()
    return found


def constants_of(pair: Pair) -> list[object]:
    """Return what a recording takes as fixed: the modules, their settings, and where their tensors lie."""
    found: list[object] = [id(hook) for hook in hooks_on(pair)]
    for module in pair.modules():
        found.append((id(module), type(module)))
        keeps_records = isinstance(module, Pair | PyroModule)  # No step reads those.
        for name, value in vars(module).items():
            if isinstance(value, int | float | str | None):
                found.append((name, value))
            elif not keeps_records:
                found.append((name, id(value)))
    for tensor in (*pair.parameters(), *pair.buffers()):
        memory = tensor.data_ptr() if tensor.layout == torch.strided else None
        found.append((id(tensor), memory, tensor.requires_grad))
    return found
