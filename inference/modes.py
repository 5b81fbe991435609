"""The modes of a pair's modules during a fit: which are in training, and which in bfloat16."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd


def start_training(pair: nn.Module) -> None:
    """Switch training on, but for what is frozen, whose running statistics must stay as they are.

    Frozen is a module none of whose parameters is trained, or a single layer that was put into evaluation
    mode inside a module that was not. Gradients from before are dropped, since Adam would apply them.
    """
    kept = [
        layer
        for parent in pair.modules()
        for layer in parent.children()
        if _frozen(layer) or (parent.training and not layer.training and _is_layer(layer))
    ]
    pair.train().zero_grad()
    for module in kept:
        module.eval()


def batch_norms(pair: nn.Module) -> list[nn.Module]:
    """Return the layers that normalise by their batch."""
    return [each for each in pair.modules() if isinstance(each, _NormBase)]


def has_dropout(guide: object) -> bool:
    """Whether a layer drops entries in training. PyG's layers, and ours on graphs, hold the probability."""
    modules = guide.modules() if isinstance(guide, nn.Module) else ()
    probabilities = (m.p if isinstance(m, _DropoutNd) else getattr(m, "dropout", None) for m in modules)
    numbers = (each for each in probabilities if isinstance(each, float | Tensor))
    return any(torch.as_tensor(each, device="cpu").gt(0).any() for each in numbers)


def stacks_in(guide: object) -> list[nn.Sequential]:
    """Return the stacks of layers that bfloat16 applies to."""
    modules = guide.modules() if isinstance(guide, nn.Module) else ()
    return [module for module in modules if isinstance(module, nn.Sequential)]


@contextmanager
def in_bfloat16(guide: object) -> Iterator[None]:
    """Run the guide's stacks of layers in bfloat16. Their heads, and so every KL, stay in float32."""
    stacks = stacks_in(guide)

    def lowered(forward: Callable[[Tensor], object]) -> Callable[[Tensor], object]:
        def run(x: Tensor) -> object:
            with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
                output = forward(x)
            return output.float() if isinstance(output, Tensor) else output

        return run

    for stack in stacks:
        vars(stack)["forward"] = lowered(stack.forward)
    try:
        yield
    finally:
        for stack in stacks:
            del vars(stack)["forward"]


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, _NormBase | _DropoutNd)


def _frozen(module: nn.Module) -> bool:
    learning = [each.requires_grad for each in module.parameters()]
    return bool(learning) and not any(learning)
