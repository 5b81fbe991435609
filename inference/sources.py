"""From the ``data`` and ``validation`` that ``fit`` is given to their batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_ib.core.pair import Pair
from pyro_ib.inference.batches import Batch, Batches, InMemory, Loaded, Sampled
from pyro_ib.inference.checkpoint import Settings
from pyro_ib.inference.splits import Split, split_rows
from pyro_ib.utils import checks
from pyro_ib.utils.column_names import column_names
from pyro_ib.utils.inputs import Inputs, Sampler, rows_in

FEWEST_HELD_OUT = 10
"""A recipe's share is held out only if it comes to this many rows."""


@dataclass(frozen=True)
class Given:
    """The arguments of ``fit`` that concern the data. ``default_share`` is the recipe's ``validation``."""

    data: Any
    validation: Any
    default_share: float | None
    groups: Any
    ordered: bool | None
    sample_weight: Any
    validation_weight: Any
    batch_size: int | None
    fanout: Sequence[int | None] | None

    @property
    def share(self) -> float | None:
        """The share of the rows to hold out, if that is what ``validation`` is."""
        return self.validation if isinstance(self.validation, int | float) else None

    @property
    def validates_on_arrays(self) -> bool:
        """Whether ``validation`` is data in memory."""
        return self.validation is not None and not isinstance(self.validation, int | float | DataLoader)


class TrainingData:
    """The batches of a fit, and a sample of each side for the pair's hooks."""

    def __init__(self, train: Batches, validation: Batches | None, split: Split | None = None) -> None:
        self.train = train
        self.validation = validation
        self.split = split
        self.sample = train.sample()
        self.validation_sample = None if validation is None else validation.sample()

    @property
    def judged_sample(self) -> Inputs:
        """Some validation data or, with none, some training data."""
        return self.sample if self.validation_sample is None else self.validation_sample

    @property
    def all_in_memory(self) -> Inputs:
        """All the training data if it is in memory, and else its sample."""
        return self.train.inputs if isinstance(self.train, InMemory) else self.sample

    @property
    def keeps_shape(self) -> bool:
        """Whether the batches are rows, or always the same graph."""
        return isinstance(self.train, InMemory) or bool(rows_in(self.sample))

    def identity(self) -> Settings:
        """Return what every process must agree on."""
        validation = None if self.validation is None else self.validation.identity()
        return {"data": self.train.identity(), "validation": validation}

    def contents(self) -> Settings:
        """Return what a checkpoint knows a ``DataLoader`` by."""
        validation = None if self.validation is None else self.validation.contents()
        return {"data in the DataLoader": [self.train.contents(), validation]}


def training_data(pair: Pair, given: Given, device: torch.device) -> TrainingData:
    """Check the data, hold out what is to be held out, and cut both sides into batches."""
    if given.validation_weight is not None and not given.validates_on_arrays:
        raise ValueError("validation_weight applies to validation data that is given as arrays")
    if not pair.trained or not pair.column_names:
        pair.column_names = column_names(given.data) or pair.column_names

    if isinstance(given.data, DataLoader):
        found = _from_loader(pair, given, device)
    else:
        data = pair.screened(given.data, training=True)
        sampler = None if given.batch_size is None else pair.sampler(data, given.fanout)
        if sampler is None:
            found = _from_memory(pair, data, given, device)
        else:
            found = _from_sampler(pair, data, sampler, given, device)
    if given.fanout is not None and not isinstance(found.train, Sampled):
        raise ValueError("fanout applies to a graph that is given a batch_size")
    if found.split is None:
        unused = {"groups": given.groups is not None, "ordered": given.ordered is not None}
        checks.unused("unless validation is a share of the rows", **unused)
    return found


def _from_loader(pair: Pair, given: Given, device: torch.device) -> TrainingData:
    _require_no_rows(given)
    train = Loaded(given.data, pair.checked, device)
    found = TrainingData(train, _validation(pair, given, given.data, pair.recipe.batch_size, device))
    if rows_in(found.sample):
        pair.screened(found.sample, training=True)
        if tied := _why_tied(pair, found.sample):
            raise ValueError(f"this pair takes its data as arrays and not in a DataLoader, because {tied}")
    return found


