"""Recording a function of tensors as a graph of tensor operations, with no Pyro or other Python left in it.

Weights, buffers and β are held by reference, so a replay reads them afresh. Anything that Python read off
a tensor would be frozen into the graph, and is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from pyro_ib.core.pair import Pair
from pyro_ib.inference.simplify import drop_needless
from pyro_ib.utils.rng import rewound, stream_state

Flat = list[Any]
"""Tensors, with ``None`` in the place of a gradient that does not exist."""
aten = torch.ops.aten
READS_VALUES = {
    *(Tensor.item, Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__),
    *(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__),
}
TAKES_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
"""Given a list of tensors, these read the values too."""
TOLERANCE = 1e-3
"""A GPU adds in any order, so a replay may differ from its step by this share of the largest entry."""


class Recording:
    """Runs ``function`` on ``example``, once and for real, and keeps its operations in ``graph``.

    Raises:
        ValueError: If the operations depend on a tensor's values.
    """

    def __init__(self, function: Callable[..., Flat], example: list[Tensor], pair: Pair) -> None:
        self.example = example
        self.pair = pair
        self.results: Flat = []
        self.stream_before = stream_state(pair.device)
        self.tensors_before = _copies(_not_learning(pair))

        def keeping_results(*tensors: Tensor) -> Flat:
            self.results = function(*tensors)
            return self.results

        with _without_support_checks(), _WithoutValues():
            self.graph: GraphModule = make_fx(keeping_results)(*example)
        # Looked for before dead code goes, since Python may have read no more than such a result's length.
        if any(map(_shape_depends_on_values, self.graph.graph.nodes)):
            raise _refusal("a tensor's values decide a shape, as in x[mask]")
        drop_needless(self.graph)

    def require_faithful(self) -> None:
        """Raise unless the graph, from the state in which the step began, gives what the step gave."""
        with self.leaving_no_trace(), rewound(self.pair.device, self.stream_before):
            _put_back(self.tensors_before)
            replayed = self.graph.forward(*self.example)
        for found, expected in zip(replayed, self.results, strict=True):
            if expected is not None and expected.numel() and expected.isfinite().all():
                error = (found - expected).abs().max()
                if not error <= TOLERANCE * expected.abs().max() + torch.finfo(expected.dtype).eps:
                    raise _refusal(
                        "its replay gives other results, as when it resets the random stream (like "
                        "torch.utils.checkpoint) or changes a tensor that is no buffer"
                    )

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Let the graph run without effect: the random stream, and what it writes into, are put back."""
        held = [*self.graph.buffers(), *(each for each in self.graph.parameters() if not each.requires_grad)]
        before = _copies([*held, *_not_learning(self.pair)])
        try:
            with torch.no_grad(), rewound(self.pair.device, stream_state(self.pair.device)):
                yield
        finally:
            _put_back(before)


def _not_learning(module: nn.Module) -> list[Tensor]:
    return [*module.buffers(), *(each for each in module.parameters() if not each.requires_grad)]


def _copies(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """An expanded or sparse tensor is not written into, so it needs no copy."""
    writable = (each for each in tensors if each.layout == torch.strided and 0 not in each.stride())
    return [(tensor, tensor.detach().clone()) for tensor in writable]


def _put_back(copies: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, before in copies:
        tensor.detach().copy_(before)


def _shape_depends_on_values(node: Node) -> bool:
    if node.target == aten.index.Tensor:
        indices = node.all_input_nodes[1:]
        return any(index.meta["val"].dtype in (torch.bool, torch.uint8) for index in indices)
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


def _refusal(cause: str) -> ValueError:
    return ValueError(f"the step cannot be recorded, since {cause}; leave out replay=True and compile=True")


@contextmanager
def _without_support_checks() -> Iterator[None]:
    """A distribution that was expanded before the fit, as in a ``PyroSample``, ignores Pyro's switch."""
    check = Distribution._validate_sample
    Distribution._validate_sample = lambda self, value: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        Distribution._validate_sample = check  # type: ignore[method-assign]


def _holds_tensor(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, Tensor) or _holds_tensor(item) for item in value
    )


class _WithoutValues(TorchFunctionMode):
    """Keeps a tensor's values from Python, by the ways that ``make_fx`` does not see."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in READS_VALUES or (function in TAKES_LISTS and any(map(_holds_tensor, args))):
            raise _refusal(f"it reads a tensor's values with {function.__name__}")
        if function is torch.tensor and args and isinstance(args[0], int | float):
            return torch.full((), *args, **kwargs)  # As in Normal(h, 1.0). It needs no copy from the host.
        if function is torch.tensor and args and isinstance(args[0], tuple) and not args[0]:
            return torch.empty(0, **kwargs)  # Nor does this, by which a plate asks for the default device.
        if function is nn.functional.one_hot and args:
            classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if classes > 0:  # On the CPU, torch's own reads the values, to check their range.
                return (args[0][..., None] == torch.arange(classes, device=args[0].device)).long()
        return function(*args, **kwargs)
