r"""The model of attribution (Schulz et al., 2020): a frozen network, whose layer is replaced by a latent.

.. math:: z \sim r(z) = N(m, s^2), \qquad y \sim p(y \mid f(z))

Here f is the network above the layer, and m and s are the layer's statistics on reference inputs. With the
guide's q, each input's mask minimises

.. math:: -E_q \log p(y \mid f(z)) + \beta \, KL(q(z \mid x) \,\|\, r(z)).

The KL is a sum over the layer's k units, which are positions by channels. Its sum over the channels at one
position is that position's attribution. Nothing in the model is trained.

It departs from the paper in three ways. The statistics are each channel's and not each unit's, so a few dozen
reference inputs are enough. The floor of s is relative to the other channels. And the default β is
log(classes) / k, or 2 / k for a table, in place of 10 / k.
"""

import math
from collections.abc import Callable, Iterable

import pyro
import torch
from pyro.distributions import Categorical, Normal
from torch import Tensor

from pyro_ib.core.program import Program
from pyro_ib.nn.explained import ExplainedBatch
from pyro_ib.nn.layouts import Layout
from pyro_ib.utils.buildable import Buildable

Loss = Callable[[Tensor, Tensor], Tensor]
CLASSES, REGRESSION = "cross_entropy", "squared_error"
SCALE_FLOOR = 0.01
"""The least standard deviation of a channel, as a share of the mean over the channels."""


class AttributionModel(Program):
    """Draws ``z`` from the prior, runs the rest of the network on it, and observes ``y``.

    ``y`` is a class, or Normal around the output with that output's standard deviation on the reference
    inputs. A user's ``loss`` takes the place of its negative log-likelihood.
    """

    def __init__(self, prior: "ReferencePrior", loss: str | Loss) -> None:
        super().__init__()
        self.prior = prior
        self.loss = loss

    def forward(self, batch: ExplainedBatch, target: Tensor) -> None:
        with pyro.plate("rows", batch.rows, dim=-1):
            z = pyro.sample("z", self.prior(batch.positions.kinds).to_event(2))
            output = batch.output_given(z)
            if callable(self.loss):
                pyro.factor("y", -_loss_of_each_row(self.loss, output, target, z.shape[:-2]))
            elif self.loss == CLASSES:
                pyro.sample("y", Categorical(logits=self.logits(output)), obs=target)
            else:
                pyro.sample("y", Normal(output, self.prior.output_scale.to(output)).to_event(1), obs=target)

    def logits(self, output: Tensor) -> Tensor:
        """Return a classifier's logits, also if it ends in a softmax."""
        if self.prior.gives_probabilities:
            return output.clamp(min=torch.finfo(output.dtype).tiny).log()
        return output


class ReferencePrior(Buildable):
    """Independent Normals, with each channel's mean and standard deviation on the reference inputs.

    All pixels share their statistics, and so do all ordinary tokens. Each special token, and each column of
    a table, is a kind of position with statistics of its own.

    Args:
        layout: Says which kinds of position there are.
        channels: The layer's channels.
        outputs: The size of the last axis of the network's output.
        gives_probabilities: Whether those outputs are probabilities, and not logits.
    """

    loc: Tensor
    scale: Tensor
    output_scale: Tensor

    def __init__(self, layout: Layout, channels: int, outputs: int, gives_probabilities: bool) -> None:
        super().__init__(locals())
        self.layout = layout
        self.gives_probabilities = gives_probabilities
        self.register_buffer("loc", torch.zeros(layout.kinds, channels))
        self.register_buffer("scale", torch.ones(layout.kinds, channels))
        self.register_buffer("output_scale", torch.ones(outputs))

    def forward(self, kinds: Tensor) -> Normal:
        """Return r(z) for positions of the given kinds, with a further axis of channels."""
        return Normal(self.loc[kinds], self.scale[kinds])

    @classmethod
    def estimated(cls, layout: Layout, batches: Iterable[ExplainedBatch]) -> "ReferencePrior":
        """Return the prior of some reference inputs."""
        features, outputs = _Moments(layout.kinds), _Moments(1)
        probabilities = True
        for batch in batches:
            features.add(batch.features, batch.positions.kinds)
            outputs.add(batch.output, torch.zeros((), dtype=torch.long, device="cpu"))
            probabilities = probabilities and _are_probabilities(batch.output)
        loc, scale = features.mean_and_scale()
        output_scale = outputs.mean_and_scale()[1][0]
        if not (scale.isfinite().all() and output_scale.isfinite().all()):
            raise ValueError("the network gives NaN or infinite values on the reference inputs")

        prior = cls(layout, loc.shape[1], len(output_scale), probabilities).to(batch.features)
        prior.load_state_dict({"loc": loc, "scale": scale, "output_scale": output_scale})
        return prior


class _Moments:
    """Sums of values and of their squares for each kind and channel, on the CPU in float64."""

    def __init__(self, kinds: int) -> None:
        self.counts = torch.zeros(kinds, 1, dtype=torch.float64, device="cpu")
        self.sums = self.squares = self.counts

    def add(self, values: Tensor, kinds: Tensor) -> None:
        """Count ``values``, [..., channels], whose kinds broadcast over the other axes."""
        kinds = kinds.cpu().expand(values.shape[:-1]).flatten()
        values = values.cpu().double().flatten(0, -2)
        zeros = values.new_zeros(len(self.counts), values.shape[1])
        self.counts = self.counts + kinds.bincount(minlength=len(zeros))[:, None]
        self.sums = self.sums + zeros.index_add(0, kinds, values)
        self.squares = self.squares + zeros.index_add(0, kinds, values.square())

    def mean_and_scale(self) -> tuple[Tensor, Tensor]:
        """Return the means and the floored standard deviations, each [kinds, channels]."""
        counts = self.counts.clamp(min=1)
        mean = self.sums / counts
        scale = (self.squares / counts - mean.square()).clamp(min=0).sqrt()
        # Where nothing varies beyond rounding, the size of the values stands in for their spread.
        spread, size = scale.mean(1, keepdim=True), mean.abs().mean(1, keepdim=True)
        spread = spread.where(spread > 1e-7 * size, size.where(size > 0, 1.0))
        return mean, scale.maximum(SCALE_FLOOR * spread)


def _are_probabilities(output: Tensor) -> bool:
    sums_to_one = ((output.sum(-1) - 1).abs() < 0.01).all()
    return output.shape[-1] > 1 and bool(sums_to_one & (output >= 0).all())


def _loss_of_each_row(loss: Loss, output: Tensor, target: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Call a user's loss with the draws laid along the rows, and return its values in ``shape``."""
    output = output.flatten(0, len(shape) - 1)
    values = loss(output, torch.cat([target] * math.prod(shape[:-1])))
    if not isinstance(values, Tensor) or values.shape[:1] != (len(output),):
        raise ValueError("loss must return a value for each row, as torch's losses do with reduction='none'")
    return values.reshape(*shape, -1).sum(-1)
