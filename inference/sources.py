"""From the ``data`` and ``validation`` that ``fit`` is given to their batches."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_ib.core.pair import Pair
from pyro_ib.inference.batches import Batch, Batches, InMemory, Loaded, Sampled
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, rows_in, select
from pyro_ib.utils.screening import column_names


def batches_for(
    pair: Pair,
    data: Any,
    validation: Any,
    weights: tuple[Any, Any],
    batch_size: int | None,
    fanout: Any,
    device: torch.device,
) -> tuple[Batches, Batches | None]:
    """Return the training and validation batches. ``weights`` are those of the rows of each."""
    loaded, share = isinstance(data, DataLoader), isinstance(validation, int | float)
    if weights[1] is not None and (share or validation is None or isinstance(validation, DataLoader)):
        raise ValueError("validation_weight applies to validation data that is given as arrays")
    if not pair.trained or not pair.column_names:
        pair.column_names = column_names(data) or pair.column_names
    data = data if loaded else pair.screened(data, training=True)
    if not (share or validation is None or isinstance(validation, DataLoader)):
        validation = pair.screened(validation, training=False)
    if batch_size is not None and not loaded and (sampler := pair.sampler(data, fanout)):
        if share or isinstance(validation, DataLoader):
            raise ValueError("a sampled graph is validated on its val_mask, or on another graph")
        _weights((), weights[0]), _weights((), weights[1])
        scored = pair.sampler(data if validation is None else validation, fanout, held_out=True)
        if scored is None and validation is not None:
            scored = pair.sampler(validation, fanout)
        return Sampled(sampler, batch_size, device), scored and Sampled(scored, batch_size, device)
    if fanout is not None:
        raise ValueError("fanout applies to a graph that is given a batch_size")

    inputs = () if loaded else pair.checked(data)
    whole, rows = (inputs, _weights(inputs, weights[0])), rows_in(inputs)
    if batch_size is not None and not rows:
        raise ValueError("batch_size applies to arrays and to one graph; a DataLoader has its own")
    size = batch_size or pair.recipe.batch_size or rows
    if rows and pair.rival is None and (tied := pair.structure(inputs).tied):
        if validation is not None or (batch_size or rows) < rows:
            raise ValueError(f"this pair takes no validation data or batch_size, because {tied}")
        size = 0

    def in_memory(part: Batch, name: str) -> Batches:
        return InMemory(part, size, device, shuffle=name == "training")

    def read_validation(batch: Any) -> Inputs:
        return _own_validation(pair, batch) or pair.checked(batch)

    held_out: Batches | None = None
    if share:
        if not rows:
            raise ValueError("a share can be held out of arrays only; pass the validation data itself")
        whole, part = split(whole, validation, torch.randperm(rows, device="cpu"))
        held_out = in_memory(part, "validation")
    elif isinstance(validation, DataLoader):
        held_out = Loaded(validation, read_validation, device)
    elif validation is not None:
        own = read_validation(validation)
        held_out = in_memory((own, _weights(own, weights[1])), "validation")
    elif not loaded and (own := _own_validation(pair, data)) and pair.labelled(*own):
        held_out = in_memory((own, None), "validation")
    return Loaded(data, pair.checked, device) if loaded else in_memory(whole, "training"), held_out


def split(rows: Any, share: float, order: Tensor) -> tuple[Any, Any]:
    """Return the rows to train on, and the first ``share`` of ``order`` to validate on."""
    cut = math.ceil(checks.number("validation", share, positive=True, below=1) * len(order))
    if cut == len(order):
        raise ValueError(f"validation={share} leaves none of the {len(order)} rows to train on")
    return select(rows, order[cut:]), select(rows, order[:cut])


def _own_validation(pair: Pair, data: Any) -> Inputs:
    return pair.held_out(data) or ()


def _weights(inputs: Inputs, weights: Any) -> Tensor | None:
    if weights is None:
        return None
    if not rows_in(inputs):
        raise ValueError("sample_weight applies to arrays; a DataLoader can take a WeightedRandomSampler")
    return checks.weights("sample_weight", weights, rows_in(inputs), "row")
