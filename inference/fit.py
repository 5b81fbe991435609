"""``fit``: check the arguments, fill in the pair's defaults, and run."""

import copy
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from pyro_ib import checks, screening
from pyro_ib.buildable import describe
from pyro_ib.inference import census
from pyro_ib.inference.batches import Batches, InMemory, Loaded, Sampled
from pyro_ib.inference.beta import Budget
from pyro_ib.inference.checkpoint import Checkpoint
from pyro_ib.inference.elbo import Beta, BetaELBO
from pyro_ib.inference.epochs import Run
from pyro_ib.inference.gradients import WORTH_RECORDING, Mode, in_bfloat16, replayable
from pyro_ib.inference.portions import Portion
from pyro_ib.inference.processes import ALONE, Processes
from pyro_ib.inference.sources import batches_for
from pyro_ib.inference.trainer import Trainer, parameter_groups, training_inputs
from pyro_ib.inputs import Inputs, Ragged, outline, rows_in, select
from pyro_ib.pair import Pair, require_pair
from pyro_ib.protocols import Adapts, ChecksFit, ReviewsFit, Screens, TracesPath
from pyro_ib.recipe import Recipe
from pyro_ib.rng import seeded

CPU = torch.device("cpu")
SAMPLED_STEPS = 500
"""The most steps that a graph's minibatches get by default, in at least three epochs."""
POINTS = 60
"""The most points of a path."""
REVIEW_AFTER = 20
"""A run of fewer steps is a trial, and its result is not judged."""


