"""A summary of a set of points that holds none of them: k-means centres, and one covariance around those."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

MOST_CENTRES = 32
POINTS_A_CENTRE = 20
SMALLEST_CLUSTER = 5
"""The fewest distinct points that a stored centre is the mean of, unless there are no more."""
KMEANS_STEPS = 8
DIRECTIONS = 32
"""The rank of the covariance, beside its isotropic noise."""
POWER_STEPS = 3
LEAST_NOISE = 0.2
"""The isotropic noise is at least this share of the variance, so that no rare direction decides alone."""
RESOLUTION = 1e-3
"""Points that agree to this share of each column's range are copies."""


@dataclass(frozen=True)
class Clusters:
    """Measures how far a point lies from the points that it was fitted to.

    Attributes:
        loc: Each column's origin.
        scale: Each column's unit.
        centres: [clusters, columns], in those units.
        axes: [columns, directions]. Each direction's squared length is the share of a squared distance along
            it that the covariance explains.
    """

    loc: Tensor
    scale: Tensor
    centres: Tensor
    axes: Tensor

    @classmethod
    def fit(cls, points: Tensor, *, one_unit: bool) -> Self:
        """Summarise [points, columns]. Copies count once, so that no centre is a repeated point.

        Args:
            one_unit: Whether all columns are in one unit, as a code's are.
        """
        generator = torch.Generator().manual_seed(0)
        low, high = _usual_range(points)
        scale = high - low
        widest = scale.max() if scale.any() else 1.0
        scale = scale.where((scale > 0) & (not one_unit), widest)
        points = points[_distinct((points - low) / scale, generator)]
        loc = points.clamp(low, high).mean(0)
        points = ((points - loc) / scale).clamp(-2, 2).float()

        centres = _kmeans(points, generator)
        residuals = points - centres[_nearest(points, centres)]
        if len(points) < 2 * SMALLEST_CLUSTER:  # The directions of so few would give them away.
            return cls(loc, scale, centres, residuals.new_zeros(points.shape[1], 1))
        return cls(loc, scale, centres, _axes(residuals, generator))

    def log_distance(self, points: Tensor) -> Tensor:
        """Return the log of the squared Mahalanobis distance to the nearest centre, up to a constant."""
        if points.shape[1] != len(self.loc):
            raise ValueError(
                f"novelty needs rows of {len(self.loc)} numbers, as in fit, not {points.shape[1]}"
            )
        points = (points - self.loc) / self.scale
        centres, axes = self.centres.double(), self.axes.double()
        explained = torch.cdist(points @ axes, centres @ axes).square()
        distances = torch.cdist(points, centres).square() - explained
        return (distances.amin(1).clamp(min=0) + 1e-6).log()


def _usual_range(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ends of each column's middle 99%, which neither an outlier nor a rare value upsets."""
    extremes = 1 + len(points) // 200
    columns = points.T.contiguous()
    low = columns.topk(extremes, largest=False).values[:, -1]
    high = columns.topk(extremes).values[:, -1]
    return low, high


def _distinct(scaled: Tensor, generator: torch.Generator) -> Tensor:
    """Return the place of one point out of each set of copies."""
    weights = torch.randint(1, 2**24, scaled.shape[1:], generator=generator, device="cpu")
    hashes = (scaled / RESOLUTION).round().clamp(-1e4, 1e4) @ weights.double()  # Exact in float64.
    ordered, places = hashes.sort(stable=True)
    is_first = torch.cat([ordered.new_ones(1), ordered.diff()]) != 0
    return places[is_first]


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    return torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)


def _kmeans(points: Tensor, generator: torch.Generator) -> Tensor:
    """Return the centres of the clusters that are large enough, or else the mean of all the points."""
    count = min(MOST_CENTRES, 1 + len(points) // POINTS_A_CENTRE)
    centres = points[torch.randperm(len(points), generator=generator, device="cpu")[:count]]
    for _ in range(KMEANS_STEPS):
        nearest = _nearest(points, centres)
        sizes = nearest.bincount(minlength=len(centres))
        sums = torch.zeros_like(centres).index_add_(0, nearest, points)
        centres, sizes = (sums / sizes[:, None])[sizes > 0], sizes[sizes > 0]
    large = centres[sizes >= SMALLEST_CLUSTER]
    return large if len(large) else points.mean(0, keepdim=True)


def _axes(residuals: Tensor, generator: torch.Generator) -> Tensor:
    """Fit a few principal directions by power iteration, and isotropic noise to what they leave."""
    columns = residuals.shape[1]
    basis = torch.randn(columns, min(DIRECTIONS, *residuals.shape), generator=generator, device="cpu")
    for _ in range(POWER_STEPS):
        basis = torch.linalg.qr(residuals.T @ (residuals @ basis)).Q
    projected = residuals @ basis
    variances, rotation = torch.linalg.eigh(projected.T @ projected / len(residuals))
    variances = variances.clamp(min=0)
    total = residuals.square().mean(0).sum().item()
    noise = max(total - variances.sum().item(), LEAST_NOISE * total, 1e-8) / columns
    return basis @ rotation * (variances / (variances + noise)).sqrt()
