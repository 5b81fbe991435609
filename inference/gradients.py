"""Three ways to get a loss's gradients: by running Pyro, by replaying a recording of it, or compiled.

``torch.compile`` cannot follow Pyro's handlers. ``make_fx`` records the forward and backward pass as one
graph of tensor operations with no Pyro left in it. Weights, buffers and β are read afresh at each replay.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from pyro_ib.inference.batches import Batch
from pyro_ib.inference.history import Entries, table_of
from pyro_ib.inputs import Inputs, leaves, mapped, rows_in
from pyro_ib.pair import Pair
from pyro_ib.rng import seeded

Mode = Literal["plain", "replayed", "compiled"]
Objective = Callable[[Batch], tuple[Tensor, Entries, dict[str, Tensor]]]
"""Returns the loss, the history's figures, and scalars that the trainer needs."""
MOST_SHAPES = 4
"""Batches of any further shape run plainly."""
WORTH_RECORDING = 400
"""The steps for each shape of batch after which a recording has paid for itself."""


@dataclass
class Outcome:
    names: tuple[str, ...]
    table: Tensor
    scalars: dict[str, Tensor]
    failed: Tensor
    """1 if the loss or a gradient is not finite."""


def replayable(pair: Pair, sample: Inputs) -> bool:
    """Whether a step on table rows is made of the library's layers alone, which do the same every time."""
    modules = list(pair.modules())
    given = [value for value in pair._arguments.values() if callable(value)]
    return (
        bool(rows_in(sample))
        and getattr(sample[0], "ndim", None) == 2
        and not _PYRO_STACK
        and not torch.is_anomaly_enabled()
        and all(
            type(each).__module__.startswith(("pyro_ib.", "torch.nn.modules.")) for each in modules + given
        )
        and not any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in modules)
        and not any(parameter._backward_hooks for parameter in pair.parameters())
    )


class Step:
    """Leaves an objective's gradients in ``grad``, and ``None`` on the parameters that it does not reach."""

    def __init__(self, pair: Pair, objective: Objective, mode: Mode) -> None:
        self.pair, self.objective, self.mode = pair, objective, mode
        self.parameters: list[nn.Parameter] = []
        self.recordings: dict[Any, Callable[[Batch], Outcome]] = {}
        self.settings: list[Any] = []

    def stale(self) -> bool:
        """Whether something that a recording holds as a constant has been changed, as by a callback."""
        return self.settings != self._held()

    def refresh(self) -> None:
        """Take up the pair as it now is. Once it has been changed under a recording, steps run plainly."""
        if self.recordings and self.stale():
            self.mode, self.recordings = "plain", {}
        self.parameters = [parameter for parameter in self.pair.parameters() if parameter.requires_grad]
        self.settings = self._held()

    def _held(self) -> list[Any]:
        """A plain step reads everything afresh, but for which parameters learn and which modules train."""
        if self.mode != "plain":
            return _settings(self.pair)
        own = ((module.training, module._parameters.values()) for module in self.pair.modules())
        return [(mode, [each is not None and each.requires_grad for each in held]) for mode, held in own]

    def __call__(self, batch: Batch) -> Outcome:
        if self.mode == "plain":
            return self._plain(batch)
        key = tuple(
            [(part.shape, part.dtype) if isinstance(part, Tensor) else id(part) for part in leaves(batch)]
        )
        if key not in self.recordings and len(self.recordings) < MOST_SHAPES:
            self.recordings[key] = self._recorded(batch)
        return self.recordings.get(key, self._plain)(batch)

    def _plain(self, batch: Batch) -> Outcome:
        for parameter in self.parameters:
            parameter.grad = None
        loss, entries, scalars = self.objective(batch)
        loss.backward()
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        detached = {name: value.detach() for name, value in scalars.items()}
        return Outcome(tuple(entries), table_of(entries), detached, _failed(loss, gradients))

    def _recorded(self, example: Batch) -> Callable[[Batch], Outcome]:
        names: list[Any] = []

        def function(*tensors: Tensor) -> list[Tensor | None]:
            given = iter(tensors)
            loss, entries, scalars = self.objective(
                mapped(lambda part: next(given) if isinstance(part, Tensor) else part, example)
            )
            found = torch.autograd.grad(loss, self.parameters, allow_unused=True)
            gradients = [
                g if g is None else _laid_out(g, p) for g, p in zip(found, self.parameters, strict=True)
            ]
            names[:] = tuple(entries), tuple(scalars)
            failed = _failed(loss, [each for each in gradients if each is not None])
            return [table_of(entries), failed, *(each.detach() for each in scalars.values()), *gradients]

        graph = self._traced(function, [part.clone() for part in _tensors(example)])
        run = graph.forward if self.mode == "replayed" else _compiled(graph, self.pair._device)

        def replay(batch: Batch) -> Outcome:
            with torch.no_grad():
                table, failed, *rest = run(*_tensors(batch))
            for parameter, gradient in zip(self.parameters, rest[len(names[1]) :], strict=True):
                parameter.grad = gradient
            return Outcome(names[0], table, dict(zip(names[1], rest, strict=False)), failed)

        return replay

    def _traced(self, function: Callable[..., Any], example: list[Tensor]) -> torch.fx.GraphModule:
        """Recording runs the step, so the random stream and any running statistics are put back."""
        buffers = [(buffer, buffer.clone()) for buffer in self.pair.buffers()]
        try:
            with seeded(self.pair._device, 0), _unchecked():
                graph = make_fx(function)(*example)
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:160]
            raise ValueError(
                f"the step cannot be compiled, as when a module branches on a tensor's value ({reason}); "
                "use compile=False"
            ) from error
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)
        for node in list(graph.graph.nodes):
            if node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
                node.replace_all_uses_with(node.args[0])
        graph.graph.eliminate_dead_code()
        graph.recompile()
        return graph


