"""A batch of inputs that has been through a user's network, as attribution's model and guide take it."""

import math

import torch
from torch import Tensor

from pyro_ib.nn.layouts import Layout
from pyro_ib.nn.split import NetworkInputs, SplitNetwork
from pyro_ib.utils.inputs import mapped, rows_in


class ExplainedBatch:
    """What the network computes below the layer, and a way to run what lies above it.

    Attributes:
        features: The layer's output R, [rows, positions, channels], in float32 or wider.
        positions: What lies at each position.
        output: The network's own output, with no bottleneck.
    """

    def __init__(self, split: SplitNetwork, layout: Layout, inputs: NetworkInputs) -> None:
        self.split = split
        self.layout = layout
        self.inputs = inputs
        self.rows = rows_in(inputs)

        recording = split.record(inputs)
        self._recordings = {1: recording}
        self.positions = layout.positions(inputs, recording.features)
        self.features = _widened(layout.features(recording.features)).contiguous()
        self.output = _widened(_with_rows(recording.output, self.rows))

    def output_given(self, z: Tensor) -> Tensor:
        """Run the layers above on ``z``, [..., rows, positions, channels]. Return [..., rows, outputs]."""
        draws = math.prod(z.shape[:-3])
        if draws not in self._recordings:
            copies = mapped(lambda part: torch.cat([part] * draws), self.inputs)
            self._recordings[draws] = self.split.record(copies)
        recording = self._recordings[draws]
        output = self.split.rerun(recording, self.layout.output(z, recording.features.shape))
        return _widened(output).reshape(*z.shape[:-3], *self.output.shape)


def _with_rows(output: Tensor, rows: int) -> Tensor:
    """Return [rows, outputs, ...], also from a network that squeezes its output."""
    if output.ndim == 0 or (rows == 1 and len(output) != 1):
        output = output[None]
    if len(output) != rows:
        raise ValueError(f"the network returned shape {list(output.shape)} for {rows} rows")
    return output.reshape(rows, *([size for size in output.shape[1:] if size > 1] or [1]))


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
