"""``MIB``: the Multi-view Information Bottleneck. Its objective is derived in ``models/mib.py``."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyro
import torch
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from pyro_ib.core.findings import Finding
from pyro_ib.core.pair import Pair
from pyro_ib.core.passes import CHAINS, Pass, Variable
from pyro_ib.core.recipe import ParameterGroup, Recipe, by_decay
from pyro_ib.core.sites import base, traced
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.guides.encoders import GaussianEncoder
from pyro_ib.guides.mib import MIBGuide, fused
from pyro_ib.inference.beta import Anneal
from pyro_ib.information.bounds import Bounds, Figure, mean_and_error
from pyro_ib.information.brackets import bracketed
from pyro_ib.information.novelty import NoveltyFeatures
from pyro_ib.information.units import unit_labels
from pyro_ib.methods.critic_checks import critic_finding, critic_gain, warn_at_chance
from pyro_ib.models.critics import GUESSING_LOSS, INFONCE, off_diagonal
from pyro_ib.models.mib import MIBModel
from pyro_ib.nn.augment import ImageAugmentation, TableMasking
from pyro_ib.nn.networks import view_encoder
from pyro_ib.nn.views import (
    Gaussian,
    Rows,
    ViewEncoder,
    ViewEncoders,
    as_rows,
    batch_rows,
    blank_rows,
    paired,
)
from pyro_ib.nn.widths import blank_output
from pyro_ib.utils import checks
from pyro_ib.utils.column_names import in_order
from pyro_ib.utils.indexes import by_index
from pyro_ib.utils.inputs import Inputs, moved, select
from pyro_ib.utils.precision import as_float64
from pyro_ib.utils.threads import alone

CRITICS = ("jensen-shannon", "infonce")
BATCH_ROWS = 256
"""The rows that are encoded, and compared with each other, at a time outside training."""
View = int | Literal["auto"] | None


class MIB(Pair):
    """The Multi-view Information Bottleneck, which learns codes without labels from two views of each item.

    Views are different records of one thing, such as an image and its caption, or two distorted copies of one
    image. Each view is encoded as a Gaussian code. A *critic* rewards codes from which it can tell which
    views belong together, and training charges β for what a code keeps of its own view alone. What is left is
    what the views share.

    ``model`` and ``guide`` take ``(view_1, view_2, ...)``, or one input if ``features_2`` is left out. A row
    that lacks a view has NaN all through it. DataFrames are paired by their indexes. There is no target,
    and so no ``predict``.

    Args:
        features_1: The first view's number of columns, or its ``(channels, height, width)``.
        features_2: The same for the second view. Without it there is one encoder, and two views are made by
            augmenting one input twice.
        *more_features: The same for any further views.
        latent: The width of the code. By default it is that of your encoder, or else 64.
        hidden: The widths of the default encoders' dense layers; by default ``(512,)``, or ``(256,)`` if the
            first view is an image.
        dropout: The probability that the default encoders drop each entry of a view in training. By default
            it is 0.3, less for a view of under 60 columns, and 0 for one that is augmented.
        critic: ``"jensen-shannon"``, which classifies each two codes as matched or not, or ``"infonce"``,
            which picks each code's partner out of the batch.
        sharpness: What the critic multiplies the cosine of two codes by, to get their score.
        shared: Whether all views use the same encoder. They must then have one shape.
        augment: Without ``features_2``, a function of a batch that returns a random view of it. By default it
            is ``ImageAugmentation()`` for images and ``TableMasking()`` for tables.
        encoder_1: Your own module for the first view. It gets the view unscaled, and returns features or
            ``(mean, std)``. Its weights are never reset, so it may be pretrained.
        encoder_2: The same for the second view.

    Example:
        Both views hold the same two columns, beside noise of their own.

        >>> import torch
        >>> import pyro_ib as ib
        >>> common = torch.randn(200, 2)
        >>> first, second = (torch.cat([common, torch.randn(200, n)], 1) for n in (3, 4))
        >>> pair = ib.MIB(5, 6, latent=4, hidden=(32,))
        >>> history = ib.fit(pair, (first, second), epochs=5, progress=False)
        >>> pair.encode(second, view=1).shape, pair.encode((first, second), view=None).shape
        (torch.Size([200, 4]), torch.Size([200, 4]))
    """

    model: MIBModel
    guide: MIBGuide
    predicts = False

    def __init__(
        self,
        features_1: int | Sequence[int],
        features_2: int | Sequence[int] | None = None,
        *more_features: int | Sequence[int],
        latent: int | None = None,
        hidden: Sequence[int] | None = None,
        dropout: float | None = None,
        critic: str = "jensen-shannon",
        sharpness: float = 6.0,
        shared: bool = False,
        augment: Callable[[Tensor], Tensor] | None = None,
        encoder_1: nn.Module | None = None,
        encoder_2: nn.Module | None = None,
    ) -> None:
        arguments = dict(locals())
        if critic not in CRITICS:
            raise ValueError(f"critic must be 'jensen-shannon' or 'infonce', not {critic!r}")
        shapes = _view_shapes(features_1, features_2, more_features)
        views = max(2, len(shapes))
        images = len(shapes[0]) == 3
        if features_2 is None:
            augment = augment or (ImageAugmentation() if images else TableMasking())
        elif augment is not None:
            raise ValueError("augment makes two views of one input, so leave features_2 out")

        if shared:
            if other := next((each for each in shapes if each != shapes[0]), None):
                raise ValueError(f"views that share an encoder need one shape, not {shapes[0]} and {other}")
            shapes = shapes[:1]
        if encoder_2 is not None and len(shapes) == 1:
            raise ValueError("this pair has one encoder, so give encoder_1 alone")
        given = [encoder_1, encoder_2, *[None] * len(more_features)][: len(shapes)]
        if None not in given:
            checks.unused("beside your own encoders", hidden=hidden is not None, dropout=dropout is not None)
        if hidden is None:
            hidden = (256,) if images else (512,)
        bodies = [
            _default_body(shape, hidden, dropout, augmented=augment is not None) if own is None else own
            for shape, own in zip(shapes, given, strict=True)
        ]
        encoders, latent = _encoders(bodies, shapes, latent)

        sharpness = checks.number("sharpness", sharpness, positive=True)
        beta = _default_beta(views, augmented_images=images and augment is not None)
        super().__init__(
            MIBModel(latent, views, critic == "infonce", sharpness),
            MIBGuide(ViewEncoders(encoders, views), augment),
            Recipe(Anneal(1e-4, beta, during=(0.1, 0.8)), 2e-3, epochs=(20, 200), steps=300),
            code="z1",
            vectorize=True,
            full_batch=False,
        )
        self.record_arguments(arguments, latent=latent, hidden=hidden, augment=augment)

    def encode(self, x: Any, view: View = "auto") -> Tensor:
        """Return each row's code as a point, to plot, to search among or to use as features.

        Args:
            x: The rows of one view, [rows, ...], or a tuple of all the views.
            view: Which view to encode, counted from 0. By default it is the one view that has the columns
                of ``x``, or the first of a tuple; where several views with encoders of their own have those
                columns, it must be given. With ``None``, ``x`` is a tuple of all the views, and each row's
                code is fused from those that it has.

        Returns:
            The means of ``posterior``, [rows, latent].
        """
        return self.posterior(x, view).mean

    def posterior(self, x: Any, view: View = "auto") -> TorchDistribution:
        """Return the distribution q(z | x) of each row's code, given one view or all. Nothing is augmented.

        Args:
            x: The rows of one view, [rows, ...], or a tuple of all the views.
            view: Which view to encode, counted from 0. By default it is the one view that has the columns
                of ``x``, or the first of a tuple; where several views with encoders of their own have those
                columns, it must be given. With ``None``, ``x`` is a tuple of all the views, and each row's
                code is fused from those that it has.

        Returns:
            A diagonal Normal with batch shape [rows] and event shape [latent].
        """
        if view is not None:
            view = self._view_number(x, view)
            return diagonal_normal(*self._encoded(self._one_view(x, view), view))
        inputs = self.checked(x)
        if len(inputs) == 1 or inputs[1] is None:
            raise ValueError("view=None fuses the views, so give x as a tuple of them all")
        views = self.guide.encoders.checked(inputs)
        posteriors = [self._encoded(rows, number) for number, rows in enumerate(views.values)]
        return diagonal_normal(*fused(posteriors, views.weights(self.like)))

    def novelty(self, x: Any, view: int | Literal["auto"] = "auto") -> Tensor:
        """Score how unlike the training rows each row is, judging by the first view and its code.

        Args:
            x: The rows of the first view, [rows, ...], or a tuple of all the views.
            view: 0, to say that ``x`` is the first view, where another has the same columns.

        Returns:
            A tensor of shape [rows], in nats. About one usual row in eⁿ scores n or more.
        """
        view = self._view_number(x, view)
        if view != 0:
            raise ValueError(f"novelty judges rows by view 0, but these are of view {view}")
        return self.novelty_of((self._one_view(x, 0),))

    def remember(self, data: Any, validation: Any = None) -> None:
        """Take note of what the first view's usual rows are like, as ``fit`` does when it ends.

        Args:
            data: The training views. Rows that lack the first are left out.
            validation: Views that were not trained on, which set the scale of the score.
        """
        if validation is not None:
            validation = self._with_first_view(self.checked(validation))
        super().remember(self._with_first_view(self.checked(data)), validation)

    def rates(self, x: Any, draws: int = 64, *, seed: int = 0) -> Tensor:
        """Return how much each row's two codes disagree, as the mean of the KL of each from the other.

        Args:
            x: A tuple of all the views, or the one input of a pair that augments it.
            draws: How many passes to average over. They differ only if the views are augmented, or are more
                than two.
            seed: Decides the random draws. The global random stream is left alone.

        Returns:
            A tensor of shape [rows], in nats. A row with fewer than two views has NaN.
        """
        inputs = self.inputs_for(x)
        rates = super().rates(inputs, draws, seed=seed)
        counted = self._paired(inputs)
        return rates if counted is None else rates.where(counted.to(rates.device), math.nan)

    def bounds(
        self,
        x: Any,
        y: ArrayLike | None = None,
        draws: int = 4,
        *,
        entropy: float | None = None,
        seed: int = 0,
        groups: ArrayLike | None = None,
        ordered: bool | None = None,
    ) -> Bounds:
        """Measure how much the codes keep of one view alone, and how much they share.

        On rows that the pair was fitted to, the figures are marked as in-sample. Rows with fewer than two
        views are left out. It warns if the critic does no better than guessing.

        Args:
            x: A tuple of all the views; or the first of two, [rows, ...]; or the one input of a pair that
                augments it.
            y: The second of two views, row for row.
            draws: How many draws of each row's codes, and of the rows that it is compared with, to average.
            entropy: It has no effect, since the critic's bound needs no entropy.
            seed: Decides the random draws. The global random stream is left alone.
            groups: A label for each row. Standard errors then count groups, and not rows.
            ordered: Whether the rows are in time order, so that standard errors count blocks of them. By
                default, it is whether they depend on their neighbours.

        Returns:
            A ``Bounds`` in nats per row. Its ``rate`` is an upper bound on what a code keeps that the other
            view lacks, and its ``relevance`` is a lower bound on I(Z1;Z2). Its ``bracket`` is on all that the
            first code keeps.
        """
        if np.ndim(draws):
            raise ValueError("give more than two views as one tuple: bounds((view_1, view_2, view_3))")
        checks.unused("on a critic's bound", entropy=entropy is not None)
        draws = checks.count("draws", draws)
        given = self.inputs_for(x, y)
        units = unit_labels(given[: self.model.views], groups, ordered)
        inputs, units = select((given, units), self._paired_rows(given))
        with self.evaluating(seed):
            passes = [self._compared(inputs) for _ in range(draws)]
        rates, shared, gains = torch.stack([terms for terms, _ in passes]).mean(0)
        warn_at_chance(gains.mean().item(), self.beta, "these rows")

        rate, error = mean_and_error(rates, units)
        kept = Figure("½ I(Z1;V1|V2) + ½ I(Z2;V2|V1)", rate, "upper bound", error)
        information, error = mean_and_error(shared, units)
        if self.model.contrastive:
            largest_batch = math.ceil(len(rates) / math.ceil(len(rates) / BATCH_ROWS))
            relevance = Figure(
                "I(Z1;Z2) by InfoNCE", information, "lower bound", error, math.log(largest_batch)
            )
        else:
            relevance = Figure("I(Z1;Z2) by NWJ", information, "lower bound", error)
        _, code = passes[0]
        quantity = "I(V1;Z1)" if self.model.views == 2 else "I(a set of views;Z1)"
        bounds = bracketed(Bounds(kept, relevance), code.loc, code.scale, seed, quantity, units=units)
        return bounds.as_in_sample() if self.fitted_rows.holds(given) else bounds

    def _compared(self, inputs: Inputs) -> tuple[Tensor, Gaussian]:
        """Compare the rows within random batches.

        Returns:
            Each row's rate, its term of the critic's bound and its gain on guessing, [3, rows]; and q1.
        """
        order = torch.randperm(len(inputs[0]), device="cpu")
        terms, codes = [], []
        for rows in order.tensor_split(math.ceil(len(order) / BATCH_ROWS)):
            batch_rows(rows)
            views = self.guide.encoders.checked(select(inputs, rows))
            first, second = self.guide.posteriors(views)
            q1, q2 = Normal(*first), Normal(*second)
            rates = (kl_divergence(q1, q2) + kl_divergence(q2, q1)).sum(-1) / 2
            scores = as_float64(self.model.critic(q1.sample(), q2.sample()))
            terms.append(torch.stack([as_float64(rates), *self._critic_terms(scores)]))
            codes.append(first)
        restored = order.argsort()
        loc, scale = _joined(codes)
        return torch.cat(terms, 1)[:, restored], Gaussian(loc[restored], scale[restored])

    def _critic_terms(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's term of the bound, and how far its loss is below that of guessing."""
        if self.model.contrastive:
            gain = scores.log_softmax(-1).diagonal() + math.log(len(scores))
            return gain, gain
        joint, shuffled = scores.diagonal(), off_diagonal(scores)
        loss = nn.functional.softplus(-joint) + nn.functional.softplus(shuffled).mean(-1)
        return joint + 1 - shuffled.exp().mean(-1), GUESSING_LOSS - loss

    def _view_number(self, x: Any, view: int | str) -> int:
        """Return the view that was asked for, or else the only one that ``x`` can be."""
        encoders = self.guide.encoders
        if view != "auto":
            if isinstance(view, str) or view not in range(encoders.count):
                numbers = "0 or 1" if encoders.count == 2 else f"from 0 to {encoders.count - 1}"
                raise ValueError(f"view must be {numbers}, not {view!r}")
            return view
        if _is_all_views(x):
            return 0
        if isinstance(x, pd.DataFrame):
            named = [number for number, names in self.column_names.items() if set(names) == set(x.columns)]
            if len(named) == 1:
                return named[0]
        if encoders.shared:
            return 0

        shape = tuple(np.shape(x)[1:])
        shapes = [encoder.shape for encoder in encoders.distinct]
        fitting = [number for number, each in enumerate(shapes) if each == shape]
        if len(fitting) > 1:
            choices = " or ".join(f"view={number}" for number in fitting)
            raise ValueError(f"x has the shape of several views; give {choices}, or a tuple of all the views")
        if not fitting:
            wanted = " or ".join(f"[rows, {', '.join(map(str, each))}]" for each in dict.fromkeys(shapes))
            raise ValueError(f"x must have shape {wanted}, not {list(np.shape(x))}")
        return fitting[0]

    def _one_view(self, x: Any, view: int) -> Rows:
        """Check the rows of one view, which may be picked out of all the views."""
        if _is_all_views(x):
            x = by_index(x, [f"view_{number + 1}" for number in range(len(x))])[view]
        rows = as_rows("x", in_order(x, self.column_names.get(view)))
        lacking = blank_rows(rows)
        if lacking.any():
            raise ValueError(
                f"row {int(lacking.int().argmax())} lacks view {view}; leave it out, "
                "or fuse the views that each row has by encode(views, view=None)"
            )
        with alone(), pyro.validation_enabled(True):
            return self.guide.encoders[view].rows(rows, f"x, as view {view},")

    def _encoded(self, rows: Rows, view: int) -> Gaussian:
        encoder = self.guide.encoders[view]
        batches = (
            select(rows, slice(start, start + BATCH_ROWS)) for start in range(0, len(rows), BATCH_ROWS)
        )
        with self.evaluating():
            return _joined([encoder(moved(batch, self.device)) for batch in batches])

    def _present(self, inputs: Inputs) -> Tensor | None:
        """Return which views each row of prepared data has, or ``None`` if all have all."""
        return inputs[-1] if len(inputs) > self.model.views else None

    def _paired(self, inputs: Inputs) -> Tensor | None:
        return paired(self._present(inputs))

    def _paired_rows(self, inputs: Inputs) -> Tensor | slice:
        """Return the rows that have at least two views."""
        counted = self._paired(inputs)
        if counted is None:
            return slice(None)
        if not counted.any():
            raise ValueError("no row has two views, so there is nothing to compare")
        return counted.nonzero()[:, 0]

    def _with_first_view(self, inputs: Inputs) -> Inputs:
        present = self._present(inputs)
        return inputs if present is None else select(inputs, present[:, 0].nonzero()[:, 0])

    # Hooks of ``Pair``.

    def prepare(self, data: Any) -> Inputs:
        """Check ``(view_1, view_2, ...)``, or one input."""
        views = tuple(data) if isinstance(data, tuple | list) else (data,)
        if not 1 <= len(views) <= self.model.views + 1:
            raise ValueError(f"MIB takes its data as (view_1, view_2, ...), not {len(views)} arrays")
        checked = self.guide.encoders.checked(views)
        if len(checked.values) == 1 and self.guide.augment is None:
            return checked.values  # The first view alone, as for a plot of its codes.
        return checked.arguments()

    def labelled(self, *inputs: Any) -> Tensor | int:
        counted = self._paired(inputs)
        return len(inputs[0]) if counted is None else counted.sum()

    def parameter_groups(self, *sample: Any, **unused: Any) -> list[ParameterGroup]:
        # Without decay, encoders learn a few hundred pairs by heart.
        matrices = [each for each in self.parameters() if each.ndim > 1]
        decay = min(10 / len(sample[0]), 0.03)
        return by_decay(self, [(matrices, decay)], 0.0)

    def adapt(self, *sample: Any, **unused: Any) -> None:
        encoders = self.guide.encoders
        views = [view for view in sample[: encoders.count] if view is not None]
        if encoders.shared:
            views = [torch.cat(views)]
        for number, view in enumerate(views):
            if self.arguments.get(f"encoder_{number + 1}") is None:
                encoders[number].standardize.adapt(view)

    def review(self, row: Mapping[str, float], /, *sample: Any, **unused: Any) -> None:
        validated = math.isfinite(row.get("val_distortion", math.nan))
        prefix = "val_" if validated else ""
        gain = row[prefix + INFONCE] if self.model.contrastive else GUESSING_LOSS - row[prefix + "distortion"]
        warn_at_chance(gain, self.beta, "the validation rows" if validated else "the training rows")

    def can_remember(self, inputs: Inputs) -> bool:
        return super().can_remember(self._with_first_view(inputs))

    def novelty_features(self, inputs: Inputs) -> NoveltyFeatures:
        return NoveltyFeatures(inputs[0], lambda: self.encode(inputs[0], 0))

    def measure(self, data: Any, groups: ArrayLike | None = None) -> Bounds:
        return self.bounds(self.checked(data), groups=groups)

    def findings(self, *inputs: Any, **unused: Any) -> Iterator[Finding]:
        inputs = select(inputs, self._paired_rows(inputs))
        some = select(inputs, torch.randperm(len(inputs[0]), device="cpu")[: 2 * BATCH_ROWS])
        model_sites, _ = traced(self.model, self.guide, *some)
        yield critic_finding(critic_gain(model_sites), self.beta)

    def variables(self, run: Pass) -> Iterator[Variable]:
        z1, z2 = (run.variable("", run.guide[name], run.guide[name]["value"]) for name in ("z1", "z2"))
        yield Variable(CHAINS, "agreement", z1.dims[:2], torch.cosine_similarity(z1.values, z2.values, -1))


