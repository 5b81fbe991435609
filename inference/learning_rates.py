"""The learning rate of each parameter, and how it moves over a run."""

import math
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from pyro_ib.core.pair import Pair
from pyro_ib.core.recipe import ParameterGroup, Recipe
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs

WARM_UP = 0.02
"""The share of a run over which the learning rate rises."""
DECAY_RAMP = 0.2
"""The share of a run over which a group's ``late_decay`` sets in."""
FINE_TUNING_STEP = 0.3
"""The longest step of a pretrained encoder, as a distance in the space of all its n weights.

Adam moves each weight by about the learning rate, so that rate is this over √n. It comes to the rates in
common use: 3e-5 for BERT's 110 million weights, and 9e-5 for the 11 million of ResNet-18.
"""
NORMALISATIONS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class EncoderRate(NamedTuple):
    """A learning rate of their own for the parameters with these names."""

    rate: float
    names: list[str]


def set_schedule(groups: list[ParameterGroup], recipe: Recipe, step: int, steps: int) -> None:
    """Give each group its learning rate and weight decay for ``step``, counted from 0."""
    rate = recipe.learning_rate
    if recipe.cosine:
        rise = min(1.0, (step + 1) / (WARM_UP * steps))
        fall = (1 + math.cos(math.pi * step / steps)) / 2
        rate *= rise * fall
    for group in groups:
        group["lr"] = rate * group.get("pace", 1.0)
        if "late_decay" in group:
            group["weight_decay"] = group["late_decay"] * min(1.0, step / (DECAY_RAMP * steps)) ** 2


def parameter_groups(
    pair: Pair, sample: Inputs, recipe: Recipe, encoder: EncoderRate | None
) -> list[ParameterGroup]:
    """Return the pair's groups for Adam, with the encoder's part of each set apart."""
    groups = pair.parameter_groups(*sample)
    if encoder is None:
        return groups
    apart = {parameter for name, parameter in pair.named_parameters() if name in encoder.names}
    pace = encoder.rate / recipe.learning_rate
    split = []
    for group in groups:
        split.append({**group, "params": [each for each in group["params"] if each not in apart]})
        split.append({**group, "params": [each for each in group["params"] if each in apart], "pace": pace})
    return split


def given_rate(pair: Pair, rate: float) -> EncoderRate:
    """Give ``rate`` to the user's own modules in the guide or, with none, to all of the guide."""
    layers = _given_layers(pair) or _guides_layers(pair)
    if not layers:
        raise ValueError("encoder_learning_rate needs a guide that is a module with parameters")
    return EncoderRate(checks.number("encoder_learning_rate", rate, positive=True), _names(pair, layers))


def fine_tuning_rate(pair: Pair, recipe: Recipe) -> EncoderRate | None:
    """Return a rate that does not erase the user's encoder, if that is pretrained and the recipe's would.

    It is pretrained if one of its biases or normalisation scales lies outside what torch starts it at. New
    layers on top of it keep the recipe's rate.
    """
    layers = [layer for layer in _given_layers(pair) if _learns(layer)]
    if not any(map(_shows_training, layers)):
        return None
    names = _names(pair, [layer for layer in layers if not _is_new(layer)])
    count = sum(pair.get_parameter(name).numel() for name in names)
    rate = FINE_TUNING_STEP / math.sqrt(max(count, 1))
    return EncoderRate(rate, names) if rate < recipe.learning_rate else None


def _learns(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters(recurse=False))


def _names(pair: Pair, layers: list[nn.Module]) -> list[str]:
    held = {parameter for layer in layers for parameter in layer.parameters(recurse=False)}
    return [name for name, parameter in pair.named_parameters() if parameter in held]


def _guides_layers(pair: Pair) -> list[nn.Module]:
    """Return the modules of the guide that hold parameters."""
    modules = pair.guide.modules() if isinstance(pair.guide, nn.Module) else ()
    return [module for module in modules if list(module.parameters(recurse=False))]


def _given_layers(pair: Pair) -> list[nn.Module]:
    given = {layer for module in pair.given_modules() for layer in module.modules()}
    return [layer for layer in _guides_layers(pair) if layer in given]


def _initial_bound(layer: nn.Linear | _ConvNd) -> float:
    """torch draws such a layer's weights and biases uniformly within ±1/√(fan-in)."""
    rounding = 1.01
    return rounding / math.sqrt(max(layer.weight.shape[1:].numel(), 1))


def _varies(values: Tensor | None) -> bool:
    return values is not None and bool(values.min() < values.max())


def _shows_training(layer: nn.Module) -> bool:
    if isinstance(layer, NORMALISATIONS):
        return _varies(layer.weight)
    if isinstance(layer, nn.Linear | _ConvNd) and layer.bias is not None:
        return _varies(layer.bias) and bool(layer.bias.abs().max() > _initial_bound(layer))
    # A library's own normalisation, such as T5's, is a layer with a single vector of scales.
    scales = dict(layer.named_parameters(recurse=False))
    return list(scales) == ["weight"] and scales["weight"].ndim == 1 and _varies(scales["weight"])


def _is_new(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | _ConvNd) and bool(layer.weight.abs().max() <= _initial_bound(layer))
