"""What ``fit`` counts in the training data before its first step: labels, rows and classes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical

from pyro_ib.core.draws import Draws
from pyro_ib.core.pair import Pair
from pyro_ib.core.passes import Pass
from pyro_ib.core.sites import base, known
from pyro_ib.core.structure import Structure
from pyro_ib.inference.batches import Batches
from pyro_ib.inference.portions import Portion
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import rows_in
from pyro_ib.utils.precision import widened


def require_labels(pair: Pair, batches: Batches, name: str) -> None:
    """Raise unless some batch has something to learn from."""
    with pair.evaluating():
        if not any(pair.labelled(*inputs) for inputs, _ in batches):
            raise ValueError(f"the {name} data has no labels: it is empty, or every target is missing")


def portion_of(pair: Pair, train: Batches, structure: Structure, class_weight: Any) -> Portion:
    """Count the rows if global latents need their number, and the classes if they are to be weighted."""
    with pair.evaluating():
        total = None
        if structure.has_globals:
            rows = sum(rows_in(inputs) or _plate_size(pair, inputs) for inputs, _ in train)
            total = (
                _over_ranks(pair, train, torch.tensor(float(rows), device="cpu")).item() * train.mean_weight
            )
        by_class = None if class_weight is None else _class_weights(pair, train, class_weight)
    return Portion(structure, total, None, by_class)


def _class_weights(pair: Pair, train: Batches, given: Any) -> tuple[str, Tensor]:
    """Return the target's name, and weights with a mean of 1 over its known values."""
    counts: Any = 0
    for run, weights in _passes(pair, train):
        site = run.target
        law = site and base(site["fn"])
        if not (site and isinstance(law, Categorical | Bernoulli) and not site["fn"].event_dim):
            raise ValueError("class_weight needs a target with one class for each item")
        size = law.param_shape[-1] if isinstance(law, Categorical) else 2
        present = known(site).reshape(-1) * (1.0 if weights is None else weights)
        counts = counts + site["value"].reshape(-1).long().bincount(widened(present), size)
    counts = _over_ranks(pair, train, counts).cpu()
    if isinstance(given, str) and given == "balanced":
        weights = counts.reciprocal().where(counts > 0, 0)
    else:
        if isinstance(given, dict) and (unknown := set(given) - set(range(size))):
            raise ValueError(f"class_weight names the class {unknown.pop()!r}; classes are 0 to {size - 1}")
        listed = [given.get(k, 1.0) for k in range(size)] if isinstance(given, dict) else given
        weights = checks.weights("class_weight", listed, size, "class, or 'balanced'")
    if not weights @ counts:
        raise ValueError("class_weight gives every class in the training data a weight of 0")
    return site["name"], (weights * counts.sum() / (weights @ counts)).to(pair.like)  # type: ignore[index]


def _passes(pair: Pair, train: Batches) -> Iterator[tuple[Pass, Tensor | None]]:
    for inputs, weights in train:
        yield Draws.once(pair, inputs), weights


def _plate_size(pair: Pair, inputs: Any) -> int:
    run = Draws.once(pair, inputs)
    frame = next(filter(None, map(run.structure.frame, run.model.values())))
    return frame.full_size or frame.size


def _over_ranks(pair: Pair, train: Batches, value: Tensor) -> Tensor:
    """Every rank has counted all the data, unless a loader gives each its own part."""
    parts = getattr(train, "sharded", None)
    if parts and torch.distributed.is_initialized():
        torch.distributed.all_reduce(value := value.to(pair.device))
    return value
