"""``Pair``: a model and its guide, which is all that the rest of the library asks of a method."""

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from numbers import Number
from typing import Any, Self

import pandas as pd
import pyro
import torch
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution, TransformedDistribution
from pyro.nn import PyroModule
from torch import Tensor, nn
from torch.distributions import biject_to

from pyro_ib.core import autoguides
from pyro_ib.core.draws import Draws
from pyro_ib.core.findings import Finding
from pyro_ib.core.initial import InitialWeights
from pyro_ib.core.measuring import NO_RATE, Measured
from pyro_ib.core.passes import NoSiteError, Pass, Variable
from pyro_ib.core.placeholders import completed
from pyro_ib.core.predictor import Predictor
from pyro_ib.core.program import Program, announce
from pyro_ib.core.recipe import ParameterGroup, Recipe
from pyro_ib.core.structure import PyroProgram, Structure, StructureReader
from pyro_ib.information.bounds import Bounds
from pyro_ib.information.fitted_rows import FittedRows
from pyro_ib.information.novelty import NoveltyFeatures, NoveltyReference
from pyro_ib.utils import checks
from pyro_ib.utils.buildable import Buildable
from pyro_ib.utils.column_names import aligned
from pyro_ib.utils.inputs import Inputs, InputSpec, Sampler, mapped, moved, rows_in, select, spec_of
from pyro_ib.utils.modules import evaluated
from pyro_ib.utils.rng import seeded
from pyro_ib.utils.sparse import SparseTable
from pyro_ib.utils.threads import alone

ENCODE_DRAWS = 256
NOVELTY_DRAWS = 16
NOVELTY_NEEDS = "it is for rows, or whole graphs, that each have a code and can be encoded one at a time"


