"""The 12-bit task of Shwartz-Ziv and Tishby (2017). Its bits are the corners of an icosahedron."""

import torch
from torch import Tensor

LATER_NEIGHBOURS = (
    (1, 3, 5, 10, 11),
    (2, 3, 4, 11),
    (3, 4, 8, 9),
    (8, 10),
    (6, 9, 11),
    (6, 7, 10, 11),
    (7, 9, 11),
    (8, 9, 10),
    (9, 10),
)
OPPOSITES = ((0, 9), (1, 7), (2, 5), (3, 6), (4, 10), (8, 11))


def twelve_bit_task() -> tuple[Tensor, Tensor]:
    """Make the small classification task on which Shwartz-Ziv and Tishby (2017) drew the information plane.

    The inputs are all the patterns of 12 bits, so a measurement on them has no sampling error. A pattern's
    class depends on how many of its bits are set, and on how closely those lie on an icosahedron.

    Returns:
        The patterns in counting order as floats, [4096, 12], and their classes, 0 or 1, [4096]. Both are on
        the CPU.

    Example:
        >>> import pyro_ib as ib
        >>> x, y = ib.twelve_bit_task()
        >>> x.shape
        torch.Size([4096, 12])
        >>> round(ib.entropy(y.bincount(), unit="bits"), 1)
        1.0
    """
    bits = (torch.arange(4096, device="cpu")[:, None] >> torch.arange(11, -1, -1, device="cpu")) & 1
    edges = sum(bits[:, a] * bits[:, b] for a, later in enumerate(LATER_NEIGHBOURS) for b in later)
    ones, clustering = bits.sum(1), 2 * edges - sum(bits[:, a] * bits[:, b] for a, b in OPPOSITES)
    y = (ones >= 8) | ((ones == 7) & (clustering >= 15)) | (((ones == 5) | (ones == 6)) & (clustering >= 12))
    return bits.float(), y.long()
