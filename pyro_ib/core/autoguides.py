"""Care of Pyro's ``AutoGuide``, which makes its parameters late, and forgets its model if copied."""

from typing import NamedTuple

from pyro.infer.autoguide import AutoGuide
from torch import nn

from pyro_ib.core.sites import full_size, plates
from pyro_ib.utils.inputs import Inputs, rows_in


class Link(NamedTuple):
    """The references that copying or pickling an AutoGuide drops."""

    guide: AutoGuide
    model: object
    master: object


def autoguides(module: nn.Module) -> list[AutoGuide]:
    return [each for each in module.modules() if isinstance(each, AutoGuide)]


def links(module: nn.Module) -> list[Link]:
    return [Link(guide, guide._model, guide.master) for guide in autoguides(module)]


def unbuilt(module: nn.Module) -> bool:
    """Whether an AutoGuide has yet to see data, from which it makes its parameters."""
    return any(guide.prototype_trace is None for guide in autoguides(module))


def built_from(guide: AutoGuide) -> Inputs:
    """Return the arguments of an AutoGuide's first call."""
    call = guide.prototype_trace.nodes["_INPUT"]
    return (*call["args"], *call["kwargs"].values())


def covers_rows(guide: AutoGuide) -> bool:
    """Whether an AutoGuide holds parameters for each row, and was not told how to subsample them."""
    if guide.prototype_trace is None or guide.create_plates is not None:
        return False
    rows = rows_in(built_from(guide)) if "_INPUT" in guide.prototype_trace else 0
    latents = (site for _, site in guide.prototype_trace.iter_stochastic_nodes())
    return any(full_size(frame) == rows for site in latents for frame in plates(site))
