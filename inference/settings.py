"""The settings of a fit: the recipe with the user's arguments, the run's length, and its description."""

import math
from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from pyro_ib.core.pair import Pair
from pyro_ib.core.recipe import Recipe
from pyro_ib.inference.batches import Sampled
from pyro_ib.inference.beta import Beta, Budget
from pyro_ib.inference.checkpoint import Settings
from pyro_ib.inference.objective import Objective
from pyro_ib.inference.sources import TrainingData
from pyro_ib.inference.trainer import Plan
from pyro_ib.utils import checks
from pyro_ib.utils.buildable import describe, is_ours
from pyro_ib.utils.inputs import rows_in

SAMPLED_STEPS, SAMPLED_EPOCHS = 500, 3
"""The most steps that a graph's minibatches get by default, and the fewest epochs."""
LEAST_PATIENCE = 10
"""In epochs."""


def recipe_for(pair: Pair, beta: Beta | None, **given: float | None) -> Recipe:
    """Return the pair's recipe, with the arguments that were given in place of its own."""
    default = pair.recipe.beta
    if default is None:
        default = 1.0 if pair.max_rate is None else Budget(pair.max_rate)
    if isinstance(beta, Mapping) and isinstance(default, Mapping):
        beta = {**default, **beta}
    changes = {name: value for name, value in given.items() if value is not None}
    return replace(pair.recipe, beta=default if beta is None else beta, **changes)  # type: ignore[arg-type]


def plan_for(recipe: Recipe, data: TrainingData, epochs: int | None, patience: int | None, seed: int) -> Plan:
    """Fit the recipe to the data, and settle how long the run is."""
    batches = len(data.train)
    validated = data.validation is not None
    if isinstance(data.train, Sampled):  # The recipe counts steps on the whole graph.
        steps = min(recipe.length(1), SAMPLED_STEPS)
        every = math.ceil(recipe.validate_every / batches)
        recipe = replace(recipe, steps=steps, epochs=(SAMPLED_EPOCHS, steps), validate_every=every)
    if epochs is not None or validated or isinstance(data.train, Sampled):
        recipe = replace(recipe, until_flat=None)
    epochs = recipe.length(batches) if epochs is None else checks.count("epochs", epochs)
    if recipe.validations:
        recipe = replace(recipe, validate_every=math.ceil(epochs / recipe.validations))

    if patience is None:
        patience = recipe.until_flat or max(LEAST_PATIENCE, math.ceil(recipe.patience * epochs))
    elif not recipe.monitor or not (validated or recipe.until_flat):
        checks.unused("unless validation data chooses the epoch", patience=True)
    return Plan(recipe, epochs, epochs * batches, checks.count("patience", patience), seed)


def described(objective: Objective, plan: Plan, data: TrainingData) -> Settings:
    """Return the pair and the settings of its run, as JSON."""
    pair, recipe, classes = objective.pair, plan.recipe, objective.weights.classes
    shapes = [[*each.shape, str(each.dtype), each.requires_grad] for each in pair.parameters()]
    return {
        "pair": describe(pair),
        "layers": _users_layers(pair),
        "parameters": sorted(map(str, shapes)),
        "beta": {name: describe(policy) for name, policy in objective.elbo.policies.items()},
        "seed": plan.seed,
        "epochs": plan.epochs,
        "patience": plan.patience,
        "batch_size": recipe.batch_size if rows_in(data.sample) else None,
        "particles": recipe.particles,
        "learning_rate": recipe.learning_rate,
        "cosine": recipe.cosine,
        "average": recipe.average,
        "until_flat": recipe.until_flat,
        "validate_every": recipe.validate_every,
        "wait_for_beta": recipe.wait_for_beta,
        "class_weight": None if classes is None else classes.values.tolist(),
    }


def _users_layers(pair: Pair) -> list[str]:
    """Describe the modules that the pair's arguments name by their class alone."""
    roots = pair.given_modules() if is_ours(pair) else [pair]
    layers = [layer for root in roots if not is_ours(root) for layer in root.named_modules()]
    return [f"{path} {type(layer).__name__}({_settings_of(layer)})" for path, layer in layers]


def _settings_of(layer: nn.Module) -> str:
    """torch's own layers print their settings. A callback may move a dropout's, so that is left out."""
    stock = type(layer).__module__.startswith("torch.nn.") and "Dropout" not in type(layer).__name__
    return layer.extra_repr() if stock else ""
