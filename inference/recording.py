"""Recording a function of tensors as a graph of tensor operations, with no Pyro or other Python left in it.

Weights, buffers and β are held by reference, so a replay reads them afresh. Anything that Python read off
a tensor would be frozen into the graph, and is refused.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from pyro_ib.inference.capture import captured
from pyro_ib.inference.tape import Tape
from pyro_ib.utils.inputs import mapped
from pyro_ib.utils.rng import seeded

aten = torch.ops.aten
READS_VALUES = {
    *(Tensor.item, Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__),
    *(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__),
}
MOST_ENTRIES = 10**8
"""Laying out a tape holds all of a step's results at once. A larger step would gain nothing."""


def replayer(function: Callable[..., Any], example: list[Tensor], owner: nn.Module) -> Callable[..., Any]:
    """Return a quick stand-in for ``function``.

    It takes tensors like ``example``, and may return the same tensors at each call, with new values.
    """
    graph = recorded(function, example, owner)
    whole = torch.no_grad()(graph.forward)
    if _device(owner).type == "cuda":
        with rehearsal(owner):
            return captured(whole, example, _device(owner))
    sizes = [value.numel() for node in graph.graph.nodes if isinstance(value := node.meta.get("val"), Tensor)]
    return (
        _device(owner).type == "cpu" and sum(sizes) <= MOST_ENTRIES and _taped(graph, example, owner)
    ) or whole


def _taped(graph: GraphModule, example: list[Tensor], owner: nn.Module) -> Tape | None:
    """A user's model may hold any of torch's operations, so the tape must first agree with its graph."""
    try:
        with rehearsal(owner):
            tape = Tape(graph, example)
        results = []
        for run in (tape, graph.forward):
            with rehearsal(owner), torch.no_grad():
                results.append(
                    [each for each in run(*mapped(torch.clone, tuple(example))) if each is not None]
                )
    except (RuntimeError, TypeError, ValueError):
        return None
    size = max(each.double().norm().item() for each in results[1])
    close = (
        (a.double() - b.double()).norm() <= 1e-3 * b.double().norm() + 1e-7 * size
        for a, b in zip(*results, strict=True)
    )
    return tape if all(close) else None


def recorded(function: Callable[..., Any], example: list[Tensor], owner: nn.Module) -> GraphModule:
    """Return the operations that ``function`` does on tensors like ``example``.

    Raises:
        ValueError: If they depend on a tensor's values.
    """
    with rehearsal(owner), _unchecked(), _Blind():
        graph = make_fx(function)(*example)
    for node in list(graph.graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    # Looked for now, since Python may have read no more than such a result's length.
    if not _fixed_shapes(graph):
        raise _refusal("a tensor's values decide a shape, as in x[mask]")
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def _fixed_shapes(graph: GraphModule) -> bool:
    """Whether no result's shape depends on values, as that of ``x[mask]`` or ``x.unique()`` does."""

    def varies(node: Node) -> bool:
        if node.target == aten.index.Tensor:
            masks = (torch.bool, torch.uint8)
            return any(each.meta["val"].dtype in masks for each in node.all_input_nodes[1:])
        return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())

    return not any(map(varies, graph.graph.nodes))


@contextmanager
def rehearsal(owner: nn.Module) -> Iterator[None]:
    """Run a step that does not count: the random stream, and any tensor that it writes into, are put back."""
    held = [(each, each.detach().clone()) for each in (*owner.parameters(), *owner.buffers())]
    try:
        with seeded(_device(owner), 0):
            yield
    finally:
        for tensor, before in held:
            tensor.detach().copy_(before)


def _device(owner: nn.Module) -> torch.device:
    return next(itertools.chain(owner.parameters(), owner.buffers())).device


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


def _refusal(cause: str) -> ValueError:
    return ValueError(f"the step cannot be recorded, since {cause}; leave out replay=True and compile=True")


class _Blind(TorchFunctionMode):
    """Keeps values from Python, by the ways that ``make_fx`` does not see."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in READS_VALUES:
            raise _refusal(f"it reads a tensor's values with {function.__name__}")
        return function(*args, **kwargs or {})


class _UncheckedOneHot(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.one_hot and args:
            classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if classes > 0:
                return (args[0][..., None] == torch.arange(classes, device=args[0].device)).long()
        return function(*args, **kwargs)
