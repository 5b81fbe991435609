"""How unlike the training rows a row is.

No one score serves. A code drops what the target does not need, so a row far from all data may get an
ordinary code and a confident class, while a row of an unseen class may be near the data. So there are three:
the row's distance from the training rows, its code's from theirs, and the uncertainty about its class. Each
becomes a surprise, −log of the share of calibration rows that score as high, and their sum becomes one in
turn.

Calibration rows must be as new to each score as a user's later rows are. Validation rows are. Training rows
are not new to the network, so without validation rows only the first score is used: its clusters are fitted
to two thirds of the training rows, and it is calibrated on the rest.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pyro_ib.information.clusters import Clusters
from pyro_ib.information.units import units_of
from pyro_ib.utils.inputs import Inputs, leaves, rows_in, select, spaced
from pyro_ib.utils.sparse import SparseTable

MOST_ROWS = 2000
"""The most training rows, and validation rows, that are read."""
MOST_CELLS = 2**23
"""The most numbers that are held at once, which makes that fewer for wide rows."""
FEWEST_VALIDATION_ROWS = 20
MOST_COLUMNS = 50_000
"""Of wider rows, such as large images, evenly spaced numbers are compared."""
TOKEN_BUCKETS = 256
SERIES_BLOCKS = 6
"""Rows that resemble their neighbours are cut into this few blocks, so that few lie beside a cut."""
LEVELS = 64


Rows = Tensor | Mapping[str, Tensor] | SparseTable


class NoveltyFeatures(NamedTuple):
    """What novelty looks at in some rows. The two functions are called only if they are needed.

    Attributes:
        rows: The rows as no trained network has shaped them: a tensor, a dict of tensors or a sparse table.
        codes: Returns their codes.
        probabilities: Returns their classes' probabilities, or ``None`` if there are no classes.
    """

    rows: Rows
    codes: Callable[[], Tensor]
    probabilities: Callable[[], Tensor | None] = lambda: None


Describe = Callable[[Inputs], NoveltyFeatures]


class NoveltyReference:
    """What the training rows are like. It holds no row.

    Attributes:
        tensors: The ``Clusters`` of ``"rows"`` and of ``"codes"``, as in ``"rows.centres"``, and the
            calibration of each score in use and of their sum, as in ``"rows.levels"``.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = dict(tensors)

    @classmethod
    def fit(cls, describe: Describe, training: Inputs, validation: Inputs | None = None) -> Self:
        """Summarise the ``training`` rows, and calibrate on the ``validation`` rows if there are enough."""
        most = min(MOST_ROWS, _rows_at_once(training))
        training = spaced(training, most)
        features = describe(training)
        rows = _vectors(features.rows)
        reference = cls({})
        if validation is None or rows_in(validation) < FEWEST_VALIDATION_ROWS:
            # The targets show a table that is only sorted. A pair may have left rows out, as MIB does.
            fitted, calibrating = _split(training if len(rows) == rows_in(training) else (rows,))
            clusters = Clusters.fit(rows[fitted], one_unit=False)
            reference._keep("rows", clusters)
            reference._calibrate({"rows": clusters.log_distance(rows[calibrating])})
        else:
            reference._keep("rows", Clusters.fit(rows, one_unit=False))
            reference._keep("codes", Clusters.fit(_points(features.codes()), one_unit=True))
            reference._calibrate(reference._scores(describe(spaced(validation, most))))
        return reference

    def borrow_calibration(self, other: "NoveltyReference") -> None:
        """Take the calibration of a like fit that held the validation rows out, where this one did not."""
        self.tensors |= {name: each for name, each in other.tensors.items() if name.endswith(".levels")}

    def novelty(self, describe: Describe, inputs: Inputs) -> Tensor:
        """Return each row's surprise, in nats."""
        step = _rows_at_once(inputs)
        batches = (select(inputs, slice(start, start + step)) for start in range(0, rows_in(inputs), step))
        sums = [self._summed(self._scores(describe(batch))) for batch in batches]
        return _surprise(torch.cat(sums), self.tensors["sum.levels"])

    def _keep(self, kind: str, clusters: Clusters) -> None:
        self.tensors |= {f"{kind}.{name}": part for name, part in vars(clusters).items()}

    def _clusters(self, kind: str) -> Clusters:
        return Clusters(*(self.tensors[f"{kind}.{field.name}"] for field in fields(Clusters)))

    def _scores(self, features: NoveltyFeatures) -> dict[str, Tensor]:
        scores = {}
        if "rows.centres" in self.tensors:
            scores["rows"] = self._clusters("rows").log_distance(_vectors(features.rows))
        if "codes.centres" in self.tensors:
            scores["codes"] = self._clusters("codes").log_distance(_points(features.codes()))
            if (probabilities := features.probabilities()) is not None:
                scores["doubt"] = _log_odds_of_error(probabilities)
        return scores

    def _calibrate(self, scores: Mapping[str, Tensor]) -> None:
        self.tensors |= {f"{kind}.levels": _levels(values) for kind, values in scores.items()}
        self.tensors["sum.levels"] = _levels(self._summed(scores))

    def _summed(self, scores: Mapping[str, Tensor]) -> Tensor:
        surprises = [_surprise(values, self.tensors[f"{kind}.levels"]) for kind, values in scores.items()]
        return torch.stack(surprises).sum(0)


