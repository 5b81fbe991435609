"""``fit``: settle the settings, make the batches and the objective, and run the trainer."""

import copy
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from numpy.typing import ArrayLike

from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.core.recipe import Recipe
from pyro_ib.inference import learning_rates, modes, settings
from pyro_ib.inference.beta import Beta
from pyro_ib.inference.checkpoint import Checkpoint
from pyro_ib.inference.distributed import ALONE, Processes
from pyro_ib.inference.history import Row
from pyro_ib.inference.objective import Objective, require_labels, warn_of_unused_beta
from pyro_ib.inference.replay import chosen_mode
from pyro_ib.inference.sources import Given, TrainingData, training_data
from pyro_ib.inference.trainer import Trainer
from pyro_ib.inference.weighting import ClassWeight
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import spec_of
from pyro_ib.utils.rng import repeatable, seeded

CPU = torch.device("cpu")
TRIAL_STEPS = 20
"""A run of fewer steps is a trial, which is neither rehearsed nor judged."""
OVER_BUDGET = 1.25
"""A rate is reported if it ends at more than this many times its budget."""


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
    groups: ArrayLike | None = None,
    ordered: bool | None = None,
    learning_rate: float | None = None,
    encoder_learning_rate: float | None = None,
    sample_weight: ArrayLike | None = None,
    validation_weight: ArrayLike | None = None,
    class_weight: ClassWeight | None = None,
    particles: int | None = None,
    patience: int | None = None,
    average: float | None = None,
    fanout: Sequence[int | None] | None = None,
    bfloat16: bool = False,
    replay: bool | None = None,
    deterministic: bool = False,
    distributed: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callable[[Row], object] | None = None,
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
        groups: A label for each row, such as its patient. A share that is held out takes whole groups.
        ordered: Whether the rows are in time order, so that a share is held out from the end, after a gap.
            By default they count as ordered if they depend on their neighbours.
        learning_rate: Adam's peak rate.
        encoder_learning_rate: That of your own encoder, or else of the whole guide. If neither rate is
            given, a pretrained encoder gets one that is small enough to keep what it has learnt.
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
        A row for each epoch. Its ``attrs`` hold ``seed``, ``kept_epoch`` and ``stopped``, and ``split`` if a
        share was held out.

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
    arguments = dict(locals())
    require_pair(pair)
    place = pair.device if device is None else checks.device(device)
    processes, place = Processes.joined(place, device is not None) if distributed else (ALONE, place)
    folder = None if checkpoint is None else Path(checkpoint)
    saved = _saved_run(folder, processes)
    seed = _seed(seed, saved, processes)
    if bfloat16 and (pair.dtype != torch.float32 or not modes.stacks_in(pair.guide)):
        raise ValueError(
            "bfloat16 needs a float32 pair whose encoder has an nn.Sequential; graph layers have none"
        )
    recipe = settings.recipe_for(
        pair, beta, batch_size=batch_size, learning_rate=learning_rate, particles=particles, average=average
    )

    # The data. A run that began with no validation rows goes on with none.
    may_hold_out = epochs is None and (saved is None or saved.settings["validation"] is not None)
    given = Given(
        data,
        validation,
        default_share=recipe.validation if may_hold_out else None,
        groups=groups,
        ordered=ordered,
        sample_weight=sample_weight,
        validation_weight=validation_weight,
        batch_size=batch_size,
        fanout=fanout,
    )
    with seeded(CPU, seed):
        rows = training_data(pair, given, place)
    plan = settings.plan_for(recipe, rows, epochs, patience, seed)

    # The objective, and the parameters that it trains.
    pair.to(place)
    pair.check_fit(plan.recipe, *rows.sample)
    require_labels(pair, rows.train, "training")
    if rows.validation is not None:
        require_labels(pair, rows.validation, "validation")
    objective = Objective(pair, plan.recipe, rows.train, rows.sample, class_weight, processes)
    warn_of_unused_beta(objective.elbo, beta)
    for policy in objective.elbo.policies.values():
        policy.plan(plan.steps)
    encoder_rate = fine_tuning = None
    if encoder_learning_rate is not None:
        encoder_rate = learning_rates.given_rate(pair, encoder_learning_rate)
    elif learning_rate is None:
        encoder_rate = fine_tuning = _fine_tuning(pair, plan.recipe, saved)
    parameter_groups = learning_rates.parameter_groups(pair, rows.sample, plan.recipe, encoder_rate)

    # What a checkpoint, and every other process, must agree with.
    described = settings.described(objective, plan, rows)
    described |= {
        "encoder_learning_rate": encoder_learning_rate,
        "fine_tuning": fine_tuning,
        "bfloat16": bfloat16,
    }
    if folder is not None or processes.size > 1:
        described |= rows.identity()
    processes.require_same(described)
    if folder is not None:
        described |= rows.contents()
        if saved:
            saved.require(described, folder)
        if processes.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)

    # Nothing can be refused from here on, so the pair may change.
    if not pair.trained:
        rehearses = rows.validation is None and not saved and plan.steps >= TRIAL_STEPS
        rehearsed = _rehearsed(pair, data, arguments | {"seed": seed}) if rehearses else None
        with seeded(place, seed, 0), repeatable(deterministic):
            pair.redraw()
            pair.adapt(*rows.sample)
        if rehearsed is not None:
            pair.carry_over(rehearsed)
    pair.trained = True
    pair.fitted_rows = pair.fitted_rows.including(rows.all_in_memory)
    pair.input_spec = spec_of(rows.sample)
    rows.train.processes = processes
    processes.copy_first(pair)

    mode = chosen_mode(pair, rows.sample, rows.keeps_shape, plan.steps, compile, replay)
    trainer = Trainer(objective, rows, plan, parameter_groups, mode)
    if saved:
        trainer.state.restore(saved)
    precision = modes.in_bfloat16(pair.guide) if bfloat16 else nullcontext()
    try:
        with suppress(KeyboardInterrupt), precision, repeatable(deterministic):
            for row in trainer.epochs(progress and processes.rank == 0):
                if folder is not None and processes.rank == 0:
                    trainer.state.to_checkpoint(described).write(folder)
                if callback is not None:
                    callback(dict(row))
                    trainer.take_up_pair()
    finally:
        kept_epoch = trainer.finish()
    return _concluded(trainer, rows, kept_epoch)


