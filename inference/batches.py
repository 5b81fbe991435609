"""One face for all training data: rows in tensors, a ``DataLoader``, and a graph, whole or sampled."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from pyro_ib.inference.team import ALONE
from pyro_ib.pair import Inputs, Pair

SAMPLE_ROWS, SAMPLE_SEEDS = 20_000, 2000
"""About how many rows, or seed nodes, a pair may read its scaling from."""


class Batches(ABC):
    """An epoch's inputs for the model and guide, on the device."""

    generators: tuple[torch.Generator, ...] = ()
    """Random streams of the user's that decide the order of the rows."""
    team = ALONE
    """The processes among which each batch is shared out."""

    def start(self, epoch: int) -> None:  # noqa: B027 (most kinds have nothing to do)
        """Learn which epoch comes next."""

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
        if not has_rows(self.inputs) or self.count == self.team.size == 1:
            yield self.inputs
            return
        order = (torch.randperm if self.shuffle else torch.arange)(len(self.inputs[0]), device=self.device)
        for rows in order.tensor_split(self.count):
            yield select(self.inputs, self.team.part(rows))

    def sample(self) -> Inputs:
        if not has_rows(self.inputs) or len(self.inputs[0]) <= SAMPLE_ROWS:
            return self.inputs
        return select(self.inputs, torch.randperm(len(self.inputs[0]))[:SAMPLE_ROWS])

    def identity(self) -> str:
        return f"{self.count} batches of {_digest(self.inputs)}"


class Sampled(Batches):
    """Subgraphs around a sampler's seed nodes."""

    def __init__(self, sampler: Any, batch_size: int, device: torch.device) -> None:
        if not len(sampler.seeds):
            raise ValueError("the training data has no labels: it is empty, or every target is missing")
        self.sampler, self.device, self.count = sampler, device, math.ceil(len(sampler.seeds) / batch_size)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Inputs]:
        for seeds in self._shuffled().tensor_split(self.count):
            yield (self.sampler.batch(self.team.part(seeds)).to(self.device),)

    def sample(self) -> Inputs:
        return (self.sampler.batch(self._shuffled()[:SAMPLE_SEEDS]).to(self.device),)

    def identity(self) -> str:
        return f"{self.count} batches of {_digest((self.sampler.graph,))} with fanout {self.sampler.fanout}"

    def _shuffled(self) -> Tensor:
        return self.sampler.seeds[torch.randperm(len(self.sampler.seeds))]


class Loaded(Batches):
    """A ``DataLoader``. Each batch is checked as it arrives, before it goes to the device."""

    def __init__(self, loader: DataLoader[Any], pair: Pair, device: torch.device) -> None:
        self.loader, self.pair, self.device = loader, pair, device
        owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
        self.generators = tuple(g for owner in owners if (g := getattr(owner, "generator", None)) is not None)
        self.sharded = [owner for owner in owners if isinstance(owner, DistributedSampler)]
        try:
            self.count = len(loader)
        except TypeError:
            self.count = sum(1 for _ in loader)
        if not self.count:
            raise ValueError("the DataLoader is empty: it yields no batch")

    def __len__(self) -> int:
        return self.count

    def start(self, epoch: int) -> None:
        for sampler in self.sharded:
            sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Inputs]:
        batch = None
        for batch in self.loader:
            inputs = checked(self.pair, batch)
            if self.team.size > 1 and has_rows(inputs) and not self.sharded:
                inputs = select(inputs, self.team.part(torch.arange(len(inputs[0]))))
            yield _moved(inputs, self.device)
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
    return tuple(None if part is None else part.index_select(0, rows.to(part.device)) for part in inputs)


def joined(batches: list[Inputs]) -> Inputs:
    """Return batches of rows as one."""
    return tuple(None if parts[0] is None else torch.cat(parts) for parts in zip(*batches, strict=True))


def _digest(inputs: Inputs) -> str:
    digest = hashlib.sha256()
    for part in inputs:
        for tensor in () if part is None else (part,) if isinstance(part, Tensor) else part.tensors():
            digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _moved(inputs: Inputs, device: torch.device) -> Inputs:
    return tuple(None if part is None else part.to(device) for part in inputs)
