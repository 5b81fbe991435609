"""Independent fits, one after another or side by side through joblib."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from numbers import Integral
from typing import NamedTuple, Self, TypeVar

import joblib
import torch

from pyro_ib.core.autoguides import Link, links
from pyro_ib.core.pair import Pair

ONE_AT_A_TIME = threading.RLock()
"""Pyro's handlers and torch's random stream belong to the process, so a worker's threads take turns."""
T = TypeVar("T")
Work = Callable[..., T]
"""Takes a pair, which it trains in place, and arguments for ``fit``."""


class _Parcel(NamedTuple):
    """A pair on its way between processes. Pickling makes an AutoGuide forget its model."""

    pair: Pair
    links: list[Link]

    @classmethod
    def of(cls, pair: Pair) -> Self:
        return cls(pair.cpu(), links(pair))

    def opened(self) -> Pair:
        for guide, model, _ in self.links:
            guide._model = model
        return self.pair


class _Caller(NamedTuple):
    """What a worker takes over from the caller. ``parent`` is its id, if workers are its children."""

    dtype: torch.dtype
    has_default_device: bool
    parent: int | None


def job_count(n_jobs: object) -> int:
    """Return ``n_jobs``, checked. As in joblib, -1 is every core and -2 all but one."""
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a whole number such as 2, or -1 for every core, not {n_jobs!r}")
    return int(n_jobs)


def each_fit(
    jobs: Sequence[tuple[Work[T], Pair]], n_jobs: int, device: str | torch.device | None
) -> Iterator[tuple[Pair, T]]:
    """Yield each trained pair and what its work returned, in order. Workers' warnings are raised here."""
    if n_jobs == 1:
        yield from ((pair, work(pair, device=device)) for work, pair in jobs)
        return
    home = jobs[0][1].device
    any_gpu = home.type == "cuda" and not home.index
    wanted = device or ("cuda" if any_gpu else home)
    backend = joblib.parallel.get_active_backend()[0]
    starts_children = isinstance(backend, joblib.parallel.LokyBackend) and os.name == "posix"
    caller = _Caller(
        dtype=torch.get_default_dtype(),
        has_default_device=torch.get_default_device().type != "cpu",
        parent=os.getpid() if starts_children else None,
    )
    calls = [
        joblib.delayed(_in_worker)(work, _Parcel.of(pair), wanted, number, caller)
        for number, (work, pair) in enumerate(jobs)
    ]
    return_as = "generator" if backend.supports_return_generator else "list"
    for parcel, result, raised, used in joblib.Parallel(n_jobs, return_as=return_as, batch_size=1)(calls):
        for message, category in raised:
            warnings.warn(message, category, stacklevel=3)
        # A cluster may have GPUs that this machine lacks.
        here = "cpu" if used.type == "cuda" and not torch.cuda.is_available() else used
        yield parcel.opened().to(home if device is None else here), result


def device_for(number: int, device: str | torch.device, gpus: int) -> str | torch.device:
    """Return where fit ``number`` runs. The GPUs take turns, unless one was named."""
    return f"cuda:{number % gpus}" if gpus and str(device) in ("cuda", "auto") else device


def _in_worker(
    work: Work[T], parcel: _Parcel, wanted: str | torch.device, number: int, caller: _Caller
) -> tuple[_Parcel, T, list[tuple[str, type[Warning]]], torch.device]:
    """Do one job under the caller's defaults. Return the pair, the result, its warnings and its device."""
    if caller.parent not in (None, os.getpid()):
        _end_with(caller.parent)
    with ONE_AT_A_TIME, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        pair = parcel.opened()
        device = device_for(number, wanted, torch.cuda.device_count())
        own_dtype = torch.get_default_dtype()
        torch.set_default_dtype(caller.dtype)
        try:
            with torch.device(device) if caller.has_default_device and device != "auto" else nullcontext():
                result = work(pair, device=device, distributed=False)
        finally:
            torch.set_default_dtype(own_dtype)
        used = pair.device if device == wanted else torch.device("cuda")
        raised: list[tuple[str, type[Warning]]] = [
            (str(each.message), each.category) for each in caught if issubclass(each.category, UserWarning)
        ]
        return _Parcel.of(pair), result, raised, used


@cache
def _end_with(parent: int) -> None:
    """End this worker when its parent does. A killed parent stops nobody, and the fit would write on."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
