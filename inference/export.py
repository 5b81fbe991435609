"""Draws from a fitted pair, as the object that the installed ArviZ works on."""

import json
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from pyro_ib import checks
from pyro_ib.inference.batches import checked, has_rows, joined
from pyro_ib.pair import Pair, Variable, require_pair
from pyro_ib.version import __version__


def to_arviz(pair: Pair, data: Any, draws: int = 200, *, batch_size: int = 256, seed: int = 0) -> Any:
    """Draw from the guide and the model, as an ``InferenceData`` (ArviZ 0.x) or a ``DataTree`` (1.x).

    The draws are independent and form one chain, so R-hat and ESS say nothing about the fit, and
    ``az.loo`` on them is not leave-one-out.

    Args:
        data: As for ``fit``; targets are optional.
        batch_size: The rows that are on the device at one time.
    """
    import arviz  # Slow to import, and 0.23 writes to a cache folder when it is.
    import xarray as xr

    require_pair(pair)
    draws, batch_size = checks.count("draws", draws), checks.count("batch_size", batch_size)
    pieces: dict[tuple[str, str], list[Variable]] = defaultdict(list)
    with pair._evaluating(seed):
        batches = [checked(pair, batch) for batch in (data if isinstance(data, DataLoader) else [data])]
        if not batches or (len(batches) > 1 and not has_rows(batches[0])):
            raise ValueError(f"the DataLoader yields {len(batches)} batches; give rows, or a single graph")
        for piece in pair._variables(joined(batches) if len(batches) > 1 else batches[0], draws, batch_size):
            pieces[piece.group, piece.name].append(piece._replace(values=piece.values.cpu()))

    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    while pieces:
        parts = pieces.pop(next(iter(pieces)))
        group, name, dims, _, along = parts[0]
        values = torch.cat([part.values for part in parts], dims.index(along)).numpy()
        # A variable named after its only dimension becomes that dimension's coordinate.
        groups[group][name] = (("chain", *dims), values[None]) if "draw" in dims else (dims, values)

    attrs = {
        "inference_library": "pyro-ib",
        "inference_library_version": __version__,
        "method": type(pair).__name__,
        "beta": json.dumps(pair.beta),
        "information_unit": "nats",
    }
    datasets = {}
    for group, variables in groups.items():
        dataset = xr.Dataset(variables, attrs=attrs)
        plain = {dim: np.arange(size) for dim, size in dataset.sizes.items() if dim not in dataset.coords}
        datasets[group] = dataset.assign_coords(plain)
    if int(arviz.__version__.partition(".")[0]) >= 1:
        return xr.DataTree.from_dict(datasets)
    return arviz.InferenceData(**datasets)
