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

from pyro_ib import checks
from pyro_ib.guides.encoders import as_law, probe
from pyro_ib.guides.vdb import NearPriorEncoder
from pyro_ib.methods.discriminator import Discriminator
from pyro_ib.models.vdb import LinearHead
from pyro_ib.nn.adversarial import discriminator_body
from pyro_ib.tracing.draws import BATCH_ROWS

HIDDEN = (128, 128)


class VDB(Discriminator):
    """A discriminator between real and generated rows, held to a budget by dual ascent.

    Args:
        in_features: The number of columns, or ``(channels, height, width)`` for a convolutional encoder.
        max_rate: I_c, in nats per row; ``None`` keeps β at 0.
        latent: The width of the code.
        hidden: The widths of the default encoder's dense layers.
        encoder: Your own module, as for ``VIB``. If it returns a law, that sets the code's width.
        gradient_penalty: The weight of the logit's mean squared gradient on real rows.
        step_size: α; by default as in ``DualAscent``, which settles within a few hundred steps.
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
        self._built_from(arguments)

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
        """Return the mean of −log D at the code's mean. It trains only what made the rows."""
        with self._frozen():
            return nn.functional.softplus(-self._logits(self._rows(generated, "generated"))).mean()

    def reward(self, x: Any) -> Tensor:
        """Return −log(1 − D) at the code's mean, [rows]: positive, and higher for rows that look real."""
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
        if self._arguments["encoder"] is None:
            self.guide.standardize.adapt(x)
