"""The few numbers of the default GIB's decoder that are fitted to labels which it was not trained on.

Training labels are a poor judge of how far to propagate and how sure to be, since a node's own features help
to memorise its label.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_ib.graphs import reading
from pyro_ib.models.gib import GIBModel, Steps

TEMPERATURE_PRECISION = 0.1
"""That of the Gaussian prior on the log-temperatures. The shifts and the log-gain have a precision of 1."""
HELD_OUT_EVERY = 4
FEWEST_HELD_OUT = 5


def calibrate_decoder(model: GIBModel, graphs: Sequence[tuple[Steps, Tensor]]) -> None:
    """Fit the mixture of steps, the departure's gain and the temperatures, each under a prior around 0.

    Args:
        graphs: The steps of each validation graph, and its labels.
    """
    known = torch.cat([reading.has_target(y) for _, y in graphs])
    if not known.any():
        return
    y = torch.cat([y for _, y in graphs])[known]
    states = torch.cat([each.states for each, _ in graphs], 1)[:, known]
    steps = Steps(states, torch.cat([each.departure for each, _ in graphs])[known])

    no_gain = model.temperatures.new_zeros(())
    buffers = [
        model.propagation.shifts,
        model.temperatures,
        model.departure.log_gain if model.departure else no_gain,
    ]
    shifts, temperatures, log_gain = trial = [each.clone().requires_grad_() for each in buffers]

    def loss() -> Tensor:
        state = model.combined(steps, shifts, log_gain)
        log_likelihood = model.likelihood.log_prob(state, y, temperatures).sum()
        squares = (
            shifts.square().sum() + log_gain.square() + TEMPERATURE_PRECISION * temperatures.square().sum()
        )
        total = (squares / 2 - log_likelihood) / len(y)
        for each, gradient in zip(trial, torch.autograd.grad(total, trial), strict=True):
            each.grad = gradient
        return total.detach()

    torch.optim.LBFGS(trial, max_iter=12, line_search_fn="strong_wolfe").step(loss)
    if all(each.isfinite().all() for each in trial):
        for buffer, fitted in zip(buffers, trial, strict=True):
            buffer.copy_(fitted)


def with_validation_nodes(data: Any, y: Tensor | None) -> Any:
    """Return a copy of ``data`` that validates on a quarter of its training labels ``y``, or else ``None``.

    Every fourth node is taken, in the order of the targets. A class of under four nodes loses none.
    """
    if y is None:
        return None
    y = y.cpu()
    labelled = reading.has_target(y)
    nodes = labelled.nonzero()[:, 0]
    nodes = nodes[torch.randperm(len(nodes), device="cpu")]
    ordered, order = y[nodes].reshape(len(nodes), y[:1].numel())[:, 0].sort(stable=True)
    rank = torch.arange(len(nodes), device="cpu")
    if not y.is_floating_point():
        rank = rank - torch.searchsorted(ordered, ordered)
    held_out = torch.zeros_like(labelled)
    held_out[nodes[order][rank % HELD_OUT_EVERY == HELD_OUT_EVERY - 1]] = True
    if held_out.sum() < FEWEST_HELD_OUT:
        return None
    return copy.copy(data).update({"train_mask": labelled & ~held_out, "val_mask": held_out})
