"""A user's network, split at one layer, so that the layers above can run on a replacement of its output."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from pyro_ib.utils.inputs import leaves, mapped
from pyro_ib.utils.modules import evaluated

NetworkInputs = Tensor | dict[str, Tensor]
INPUT = ""
"""The name of the network itself. As a layer, it stands for the network's input."""
MAIN_KEYS = ("input_ids", "pixel_values", "inputs_embeds")
SPECIAL_TOKENS = "special_tokens_mask"
"""An entry that tokenizers add for the caller, and that networks do not take."""


def main_key(inputs: Mapping[str, Tensor]) -> str:
    """Return the name of the entry that is explained: one of Hugging Face's, or else the first."""
    return next((key for key in MAIN_KEYS if key in inputs), next(iter(inputs)))


def main_input(inputs: NetworkInputs) -> Tensor:
    """Return the tensor that is explained."""
    return inputs if isinstance(inputs, Tensor) else inputs[main_key(inputs)]


def main_output(output: object) -> Tensor | None:
    """Return the tensor that a module returned, or its ``logits``, or its first entry."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else tuple(output.values())
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) else None


@dataclass(frozen=True)
class Recording:
    """One ordinary run of the network.

    Attributes:
        features: What the layer returned.
        output: What the network returned.
        below: What the modules below the layer returned, for those that need not run again.
    """

    inputs: NetworkInputs
    features: Tensor
    output: Tensor
    below: dict[nn.Module, object]


class SplitNetwork:
    """Runs a network as it is, and then again with another value in place of one layer's output.

    The network's own ``forward`` runs both times, so skip connections and the code between modules work. A
    module that returned before the layer did cannot depend on the replacement. On the second run it returns
    its recorded output at once, unless it ran twice or could have changed one of its arguments.

    This is no ``nn.Module``, so that nothing which is done to its owner reaches the network.
    """

    def __init__(self, network: nn.Module, layer: str) -> None:
        self.network = network
        self.layer = layer
        self._is_frozen = False

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Keep the network in evaluation mode for a while, with no gradients for its weights. It nests."""
        if self._is_frozen:
            yield
            return
        with ExitStack() as undo:
            undo.enter_context(evaluated(self.network))
            for weight in self.network.parameters():
                if weight.requires_grad:
                    undo.callback(weight.requires_grad_, True)
                    weight.requires_grad_(False)
            # With frozen weights, torch's transformer layers would pass each other nested tensors.
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            # cuDNN's recurrent layers have no backward pass in evaluation mode.
            if any(isinstance(module, nn.RNNBase) for module in self.network.modules()):
                undo.enter_context(torch.backends.cudnn.flags(enabled=False))
            undo.callback(setattr, self, "_is_frozen", False)
            self._is_frozen = True
            yield

    def shapes(self, inputs: NetworkInputs) -> dict[str, torch.Size]:
        """Return the shape of the output of each layer that runs once, in the order in which they return."""
        outputs: dict[str, list[torch.Size | None]] = defaultdict(list)

        def note(name: str, module: nn.Module, arguments: object, output: object) -> None:
            tensor = main_output(output)
            outputs[name].append(tensor.shape if tensor is not None and tensor.is_floating_point() else None)

        with self.frozen(), torch.no_grad(), ExitStack() as hooks:
            for name, module in self.network.named_modules():
                if name != INPUT and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(partial(note, name)))
            self._call(inputs)
        return {name: shape for name, (shape, *later) in outputs.items() if shape is not None and not later}

    def record(self, inputs: NetworkInputs) -> Recording:
        """Run the whole network, and keep what ``rerun`` needs."""
        if self.layer == INPUT:
            with self.frozen(), torch.no_grad():
                return Recording(inputs, main_input(inputs), self._call(inputs), {})

        layer = self.network.get_submodule(self.layer)
        features: list[Tensor | None] = []
        below: dict[nn.Module, object] = {}
        called: set[nn.Module] = set()

        def recorded(module: nn.Module, forward: Callable[..., object], *args: Any, **kwargs: Any) -> object:
            arguments = leaves((*args, *kwargs.values()))
            versions = _versions(arguments)
            output = forward(*args, **kwargs)
            untouched = _is_plain((*args, *kwargs.values())) and _versions(arguments) == versions
            if module in called:
                below.pop(module, None)
            elif not features and untouched and _is_plain(output):
                below[module] = _cloned(output)
            called.add(module)
            if module is layer:
                features.append(_cloned(main_output(output)))
            return output

        with self.frozen(), torch.no_grad(), ExitStack() as wrappers:
            for module in self._beside_the_path():
                wrappers.enter_context(_running(module, partial(recorded, module, module.forward)))
            output = self._call(inputs)
        if len(features) != 1:
            raise ValueError(
                f"the layer {self.layer!r} ran {len(features)} times in one pass; choose one that runs once"
            )
        if features[0] is None or not features[0].is_floating_point():
            raise ValueError(f"the layer {self.layer!r} returns no floating-point tensor; choose another")
        return Recording(inputs, features[0], output, below)

    def rerun(self, recording: Recording, features: Tensor) -> Tensor:
        """Return the network's output for the recorded inputs, had the layer returned ``features``."""
        inputs = recording.inputs
        # A copy, in the layer's own type and memory format, which the next layer is free to overwrite.
        features = torch.empty_like(recording.features).copy_(features)
        with self.frozen(), ExitStack() as wrappers:
            if self.layer == INPUT:
                return self._call(
                    features if isinstance(inputs, Tensor) else inputs | {main_key(inputs): features}
                )
            for module, output in recording.below.items():
                wrappers.enter_context(_running(module, partial(_replayed, output)))
            layer = self.network.get_submodule(self.layer)
            wrappers.enter_context(_running(layer, partial(_replaced, layer.forward, features)))
            return self._call(inputs)

    def _beside_the_path(self) -> set[nn.Module]:
        """Return the layer, and the other children of each module that contains it."""
        found: set[nn.Module] = set()
        parent = self.network
        for name in self.layer.split("."):
            found |= set(_callable_children(parent))
            found.discard(parent)
            parent = parent.get_submodule(name)
        return found | {parent}

    def _call(self, inputs: NetworkInputs) -> Tensor:
        """Run the network on a copy of the inputs. A dict is spread over the arguments that it names."""
        inputs = _cloned(inputs)
        if isinstance(inputs, Tensor) or not _takes_by_name(self.network, main_key(inputs)):
            returned = self.network(inputs)
        else:
            returned = self.network(**{key: value for key, value in inputs.items() if key != SPECIAL_TOKENS})
        output = main_output(returned)
        if output is None or not output.is_floating_point():
            raise ValueError(
                "the network must return a floating-point tensor, alone, first or as `logits`; "
                f"it returned {type(returned).__name__ if output is None else output.dtype}"
            )
        return output


