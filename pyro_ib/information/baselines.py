"""What chance scores: a target's own likelihood, fitted without the input."""

import inspect

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Normal, Poisson, transform_to
from torch.distributions.constraints import is_dependent


def constant_log_likelihood(distribution: Distribution, y: Tensor, known: Tensor) -> Tensor | None:
    """Return each item's log-likelihood under the best distribution of this family that all items share.

    Args:
        distribution: That of the targets' entries, for any items. It gives the family, and a start.
        y: The targets, [items, ...]. Unknown entries hold any valid value.
        known: Which entries count, in the same shape.

    Returns:
        A tensor of shape [items], or ``None`` for a family that its named parameters cannot rebuild.
    """
    if distribution.event_shape:
        known = known.flatten(-len(distribution.event_shape)).all(-1)
    if isinstance(distribution, Categorical | Bernoulli | Normal | Poisson):
        entries = _in_closed_form(distribution, y, known)
    elif start := _parameters(distribution, known.shape[1:]):
        entries = _by_gradient(type(distribution), start, y, known)
    else:
        return None
    return entries.where(known, 0).reshape(len(y), -1).sum(1).double()


def _in_closed_form(distribution: Distribution, y: Tensor, known: Tensor) -> Tensor:
    def mean(values: Tensor) -> Tensor:
        return values.double().where(known, 0).sum(0) / known.sum(0).clamp(min=1)

    if isinstance(distribution, Categorical):
        classes = y.long().where(known, 0)
        counts = torch.zeros(int(classes.max()) + 1, *y.shape[1:], dtype=torch.float64, device="cpu")
        return (counts.scatter_add(0, classes, known.double()).gather(0, classes) / known.sum(0)).log()
    y = y.double()
    if isinstance(distribution, Bernoulli):
        return torch.xlogy(y, mean(y)) + torch.xlogy(1 - y, 1 - mean(y))
    if isinstance(distribution, Poisson):
        return Poisson(mean(y), validate_args=False).log_prob(y)
    # A column that never varies would have an infinite density, so the fit's own scale is the floor there.
    spread = mean((y - mean(y)) ** 2).sqrt()
    return Normal(mean(y), spread.where(spread > 0, distribution.stddev.min().item()), False).log_prob(y)


def _parameters(distribution: Distribution, entries: torch.Size) -> dict[str, Tensor]:
    """Return the first item's parameters by name, or nothing if they are not all continuous arguments."""
    arguments = inspect.signature(type(distribution)).parameters
    constraints = {name: each for name, each in distribution.arg_constraints.items() if name in arguments}
    required = {name for name, each in arguments.items() if each.default is each.empty}
    # These are other ways to write one parameter.
    for name, others in {
        "logits": ["probs"],
        "scale_tril": ["covariance_matrix", "precision_matrix"],
    }.items():
        for other in others if name in constraints else ():
            constraints.pop(other, None)
    if not required <= constraints.keys():
        return {}
    if any(is_dependent(each) or each.is_discrete for each in constraints.values()):
        return {}
    items_end = len(distribution.batch_shape) - len(entries)
    if distribution.batch_shape[items_end:] != entries:
        return {}
    return {
        name: getattr(distribution, name)[(0,) * items_end].detach().cpu().double() for name in constraints
    }


def _by_gradient(family: type[Distribution], start: dict[str, Tensor], y: Tensor, known: Tensor) -> Tensor:
    constraints = family(**start).arg_constraints  # type: ignore[arg-type]
    transforms = {name: transform_to(constraints[name]) for name in start}
    free = {name: transforms[name].inv(value).clone().requires_grad_() for name, value in start.items()}
    search = torch.optim.LBFGS(list(free.values()), max_iter=200, line_search_fn="strong_wolfe")

    def log_likelihood() -> Tensor:
        parameters = {name: transforms[name](value) for name, value in free.items()}
        return family(**parameters, validate_args=False).log_prob(y.double())

    def loss() -> Tensor:
        search.zero_grad()
        value = -log_likelihood().where(known, 0).sum() / len(y)
        value.backward()
        return value

    with torch.enable_grad():
        search.step(loss)
    return log_likelihood().detach()
