"""``fit``: check the arguments, fill in the method's defaults, and run."""

import copy
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyro
import torch
from torch import nn

from pyro_ib import checks
from pyro_ib.buildable import describe
from pyro_ib.inference.batches import Batches, InMemory, Loaded, Sampled, has_rows, select
from pyro_ib.inference.checkpoint import Checkpoint
from pyro_ib.inference.elbo import Beta, BetaELBO
from pyro_ib.inference.run import Run
from pyro_ib.inference.sources import batches_for
from pyro_ib.inference.steps import WORTH_RECORDING, Mode, in_bfloat16, replayable
from pyro_ib.inference.team import ALONE, Team
from pyro_ib.inference.trainer import Trainer
from pyro_ib.pair import Inputs, Pair, Recipe, require_pair
from pyro_ib.rng import seeded

CPU = torch.device("cpu")
SAMPLED_STEPS = 500
"""The most steps that a graph's minibatches get by default, in at least three epochs."""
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

    ``None`` means the method's default. Ctrl-C ends the run and keeps its best state.

    Args:
        data: A tuple of arrays, a ``DataLoader`` of such tuples, or a graph; nothing for ``DiscreteIB``.
        beta: A number, a policy, or a dict of them by rate. Policies are copied, not advanced.
        epochs: The length of the run, which schedules stretch to. Only validation ends it sooner.
        batch_size: The most rows in a batch, over all processes. For a graph, the seed nodes of a minibatch.
        validation: Data in the same form, or a share of the rows to hold out. The epoch that does
            best on it is kept.
        seed: Decides the order of rows, the noise, and the first weights of an untrained pair.
        device: ``"cpu"``, ``"cuda"`` or ``"auto"``; by default, where the pair is.
        compile: Whether to record the step as one graph and compile it. Your own modules must then do the
            same operations on every batch, and take their randomness from torch.
        particles: Draws of the code for each row in each step.
        patience: The epochs without a better validation figure after which the run stops.
        average: The share of the run that the moving average of the weights remembers; 0 for none.
        fanout: A seed keeps all its neighbours. This is how many each of those keeps, and so on outwards.
        bfloat16: Whether the encoder's dense and convolutional layers train in bfloat16.
        distributed: Whether the processes of ``torchrun``, or of a running process group, share this fit.
        checkpoint: A folder that gets the run's state after each epoch. The same call resumes from it.
        callback: Called with each epoch's row of the history.

    Returns:
        A row for each epoch. Its ``attrs`` hold ``seed``, ``kept_epoch`` and ``stopped``.

    Raises:
        FloatingPointError: If the loss or a gradient is not finite. That step is never applied.
    """
    require_pair(pair)
    recipe = _recipe(pair, beta, batch_size, learning_rate, particles, average)
    device = pair._device if device is None else checks.device(device)
    folder = None if checkpoint is None else Path(checkpoint)
    team, device = Team.joined(device) if distributed else (ALONE, device)
    saved = team.agreed(None if folder is None or team.rank else Checkpoint.read(folder))
    if bfloat16 and (
        pair._dtype != torch.float32 or not any(isinstance(m, nn.Sequential) for m in pair.guide.modules())
    ):
        raise ValueError(
            "bfloat16 needs a float32 pair whose encoder has an nn.Sequential; graph layers have none"
        )
    if seed is None:
        seed = saved.settings["seed"] if saved else team.agreed(int(torch.randint(2**31, ())))
    seed = checks.count("seed", seed, least=0)

    with seeded(CPU, seed):
        train, held_out = batches_for(pair, data, validation, recipe, batch_size, fanout, device)
        sample = train.sample()
    if isinstance(train, Loaded) and not pair._labelled(*sample):
        raise ValueError("the DataLoader's first batches have no labels; yield (x, y), in shuffled order")
    train.team = team
    if isinstance(train, Sampled):
        steps = min(recipe.epochs[1], SAMPLED_STEPS)
        recipe = replace(
            recipe,
            steps=steps,
            epochs=(3, steps),
            until_flat=None,
            validate_every=math.ceil(recipe.validate_every / len(train)),
        )
    if epochs is not None or held_out is not None:
        recipe = replace(recipe, until_flat=None)
    if epochs is None:
        epochs = min(max(math.ceil(recipe.steps / len(train)), recipe.epochs[0]), recipe.epochs[1])
    epochs = checks.count("epochs", epochs)
    if patience is None:
        patience = recipe.until_flat or max(10, math.ceil(recipe.patience * epochs))

    pair.to(device)
    elbo = BetaELBO(copy.deepcopy(recipe.beta), recipe.particles, max_plate_nesting=pair._plate_nesting)
    with pair._evaluating():  # A trial run names the rates, and fails before anything is changed.
        few = select(sample, torch.arange(min(2, len(sample[0])))) if has_rows(sample) else sample
        elbo.terms(pair.model, pair.guide, *pair._training_inputs(*few))
    for policy in elbo._policies.values():
        policy._plan(epochs * len(train))
    settings = {
        **asdict(replace(recipe, beta=None)),
        "beta": {name: describe(policy) for name, policy in elbo._policies.items()},
        "model": [describe(pair), [[*p.shape, str(p.dtype), p.requires_grad] for p in pair.parameters()]],
        "epochs": epochs,
        "patience": checks.count("patience", patience),
        "seed": seed,
    }
    if folder is not None or team.size > 1:
        settings |= {"data": train.identity(), "validation": held_out and held_out.identity()}
    team.require_same(settings)
    if saved and folder:
        saved.require(settings, folder)
    if team.rank:
        folder, progress = None, False
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    if pair._untouched():
        with seeded(device, seed, 0):
            pair._redraw()
            pair._adapt(*sample)
    team.copy_first(pair)

    steps = epochs * len(train)
    mode = _mode(pair, train, sample, steps, compile)
    run = Run(
        Trainer(pair, elbo, recipe, steps, pair._labelled(*sample), mode, team), train, held_out, settings
    )
    if saved:
        run.resume(saved)
    try:
        with (
            pyro.validation_enabled(False),
            torch.enable_grad(),
            in_bfloat16(pair) if bfloat16 else nullcontext(),
        ):
            run.go(progress, folder, callback)
    except KeyboardInterrupt:
        pass
    finally:
        kept = run.keep_best()
    history = pd.DataFrame(run.rows)
    history.attrs.update(seed=seed, kept_epoch=kept, stopped=run.finished() or "interrupted")
    if not run.finished():
        which = f"the best state, of epoch {kept}" if run.best else "its latest weights"
        warnings.warn(
            f"fit was interrupted after {len(history)} epochs; the pair holds {which}", stacklevel=2
        )
    elif run.trainer.step >= REVIEW_AFTER:
        pair._review(run.rows[kept - 1])
    return history


def _mode(pair: Pair, train: Batches, sample: Inputs, steps: int, compile: bool) -> Mode:
    if compile and (isinstance(train, InMemory) or has_rows(sample)):
        return "compiled"
    if compile:
        warnings.warn("minibatches of graphs differ in shape, so they are not compiled", stacklevel=3)
    return "replayed" if steps >= WORTH_RECORDING and replayable(pair, sample) else "plain"


def _recipe(
    pair: Pair,
    beta: Beta | None,
    batch_size: int | None,
    learning_rate: float | None,
    particles: int | None,
    average: float | None,
) -> Recipe:
    recipe = pair._recipe()
    if isinstance(beta, Mapping) and isinstance(recipe.beta, Mapping):
        beta = {**recipe.beta, **beta}
    if beta is not None:
        recipe = replace(recipe, beta=beta)
    if batch_size is not None:
        recipe = replace(recipe, batch_size=checks.count("batch_size", batch_size))
    if learning_rate is not None:
        recipe = replace(recipe, learning_rate=checks.number("learning_rate", learning_rate, positive=True))
    if particles is not None:
        recipe = replace(recipe, particles=checks.count("particles", particles))
    if average is not None:
        recipe = replace(recipe, average=checks.number("average", average, below=1))
    return recipe
