"""From the ``data`` and ``validation`` that ``fit`` is given to their batches."""

import math
from typing import Any

import torch
from torch.utils.data import DataLoader

from pyro_ib import checks
from pyro_ib.inference.batches import Batches, InMemory, Loaded, Sampled, checked, has_rows, select
from pyro_ib.pair import Inputs, Pair, Recipe


def batches_for(
    pair: Pair,
    data: Any,
    validation: Any,
    recipe: Recipe,
    batch_size: int | None,
    fanout: Any,
    device: torch.device,
) -> tuple[Batches, Batches | None]:
    """Return the training and validation batches."""

    def in_memory(inputs: Inputs, name: str) -> Batches:
        if not pair._labelled(*inputs):
            raise ValueError(f"the {name} data has no labels: it is empty, or every target is missing")
        return InMemory(inputs, recipe.batch_size, device, shuffle=name == "training")

    if (
        batch_size is not None
        and not isinstance(data, DataLoader)
        and (sampler := pair._sampler(data, fanout))
    ):
        if isinstance(validation, int | float | DataLoader):
            raise ValueError("a sampled graph is validated on its val_mask, or on another graph")
        scored = pair._sampler(data if validation is None else validation, fanout, held_out=True)
        if scored is None and validation is not None:
            scored = pair._sampler(validation, fanout)
        return Sampled(sampler, batch_size, device), scored and Sampled(scored, batch_size, device)
    if fanout is not None:
        raise ValueError("fanout applies to a graph that is given a batch_size")
    inputs = None if isinstance(data, DataLoader) else checked(pair, data)
    sliceable = inputs is not None and has_rows(inputs)
    if batch_size is not None and not sliceable:
        raise ValueError("batch_size applies to arrays and to one graph; a DataLoader has its own")
    held_out: Batches | None = None
    if isinstance(validation, int | float):
        if inputs is None or not sliceable:
            raise ValueError("a share can be held out of arrays only; pass the validation data itself")
        order = torch.randperm(len(inputs[0]))
        cut = math.ceil(checks.number("validation", validation, positive=True, below=1) * len(order))
        if cut == len(order):
            raise ValueError(f"validation={validation} leaves none of the {len(order)} rows to train on")
        held_out, inputs = in_memory(select(inputs, order[:cut]), "validation"), select(inputs, order[cut:])
    elif isinstance(validation, DataLoader):
        held_out = Loaded(validation, pair, device)
    elif validation is not None:
        held_out = in_memory(pair._held_out(validation) or checked(pair, validation), "validation")
    elif inputs is not None and (own := pair._held_out(data)):
        held_out = in_memory(own, "validation")
    return Loaded(data, pair, device) if inputs is None else in_memory(inputs, "training"), held_out
