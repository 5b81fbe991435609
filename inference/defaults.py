"""What ``fit`` works out before its first step: the recipe, the run's length, the objective and the mode."""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyro_ib.core.pair import Pair
from pyro_ib.core.recipe import Recipe
from pyro_ib.inference import census
from pyro_ib.inference.batches import Batches, InMemory, Sampled
from pyro_ib.inference.beta import Budget
from pyro_ib.inference.elbo import Beta, BetaELBO
from pyro_ib.inference.gradients import WORTH_RECORDING, Mode, replayable
from pyro_ib.inference.portions import Portion
from pyro_ib.inference.trainer import training_inputs
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, Ragged, rows_in

SAMPLED_STEPS = 500
"""The most steps that a graph's minibatches get by default, in at least three epochs."""


def recipe_for(pair: Pair, beta: Beta | None, **given: Any) -> Recipe:
    """Return the pair's recipe with the arguments that were given in place of its own."""
    default = pair.recipe.beta
    if default is None:
        default = 1.0 if pair.max_rate is None else Budget(pair.max_rate)
    if isinstance(beta, Mapping) and isinstance(default, Mapping):
        beta = {**default, **beta}
    changes = {name: value for name, value in given.items() if value is not None}
    return replace(pair.recipe, beta=default if beta is None else beta, **changes)


def run_length(recipe: Recipe, train: Batches, epochs: int | None, validated: bool) -> tuple[Recipe, int]:
    """Return the recipe as it suits this data, and the number of epochs."""
    if isinstance(train, Sampled):
        steps, every = min(recipe.length(1), SAMPLED_STEPS), math.ceil(recipe.validate_every / len(train))
        recipe = replace(recipe, steps=steps, epochs=(3, steps), until_flat=None, validate_every=every)
    length = recipe.length(len(train)) if epochs is None else checks.count("epochs", epochs)
    if recipe.validations:
        recipe = replace(recipe, validate_every=math.ceil(length / recipe.validations))
    if epochs is not None or validated:
        recipe = replace(recipe, until_flat=None)
    return recipe, length


def objective_for(
    pair: Pair, recipe: Recipe, beta: Any, train: Batches, held_out: Any, sample: Inputs, class_weight: Any
) -> tuple[BetaELBO, Portion]:
    """Make trial runs, which name the rates and fail before anything is changed."""
    with pair.evaluating():
        whole = not rows_in(sample) or (isinstance(train, InMemory) and not train.rows)
        few = training_inputs(pair, sample if whole else pair.first_batch(sample))
        structure = pair.structure(few)
    if structure.tied and not isinstance(train, InMemory):
        raise ValueError(
            f"this pair takes its data as arrays and not in a DataLoader, because {structure.tied}"
        )
    if structure.stored:
        raise ValueError(
            f"the parameter {structure.stored[0]!r} is in Pyro's global store, which fit does not train; "
            "make it an nn.Parameter or a PyroParam of the model or the guide"
        )
    if not any(each.requires_grad for each in pair.parameters()):
        raise ValueError("the pair has nothing to train: all its parameters are frozen, or it has none")
    elbo = BetaELBO(
        copy.deepcopy(recipe.beta),
        recipe.particles,
        vectorize_particles=pair.vectorize,
        max_plate_nesting=structure.nesting,
    )
    for name, batches in (("training", train), ("validation", held_out)):
        if batches is not None:
            census.require_labels(pair, batches, name)
    with pair.evaluating():
        terms = elbo._terms(pair.model, pair.guide, few, {}, Portion(structure))
    if isinstance(recipe.beta, Budget) and len(elbo._local) != 1:
        raise ValueError(
            f"max_rate needs one rate for the rows, not {elbo._local}; "
            "give their sites the same infer={'rate': ...}"
        )
    shared = beta is not None and not isinstance(beta, Mapping) and beta != 1
    checks.unused(
        "on global latents, unless it names them in a dict",
        beta=shared and bool(terms.rates) and not elbo._local,
    )
    return elbo, census.portion_of(pair, train, structure, class_weight)


def mode_for(
    pair: Pair, train: Batches, sample: Inputs, steps: int, compile: bool, replay: bool | None
) -> Mode:
    """Return how the steps are to be run."""
    checks.unused("beside compile=True", replay=compile and replay is False)
    ragged = any(isinstance(part, Ragged) for part in sample)
    if compile and not ragged and (isinstance(train, InMemory) or rows_in(sample)):
        return "compiled"
    if compile:
        warnings.warn("minibatches of graphs differ in shape, so they are not compiled", stacklevel=3)
    if replay is None:
        replay = steps >= WORTH_RECORDING and replayable(pair, sample)
    return "replayed" if replay and not ragged else "plain"
