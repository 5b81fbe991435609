"""One face for all training data: rows in tensors, a ``DataLoader``, and a graph, whole or sampled."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Sized
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from pyro_ib.core.pair import Pair
from pyro_ib.inference.distributed import ALONE
from pyro_ib.utils.inputs import Inputs, Ragged, Sampler, joined, leaves, mapped, moved, rows_in, select
from pyro_ib.utils.rng import seeded
from pyro_ib.utils.sparse import SparseTable

SAMPLE_ROWS, SAMPLE_SEEDS = 20_000, 2000
"""About how many rows, or seed nodes, a pair may read its scaling from."""
ITEMS_READ = 64
"""How many items of a data set a checkpoint knows it by."""


class Batch(NamedTuple):
    """The arguments of the model and the guide, and the rows' weights."""

    inputs: Inputs
    weights: Tensor | None = None

    def take(self, rows: Tensor) -> "Batch":
        return Batch(*select((self.inputs, self.weights), rows))


class Batches(ABC):
    """An epoch's batches, on the device."""

    generators: tuple[torch.Generator, ...] = ()
    """Random streams of the user's that decide the order of the rows."""
    processes = ALONE
    """Those among which each batch is shared out."""
    mean_weight = 1.0
    """What the rows' weights were divided by."""
    sharded: Sequence[DistributedSampler[Any]] = ()
    """The samplers by which each process gets its own part of the data."""

    def start(self, epoch: int) -> None:  # noqa: B027 (most kinds have nothing to do)
        """Learn which epoch comes next."""

    @abstractmethod
    def __len__(self) -> int:
        """Count the batches in an epoch."""

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]:
        """Yield one epoch."""

    @abstractmethod
    def sample(self) -> Inputs:
        """Return some of the data, or all of it."""

    def identity(self) -> str:
        """Return text that changes with the data, by which a checkpoint knows its own run."""
        return f"{len(self)} batches"

    def contents(self) -> str | None:
        """Return the like for a ``DataLoader``'s data set, which is read for it."""
        return None


class InMemory(Batches):
    """Rows cut into batches of nearly equal size or, without a ``batch_size``, anything as one batch."""

    def __init__(self, data: Batch, batch_size: int | None, device: torch.device, shuffle: bool) -> None:
        self.device = device
        self.shuffle = shuffle
        self.inputs = mapped(self._resident, data.inputs)
        self.weights = moved(data.weights, device)
        if self.weights is not None:
            self.mean_weight = self.weights.mean().item()
            self.weights = self.weights / self.mean_weight
        self.rows = rows_in(self.inputs) if batch_size else 0
        self.count = math.ceil(self.rows / batch_size) if self.rows and batch_size else 1
        self.sparse = [part for part in leaves(self.inputs) if isinstance(part, SparseTable)]

    def _resident(self, part: object) -> object:
        """Sparse rows stay as they are until a batch is cut. All else goes to the device once."""
        return part if isinstance(part, SparseTable) else moved(part, self.device)

    def _dense(self, inputs: Inputs) -> Inputs:
        return moved(inputs, self.device) if self.sparse else inputs

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        whole = Batch(self.inputs, self.weights)
        if not self.rows or self.count == self.processes.size == 1:
            yield Batch(self._dense(whole.inputs), whole.weights)
            return
        # Ragged rows are cut by the host, which would have to wait for an order drawn on the device.
        where = "cpu" if any(isinstance(part, Ragged) for part in leaves(self.inputs)) else self.device
        order = (torch.randperm if self.shuffle else torch.arange)(self.rows, device=where)
        for rows in order.tensor_split(self.count):
            batch = whole.take(self.processes.part(rows))
            yield Batch(self._dense(batch.inputs), batch.weights)

    def sample(self) -> Inputs:
        most = min([SAMPLE_ROWS, *(part.dense_rows for part in self.sparse)])
        if self.rows <= most:
            return self._dense(self.inputs)
        return self._dense(select(self.inputs, torch.randperm(self.rows, device="cpu")[:most]))

    def identity(self) -> str:
        return f"{self.count} batches of {_digest((self.inputs, self.weights))}"


class Sampled(Batches):
    """Subgraphs around a sampler's seed nodes."""

    def __init__(self, sampler: Sampler, batch_size: int, device: torch.device) -> None:
        if not len(sampler.seeds):
            raise ValueError("the training data has no labels: it is empty, or every target is missing")
        self.sampler, self.device, self.count = sampler, device, math.ceil(len(sampler.seeds) / batch_size)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        for seeds in self._shuffled().tensor_split(self.count):
            yield Batch((self.sampler.batch(self.processes.part(seeds)).to(self.device),))

    def sample(self) -> Inputs:
        return (self.sampler.batch(self._shuffled()[:SAMPLE_SEEDS]).to(self.device),)

    def identity(self) -> str:
        return f"{self.count} batches of {_digest(self.sampler.graph)} with fanout {self.sampler.fanout}"

    def _shuffled(self) -> Tensor:
        return self.sampler.seeds[torch.randperm(len(self.sampler.seeds), device="cpu")]


