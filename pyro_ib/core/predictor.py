"""A pair's prediction as a plain, differentiable ``nn.Module``."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical

from pyro_ib.core.draws import Draws
from pyro_ib.core.passes import Pass, Traceable, Variable
from pyro_ib.core.sites import base
from pyro_ib.utils.inputs import Inputs, rows_in
from pyro_ib.utils.modules import differentiable_rnns


class Predictor(nn.Module):
    """Averages a pair's predictive distribution over the same draws as ``predict``, and keeps the gradients.

    Args:
        complete: Checks the inputs of a call, and returns the arguments of the model and the guide.
    """

    def __init__(self, pair: Traceable, complete: Callable[[Inputs], Inputs], draws: int, seed: int) -> None:
        super().__init__()
        self.pair = pair
        self.complete = complete
        self.draws = draws
        self.seed = seed
        self.training = False

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the log-probabilities of the classes or labels, or the means of a numeric target."""
        arguments = self.complete(inputs)
        source = Draws(
            self.pair,
            arguments,
            self.draws,
            self.seed,
            batch_size=rows_in(arguments),
            shared=True,
            blind=True,
        )
        gradients = torch.is_grad_enabled()
        with self.pair.evaluating(self.seed, gradients=gradients), differentiable_rnns(self):
            passes = list(source)
            logs = [_log_probabilities(run) for run in passes]
            if all(logs):
                return torch.cat([each.values for each in logs if each]).logsumexp(0) - math.log(self.draws)
            return torch.cat([run.predicted().values for run in passes]).mean(0)


def _log_probabilities(run: Pass) -> Variable | None:
    site = run.require_target()
    distribution = base(site["fn"])
    if isinstance(distribution, Categorical):
        return run.variable("", site, distribution.logits, (*run.event_dims(site), "class"))
    if isinstance(distribution, Bernoulli):
        return run.variable("", site, nn.functional.logsigmoid(distribution.logits))
    return None
