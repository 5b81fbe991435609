"""Effect handlers that change how a pass draws and scores its sites."""

from collections.abc import Container
from contextlib import nullcontext
from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Normal

from pyro_ib.core.sites import base, enumerated, plates, sized
from pyro_ib.core.structure import Structure
from pyro_ib.distributions.codes import mirrored_noise


class SharedNoise(Messenger):
    """Gives the Gaussian codes of all rows the same ``draws`` out of ``count`` mirrored noise vectors.

    Any other law may do the like by a ``shared_draws`` of its own.
    """

    def __init__(self, structure: Structure, count: int, draws: slice, seed: int) -> None:
        super().__init__()
        self.structure, self.count, self.draws, self.seed = structure, count, draws, seed

    def _pyro_sample(self, msg: Any) -> None:
        law, frame = base(msg["fn"]), self.structure.frame(msg)
        if hasattr(law, "shared_draws") and msg["value"] is None:
            drawn = law.shared_draws(self.count, self.draws, self.seed)
            lead = (len(drawn), *[1] * self.structure.nesting) if len(drawn) > 1 else ()
            msg["value"], msg["done"] = drawn.view(*lead, *law.event_shape), True
        elif frame and isinstance(law, Normal) and msg["value"] is None:
            shape = [1] * self.structure.nesting
            for other in plates(msg):
                if other.vectorized and other is not frame:
                    shape[other.dim] = sized(other).size
            noise = mirrored_noise((*shape, *msg["fn"].event_shape), self.count, self.seed)[self.draws]
            if len(noise) == 1:
                noise = noise[(0,) * (noise.ndim - law.loc.ndim)]
            msg["value"], msg["done"] = law.loc + law.scale * noise.to(law.loc), True
            self.seed += 1


class Unscored(Messenger):
    """Keeps targets that were not given, or if ``blind`` all targets, out of a discrete site's posterior."""

    def __init__(self, latents: Container[str], blind: bool) -> None:
        super().__init__()
        self.latents, self.blind = latents, blind

    def _pyro_sample(self, msg: Any) -> None:
        latent = msg["name"] in self.latents or enumerated(msg)
        if not latent and (self.blind or not msg["is_observed"]):
            msg["mask"] = False


class Among(Messenger):
    """Masks every site to some rows, and makes its cost a mean over those."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.rows = rows

    def _pyro_sample(self, msg: Any) -> None:
        if msg["mask"] is None and not site_is_subsample(msg):
            msg["mask"], msg["infer"] = self.rows, {**msg["infer"], "per": self.rows.sum()}


def among_paired(present: Tensor | None, like: Tensor) -> Any:
    """Return a context that leaves out the rows with fewer than two views, which have nothing to match."""
    return nullcontext() if present is None else Among(present.to(like.device).sum(1) >= 2)
