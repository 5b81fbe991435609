"""Where the output of a network's layer lies on the input: on its pixels, its tokens or its columns.

A layout arranges that output as features of shape [rows, positions, channels].
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pyro_ib.nn.split import SPECIAL_TOKENS, NetworkInputs, main_input
from pyro_ib.utils.buildable import Buildable

MOST_LEADING = 8
"""How many tokens of its own, such as a class token and registers, a network may put before the input's."""
ORDINARY, PADDING = 0, 1
"""The first kinds of position. Each special token is a further kind."""


@dataclass(frozen=True)
class Positions:
    """What lies at each position of a batch's features.

    Attributes:
        kinds: Which statistics each position follows, [rows or 1, positions].
        explained: Whether it stands for a part of the input, and is no padding or special token. Same shape.
        grid: The height and width, or the length, of the grid that the last positions form, if they do.
        real: Whether it is no padding, [rows, positions], if there can be any.
    """

    kinds: Tensor
    explained: Tensor
    grid: tuple[int, ...] = ()
    real: Tensor | None = None

    def blurred(self, values: Tensor, width: float) -> Tensor:
        """Smooth [rows, positions, channels] over the grid, by a Gaussian of standard deviation ``width``."""
        if not (self.grid and width):
            return values
        rows, positions, channels = values.shape
        leading = positions - math.prod(self.grid)
        cells = values[:, leading:] if leading else values
        for axis, distances in enumerate(self._squared_distances):
            weights = (-distances / (2 * width**2)).softmax(-1).to(values.dtype)
            lines = cells.reshape(rows * math.prod(self.grid[:axis]), len(distances), -1)
            cells = weights.expand(len(lines), -1, -1) @ lines
        cells = cells.reshape(rows, -1, channels)
        return torch.cat([values[:, :leading], cells], 1) if leading else cells

    @cached_property
    def _squared_distances(self) -> list[Tensor]:
        places = [torch.arange(size, device=self.kinds.device) for size in self.grid]
        return [(each[:, None] - each).square() for each in places]


class Layout(Buildable, ABC):
    """Turns a layer's output into features and back, and a value for each position into a map of the input.

    Attributes:
        axes: The output's axes, in the order rows, positions, channels.
        kinds: How many kinds of position there are.
    """

    axes: Sequence[int]
    kinds: int

    def features(self, output: Tensor) -> Tensor:
        """Return a layer's output as [rows, positions, channels]."""
        return output.permute(*self.axes).flatten(1, -2)

    def output(self, features: Tensor, shape: torch.Size) -> Tensor:
        """Undo ``features``, for an output of the given shape."""
        arranged = features.reshape([shape[axis] for axis in self.axes])
        return arranged.movedim(tuple(range(len(shape))), tuple(self.axes))

    @abstractmethod
    def positions(self, inputs: NetworkInputs, output: Tensor) -> Positions:
        """Say what lies at each position of the layer's output for these inputs."""

    @abstractmethod
    def on_input(self, values: Tensor, positions: Positions, inputs: NetworkInputs) -> Tensor:
        """Lay [rows, positions] out on the input, keeping each row's total."""


