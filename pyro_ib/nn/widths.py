"""The width of what a module returns, which the layer after it must know when it is built.

The module is called once, in evaluation mode and without gradients, on two rows of zeros. An embedding layer
reads those zeros as integers. If the call fails, so does the constructor.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyro_ib.utils.modules import evaluated


def blank_output(module: nn.Module, shape: Sequence[int], name: str = "encoder", remedy: str = "") -> Any:
    """Return a module's output for two rows of zeros, and leave its state as it was.

    Args:
        name: What to call the module if it cannot take them.
        remedy: What that error then advises.
    """
    like = next(module.parameters(), torch.empty(0, device="cpu"))
    try:
        with evaluated(module), torch.no_grad():
            return module(like.new_zeros(2, *shape))
    except (RuntimeError, TypeError, IndexError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"the {name} cannot take rows of shape {list(shape)}: {reason}{remedy}") from error


def encoder_output(encoder: nn.Module, shape: Sequence[int]) -> Any:
    """Return ``blank_output`` of a user's encoder, or ``None`` if it takes only dicts.

    An encoder takes only dicts if it cannot be called with one positional argument, or looks up a key in it.
    """
    if not _takes_one_argument(encoder):
        return None
    remedy = "; check in_features, or give encoder_features, the number of features that it returns"
    try:
        with ZerosAsIndices():
            return blank_output(encoder, shape, remedy=remedy)
    except _KeyLookupError:
        return None


def required_arguments(module: nn.Module) -> list[str]:
    """Return the names of the arguments of a module's ``forward`` that have no default."""
    parameters = inspect.signature(module.forward).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return [each.name for each in named if each.default is each.empty]


def _takes_one_argument(module: nn.Module) -> bool:
    first = next(iter(inspect.signature(module.forward).parameters.values()))
    positional = first.kind not in (first.KEYWORD_ONLY, first.VAR_KEYWORD)
    return positional and len(required_arguments(module)) <= 1


class _KeyLookupError(Exception):
    """The rows were indexed by a string."""


class ZerosAsIndices(TorchFunctionMode):
    """Lets an embedding layer read the zeros as integers, and stops at a look-up by key."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], str):
            raise _KeyLookupError
        if func in (nn.functional.embedding, nn.functional.embedding_bag):
            args = (args[0].long(), *args[1:])
        return func(*args, **(kwargs or {}))
