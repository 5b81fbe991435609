"""Which encoder a ``DGI`` gets: that of a preset, or the user's own."""

import copy
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from pyro_ib.core.recipe import Recipe
from pyro_ib.graphs.patch_encoders import GCNEncoder, JoinedPooling, SkipPooling

FANOUT = (10, 10, 25)
"""The neighbours that the paper draws for a seed, for each of those, and for each of theirs."""


class Preset(NamedTuple):
    encoder: Callable[[int, int, float, int], nn.Module]
    recipe: Recipe
    other_graph_dropout: float | None = None
    """Given if negatives come from another graph: the dropout of their features."""
    unit: float | None = None
    """Given if patches are always Gaussian: the size of their entries that the noise and the prior suit."""
    latent: int = 512


PRESETS = {
    None: Preset(GCNEncoder, Recipe(1e-4, 1e-3, 10_000, cosine=False, until_flat=20, patience=0.002)),
    "tuned": Preset(GCNEncoder, Recipe(2e-5, 1e-3, 120, cosine=False), unit=0.05, latent=2048),
    "large_graph": Preset(JoinedPooling, Recipe(1e-4, 1e-4, 150, cosine=False)),
    "many_graphs": Preset(SkipPooling, Recipe(1e-4, 1e-3, 20, cosine=False), 0.1),
}


def chosen_preset(name: str | None, **own: object) -> Preset:
    """Return a preset, having checked that it replaces none of the user's ``own`` parts."""
    if name not in list(PRESETS):
        raise ValueError(f"preset must be one of {list(PRESETS)}, not {name!r}")
    if name is not None and (given := [part for part, value in own.items() if value is not None]):
        raise ValueError(f"the preset {name!r} has its own {given[0]}; give one or the other")
    return PRESETS[name]


def takes(encoder: nn.Module, name: str) -> bool:
    return name in inspect.signature(encoder.forward).parameters


def patch_width(encoder: nn.Module, features: int, edge_features: int, latent: int | None) -> int:
    """Run a user's encoder on two nodes. A copy does it, since a layer may cache the graph it sees."""
    if any(map(nn.parameter.is_lazy, encoder.parameters())):
        raise ValueError("the encoder has lazy layers; give their sizes, or run it once first")
    like = next(encoder.parameters(), torch.empty(0, device=torch.get_default_device()))
    edges = torch.tensor([[0, 1], [1, 0]], device=like.device)
    if edge_features and not takes(encoder, "edge_attr"):
        raise ValueError("with edge_features, the encoder's forward needs an argument named edge_attr")
    values = {"edge_weight": like.new_ones(2)} if takes(encoder, "edge_weight") else {}
    values |= {"edge_attr": like.new_zeros(2, edge_features)} if edge_features else {}
    try:
        with torch.no_grad():
            found = copy.deepcopy(encoder).eval()(like.new_zeros(2, features), edges, **values).shape[-1]
    except (TypeError, AttributeError) as error:
        hint = "; if it needs edge_attr, give edge_features=" * (not edge_features)
        raise ValueError(f"the encoder cannot be called on x and edge_index{hint} ({error})") from error
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"the encoder cannot take {features} features a node: {reason}") from error
    if latent not in (None, found):
        raise ValueError(f"latent is {latent}, but the encoder gives {found} numbers a node")
    return found
