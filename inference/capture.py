"""Replaying a recorded graph on a GPU as one CUDA graph, which costs the host a single launch."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

WARM_UPS = 2
"""cuBLAS and cuDNN set themselves up at their first calls, which a capture does not allow."""


def captured(function: Callable[..., Any], example: list[Tensor], device: torch.device) -> Callable[..., Any]:
    """Return ``function`` as a CUDA graph, whose calls return the same tensors with new values.

    Capturing runs it a few times, on ``example``. If that fails, it is returned as it is.
    """
    inputs, graph = [part.clone() for part in example], torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.device(device):
        aside, main = torch.cuda.Stream(), torch.cuda.current_stream()
        aside.wait_stream(main)
        with torch.cuda.stream(aside):
            for _ in range(WARM_UPS):
                function(*inputs)
        main.wait_stream(aside)
        try:
            # A DataLoader's thread may pin memory meanwhile.
            with torch.cuda.graph(graph, stream=aside, capture_error_mode="thread_local"):
                outputs = function(*inputs)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            warnings.warn(f"the step is replayed without a CUDA graph: {reason}", stacklevel=2)
            return function

    def replay(*tensors: Tensor) -> Any:
        for place, tensor in zip(inputs, tensors, strict=True):
            place.copy_(tensor)
        graph.replay()
        return outputs

    replay.source = function  # type: ignore[attr-defined]  # The graph reads the tensors that this holds.
    return replay
