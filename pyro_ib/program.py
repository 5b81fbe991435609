"""The base class of models and guides: modules that stock ``SVI`` trains without the global store.

``SVI.step`` learns which tensors to update from the ``param`` messages it overhears. A program
sends one for each of its parameters and stores nothing, so instances never share state.
"""

import weakref
from functools import cache
from typing import Any

import pyro
from pyro.poutine.runtime import _PYRO_STACK, effectful
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor, nn
from torch.distributions import constraints
from torch.utils.weak import WeakIdKeyDictionary


class Program(nn.Module):
    """A module whose ``forward`` holds Pyro sample sites."""

    role = "program"
    """The prefix of the parameters' names, as an optimiser's callbacks and saved state see them."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        listeners = [
            handler.trace
            for handler in _PYRO_STACK
            if isinstance(handler, TraceMessenger) and getattr(handler, "wants_parameters", True)
        ]
        if listeners:
            self._announce(listeners)
        return super().__call__(*args, **kwargs)

    def _announce(self, traces: list[Any]) -> None:
        names = _optimiser_names()
        for name, parameter in self.named_parameters(self.role):
            if not parameter.requires_grad:
                continue
            # A trace keeps one node a name, so a namesake in the same step would go untrained.
            while any(name in trace and trace.nodes[name]["args"][0] is not parameter for trace in traces):
                name += "'"
            names[parameter] = name
            _send(parameter, name=name, constraint=constraints.real)


@effectful(type="param")
def _send(parameter: Tensor, constraint: constraints.Constraint) -> Tensor:
    # The weak reference goes on a view: on the parameter it would follow a copy to the original.
    view = parameter.view_as(parameter)
    view.unconstrained = weakref.ref(parameter)  # type: ignore[attr-defined]
    return view


@cache
def _optimiser_names() -> WeakIdKeyDictionary:
    """Return the table in which Pyro's store looks up the name of a tensor that it does not hold.

    ``PyroOptim`` asks the store for names when it saves its state or sets per-name options. With
    no answer it would file every parameter under ``None`` and silently keep the last.
    """
    names = WeakIdKeyDictionary()
    store = pyro.get_param_store()
    stored_name = store.param_name
    store.param_name = lambda parameter: stored_name(parameter) or names.get(parameter)
    return names
