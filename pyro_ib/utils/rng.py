"""Random numbers that repeat, and that leave the caller's own stream where it was."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from pyro_ib.utils.threads import alone


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Draw, on the CPU and on ``device``, from the stream that ``key`` names."""
    seed = int(np.random.SeedSequence(key, spawn_key=[len(key)]).generate_state(1)[0])
    gpus = [device] if device.type == "cuda" else []
    with alone(), torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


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