def _from_sampler(
    pair: Pair, graph: Any, sampler: Sampler, given: Given, device: torch.device
) -> TrainingData:
    if given.validation is not None and not given.validates_on_arrays:
        raise ValueError("a sampled graph is validated on its val_mask, or on another graph")
    if given.sample_weight is not None or given.validation_weight is not None:
        raise ValueError("sample_weight and validation_weight apply to rows, and not to a graph's nodes")
    if given.validation is None:
        scored = pair.sampler(graph, given.fanout, held_out=True)
    else:
        other = pair.screened(given.validation, training=False)
        scored = pair.sampler(other, given.fanout, held_out=True) or pair.sampler(other, given.fanout)
    size = checks.count("batch_size", given.batch_size)
    return TrainingData(
        Sampled(sampler, size, device), None if scored is None else Sampled(scored, size, device)
    )


def _from_memory(pair: Pair, data: Any, given: Given, device: torch.device) -> TrainingData:
    inputs = pair.checked(data)
    rows = rows_in(inputs)
    if not rows:
        _require_no_rows(given)
    whole = Batch(inputs, _weights("sample_weight", given.sample_weight, inputs))
    batch_size = given.batch_size or pair.recipe.batch_size or rows

    if rows and (tied := _why_tied(pair, inputs)):
        if given.validation is not None or (given.batch_size or rows) < rows:
            raise ValueError(f"this pair takes no validation data or batch_size, because {tied}")
        return TrainingData(InMemory(whole, None, device, shuffle=False), None)

    share = given.share
    if given.validation is None and (given.default_share or 0) * rows >= FEWEST_HELD_OUT:
        share = given.default_share
    if share is None:
        validation = _validation(pair, given, data, batch_size, device)
        return TrainingData(InMemory(whole, batch_size, device, shuffle=True), validation)
    split = split_rows(inputs, share, groups=given.groups, ordered=given.ordered)
    train = InMemory(whole.take(split.training), batch_size, device, shuffle=True)
    return TrainingData(
        train, InMemory(whole.take(split.validation), batch_size, device, shuffle=False), split
    )


def _validation(
    pair: Pair, given: Given, data: Any, batch_size: int | None, device: torch.device
) -> Batches | None:
    """Return the validation data that was given, or else the validation nodes of the training graphs."""

    def read(batch: Any) -> Inputs:
        return pair.held_out(batch) or pair.checked(batch)

    if isinstance(given.validation, DataLoader):
        return Loaded(given.validation, read, device)
    if given.validation is not None:
        inputs = read(pair.screened(given.validation, training=False))
        weights = _weights("validation_weight", given.validation_weight, inputs)
        return InMemory(Batch(inputs, weights), batch_size, device, shuffle=False)
    if isinstance(data, DataLoader):
        return Loaded(data, read, device) if _has_validation_nodes(pair, data) else None
    inputs = pair.held_out(data) or ()
    return InMemory(Batch(inputs), None, device, shuffle=False) if inputs and pair.labelled(*inputs) else None


def _has_validation_nodes(pair: Pair, loader: DataLoader[Any]) -> bool:
    """Whether a loader's graphs have a ``val_mask``, and it holds a label in one of them."""
    for batch in loader if pair.item == "node" else ():
        inputs = pair.held_out(batch)
        if not inputs:
            return False
        if pair.labelled(*inputs):
            return True
    return False


def _why_tied(pair: Pair, inputs: Inputs) -> str | None:
    """Return why the rows cannot be cut into batches. A rival's batches are made by the pair itself."""
    return pair.structure(inputs).tied if pair.rival is None else None


def _require_no_rows(given: Given) -> None:
    """Refuse the arguments that need rows in memory."""
    if given.batch_size is not None:
        raise ValueError("batch_size applies to arrays and to one graph; a DataLoader has its own")
    if given.share is not None:
        raise ValueError("a share can be held out of arrays only; pass the validation data itself")
    if given.sample_weight is not None:
        raise ValueError("sample_weight applies to arrays; a DataLoader can take a WeightedRandomSampler")


def _weights(name: str, weights: ArrayLike, inputs: Inputs) -> Tensor | None:
    if weights is None:
        return None
    if not rows_in(inputs):
        raise ValueError(f"{name} applies to rows, and not to a graph's nodes")
    return checks.weights(name, weights, rows_in(inputs), "row")
