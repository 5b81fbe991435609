"""Whether a pair's Python would do the same at every step, so that a recording may stand in for it.

``Reach`` walks all that a user's code can name: attributes, closures, globals, and the functions among
those. If it meets only values that it can compare, then comparing them before and after a step shows a side
effect, such as a counter, and comparing them between epochs shows what a callback changed. Anything else,
such as a NumPy generator, a clock or a file, makes the pair opaque.
"""

import builtins
import dis
from collections.abc import Iterator
from functools import lru_cache, partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

KNOWN = ("torch", "pyro", "pyro_ib", "math", "operator", "_operator", "typing", "abc", "contextlib")
"""Packages whose code draws its noise from torch, and keeps no count of its calls."""
EFFECTS = {
    *("print", "open", "input", "next", "eval", "exec", "globals", "vars", "id", "breakpoint"),
    *("getattr", "setattr", "manual_seed", "set_rng_seed", "seed", "Generator", "save", "load"),
    *("set_rng_state", "fork_rng", "register_hook", "retain_grad", "grad", "data", "get_param_store"),
}
"""Names with which code acts, or reads, outside the tensor operations of its step."""
PLAIN = (str, int, float, type(None), Number, bytes, slice, range, np.ufunc, torch.dtype, torch.device)
METHODS = (FunctionType, property, staticmethod, classmethod)
MOST_MARKS = 100_000
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
HELD = ("_parameters", "_buffers", "_modules")
PASSED_OVER = {"plates", "prototype_trace", "_pyro_context", *vars(nn.Module())} - {"training", *HELD}
"""The book-keeping of torch's modules, and of Pyro's."""


class Reach:
    """Marks that change with anything that a recording of the pair's step would hold fixed."""

    def __init__(self, pair: Any) -> None:
        self.names = {"forward", "__call__", "__getattr__", "__getitem__", "backward"}
        self.names |= {"against_rival", "rival_loss", "marginal"}
        self.pair, self.opaque, known = pair, False, 0
        self.state = {id(each) for each in (*pair.parameters(), *pair.buffers())}
        # Which methods can run depends on the names in those found so far.
        while known < len(self.names):
            known, self.seen, self.marks = len(self.names), {}, []  # type: ignore[var-annotated]
            whole = tuple(vars(pair)[name] for name in HELD) if _known(type(pair).__module__) else pair
            try:
                self._visit((whole, pair.model, pair.guide))
            except RecursionError:
                self.opaque = True

    def _visit(self, value: Any) -> None:
        if len(self.marks) > MOST_MARKS:
            raise RecursionError("there is too much to compare at every epoch")
        if isinstance(value, PLAIN):
            self.marks.append(repr(value))
        elif isinstance(value, Tensor):
            # Weights and buffers are read afresh. Writing into any other tensor is a side effect.
            version = id(value) in self.state or value.is_inference() or value._version
            place = value.is_meta or value.layout != torch.strided or value.data_ptr()
            self.marks.append((id(value), value.requires_grad, place, version))
            self.opaque |= bool(value._backward_hooks) or value.layout != torch.strided
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            self.marks.append(type(value))
            for part in self._parts(value):
                self._visit(part)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, dict):
            yield from (part for item in value.items() for part in item)
        elif isinstance(value, list | tuple | set | frozenset):
            yield from value
        elif isinstance(value, SimpleNamespace):
            yield vars(value)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, ModuleType):
            space = {name: part for name, part in vars(value).items() if name != "__getattr__"}
            yield from () if _known(value.__name__) else self._named(space)
        elif isinstance(value, type):
            own = [each for each in value.__mro__ if not _known(each.__module__) and each is not object]
            yield from (part for each in own for part in self._named(vars(each)))
            if not issubclass(value, nn.Module):  # Pyro may call any method of a law or a transform.
                yield from (part for each in own for part in vars(each).values() if isinstance(part, METHODS))
            self.opaque |= any(not each.__flags__ & 1 << 9 for each in own)  # Written in C.
        elif isinstance(value, nn.Module):
            yield from self._of_module(value)
        elif isinstance(value, Messenger):
            yield vars(value)
        elif not _known(getattr(value, "__module__", None) or ""):
            self.opaque |= not hasattr(value, "__dict__")
            yield from (type(value), getattr(value, "__dict__", None))
        elif isinstance(value, torch.distributions.Distribution):
            self.marks.append(id(value))
        else:  # Such as a handler around a function of the user's.
            self.opaque |= isinstance(value, torch.Generator | torch.utils.data.DataLoader)
            yield from (each for each in getattr(value, "__dict__", {}).values() if callable(each))

    def _of_module(self, module: nn.Module) -> Iterator[Any]:
        own = vars(module)
        hooks = [hook for name in HOOKS for hook in own[name].values()]
        self.opaque |= not all(_known(getattr(hook, "func", hook).__module__ or "") for hook in hooks)
        yield from (type(module), len(hooks))
        if module is self.pair:  # What fit keeps on a pair, such as its β, is no part of a step.
            yield from (*(own[name] for name in HELD), *self._named(own))
        else:
            yield from (part for name, part in own.items() if name not in PASSED_OVER)

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        self.marks.append(function.__code__)
        cells = [cell.cell_contents for cell in function.__closure__ or () if _filled(cell)]
        if _known(function.__globals__.get("__name__", "")):  # It may wrap one of the user's.
            yield from (each for each in cells if callable(each))
            return
        yield from (*cells, function.__defaults__, function.__kwdefaults__, vars(function))
        for step in _instructions(function.__code__):
            if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                found = function.__globals__.get(step.argval)
                self.opaque |= step.argval in EFFECTS and callable(
                    found if found is not None else vars(builtins).get(step.argval)
                )
                yield found
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "LOAD_SUPER_ATTR"):
                self.opaque |= step.argval in EFFECTS
                self.names.add(step.argval)
            self.opaque |= step.opname == "IMPORT_NAME"

    def _named(self, space: Any) -> list[Any]:
        return [part for name, part in space.items() if name in self.names]


def _known(module: str) -> bool:
    return module.partition(".")[0] in KNOWN


def _filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


@lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Return those that name something, in the code and in the functions that it defines."""
    inner = [step for each in code.co_consts if isinstance(each, CodeType) for step in _instructions(each)]
    return [step for step in dis.get_instructions(code) if step.opcode in dis.hasname] + inner
