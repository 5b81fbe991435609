r"""Multi-view Information Bottleneck (Federici, Dutta, Forré, Kushman and Akata, 2020).

If two views are mutually redundant for a label, a code of one that keeps all they share keeps all
that either says of the label. The rest, :math:`I(z_1; v_1 \mid v_2)`, is at most
:math:`KL(q(z \mid v_1) \| q(z \mid v_2))`, and the same holds the other way round. So MIB minimises

.. math:: -I(z_1; z_2) + \frac{\beta}{2} \left[ KL(q_1 \| q_2) + KL(q_2 \| q_1) \right].

The sites ``z1`` and ``z2`` give the rate ``skl``. A critic's sites stand for the first term. With more
views, v1 and v2 are two hands into which a row's views are dealt afresh at each step.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.distributions import Normal

from pyro_ib.core.recipe import Recipe, by_decay
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.guides.encoders import GaussianEncoder, as_law, probe
from pyro_ib.guides.mib import MIBGuide, ViewEncoder, fused
from pyro_ib.inference.beta import Anneal
from pyro_ib.information.novelty import Traits
from pyro_ib.methods.mib_measuring import BATCH_ROWS, MeasuredViews
from pyro_ib.models.mib import MIBModel
from pyro_ib.nn.augment import ImageAugmentation, TableMasking
from pyro_ib.nn.networks import view_encoder
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs
from pyro_ib.utils.screening import in_order, tamed

CRITICS = ("jensen-shannon", "infonce")


class MIB(MeasuredViews):
    """The Multi-view Information Bottleneck, which learns codes without labels from two views of each item.

    Views are different records of one thing, such as an image and its caption, or two distorted copies of one
    image. Each view is encoded as a Gaussian code. A *critic* rewards codes from which it can tell which
    views belong together, and training charges β for what a code keeps of its own view alone. What is left is
    what the views share.

    ``model`` and ``guide`` take ``(view_1, view_2, ...)``, or one input if ``features_2`` is left out. A row
    that lacks a view has NaN all through it. There is no target, and so no ``predict``.

    Args:
        features_1: The first view's number of columns, or its ``(channels, height, width)``.
        features_2: The same for the second view. Without it there is one encoder, and two views are made by
            augmenting one input twice.
        *more_features: The same for any further views.
        latent: The width of the code. By default it is that of your encoder, or else 64.
        hidden: The widths of the default encoders' dense layers; by default ``(512,)``, or ``(256,)`` if the
            first view is an image.
        dropout: The chance that the default encoders drop each entry of a view in training. By default it is
            0.3, less for a view of under 60 columns, and 0 for one that is augmented.
        critic: ``"jensen-shannon"``, which classifies each two codes as matched or not, or ``"infonce"``,
            which picks each code's partner out of the batch.
        sharpness: What the critic multiplies the cosine of two codes by, to get their score.
        shared: Whether all views use the same encoder. They must then have one shape.
        augment: Without ``features_2``, a function of a batch that returns a random view of it. By default it
            is ``ImageAugmentation()`` for images and ``TableMasking()`` for tables.
        encoder_1: Your own module for the first view. It gets the view unscaled, and returns features or
            ``(mean, deviation)``. Its weights are never reset, so it may be pretrained.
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
        shapes = [checks.shape("features_1", features_1)]
        shapes += [] if features_2 is None else [checks.shape("features_2", features_2)]
        shapes += [checks.shape("more_features", each) for each in more_features]
        count, owns = max(2, len(shapes)), (encoder_1, encoder_2, *[None] * len(more_features))
        if features_2 is None:
            if more_features:
                raise ValueError("further views need a second, so give features_2")
            augment = augment or (ImageAugmentation() if len(shapes[0]) == 3 else TableMasking())
        elif augment is not None:
            raise ValueError("augment makes two views of one input, so leave features_2 out")
        if shared and (other := next((each for each in shapes if each != shapes[0]), None)):
            raise ValueError(f"views that share an encoder need one shape, not {shapes[0]} and {other}")
        shapes = shapes[:1] if shared else shapes
        if encoder_2 is not None and len(shapes) == 1:
            raise ValueError("this pair has one encoder, so give encoder_1 alone")
        if None not in owns[: len(shapes)]:
            checks.unused("beside your own encoders", hidden=hidden is not None, dropout=dropout is not None)
        hidden = ((256,) if len(shapes[0]) == 3 else (512,)) if hidden is None else hidden
        bodies = [
            view_encoder(shape, checks.layer_widths(shape, hidden), _dropout(dropout, shape, augment))
            if own is None
            else own
            for shape, own in zip(shapes, owns, strict=False)
        ]
        outputs = [probe(body, shape) for body, shape in zip(bodies, shapes, strict=True)]
        latent = _latent_width(latent, outputs)
        encoders = [
            ViewEncoder(
                GaussianEncoder(body, out[0].numel(), latent) if isinstance(out, Tensor) else body, shape
            )
            for body, out, shape in zip(bodies, outputs, shapes, strict=True)
        ]
        # Two tables can share very little, and a β fit for two views of one image would erase it.
        beta = 0.3 if len(shapes[0]) == 3 and augment is not None else 0.03
        # More views are fused for what each adds to the others, which the rate would take away.
        beta = 3e-3 if more_features else beta
        super().__init__(
            MIBModel(latent, critic == "infonce", checks.number("sharpness", sharpness, positive=True)),
            MIBGuide(encoders, augment, count),
            Recipe(Anneal(1e-4, beta, during=(0.1, 0.8)), 2e-3, epochs=(20, 200), steps=300),
            code="z1",
            vectorize=True,
            full_batch=False,
        )
        self.record_arguments(arguments, latent=latent, hidden=hidden, augment=augment)

    def posterior(self, x: Any, view: int | None = 0) -> TorchDistribution:
        """Return the distribution q(z | x) of each row's code, given one view or all. Nothing is augmented.

        Args:
            x: The rows of one view, [rows, ...], or a tuple of all the views.
            view: Which view to encode, counted from 0. With ``None``, ``x`` is a tuple of all the views, and
                each row's posterior is fused from those that it has.

        Returns:
            A diagonal Normal with batch shape [rows] and event shape [latent].
        """
        if view is None:
            views = self.checked(x)
            if views[1] is None:
                raise ValueError("view=None fuses the views, so give x as a tuple of them all")
            each = [self._moments(views[number], number) for number in range(self.guide.count)]
            present = (
                views[-1] if len(views) > len(each) else torch.ones(len(views[0]), len(each), device="cpu")
            )
            return diagonal_normal(*fused(each, present.to(self.like)))
        if view not in range(self.guide.count):
            numbers = "0 or 1" if self.guide.count == 2 else f"from 0 to {self.guide.count - 1}"
            raise ValueError(f"view must be {numbers}, not {view!r}")
        return diagonal_normal(*self._moments(self._view(x, view), view))

    def _view(self, x: Any, view: int) -> Tensor:
        x = x[view] if isinstance(x, tuple) and np.ndim(x[0]) > 1 else x
        x = checks.tensor("x", in_order(x, self.column_names.get(view)))
        with pyro.validation_enabled(True):
            if x.ndim > 1 and (present := checks.present_views((x, x))) is not None and not present.all():
                raise ValueError(
                    f"row {int(present[:, 0].int().argmin())} lacks view {view}; leave it out, "
                    "or fuse the views that each row has by encode(views, view=None)"
                )
            return self.guide.encoder(view).rows(x, f"x, as view {view},")

    def _moments(self, rows: Tensor, view: int) -> tuple[Tensor, Tensor]:
        with self.evaluating():
            laws = [self.guide.encoder(view)(batch.to(self.device)) for batch in rows.split(BATCH_ROWS)]
        return torch.cat([q.mean for q in laws]), torch.cat([q.base_dist.scale for q in laws])

    def encode(self, x: Any, view: int | None = 0) -> Tensor:
        """Return each row's code as a point, to plot, to search among or to use as features.

        Args:
            x: The rows of one view, [rows, ...], or a tuple of all the views.
            view: Which view to encode, counted from 0. With ``None``, ``x`` is a tuple of all the views, and
                each row's code is fused from those that it has.

        Returns:
            The means of ``posterior``, [rows, latent].
        """
        return self.posterior(x, view).mean

    def novelty(self, x: Any) -> Tensor:
        """Score how unlike the training rows each row is, judging by the first view and its code.

        Args:
            x: The rows of the first view, [rows, ...].

        Returns:
            A tensor of shape [rows], in nats. About one validation row in eⁿ scores n or more.
        """
        return self.novelty_of((self._view(x, 0),))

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
        views = self.inputs_for(x)
        found = super().rates(views, draws, seed=seed)
        return (
            found if len(views) == self.guide.count else found.where(views[-1].sum(1).to(found) > 1, math.nan)
        )

    def novelty_features(self, inputs: Inputs) -> Traits:
        first = inputs[0][inputs[-1][:, 0]] if len(inputs) > self.guide.count else inputs[0]
        return Traits(first, self.encode(first), None)

    def prepare(self, data: Any) -> Inputs:
        """Check ``(view_1, view_2, ...)``, or one input."""
        views = list(data) if isinstance(data, tuple | list) else [data]
        if not 1 <= len(views) <= self.guide.count + 1:
            raise ValueError(f"MIB takes its data as (view_1, view_2, ...), not {len(views)} arrays")
        return self.guide.views(*views, *[None] * (len(views) == 1))

    def screened(self, data: Any, training: bool) -> Inputs:
        views, count = self.checked(data), self.guide.count
        return (*(tamed(view, f"view_{n}") for n, view in enumerate(views[:count], 1)), *views[count:])

    def labelled(self, *inputs: Any) -> Tensor | int:
        return len(inputs[0]) if len(inputs) <= self.guide.count else (inputs[-1].sum(1) >= 2).sum()

    def parameter_groups(self, view_1: Tensor, *others: Any) -> list[dict[str, Any]]:
        # Without decay, encoders learn a few hundred pairs by heart.
        matrices = [each for each in self.parameters() if each.ndim > 1]
        return by_decay(self, [(matrices, min(10 / len(view_1), 0.03))], 0.0)

    def adapt(self, *sample: Any) -> None:
        views = [view for view in sample[: self.guide.count] if view is not None]
        views = [torch.cat(views)] if len(self.guide.encoders) == 1 else views
        for number, (encoder, view) in enumerate(zip(self.guide.encoders, views, strict=False), 1):
            if self.arguments.get(f"encoder_{number}") is None:
                encoder.standardize.adapt(view)


def _latent_width(latent: int | None, outputs: Sequence[Any]) -> int:
    laws = [as_law(output) for output in outputs if not isinstance(output, Tensor)]
    if not all(isinstance(getattr(law, "base_dist", None), Normal) for law in laws):
        raise TypeError("an encoder of MIB must return features, (mean, deviation) or a diagonal Normal")
    widths = {law.event_shape[0] for law in laws} | (
        {checks.count("latent", latent)} if latent is not None else set()
    )
    if len(widths) > 1:
        raise ValueError(f"latent and the encoders must agree on the code's width, not {sorted(widths)}")
    return next(iter(widths), 64)


def _dropout(chosen: float | None, shape: Sequence[int], augment: object) -> float:
    if chosen is not None:
        return checks.number("dropout", chosen, below=1)
    # Only in a wide view can other columns stand in for one that is dropped.
    return 0.0 if augment else min(0.3, math.prod(shape) / 200)