def _rows_at_once(inputs: Inputs) -> int:
    arrays = [part for part in leaves(inputs) if isinstance(part, Tensor | SparseTable)]
    width = sum(math.prod(part.shape[1:]) for part in arrays)
    return max(MOST_CELLS // min(max(width, 1), MOST_COLUMNS), 1)


def _split(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Return two thirds of the rows, and the rest. Copies count once, and neighbours stay together."""
    units = units_of(inputs)
    originals = torch.from_numpy(np.unique(units.together, return_index=True)[1])
    count = len(originals)
    if count < 3:
        return originals, originals
    if units.kind == "blocks":
        turns = torch.arange(count, device="cpu") * SERIES_BLOCKS // count
    else:
        turns = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")
    apart = turns % 3 == 1
    # Neighbours would count one far stretch of a series as many far rows, and so hide the tail.
    stride = max(min(units.reach, int(apart.sum()) // FEWEST_VALIDATION_ROWS), 1)
    return originals[~apart], originals[apart][::stride]


def _vectors(rows: Rows) -> Tensor:
    """Return rows as [rows, numbers]. Integers count as tokens: only which of them occur matters."""
    if isinstance(rows, SparseTable):
        return _points(rows.to(torch.device("cpu")))
    if isinstance(rows, Mapping):
        parts = (rows[name] for name in sorted(rows) if isinstance(rows[name], Tensor))
        return torch.cat([_vectors(_without_length(part)) for part in parts], 1)
    if rows.is_floating_point():
        return _points(rows.to_dense())
    buckets = rows.to_dense().reshape(len(rows), -1).cpu().long() % TOKEN_BUCKETS
    return torch.zeros(len(rows), TOKEN_BUCKETS, dtype=torch.float64, device="cpu").scatter_(1, buckets, 1)


def _without_length(part: Tensor) -> Tensor:
    """Average a sequence of vectors over its length, which may differ from one batch to the next."""
    return part.mean(1) if part.ndim == 3 and part.is_floating_point() else part


def _points(values: Tensor) -> Tensor:
    flat = values.detach().reshape(len(values), -1)
    stride = math.ceil(flat.shape[1] / MOST_COLUMNS)
    return flat[:, ::stride].cpu().double().nan_to_num()


def _log_odds_of_error(probabilities: Tensor) -> Tensor:
    """Return the log-odds that the likeliest class is wrong, by the classifier's own account."""
    by_target = probabilities.cpu().double().reshape(len(probabilities), -1, probabilities.shape[-1])
    others = by_target.sort(-1).values[..., :-1].sum(-1)
    return others.mean(-1).logit(1e-30)


def _levels(values: Tensor) -> Tensor:
    """Return [2, levels]: rising values, and the surprise of each. The last lies on an exponential tail."""
    count = len(values)
    top = max(math.log(count / 4), 0.7)
    surprises = torch.linspace(0, top, LEVELS, dtype=torch.float64, device="cpu")
    # A new value passes the k-th of n with probability 1 − k / (n + 1).
    ranks = (count + 1) * (1 - (-surprises).exp())
    knots = values.quantile(((ranks - 1) / max(count - 1, 1)).clamp(0, 1))
    knots += 0.01 * surprises  # Ties make no cliff.
    slope = (knots[-1] - knots[LEVELS // 3]) / (top - surprises[LEVELS // 3])
    slope = slope.clamp(min=1 / count)  # A few values show no tail.
    knots = torch.cat([knots, knots[-1:] + slope])
    return torch.stack([knots, torch.cat([surprises, surprises[-1:] + 1])])


def _surprise(values: Tensor, levels: Tensor) -> Tensor:
    """Interpolate between the ``levels``, and extend their ends in straight lines."""
    knots, surprises = levels
    right = torch.searchsorted(knots, values.contiguous()).clamp(1, len(knots) - 1)
    share = (values - knots[right - 1]) / (knots[right] - knots[right - 1]).clamp(min=1e-12)
    return torch.lerp(surprises[right - 1], surprises[right], share).clamp(min=0)
