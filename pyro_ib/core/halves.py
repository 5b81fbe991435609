"""A model and a guide as one module: its weights, its device, and the contexts that it runs in."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from pyro.nn import PyroModule
from torch import Tensor, nn

from pyro_ib.core.program import Program, announce
from pyro_ib.utils import checks
from pyro_ib.utils.buildable import Buildable
from pyro_ib.utils.inputs import Inputs, moved
from pyro_ib.utils.rng import seeded


class Halves(Buildable):
    """The part of ``Pair`` that reads no trace."""

    model: Any
    guide: Any

    def __init__(self, arguments: Mapping[str, Any], model: Any, guide: Any) -> None:
        super().__init__(arguments)
        self._fitted = False
        self._first_weights: dict[str, list[Tensor]] = {}
        for role, part in (("guide", guide), ("model", model)):
            if not callable(part) or isinstance(part, type):
                raise TypeError(f"the {role} must be an instance of a module, or a function, not {part!r}")
            setattr(self, role, part)
            if isinstance(part, Program):
                part._role = role
            elif isinstance(part, nn.Module) and not isinstance(part, PyroModule):
                part.register_forward_pre_hook(partial(announce, role))
        for role, part in (("guide", guide), ("model", model)):
            owner = getattr(part, "__self__", None)
            if isinstance(owner, nn.Module) and owner is not self and owner not in self.modules():
                self.add_module(f"{role}_owner", owner)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Copying an AutoGuide makes it, and its copy, forget their model.
        automatic = self._links()
        twin = memo[id(self)] = type(self).__new__(type(self))
        try:
            twin.__setstate__(copy.deepcopy(self.__dict__, memo))
        finally:
            for guide, model, master in automatic:
                guide._model, guide.master = model, master
        for guide, model, _ in automatic:
            memo[id(guide)]._model = copy.deepcopy(model, memo)
        return twin

    def _links(self) -> list[Any]:
        """Return each AutoGuide with its model and its master."""
        return [(m, m._model, m.master) for m in self.modules() if isinstance(m, AutoGuide)]

    def on_device(self, inputs: Inputs) -> Inputs:
        return moved(inputs, self.device)

    @property
    def like(self) -> Tensor:
        floats = (
            each for each in itertools.chain(self.parameters(), self.buffers()) if each.is_floating_point()
        )
        return next(floats, torch.empty(0, device=torch.get_default_device()))

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run without Pyro's checks of values, and keep ``PyroModule``s out of the global store."""
        contexts = [each._pyro_context for each in self.modules() if isinstance(each, PyroModule)]
        for context in contexts:
            vars(context).setdefault("param_state", {"params": {}, "constraints": {}})
        local = pyro.settings.context(module_local_params=True) if contexts else nullcontext()
        with pyro.validation_enabled(False), local:
            yield

    @contextmanager
    def evaluating(self, seed: int = 0) -> Iterator[None]:
        """Run with no dropout or gradients, on a random stream of its own."""
        stream = seeded(self.device, checks.count("seed", seed, least=0))
        with evaluated(self), torch.no_grad(), self.running(), stream:
            yield

    @property
    def trained(self) -> bool:
        return self._fitted or any(getattr(part, "trained", False) for part in (self.model, self.guide))

    def _mark(self, trained: bool) -> None:
        self._fitted = trained
        for part in (self.model, self.guide):
            if isinstance(part, Program):
                part.trained = trained

    @classmethod
    def _restored(cls, **arguments: Any) -> Any:
        """Build the pair that a saved model describes, which an earlier release may have written."""
        return cls(**arguments)

    def _resuming(self, described: Mapping[str, Any]) -> None:
        """Get ready for a checkpoint of the pair described, which an earlier release may have written."""

    def _users_modules(self) -> list[nn.Module]:
        return [value for value in self.arguments.values() if isinstance(value, nn.Module)]

    def record_arguments(self, arguments: Mapping[str, Any], **resolved: Any) -> None:
        """Record a method's own arguments for ``save``, and let the first ``fit`` draw its layers afresh."""
        self._record({**arguments, **resolved})
        users = {layer for module in self._users_modules() for layer in module.modules()}
        if theirs := [each for module in self._users_modules() for each in module.parameters()]:
            self.to(theirs[0].device)  # The library's layers join a module that is on a device already.
        self._first_weights = {
            path: [each.detach().clone() for each in _tensors(layer)]
            for path, layer in self.named_modules()
            if layer not in users and hasattr(layer, "reset_parameters")
        }

    def _redraw(self) -> None:
        """Draw the library's layers from the current stream, but for those that are frozen or were edited."""
        for path, layer in self.named_modules():
            first, now = self._first_weights.get(path), _tensors(layer)
            same = (
                first
                and len(first) == len(now)
                and all(a.to(b).equal(b) for a, b in zip(first, now, strict=True))
            )
            if same and all(each.requires_grad for each in layer.parameters(recurse=False)):
                layer.reset_parameters()
        self._first_weights = {}


def _tensors(layer: nn.Module) -> list[Tensor]:
    return [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]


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
