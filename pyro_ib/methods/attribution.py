"""Attribution by an information bottleneck inside a trained network (Schulz et al., 2020)."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import kl_divergence

from pyro_ib.core.pair import Pair
from pyro_ib.core.passes import Pass, Variable
from pyro_ib.core.sites import Site, base, traced
from pyro_ib.guides.attribution import AttributionGuide
from pyro_ib.inference.elbo import BetaELBO
from pyro_ib.models.attribution import CLASSES, REGRESSION, AttributionModel, Loss, ReferencePrior
from pyro_ib.nn.explained import ExplainedBatch
from pyro_ib.nn.layer_choice import default_layer, layout_at, name_of
from pyro_ib.nn.layouts import ColumnLayout, GridLayout, TokenLayout, with_vocabulary
from pyro_ib.nn.split import NetworkInputs, SplitNetwork, main_input
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, moved, rows_in, select
from pyro_ib.utils.rng import seeded
from pyro_ib.utils.threads import alone

LEARNING_RATE = 1.0
FEWEST_UNITS = 16
"""A smaller layer is priced as one of this size, or it would keep nothing."""
TABLE_PRICE = 2.0
"""What a nat in every column costs. At a lower price, columns that barely matter keep a tenth of the bits."""
CHANNELS_PER_TOKEN, FEWEST_TOKENS = 5, 8
"""A text is priced by its layer's width and not its own length, so that its padding plays no part. A wide
layer repeats itself, and at a narrow one's price it would keep one word and rank the others by chance."""
NOISE_VALUES, MOST_DRAWS = 64, 8
"""How many values of noise a step wants at each position, from its channels and its draws together."""
TOKEN_BLOCK = 32
"""The noise of a text is drawn for this many tokens at a time."""


@dataclass(frozen=True)
class Attribution:
    """What ``AttributionIB.explain`` finds.

    Attributes:
        nats: What was kept of each part of each input, as ``attribute`` returns it.
        total: What was kept of each input in all, [rows], in nats.
        target: The classes or values that were explained.
        loss: The target's loss under the bottleneck, [rows], averaged over draws.
        probability: The target class's probability under the bottleneck, [rows]; ``None`` without classes.
        original_probability: The same without the bottleneck.
    """

    nats: Tensor
    total: Tensor
    target: Tensor
    loss: Tensor
    probability: Tensor | None
    original_probability: Tensor | None

    @property
    def bits(self) -> Tensor:
        """``nats`` in bits."""
        return self.nats / math.log(2)


