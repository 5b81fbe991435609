"""One face for the three kinds of training data: rows in tensors, a ``DataLoader``, and a graph."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_ib.pair import Inputs, Pair

SAMPLE_ROWS = 20_000
"""About how many rows a pair may read its scaling from."""


class Batches(ABC):
    """An epoch's inputs for the model and guide, on the device."""

    generators: tuple[torch.Generator, ...] = ()
    """Random streams of the user's that decide the order of the rows."""

    @abstractmethod
    def __len__(self) -> int:
        """Count the batches in an epoch."""

    @abstractmethod
    def __iter__(self) -> Iterator[Inputs]:
        """Yield one epoch."""

    @abstractmethod
    def sample(self) -> Inputs:
        """Return some of the data, or all of it."""

    def identity(self) -> str:
        """Return text that changes with the data, by which a checkpoint knows its own run."""
        return f"{len(self)} batches"


class InMemory(Batches):
    """Rows cut into batches of nearly equal size, or anything else as one batch."""

    def __init__(self, inputs: Inputs, batch_size: int | None, device: torch.device, shuffle: bool) -> None:
        self.inputs = _moved(inputs, device)
        self.device, self.shuffle = device, shuffle
        self.count = math.ceil(len(inputs[0]) / batch_size) if batch_size else 1

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Inputs]:
        if self.count == 1:
            yield self.inputs
            return
        order = (torch.randperm if self.shuffle else torch.arange)(len(self.inputs[0]), device=self.device)
        for rows in order.tensor_split(self.count):
            yield select(self.inputs, rows)

    def sample(self) -> Inputs:
        if not has_rows(self.inputs) or len(self.inputs[0]) <= SAMPLE_ROWS:
            return self.inputs
        return select(self.inputs, torch.randperm(len(self.inputs[0]))[:SAMPLE_ROWS])

    def identity(self) -> str:
        digest = hashlib.sha256()
        for part in self.inputs:
            for tensor in () if part is None else (part,) if isinstance(part, Tensor) else part.tensors():
                digest.update(tensor.detach().cpu().numpy().tobytes())
        return f"{self.count} batches of {digest.hexdigest()[:16]}"


class Loaded(Batches):
    """A ``DataLoader``. Each batch is checked as it arrives, before it goes to the device."""

    def __init__(self, loader: DataLoader[Any], pair: Pair, device: torch.device) -> None:
        self.loader, self.pair, self.device = loader, pair, device
        owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
        self.generators = tuple(g for owner in owners if (g := getattr(owner, "generator", None)) is not None)
        try:
            self.count = len(loader)
        except TypeError:
            self.count = sum(1 for _ in loader)
        if not self.count:
            raise ValueError("the DataLoader is empty: it yields no batch")

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Inputs]:
        batch = None
        for batch in self.loader:
            yield _moved(checked(self.pair, batch), self.device)
        if batch is None:
            raise ValueError("the DataLoader yields no batch; it must start again for every epoch")

    def sample(self) -> Inputs:
        batches, rows = [], 0
        for batch in self:
            if not has_rows(batch):
                return batch
            batches.append(batch)
            rows += len(batch[0])
            if rows >= SAMPLE_ROWS:
                break
        return joined(batches)


def checked(pair: Pair, data: Any) -> Inputs:
    """Return a user's data as the pair's inputs, checked whether or not Pyro's validation is on."""
    with pyro.validation_enabled(True):
        return pair._inputs(data)


def has_rows(inputs: Inputs) -> bool:
    """Whether the inputs are tensors that can be cut into batches."""
    return bool(inputs) and isinstance(inputs[0], Tensor)


def select(inputs: Inputs, rows: Tensor) -> Inputs:
    """Return the given rows of each tensor."""
    return tuple(None if part is None else part[rows] for part in inputs)


def joined(batches: list[Inputs]) -> Inputs:
    """Return batches of rows as one."""
    return tuple(None if parts[0] is None else torch.cat(parts) for parts in zip(*batches, strict=True))


def _moved(inputs: Inputs, device: torch.device) -> Inputs:
    return tuple(None if part is None else part.to(device) for part in inputs)
