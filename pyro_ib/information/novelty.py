"""How unlike the training rows a row is.

No one sign serves. A code drops what the target does not need, so a row far from all data may get an
ordinary code and a confident class, while a row of an unseen class may be near the data. So there are three:
the row's distance from the training rows, its code's from theirs, and the doubt about its class. Each becomes
a surprise, −log of the share of validation rows that score as high, and their sum becomes one in turn.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

REMEMBERED = 2000
"""The most training rows, and validation rows, that are read."""
CENTRES, DIRECTIONS, LEVELS = 32, 32, 64
WIDEST = 50_000
"""Wider rows or codes, such as large images, are not compared."""
LEAST = 20
"""Fewer validation rows than this set no scale."""


class Traits(NamedTuple):
    rows: Tensor | None
    codes: Tensor
    chances: Tensor | None

    def take(self, rows: Tensor) -> "Traits":
        parts: list[Any] = [each if each is None else each.cpu()[rows] for each in self]
        return Traits(*parts)

    def points(self) -> dict[str, Tensor]:
        parts = {"rows": self.rows, "codes": self.codes}
        return {
            k: v.reshape(len(v), -1).cpu().double().nan_to_num()
            for k, v in parts.items()
            if v is not None and v[0].numel() <= WIDEST
        }


class Usual:
    """Clusters of the training rows and of their codes, and quantiles of each sign. It holds no row."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = dict(tensors)

    @classmethod
    def of(cls, training: Traits, validation: Traits | None = None) -> "Usual":
        if validation is None or len(validation.codes) < LEAST:
            apart = (
                torch.randperm(len(training.codes), generator=torch.Generator().manual_seed(0), device="cpu")
                % 3
                == 2
            )
            if not apart.any():
                raise ValueError("novelty needs at least 3 training rows")
            training, validation = training.take(~apart), training.take(apart)
        clouds = {kind: _cloud(points, kind == "rows") for kind, points in training.points().items()}
        found = cls({f"{kind}.{name}": part for kind in clouds for name, part in clouds[kind].items()})
        signs = found._signs(validation)
        found.tensors |= {f"{kind}.levels": _levels(values) for kind, values in signs.items()}
        found.tensors["sum.levels"] = _levels(found._summed(signs))
        return found

    def borrow_scale(self, other: "Usual") -> None:
        """Take the quantiles of a like fit that had validation rows, where this one trained on them."""
        self.tensors |= {name: each for name, each in other.tensors.items() if name.endswith(".levels")}

    def novelty(self, traits: Traits) -> Tensor:
        return _surprise(self._summed(self._signs(traits)), self.tensors["sum.levels"])

    def _signs(self, traits: Traits) -> dict[str, Tensor]:
        signs = {kind: self._distance(kind, points) for kind, points in traits.points().items()}
        if traits.chances is not None:
            top = traits.chances.cpu().double().reshape(len(traits.codes), -1, traits.chances.shape[-1])
            signs["doubt"] = top.sort(-1).values[..., :-1].sum(-1).mean(-1).logit(1e-30)
        return signs

    def _summed(self, signs: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([_surprise(v, self.tensors[f"{kind}.levels"]) for kind, v in signs.items()]).sum(0)

    def _distance(self, kind: str, points: Tensor) -> Tensor:
        """Return the log of the squared Mahalanobis distance to the nearest centre."""
        loc, scale, centres, axes = (self.tensors[f"{kind}.{n}"] for n in ("loc", "scale", "centres", "axes"))
        if points.shape[1] != len(loc):
            raise ValueError(f"novelty needs rows of {len(loc)} numbers, as in fit, not {points.shape[1]}")
        points, centres = (points - loc) / scale, centres.double()
        along = torch.cdist(points @ axes.double(), centres @ axes.double()).square()
        return (torch.cdist(points, centres).square() - along).amin(1).clamp(min=0).add(1e-6).log()


def _cloud(points: Tensor, own_units: bool) -> dict[str, Tensor]:
    """Fit k-means, and one covariance around all its centres: a few directions, and noise in the rest."""
    stream, loc = torch.Generator().manual_seed(0), points.median(0).values
    # The range of all but the extremes is a unit that neither an outlier nor a rare value upsets.
    ends = points.sort(0).values[[len(points) // 200, -1 - len(points) // 200]]
    scale = ends[1] - ends[0]
    scale = scale.where((scale > 0) & own_units, scale.max() if scale.any() else 1.0)
    points = ((points - loc) / scale).clamp(-2, 2).float()
    centres = points[
        torch.randperm(len(points), generator=stream, device="cpu")[: min(CENTRES, 1 + len(points) // 20)]
    ]
    for _ in range(8):
        nearest = torch.cdist(points, centres).argmin(1)
        counts = nearest.bincount(minlength=len(centres))
        centres = (torch.zeros_like(centres).index_add_(0, nearest, points) / counts[:, None])[counts > 0]
    rest = points - centres[torch.cdist(points, centres).argmin(1)]
    basis = torch.randn(rest.shape[1], min(DIRECTIONS, *rest.shape), generator=stream, device="cpu")
    for _ in range(3):
        basis = torch.linalg.qr(rest.T @ (rest @ basis)).Q
    spreads, turn = torch.linalg.eigh((rest @ basis).T @ (rest @ basis) / len(rest))
    total = rest.square().mean(0).sum()
    noise = max((total - spreads.sum()).item(), 0.02 * total.item(), 1e-8) / rest.shape[1]
    shrunk = (spreads.clamp(min=0) / (spreads.clamp(min=0) + noise)).sqrt()
    # A centre of one row would be that row, so the smallest clusters are not kept.
    counts = counts[counts > 0]
    centres = centres[counts >= min(3, int(counts.max()))]
    return {"loc": loc, "scale": scale, "centres": centres, "axes": basis @ turn * shrunk}


def _levels(values: Tensor) -> Tensor:
    """Return [2, levels]: rising values, and the surprise of each. The last lies on an exponential tail."""
    top = max(math.log(len(values) / 4), 0.7)
    surprises = torch.linspace(0, top, LEVELS, dtype=torch.float64, device="cpu")
    knots = values.quantile(1 - (-surprises).exp()) + 0.01 * surprises  # Ties make no cliff.
    slope = (knots[-1] - knots[LEVELS // 3]) / (top - surprises[LEVELS // 3])
    return torch.stack(
        [torch.cat([knots, knots[-1:] + slope.clamp(min=1e-3)]), torch.cat([surprises, surprises[-1:] + 1])]
    )


def _surprise(values: Tensor, levels: Tensor) -> Tensor:
    knots, surprises = levels
    right = torch.searchsorted(knots, values.contiguous()).clamp(1, len(knots) - 1)
    share = (values - knots[right - 1]) / (knots[right] - knots[right - 1]).clamp(min=1e-12)
    return torch.lerp(surprises[right - 1], surprises[right], share).clamp(min=0)