class AttributionIB(Pair):
    """Explains a trained network: how much of each pixel, token or column its answer needs.

    One layer's output is faded into noise, as far as the answer allows. What remains at each place is
    measured by its KL from the layer's usual values. Each input gets a mask of its own, so there is no
    ``fit``. The network is never changed, and is not moved or saved with the explainer.

    Args:
        network: Any ``nn.Module``. It takes a tensor, or the entries of a dict by name. It returns a tensor:
            alone, first, or as ``logits``.
        layer: The submodule, or its name, whose output is masked. ``""`` is the input, which is the default
            for a table. Where blocks are named as in Hugging Face, torchvision or timm, the default is the
            last block with a cell for every 16 by 16 pixels, or the block five sixths of the way up a vision
            transformer, or the one halfway up a text model.
        reference: Usual inputs, in the form that ``attribute`` takes, which give the layer's statistics. A
            few dozen images or texts are enough. It may also be another explainer's ``prior``.
        loss: ``"cross_entropy"``, the default for several outputs; ``"squared_error"``, the default for one;
            or a function ``loss(output, target)`` that returns a value for each row.
        beta: The price of a nat. By default it is log(classes) / units, 1 / units without classes, and
            2 / columns for a table. Units and columns count as at least 16. A text counts as a token for
            every 5 channels, and at least 8.
        steps: Adam's steps for each mask.
        draws: The draws of noise in a step; by default 1, or 2 for texts. A table, or a layer of fewer than
            64 channels, gets up to 8.
        blur: The standard deviation by which an image's mask is smoothed, in cells of the layer's grid.
        batch_size: How many inputs go through the network at a time, each ``draws`` times.
        seed: Decides the noise. The global random stream is left alone.

    Attributes:
        layer: The name of the layer.
        prior: The layer's statistics.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> network = torch.nn.Linear(4, 1)
        >>> network.weight.data = torch.tensor([[0.0, 0.0, 3.0, 0.0]])
        >>> explainer = ib.AttributionIB(network, reference=torch.randn(200, 4))
        >>> explainer.attribute(torch.ones(2, 4)).argmax(1)
        tensor([2, 2])
    """

    model: AttributionModel
    guide: AttributionGuide
    predicts = False

    def __init__(
        self,
        network: nn.Module,
        layer: nn.Module | str | None = None,
        reference: Any = None,
        *,
        loss: str | Loss | None = None,
        beta: float | None = None,
        steps: int = 20,
        draws: int | None = None,
        blur: float = 1.25,
        batch_size: int = 8,
        seed: int = 0,
    ) -> None:
        arguments = dict(locals())
        if not isinstance(network, nn.Module):
            raise TypeError(f"network must be an nn.Module, not {type(network).__name__}")
        if not (loss in (None, CLASSES, REGRESSION) or callable(loss)):
            raise ValueError(f"loss must be {CLASSES!r}, {REGRESSION!r} or a function, not {loss!r}")
        batch_size = checks.count("batch_size", batch_size)
        layer = None if layer is None else name_of(network, layer)
        if not isinstance(reference, ReferencePrior):
            layer, prior = _layer_and_prior(network, layer, reference, batch_size)
        elif layer is None:
            raise ValueError("a prior is one layer's statistics, so give that layer too")
        else:
            prior = reference
        if loss is None:
            loss = CLASSES if len(prior.output_scale) > 1 else REGRESSION
        if draws is None:
            draws = _default_draws(prior)

        guide = AttributionGuide(
            prior.forward, isinstance(prior.layout, GridLayout), checks.number("blur", blur)
        )
        super().__init__(AttributionModel(prior, loss), guide, vectorize=True, full_batch=True)
        self.layer = layer
        self.split = SplitNetwork(network, layer)
        self.chosen_beta = None if beta is None else checks.number("beta", beta)
        self.steps = checks.count("steps", steps)
        self.draws = checks.count("draws", draws)
        self.batch_size = batch_size
        self.seed = checks.count("seed", seed, least=0)
        self.record_arguments(arguments, layer=layer, reference=prior, loss=loss, draws=draws)
        self.trained = True

    @property
    def prior(self) -> ReferencePrior:
        """The layer's statistics."""
        return self.model.prior

    def attribute(self, inputs: Any, target: Any = None) -> Tensor:
        """Return how much of each part of each input the network needs to give the target.

        Args:
            inputs: A tensor, or a dict of them such as a tokenizer returns.
            target: One class or value for all inputs, or one for each. By default it is the predicted class,
                or else the network's own output.

        Returns:
            Nats, of shape [rows, height, width], [rows, tokens] or [rows, columns], on the network's device.
            Padding and special tokens get 0.
        """
        with self._explaining():
            return torch.cat([self._nats(batch) for batch, _ in self._fitted_batches(inputs, target)])

    def explain(self, inputs: Any, target: Any = None, draws: int = 8) -> Attribution:
        """Return the maps of ``attribute``, with what they add up to and how well the target survives.

        Args:
            inputs: A tensor, or a dict of them such as a tokenizer returns.
            target: As for ``attribute``.
            draws: The draws of fresh noise over which the loss and the probability are averaged.

        Returns:
            An ``Attribution``, with ``nats``, ``bits``, ``total``, ``target`` and ``loss``. For classes it
            has the target's ``probability`` under the bottleneck, and its ``original_probability``.
        """
        draws = checks.count("draws", draws)
        classifies = self.model.loss == CLASSES
        maps, targets, losses, originals = [], [], [], []
        with self._explaining():
            for batch, its_target in self._fitted_batches(inputs, target):
                maps.append(self._nats(batch))
                targets.append(its_target)
                losses.append(
                    torch.stack([self._drawn_loss(batch, its_target, draw) for draw in range(draws)])
                )
                if classifies:
                    probabilities = self.model.logits(batch.output).softmax(-1)
                    originals.append(probabilities.gather(1, its_target[:, None])[:, 0])
        nats, loss = torch.cat(maps), torch.cat(losses, 1)
        return Attribution(
            nats=nats,
            total=nats.flatten(1).sum(1),
            target=torch.cat(targets),
            loss=loss.mean(0),
            probability=(-loss).exp().mean(0) if classifies else None,
            original_probability=torch.cat(originals) if classifies else None,
        )

    # Pair's hooks.

    def prepare(self, data: Any) -> Inputs:
        """Fit masks to inputs, or to ``(inputs, target)``, and return the arguments of the model and guide.

        Args:
            data: The inputs, which go through the network as one batch, and perhaps their target.
        """
        parts = data if isinstance(data, tuple) else (data,)
        if isinstance(parts[0], ExplainedBatch):
            return parts
        with self._explaining():
            (prepared,) = self._fitted_batches(*parts, whole=True)
        return prepared

    def screened(self, data: Any, training: bool) -> Any:
        raise TypeError("an AttributionIB has nothing for fit to train; attribute fits a mask to each input")

    def variables(self, run: Pass) -> Iterable[Variable]:
        nats = self._nats(run.inputs[0])
        parts = {ColumnLayout: "column", TokenLayout: "token", GridLayout: "sample"}[type(self.prior.layout)]
        dims = ("height", "width") if nats.ndim == 3 else (parts,)
        yield Variable("constant_data", "attribution", (self.item, *dims), nats)

    # Fitting the masks.

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Join the network on its device, and run with gradients whatever the caller's mode."""
        with torch.inference_mode(False), self.running(), self.split.frozen():
            if (weight := _first_weight(self.split.network)) is not None:
                self.to(weight.device, torch.promote_types(weight.dtype, torch.float32))
            yield

    def _fitted_batches(
        self, inputs: Any, target: Any = None, *, whole: bool = False
    ) -> Iterator[tuple[ExplainedBatch, Tensor]]:
        """Yield each batch and its targets, while the guide holds its fitted masks."""
        inputs = _checked("inputs", inputs, self.split.network)
        rows = rows_in(inputs)
        target = None if target is None else self._checked_target(target, rows)
        size = rows if whole else self.batch_size
        for start in range(0, rows, size):
            some, its_target = moved(select((inputs, target), slice(start, start + size)), self.device)
            batch = ExplainedBatch(self.split, self.prior.layout, some)
            self._check_batch(batch)
            if its_target is None:
                its_target = batch.output.argmax(-1) if self.model.loss == CLASSES else batch.output
            self._fit_masks(batch, its_target)
            yield batch, its_target

    def _fit_masks(self, batch: ExplainedBatch, target: Tensor) -> None:
        self.guide.open_masks(batch)
        self.beta = {"z": self._beta_for(batch)}
        elbo = BetaELBO(self.beta["z"], self.draws, max_plate_nesting=1)
        optimiser = torch.optim.Adam(self.guide.parameters(), LEARNING_RATE)
        for step in range(self.steps):
            with torch.enable_grad(), _SameNoise(batch, self.seed, step):
                # A sum over the rows, so that the size of a mask's gradient is not the batch's doing.
                loss = batch.rows * elbo.terms(self.model, self.guide, batch, target).loss
            loss.backward(inputs=list(self.guide.parameters()))
            optimiser.step()
            optimiser.zero_grad()

    def _beta_for(self, batch: ExplainedBatch) -> float:
        if self.chosen_beta is not None:
            return self.chosen_beta
        _, positions, channels = batch.features.shape
        if isinstance(batch.layout, TokenLayout):
            positions = max(channels // CHANNELS_PER_TOKEN, FEWEST_TOKENS)
        units = max(positions * channels, FEWEST_UNITS)
        if isinstance(batch.layout, ColumnLayout):
            return TABLE_PRICE / units
        loss_of_guessing = math.log(batch.output.shape[-1]) if self.model.loss == CLASSES else 1.0
        return loss_of_guessing / units

    def _nats(self, batch: ExplainedBatch) -> Tensor:
        """Return the KL at each position, laid out on the input."""
        with torch.no_grad():
            divergence = kl_divergence(self.guide.posterior(batch), self.prior(batch.positions.kinds))
        return batch.layout.on_input(divergence.sum(-1).clamp(min=0), batch.positions, batch.inputs)

    def _drawn_loss(self, batch: ExplainedBatch, target: Tensor, draw: int) -> Tensor:
        """Return each row's loss at one draw of noise that its mask was not fitted to."""
        with torch.no_grad(), _SameNoise(batch, self.seed, self.steps + draw):
            observed = traced(self.model, self.guide, batch, target)[0]["y"]
            return -observed["fn"].log_prob(observed["value"])

    # Checks.

    def _checked_target(self, target: Any, rows: int) -> Tensor:
        values = checks.argument("target", checks.tensor("target", target), self.dtype).detach().clone()
        outputs = len(self.prior.output_scale)
        values = values.expand(rows) if values.ndim == 0 else values
        if len(values) != rows:
            raise ValueError(f"target has {len(values)} values for {rows} inputs; give one, or one for each")
        if callable(self.model.loss):
            return values
        if self.model.loss == CLASSES:
            values = checks.one_per_row(values, rows, "target")
            unknown = (values < 0) | (values >= outputs) | (values != values.long())
            checks.refuse(unknown, values, "target", f"classes are whole numbers from 0 to {outputs - 1}")
            return values.long()
        if values.numel() != rows * outputs:
            raise ValueError(f"target must have shape [{rows}, {outputs}], not {list(values.shape)}")
        checks.refuse(~values.isfinite(), values, "target", "it must be finite")
        return values.reshape(rows, outputs).to(self.dtype)

    def _check_batch(self, batch: ExplainedBatch) -> None:
        found, expected = batch.features.shape[-1], self.prior.loc.shape[-1]
        if found != expected:
            raise ValueError(f"the layer gives {found} channels, but its statistics are for {expected}")
        if self.model.loss == CLASSES and batch.output.shape[-1] == 1:
            raise ValueError(f"{CLASSES!r} needs an output for each class; one logit is explained by default")
        if batch.output.ndim != 2 and not callable(self.model.loss):
            raise ValueError(
                f"the network's output has shape {list(batch.output.shape)}, not [rows, outputs]; "
                "give loss= a function that picks what to explain"
            )


class _SameNoise(Messenger):
    """Draws ``z`` with the same noise for every row, and for a text's n-th token however it is padded."""

    def __init__(self, batch: ExplainedBatch, seed: int, step: int) -> None:
        super().__init__()
        self.batch = batch
        self.key = seed, step

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] == "z" and msg["value"] is None:
            posterior = base(msg["fn"])
            with seeded(posterior.loc.device, *self.key):
                noise = self._noise(posterior.loc.shape[:-3])
            msg["value"] = torch.addcmul(posterior.loc, posterior.scale, noise)
            msg["done"] = True

    def _noise(self, draws: torch.Size) -> Tensor:
        features, real = self.batch.features, self.batch.positions.real
        _, positions, channels = features.shape
        if real is None:
            return features.new_empty(*draws, 1, positions, channels).normal_()
        # One draw of another length would differ in its first values too.
        starts = range(0, positions, TOKEN_BLOCK)
        noise = torch.cat([features.new_empty(*draws, TOKEN_BLOCK, channels).normal_() for _ in starts], -2)
        ranks = (real.cumsum(1) - 1).clamp(min=0)
        return noise[..., ranks, :] * real[..., None]


