r"""The bottleneck of a known table p(x, y), by the iteration of Tishby, Pereira and Bialek (1999).

It minimises :math:`\beta I(X;T) - I(T;Y)` by repeating

.. math:: q(t \mid x) \propto p(t) \exp(-KL(p(y \mid x) \| p(y \mid t)) / \beta), \qquad
          p(t, y) = \sum_x p(x, y) q(t \mid x).

A run's state is log p(t, y). Many runs, each with its own β, advance as one array. The plain iteration
crawls near a critical β, so steps are extrapolated (Varadhan and Roland, 2008) wherever that helps.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import rel_entr

from pyro_ib import checks
from pyro_ib.information.tables import normalised

MOST_ENTRIES = 250_000
"""The limit on the size of an encoder, values of x times clusters."""
BLOCK, TINY = 1 << 20, 1e-250


@dataclass(frozen=True)
class Solution:
    """The best encoder found. For several β, every field has a leading axis over them."""

    beta: Any
    rate: Any
    """I(X;T) of this encoder, exactly, in nats."""
    relevance: Any
    """I(T;Y), likewise."""
    encoder: np.ndarray
    """q(t | x), [values of x, clusters]."""

    @property
    def objective(self) -> Any:
        """β · rate − relevance."""
        return self.beta * self.rate - self.relevance


def cluster_count(values: int, clusters: int | None) -> int:
    """Return the number of clusters, by default one for each value of x, if it is within the limit."""
    clusters = values if clusters is None else checks.count("clusters", clusters)
    if values * clusters > MOST_ENTRIES:
        raise ValueError(
            f"{values:,} values of x times {clusters:,} clusters is over the limit of {MOST_ENTRIES:,}; "
            "give fewer clusters, or put x into bins"
        )
    return clusters


def discrete_ib(
    joint: Any, beta: Any, clusters: int | None = None, *, restarts: int = 4, seed: int = 0
) -> Solution:
    """Minimise β I(X;T) − I(T;Y) for a table [X, Y] of probabilities or counts.

    The problem is not convex. The result is the best of several starts, and may be a local optimum.

    Args:
        beta: A number, or a sequence to solve together. It is the reciprocal of Tishby's β.
        clusters: The values that T may take; by default as many as X has.
        restarts: The random starts for each β, beside an annealed one and one with x's own clusters.
    """
    table = normalised(joint, "joint", axes=2)
    given = checks.tensor("beta", beta).cpu().double().numpy()
    if given.ndim > 1 or not given.size:
        raise ValueError(f"beta must be a number or a sequence of numbers, not shape {list(given.shape)}")
    betas = np.array([checks.number("beta", float(each)) for each in given.ravel()])
    problem = _Problem(table, cluster_count(len(table), clusters))
    rng = np.random.default_rng(checks.count("seed", seed, least=0))
    tempered, restarts = betas.clip(1e-9, 1), checks.count("restarts", restarts, least=0)

    starts = np.concatenate([problem.annealed(tempered, rng), problem.seeded(len(betas), restarts, rng)])
    found = problem.settled(starts, np.tile(tempered, restarts + 2), 1e-7, 100)
    # The objective is linear in β, so every run's result is a candidate at every β.
    _, rate, relevance = problem.measured(found, np.tile(tempered, restarts + 2), keep=False)
    best = found[(tempered[:, None] * rate - relevance).argmin(1)]
    encoder, rate, relevance = problem.measured(problem.settled(best, tempered, 1e-14, 500), tempered)
    trivial = betas * rate - relevance > -1e-14
    encoder[trivial], rate[trivial], relevance[trivial] = np.eye(1, problem.clusters), 0, 0
    if given.ndim:
        return Solution(betas, rate, relevance, encoder)
    return Solution(betas.item(), rate.item(), relevance.item(), encoder[0])


class _Problem:
    """States are [runs, clusters, values of y], and encoders [runs, clusters, values of x]."""

    def __init__(self, joint: np.ndarray, clusters: int) -> None:
        self.joint, self.clusters = joint[:, joint.any(0)], clusters
        self.px = self.joint.sum(1)
        self.conditional = (self.joint / self.px.clip(TINY)[:, None]).T

    def step(self, state: np.ndarray, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the next state, the free energy of this one, which never rises, and its encoder."""
        log_t = np.log(np.exp(state).sum(-1, keepdims=True))
        scores = ((state - log_t) / beta[:, None, None]) @ self.conditional + log_t
        top = scores.max(1, keepdims=True)
        encoder = np.exp(np.maximum(scores - top, -500))
        total = encoder.sum(1, keepdims=True)
        encoder /= total
        return self._state(encoder), -beta * ((top + np.log(total))[:, 0] @ self.px), encoder

    def annealed(self, betas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Lower β from 1, with a small push at each stage so that clusters can split."""
        state = np.tile(np.log(self.joint.sum(0) / self.clusters), (len(betas), self.clusters, 1))
        for share in np.linspace(0.125, 1, 8):
            state = self.settled(_shifted(state + 0.1 * rng.normal(size=state.shape)), betas**share, 1e-5, 2)
        return state

    def seeded(self, count: int, restarts: int, rng: np.random.Generator) -> np.ndarray:
        """Give clusters the labels of single values of x: all of them in turn first, then drawn ones."""
        present = np.flatnonzero(self.px)
        chosen = rng.choice(len(self.px), (count * (restarts + 1), self.clusters), p=self.px)
        chosen[:count] = np.resize(present[np.argsort(-self.px[present])], self.clusters)
        state = np.log(0.999 * self.conditional.T[chosen] + 0.001 * self.joint.sum(0))
        state[:count] += np.log(self.px[chosen[:count], None])
        state[count:] += rng.normal(size=(count * restarts, self.clusters, 1))
        return _shifted(state)

    def settled(self, states: np.ndarray, betas: np.ndarray, tolerance: float, cycles: int) -> np.ndarray:
        """Advance each run until a cycle gains less than ``tolerance`` nats."""
        states, energies = states.copy(), np.full(len(states), np.inf)
        reach = np.full(len(states), 4.0)
        for going in self._blocks(len(states)):
            for _ in range(cycles):
                states[going], energy, reach[going] = self._cycle(states[going], betas[going], reach[going])
                gain, energies[going] = energies[going] - energy, energy
                if not len(going := going[gain > tolerance]):
                    break
        return states

    def measured(self, states: np.ndarray, betas: np.ndarray, keep: bool = True) -> list[np.ndarray]:
        """Return each run's encoder as [values of x, clusters] if they are to be kept, rate and relevance."""
        parts = []
        for runs in self._blocks(len(states)):
            encoder = self.step(states[runs], betas[runs])[2]
            pair = encoder @ self.joint
            pt = pair.sum(-1, keepdims=True)
            rate = rel_entr(encoder * self.px, pt * self.px).sum((1, 2))
            relevance = rel_entr(pair, pt * self.joint.sum(0)).sum((1, 2))
            parts.append((encoder.swapaxes(1, 2) if keep else rate, rate, relevance))
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def _cycle(self, state: np.ndarray, beta: np.ndarray, reach: np.ndarray) -> tuple[np.ndarray, ...]:
        first = self.step(state, beta)[0]
        second, plain_energy, _ = self.step(first, beta)
        move, bend, weight = first - state, second - 2 * first + state, np.exp(second)
        ratio = (weight * move**2).sum((1, 2)) / (weight * bend**2).sum((1, 2)).clip(TINY)
        length = np.sqrt(ratio).clip(1, reach)[:, None, None]
        leapt, energy, _ = self.step(_shifted(state + 2 * length * move + length**2 * bend), beta)
        better = energy <= plain_energy
        reach = np.where(better, 2 * reach, length[:, 0, 0] / 2).clip(2, 1e6)
        return np.where(better[:, None, None], leapt, second), np.minimum(energy, plain_energy), reach

    def _state(self, encoder: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(encoder @ self.joint, TINY))

    def _blocks(self, runs: int) -> list[np.ndarray]:
        size = max(1, BLOCK // (len(self.px) * self.clusters))
        return np.split(np.arange(runs), range(size, runs, size))


def _shifted(state: np.ndarray) -> np.ndarray:
    """Make each run's table sum to 1."""
    state = np.maximum(state - state.max((1, 2), keepdims=True), -500)
    return state - np.log(np.exp(state).sum((1, 2), keepdims=True))