def _saved_run(folder: Path | None, processes: Processes) -> Checkpoint | None:
    """Return the checkpoint to resume from. The first process alone reads it."""
    if folder is None:
        return None
    saved = processes.agreed(Checkpoint.read(folder) if processes.rank == 0 else None)
    if saved:
        saved.require_resumable(folder)
    return saved


def _seed(given: int | None, saved: Checkpoint | None, processes: Processes) -> int:
    if given is not None:
        return checks.count("seed", given, least=0)
    if saved:
        return saved.settings["seed"]
    return processes.agreed(int(torch.randint(2**31, (), device="cpu")))


def _fine_tuning(pair: Pair, recipe: Recipe, saved: Checkpoint | None) -> learning_rates.EncoderRate | None:
    """The weights that decide this move, so a resumed run keeps what it began with."""
    if saved is None:
        return learning_rates.fine_tuning_rate(pair, recipe)
    stored = saved.settings["fine_tuning"]
    return None if stored is None else learning_rates.EncoderRate(*stored)


def _rehearsed(pair: Pair, data: Any, arguments: dict[str, Any]) -> Pair | None:
    """Fit a copy, with the same arguments, to the data that the pair holds some labels out of."""
    with seeded(CPU, arguments["seed"]):
        held_out = pair.rehearsal(data)
    if held_out is None:
        return None
    twin = copy.deepcopy(pair)
    arguments = arguments | {
        "pair": twin,
        "data": held_out,
        "checkpoint": None,
        "callback": None,
        "progress": False,
    }
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The fit itself gives them.
        history = fit(**arguments)
    if history.attrs["stopped"] == "interrupted":
        raise KeyboardInterrupt
    return twin


def _concluded(trainer: Trainer, rows: TrainingData, kept_epoch: int) -> pd.DataFrame:
    """Prepare ``novelty``, warn of what went wrong, and return the history."""
    pair, state = trainer.pair, trainer.state
    if rows.validation is None:
        with pair.evaluating():
            pair.finish(*rows.sample)
    if pair.can_remember(rows.sample):
        pair.remember(rows.sample, rows.validation_sample)
    history = pd.DataFrame(state.history)
    history.attrs.update(
        seed=trainer.plan.seed, kept_epoch=kept_epoch, stopped=trainer.stopped() or "interrupted"
    )
    if rows.split is not None:
        history.attrs["split"] = rows.split.reason

    if not trainer.stopped():
        held = f"the best state, of epoch {kept_epoch}" if state.best else "its latest weights"
        warnings.warn(f"fit was interrupted after {len(history)} epochs; the pair holds {held}", stacklevel=3)
    elif state.step >= TRIAL_STEPS:
        kept = state.history[kept_epoch - 1]
        _review_budget(pair, kept, trainer.objective.elbo.row_rates)
        with pair.evaluating():
            pair.review(kept, *rows.judged_sample)
    return history


def _review_budget(pair: Pair, row: Row, rates: list[str]) -> None:
    if pair.max_rate is None or len(rates) != 1:
        return
    (name,) = rates
    rate = next(row[column] for column in ("rate_without_dropout", "rate", f"rate_{name}") if column in row)
    if pair.beta[name] > 0 and rate > OVER_BUDGET * pair.max_rate:
        warnings.warn(
            f"the rate ended at {rate:.3g} nats, over its budget of {pair.max_rate:g}; "
            "train for longer, or leave beta to its default",
            stacklevel=4,
        )