@contextmanager
def _running(module: nn.Module, forward: Callable[..., object]) -> Iterator[None]:
    """Let a module run ``forward`` in place of its own for a while. A hook could not spare it the work."""
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def _replayed(output: object, /, *args: object, **kwargs: object) -> object:
    return _cloned(output)


def _replaced(forward: Callable[..., object], features: Tensor, /, *args: object, **kwargs: object) -> object:
    """Run a layer, and put ``features`` in the place of the tensor that ``main_output`` finds."""
    output = forward(*args, **kwargs)
    if isinstance(output, Tensor):
        return features
    if isinstance(output, dict):
        output["logits" if "logits" in output else next(iter(output))] = features
        return output
    if isinstance(output, tuple | list):
        build = getattr(output, "_make", type(output))
        return build([features, *output[1:]])
    raise ValueError(f"the layer returns a {type(output).__name__}, which cannot be changed; choose another")


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _callable_children(child)
        elif not isinstance(child, torch.jit.ScriptModule):
            yield child


def _takes_by_name(network: nn.Module, name: str) -> bool:
    parameters = inspect.signature(network.forward).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _is_plain(value: object) -> bool:
    """Whether a value holds no list, dict or other object, in which a module could leave something."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return isinstance(value, Tensor | torch.Size | Number | str | None)


def _versions(values: list[object]) -> list[int]:
    """Return how often each tensor has been changed in place."""
    return [value._version for value in values if isinstance(value, Tensor)]


def _cloned(value: Any) -> Any:
    return mapped(lambda part: part.clone() if isinstance(part, Tensor) else part, value)
