"""Random changes that turn one input into a view of it. Each row gets its own, on its device."""

import math

import torch
from torch import Tensor, nn

from pyro_ib.utils import checks
from pyro_ib.utils.buildable import Buildable


class ImageAugmentation(Buildable):
    """Random distortions of images, with which ``MIB`` makes two views of each one.

    MIB keeps whatever two views share, so each distortion stops it from keeping one trait of style. Call the
    module on a batch, [rows, channels, height, width], to get one of the same shape. Each image gets its own
    affine map, change of stroke and dropped pixels, in evaluation mode too. The defaults suit handwritten
    digits, and 0 turns a distortion off.

    Args:
        rotation: The largest rotation either way, in degrees.
        shear: The largest slant either way, in degrees.
        shift: The largest shift along each side, as a share of that side.
        zoom: The largest change of size, as a share.
        stretch: The largest change in the logarithm of the width alone.
        stroke: The most that bright shapes grow or shrink on each side, as a share of a pixel.
        dropout: The chance that a pixel is set to 0.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> augment = ib.ImageAugmentation(rotation=30, dropout=0.0)
        >>> augment(torch.rand(8, 1, 12, 12)).shape
        torch.Size([8, 1, 12, 12])
        >>> pair = ib.MIB((1, 12, 12), augment=augment)
    """

    def __init__(
        self,
        *,
        rotation: float = 15,
        shear: float = 25,
        shift: float = 0.1,
        zoom: float = 0.15,
        stretch: float = 0.25,
        stroke: float = 0.7,
        dropout: float = 0.2,
    ) -> None:
        super().__init__(locals())
        self.rotation = math.radians(checks.number("rotation", rotation))
        self.shear = math.radians(checks.number("shear", shear, below=90))
        self.shift, self.zoom = checks.number("shift", shift, below=1), checks.number("zoom", zoom, below=1)
        self.stretch, self.stroke = (
            checks.number("stretch", stretch),
            checks.number("stroke", stroke, below=1),
        )
        self.dropout = checks.number("dropout", dropout, below=1)

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4:
            raise ValueError(
                f"images must have shape [rows, channels, height, width], not {list(images.shape)}"
            )
        turn, slant, size, wide, right, down, bold = images.new_empty(7, len(images)).uniform_(-1, 1)
        size, slant, wide = 1 + self.zoom * size, (self.shear * slant).tan(), (self.stretch * wide).exp()
        cos, sin = (self.rotation * turn).cos() / size, (self.rotation * turn).sin() / size
        # The grid runs from -1 to 1 along both sides, whatever their lengths.
        aspect = images.shape[2] / images.shape[3]
        across = [wide * cos, wide * (slant * cos - sin) * aspect, 2 * self.shift * right]
        along = [sin / aspect, slant * sin + cos, 2 * self.shift * down]
        maps = torch.stack(across + along, -1).view(-1, 2, 3)
        grid = nn.functional.affine_grid(maps, list(images.shape), align_corners=False)
        moved = nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        moved = _emboldened(moved, self.stroke * bold.view(-1, 1, 1, 1))
        return moved * torch.rand_like(moved[:, :1]).ge_(self.dropout)


def _emboldened(images: Tensor, amount: Tensor) -> Tensor:
    """Move each pixel towards the brightest of the 3 × 3 around it or, for a negative amount, the darkest."""
    peaks = nn.functional.pad(images * amount.sign(), (1, 1, 1, 1), value=-math.inf)
    peaks = peaks[..., :-2].maximum(peaks[..., 1:-1]).maximum(peaks[..., 2:])
    peaks = peaks[..., :-2, :].maximum(peaks[..., 1:-1, :]).maximum(peaks[..., 2:, :])
    return images.lerp(peaks * amount.sign(), amount.abs())


class TableMasking(Buildable):
    """Random corruption of a table's rows, with which ``MIB`` makes two views of each one.

    Call the module on a batch, [rows, columns], to get one of the same shape. Some entries are replaced by
    the same column's entry in a random row of the batch, which suits columns in any unit.

    Args:
        share: The chance that each entry is replaced, from 0 to below 1.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> masking, table = ib.TableMasking(0.5), torch.randn(1000, 20)
        >>> round((masking(table) != table).float().mean().item(), 1)
        0.5
        >>> pair = ib.MIB(20, augment=masking)
    """

    def __init__(self, share: float = 0.3) -> None:
        super().__init__(locals())
        self.share = checks.number("share", share, below=1)

    def forward(self, table: Tensor) -> Tensor:
        donors = torch.randint(len(table), table.shape, device=table.device)
        return table.where(torch.rand_like(table) >= self.share, table.gather(0, donors))
