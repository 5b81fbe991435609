r"""Variational Discriminator Bottleneck (Peng, Kanazawa, Toyer, Abbeel and Levine, 2019).

A discriminator sees a code z, never x, and may keep at most :math:`I_c` nats of a row:

.. math:: \min \; E_{real}[-\log D(z)] + E_{generated}[-\log(1 - D(z))] + \beta (K - I_c),
          \qquad \beta \leftarrow \max(0, \beta + \alpha (K - I_c)),

where K is the mean of :math:`KL(q(z \mid x) \| N(0, I))` over an equal mix of both kinds of row. The
site ``y`` gives the first two terms and the site ``z`` gives K. The constant :math:`\beta I_c` is left out.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pyro_ib.core.draws import BATCH_ROWS
from pyro_ib.guides.encoders import as_law, probe
from pyro_ib.guides.vdb import NearPriorEncoder
from pyro_ib.methods.discriminator import Discriminator
from pyro_ib.models.vdb import LinearHead
from pyro_ib.nn.adversarial import discriminator_body
from pyro_ib.utils import checks

HIDDEN = (128, 128)


class VDB(Discriminator):
    """A discriminator between real and generated rows, for a GAN or an imitation learner.

    A discriminator that is never wrong gives its opponent nothing to learn from. This one sees only a noisy
    code of each row, and β rises or falls until the code keeps ``max_rate`` nats, which limits how sure
    it can be.

    Args:
        in_features: The number of columns, or ``(channels, height, width)`` for a convolutional encoder.
        max_rate: The budget I_c, in nats per row; ``None`` keeps β at 0.
        latent: The width of the code.
        hidden: The widths of the default encoder's dense layers.
        encoder: Your own module, as for ``VIB``. If it returns a law, that sets the code's width.
        gradient_penalty: The weight of the logit's mean squared gradient on real rows, which keeps the
            discriminator smooth.
        step_size: How far β moves in a step for each nat over the budget; by default as in ``DualAscent``,
            which settles within a few hundred steps.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> real, generated = torch.randn(32, 4) + 1, torch.randn(32, 4)
        >>> x, is_real = torch.cat([real, generated]), torch.arange(64) < 32
        >>> pair = ib.VDB(4, max_rate=0.5)
        >>> history = ib.fit(pair, (x, is_real), epochs=2, progress=False)
        >>> pair.reward(generated).shape
        torch.Size([32])
    """

    def __init__(
        self,
        in_features: int | Sequence[int],
        max_rate: float | None = 0.5,
        *,
        latent: int = 8,
        hidden: Sequence[int] = HIDDEN,
        encoder: nn.Module | None = None,
        gradient_penalty: float = 0.0,
        step_size: float | None = None,
    ) -> None:
        arguments, shape = dict(locals()), checks.shape("in_features", in_features)
        checks.unused("beside your own encoder", hidden=encoder is not None and hidden != HIDDEN)
        self._assemble(
            arguments,
            shape,
            discriminator_body(shape, checks.layer_widths(shape, hidden)) if encoder is None else encoder,
        )
        self.record_arguments(arguments)

    def _assemble(self, arguments: dict[str, Any], shape: Sequence[int], body: nn.Module) -> None:
        output, latent = probe(body, shape), checks.count("latent", arguments["latent"])
        if isinstance(output, Tensor):
            body = NearPriorEncoder(body, output[0].numel(), latent)
        else:
            width = as_law(output).event_shape[0]
            checks.unused("beside an encoder that returns a law", latent=latent not in (8, width))
            latent = width
        super().__init__(arguments, shape, body, latent, LinearHead(latent))

    def generator_loss(self, generated: Any) -> Tensor:
        """Return the loss that trains a generator to pass for real: the mean of −log D at the code's mean.

        No gradient reaches the discriminator.

        Args:
            generated: A batch of rows, still attached to the network that made them.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> generator = torch.nn.Linear(2, 4)
            >>> ib.VDB(4).generator_loss(generator(torch.randn(8, 2))).backward()
            >>> generator.weight.grad.shape
            torch.Size([4, 2])
        """
        with self._frozen():
            return nn.functional.softplus(-self._logits(self._rows(generated, "generated"))).mean()

    def reward(self, x: Any) -> Tensor:
        """Return a reward for each row, [rows], which is positive, and higher for rows that look real.

        It is −log(1 − D) at the code's mean, and has no gradient.

        Args:
            x: The rows to pay for.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> ib.VDB(4).reward(torch.randn(8, 4)).shape
            torch.Size([8])
        """
        with torch.no_grad(), self._frozen():
            logits = torch.cat([self._logits(rows) for rows in self._rows(x, "x").split(BATCH_ROWS)])
        return nn.functional.softplus(logits)

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        """Keep gradients from the discriminator's weights, and its running statistics as they are."""
        parts = (self.model, self.guide)
        learning = [each for part in parts for each in part.parameters() if each.requires_grad]
        training = [each for part in parts for each in part.modules() if each.training]

        def switch(on: bool) -> None:
            for parameter in learning:
                parameter.requires_grad_(on)
            for module in training:
                module.training = on

        switch(False)
        try:
            yield
        finally:
            switch(True)

    def adapt(self, x: Tensor, y: Tensor | None = None) -> None:
        """Take the default encoder's shift and scale from the data. ``fit`` calls this before its first step.

        Args:
            x: A sample of the training rows.
            y: Their labels, which the scaling does not depend on.
        """
        if self.arguments["encoder"] is None:
            self.guide.standardize.adapt(x)
