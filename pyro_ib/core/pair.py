"""``Pair``: a model and its guide, which is all that the rest of the library asks of a method."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import pyro
from pyro.distributions import TorchDistribution, TransformedDistribution
from pyro.infer.autoguide import AutoGuide
from torch import Tensor
from torch.distributions import Categorical, biject_to

from pyro_ib.core.draws import Draws
from pyro_ib.core.halves import evaluated as evaluated
from pyro_ib.core.measuring import NO_RATE, Measured
from pyro_ib.core.passes import Pass, Variable
from pyro_ib.core.recipe import Recipe
from pyro_ib.core.remembering import Remembering
from pyro_ib.core.sites import Site, base, traced
from pyro_ib.core.structure import Structure, broadcasts, read_structure, unbuilt
from pyro_ib.information.bounds import Bounds
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, blanks, leaves, mapped, outline, rows_in, select
from pyro_ib.utils.screening import aligned


class NoSiteError(ValueError):
    """A pair lacks the code or the target that a call is about."""


class Pair(Remembering):
    """Your own Pyro model and guide, wrapped so that they can be trained and studied as a bottleneck.

    A bottleneck squeezes each input into a random *code* that keeps what predicts a target and little else.
    The guide is the encoder, which draws the code given the input. The model holds the code's prior and
    observes the target. Training minimises the *distortion*, which is the target's negative log-likelihood,
    plus β times the *rate*, which is the KL of the code from its prior. At β = 1 that is the usual negative
    ELBO. Every built-in method is a ``Pair`` too.

    The pair learns the model's structure from its traces. Sites in the plate of the data's rows belong to
    each row, and latent sites outside it are global. In the methods below, ``x`` is the first argument of the
    model and the guide, or a tuple of their first few, which is ``()`` if they take none.

    Args:
        model: The Pyro model. It may be a ``Program``, an ``nn.Module`` or a ``PyroModule``, a method of one
            of those, or a function that has no weights to train.
        guide: The Pyro guide, in any of the same forms or as an ``AutoGuide``. It takes the model's
            arguments.
        recipe: A ``Recipe`` with the defaults for ``fit``; by default ``Recipe()``.
        max_rate: A budget for the rate, in nats per row. ``fit`` then finds the β that holds the rate to it.
        code: The name of the site that ``encode`` and ``posterior`` return; by default the guide's last site
            in the rows' plate.
        target: The name of the site that ``predict`` and ``bounds`` are about; by default the model's last
            observed site.

    Attributes:
        beta: Each rate's β in the epoch that ``fit`` kept, by the rate's name. It is empty before a fit.

    Example:
        >>> import pyro
        >>> import pyro.distributions as dist
        >>> import torch
        >>> import pyro_ib as ib
        >>> class Model(ib.Program):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.decoder = torch.nn.Linear(2, 2)
        ...
        ...     def forward(self, x, y=None):
        ...         with pyro.plate("rows", len(x)):
        ...             z = pyro.sample("z", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
        ...             pyro.sample("y", dist.Categorical(logits=self.decoder(z)), obs=y)
        >>> class Guide(ib.Program):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.encoder = torch.nn.Linear(5, 4)
        ...
        ...     def forward(self, x, y=None):
        ...         mean, log_deviation = self.encoder(x).chunk(2, -1)
        ...         with pyro.plate("rows", len(x)):
        ...             pyro.sample("z", dist.Normal(mean, log_deviation.exp()).to_event(1))
        >>> x = torch.randn(200, 5)
        >>> y = (x[:, 0] > 0).long()
        >>> pair = ib.Pair(Model(), Guide())
        >>> history = ib.fit(pair, (x, y), beta=0.01, epochs=5, progress=False)
        >>> pair.predict(x[:3]).shape, pair.rates(x[:3]).shape
        (torch.Size([3, 2]), torch.Size([3]))
    """

    item = "row"
    """What a place in the rows' plate is called, in units and in ArviZ."""
    parts: tuple[str, ...] = ()
    """The dimensions along which ragged rows lay their own parts end to end."""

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
        super().__init__(locals(), model, guide)
        if not isinstance(recipe, Recipe | None):
            raise TypeError(f"recipe must be an ib.Recipe, not {type(recipe).__name__}")
        self.recipe, self.code, self.target = recipe or Recipe(), code, target
        self.max_rate = None if max_rate is None else checks.number("max_rate", max_rate, positive=True)
        self.beta: dict[str, float] = {}
        self._fitted_to: Any = None
        self._layouts: dict[Any, Any] = {}
        self.column_names: dict[int, list[Any]] = {}

    def prepare(self, data: Any) -> Inputs:
        """Check a user's data, and return it as the arguments of the model and the guide.

        ``fit`` calls this for you. Call it yourself to feed a pair to stock ``SVI``, or override it to check
        data in your own way. Arrays become tensors: fractions take the pair's dtype, and integers stay
        integers.

        Args:
            data: An array or a tuple of arrays with equally many rows, or ``None``. A dict whose keys are the
                model's arguments is spread over them, and any other dict is one argument.

        Returns:
            A tuple of arguments.
        """
        parts = () if data is None else tuple(data) if isinstance(data, tuple | list) else (data,)
        if parts and isinstance(first := parts[0], Mapping):
            names = list(inspect.signature(getattr(self.model, "forward", self.model)).parameters)
            if {*names[: len(first)]} == {*first}:
                parts = (*(first[name] for name in names[: len(first)]), *parts[1:])
        inputs = tuple(checks.argument(f"array {n}", part, self.dtype) for n, part in enumerate(parts, 1))
        return checks.equal_rows(inputs)

    def labelled(self, *inputs: Any) -> Tensor | int:
        """Count the items that the distortion is a mean over."""
        if not self.structure(inputs).counts:
            return rows_in(inputs) or 1
        with self.evaluating():
            sites = traced(self.model, self.guide, *inputs)[0].values()
        return sum(site["infer"].get("per", 0) for site in sites if site["is_observed"])

    def predict(self, x: Any, draws: int = 64, *, seed: int = 0) -> Tensor:
        """Predict the target of each row, averaging over random draws of its code.

        Args:
            x: The rows, usually [rows, features]. For a model with several inputs, a tuple of them.
            draws: How many draws of the latent sites to average over.
            seed: Decides the random draws. The global random stream is left alone.

        Returns:
            Class probabilities, [rows, classes], or the predictive means of a numeric target.
        """
        if unbuilt(self):
            raise ValueError("fit the pair first: its AutoGuide would take a missing target for a latent")
        first: list[str] = []

        def read(run: Pass) -> Variable:
            site = _present(run.target, "target")
            first[:] = [site["name"]] * run.target_comes_first
            return run.expected("", site)

        found = self.expectation(read, x, draws, seed)
        if first and found.allclose(found[:1]):
            raise NoSiteError(
                f"the model draws {first[0]!r} before the code, so it could only predict its prior; "
                "add a site that observes it given the code"
            )
        return found

    def encode(self, x: Any) -> Tensor:
        """Return each row's code as a point, to plot or to use as features.

        Args:
            x: The rows, usually [rows, features]. For a model with several inputs, a tuple of them.

        Returns:
            The means of the code's posterior, [rows, latent]. If they have no closed form, they are estimated
            from 256 draws.
        """
        return self.expectation(lambda run: run.expected("", _present(run.code, "code")), x, 256, 0)

    def posterior(self, x: Any) -> TorchDistribution:
        """Return the distribution q(z | x) of each row's code, which shows its noise as well as its mean.

        If the guide draws other sites before the code, this is the distribution given one draw of those.

        Args:
            x: The rows, usually [rows, features]. For a model with several inputs, a tuple of them.

        Returns:
            A Pyro distribution with batch shape [rows].
        """
        inputs = self._completed(self.inputs_for(x))[0]
        with self.evaluating():
            run = Draws.once(self, inputs)
            site = _present(run.code, "code")
            if (free := run.uncovered(site))["value"].equal(site["value"]):
                return free["fn"]
            return TransformedDistribution(free["fn"], biject_to(run.model[site["name"]]["fn"].support))

    def bounds(
        self, x: Any, y: Any = None, draws: int = 64, *, entropy: float | None = None, seed: int = 0
    ) -> Bounds:
        """Measure how much the code keeps of its input, and how much it says about the target.

        The first is the *rate*, an upper bound on I(X;Z). The second is the *relevance*, a lower bound on
        I(Z;Y). They hold for new data only if these rows were not trained on. Global latents are not counted.

        Args:
            x: The rows, usually [rows, features]. For a model with several inputs, a tuple of them.
            y: The rows' targets. Without them only the rate is measured.
            draws: How many draws of each row's code to average over.
            entropy: The entropy H(Y) of the target in nats, if you know it. Otherwise it is estimated from
                the targets. Under a Gaussian likelihood the relevance is then an estimate, which is a lower
                bound only when Y is Gaussian.
            seed: Decides the random draws. The global random stream is left alone.

        Returns:
            A ``Bounds`` with ``rate`` and ``relevance``, in nats per row. Each names the quantity that it
            bounds. A Gaussian code also gets a ``bracket``, which bounds what it keeps from both sides.
        """
        return Measured(self, self.inputs_for(x, y), checks.count("draws", draws), seed).bounds(entropy)

    def rates(self, x: Any, draws: int = 64, *, seed: int = 0) -> Tensor:
        """Return what each row's code costs, which is the KL of its posterior from the prior.

        A high rate need not mean an unusual row, nor a low one a usual row. Use ``novelty`` to find those.

        Args:
            x: The rows, usually [rows, features]. For a model with several inputs, a tuple of them.
            draws: How many draws estimate a KL that has no closed form.
            seed: Decides the random draws. The global random stream is left alone.

        Returns:
            A tensor of shape [rows], in nats.
        """

        def read(run: Pass) -> Variable:
            if (rate := run.rate()) is None:
                raise ValueError(NO_RATE)
            return rate

        return self.expectation(read, x, draws, seed)

    def _class_probabilities(self, inputs: Inputs) -> Tensor | None:
        """Return each row's chance of each class, if the pair predicts classes."""
        if hasattr(self, "predict"):
            with suppress(NoSiteError):
                return self.predict(inputs, 16) if self._classifies(inputs) else None
        return None

    def _classifies(self, inputs: Inputs) -> bool:
        with self.evaluating():
            site = Draws.once(self, select(self._completed(inputs)[0], slice(3))).target
        return site is not None and isinstance(base(site["fn"]), Categorical)

    @property
    def input_spec(self) -> Any:
        """The shapes of the rows that it was fitted to, or that an AutoGuide was built from."""
        if self._fitted_to is None:
            for guide in self.modules():
                if isinstance(guide, AutoGuide) and guide.prototype_trace is not None:
                    call = guide.prototype_trace.nodes["_INPUT"]
                    return outline((*call["args"], *call["kwargs"].values()))
        return self._fitted_to

    @input_spec.setter
    def input_spec(self, shapes: Any) -> None:
        self._fitted_to = shapes

    def at_prediction(self, inputs: Inputs) -> Inputs:
        """Return the inputs without what only training is told, so that a fit is judged as it is used."""
        return inputs

    def inputs_for(self, x: Any, y: Any = None) -> Inputs:
        several = isinstance(x, tuple) and not (x and isinstance(x[0], tuple | list | Number))
        return self.checked((*(x if several else (x,)), *(() if y is None else (y,))))

    def checked(self, data: Any) -> Inputs:
        """Return ``prepare(data)``, whose checks run whether or not Pyro's validation is on."""
        with pyro.validation_enabled(True):
            return self.prepare(aligned(data, self.column_names))

    def expectation(self, read: Callable[[Pass], Variable], x: Any, draws: int, seed: int) -> Tensor:
        def mean(inputs: Inputs) -> Tensor:
            return Draws(self, inputs, checks.count("draws", draws), seed, shared=True, blind=True).mean(read)

        inputs, *others = self._completed(self.inputs_for(x))
        if not others:
            try:
                return mean(inputs)
            except NoSiteError:  # A model may skip the site of a target that it is not given.
                if not (filled := self._filled(inputs)):
                    raise
                inputs, *others = filled
        few = slice(None if self.structure(inputs).tied else 8)
        if not mean(select(inputs, few)).allclose(mean(select(others[0], few)), equal_nan=True):
            raise ValueError("the result depends on an argument that was left out; give x as a tuple with it")
        return mean(inputs)

    def _completed(self, inputs: Inputs) -> list[Inputs]:
        """Return the inputs if they run. A model that needs its targets gets two sets of blanks."""
        try:
            self.structure(inputs)
        except Exception as error:
            if filled := self._filled(inputs):
                return filled
            if self.input_spec is None:
                error.add_note("If the model needs more arguments, give x as a tuple with them.")
            raise error from None
        return [inputs]

    def _filled(self, inputs: Inputs) -> list[Inputs]:
        """Return the inputs with zeros, and with ones, for any later arguments that ``fit`` was given."""
        given = 1 + max((place for place, part in enumerate(inputs) if part is not None), default=-1)
        if not leaves(rest := tuple(self.input_spec or ())[given:]):
            return []
        return [self.checked((*inputs[:given], *blanks(rest, rows_in(inputs), fill))) for fill in (0, 1)]

    def structure(self, inputs: Inputs) -> Structure:
        key = repr(mapped(type, inputs))
        if key not in self._layouts or self._layouts[key].tied:
            with self.evaluating():
                self._layouts[key] = read_structure(self, inputs)
        return self._layouts[key]

    @property
    def _tied(self) -> bool:
        """Whether a run so far has shown that the rows cannot be cut."""
        return any(getattr(each, "tied", None) for each in self._layouts.values())

    def _broadcasts(self, inputs: Inputs) -> bool:
        key = repr(mapped(type, inputs)), "broadcasts"
        if key not in self._layouts:
            with self.evaluating():
                self._layouts[key] = broadcasts(self, inputs, self.structure(inputs))
        return self._layouts[key]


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
