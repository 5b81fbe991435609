"""The arguments of a model and its guide: rows, in tensors, in dicts of them or ragged, or one graph."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from pyro_ib.utils.precision import fitting

Inputs = tuple[Any, ...]
InputSpec = Sequence[Any]
"""Inputs with each tensor's type and shape in its place, as text such as ``"float32 150 4"``."""


class Sampler(Protocol):
    """Cuts one graph into minibatches around its ``seeds``."""

    seeds: Tensor
    graph: Any
    fanout: Any

    def batch(self, seeds: Tensor) -> Any:
        """Return the subgraph around some of the seed nodes."""


class Ragged(ABC):
    """Rows that no tensor can hold, such as graphs of different sizes."""

    @abstractmethod
    def __len__(self) -> int:
        """Count the rows."""

    @abstractmethod
    def take(self, rows: Tensor | slice) -> Any:
        """Return the given rows."""

    @abstractmethod
    def to(self, device: torch.device) -> Self:
        """Return the rows on ``device``."""

    @classmethod
    @abstractmethod
    def joined(cls, parts: Sequence[Any]) -> Any:
        """Return batches of rows as one."""


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``function`` to everything inside nested tuples and dicts, ``None`` aside."""
    if isinstance(value, tuple):
        return tuple([mapped(function, part) for part in value])
    if isinstance(value, dict):
        return {name: mapped(function, part) for name, part in value.items()}
    return None if value is None else function(value)


def leaves(value: Any) -> list[Any]:
    """Return what ``mapped`` visits, in order."""
    found: list[Any] = []
    mapped(found.append, value)
    return found


def rows_in(value: Any) -> int:
    """Count the rows of the first array, or return 0 if the inputs are not rows."""
    while isinstance(value, tuple | dict) and value:
        value = value[0] if isinstance(value, tuple) else next(iter(value.values()))
    return len(value) if _has_rows(value) else 0


def length(x: Any) -> int:
    """Count the rows of one argument as a user gave it."""
    return len(next(iter(x.values())) if isinstance(x, Mapping) else x)


def select(value: Any, rows: Tensor | slice) -> Any:
    """Return the given rows of each tensor."""

    def take(part: Any) -> Any:
        if isinstance(part, Ragged):
            return part.take(rows)
        if not _has_rows(part):
            return part
        return part[rows] if isinstance(rows, slice) else part.index_select(0, rows.to(part.device))

    return mapped(take, value)


def spaced(value: Any, most: int) -> Any:
    """Return all the rows, or ``most`` that are evenly spaced."""
    count = rows_in(value)
    return value if count <= most else select(value, spaced_rows(count, most))


def spaced_rows(count: int, taken: int) -> Tensor:
    """Return the numbers of ``taken`` evenly spaced rows out of ``count``."""
    return torch.linspace(0, count - 1, taken, device="cpu").round().long()


def joined(batches: list[Any]) -> Any:
    """Return batches of rows as one."""
    columns = zip(*map(leaves, batches), strict=True)

    def join(first: Any) -> Any:
        parts = next(columns)
        if isinstance(first, Ragged):
            return first.joined(parts)
        return torch.cat(parts) if _has_rows(first) else min(parts)

    try:
        return mapped(join, batches[0])
    except RuntimeError:
        raise ValueError("the batches differ in shape, so they cannot be joined; pad all alike") from None


def moved(value: Any, device: torch.device) -> Any:
    """Return the inputs on ``device``. A graph is copied first, since PyG moves one in place."""

    def move(part: Any) -> Any:
        if isinstance(part, Tensor | Ragged):
            return fitting(part, device) if isinstance(part, Tensor) else part.to(device)
        return copy.copy(part).to(device) if hasattr(part, "to") else part

    return mapped(move, value)


def spec_of(inputs: Inputs) -> InputSpec | None:
    """Return the shapes and types of rows as JSON, from which ``constants`` makes placeholders."""
    if (inputs and not rows_in(inputs)) or not all(isinstance(part, Tensor) for part in leaves(inputs)):
        return None

    def text(part: Tensor) -> str:
        return " ".join([str(part.dtype).removeprefix("torch."), *map(str, part.shape)])

    return mapped(text, inputs)


def constants(spec: InputSpec, rows: int | None = None, fill: int = 0) -> Inputs:
    """Return constant tensors of the given types and shapes."""

    def constant(text: str) -> Tensor:
        kind, *sizes = text.split()
        shape = [int(size) for size in sizes]
        shape = [rows, *shape[1:]] if rows and shape else shape
        return torch.tensor(fill, dtype=getattr(torch, kind), device="cpu").expand(shape)

    return mapped(constant, tuple(spec))


def _has_rows(part: Any) -> bool:
    return isinstance(part, Ragged) or (isinstance(part, Tensor) and part.ndim > 0)
