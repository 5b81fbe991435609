"""The weights that a method's layers were built with, so that ``fit(seed=...)`` can draw them afresh."""

from collections.abc import Iterable

from torch import Tensor, nn

from pyro_ib.utils.modules import own_tensors


class InitialWeights:
    """A copy of the weights of a module's layers, but for those inside the ``given`` modules."""

    def __init__(self, module: nn.Module, given: Iterable[nn.Module]) -> None:
        left_alone = {layer for each in given for layer in each.modules()}
        self.copies = {
            path: [tensor.detach().clone() for tensor in own_tensors(layer)]
            for path, layer in module.named_modules()
            if layer not in left_alone and hasattr(layer, "reset_parameters")
        }

    def redraw(self, module: nn.Module) -> None:
        """Draw the layers from the current stream. One that was frozen or edited since keeps its weights."""
        for path, layer in module.named_modules():
            learns = all(parameter.requires_grad for parameter in layer.parameters(recurse=False))
            if learns and _unchanged(self.copies.get(path, []), own_tensors(layer)):
                layer.reset_parameters()


def _unchanged(before: list[Tensor], now: list[Tensor]) -> bool:
    if not before or len(before) != len(now):
        return False
    return all(old.to(new).equal(new) for old, new in zip(before, now, strict=True))
