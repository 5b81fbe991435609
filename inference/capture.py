"""Replaying a recording on a GPU as one CUDA graph, which costs the host a single launch."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pyro_ib.inference.recording import Flat, Recording

WARM_UPS = 2
"""cuBLAS and cuDNN set themselves up at their first calls, which a capture does not allow."""
WAIT_WARNING = "called a synchronizing CUDA operation"


def captured(recording: Recording, device: torch.device) -> Callable[..., Flat]:
    """Return a recording as a CUDA graph, whose calls return the same tensors with new values.

    One that cannot be captured is returned as it is, with a warning. That is found out beforehand, since a
    capture that fails leaves the thread on the side stream and leaks its memory.
    """
    function = recording.graph.forward
    if works_on_host(recording.graph):
        return _uncaptured(function, "it draws or changes a tensor on the CPU, which a graph would freeze")
    inputs = [tensor.clone() for tensor in recording.example]
    with recording.leaving_no_trace(), torch.cuda.device(device):
        aside, main = torch.cuda.Stream(), torch.cuda.current_stream()
        aside.wait_stream(main)
        with torch.cuda.stream(aside):
            waits = _warm_up(function, inputs)
        main.wait_stream(aside)
        if waits:
            return _uncaptured(function, "it waits for the GPU, as Normal.sample and MultivariateNormal do")
        graph = torch.cuda.CUDAGraph()
        # A DataLoader's thread may pin memory meanwhile.
        with torch.cuda.graph(graph, stream=aside, capture_error_mode="thread_local"):
            outputs = function(*inputs)
    return _Captured(graph, inputs, outputs, recording.graph)


class _Captured:
    def __init__(
        self, graph: torch.cuda.CUDAGraph, inputs: list[Tensor], outputs: Flat, source: GraphModule
    ) -> None:
        self.graph = graph
        self.inputs = inputs
        self.outputs = outputs
        self.source = source  # The CUDA graph reads the constants that this holds.

    def __call__(self, *tensors: Tensor) -> Flat:
        for place, tensor in zip(self.inputs, tensors, strict=True):
            place.copy_(tensor)
        self.graph.replay()
        return self.outputs


def works_on_host(graph: GraphModule) -> bool:
    """Whether a recording draws a random tensor on the CPU, or writes into one there."""
    return any(_on_host(node) and _differs_between_steps(node) for node in graph.graph.nodes)


def _on_host(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.device.type == "cpu"


def _differs_between_steps(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    return torch.Tag.nondeterministic_seeded in node.target.tags or node.target._schema.is_mutable


def _warm_up(function: Callable[..., Flat], inputs: list[Tensor]) -> bool:
    """Run the function, and return whether its last run made the host wait for the GPU."""
    for _ in range(WARM_UPS):
        function(*inputs)
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any(WAIT_WARNING in str(each.message) for each in caught or ())


def _uncaptured(function: Callable[..., Flat], cause: str) -> Callable[..., Flat]:
    warnings.warn(f"the step is replayed without a CUDA graph, since {cause}", stacklevel=2)
    return function