class Pair(Buildable):
    """Your own Pyro model and guide, wrapped so that they can be trained and studied as a bottleneck.

    A bottleneck squeezes each input into a random *code* that keeps what predicts a target and little else.
    The guide is the encoder, which draws the code given the input. The model holds the code's prior and
    observes the target. Training minimises the *distortion*, which is the target's negative log-likelihood,
    plus β times the *rate*, which is the KL of the code from its prior. At β = 1 that is the usual negative
    ELBO. Every built-in method is a ``Pair`` too.

    The pair reads the model's structure from its traces. Sites in the plate of the data's rows belong to
    each row, and latent sites outside it are global. In the methods below, ``x`` is the first argument of the
    model and the guide, or a tuple of their first few, which is ``()`` if they take none.

    A subclass may override the methods that are described as hooks. They do nothing by default.

    Args:
        model: The Pyro model. It may be a ``Program``, an ``nn.Module`` or a ``PyroModule``, a method of one
            of those, or a function that has no weights to train.
        guide: The Pyro guide, in any of the same forms or as an ``AutoGuide``. It takes the model's
            arguments.
        recipe: A ``Recipe`` with the defaults for ``fit``; by default ``Recipe()``.
        max_rate: A budget for the rate, in nats per row. ``fit`` then finds the β that holds the rate to it.
        plate: The name of the plate that holds the data's rows; by default the one as long as the batch.
        code: The name of the site that ``encode`` and ``posterior`` return; by default the guide's last site
            in the rows' plate.
        target: The name of the site that ``predict`` and ``bounds`` are about; by default the model's last
            observed site.
        vectorize: Whether the model and the guide broadcast over a new leftmost plate, so that many draws
            can share one pass. That is much quicker, and silently wrong for code that indexes from the left.
        full_batch: Whether every run needs all the rows. By default it does if an ``AutoGuide`` covers a site
            of the rows, or if the model or the guide itself holds a parameter with an entry for each row.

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
        ...         mean, log_scale = self.encoder(x).chunk(2, -1)
        ...         with pyro.plate("rows", len(x)):
        ...             pyro.sample("z", dist.Normal(mean, log_scale.exp()).to_event(1))
        >>> x = torch.randn(200, 5)
        >>> y = (x[:, 0] > 0).long()
        >>> pair = ib.Pair(Model(), Guide())
        >>> history = ib.fit(pair, (x, y), beta=0.01, epochs=5, progress=False)
        >>> pair.predict(x[:3]).shape, pair.rates(x[:3]).shape
        (torch.Size([3, 2]), torch.Size([3]))
    """

    model: Any
    guide: Any
    item = "row"
    """What a place in the rows' plate is called, in units and in ArviZ."""
    parts: tuple[str, ...] = ()
    """The dimensions along which ragged rows lay their own parts end to end."""
    predicts = True
    """Whether there is a target to predict."""
    novelty_threshold = math.log(100)
    """The ``novelty`` that 1 usual row in 100 passes."""

    def __init__(
        self,
        model: PyroProgram,
        guide: PyroProgram,
        recipe: Recipe | None = None,
        *,
        max_rate: float | None = None,
        plate: str | None = None,
        code: str | None = None,
        target: str | None = None,
        vectorize: bool = False,
        full_batch: bool | None = None,
    ) -> None:
        super().__init__(locals())
        if not isinstance(recipe, Recipe | None):
            raise TypeError(f"recipe must be an ib.Recipe, not {type(recipe).__name__}")
        self._hold(model, guide)
        self.recipe = recipe or Recipe()
        self.max_rate = None if max_rate is None else checks.number("max_rate", max_rate, positive=True)
        self.plate = plate
        self.code = code
        self.target = target
        self.vectorize = vectorize
        self.full_batch = full_batch

        self.beta: dict[str, float] = {}
        self.column_names: dict[int, list[Any]] = {}
        """The names of the columns that the pair was fitted to, for each argument that was a DataFrame."""
        self.novelty_reference: NoveltyReference | None = None
        """What the training rows are like."""
        self.fitted_rows = FittedRows()
        """Recognises the data that the pair was trained on, without holding a row of it."""
        self.history: pd.DataFrame | None = None
        """The epochs of the run, for a pair that ``load`` took from a checkpoint."""
        self._trained = False
        self._input_spec: InputSpec | None = None
        self._initial_weights: InitialWeights | None = None
        self._structures: dict[str, Structure] = {}

    def _hold(self, model: PyroProgram, guide: PyroProgram) -> None:
        """Become the owner of their parameters, and let stock ``SVI`` find those."""
        for role, program in (("guide", guide), ("model", model)):
            if not callable(program) or isinstance(program, type):
                raise TypeError(f"the {role} must be an instance of a module, or a function, not {program!r}")
            setattr(self, role, program)
            if isinstance(program, Program):
                program.role = role
            elif isinstance(program, nn.Module) and not isinstance(program, PyroModule):
                program.register_forward_pre_hook(partial(announce, role))
        for role, program in (("guide", guide), ("model", model)):
            owner = getattr(program, "__self__", None)
            if isinstance(owner, nn.Module) and owner not in self.modules():
                self.add_module(f"{role}_owner", owner)

    def record_arguments(self, arguments: Mapping[str, Any], **resolved: Any) -> None:
        """Record a subclass's arguments for ``save``, and let the first ``fit`` draw its layers afresh.

        Call it last in ``__init__``. Modules among the arguments are the user's, and are never reset.

        Args:
            arguments: The constructor's ``locals()``, as they were on entry.
            resolved: The values that were chosen for arguments that were left to their defaults.
        """
        self._record({**arguments, **resolved})
        given = self.given_modules()
        if parameters := [each for module in given for each in module.parameters()]:
            self.to(parameters[0].device)  # Our layers join a module that is on a device already.
        self._initial_weights = InitialWeights(self, given)

    def given_modules(self) -> list[nn.Module]:
        """Return the modules that were passed to the constructor."""
        return [argument for argument in self.arguments.values() if isinstance(argument, nn.Module)]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        links = autoguides.links(self)
        twin = memo[id(self)] = type(self).__new__(type(self))
        try:
            twin.__setstate__(copy.deepcopy(self.__dict__, memo))
        finally:
            for link in links:
                link.guide._model, link.guide.master = link.model, link.master
        for link in links:
            memo[id(link.guide)]._model = copy.deepcopy(link.model, memo)
        return twin

    # What a pair answers.

    def predict(self, x: Any, draws: int = 64, *, seed: int = 0) -> Tensor:
        """Predict the target of each row, averaging over random draws of its code.

        Args:
            x: The rows, usually [rows, features]. For a model with several inputs, a tuple of them.
            draws: How many draws of the latent sites to average over.
            seed: Decides the random draws. The global random stream is left alone.

        Returns:
            Class probabilities, [rows, classes], or the predictive means of a numeric target.
        """
        self._require_prediction()
        return self.expectation(Pass.predicted, x, draws, seed)

    def as_module(self, draws: int = 64, *, seed: int = 0) -> nn.Module:
        """Return ``predict`` as a module through which gradients reach the input, for attacks and explainers.

        Args:
            draws: How many draws of the latent sites to average over.
            seed: Decides the draws, which are the same at every call.

        Returns:
            A module that shares the pair's weights, and takes the tensors that ``predict`` takes. It returns
            the logarithm of ``predict`` for classes or labels, and ``predict`` itself for a numeric target.
        """
        self._require_prediction()
        return Predictor(self, self._differentiable_inputs, checks.count("draws", draws), seed)

    def encode(self, x: Any) -> Tensor:
        """Return each row's code as a point, to plot or to use as features.

        Args:
            x: The rows, usually [rows, features]. For a model with several inputs, a tuple of them.

        Returns:
            The means of the code's posterior, [rows, latent]. If they have no closed form, they are estimated
            from 256 draws.
        """
        inputs = self.completed(self.inputs_for(x), Pass.encoded)
        with self.evaluating():
            exact = Draws.once(self, self.first_batch(inputs)).code_has_exact_mean
        return self.expectation(Pass.encoded, inputs, 1 if exact else ENCODE_DRAWS, 0)

    def posterior(self, x: Any) -> TorchDistribution:
        """Return the distribution q(z | x) of each row's code, which shows its noise as well as its mean.

        If the guide draws other sites before the code, this is the distribution given one draw of those.

        Args:
            x: The rows, usually [rows, features]. For a model with several inputs, a tuple of them.

        Returns:
            A Pyro distribution with batch shape [rows].
        """
        inputs = self.completed(self.inputs_for(x), Pass.encoded)
        with self.evaluating():
            run = Draws.once(self, inputs)
            site = run.require_code()
            unconstrained = run.uncovered(site)
            if unconstrained["value"].equal(site["value"]):
                return unconstrained["fn"]
            support = run.model[site["name"]]["fn"].support
            return TransformedDistribution(unconstrained["fn"], biject_to(support))

    def bounds(
        self,
        x: Any,
        y: ArrayLike | None = None,
        draws: int = 64,
        *,
        entropy: float | None = None,
        seed: int = 0,
        groups: ArrayLike | None = None,
        ordered: bool | None = None,
    ) -> Bounds:
        """Measure how much the code keeps of its input, and how much it says about the target.

        The first is the *rate*, an upper bound on I(X;Z). The second is the *relevance*, a lower bound on
        I(Z;Y). On rows that the pair was fitted to, it is marked in-sample. Global latents are not counted.

        Args:
            x: The rows, usually [rows, features]. For a model with several inputs, a tuple of them.
            y: The rows' targets. Without them only the rate is measured.
            draws: How many draws of each row's code to average over.
            entropy: The entropy H(Y) of the target in nats, if you know it. Otherwise classes use their
                frequencies, and any other target gets the contrastive bound, which needs no entropy.
            seed: Decides the random draws. The global random stream is left alone.
            groups: A label for each row, such as its patient. Standard errors then count groups.
            ordered: Whether the rows are in time order, so that standard errors count blocks of them. By
                default it is whether they depend on their neighbours.

        Returns:
            A ``Bounds`` with ``rate`` and ``relevance``, in nats per row. Each names the quantity that it
            bounds. A Gaussian code also gets a ``bracket``, which bounds what it keeps from both sides.
        """
        inputs, draws = self.inputs_for(x, y), checks.count("draws", draws)
        return Measured(self, inputs, draws, seed, groups=groups, ordered=ordered).bounds(entropy)

    def rates(self, x: Any, draws: int = 64, *, seed: int = 0) -> Tensor:
        """Return what each row's code costs, which is the KL of its posterior from the prior.

        A high rate need not mean an unusual row, nor a low one a usual row. ``novelty`` finds those, if the
        pair has it.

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

    def novelty(self, x: Any) -> Tensor:
        """Score how unlike the training rows each row is, to find inputs whose predictions deserve doubt.

        The score combines how far a row and its code lie from those that ``fit`` saw with the doubt about its
        class. A value of n means that about one ordinary new row in eⁿ is as unusual, so 1 usual row in 100
        passes ``novelty_threshold``. It needs an earlier call of ``fit`` or of ``remember``.

        Args:
            x: The rows, usually [rows, features]. For a model with several inputs, a tuple of them.

        Returns:
            A tensor of shape [rows], in nats.
        """
        return self.novelty_of(self.inputs_for(x))

    def novelty_of(self, inputs: Inputs) -> Tensor:
        """Return the ``novelty`` of inputs that are checked already."""
        if self.novelty_reference is None:
            raise ValueError(f"novelty needs ib.fit, or pair.remember(training rows), first; {NOVELTY_NEEDS}")
        return self.novelty_reference.novelty(self.novelty_features, inputs).to(self.like)

    def remember(self, data: Any, validation: Any = None) -> None:
        """Take note of what usual rows are like, so that ``novelty`` has something to compare with.

        ``fit`` does so as it ends. Call this yourself after training with stock ``SVI``.

        Args:
            data: The training rows, as an array or a tuple such as ``(x, y)``. At most 2,000 are read.
            validation: Rows in the same form that were not trained on, which set the scale of the score. With
                fewer than 20, only a row's own distance is scored, since the network knows its training rows.
        """
        parts = [self.checked(each) for each in (data, validation) if each is not None]
        if not parts or not self.can_remember(parts[0]):
            raise ValueError(f"this pair has no novelty: {NOVELTY_NEEDS}, and needs at least 3 of them")
        self.novelty_reference = NoveltyReference.fit(self.novelty_features, *parts)

    def can_remember(self, inputs: Inputs) -> bool:
        """Whether such training data can be the reference for ``novelty``."""
        if rows_in(inputs) < 3:
            return False
        structure = self.structure(self.against_rival(*self.on_device(self.first_batch(inputs))))
        return structure.has_code and not structure.tied

    def novelty_features(self, inputs: Inputs) -> NoveltyFeatures:
        """Return what ``novelty`` looks at: the rows, their codes, and their classes' probabilities.

        Rows that no array holds, such as graphs, are known by their codes. Override this to describe them.
        """
        codes = partial(self.encode, inputs)
        rows = inputs[0] if isinstance(inputs[0], Tensor | Mapping | SparseTable) else codes()
        return NoveltyFeatures(rows, codes, partial(self._class_probabilities, inputs))

    def _class_probabilities(self, inputs: Inputs) -> Tensor | None:
        with self.evaluating():
            first = self.first_batch(self.completed(inputs, Pass.encoded))
            classifies = self.predicts and Draws.once(self, first).predicts_classes
        return self.predict(inputs, NOVELTY_DRAWS) if classifies else None

    def _require_prediction(self) -> None:
        if not self.predicts:
            raise NoSiteError(f"{type(self).__name__} does not predict; encode gives its codes")
        if autoguides.unbuilt(self):
            raise ValueError("fit the pair first: its AutoGuide would take a missing target for a latent")

    # From a user's data to the arguments of the model and the guide.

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
        if data is None:
            return ()
        parts = tuple(data) if isinstance(data, tuple | list) else (data,)
        if parts and isinstance(named := parts[0], Mapping):
            signature = inspect.signature(getattr(self.model, "forward", self.model))
            names = list(signature.parameters)[: len(named)]
            if set(names) == set(named):
                parts = (*(named[name] for name in names), *parts[1:])
        inputs = tuple(checks.argument(f"array {n}", part, self.dtype) for n, part in enumerate(parts, 1))
        return checks.equal_rows(inputs)

    def checked(self, data: Any) -> Inputs:
        """Return ``prepare(data)``, whose checks run whether or not Pyro's validation is on."""
        with alone(), pyro.validation_enabled(True):
            return self.prepare(aligned(data, self.column_names))

    def inputs_for(self, x: Any, y: ArrayLike | None = None) -> Inputs:
        """Check the ``x`` and ``y`` of a call such as ``bounds``. A tuple of arrays is several arguments."""
        several = isinstance(x, tuple) and not (x and isinstance(x[0], tuple | list | Number))
        arguments = x if several else (x,)
        return self.checked(arguments if y is None else (*arguments, y))

    def completed(self, inputs: Inputs, read: Callable[[Pass], Variable]) -> Inputs:
        """Add placeholders for the later arguments that ``fit`` was given, if ``read`` ignores them."""
        return completed(self, inputs, self.input_spec, read)

    def _differentiable_inputs(self, inputs: Inputs) -> Inputs:
        return self.completed(self.checked(inputs), Pass.predicted)

    def first_batch(self, inputs: Inputs) -> Inputs:
        """Return as many of the rows as a step takes, or the inputs themselves if they are never cut."""
        if not rows_in(inputs) or self._why_whole(inputs):
            return inputs
        return select(inputs, slice(self.recipe.batch_size))

    def on_device(self, inputs: Inputs) -> Inputs:
        """Return the inputs on the pair's device."""
        return moved(inputs, self.device)

    # Running the model and the guide.

    def structure(self, inputs: Inputs) -> Structure:
        """Return what the traces say of the plates and sites. It is read once for each kind of inputs."""
        kind = repr(mapped(type, inputs))
        if kind not in self._structures or self._structures[kind].tied:
            with self.evaluating():
                self._structures[kind] = self._read_structure(inputs)
        return self._structures[kind]

    def _read_structure(self, inputs: Inputs) -> Structure:
        reader = StructureReader(self.model, self.guide, self, self.device, self.plate)
        if autoguides.unbuilt(self):
            self.guide(*self.on_device(inputs))
        if not rows_in(inputs):
            return reader.whole(inputs)
        if reason := self._why_whole(inputs):
            return reader.whole(inputs, tied=reason)
        return reader.batched(inputs, self.recipe.batch_size or rows_in(inputs))

    def _why_whole(self, inputs: Inputs) -> str | None:
        """Return why every run needs all the rows, by the rule for ``full_batch``."""
        if self.full_batch is not None:
            return "it was built with full_batch=True" if self.full_batch else None
        own = [each for program in self.children() for each in program.parameters(recurse=False)]
        per_row = any(each.shape[:1] == (rows_in(inputs),) for each in own)
        if per_row or any(map(autoguides.covers_rows, autoguides.autoguides(self))):
            return "it holds a parameter for each row; if that is not so, build it with full_batch=False"
        return None

    def stored_parameters(self) -> list[str]:
        """Return the names of the parameters that its runs so far have taken from Pyro's global store."""
        return [name for structure in self._structures.values() for name in structure.stored]

    def expectation(self, read: Callable[[Pass], Variable], x: Any, draws: int, seed: int) -> Tensor:
        """Return the mean of what ``read`` takes from each pass, for the rows ``x``, blind to targets."""
        inputs = self.completed(self.inputs_for(x), read)
        return Draws(self, inputs, checks.count("draws", draws), seed, shared=True, blind=True).mean(read)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run in one thread at a time, without Pyro's checks of values or its global store."""
        contexts = [each._pyro_context for each in self.modules() if isinstance(each, PyroModule)]
        for context in contexts:
            vars(context).setdefault("param_state", {"params": {}, "constraints": {}})
        local = pyro.settings.context(module_local_params=True) if contexts else nullcontext()
        with alone(), pyro.validation_enabled(False), local:
            yield

    @contextmanager
    def evaluating(self, seed: int = 0, *, gradients: bool = False) -> Iterator[None]:
        """Run with no dropout, on a random stream of its own."""
        stream = seeded(self.device, checks.count("seed", seed, least=0))
        with self.running(), evaluated(self), torch.set_grad_enabled(gradients), stream:
            yield

    # Its state.

    @property
    def like(self) -> Tensor:
        """A tensor of the pair's device and floating type."""
        tensors = itertools.chain(self.parameters(), self.buffers())
        floats = (each for each in tensors if each.is_floating_point())
        return next(floats, torch.empty(0, device=torch.get_default_device()))

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.like.device

    @property
    def dtype(self) -> torch.dtype:
        """The floating type of the weights."""
        return self.like.dtype

    @property
    def trained(self) -> bool:
        """Whether ``fit`` has trained the pair, or a loop of your own has trained its model or its guide."""
        return self._trained or any(program.trained for program in self._programs())

    @trained.setter
    def trained(self, trained: bool) -> None:
        self._trained = trained
        for program in self._programs():
            program.trained = trained

    def _programs(self) -> list[Program]:
        return [each for each in (self.model, self.guide) if isinstance(each, Program)]

    def redraw(self) -> None:
        """Draw the first weights of the pair's own layers again, from the current random stream."""
        if self._initial_weights is not None:
            self._initial_weights.redraw(self)
        self._initial_weights = None

    @property
    def input_spec(self) -> InputSpec | None:
        """The types and shapes of the arrays that it was fitted to, or that an AutoGuide was built from."""
        built = [guide for guide in autoguides.autoguides(self) if guide.prototype_trace is not None]
        if self._input_spec is None and built:
            return spec_of(autoguides.built_from(built[0]))
        return self._input_spec

    @input_spec.setter
    def input_spec(self, spec: InputSpec | None) -> None:
        self._input_spec = spec

    # Hooks, in the order in which ``fit`` calls them. ``sample`` is some of the prepared training data, and
    # ``batch`` one batch of it.

    def screened(self, data: Any, training: bool) -> Any:
        """Hook: return a user's training or validation data, having refused what would ruin the fit."""
        return data

    def held_out(self, data: Any, nodes: ArrayLike | None = None) -> Inputs | None:
        """Hook: return a graph with the labels of ``nodes``, by default those of its validation nodes.

        That is ``()`` if the graph names none, and ``None`` for a pair whose data never does.
        """
        return None

    def sampler(
        self, data: Any, fanout: Sequence[int | None] | None, held_out: bool = False
    ) -> Sampler | None:
        """Hook: return what cuts one graph's training nodes, or its validation nodes, into minibatches."""
        return None

    def check_fit(self, recipe: Recipe, /, *sample: Any, **unused: Any) -> None:
        """Hook: raise, before anything is changed, if these settings and data cannot be trained on."""

    def labelled(self, *inputs: Any) -> Tensor | int:
        """Hook: count the items of a batch that the distortion is a mean over."""
        if not self.structure(inputs).counts:
            return rows_in(inputs) or 1
        with self.evaluating():
            sites = Draws.once(self, inputs).model.values()
        return sum(site["infer"].get("per", 0) for site in sites if site["is_observed"])

    def parameter_groups(self, *sample: Any, **unused: Any) -> list[ParameterGroup]:
        """Hook: return Adam's groups. A group's ``pace`` multiplies its learning rate.

        Its ``late_decay`` is a weight decay that grows from 0 over the first fifth of the run.
        """
        return [{"params": list(self.parameters())}]

    def adapt(self, *sample: Any, **unused: Any) -> None:
        """Hook: read scales off the training data, before the first step of an untrained pair."""

    def rehearsal(self, data: Any) -> Any:
        """Hook: return the training data with some labels held out, to fit a copy of the pair to that first.

        It is called for the first fit of a pair, if that has no validation data.
        """
        return None

    def carry_over(self, rehearsed: Self) -> None:
        """Hook: take what the copy's calibration found, before the first step."""

    def anneal(self, progress: float) -> None:
        """Hook: move a temperature or the like, before each step. ``progress`` runs from 0 to 1."""

    @property
    def rival(self) -> nn.Module | None:
        """A hook for a generator, whose optimiser steps after the pair's. Its weights alone are averaged."""
        return self._modules.get("rival")

    def against_rival(self, *batch: Any, **unused: Any) -> Inputs:
        """Hook: return the arguments of the model and the guide, such as real and generated rows."""
        return batch

    def rival_loss(self, *batch: Any, **unused: Any) -> Tensor:
        """Hook: return the loss of the ``rival``."""
        raise NotImplementedError("a pair with a rival must define rival_loss")

    def calibrate(self, batches: Iterable[Inputs]) -> None:
        """Hook: fit a few buffers, such as a temperature, to validation data before an epoch is scored."""

    def scores(self, *batch: Any, **unused: Any) -> dict[str, Tensor]:
        """Hook: return validation figures other than the objective, as means over the labelled items."""
        return {}

    def path_point(self, *sample: Any, **unused: Any) -> dict[str, float]:
        """Hook: return figures for the history, from the validation data, or else from the training data.

        Under an ``Anneal``, the epoch that is kept is the one with the least ``path_cost``.
        """
        return {}

    def finish(self, *sample: Any, **unused: Any) -> None:
        """Hook: take note of the trained pair, after a fit that had no validation data."""

    def review(self, row: Mapping[str, float], /, *sample: Any, **unused: Any) -> None:
        """Hook: warn of what went wrong, given the kept epoch's history and some held-out data, if any."""

    # Hooks of ``sweep``, ``diagnose`` and ``to_arviz``.

    def at_prediction(self, inputs: Inputs) -> Inputs:
        """Hook: drop the inputs that only training is told, so that a fit is judged as it is used."""
        return inputs

    def measure(self, data: Any, groups: Tensor | None = None) -> Bounds:
        """Hook: return the rate and the relevance by which ``sweep`` compares fits; by default ``bounds``.

        It is given ``groups``, each row's group or block, only if the rows depend on each other.
        """
        inputs = self.checked(data)
        arguments = inputs if len(inputs) in (1, 2) else (inputs,)
        return self.bounds(*arguments) if groups is None else self.bounds(*arguments, groups=groups)

    def findings(self, *inputs: Any, **unused: Any) -> Iterable[Finding]:
        """Hook: yield further checks for ``diagnose``."""
        return ()

    def comparisons(self, training: Inputs, held_out: Inputs) -> Iterable[Finding]:
        """Hook: yield checks for ``diagnose`` against plainer models, fitted to the training data."""
        return ()

    def variables(self, run: Pass) -> Iterable[Variable]:
        """Hook: yield further variables of one pass for ``to_arviz``."""
        return ()


def require_pair(pair: object) -> None:
    """Raise unless ``pair`` is a ``Pair``."""
    if not isinstance(pair, Pair):
        raise TypeError(
            f"expected a pair such as ib.VIB(...) or ib.Pair(model, guide), not {type(pair).__name__}"
        )
