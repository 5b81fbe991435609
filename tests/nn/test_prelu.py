import pytest
import torch
from torch import nn

from pyro_ib.nn.prelu import PReLU


@pytest.mark.parametrize("slope", [0.3, 0.0, -0.4])
def test_the_kernel_gives_torchs_values_and_gradients(slope):
    x = torch.randn(700, 300, dtype=torch.float64, requires_grad=True)
    upstream, results, steps = torch.randn_like(x), [], []
    for layer in (PReLU().double(), nn.PReLU().double()):
        nn.init.constant_(layer.weight, slope)
        output = layer(x)
        steps.append(output.grad_fn.name())
        results.append([output, *torch.autograd.grad(output, [x, layer.weight], upstream)])
    assert steps[0] != steps[1]
    torch.testing.assert_close(*results)
