"""A small network for each column, or group of columns, all run as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

KNOTS = 32


class Ramps(nn.Module):
    """Maps each column to ramps between its quantiles, from which a linear layer makes any curve.

    Neither a column's unit nor its outliers matter. Until ``adapt``, columns are taken for standard Normal.
    """

    starts: Tensor
    slopes: Tensor
    weights: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        for name in ("starts", "slopes", "weights"):
            self.register_buffer(name, torch.zeros(columns, KNOTS))
        self.adapt(torch.special.ndtri(torch.linspace(0.001, 0.999, 1000))[:, None].expand(-1, columns))

    def adapt(self, x: Tensor) -> None:
        ordered = x.detach().sort(0).values
        knots = ordered[torch.linspace(0, len(x) - 1, KNOTS + 1, device="cpu").round().long()].T
        widths = knots.diff()
        self.starts.copy_(knots[:, :-1])
        self.slopes.copy_(widths.reciprocal().where(widths > 0, 0))
        self.weights.copy_(2 * (widths > 0) / (widths > 0).sum(1, keepdim=True).clamp(min=1).sqrt())

    def forward(self, x: Tensor) -> Tensor:
        """Return [columns, rows, knots]."""
        shares = ((x.T[..., None] - self.starts[:, None]) * self.slopes[:, None]).clamp(0, 1)
        return (shares - 0.5) * self.weights[:, None]


class Stacked(nn.Module):
    """``count`` linear maps, from [count, rows, inputs] to [count, rows, outputs]."""

    def __init__(self, count: int, inputs: int, outputs: int, spread: float) -> None:
        super().__init__()
        self.spread = spread
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.spread)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class ColumnNetworks(nn.Module):
    """Maps [rows, columns] to [rows, groups, outputs]. No group's output depends on another's columns."""

    group: Tensor

    def __init__(self, groups: Sequence[Sequence[int]], outputs: int, hidden: int = 16) -> None:
        super().__init__()
        owners = {column: number for number, columns in enumerate(groups) for column in columns}
        self.register_buffer("group", torch.tensor([owners[k] for k in sorted(owners)]), persistent=False)
        self.ramps = Ramps(len(owners))
        self.first = Stacked(len(owners), KNOTS, hidden, 0.5)
        self.second = Stacked(len(groups), hidden, outputs, hidden**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        state = self.first(self.ramps(x))
        state = state.new_zeros(len(self.second.weight), *state.shape[1:]).index_add(0, self.group, state)
        return self.second(nn.functional.silu(state)).transpose(0, 1)
