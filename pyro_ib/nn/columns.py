"""A small network for each column, or group of columns, all run as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

PIECES = 32
BLOCK_CELLS = 2**22
"""The size of the pieces in which a large table is sorted, or encoded without gradients."""
FEWEST_BLOCK_ROWS = 32


class PiecewiseLinear(nn.Module):
    """Encodes each column by how far it has come between each two of its quantiles, from 0 to 1.

    A linear layer can make any curve from that, and neither a column's unit nor its outliers matter. Until
    ``adapt``, columns are taken for standard Normal.
    """

    starts: Tensor
    slopes: Tensor
    weights: Tensor
    """They give each column's encoding the same size, and silence the pieces between equal quantiles."""

    def __init__(self, columns: int) -> None:
        super().__init__()
        for name in ("starts", "slopes", "weights"):
            self.register_buffer(name, torch.zeros(columns, PIECES))
        self.adapt(torch.special.ndtri(torch.linspace(0.001, 0.999, 1000))[:, None])

    def adapt(self, x: Tensor) -> None:
        """Read the quantiles off ``x``, [rows, columns], or off one column that serves for all."""
        ranks = torch.linspace(0, len(x) - 1, PIECES + 1, device="cpu").round().long()
        blocks = x.detach().split(max(BLOCK_CELLS // len(x), 1), dim=1)
        quantiles = torch.cat([block.sort(0).values[ranks].T for block in blocks])
        widths = quantiles.diff()
        used = widths > 0
        self.starts.copy_(quantiles[:, :-1])
        self.slopes.copy_(widths.reciprocal().where(used, 0))
        self.weights.copy_(2 * used / used.sum(1, keepdim=True).clamp(min=1).sqrt())

    def forward(self, x: Tensor) -> Tensor:
        """Return [columns, rows, pieces]. That is the network's largest tensor, so it is made only once."""
        offsets = x.T.contiguous()[..., None] - self.starts[:, None]
        shares = offsets.mul_(self.slopes[:, None]).clamp_(0, 1)
        return shares.sub_(0.5).mul_(self.weights[:, None])


class StackedLinear(nn.Module):
    """``count`` linear maps, from [count, rows, inputs] to [count, rows, outputs]."""

    def __init__(self, count: int, inputs: int, outputs: int, initial_std: float) -> None:
        super().__init__()
        self.initial_std = initial_std
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.initial_std)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class ColumnNetworks(nn.Module):
    """Maps [rows, columns] to [rows, groups, outputs]. No group's output depends on another's columns."""

    group: Tensor
    """Each column's group."""

    def __init__(self, groups: Sequence[Sequence[int]], outputs: int, hidden: int = 16) -> None:
        super().__init__()
        group_of = {column: number for number, columns in enumerate(groups) for column in columns}
        in_order = [group_of[column] for column in sorted(group_of)]
        self.register_buffer("group", torch.tensor(in_order), persistent=False)
        self.each_column_is_a_group = in_order == list(range(len(in_order)))
        self.ramps = PiecewiseLinear(len(in_order))
        self.first = StackedLinear(len(in_order), PIECES, hidden, 0.5)
        self.second = StackedLinear(len(groups), hidden, outputs, hidden**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        most_rows = max(BLOCK_CELLS // (PIECES * x.shape[1]), FEWEST_BLOCK_ROWS)
        if torch.is_grad_enabled() or len(x) <= most_rows:
            return self._encode(x)
        return torch.cat([self._encode(block) for block in x.split(most_rows)])

    def _encode(self, x: Tensor) -> Tensor:
        state = self.first(self.ramps(x))
        if not self.each_column_is_a_group:
            sums = state.new_zeros(len(self.second.weight), *state.shape[1:])
            state = sums.index_add_(0, self.group, state)
        return self.second(nn.functional.silu(state)).transpose(0, 1)