def _view_shapes(
    first: int | Sequence[int], second: int | Sequence[int] | None, more: Sequence[int | Sequence[int]]
) -> list[list[int]]:
    shapes = [checks.shape("features_1", first)]
    if second is not None:
        shapes.append(checks.shape("features_2", second))
    elif more:
        raise ValueError("further views need a second, so give features_2")
    return shapes + [checks.shape("more_features", each) for each in more]


def _default_body(
    shape: Sequence[int], hidden: Sequence[int], dropout: float | None, augmented: bool
) -> nn.Module:
    if dropout is None:
        # Only in a wide view can other columns stand in for one that is dropped.
        dropout = 0.0 if augmented else min(0.3, math.prod(shape) / 200)
    return view_encoder(shape, checks.layer_widths(shape, hidden), checks.number("dropout", dropout, below=1))


def _encoders(
    bodies: Sequence[nn.Module], shapes: Sequence[Sequence[int]], latent: int | None
) -> tuple[list[ViewEncoder], int]:
    """Return the views' encoders and the code's width. A body that returns features gets a Gaussian head."""
    outputs = [blank_output(body, shape) for body, shape in zip(bodies, shapes, strict=True)]
    widths = {_code_width(output) for output in outputs if not isinstance(output, Tensor)}
    if latent is not None:
        widths.add(checks.count("latent", latent))
    if len(widths) > 1:
        raise ValueError(f"latent and the encoders must agree on the code's width, not {sorted(widths)}")
    latent = widths.pop() if widths else 64

    encoders = []
    for body, output, shape in zip(bodies, outputs, shapes, strict=True):
        encoder = GaussianEncoder(body, output[0].numel(), latent) if isinstance(output, Tensor) else body
        encoders.append(ViewEncoder(encoder, shape))
    return encoders, latent


def _code_width(output: object) -> int:
    if isinstance(output, tuple | list) and len(output) == 2:
        return output[0].shape[-1]
    if isinstance(normal := base(output), Normal):
        return normal.loc.shape[-1]
    raise TypeError("an encoder of MIB must return features, (mean, std) or a diagonal Normal")


def _default_beta(views: int, augmented_images: bool) -> float:
    if views > 2:
        return 3e-3  # They are fused for what each adds to the others, which the rate would take away.
    # Two tables can share very little, and a β fit for two views of one image would erase it.
    return 0.3 if augmented_images else 0.03


def _is_all_views(x: Any) -> bool:
    return isinstance(x, tuple) and len(np.shape(x[0])) > 1


def _joined(batches: Sequence[Gaussian]) -> Gaussian:
    return Gaussian(torch.cat([each.loc for each in batches]), torch.cat([each.scale for each in batches]))
