"""Independent fits, one after another or side by side through joblib."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any, NamedTuple

import joblib
import torch

from pyro_ib.core.autoguides import links
from pyro_ib.core.pair import Pair

ONE_AT_A_TIME = threading.RLock()
"""Pyro's handlers and torch's random stream belong to the process, so a worker's threads take turns."""
Work = Callable[..., Any]
"""Takes a pair, which it trains in place, and arguments for ``fit``."""


class _Parcel(NamedTuple):
    """A pair on its way between processes. Pickling makes an AutoGuide forget its model."""

    pair: Pair
    links: list[Any]

    def opened(self) -> Pair:
        for guide, model, _ in self.links:
            guide._model = model
        return self.pair


def job_count(n_jobs: Any) -> int:
    """Return ``n_jobs``, checked. As in joblib, -1 is every core and -2 all but one."""
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a whole number such as 2, or -1 for every core, not {n_jobs!r}")
    return int(n_jobs)


def each_fit(
    jobs: Sequence[tuple[Work, Pair]], n_jobs: int, device: str | torch.device | None
) -> Iterator[tuple[Pair, Any]]:
    """Yield each trained pair and what its work returned, in order. Workers' warnings are raised here."""
    if n_jobs == 1:
        yield from ((pair, work(pair, device=device)) for work, pair in jobs)
        return
    home = jobs[0][1].device
    defaults = torch.get_default_dtype(), torch.get_default_device().type != "cpu"
    wanted = (home.type if home.type == "cuda" and not home.index else home) if device is None else device
    calls = [
        joblib.delayed(_away)(work, _Parcel(pair.cpu(), links(pair)), wanted, number, *defaults)
        for number, (work, pair) in enumerate(jobs)
    ]
    streams = joblib.parallel.get_active_backend()[0].supports_return_generator
    parallel = joblib.Parallel(n_jobs, return_as="generator" if streams else "list", batch_size=1)
    for parcel, result, said, used in parallel(calls):
        for message, kind in said:
            warnings.warn(message, kind, stacklevel=3)
        # A cluster may have cards that this machine lacks.
        back = home if device is None else used if used.type != "cuda" or torch.cuda.is_available() else "cpu"
        yield parcel.opened().to(back), result


def card_for(number: int, device: str | torch.device, cards: int) -> str | torch.device:
    """Return where fit ``number`` runs. The cards take turns, unless one was named."""
    return f"cuda:{number % cards}" if cards and str(device) in ("cuda", "auto") else device


def _away(work: Work, parcel: _Parcel, device: Any, number: int, dtype: torch.dtype, follow: bool) -> Any:
    """Do one job in a worker, under the caller's default type and, with ``follow``, on a default device."""
    with ONE_AT_A_TIME, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        pair, before = parcel.opened(), torch.get_default_dtype()
        card = card_for(number, device, torch.cuda.device_count())
        torch.set_default_dtype(dtype)
        try:
            with torch.device(card) if follow and card != "auto" else nullcontext():
                result = work(pair, device=card, distributed=False)
        finally:
            torch.set_default_dtype(before)
        used = pair.device if card == device else torch.device("cuda")
        said = [
            (str(each.message), each.category) for each in caught if issubclass(each.category, UserWarning)
        ]
        return _Parcel(pair.cpu(), links(pair)), result, said, used
