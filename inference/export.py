"""Draws from fitted pairs, as the object that the installed ArviZ works on."""

import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from pyro_ib import checks
from pyro_ib.inference.batches import checked, has_rows, joined
from pyro_ib.pair import CHAINS, Inputs, Pair, Variable, require_pair
from pyro_ib.version import __version__

Groups = dict[str, dict[str, tuple[tuple[str, ...], np.ndarray]]]


def to_arviz(
    pair: Pair | Sequence[Pair],
    data: Any = None,
    draws: int = 200,
    *,
    coords: Mapping[str, Any] | None = None,
    max_bytes: float = 6e8,
    batch_size: int = 256,
    seed: int = 0,
) -> Any:
    """Draw from the guide and the model, as an ``InferenceData`` (ArviZ 0.x) or a ``DataTree`` (1.x).

    One pair's draws are independent, so R-hat and ESS say nothing about the fit, and ``az.loo`` on them
    is not leave-one-out. Several fits become chains of what they can be compared on, such as predicted
    probabilities and rates. R-hat then shows whether they agree.

    Args:
        data: As for ``fit``; targets are optional.
        coords: Your names along ``row``, ``node``, ``class`` or any other dimension. Rows are named
            after a DataFrame's index by default.
        max_bytes: The most that the result may take. Draws are cut to fit, with a warning.
        batch_size: The rows that are on the device at one time.
    """
    chains = isinstance(pair, list | tuple)
    pairs: list[Any] = list(pair) if isinstance(pair, list | tuple) else [pair]
    for each in pairs:
        require_pair(each)
    if chains and (len(pairs) < 2 or len({type(each) for each in pairs}) > 1):
        raise ValueError("chains need at least two fits of one method")
    draws, batch_size = checks.count("draws", draws), checks.count("batch_size", batch_size)

    def wanted(piece: Variable) -> bool:
        if chains:
            return piece.group in (CHAINS, "observed_data")
        return piece.group != CHAINS or piece.name == "probability"

    inputs = [gathered(each, data) for each in pairs]
    with pairs[0]._evaluating(seed):
        sizes = [
            p.values.nbytes
            for p in pairs[0]._variables(inputs[0], 1, batch_size)
            if wanted(p) and "draw" in p.dims
        ]
    if not sizes:
        raise ValueError(
            "patches that are points have no draws to compare; build the pairs with gaussian=True"
        )
    most = int(checks.number("max_bytes", max_bytes, positive=True) / (sum(sizes) * len(pairs)))
    if not most:
        raise ValueError(f"a single draw would pass max_bytes={max_bytes:g}; give fewer rows, or raise it")
    if most < draws and getattr(pairs[0].model, "stochastic", True):
        warnings.warn(
            f"drew {most} times and not {draws}, to stay within max_bytes={max_bytes:g}", stacklevel=2
        )
    drawn = [
        collect(each, its, min(draws, most), batch_size, seed + chain, wanted)
        for chain, (each, its) in enumerate(zip(pairs, inputs, strict=True))
    ]
    groups = drawn[0]
    if chains:
        if len({tuple(values.shape for _, values in each[CHAINS].values()) for each in drawn}) > 1:
            raise ValueError("the fits predict different targets, so they cannot be chains of one posterior")
        for name, (dims, _) in groups[CHAINS].items():
            groups["posterior"][name] = dims, np.concatenate([each[CHAINS][name][1] for each in drawn])
        del groups[CHAINS]
    elif CHAINS in groups:
        groups["posterior_predictive"] |= groups.pop(CHAINS)
    first = data[0] if isinstance(data, tuple | list) and data else data
    names = {"row": first.index} if isinstance(first, pd.DataFrame) else {}
    return assembled(groups, pairs[0], {**names, **(coords or {})})


def gathered(pair: Pair, data: Any) -> Inputs:
    """Return all of a user's data as the pair's inputs."""
    batches = [checked(pair, batch) for batch in (data if isinstance(data, DataLoader) else [data])]
    if not batches or (len(batches) > 1 and not has_rows(batches[0])):
        raise ValueError(f"the DataLoader yields {len(batches)} batches; give rows, or a single graph")
    return joined(batches) if len(batches) > 1 else batches[0]


def collect(
    pair: Pair, inputs: Inputs, draws: int, batch_size: int, seed: int, wanted: Callable[[Variable], bool]
) -> Groups:
    """Join a pair's pieces into whole variables. Those with draws get a leading axis of one chain."""
    pieces: dict[tuple[str, str], list[Variable]] = defaultdict(list)
    with pair._evaluating(seed):
        for piece in filter(wanted, pair._variables(inputs, draws, batch_size)):
            pieces[piece.group, piece.name].append(piece._replace(values=piece.values.detach().cpu()))
    groups: Groups = defaultdict(dict)
    while pieces:
        parts = pieces.pop(next(iter(pieces)))
        group, name, dims, _, along = parts[0]
        values = torch.cat([part.values for part in parts], dims.index(along)).numpy()
        groups[group][name] = (("chain", *dims), values[None]) if "draw" in dims else (dims, values)
    return groups


def assembled(groups: Groups, pair: Pair, coords: Mapping[str, Any]) -> Any:
    """Return ArviZ's object. A variable named after its dimension says which places along it a group has."""
    import xarray as xr

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        import arviz  # Slow to import, and 0.23 writes to a cache folder when it is.

    attrs = {
        "inference_library": "pyro-ib",
        "inference_library_version": __version__,
        "method": type(pair).__name__,
        "beta": json.dumps(pair.beta),
        "information_unit": "nats",
    }
    datasets = {group: xr.Dataset(variables, attrs=attrs) for group, variables in groups.items()}
    if unknown := [dim for dim in coords if not any(dim in dataset.dims for dataset in datasets.values())]:
        known = sorted({str(dim) for dataset in datasets.values() for dim in dataset.dims})
        raise ValueError(f"coords names the dimension {unknown[0]!r}, but there are only {', '.join(known)}")
    names = {dim: _plain(values) for dim, values in coords.items()}
    for group, dataset in datasets.items():
        places = {}
        for dim, size in dataset.sizes.items():
            places[dim] = dataset[dim].to_numpy()
            if dim in names:
                if len(names[dim]) <= places[dim].max() or (
                    dim not in dataset.coords and len(names[dim]) != size
                ):
                    raise ValueError(f"coords has {len(names[dim])} names for {size} places along {dim!r}")
                places[dim] = names[dim][places[dim]]
        datasets[group] = dataset.assign_coords(places)
    if int(arviz.__version__.partition(".")[0]) >= 1:
        return xr.DataTree.from_dict(datasets)
    return arviz.InferenceData(**datasets)


def _plain(values: Any) -> np.ndarray:
    """Return names in a form that netCDF stores: numbers, times without a zone, or else text."""
    names = pd.Index(
        values.tolist() if isinstance(values, torch.Tensor) else values, tupleize_cols=False
    ).to_numpy()
    return names if names.dtype.kind in "iufM" else np.array([str(name) for name in names], object)