def fit(
    pair: Pair,
    data: Any = None,
    beta: Beta | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    validation: Any = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
    compile: bool = False,
    progress: bool = True,
    *,
    learning_rate: float | None = None,
    encoder_learning_rate: float | None = None,
    sample_weight: Any = None,
    validation_weight: Any = None,
    class_weight: Any = None,
    particles: int | None = None,
    patience: int | None = None,
    average: float | None = None,
    fanout: Sequence[int | None] | None = None,
    bfloat16: bool = False,
    distributed: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callable[[dict[str, float]], Any] | None = None,
) -> pd.DataFrame:
    """Train ``pair`` in place under ``BetaELBO``, and leave it in evaluation mode.

    ``None`` means the default in ``pair.recipe``. Ctrl-C ends the run and keeps its best state.

    Args:
        data: A tuple of arrays or of dicts of them, a ``DataLoader`` of such tuples, or a graph; nothing for
            a pair that takes no argument.
        beta: A number, a policy, or a dict of them by rate. Policies are copied, not advanced.
        epochs: The length of the run, which schedules stretch to. Only validation ends it sooner.
        batch_size: The most rows in a batch, over all processes. For a graph, the seed nodes of a minibatch.
        validation: Data in the same form, or a share of the rows to hold out. The epoch that does
            best on it is kept.
        seed: Decides the order of rows, the noise, and the first weights of an untrained pair.
        device: ``"cpu"``, ``"cuda"`` or ``"auto"``; by default, where the pair is.
        compile: Whether to record the step as one graph and compile it. Your own modules must then do the
            same operations on every batch, and take their randomness from torch.
        learning_rate: Adam's peak rate.
        encoder_learning_rate: That of your own encoder, such as a pretrained one, or else of the whole guide.
        sample_weight: How many rows each row counts as, in its distortion and in its rate.
        validation_weight: The same for the rows of ``validation``.
        class_weight: A factor on each row's weight by its class: a list, a dict, or ``"balanced"``.
        particles: Draws of the code for each row in each step.
        patience: The epochs without a better validation figure after which the run stops.
        average: The share of the run that the moving average of the weights remembers; 0 for none.
        fanout: A seed keeps all its neighbours. This is how many each of those keeps, and so on outwards.
        bfloat16: Whether the encoder's dense and convolutional layers train in bfloat16.
        distributed: Whether the processes of ``torchrun``, or of a running process group, share this fit.
        checkpoint: A folder that gets the run's state after each epoch. The same call resumes from it.
        callback: Called with each epoch's row of the history. What it changes in the pair takes effect.

    Returns:
        A row for each epoch. Its ``attrs`` hold ``seed``, ``kept_epoch`` and ``stopped``.

    Raises:
        FloatingPointError: If the loss or a gradient is not finite. That step is never applied.
    """
    require_pair(pair)
    named = device is not None
    device = checks.device(device) if device is not None else pair._device
    folder = None if checkpoint is None else Path(checkpoint)
    processes, device = Processes.joined(device, named) if distributed else (ALONE, device)
    saved = processes.agreed(None if folder is None or processes.rank else Checkpoint.read(folder))
    if saved:
        pair._resuming(saved.settings["model"][0])
    recipe = _recipe(
        pair, beta, batch_size=batch_size, learning_rate=learning_rate, particles=particles, average=average
    )
    stacks = any(isinstance(each, nn.Sequential) for each in getattr(pair.guide, "modules", list)())
    if bfloat16 and (pair._dtype != torch.float32 or not stacks):
        raise ValueError(
            "bfloat16 needs a float32 pair whose encoder has an nn.Sequential; graph layers have none"
        )
    if seed is None:
        seed = (
            saved.settings["seed"] if saved else processes.agreed(int(torch.randint(2**31, (), device="cpu")))
        )
    seed = checks.count("seed", seed, least=0)

    with seeded(CPU, seed):
        weights = sample_weight, validation_weight
        train, held_out = batches_for(pair, data, validation, weights, batch_size, fanout, device)
        sample = train.sample()
    if isinstance(train, Loaded) and rows_in(sample) and isinstance(pair, Screens):
        with screening.of_a_loader():
            pair.screened(sample, training=True)
    recipe, epochs = _length(recipe, train, epochs, held_out is not None, isinstance(pair, TracesPath))
    if patience is None:
        patience = recipe.until_flat or max(10, math.ceil(recipe.patience * epochs))
    elif not recipe.monitor or (held_out is None and not recipe.until_flat):
        checks.unused("unless validation data chooses the epoch", patience=True)

    pair.to(device)
    if isinstance(pair, ChecksFit):
        pair.check_fit(recipe, *sample)
    elbo, portion = _objective(pair, recipe, beta, train, held_out, sample, class_weight)
    groups = parameter_groups(pair, sample, recipe, encoder_learning_rate)
    steps = epochs * len(train)
    for policy in elbo._policies.values():
        policy._plan(steps)
    settings = {
        **{name: value for name, value in vars(recipe).items() if name not in ("steps", "monitor")},
        "batch_size": recipe.batch_size if rows_in(sample) else None,
        "beta": {name: describe(policy) for name, policy in elbo._policies.items()},
        "model": [describe(pair), [[*p.shape, str(p.dtype), p.requires_grad] for p in pair.parameters()]],
        "epochs": epochs,
        "patience": checks.count("patience", patience),
        "seed": seed,
        "encoder_learning_rate": encoder_learning_rate,
        "class_weight": portion.by_class and portion.by_class[1].tolist(),
    }
    if folder is not None or processes.size > 1:
        settings |= {"data": train.identity(), "validation": held_out and held_out.identity()}
    processes.require_same(settings)
    if folder is not None:
        loaders = [each.contents() if isinstance(each, Loaded) else None for each in (train, held_out)]
        settings |= {"bfloat16": bfloat16, "data in the DataLoader": loaders}
    if saved and folder:
        saved.require(settings, folder)
    if processes.rank:
        folder, progress = None, False
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    if not pair._trained:
        with seeded(device, seed, 0):
            pair._redraw()
            if isinstance(pair, Adapts):
                pair.adapt(*sample)
    pair._mark(True)
    pair._outline, train.processes = outline(sample), processes
    processes.copy_first(pair)

    mode = _mode(pair, train, sample, steps, compile)
    run = Run(Trainer(pair, elbo, portion, recipe, steps, groups, mode, processes), train, held_out, settings)
    if saved:
        run.resume(saved)
    try:
        with pair._running(), torch.enable_grad(), in_bfloat16(pair) if bfloat16 else nullcontext():
            run.go(progress, folder, callback)
    except KeyboardInterrupt:
        pass
    finally:
        kept = run.keep_best()
    history = pd.DataFrame(run.rows)
    with seeded(CPU, seed):
        _remember(pair, sample, held_out)
    history.attrs.update(seed=seed, kept_epoch=kept, stopped=run.finished() or "interrupted")
    if not run.finished():
        which = f"the best state, of epoch {kept}" if run.best else "its latest weights"
        warnings.warn(
            f"fit was interrupted after {len(history)} epochs; the pair holds {which}", stacklevel=2
        )
    elif run.trainer.step >= REVIEW_AFTER:
        with pair._evaluating():
            _review(pair, run.rows[kept - 1], elbo._local, held_out.sample() if held_out else sample)
    return history


