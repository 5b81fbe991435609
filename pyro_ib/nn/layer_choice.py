"""Which layer of a user's network the bottleneck follows."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pyro_ib.nn.layouts import GridLayout, Layout, layout_of
from pyro_ib.nn.split import INPUT, NetworkInputs, SplitNetwork, main_input

BLOCK = re.compile(
    r"(^|\.)((layer|stage)\d|(inception|Mixed_)\d\w|(stages|features|trunk_output|blocks?|layers?|h)\.\w*\d)$"
)
"""What Hugging Face, torchvision and timm call the blocks of a network."""
PIXELS_PER_CELL = 16 * 16
FEWEST_CELLS = 4 * 4
IMAGE_DEPTH = 5 / 6
TEXT_DEPTH = 1 / 2
MOST_LISTED = 40


def name_of(network: nn.Module, layer: nn.Module | str) -> str:
    """Return the name of a layer that was given as a submodule or by name."""
    for name, module in network.named_modules(remove_duplicate=False):
        if module is layer or name == layer:
            return name
    given = repr(layer) if isinstance(layer, str) else f"of type {type(layer).__name__}"
    names = [name for name, _ in network.named_modules() if name != INPUT]
    raise ValueError(f"the layer {given} is no part of the network, whose layers are {_listed(names)}")


def default_layer(network: nn.Module, row: NetworkInputs) -> str:
    """Choose a layer by the rule in ``AttributionIB``'s docstring, from a run on one row."""
    x = main_input(row)
    if x.ndim == 2 and x.is_floating_point():
        return INPUT
    shapes = _usable_shapes(network, row)
    blocks = [name for name in shapes if BLOCK.search(name)]
    depth = min((name.count(".") for name in blocks), default=0)
    blocks = [name for name in blocks if name.count(".") == depth]
    if len(blocks) < 2:
        raise ValueError(f"this network has no default layer; {_choices(shapes)}")

    if len({shapes[name] for name in blocks}) == 1 or x.ndim != 4:
        share = IMAGE_DEPTH if x.ndim == 4 else TEXT_DEPTH
        return blocks[int(share * len(blocks)) - 1]
    fewest = max(x.shape[-2] * x.shape[-1] / PIXELS_PER_CELL, FEWEST_CELLS)
    fine_enough = [name for name in blocks[:-1] if _cells(x, shapes[name]) >= fewest]
    return fine_enough[-1] if fine_enough else blocks[0]


def layout_at(split: SplitNetwork, row: NetworkInputs) -> Layout:
    """Return how the output of the chosen layer lies on the input, from a run on one row."""
    shape = split.record(row).features.shape
    x = main_input(row)
    if (layout := layout_of(x, shape)) is None:
        raise ValueError(
            f"the output {list(shape)} of the layer {split.layer!r} has no place on an input of shape "
            f"{list(x.shape)}; {_choices(_usable_shapes(split.network, row))}"
        )
    return layout


def _usable_shapes(network: nn.Module, row: NetworkInputs) -> dict[str, torch.Size]:
    x = main_input(row)
    shapes = SplitNetwork(network, INPUT).shapes(row)
    if x.is_floating_point():
        shapes = {INPUT: x.shape, **shapes}
    return {name: shape for name, shape in shapes.items() if layout_of(x, shape) is not None}


def _cells(x: Tensor, shape: torch.Size) -> int:
    layout = layout_of(x, shape)
    return math.prod(shape[axis] for axis in layout.axes[1:-1]) if isinstance(layout, GridLayout) else 0


def _choices(shapes: Mapping[str, torch.Size]) -> str:
    if not shapes:
        return "none of its layers runs once and keeps a place for each part of the input"
    return f"give layer= one of {_listed(list(shapes))}"


def _listed(names: list[str]) -> str:
    """List the outermost layers, in their own order."""
    shown = set(sorted(names, key=lambda name: name.count("."))[:MOST_LISTED])
    listed = ", ".join("'' (the input)" if name == INPUT else repr(name) for name in names if name in shown)
    return listed if len(shown) == len(names) else f"{listed} and {len(names) - len(shown)} more"
