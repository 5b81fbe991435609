"""Effect handlers that change how a pass draws and scores its sites."""

from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Normal

from pyro_ib.core.sites import base, enumerated, plates, sized
from pyro_ib.core.structure import Structure
from pyro_ib.distributions.codes import mirrored_noise


class SharedNoise(Messenger):
    """Gives the Gaussian codes of all rows the same ``draws`` out of ``count`` mirrored noise vectors.

    Any other distribution may do the like by a ``shared_draws`` of its own.
    """

    def __init__(self, structure: Structure, count: int, draws: slice, seed: int) -> None:
        super().__init__()
        self.structure = structure
        self.count = count
        self.draws = draws
        self.seed = seed

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is not None:
            return
        distribution = base(msg["fn"])
        if hasattr(distribution, "shared_draws"):
            drawn = distribution.shared_draws(self.count, self.draws, self.seed)
            particles = (len(drawn), *[1] * self.structure.nesting) if len(drawn) > 1 else ()
            msg["value"] = drawn.view(*particles, *distribution.event_shape)
            msg["done"] = True
        elif isinstance(distribution, Normal) and self.structure.frame(msg):
            noise = self._noise(msg, distribution.loc.ndim).to(distribution.loc)
            msg["value"] = distribution.loc + distribution.scale * noise
            msg["done"] = True
            self.seed += 1

    def _noise(self, msg: Any, axes: int) -> Tensor:
        """Return noise that varies along every plate of the site but that of the rows."""
        rows = self.structure.frame(msg)
        shape = [1] * self.structure.nesting
        for frame in plates(msg):
            if frame.vectorized and frame is not rows:
                shape[frame.dim] = sized(frame).size
        noise = mirrored_noise((*shape, *msg["fn"].event_shape), self.count, self.seed)[self.draws]
        return noise[(0,) * (noise.ndim - axes)] if len(noise) == 1 else noise


class Unscored(Messenger):
    """Keeps targets that were not given, or if ``blind`` all targets, out of a discrete site's posterior."""

    def __init__(self, latents: Container[str], blind: bool) -> None:
        super().__init__()
        self.latents = latents
        self.blind = blind

    def _pyro_sample(self, msg: Any) -> None:
        latent = msg["name"] in self.latents or enumerated(msg)
        if not latent and (self.blind or not msg["is_observed"]):
            msg["mask"] = False


class OnlyRows(Messenger):
    """Masks every site to some rows, and makes its cost a mean over those."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.rows = rows

    def _pyro_sample(self, msg: Any) -> None:
        if msg["mask"] is None and not site_is_subsample(msg):
            msg["mask"] = self.rows
            msg["infer"] = {**msg["infer"], "per": self.rows.sum()}


def only_rows(rows: Tensor | None, device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which only the marked rows count; with ``None``, all of them do."""
    return nullcontext() if rows is None else OnlyRows(rows.to(device))