class GridLayout(Layout):
    """An image or a signal, of which the layer gives a coarser grid, or a sequence of square patches."""

    def __init__(self, axes: Sequence[int], patch: int | None = None, leading: int = 0) -> None:
        super().__init__(locals())
        self.axes = axes
        self.patch = patch
        self.leading = leading
        self.kinds = 1 + leading

    def positions(self, inputs: NetworkInputs, output: Tensor) -> Positions:
        sizes = tuple(output.shape[axis] for axis in self.axes[1:-1])
        grid = sizes if self.patch is None else tuple(n // self.patch for n in main_input(inputs).shape[-2:])
        count = self.leading + math.prod(grid)
        if count != math.prod(sizes):
            raise ValueError(
                f"the layer gives {sizes[0]} tokens and not {count}; use the reference's image size"
            )
        places = torch.arange(count, device=output.device)[None]
        explained = places >= self.leading
        return Positions((places + 1).masked_fill(explained, ORDINARY), explained, grid)

    def on_input(self, values: Tensor, positions: Positions, inputs: NetworkInputs) -> Tensor:
        size = main_input(inputs).shape[-len(positions.grid) :]
        cells = values[:, self.leading :].reshape(len(values), 1, *positions.grid)
        resized = F.interpolate(cells, size, mode="bilinear" if len(size) == 2 else "linear").flatten(1)
        shares = resized / resized.sum(1, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny)
        return (shares * values.sum(1, keepdim=True)).reshape(len(values), *size)


class TokenLayout(Layout):
    """A sequence, with a position for each token.

    Padding is where ``attention_mask`` is 0 or, without one, where the token is ``padding_id``.
    """

    def __init__(
        self,
        axes: Sequence[int],
        leading: int = 0,
        special_ids: Sequence[int] = (),
        padding_id: int | None = None,
    ) -> None:
        super().__init__(locals())
        self.axes = axes
        self.leading = leading
        self.special_ids = special_ids
        self.padding_id = padding_id
        self.kinds = PADDING + 1 + leading + len(special_ids)

    def positions(self, inputs: NetworkInputs, output: Tensor) -> Positions:
        tokens = main_input(inputs)
        real = _real_tokens(inputs, self.padding_id)
        kinds = torch.full_like(real, ORDINARY, dtype=torch.long)
        for kind, special in enumerate(self.special_ids, PADDING + 1 + self.leading):
            kinds = kinds.masked_fill(tokens == special, kind)
        leading = PADDING + 1 + torch.arange(self.leading, device=real.device)
        kinds = torch.cat([leading.expand(len(real), -1), kinds.masked_fill(~real, PADDING)], 1)
        if (found := output.shape[self.axes[1]]) != kinds.shape[1]:
            raise ValueError(f"the layer gives {found} positions for {real.shape[1]} tokens; choose another")
        return Positions(kinds, kinds == ORDINARY, real=kinds != PADDING)

    def on_input(self, values: Tensor, positions: Positions, inputs: NetworkInputs) -> Tensor:
        return values[:, self.leading :]


class ColumnLayout(Layout):
    """A table. Each column is a position of its own kind, with one channel."""

    def __init__(self, columns: int) -> None:
        super().__init__(locals())
        self.kinds = columns

    def features(self, output: Tensor) -> Tensor:
        return output[..., None]

    def output(self, features: Tensor, shape: torch.Size) -> Tensor:
        return features.reshape(shape)

    def positions(self, inputs: NetworkInputs, output: Tensor) -> Positions:
        if output.shape[1] != self.kinds:
            raise ValueError(f"the inputs have {output.shape[1]} columns, and the reference had {self.kinds}")
        kinds = torch.arange(self.kinds, device=output.device)[None]
        return Positions(kinds, torch.ones_like(kinds, dtype=torch.bool))

    def on_input(self, values: Tensor, positions: Positions, inputs: NetworkInputs) -> Tensor:
        return values


def layout_of(x: Tensor, shape: torch.Size) -> Layout | None:
    """Return how a layer's output lies on the input ``x``, if it does. ``shape`` is that of one row's."""
    if len(shape) == 2 and x.ndim == 2 and x.is_floating_point():
        return ColumnLayout(shape[1]) if shape[1] == x.shape[1] else None
    if len(shape) == 4 and x.ndim in (3, 4) and shape[0] == 1:
        return _feature_map(x, shape)
    if len(shape) != 3 or 1 not in shape[:2]:
        return None

    axes = (0, 1, 2) if shape[0] == 1 else (1, 0, 2)  # torch's sequence layers put the rows second.
    length = shape[axes[1]]
    if x.ndim == 4:
        return _patches(x, axes, length)
    if length == x.shape[1]:
        return TokenLayout(axes)
    if x.ndim == 2 and shape[0] == 1 and shape[2] == x.shape[1]:
        return TokenLayout((0, 2, 1))
    if x.ndim == 3 and shape[0] == 1 and length != x.shape[1] + 1:
        return GridLayout((0, 2, 1)) if 1 < shape[2] <= x.shape[2] else None
    leading = length - x.shape[1]
    return TokenLayout(axes, leading) if 0 < leading <= MOST_LEADING else None


def with_vocabulary(layout: TokenLayout, network: nn.Module, reference: NetworkInputs) -> TokenLayout:
    """Return a layout that knows which token ids are padding, and which are special.

    The special ones are those that ``special_tokens_mask`` marks in the reference or, without it, the one
    that begins every reference text and the one that ends every one.
    """
    tokens = main_input(reference)
    if tokens.is_floating_point() or tokens.ndim != 2:
        return layout
    embeddings = (module for module in network.modules() if isinstance(module, nn.Embedding))
    padding_id = next((embedding.padding_idx for embedding in embeddings), None)
    real = _real_tokens(reference, padding_id)
    if isinstance(reference, dict) and SPECIAL_TOKENS in reference:
        special = set(tokens[real & reference[SPECIAL_TOKENS].bool()].tolist())
    else:
        texts = [
            text[kept].tolist() for text, kept in zip(tokens.cpu(), real.cpu(), strict=True) if kept.any()
        ]
        ends = [{text[0] for text in texts}, {text[-1] for text in texts}]
        special = {token for found in ends if len(found) == 1 for token in found}
    return TokenLayout(layout.axes, layout.leading, sorted(special), padding_id)


def _real_tokens(inputs: NetworkInputs, padding_id: int | None) -> Tensor:
    tokens = main_input(inputs)
    if isinstance(inputs, dict) and "attention_mask" in inputs:
        return inputs["attention_mask"].bool()
    if padding_id is not None:
        return tokens != padding_id
    return tokens.new_ones(tokens.shape[:2], dtype=torch.bool)


def _feature_map(x: Tensor, shape: torch.Size) -> GridLayout | None:
    """The grid is the pair of axes whose proportions are nearer to the image's."""

    def mismatch(axes: Sequence[int]) -> float:
        return abs(math.log(shape[axes[1]] / shape[axes[2]] * x.shape[-1] / x.shape[-2]))

    channels_first, channels_last = (0, 2, 3, 1), (0, 1, 2, 3)
    axes = min(channels_first, channels_last, key=mismatch)
    return GridLayout(axes) if shape[axes[1]] * shape[axes[2]] > 1 else None


def _patches(x: Tensor, axes: Sequence[int], tokens: int) -> GridLayout | None:
    """The patch is the size that leaves the fewest tokens over."""
    height, width = x.shape[-2:]
    left_over = {
        patch: tokens - (height // patch) * (width // patch)
        for patch in range(min(height, width) // 2, 0, -1)
    }
    fitting = [patch for patch, count in left_over.items() if 0 <= count <= MOST_LEADING]
    if not fitting:
        return None
    patch = min(fitting, key=left_over.__getitem__)
    return GridLayout(axes, patch, left_over[patch])
