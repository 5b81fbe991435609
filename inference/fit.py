"""``fit``: check the arguments, fill in the pair's defaults, and run."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.inference.batches import Batches, Loaded
from pyro_ib.inference.checkpoint import Checkpoint
from pyro_ib.inference.defaults import mode_for, objective_for, recipe_for, run_length
from pyro_ib.inference.distributed import ALONE, Processes
from pyro_ib.inference.elbo import Beta
from pyro_ib.inference.epochs import Run
from pyro_ib.inference.modes import in_bfloat16
from pyro_ib.inference.sources import batches_for
from pyro_ib.inference.trainer import Trainer, parameter_groups
from pyro_ib.utils import checks, screening
from pyro_ib.utils.buildable import describe
from pyro_ib.utils.inputs import Inputs, rows_in, spec_of
from pyro_ib.utils.rng import repeatable, seeded

CPU = torch.device("cpu")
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
    replay: bool | None = None,
    deterministic: bool = False,
    distributed: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callable[[dict[str, float]], Any] | None = None,
) -> pd.DataFrame:
    """Train ``pair`` in place under ``BetaELBO``, and leave it in evaluation mode.

    This is the loop that you would write around ``SVI.step``, with batches, a learning-rate schedule,
    validation and checkpoints. ``None`` means the default in ``pair.recipe``. Ctrl-C ends the run and keeps
    its best state.

    Args:
        pair: One of the library's methods, or your own ``Pair(model, guide)``.
        data: A tuple of arrays or of dicts of them, a ``DataLoader`` of such tuples, or a graph; nothing for
            a pair that takes no argument.
        beta: The weight of the rate: a number, a policy such as ``Anneal``, or a dict of them by rate.
            Policies are copied, not advanced.
        epochs: The length of the run, which schedules stretch to. Only validation ends it sooner.
        batch_size: The most rows in a batch, over all processes. For a graph, the seed nodes of a minibatch.
        validation: Data in the same form, or a share of the rows to hold out. The epoch that does
            best on it is kept.
        seed: Decides the order of rows, the noise, and the first weights of an untrained pair.
        device: ``"cpu"``, ``"cuda"`` or ``"auto"``; by default, where the pair is.
        compile: Whether to record the step as one graph and compile it. Your own modules must then do the
            same operations on every batch, and take their randomness from torch.
        progress: Whether to show a progress bar.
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
        replay: Whether to record the step and replay it without running Python, which is quicker. By default
            that is done only for a long run, on a table, of a pair that holds no code of yours. With ``True``
            your modules must do the same tensor operations at every step.
        deterministic: Whether to train with torch's deterministic algorithms. On a GPU, a seed repeats a
            fit exactly only with these, and they are slower.
        distributed: Whether the processes of ``torchrun``, or of a running process group, share this fit.
        checkpoint: A folder that gets the run's state after each epoch. The same call resumes from it.
        callback: Called with each epoch's row of the history. What it changes in the pair takes effect.

    Returns:
        A row for each epoch. Its ``attrs`` hold ``seed``, ``kept_epoch`` and ``stopped``.

    Raises:
        FloatingPointError: If the loss or a gradient is not finite. That step is never applied.

    Example:
        >>> import pyro_ib as ib
        >>> from sklearn.datasets import load_iris
        >>> pair = ib.VIB(in_features=4, num_classes=3)
        >>> history = ib.fit(pair, load_iris(return_X_y=True), beta=0.01, epochs=5, seed=0, progress=False)
        >>> list(history.columns)
        ['epoch', 'loss', 'distortion', 'rate', 'beta']
    """
    require_pair(pair)
    named = device is not None
    device = checks.device(device) if device is not None else pair.device
    folder = None if checkpoint is None else Path(checkpoint)
    processes, device = Processes.joined(device, named) if distributed else (ALONE, device)
    saved = processes.agreed(None if folder is None or processes.rank else Checkpoint.read(folder))
    recipe = recipe_for(
        pair, beta, batch_size=batch_size, learning_rate=learning_rate, particles=particles, average=average
    )
    stacks = any(isinstance(each, nn.Sequential) for each in getattr(pair.guide, "modules", list)())
    if bfloat16 and (pair.dtype != torch.float32 or not stacks):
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
    if isinstance(train, Loaded) and rows_in(sample):
        with screening.of_a_loader():
            pair.screened(sample, training=True)
    recipe, epochs = run_length(recipe, train, epochs, held_out is not None)
    if patience is None:
        patience = recipe.until_flat or max(10, math.ceil(recipe.patience * epochs))
    elif not recipe.monitor or (held_out is None and not recipe.until_flat):
        checks.unused("unless validation data chooses the epoch", patience=True)

    pair.to(device)
    pair.check_fit(recipe, *sample)
    elbo, portion = objective_for(pair, recipe, beta, train, held_out, sample, class_weight)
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
    if not pair.trained:
        with seeded(device, seed, 0), repeatable(deterministic):
            pair.redraw()
            pair.adapt(*sample)
    pair.trained = True
    pair.input_spec, train.processes = spec_of(sample), processes
    processes.copy_first(pair)

    mode = mode_for(pair, train, sample, steps, compile, replay)
    run = Run(Trainer(pair, elbo, portion, recipe, steps, groups, mode, processes), train, held_out, settings)
    if saved:
        run.resume(saved)
    try:
        precision = in_bfloat16(pair) if bfloat16 else nullcontext()
        with pair.running(), torch.enable_grad(), precision, repeatable(deterministic):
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
        with pair.evaluating():
            _review(pair, run.rows[kept - 1], elbo._local, held_out.sample() if held_out else sample)
    return history


def _remember(pair: Pair, sample: Inputs, held_out: Batches | None) -> None:
    if pair.can_remember(sample):
        pair.remember(sample, held_out.sample() if held_out else None)


def _review(pair: Pair, row: Mapping[str, float], rates: list[str], sample: Inputs) -> None:
    if pair.max_rate is not None and len(rates) == 1:
        rate = row.get("rate_without_dropout", row.get("rate", row.get(f"rate_{rates[0]}", 0.0)))
        if pair.beta[rates[0]] > 0 and rate > 1.25 * pair.max_rate:
            warnings.warn(
                f"the rate ended at {rate:.3g} nats, over its budget of {pair.max_rate:g}; "
                "train for longer, or leave beta to its default",
                stacklevel=3,
            )
    pair.review(row, *sample)