@contextmanager
def _unchecked() -> Iterator[None]:
    """Skip two checks that read values, which a recording cannot.

    A law that was expanded before the fit, as in a ``PyroSample``, goes on checking its support whatever
    Pyro's switch says. On the CPU, ``one_hot`` checks its range.
    """
    check = Distribution._validate_sample
    Distribution._validate_sample = lambda self, value: None  # type: ignore[method-assign]
    try:
        with _UncheckedOneHot():
            yield
    finally:
        Distribution._validate_sample = check  # type: ignore[method-assign]


class _UncheckedOneHot(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.one_hot and args:
            classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if classes > 0:
                return (args[0][..., None] == torch.arange(classes, device=args[0].device)).long()
        return function(*args, **kwargs)


def _tensors(batch: Batch) -> list[Tensor]:
    return [part for part in leaves(batch) if isinstance(part, Tensor)]


def _settings(pair: Pair) -> list[Any]:
    """Return the plain attributes of every module, and which tensors, submodules and hooks it holds."""

    def mark(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value.requires_grad, value.is_meta or value.data_ptr()
        if isinstance(value, dict):
            return [(name, mark(part)) for name, part in value.items()] if value else None
        if isinstance(value, list | tuple):
            return [mark(part) for part in value]
        return value if isinstance(value, int | float | str | None) else id(value)

    own = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
    held: list[Any] = [[mark(vars(pair)[name]) for name in own]]
    held += [mark(vars(module)) for module in pair.modules() if module is not pair]
    return held + [len(each._backward_hooks or ()) for each in pair.parameters()]


def _compiled(graph: torch.fx.GraphModule, device: torch.device) -> Callable[..., Any]:
    # torch's own generator keeps the noise, and so the fit, the same as without compiling.
    options: Any = {
        "fallback_random": True,
        "triton.cudagraphs": device.type == "cuda",
        "size_asserts": False,
        # Inductor's rule for indexing by a random permutation raises unless the permutation is sliced.
        "pattern_matcher": not any("randperm" in str(node.target) for node in graph.graph.nodes),
    }
    return torch.compile(graph, fullgraph=True, dynamic=False, options=options)


def _laid_out(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Fused Adam reads a gradient in its parameter's order."""
    return (
        gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)
    )


def _failed(loss: Tensor, gradients: list[Tensor]) -> Tensor:
    size = torch.stack([loss.detach(), *torch._foreach_norm(gradients)]).sum()
    return (size - size != 0).float()


@contextmanager
def in_bfloat16(pair: Pair) -> Iterator[None]:
    """Run the guide's stacks of layers in bfloat16. Their heads, and so every KL, stay in float32."""
    stacks = [
        module for module in getattr(pair.guide, "modules", list)() if isinstance(module, nn.Sequential)
    ]

    def lowered(forward: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        def run(x: Tensor) -> Any:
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
