"""``Pair``: a model and its guide, which is all that the rest of the library asks of a method."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from numbers import Number
from typing import Any, Self

import pyro
import torch
from pyro.distributions import TorchDistribution
from pyro.infer.autoguide import AutoGuide
from pyro.nn import PyroModule
from torch import Tensor, nn

from pyro_ib import checks
from pyro_ib.buildable import Buildable
from pyro_ib.information.bounds import Bounds
from pyro_ib.inputs import Inputs, blanks, mapped, moved, rows_in, select
from pyro_ib.program import Program, announce
from pyro_ib.recipe import Recipe
from pyro_ib.rng import seeded
from pyro_ib.tracing.draws import Draws, Pass, Variable
from pyro_ib.tracing.measuring import Measured
from pyro_ib.tracing.sites import Site, traced
from pyro_ib.tracing.structure import Structure, broadcasts, read_structure


class NoSiteError(ValueError):
    """A pair lacks the code or the target that a call is about."""


class Pair(Buildable):
    """Any Pyro model and guide, as a bottleneck that every call of the library takes.

    Sites in the plate of the data's rows belong to each row, and latent sites outside it are global. In the
    calls below, ``x`` is the first argument of the model and the guide, or a tuple of their first few.

    Args:
        model: A ``Program``, an ``nn.Module`` or a ``PyroModule``, or a function with no parameters.
        guide: The same, or an ``AutoGuide``. It takes the model's arguments.
        recipe: The defaults for ``fit``.
        max_rate: A budget in nats per row. ``fit`` then finds the β that holds the rate to it.
        code: The site that ``encode`` and ``posterior`` return; by default the guide's last for each row.
        target: The site that ``predict`` and ``bounds`` are about; by default the model's last observed one.

    Attributes:
        beta: Each rate's β in the epoch that ``fit`` kept; empty before a fit.
    """

    model: Any
    guide: Any
    item = "row"
    """What a place in the rows' plate is called, in units and in ArviZ."""

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        recipe: Recipe | None = None,
        *,
        max_rate: float | None = None,
        code: str | None = None,
        target: str | None = None,
    ) -> None:
        super().__init__(locals())
        for role, part in (("guide", guide), ("model", model)):
            if not callable(part) or isinstance(part, type):
                raise TypeError(f"the {role} must be an instance of a module, or a function, not {part!r}")
            setattr(self, role, part)
            if isinstance(part, Program):
                part._role = role
            elif isinstance(part, nn.Module) and not isinstance(part, PyroModule):
                part.register_forward_pre_hook(partial(announce, role))
        if not isinstance(recipe, Recipe | None):
            raise TypeError(f"recipe must be an ib.Recipe, not {type(recipe).__name__}")
        self.recipe, self.code, self.target = recipe or Recipe(), code, target
        self.max_rate = None if max_rate is None else checks.number("max_rate", max_rate, positive=True)
        self.beta: dict[str, float] = {}
        self._fitted = False
        self._outline: Any = None
        """The shapes of the rows that it was fitted to."""
        self._first_weights: dict[str, list[Tensor]] = {}
        self._layouts: dict[Any, Any] = {}

    def prepare(self, data: Any) -> Inputs:
        """Check a user's data, and return it as the arguments of the model and the guide.

        Arrays become tensors. Fractions take the pair's dtype, and integers stay integers. A dict whose keys
        are the model's arguments is spread over them; any other is one argument.
        """
        if isinstance(data, Mapping):
            names = list(inspect.signature(getattr(self.model, "forward", self.model)).parameters)
            data = (
                tuple(data[name] for name in names[: len(data)]) if {*names[: len(data)]} == {*data} else data
            )
        parts = () if data is None else tuple(data) if isinstance(data, tuple | list) else (data,)
        inputs = tuple(checks.argument(f"array {n}", part, self._dtype) for n, part in enumerate(parts, 1))
        return checks.equal_rows(inputs)

    def labelled(self, *inputs: Any) -> Tensor | int:
        """Count the items that the distortion is a mean over."""
        if not self._structure(inputs).counts:
            return rows_in(inputs) or 1
        with self._evaluating():
            sites = traced(self.model, self.guide, *inputs)[0].values()
        return sum(site["infer"].get("per", 0) for site in sites if site["is_observed"])

    def predict(self, x: Any, draws: int = 64, *, seed: int = 0) -> Tensor:
        """Return probabilities [rows, classes], or predictive means, averaged over draws of the latents."""
        return self._averaged(lambda run: run.expected("", _present(run.target, "target")), x, draws, seed)

    def encode(self, x: Any) -> Tensor:
        """Return the code's posterior means, [rows, latent]. Without a closed form, draws estimate them."""
        return self._averaged(lambda run: run.expected("", _present(run.code, "code")), x, 256, 0)

    def posterior(self, x: Any) -> TorchDistribution:
        """Return q(z | x) with batch shape [rows], given one draw of whatever the guide draws before it."""
        inputs = self._completed(self._given(x))[0]
        with self._evaluating():
            return _present(Draws.once(self, inputs).code, "code")["fn"]

    def bounds(
        self, x: Any, y: Any = None, draws: int = 64, *, entropy: float | None = None, seed: int = 0
    ) -> Bounds:
        """Return an upper bound on what the code keeps of ``x`` and, given ``y``, a lower bound on I(Z;Y).

        They hold for new data only if these rows were not trained on. Global latents are not counted.

        Args:
            entropy: H(Y) in nats, if you know it. Without it, a Gaussian likelihood gives an estimate,
                which is a lower bound only when Y is Gaussian.
        """
        return Measured(self, self._given(x, y), checks.count("draws", draws), seed).bounds(entropy)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Copying an AutoGuide makes it, and its copy, forget their model.
        automatic = [(m, m._model, m.master) for m in self.modules() if isinstance(m, AutoGuide)]
        twin = memo[id(self)] = type(self).__new__(type(self))
        try:
            twin.__setstate__(copy.deepcopy(self.__dict__, memo))
        finally:
            for guide, model, master in automatic:
                guide._model, guide.master = model, master
        for guide, model, _ in automatic:
            memo[id(guide)]._model = copy.deepcopy(model, memo)
        return twin

    def _given(self, x: Any, y: Any = None) -> Inputs:
        several = isinstance(x, tuple) and bool(x) and not isinstance(x[0], tuple | list | Number)
        return self._checked((*(x if several else (x,)), *(() if y is None else (y,))))

    def _checked(self, data: Any) -> Inputs:
        """Return ``prepare(data)``, whose checks run whether or not Pyro's validation is on."""
        with pyro.validation_enabled(True):
            return self.prepare(data)

    def _averaged(self, read: Callable[[Pass], Variable], x: Any, draws: int, seed: int) -> Tensor:
        def mean(inputs: Inputs) -> Tensor:
            return Draws(self, inputs, checks.count("draws", draws), seed, shared=True, blind=True).mean(read)

        inputs, *others = self._completed(self._given(x))
        few = slice(8)
        if others and not mean(select(inputs, few)).allclose(mean(select(others[0], few)), equal_nan=True):
            raise ValueError("the result depends on an argument that was left out; give x as a tuple with it")
        return mean(inputs)

    def _completed(self, inputs: Inputs) -> list[Inputs]:
        """Return the inputs if they run. A model that needs its targets gets two sets of blanks."""
        try:
            self._structure(inputs)
        except Exception as error:
            given = 1 + max((place for place, part in enumerate(inputs) if part is not None), default=-1)
            if len(self._outline or ()) <= given:
                raise error from None
            filled = (blanks(self._outline[given:], rows_in(inputs), fill) for fill in (0, 1))
            return [self._checked((*inputs[:given], *rest)) for rest in filled]
        return [inputs]

    def _structure(self, inputs: Inputs) -> Structure:
        key = repr(mapped(type, inputs))
        if key not in self._layouts or self._layouts[key].tied:
            with self._evaluating():
                self._layouts[key] = read_structure(self, inputs)
        return self._layouts[key]

    @property
    def _tied(self) -> bool:
        """Whether a run so far has shown that the rows cannot be cut."""
        return any(getattr(each, "tied", None) for each in self._layouts.values())

    def _broadcasts(self, inputs: Inputs) -> bool:
        key = repr(mapped(type, inputs)), "broadcasts"
        if key not in self._layouts:
            with self._evaluating():
                self._layouts[key] = broadcasts(self, inputs, self._structure(inputs))
        return self._layouts[key]

    def _moved(self, inputs: Inputs) -> Inputs:
        return moved(inputs, self._device)

    @property
    def _like(self) -> Tensor:
        floats = (
            each for each in itertools.chain(self.parameters(), self.buffers()) if each.is_floating_point()
        )
        return next(floats, torch.empty(0))

    @property
    def _device(self) -> torch.device:
        return self._like.device

    @property
    def _dtype(self) -> torch.dtype:
        return self._like.dtype

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Run without Pyro's checks of values, and keep ``PyroModule``s out of the global store."""
        contexts = [each._pyro_context for each in self.modules() if isinstance(each, PyroModule)]
        for context in contexts:
            vars(context).setdefault("param_state", {"params": {}, "constraints": {}})
        local = pyro.settings.context(module_local_params=True) if contexts else nullcontext()
        with pyro.validation_enabled(False), local:
            yield

    @contextmanager
    def _evaluating(self, seed: int = 0) -> Iterator[None]:
        """Run with no dropout or gradients, on a random stream of its own."""
        stream = seeded(self._device, checks.count("seed", seed, least=0))
        with evaluated(self), torch.no_grad(), self._running(), stream:
            yield

    @property
    def _trained(self) -> bool:
        return self._fitted or any(getattr(part, "_trained", False) for part in (self.model, self.guide))

    def _mark(self, trained: bool) -> None:
        self._fitted = trained
        for part in (self.model, self.guide):
            if isinstance(part, Program):
                part._trained = trained

    @classmethod
    def _restored(cls, **arguments: Any) -> "Pair":
        """Build the pair that a saved model describes, which an earlier release may have written."""
        return cls(**arguments)

    def _resuming(self, described: Mapping[str, Any]) -> None:
        """Get ready for a checkpoint of the pair described, which an earlier release may have written."""

    def _users_modules(self) -> list[nn.Module]:
        return [value for value in self._arguments.values() if isinstance(value, nn.Module)]

    def _built_from(self, arguments: Mapping[str, Any], **resolved: Any) -> None:
        """Record a method's own arguments for ``save``, and let the first ``fit`` draw its layers afresh."""
        self._record({**arguments, **resolved})
        users = {layer for module in self._users_modules() for layer in module.modules()}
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


def require_pair(pair: Any) -> None:
    """Raise unless ``pair`` is a ``Pair``."""
    if not isinstance(pair, Pair):
        raise TypeError(
            f"expected a pair such as ib.VIB(...) or ib.Pair(model, guide), not {type(pair).__name__}"
        )


def _present(site: Site | None, role: str) -> Site:
    if site is None:
        raise NoSiteError(f"this pair has no {role}: none of its sites in the rows' plate could be one")
    return site
