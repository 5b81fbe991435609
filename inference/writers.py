"""The quickest calls that do one of torch's operations on fixed memory.

A NumPy function costs a fifth of torch's to call. It takes the arrays that torch would not share out among
threads, and gives the same values up to rounding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
Call = Callable[[], Any]
SMALL = 32_768
"""The most entries that torch leaves to one thread."""
TYPES = (torch.float32, torch.float64, torch.int64, torch.bool)
ARITHMETIC: dict[Any, Any] = {
    aten.add: np.add,
    aten.sub: np.subtract,
    aten.mul: np.multiply,
    aten.div: np.divide,
    aten.neg: np.negative,
    aten.exp: np.exp,
    aten.log: np.log,
    aten.log1p: np.log1p,
    aten.sqrt: np.sqrt,
    aten.reciprocal: np.reciprocal,
}
TESTS: dict[Any, Any] = {
    aten.eq: np.equal,
    aten.ne: np.not_equal,
    aten.ge: np.greater_equal,
    aten.gt: np.greater,
    aten.le: np.less_equal,
    aten.lt: np.less,
    aten.isnan: np.isnan,
    aten.bitwise_and: np.bitwise_and,
    aten.bitwise_not: np.invert,
}


def writers(op: Any, args: Any, kwargs: Any, result: Any) -> list[Call]:
    """Return calls that leave ``op(*args, **kwargs)`` in ``result``, or with ``None`` just run it."""
    if result is None:
        return [partial(op, *args, **kwargs)]
    tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
    small = all(each.numel() <= SMALL and each.dtype in TYPES for each in tensors)
    found = _by_numpy(op.overloadpacket, args, kwargs, result) if small and isinstance(result, Tensor) else []
    return found or _by_torch(op, args, kwargs, result)


def _by_numpy(kind: Any, args: Any, kwargs: Any, result: Tensor) -> list[Call]:
    out = result.numpy()

    def arrays(values: Any, dtype: Any) -> list[np.ndarray]:
        return [each.numpy() if isinstance(each, Tensor) else np.array(each, dtype) for each in values]

    if kind in (aten._to_copy, aten.clone):
        return [partial(np.copyto, out, args[0].numpy(), "unsafe")]
    if kwargs:
        return []
    if kind in (aten.stack, aten.cat) and all(each.numel() for each in args[0]):
        axis = args[1] if len(args) > 1 else 0
        sizes = [each.shape[axis] for each in args[0]] if kind == aten.cat else None
        places = result.split(sizes, axis) if sizes else result.unbind(axis)
        return [partial(np.copyto, a.numpy(), b.numpy()) for a, b in zip(places, args[0], strict=True)]
    if kind in TESTS and all(_exact(each, args[0]) for each in args[1:]):
        return [partial(TESTS[kind], *arrays(args, args[0].numpy().dtype), out)]
    if not result.is_floating_point():
        return []
    if kind == aten.pow and isinstance(args[1], int | float) and args[1] == 2:
        kind, args = aten.mul, (args[0], args[0])
    elif kind == aten.rsub and len(args) == 2:
        kind, args = aten.sub, args[::-1]
    if kind in ARITHMETIC and len(given := arrays(args, out.dtype)) == ARITHMETIC[kind].nin:
        mixed = {"dtype": out.dtype} if any(each.dtype != out.dtype for each in given) else {}
        return [partial(ARITHMETIC[kind], *given, out, **mixed)]
    if kind == aten.sum and len(args) == 1:
        return [partial(np.add.reduce, args[0].numpy(), None, None, out)]
    return []


def _exact(value: Any, like: Tensor) -> bool:
    """Whether comparing with ``value`` needs no other type than that of ``like``."""
    return torch.result_type(like, value) == like.dtype == getattr(value, "dtype", like.dtype)


def _by_torch(op: Any, args: Any, kwargs: Any, result: Any) -> list[Call]:
    if op == aten._foreach_norm.Scalar and len(args) == 1 and not kwargs:
        return [call for each in zip(args[0], result, strict=True) for call in _norm(*each)]
    if isinstance(result, Tensor) and torch.Tag.nondeterministic_seeded not in op.tags:
        for twin in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
            *inputs, last = twin._schema.arguments
            alike = [(each.name, each.type) for each in inputs] == [
                (each.name, each.type) for each in op._schema.arguments
            ]
            if alike and last.is_out:
                return [partial(twin._op, *args, **kwargs, **{last.name: result})]

    def copied() -> None:
        for place, value in zip(places, _parts(op(*args, **kwargs)), strict=True):
            if place is not None:
                place.copy_(value)

    places = _parts(result)
    return [copied]


def _norm(values: Tensor, result: Tensor) -> list[Call]:
    if not values.is_contiguous() or values.dtype not in TYPES:
        return [partial(torch.linalg.vector_norm, values, out=result)]
    flat = values.view(-1)
    return [partial(torch.dot, flat, flat, out=result), partial(np.sqrt, result.numpy(), result.numpy())]


def _parts(result: Any) -> Any:
    return [result] if isinstance(result, Tensor) else result
