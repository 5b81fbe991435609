"""A PReLU with one slope, whose backward pass on the CPU is several times as quick as torch's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from pyro_ib.distributions import kernels


class PReLU(nn.PReLU):
    """``nn.PReLU()``. Torch's own runs on other devices, on small inputs and in a recorded step."""

    def __init__(self) -> None:
        super().__init__(num_parameters=1)

    def forward(self, input: Tensor) -> Tensor:
        if kernels.pays(input, input.numel()):
            return _OneSlope.apply(input, self.weight)
        return super().forward(input)


class _OneSlope(torch.autograd.Function):
    """A leaky ReLU, whose slope's gradient is a dot product, taken a block at a time to stay in the cache."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, slope)
        return nn.functional.leaky_relu(x, slope.item())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        x, slope = ctx.saved_tensors
        blocks = zip(x.ravel().split(kernels.BLOCK), upstream.ravel().split(kernels.BLOCK), strict=True)
        for_slope = torch.stack([block.clamp(max=0).mul_(part).sum() for block, part in blocks]).sum()
        for_x = torch.ops.aten.leaky_relu_backward(upstream, x, slope.item(), False)
        return for_x, for_slope.view_as(slope)
