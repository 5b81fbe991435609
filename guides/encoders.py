"""Encoders q(z | x): modules that map rows to a distribution over their codes."""

import inspect
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.distributions.codes import code_law, diagonal_normal
from pyro_ib.nn.columns import ColumnNetworks
from pyro_ib.nn.networks import convnet, mlp
from pyro_ib.utils import checks
from pyro_ib.utils.modules import evaluated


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

    def forward(self, x: Any) -> TorchDistribution:
        features = called(self.body, x)
        if not isinstance(features, Tensor):
            return as_law(features)
        if (width := math.prod(features.shape[1:])) != self.head.in_features:
            raise ValueError(
                f"the encoder returns {width} features, not {self.head.in_features}; "
                "if it takes only dicts, in_features is the number that it returns"
            )
        return gaussian_code(*self.head(features.flatten(1)).chunk(2, -1))


class ColumnEncoder(nn.Module):
    """A Gaussian of ``latent`` dimensions for each group of columns, laid end to end."""

    def __init__(self, groups: Sequence[Sequence[int]], latent: int) -> None:
        super().__init__()
        self.networks = ColumnNetworks(groups, 2 * latent)

    def forward(self, x: Tensor) -> TorchDistribution:
        return gaussian_code(*(half.flatten(1) for half in self.networks(x).chunk(2, -1)))


def default_body(shape: Sequence[int], hidden: Sequence[int], dropout: float) -> nn.Module:
    """Return dense layers for a table, and convolutions before them for images."""
    widths, dropout = checks.layer_widths(shape, hidden), checks.number("dropout", dropout, below=1)
    return mlp(shape[0], widths, dropout) if len(shape) == 1 else convnet(shape, widths, dropout)


def called(module: nn.Module, x: Any) -> Any:
    """Call a module on a batch. A dict is spread over its arguments if it names the first of them."""
    if isinstance(x, Mapping):
        first = next(iter(inspect.signature(module.forward).parameters.values()))
        if (first.name in x and not isinstance(module, GaussianEncoder)) or first.kind == first.VAR_KEYWORD:
            return module(**x)
    return module(x)


def as_law(output: Any) -> TorchDistribution:
    """Return what an encoder gave, a distribution or ``(mean, deviation)``, as a law over codes."""
    if isinstance(output, tuple | list) and len(output) == 2:
        return diagonal_normal(*output)
    return code_law(output, "encoder")


def probe(module: nn.Module, shape: Sequence[int], name: str = "encoder", integers: bool = False) -> Any:
    """Return a module's output for two blank rows, leaving its state as it was."""
    like = next(module.parameters(), torch.empty(0, device="cpu"))
    try:
        with evaluated(module), torch.no_grad():
            return module(like.new_zeros(2, *shape, dtype=torch.long if integers else None))
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"the {name} cannot take rows of shape {list(shape)}: {reason}") from error


def probe_inputs(encoder: nn.Module, shape: Sequence[int]) -> tuple[Any, bool]:
    """Return an encoder's output for blank rows, and whether it is one that takes integers.

    One that takes only dicts cannot be tried, and ``shape`` is then taken for that of its features.
    """
    try:
        if any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in encoder.modules()):
            with suppress(ValueError):
                return probe(encoder, shape, integers=True), True
        return probe(encoder, shape), False
    except (ValueError, IndexError) as error:
        with suppress(ValueError, IndexError):
            return probe(encoder, shape, integers=True), True
        if isinstance(error, ValueError):
            raise
    except (TypeError, KeyError, AttributeError):
        pass
    return torch.zeros(2, *shape, device="cpu"), False
