"""Encoders q(z | x): modules that map rows to a distribution over their codes."""

from collections.abc import Sequence
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.distributions.codes import code_law, diagonal_normal


def gaussian_code(loc: Tensor, raw_scale: Tensor) -> TorchDistribution:
    """Return a diagonal Gaussian from unconstrained numbers.

    Deviations start near 0.13, so that noise does not drown an untrained code. Their floor keeps
    the rate finite at β = 0.
    """
    return diagonal_normal(loc, nn.functional.softplus(raw_scale - 2) + 1e-5)


class GaussianEncoder(nn.Module):
    """A ``body`` that gives ``width`` features a row, then a linear map to a diagonal Gaussian."""

    def __init__(self, body: nn.Module, width: int, latent: int) -> None:
        super().__init__()
        self.body = body
        self.head = nn.Linear(width, 2 * latent)

    def forward(self, x: Tensor) -> TorchDistribution:
        return gaussian_code(*self.head(self.body(x).flatten(1)).chunk(2, -1))


def as_law(output: Any) -> TorchDistribution:
    """Return what an encoder gave, a distribution or ``(mean, deviation)``, as a law over codes."""
    if isinstance(output, tuple | list) and len(output) == 2:
        return diagonal_normal(*output)
    return code_law(output, "encoder")


def probe(module: nn.Module, shape: Sequence[int], name: str = "encoder") -> Any:
    """Return a module's output for two blank rows, leaving its state as it was."""
    like = next(module.parameters(), torch.empty(0))
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            return module(like.new_zeros(2, *shape))
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"the {name} cannot take rows of shape {list(shape)}: {reason}") from error
    finally:
        for part, mode in modes:
            part.training = mode
