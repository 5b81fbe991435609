"""Rewrites of a recorded graph that keep its results, and spare it calls. On a table, calls are its cost."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

aten = torch.ops.aten
ALIASES = {aten.detach.default, aten.alias.default}
RESHAPES = {aten.expand.default, aten.view.default, aten._unsafe_view.default}
BY_ONE = {aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.pow.Tensor_Scalar}
"""With 1 as their second argument, these return their first."""
METHODS = {
    *(aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.pow, aten.abs, aten.exp, aten.log, aten.sqrt),
    *(
        aten.relu,
        aten.tanh,
        aten.sigmoid,
        aten.clamp,
        aten.hypot,
        aten.ge,
        aten.gt,
        aten.le,
        aten.lt,
        aten.eq,
    ),
    *(aten.mm, aten.addmm, aten.sum, aten.mean, aten.logsumexp, aten.gather, aten.scatter_add),
    *(aten.t, aten.expand, aten.view, aten.squeeze, aten.unsqueeze, aten.select, aten.split, aten.transpose),
}
"""Operators whose ``Tensor`` method takes the same arguments."""


def drop_needless(graph: GraphModule) -> None:
    """Remove the operations that return their input as it is, and those whose results nothing uses."""
    nodes = list(graph.graph.nodes)
    # Where something is written in place, a copy and its original may come to differ.
    copies_matter = any(_writes(node) and not _fills_new_tensor(node) for node in nodes)
    for node in nodes:
        if _is_same_view(node) or (_is_copy(node) and not copies_matter):
            node.replace_all_uses_with(_first(node))
        elif node.target == aten.t.default and _first(node).target == aten.t.default:
            node.replace_all_uses_with(_first(_first(node)))
    graph.graph.eliminate_dead_code()
    graph.recompile()


def call_methods(graph: GraphModule) -> None:
    """Write ``x.add(y)`` for ``aten.add(x, y)``, which takes twice as long to read its arguments."""
    for node in graph.graph.nodes:
        operator = getattr(node.target, "overloadpacket", None)
        if operator in METHODS and isinstance(node.args[0], Node):
            node.op, node.target = "call_method", operator.__name__
    graph.recompile()


def _first(node: Node) -> Node:
    return node.all_input_nodes[0]


def _value(node: Node) -> Tensor:
    return node.meta["val"]


def _is_same_view(node: Node) -> bool:
    if node.target in RESHAPES:
        return "val" in _first(node).meta and _value(node).shape == _value(_first(node)).shape
    return node.target in ALIASES


def _is_copy(node: Node) -> bool:
    if node.target not in BY_ONE or node.kwargs or node.args[1] != 1 or "val" not in _first(node).meta:
        return False
    returned = any(user.op == "output" for user in node.users)
    return not returned and _value(node).dtype == _value(_first(node)).dtype


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _fills_new_tensor(node: Node) -> bool:
    """Noise is drawn into an empty tensor."""
    return _first(node).target in (aten.empty.memory_format, aten.empty_like.default)
