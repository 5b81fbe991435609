"""Draws from fitted pairs, as the object that the installed ArviZ works on."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.distributions import Bernoulli, Categorical

from pyro_ib.core.draws import Draws
from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.core.passes import CHAINS, Pass, Variable
from pyro_ib.core.sites import base, is_point
from pyro_ib.inference.batches import gathered
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, rows_in
from pyro_ib.utils.precision import widened
from pyro_ib.version import __version__

Groups = dict[str, dict[str, tuple[tuple[str, ...], np.ndarray]]]
KNOWN = "known"


def to_arviz(
    pair: Pair | Sequence[Pair],
    data: Any = None,
    draws: int = 200,
    *,
    coords: Mapping[str, Any] | None = None,
    max_bytes: float = 6e8,
    batch_size: int = 256,
    seed: int = 0,
    labelled_only: bool | None = None,
) -> Any:
    """Draw codes and predictions for some data, in the form that ArviZ's plots and checks take.

    One pair's draws are independent, so R-hat and ESS say nothing about the fit, and ``az.loo`` on them
    is not leave-one-out. Several fits become chains of what they can be compared on, such as predicted
    probabilities and rates. R-hat then shows whether they agree.

    Args:
        pair: A fitted pair, or a list of fits of one method.
        data: As for ``fit``; targets are optional. Sites become variables, and plates dimensions.
        draws: How many to take from the guide and the model.
        coords: Your names along ``row``, ``node``, ``class`` or any other dimension. Rows are named
            after a DataFrame's index by default.
        max_bytes: The most that the result may take. Draws are cut to fit, with a warning.
        batch_size: The rows that are on the device at one time.
        seed: Decides the draws.
        labelled_only: Where some items have no label, whether ``posterior_predictive`` holds the labelled
            ones alone, as ArviZ's checks need. ``predictions`` then has all. By default it is so for rows,
            and not for the nodes of a graph.

    Returns:
        An ``InferenceData`` under ArviZ 0.x, and a ``DataTree`` under 1.x.

    Example:
        >>> import pyro_ib as ib
        >>> from sklearn.datasets import load_iris
        >>> pair, data = ib.VIB(4, 3, latent=2), load_iris(return_X_y=True)
        >>> history = ib.fit(pair, data, epochs=2, progress=False)
        >>> dict(ib.to_arviz(pair, data, draws=20)["posterior"]["z"].sizes)
        {'chain': 1, 'draw': 20, 'row': 150, 'latent': 2}
    """
    chains = isinstance(pair, list | tuple)
    pairs: list[Any] = list(pair) if isinstance(pair, list | tuple) else [pair]
    for each in pairs:
        require_pair(each)
    if chains and (len(pairs) < 2 or len({type(each) for each in pairs}) > 1):
        raise ValueError("chains need at least two fits of one method")
    draws, batch_size = checks.count("draws", draws), checks.count("batch_size", batch_size)

    def read(run: Pass) -> Iterator[Variable]:
        for piece in (*variables(run), *run.pair.variables(run)):
            if chains and piece.group in (CHAINS, KNOWN, "observed_data", "posterior_predictive"):
                yield piece._replace(group="posterior") if piece.group == CHAINS else piece
            elif not chains and (piece.group != CHAINS or piece.name == "probability"):
                yield piece._replace(group="posterior_predictive") if piece.group == CHAINS else piece

    inputs = [gathered(each, data) for each in pairs]
    size, random = _size_of_a_draw(pairs[0], inputs[0], batch_size, read)
    if chains and not random:
        raise ValueError("codes that are points have no draws to compare; build the pairs with gaussian=True")
    most = int(checks.number("max_bytes", max_bytes, positive=True) / (size * len(pairs)))
    if not most:
        raise ValueError(f"a single draw would pass max_bytes={max_bytes:g}; give fewer rows, or raise it")
    if most < draws and random:
        warnings.warn(
            f"drew {most} times and not {draws}, to stay within max_bytes={max_bytes:g}", stacklevel=2
        )
    drawn = [
        Draws(each, its, min(draws, most) if random else 1, seed + chain, batch_size=batch_size).collect(read)
        for chain, (each, its) in enumerate(zip(pairs, inputs, strict=True))
    ]
    if len({tuple((key, each.values.shape) for key, each in fit.items()) for fit in drawn}) > 1:
        raise ValueError("the fits predict different targets, so they cannot be chains of one posterior")
    first = data[0] if isinstance(data, tuple | list) and data else data
    names = {pairs[0].item: first.index} if isinstance(first, pd.DataFrame) else {}
    cut = bool(rows_in(inputs[0])) if labelled_only is None else labelled_only
    groups = _groups(drawn, pairs[0].item, cut)
    names = names if any(pairs[0].item in dims for g in groups.values() for dims, _ in g.values()) else {}
    return assembled(groups, pairs[0], {**names, **(coords or {})})


def variables(run: Pass) -> Iterator[Variable]:
    """Yield what the traces of one pass hold. What a law cannot draw is left out."""
    for name, site in run.latents.items():
        compact = getattr(site["fn"], "compact", lambda value: value)
        yield (drawn := run.variable("posterior", site, compact(site["value"])))
        if run.structure.rows and run.pair.item not in drawn.dims and "per" not in site["infer"]:
            yield drawn._replace(group=CHAINS)
        with suppress(NotImplementedError):
            if name in run.prior:
                yield run.variable("prior", site, compact(run.prior[name]["value"]))
    for name, site in run.model.items():
        if name not in run.guide and site["infer"].get("enumerate") and not site["is_observed"]:
            yield run.variable("posterior", site, site["value"])
    for name, site in run.model.derived.items():
        own = [f"{name}_dim_{axis}" for axis in range(site["value"].ndim)]
        dims = [run.pair.item, *own[1:]] if name in run.structure.per_batch else own
        yield Variable("posterior", name, ("draw", *dims), site["value"][None])
    if rate := run.rate(exact=True):
        yield rate._replace(group="constant_data", averaged=True)
        yield (run.rate(exact=False) or rate)._replace(group=CHAINS)
    for name, site in run.targets.items():
        with suppress(NotImplementedError):
            yield run.variable("posterior_predictive", site, site["fn"].sample())
            yield run.variable("prior_predictive", site, run.prior[name]["fn"].sample())
        if site["is_observed"]:
            fit, (y, known) = run.log_likelihood(site), run.observed(site)
            yield fit._replace(values=widened(fit.values))
            values = y.values.where(known.values, torch.nan) if y.values.is_floating_point() else y.values
            yield from (y._replace(group="observed_data", values=values), known._replace(group=KNOWN))
    if target := run.target:
        chances = isinstance(base(target["fn"]), Categorical | Bernoulli)
        with suppress(NotImplementedError):
            yield run.expected(CHAINS, target)._replace(name="probability" if chances else "mean")


def _size_of_a_draw(pair: Pair, inputs: Inputs, batch_size: int, read: Any) -> tuple[float, bool]:
    """Return its bytes, judged by the first batch, and whether a second draw would differ."""
    source = Draws(pair, inputs, 1, batch_size=batch_size)
    with pair.evaluating():
        run = next(iter(source))
        scale = source.rows / run.rows.stop if source.rows else 1
        pieces = [each for each in read(run) if "draw" in each.dims and not each.averaged]
        random = bool(run.targets) or not all(map(is_point, run.latents.values())) or bool(run.rate())
    return max(
        1,
        sum(
            each.values.nbytes * (scale if {pair.item, *pair.parts} & {*each.dims} else 1) for each in pieces
        ),
    ), random


def _groups(fits: list[dict[tuple[str, str], Variable]], item: str, labelled_only: bool) -> Groups:
    """Make chains of the fits. Observations and their likelihoods are kept for the labelled items alone."""
    known = [each.values for (group, _), each in fits[0].items() if group == KNOWN and item in each.dims]
    labelled = torch.stack([each.reshape(len(each), -1).any(-1) for each in known]).any(0) if known else None
    groups: Groups = defaultdict(dict)
    cut = ["log_likelihood", "observed_data"]
    if labelled_only and labelled is not None and labelled.any() and not labelled.all():
        cut.append("posterior_predictive")
    # xarray keeps a dimension's name for its coordinate, so one that is named like a site gives way.
    renamed = {name: f"{name}_dim" for (_, name), each in fits[0].items() if each.dims != (name,)}
    for group, name in [key for key in fits[0] if key[0] != KNOWN]:
        parts = [fit.pop((group, name)) for fit in fits]
        dims, values = parts[0].dims, parts[0].values
        if "draw" in dims:
            dims = ("chain", *dims)
            values = torch.stack([part.values for part in parts]) if len(parts) > 1 else values[None]
        named = tuple(renamed.get(dim, dim) for dim in dims)
        if group == "posterior_predictive" and group in cut:
            groups["predictions"][name] = named, values.numpy()
        if group in cut and labelled is not None and item in dims:
            if not labelled.any():
                continue
            places = labelled.nonzero()[:, 0]
            values, along = values.index_select(dims.index(item), places), renamed.get(item, item)
            groups[group][along] = (along,), places.numpy()
        groups[group][name] = named, values.numpy()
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
