"""What pairs share whose guide encodes rows by one module."""

from collections.abc import Mapping
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyro_ib.core.draws import BATCH_ROWS
from pyro_ib.core.pair import Pair
from pyro_ib.distributions.codes import moments, shared_draws
from pyro_ib.utils.inputs import Inputs, rows_in, select
from pyro_ib.utils.screening import tamed

LABEL_KEYS = ("y", "label", "labels")


class CodedRows(Pair):
    """Its posterior needs no trace, so the encoder runs exactly once on each row."""

    guide: Any

    def screened(self, data: Any, training: bool) -> Inputs:
        x, *rest = self.checked(data)
        # Rows that are said to be scaled, and are, need no second look.
        if (
            self.arguments.get("standardize") is False
            and isinstance(x, Tensor)
            and max(x.max(), -x.min()) < 30
        ):
            return x, *rest
        return tamed(x, "x" if training else "the validation x"), *rest

    def posterior(self, x: Any) -> TorchDistribution:
        """Return the distribution q(z | x) of each row's code, which shows its noise as well as its mean.

        Args:
            x: The rows, [rows, features], or images, [rows, channels, height, width].

        Returns:
            A Pyro distribution with batch shape [rows] and event shape [latent].
        """
        rows = self.inputs_for(x)[0]
        with self.evaluating():
            return self.guide.posterior(rows)

    def encode(self, x: Any) -> Tensor:
        """Return each row's code as a point, to plot or to use as features.

        Args:
            x: The rows, [rows, features], or images, [rows, channels, height, width].

        Returns:
            The means of the code's posterior, [rows, latent]. If they have no closed form, draws estimate
            them.
        """
        rows = self.inputs_for(x)[0]
        batches = (select(rows, slice(i, i + BATCH_ROWS)) for i in range(0, rows_in(rows), BATCH_ROWS))
        with self.evaluating():
            return torch.cat([moments(self.guide.posterior(batch))[0] for batch in batches])


class SupervisedRows(CodedRows):
    """``model`` and ``guide`` take ``(x, y=None)``."""

    model: Any

    def prepare(self, data: Any) -> Inputs:
        """Check ``x`` or ``(x, y)``. A dict may hold its own targets, as "y", "label" or "labels"."""
        parts = list(data) if isinstance(data, tuple | list) else [data]
        if len(parts) not in (1, 2):
            raise ValueError(f"{type(self).__name__} takes its data as (x, y), not {len(parts)} arrays")
        x, y = [*parts, None][:2]
        if isinstance(x, Mapping) and y is None:
            y = next((x[key] for key in LABEL_KEYS if key in x), None)
            x = {key: part for key, part in x.items() if key not in LABEL_KEYS}
            x = x["x"] if list(x) == ["x"] else x
        rows = self.guide.rows(x)
        return rows, None if y is None else self.model.targets(y, rows_in(rows))

    def screened(self, data: Any, training: bool) -> Inputs:
        inputs = super().screened(data, training)
        if training and inputs[1] is not None:
            self.model.likelihood.screen(inputs[1])
        return inputs

    def labelled(self, *inputs: Any) -> Tensor | int:
        return 0 if inputs[1] is None else self.model.likelihood.labelled(inputs[1]).sum()

    def scores(self, x: Any, y: Tensor, *_: Any) -> dict[str, Tensor]:
        if not self.model.likelihood.classes:
            return {}
        chances = self.model.likelihood(self._decoded(x, 8)).probs.mean(0)
        return {"accuracy": (chances.argmax(-1) == y).sum() / (y >= 0).sum().clamp(min=1)}

    def _decoded(self, x: Any, draws: int) -> Tensor:
        return self.model.decoded(shared_draws(self.guide.posterior(x), draws, 0))
