"""Which of a pair's modules are in training mode during a fit."""

from typing import Any

from torch import nn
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


def with_statistics(pair: nn.Module) -> list[nn.Module]:
    """Return the layers that normalise by their batch."""
    return [each for each in pair.modules() if isinstance(each, _NormBase)]


def has_dropout(guide: Any) -> bool:
    """Whether a layer drops entries in training. PyG's layers, and ours on graphs, hold the chance itself."""
    modules = guide.modules() if isinstance(guide, nn.Module) else ()
    chances = (m.p if isinstance(m, _DropoutNd) else getattr(m, "dropout", None) for m in modules)
    return any(isinstance(chance, float) and chance > 0 for chance in chances)


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, _NormBase | _DropoutNd)


def _frozen(module: nn.Module) -> bool:
    learning = [each.requires_grad for each in module.parameters()]
    return bool(learning) and not any(learning)