def _recipe(pair: Pair, beta: Beta | None, **given: Any) -> Recipe:
    default = pair.recipe.beta
    if default is None:
        default = 1.0 if pair.max_rate is None else Budget(pair.max_rate)
    if isinstance(beta, Mapping) and isinstance(default, Mapping):
        beta = {**default, **beta}
    changes = {name: value for name, value in given.items() if value is not None}
    return replace(pair.recipe, beta=default if beta is None else beta, **changes)


def _length(
    recipe: Recipe, train: Batches, epochs: int | None, validated: bool, traces: bool
) -> tuple[Recipe, int]:
    if isinstance(train, Sampled):
        steps, every = min(recipe.length(1), SAMPLED_STEPS), math.ceil(recipe.validate_every / len(train))
        recipe = replace(recipe, steps=steps, epochs=(3, steps), until_flat=None, validate_every=every)
    if traces:
        every = math.ceil(
            (recipe.length(len(train)) if epochs is None else checks.count("epochs", epochs)) / POINTS
        )
        recipe = replace(recipe, validate_every=every)
    if epochs is not None or validated:
        recipe = replace(recipe, until_flat=None)
    return recipe, recipe.length(len(train)) if epochs is None else checks.count("epochs", epochs)


def _objective(
    pair: Pair, recipe: Recipe, beta: Any, train: Batches, held_out: Any, sample: Inputs, class_weight: Any
) -> tuple[BetaELBO, Portion]:
    """Make trial runs, which name the rates and fail before anything is changed."""
    with pair._evaluating():
        whole = not rows_in(sample) or (isinstance(train, InMemory) and not train.rows)
        few = training_inputs(pair, sample if whole else select(sample, slice(3)))
        structure = pair._structure(few)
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
        vectorize_particles=recipe.particles > 1 and pair._broadcasts(few),
        max_plate_nesting=structure.nesting,
    )
    for name, batches in (("training", train), ("validation", held_out)):
        if batches is not None:
            census.require_labels(pair, batches, name)
    with pair._evaluating():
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


def _mode(pair: Pair, train: Batches, sample: Inputs, steps: int, compile: bool) -> Mode:
    ragged = any(isinstance(part, Ragged) for part in sample)
    if compile and not ragged and (isinstance(train, InMemory) or rows_in(sample)):
        return "compiled"
    if compile:
        warnings.warn("minibatches of graphs differ in shape, so they are not compiled", stacklevel=3)
    return "replayed" if steps >= WORTH_RECORDING and replayable(pair, sample) else "plain"


def _remember(pair: Pair, sample: Inputs, held_out: Batches | None) -> None:
    """A pair that can have no ``novelty`` still gets its fit, and the reason waits for that call."""
    try:
        pair.remember(sample, held_out.sample() if held_out and rows_in(sample) else None)
    except Exception as error:
        pair._usual = f"this pair has no novelty: {error}"


def _review(pair: Pair, row: Mapping[str, float], rates: list[str], sample: Inputs) -> None:
    if pair.max_rate is not None and len(rates) == 1:
        rate = row.get("rate_without_dropout", row.get("rate", row.get(f"rate_{rates[0]}", 0.0)))
        if pair.beta[rates[0]] > 0 and rate > 1.25 * pair.max_rate:
            warnings.warn(
                f"the rate ended at {rate:.3g} nats, over its budget of {pair.max_rate:g}; "
                "train for longer, or leave beta to its default",
                stacklevel=3,
            )
    if isinstance(pair, ReviewsFit):
        pair.review(row, *sample)
