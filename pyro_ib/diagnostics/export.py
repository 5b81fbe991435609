"""Draws from fitted pairs, as the object that the installed ArviZ works on."""

import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical

from pyro_ib.core.draws import Draws, Key
from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.core.passes import CHAINS, Pass, Variable
from pyro_ib.core.sites import Sites, base, enumerated, is_point
from pyro_ib.diagnostics.capabilities import if_implemented
from pyro_ib.inference.batches import gathered
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs
from pyro_ib.utils.precision import as_float64
from pyro_ib.version import __version__

if TYPE_CHECKING:
    import xarray as xr

Group = dict[str, tuple[tuple[str, ...], np.ndarray]]
"""Each variable's dimensions and values, by its name."""
Groups = dict[str, Group]
KNOWN = "known"
DECODER = "decoder_log_likelihood"
"""The group of log p(y | z). As ``log_likelihood``, ArviZ would take it for a leave-one-out estimate."""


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
    """Draw codes and predictions for some data, in the form that ArviZ's plots and checks take.

    One pair's draws are independent, so R-hat and ESS say nothing about the fit. They give no
    leave-one-out estimate either, so log p(y | z) is in the group ``decoder_log_likelihood``, where
    ``az.loo`` does not find it. Several fits become chains of what they can be compared on, such as
    predicted probabilities and rates. R-hat then shows whether they agree.

    If some items have no label, ``posterior_predictive`` holds the labelled ones alone, as ArviZ's checks
    need, and ``predictions`` holds all.

    Args:
        pair: A fitted pair, or a list of fits of one method.
        data: As for ``fit``; targets are optional. Sites become variables, and plates dimensions.
        draws: How many to take from the guide and the model.
        coords: Your names along ``row``, ``node``, ``class`` or any other dimension. Rows are named
            after a DataFrame's index by default.
        max_bytes: The most that the result may take. Draws are cut to fit, with a warning.
        batch_size: The rows that are on the device at one time.
        seed: Decides the draws.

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
    as_chains = isinstance(pair, list | tuple)
    pairs = list(pair) if isinstance(pair, Sequence) and as_chains else [cast(Pair, pair)]
    for each in pairs:
        require_pair(each)
    if as_chains and (len(pairs) < 2 or len({type(each) for each in pairs}) > 1):
        raise ValueError("chains need at least two fits of one method")
    draws = checks.count("draws", draws)
    batch_size = checks.count("batch_size", batch_size)
    max_bytes = checks.number("max_bytes", max_bytes, positive=True)
    read = _read_as_chain if as_chains else _read_alone
    inputs = [gathered(each, data) for each in pairs]

    draw_bytes, is_random = _size_of_a_draw(pairs[0], inputs[0], batch_size, read)
    if as_chains and not is_random:
        raise ValueError("codes that are points have no draws to compare; build the pairs with gaussian=True")
    affordable = int(max_bytes / (draw_bytes * len(pairs)))
    if not affordable:
        raise ValueError(f"a single draw would pass max_bytes={max_bytes:g}; give fewer rows, or raise it")
    if affordable < draws and is_random:
        warnings.warn(
            f"drew {affordable} times and not {draws}, to stay within max_bytes={max_bytes:g}", stacklevel=2
        )
    draws = min(draws, affordable) if is_random else 1

    fits = [
        Draws(pairs[chain], inputs[chain], draws, seed + chain, batch_size=batch_size).collect(read)
        for chain in range(len(pairs))
    ]
    if len({tuple((key, each.values.shape) for key, each in fit.items()) for fit in fits}) > 1:
        raise ValueError("the fits predict different targets, so they cannot be chains of one posterior")
    item = pairs[0].item
    groups = _groups(fits, item)

    first = data[0] if isinstance(data, tuple | list) and data else data
    has_items = any(item in dims for group in groups.values() for dims, _ in group.values())
    index = {item: first.index} if has_items and isinstance(first, pd.DataFrame) else {}
    return assembled(groups, pairs[0], {**index, **(coords or {})})


def _read_alone(run: Pass) -> Iterator[Variable]:
    """One fit has no use for what compares fits, but for the probabilities of its classes."""
    for piece in _variables(run):
        if piece.group == "log_likelihood":
            yield piece._replace(group=DECODER)
        elif piece.group != CHAINS:
            yield piece
        elif piece.name == "probability":
            yield piece._replace(group="posterior_predictive")


def _read_as_chain(run: Pass) -> Iterator[Variable]:
    """Several fits keep only what means the same in each."""
    for piece in _variables(run):
        if piece.group == CHAINS:
            yield piece._replace(group="posterior")
        elif piece.group in (KNOWN, "observed_data", "posterior_predictive"):
            yield piece


def _variables(run: Pass) -> Iterator[Variable]:
    """Yield what the traces of one pass hold, and what the pair adds. What cannot be drawn is left out."""
    prior = if_implemented(lambda: run.prior) or Sites()
    yield from _latents(run, prior)
    if rate := run.rate(exact=True):
        yield rate._replace(group="constant_data", averaged=True)
        yield (run.rate(exact=False) or rate)._replace(group=CHAINS)
    yield from _targets(run, prior)
    yield from cast(Pair, run.pair).variables(run)


def _latents(run: Pass, prior: Sites) -> Iterator[Variable]:
    for name, site in run.latents.items():
        compact = getattr(site["fn"], "compact", lambda value: value)
        drawn = run.variable("posterior", site, compact(site["value"]))
        yield drawn
        is_global = run.structure.rows and run.pair.item not in drawn.dims and "per" not in site["infer"]
        if is_global:
            yield drawn._replace(group=CHAINS)
        if name in prior:
            yield run.variable("prior", site, compact(prior[name]["value"]))
    for name, site in run.model.items():
        if name not in run.guide and enumerated(site):
            yield run.variable("posterior", site, site["value"])
    for name, site in run.model.derived.items():
        dims = [f"{name}_dim_{axis}" for axis in range(site["value"].ndim)]
        if name in run.structure.per_batch:
            dims[0] = run.pair.item
        yield Variable("posterior", name, ("draw", *dims), site["value"][None])


def _targets(run: Pass, prior: Sites) -> Iterator[Variable]:
    for name, site in run.targets.items():
        if (drawn := if_implemented(site["fn"].sample)) is not None:
            yield run.variable("posterior_predictive", site, drawn)
            if name in prior:
                yield run.variable("prior_predictive", site, prior[name]["fn"].sample())
        if site["is_observed"]:
            fit = run.log_likelihood(site)
            yield fit._replace(values=as_float64(fit.values))
            y, known = run.observed(site)
            values = y.values.where(known.values, torch.nan) if y.values.is_floating_point() else y.values
            yield y._replace(group="observed_data", values=values)
            yield known._replace(group=KNOWN)
    if (target := run.target) and (expected := if_implemented(partial(run.expected, CHAINS, target))):
        is_class = isinstance(base(target["fn"]), Categorical | Bernoulli)
        yield expected._replace(name="probability" if is_class else "mean")


def _size_of_a_draw(
    pair: Pair, inputs: Inputs, batch_size: int, read: Callable[[Pass], Iterator[Variable]]
) -> tuple[float, bool]:
    """Return its bytes, judged by the first batch, and whether a second draw would differ."""
    source = Draws(pair, inputs, 1, batch_size=batch_size)
    with pair.evaluating():
        run = next(iter(source))
        pieces = [each for each in read(run) if "draw" in each.dims and not each.averaged]
        is_random = bool(run.targets or run.rate()) or not all(map(is_point, run.latents.values()))
    batches = source.rows / run.rows.stop if source.rows else 1
    growing = {pair.item, *pair.parts}
    size = sum(each.values.nbytes * (batches if growing & set(each.dims) else 1) for each in pieces)
    return max(size, 1), is_random


def _groups(fits: list[dict[Key, Variable]], item: str) -> Groups:
    """Make chains of the fits, which are emptied.

    ArviZ's checks pair each observation with its prediction, so those groups hold the labelled items alone,
    and ``predictions`` then holds every item.
    """
    labelled = _labelled(fits[0], item)
    with_labels = ["observed_data", DECODER]
    if labelled is not None and labelled.any() and not labelled.all():
        with_labels.append("posterior_predictive")
    # xarray keeps a dimension's name for its coordinate, so one that is named like a site gives way.
    renamed = {name: f"{name}_dim" for (_, name), each in fits[0].items() if each.dims != (name,)}

    groups: Groups = defaultdict(dict)
    for group, name in [key for key in fits[0] if key[0] != KNOWN]:
        dims, values = _chained([fit.pop((group, name)) for fit in fits])
        named = tuple(renamed.get(dim, dim) for dim in dims)
        if group == "posterior_predictive" and group in with_labels:
            groups["predictions"][name] = named, values.numpy()
        if group in with_labels and labelled is not None and item in dims:
            if not labelled.any():
                continue
            places = labelled.nonzero()[:, 0]
            values = values.index_select(dims.index(item), places)
            along = renamed.get(item, item)
            groups[group][along] = (along,), places.numpy()
        groups[group][name] = named, values.numpy()
    return groups


def _labelled(fit: dict[Key, Variable], item: str) -> Tensor | None:
    """Return which items have an entry of some target, or ``None`` if no target is observed by item."""
    known = [each.values for (group, _), each in fit.items() if group == KNOWN and item in each.dims]
    return torch.stack([each.reshape(len(each), -1).any(-1) for each in known]).any(0) if known else None


def _chained(parts: list[Variable]) -> tuple[tuple[str, ...], Tensor]:
    """Stack the fits' draws of one variable. What has no draws is the same in each."""
    dims, values = parts[0].dims, parts[0].values
    if "draw" not in dims:
        return dims, values
    return ("chain", *dims), torch.stack([part.values for part in parts]) if len(parts) > 1 else values[None]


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
    datasets = {group: _with_coordinates(dataset, names) for group, dataset in datasets.items()}
    if int(arviz.__version__.partition(".")[0]) >= 1:
        return xr.DataTree.from_dict(datasets)
    return arviz.InferenceData(**datasets)


def _with_coordinates(dataset: "xr.Dataset", names: Mapping[str, np.ndarray]) -> "xr.Dataset":
    coordinates = {}
    for dim, size in dataset.sizes.items():
        places = dataset[dim].to_numpy()
        if dim in names:
            given = names[str(dim)]
            has_all_places = dim not in dataset.coords
            if len(given) <= places.max() or (has_all_places and len(given) != size):
                raise ValueError(f"coords has {len(given)} names for {size} places along {dim!r}")
            places = given[places]
        coordinates[dim] = places
    return dataset.assign_coords(coordinates)


def _plain(values: Any) -> np.ndarray:
    """Return names in a form that netCDF stores: numbers, times without a zone, or else text."""
    names = pd.Index(
        values.tolist() if isinstance(values, torch.Tensor) else values, tupleize_cols=False
    ).to_numpy()
    return names if names.dtype.kind in "iufM" else np.array([str(name) for name in names], object)