def _default_draws(prior: ReferencePrior) -> int:
    """Few channels do not average the noise away, and a noisy gradient opens masks at random."""
    channels = prior.loc.shape[-1]
    fewest = 2 if isinstance(prior.layout, TokenLayout) else 1
    return max(fewest, min(NOISE_VALUES // channels, MOST_DRAWS))


def _layer_and_prior(
    network: nn.Module, layer: str | None, reference: Any, batch_size: int
) -> tuple[str, ReferencePrior]:
    """Run the reference inputs through the network."""
    if reference is None:
        raise ValueError("give reference=, some usual inputs from which the layer's statistics are taken")
    weight = _first_weight(network)
    with alone(), torch.inference_mode(False):
        inputs = _checked("reference", reference, network)
        if rows_in(inputs) < 2:
            raise ValueError("reference needs at least 2 inputs, and better a few dozen")
        device = (main_input(inputs) if weight is None else weight).device
        row = moved(select(inputs, slice(1)), device)
        split = SplitNetwork(network, default_layer(network, row) if layer is None else layer)
        layout = layout_at(split, row)
        if isinstance(layout, TokenLayout):
            layout = with_vocabulary(layout, network, inputs)
        parts = (
            select(inputs, slice(start, start + batch_size))
            for start in range(0, rows_in(inputs), batch_size)
        )
        batches = (ExplainedBatch(split, layout, moved(part, device)) for part in parts)
        with split.frozen():
            return split.layer, ReferencePrior.estimated(layout, batches)


def _checked(name: str, value: Any, network: nn.Module) -> NetworkInputs:
    """Return inputs as finite tensors with equally many rows, and fractions in the network's type."""
    weight = _first_weight(network)

    def as_tensor(label: str, part: Any) -> Tensor:
        tensor = checks.tensor(label, part).detach()
        if tensor.is_floating_point():
            checks.refuse(~tensor.isfinite(), tensor, label, "it must be finite")
            return tensor.to(torch.get_default_dtype() if weight is None else weight.dtype)
        return tensor

    inputs: NetworkInputs
    if isinstance(value, Mapping) and value:
        inputs = {key: as_tensor(f"{name}[{key!r}]", part) for key, part in value.items()}
    else:
        inputs = as_tensor(name, value)
    if main_input(inputs).ndim < 2:
        raise ValueError(
            f"{name} must be a batch, of shape [rows, ...], not {list(main_input(inputs).shape)}"
        )
    return checks.equal_rows(inputs)


def _first_weight(network: nn.Module) -> Tensor | None:
    tensors = itertools.chain(network.parameters(), network.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)
