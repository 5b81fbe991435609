"""The base class of models and guides: modules that stock ``SVI`` trains without the global store.

``SVI.step`` learns which tensors to update from the ``param`` messages it overhears. A program
sends one for each of its parameters and stores nothing, so instances never share state.
"""

import traceback
import weakref
from functools import cache
from typing import Any

import pyro
import torch
from pyro.poutine.runtime import _PYRO_STACK, effectful
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor, nn
from torch.distributions import constraints
from torch.utils.weak import WeakIdKeyDictionary

GLIMPSE = 16
"""How many entries of each parameter are compared, to tell whether it has moved."""


class Program(nn.Module):
    """A base class for models and guides that have weights.

    Subclass it as you would ``nn.Module``, and put your ``pyro.sample`` statements in ``forward``. Stock
    ``SVI`` then trains its parameters with no call of ``pyro.module``. They stay out of Pyro's global
    parameter store, so two instances never share weights. The constructor takes no argument.

    Example:
        >>> import pyro
        >>> import pyro.distributions as dist
        >>> import torch
        >>> import pyro_ib as ib
        >>> class Mean(ib.Program):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.loc = torch.nn.Parameter(torch.zeros(()))
        ...
        ...     def forward(self, y):
        ...         with pyro.plate("rows", len(y)):
        ...             pyro.sample("y", dist.Normal(self.loc, 1.0), obs=y)
        >>> model, optimiser = Mean(), pyro.optim.SGD({"lr": 0.25})
        >>> svi = pyro.infer.SVI(model, lambda y: None, optimiser, pyro.infer.Trace_ELBO())
        >>> losses = [svi.step(torch.tensor([2.0, 4.0])) for _ in range(20)]
        >>> round(model.loc.item(), 3)
        3.0
    """

    role = "program"
    """The prefix of the parameters' names, as an optimiser's callbacks and saved state see them."""
    _trained = False
    _before_training: list[Tensor] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._trained and self._before_training is None and torch.is_grad_enabled():
            self._before_training = self._glimpse()
        announce(self.role, self)
        return super().__call__(*args, **kwargs)

    @property
    def trained(self) -> bool:
        """Whether its weights have moved since it first ran with gradients, or were loaded as trained."""
        if self._trained or self._before_training is None:
            return self._trained
        pairs = zip(self._before_training, self._glimpse(), strict=False)
        return not all(before.to(now).equal(now) for before, now in pairs)

    @trained.setter
    def trained(self, trained: bool) -> None:
        self._trained, self._before_training = trained, None

    def _glimpse(self) -> list[Tensor]:
        built = (each for each in self.parameters() if not nn.parameter.is_lazy(each))
        return [each.detach().flatten()[:GLIMPSE].clone() for each in built]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the weights. Their metadata says whether they are trained."""
        state = super().state_dict(*args, **kwargs)
        if hasattr(state, "_metadata"):
            state._metadata[kwargs.get("prefix", "")[:-1]]["trained"] = self.trained
        return state

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if any(name.startswith(prefix) for name in state):
            self.trained = metadata.get("trained", True)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def announce(role: str, module: nn.Module, *_: Any) -> None:
    """Tell every trace that listens about a module's parameters."""
    listeners = [
        h for h in _PYRO_STACK if isinstance(h, TraceMessenger) and getattr(h, "wants_parameters", True)
    ]
    if not listeners:
        return
    if _under_jit():
        raise ValueError(
            "JitTrace_ELBO and Pyro's other JIT losses find parameters in the global store, which a pair "
            "does not use; take Trace_ELBO or BetaELBO, and for speed fit(compile=True)"
        )
    names, traces = _optimiser_names(), [listener.trace for listener in listeners]
    for name, parameter in module.named_parameters(role):
        if not parameter.requires_grad:
            continue
        # A trace keeps one node a name, so a namesake in the same step would go untrained.
        while any(name in trace and trace.nodes[name]["args"][0] is not parameter for trace in traces):
            name += "'"
        names[parameter] = name
        _send(parameter, name=name, constraint=constraints.real)


def _under_jit() -> bool:
    blocked = any(type(handler).__name__ == "BlockMessenger" for handler in _PYRO_STACK)
    return blocked and any(f.f_globals["__name__"] == "pyro.ops.jit" for f, _ in traceback.walk_stack(None))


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
