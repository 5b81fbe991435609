"""Replaying a recorded graph on the CPU as a flat list of calls, with no compiler.

On a small network the time goes to calling torch, and not to arithmetic. So every result gets its memory
once. A view then costs nothing at a replay, and nor does a constant, a repeat or a multiplication by 1.
What is left writes into its place, through NumPy where that is the quicker call.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from pyro_ib.inference.writers import Call, writers

aten = torch.ops.aten
NEUTRAL = {aten.mul: 1, aten.div: 1, aten.pow: 1, aten.add: 0, aten.sub: 0}
"""The second argument with which an operation changes nothing."""
OF_SHAPE_ALONE = {
    *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros),
}
EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


@dataclass
class _Operation:
    target: Any
    args: Any
    kwargs: Any
    result: Any
    """``None`` for one that works in place."""


class Tape:
    """Computes what ``graph`` does. Each call returns the same tensors, with new values.

    Building one runs the graph once, on ``example``.
    """

    def __init__(self, graph: GraphModule, example: list[Tensor]) -> None:
        self.inputs = [part.detach().clone() for part in example]
        with torch.no_grad():
            operations, self.outputs = _operations(graph, self.inputs)
            placed = _placement(operations, self.outputs)
            self.calls: list[Call] = [
                call for each in operations for call in writers(each.target, *placed(each))
            ]

    def __call__(self, *tensors: Tensor) -> list[Any]:
        with torch.inference_mode(), np.errstate(all="ignore"):
            for place, tensor in zip(self.inputs, tensors, strict=True):
                place.copy_(tensor)
            for call in self.calls:
                call()
        return self.outputs


def _operations(graph: GraphModule, inputs: list[Tensor]) -> tuple[list[_Operation], list[Any]]:
    """Run the graph, and return the operations that a replay must do again, and the outputs."""
    given, overwritten = iter(inputs), _overwritten(graph)
    values: dict[Node, Any] = {}
    constant: set[Node] = set()
    done: dict[Any, Any] = {}
    operations: list[_Operation] = []
    for node in graph.graph.nodes:
        target, (args, kwargs) = node.target, map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = next(given)
        elif node.op == "get_attr":
            values[node] = operator.attrgetter(target)(graph).detach()
        elif node.op == "output":
            # The caller may write into an output, which would spoil a constant for good.
            for each in constant.intersection(node.all_input_nodes):
                first, values[each] = values[each], values[each].clone()
                operations.append(_Operation(aten.clone.default, (first,), {}, values[each]))
            return operations, list(map_arg(node.args[0], values.__getitem__))
        else:
            values[node] = result = target(*args, **kwargs)
            kind, sources = getattr(target, "overloadpacket", None), node.all_input_nodes
            random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
            steady = not random and overwritten.isdisjoint([node, *sources])
            if node not in overwritten and not random and (kind in OF_SHAPE_ALONE or constant >= {*sources}):
                constant.add(node)
            elif kind and target._schema.is_mutable:
                operations.append(_Operation(target, args, kwargs, None))
            elif not kind or kind in EMPTY or _memories(result) <= _memories(args):
                pass
            elif steady and _changes_nothing(kind, args, kwargs, result):
                values[node] = args[0]
            elif steady and isinstance(result, Tensor) and (key := _key(target, args, kwargs)) in done:
                values[node] = done[key]
            else:
                operations.append(_Operation(target, args, kwargs, result))
                if steady and isinstance(result, Tensor):
                    done[key] = result
    raise AssertionError("a graph ends in its output")


def _overwritten(graph: GraphModule) -> set[Node]:
    """Return the nodes that share their memory with one that an operation writes into."""
    roots: dict[Node, Any] = {}
    written = set()
    for node in graph.graph.nodes:
        schema, sources = getattr(node.target, "_schema", None), node.all_input_nodes
        shares = node.target in (operator.getitem, aten._unsafe_view.default) or (
            schema and any(each.alias_info for each in schema.returns)
        )
        roots[node] = roots[sources[0]] if shares else node.target if node.op == "get_attr" else node
        if schema and (schema.is_mutable or "batch_norm" in schema.name):
            # Batch normalisation moves its running statistics without saying so.
            written |= {roots[each] for each in sources}
    return {node for node, root in roots.items() if root in written}


def _changes_nothing(kind: Any, args: Any, kwargs: Any, result: Any) -> bool:
    neutral = len(args) == 2 and isinstance(args[1], int | float) and args[1] == NEUTRAL.get(kind)
    return (
        neutral
        and not kwargs
        and isinstance(args[0], Tensor)
        and (args[0].dtype, args[0].stride()) == (result.dtype, result.stride())
    )


def _key(*call: Any) -> str:
    def named(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.data_ptr(), value.shape, value.stride(), value.dtype
        return value

    return repr(map_aggregate(call, named))


def _memories(value: Any) -> set[int]:
    tensors = [each for each in tree_leaves(value) if isinstance(each, Tensor) and each.numel()]
    return {each.untyped_storage().data_ptr() for each in tensors}


def _placement(operations: list[_Operation], outputs: list[Any]) -> Callable[[_Operation], Any]:
    """Let results that are not alive together share their memory, which keeps a step in the cache."""
    last = {
        memory: step
        for step, each in enumerate(operations)
        for memory in _memories((each.args, each.kwargs, each.result))
    }
    kept = _memories(outputs)
    homes: dict[int, torch.UntypedStorage] = {}
    free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
    for step, each in enumerate(operations):
        for made in tree_leaves(each.result):
            for memory in _memories(made) - kept - homes.keys():
                own = made.untyped_storage()
                homes[memory] = free[own.nbytes()].pop() if free[own.nbytes()] else own
        for memory in sorted(_memories((each.args, each.kwargs, each.result)) & homes.keys()):
            if last[memory] == step:
                free[homes[memory].nbytes()].append(homes[memory])

    def moved(value: Any) -> Any:
        if not isinstance(value, Tensor) or (home := homes.get(value.untyped_storage().data_ptr())) is None:
            return value
        return value.new_empty(0).set_(home, value.storage_offset(), value.shape, value.stride())

    return lambda each: map_aggregate((each.args, each.kwargs, each.result), moved)
