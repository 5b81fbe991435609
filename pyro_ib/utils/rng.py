"""Random numbers that repeat, and that leave the caller's own stream where it was."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from pyro_ib.utils.threads import alone

OWN_STREAM = ("cuda", "mps")


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Draw, on the CPU and on ``device``, from the stream that ``key`` names."""
    seed = int(np.random.SeedSequence(key, spawn_key=[len(key)]).generate_state(1)[0])
    with alone(), rewound(device, stream_state(device)):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


def stream_state(device: torch.device) -> list[torch.Tensor]:
    """Return where the CPU's random stream stands, and then that of ``device`` if it has its own."""
    if device.type in OWN_STREAM:
        return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state()]


@contextmanager
def rewound(device: torch.device, state: list[torch.Tensor]) -> Iterator[None]:
    """Draw from a ``stream_state`` for a while, and then put the streams back where they were."""
    before = stream_state(device)
    try:
        _set_streams(device, state)
        yield
    finally:
        _set_streams(device, before)


def _set_streams(device: torch.device, state: list[torch.Tensor]) -> None:
    torch.set_rng_state(state[0])
    if device.type in OWN_STREAM:
        torch.get_device_module(device).set_rng_state(state[1], device)


@contextmanager
def repeatable(wanted: bool) -> Iterator[None]:
    """Use torch's deterministic algorithms for a while, if they are ``wanted``."""
    if not wanted:
        yield
        return
    before = torch.are_deterministic_algorithms_enabled()
    warn_only, timed = torch.is_deterministic_algorithms_warn_only_enabled(), torch.backends.cudnn.benchmark
    # Some versions of torch refuse a product of matrices in this mode unless cuBLAS has a fixed workspace.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)
        torch.backends.cudnn.benchmark = timed


def fixed_noise(*shape: int) -> torch.Tensor:
    """Return the same standard Normal values at every call, on the device where new parameters go."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise.to(torch.get_default_device())
