"""Sums and figures are taken in float64, but for on a device that lacks it."""

import torch
from torch import Tensor

WITHOUT_FLOAT64 = {"mps"}


def widest(device: torch.device) -> torch.dtype:
    """Return the most precise floating type that ``device`` has."""
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64


def as_float64(values: Tensor) -> Tensor:
    """Return ``values`` in float64, or in float32 on a device that lacks it."""
    return values.to(widest(values.device))


def fitting(values: Tensor, device: torch.device) -> Tensor:
    """Return ``values`` on ``device``, in float32 if they are float64 and it has none."""
    return values.to(device, widest(device) if values.dtype == torch.float64 else values.dtype)