class Loaded(Batches):
    """A ``DataLoader``. Each batch is checked as it arrives, before it goes to the device."""

    def __init__(self, loader: DataLoader[Any], read: Callable[[Any], Inputs], device: torch.device) -> None:
        self.loader, self.read, self.device = loader, read, device
        owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
        self.generators = tuple(g for owner in owners if (g := getattr(owner, "generator", None)) is not None)
        self.sharded = [owner for owner in owners if isinstance(owner, DistributedSampler)]
        streams = isinstance(loader.dataset, IterableDataset) and not isinstance(loader.dataset, Sized)
        unsized = streams or not all(isinstance(each, Sized) for each in self._samplers())
        self.count = sum(1 for _ in loader) if unsized else len(loader)
        if not self.count:
            raise ValueError("the DataLoader is empty: it yields no batch")

    def __len__(self) -> int:
        return self.count

    def contents(self) -> str | None:
        """Read some of the data set by place, which no shuffle changes. What it draws at random is seeded."""
        data: Any = self.loader.dataset
        if isinstance(data, IterableDataset) or not isinstance(data, Sized) or not self._reads_by_place():
            return None
        places = range(0, len(data), max(len(data) // ITEMS_READ, 1))
        found = set()
        for _ in range(2):
            with seeded(torch.device("cpu"), 0):
                items = [self.loader.dataset[place] for place in places]
            parts = tuple(tuple(item) if isinstance(item, list) else item for item in items)
            found.add(_digest(mapped(_content, parts)))
        # A data set that differs from one reading to the next can be known only by its length.
        return f"{len(data)} items" + (f" of {found.pop()}" if len(found) == 1 else "")

    def _samplers(self) -> list[object]:
        """Return what chooses the items of a data set that does not stream."""
        if isinstance(self.loader.dataset, IterableDataset):
            return []
        batches = self.loader.batch_sampler
        return [batches.sampler if isinstance(batches, BatchSampler) else batches or self.loader.sampler]

    def _reads_by_place(self) -> bool:
        """torch's samplers give places. One of the user's may give keys of any kind."""
        return all(type(each).__module__.startswith("torch.") for each in self._samplers())

    def start(self, epoch: int) -> None:
        for sampler in self.sharded:
            sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Batch]:
        batch = None
        for batch in self.loader:
            inputs = self.read(batch)
            if self.processes.size > 1 and rows_in(inputs) and not self.sharded:
                inputs = select(inputs, self.processes.part(torch.arange(rows_in(inputs), device="cpu")))
            yield Batch(moved(inputs, self.device))
        if batch is None:
            raise ValueError("the DataLoader yields no batch; it must start again for every epoch")

    def sample(self) -> Inputs:
        """Batches that are padded to other lengths than the first are passed over."""
        batches: list[Inputs] = []
        for batch, _ in self:
            if not rows_in(batch):
                return batch
            batches.append(batch)
            if len(batches) * rows_in(batches[0]) >= SAMPLE_ROWS:
                break
        return joined([batch for batch in batches if _row_shapes(batch) == _row_shapes(batches[0])])


def gathered(pair: Pair, data: Any) -> Inputs:
    """Return all of a user's data as the pair's inputs."""
    batches = [pair.checked(batch) for batch in (data if isinstance(data, DataLoader) else [data])]
    if not batches or (len(batches) > 1 and not rows_in(batches[0])):
        raise ValueError(f"the DataLoader yields {len(batches)} batches; give rows, or a single graph")
    return joined(batches) if len(batches) > 1 else batches[0]


def _content(part: Any) -> Any:
    """Leave out objects whose text may hold no more than an address."""
    if isinstance(part, np.ndarray):
        return part.tobytes()
    return part if isinstance(part, Tensor | str | Number) or hasattr(part, "to_dict") else None


def _row_shapes(batch: Inputs) -> list[torch.Size]:
    return [part.shape[1:] for part in leaves(batch) if isinstance(part, Tensor)]


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for part in leaves(value):
        part = part.to_dict() if hasattr(part, "to_dict") else part
        for each in part.tensors() if hasattr(part, "tensors") else leaves(part):
            digest.update(_bytes_of(each))
    return digest.hexdigest()[:16]


def _bytes_of(value: object) -> bytes | memoryview:
    if not isinstance(value, Tensor):
        return repr(value).encode()
    return value.detach().cpu().to_dense().contiguous().numpy().reshape(-1).view("u1").data
