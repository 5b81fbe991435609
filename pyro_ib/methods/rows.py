"""What VIB, CEB and DistributedIB share: rows that one encoder reads, and a target for each."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyro_ib.core.draws import BATCH_ROWS
from pyro_ib.core.pair import Pair
from pyro_ib.distributions.codes import moments, shared_draws
from pyro_ib.guides.encoders import RowGuide, Rows
from pyro_ib.utils import labels
from pyro_ib.utils.indexes import require_one_order
from pyro_ib.utils.inputs import Inputs, rows_in, select

LABEL_KEYS = ("y", "label", "labels")
ACCURACY_DRAWS = 8
REGRESSION_VALIDATION = 0.15
"""A density can gain without limit by memorising its targets, so this share of the rows chooses the epoch."""


class RowPair(Pair):
    """A pair whose model and guide take ``(x, y=None)``, and whose model has a ``likelihood``."""

    guide: RowGuide

    @property
    def classes(self) -> list[str] | None:
        """The name of each column of ``predict``, or ``None`` if the classes are only numbered."""
        return self.arguments.get("classes")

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
        means = []
        with self.evaluating():
            for start in range(0, rows_in(rows), BATCH_ROWS):
                posterior = self.guide.posterior(select(rows, slice(start, start + BATCH_ROWS)))
                means.append(moments(posterior)[0])
        return torch.cat(means)

    def prepare(self, data: Any) -> Inputs:
        """Check ``x`` or ``(x, y)``. A dict may hold its own targets, as "y", "label" or "labels"."""
        x, y = arrays_in(data, ("x", "y"), type(self).__name__)
        if isinstance(x, Mapping) and y is None:
            x, y = _without_targets(x)
        rows = self.guide.rows(x)
        if y is None:
            return rows, None
        return rows, self.model.likelihood.targets(self._numbered(y), rows_in(rows))

    def _numbered(self, y: ArrayLike) -> Any:
        """Return labels that are strings as class numbers. The first such labels name the classes."""
        count = self.model.likelihood.classes
        text = labels.text_labels(y) if count else None
        if text is None:
            return y
        if self.classes is None:
            if self.trained:
                raise ValueError("y holds strings, but the pair was fitted to class numbers; give those")
            self.arguments["classes"] = labels.sorted_names(text, count)
        return labels.class_numbers(text, self.arguments["classes"])

    def screened(self, data: Any, training: bool) -> Inputs:
        x, y, *group = self.checked(data)
        if y is None:
            return x, y, *group
        if training:
            self.model.likelihood.screen(y)
        return x, self.model.likelihood.winsorised(y), *group

    def labelled(self, *inputs: Any) -> Tensor | int:
        y = inputs[1]
        return 0 if y is None else self.model.likelihood.labelled(y).sum()

    def scores(self, x: Rows, y: Tensor, *group: Tensor) -> dict[str, Tensor]:
        if not self.model.likelihood.classes:
            return {}
        probabilities = self.model.likelihood(self._decoded(x, ACCURACY_DRAWS)).probs.mean(0)
        correct = probabilities.argmax(-1) == y
        return {"accuracy": correct.sum() / (y >= 0).sum().clamp(min=1)}

    def _decoded(self, x: Rows, draws: int) -> Tensor:
        """Return what the likelihood is given for some draws of each row's code, [draws, rows, width]."""
        return shared_draws(self.guide.posterior(x), draws, seed=0)


def arrays_in(data: Any, names: tuple[str, ...], method: str) -> list[Any]:
    """Return a user's data as one array for each of ``names``, with ``None`` for those left off the end."""
    arrays = list(data) if isinstance(data, tuple | list) else [data]
    if not 1 <= len(arrays) <= len(names):
        raise ValueError(f"{method} takes its data as ({', '.join(names)}), not {len(arrays)} arrays")
    require_one_order(arrays, names)
    return arrays + [None] * (len(names) - len(arrays))


def _without_targets(batch: Mapping[str, Any]) -> tuple[Any, Any]:
    """Split a dict into its features and its targets. Features that are only "x" come out of the dict."""
    y = next((batch[key] for key in LABEL_KEYS if key in batch), None)
    features = {key: part for key, part in batch.items() if key not in LABEL_KEYS}
    if list(features) == ["x"]:
        return features["x"], y
    return features, y
