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
from numpy.typing import ArrayLike

from pyro_ib.information.tables import normalised
from pyro_ib.utils import checks

MOST_ENTRIES = 250_000
"""The limit on the size of an encoder, values of x times clusters."""
BLOCK = 1 << 17
"""The entries of the encoders that advance together, so that they stay in the cache."""
TINY = 1e-250
SEARCHED, ON_A_CURVE, ALONE = 1e-7, 1e-8, 1e-14
"""The gain in nats at which a start is left, and the best one: among many values of β, or among a few.

The last digits take most of a curve's time. Without them its objective is within 1e-5 nats.
"""
FEW = 8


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
    joint: ArrayLike, beta: Any, clusters: int | None = None, *, restarts: int = 4, seed: int = 0
) -> Solution:
    """Solve the information bottleneck of a known table p(x, y), with no network and no sampling.

    It finds the random map from x to clusters t that minimises β I(X;T) − I(T;Y). The problem is not convex:
    the result is the best of several starts, and may be a local optimum.

    Args:
        joint: Probabilities or counts, [values of x, values of y].
        beta: A number, or a sequence to solve together. It is the reciprocal of Tishby's β. More than
            eight are solved less finely: to 1e-5 nats of the objective, and about 0.005 of the rate.
        clusters: The values that T may take; by default as many as X has.
        restarts: The random starts for a β, beside an annealed one and one with x's own clusters.
        seed: Decides those starts.

    Returns:
        The ``encoder`` q(t | x), with its ``rate`` and ``relevance`` in nats.

    Example:
        >>> import pyro_ib as ib
        >>> found = ib.discrete_ib([[9, 1], [1, 9]], beta=0.3)  # A fair bit, flipped one time in ten
        >>> round(found.rate, 3), round(found.relevance, 3)
        (0.672, 0.363)
    """
    table = normalised(joint, "joint", axes=2)
    given = checks.tensor("beta", beta).cpu().double().numpy()
    if given.ndim > 1 or not given.size:
        raise ValueError(f"beta must be a number or a sequence of numbers, not shape {list(given.shape)}")
    betas = np.array([checks.number("beta", float(each)) for each in given.ravel()])
    problem = _Problem(table, cluster_count(len(table), clusters))
    rng = np.random.default_rng(checks.count("seed", seed, least=0))
    found = problem.solved(betas.clip(1e-9, 1), checks.count("restarts", restarts, least=0), rng)

    encoder, rate, relevance = found.encoder, found.rate, found.relevance
    trivial = betas * rate - relevance > -1e-14
    encoder[trivial], rate[trivial], relevance[trivial] = np.eye(1, problem.clusters), 0, 0
    if given.ndim:
        return Solution(betas, rate, relevance, encoder)
    return Solution(betas.item(), rate.item(), relevance.item(), encoder[0])


class _Problem:
    """States are [clusters, runs, values of y], and encoders [clusters, runs, values of x].

    So a step is two products of matrices, and its sums over clusters run along whole rows.
    """

    def __init__(self, joint: np.ndarray, clusters: int) -> None:
        self.joint = joint[:, joint.any(0)]
        self.clusters = clusters
        self.px = self.joint.sum(1)
        self.py = self.joint.sum(0)
        self.ones = np.ones(len(self.py))
        # A value of x that never occurs tells nothing of y.
        seen = self.px[:, None] > 0
        self.conditional = np.where(seen, self.joint / self.px.clip(TINY)[:, None], self.py).T.copy()

    def solved(self, betas: np.ndarray, restarts: int, rng: np.random.Generator) -> Solution:
        """Return the best encoder at each β.

        Where each value of x can start in a cluster of its own, that start is seldom beaten. The others are
        then tried at a few β first, and at the rest only if they win there.
        """
        order, count = np.argsort(betas), len(betas)
        sampled = count > FEW and self.clusters >= np.count_nonzero(self.px)
        tried = order[[count // 4, 3 * count // 4]] if sampled else order

        starts, start_betas = self._other_starts(betas[tried], restarts, rng)
        ends = self.settled(
            np.concatenate([self.own(count), starts], 1), np.r_[betas, start_betas], SEARCHED, 100
        )
        rate, relevance = self.information(ends, np.r_[betas, start_betas])
        objectives = start_betas[:, None] * rate - relevance
        own_was_beaten = (objectives.min(1) < objectives[:, :count].min(1) - 100 * SEARCHED).any()
        if sampled and own_was_beaten:
            starts, start_betas = self._other_starts(betas[np.setdiff1d(order, tried)], restarts, rng)
            more = self.settled(starts, start_betas, SEARCHED, 100)
            more_rate, more_relevance = self.information(more, start_betas)
            ends = np.concatenate([ends, more], 1)
            rate, relevance = np.r_[rate, more_rate], np.r_[relevance, more_relevance]

        # The objective is linear in β, so every run's result is a candidate at every β.
        best = ends[:, (betas[:, None] * rate - relevance).argmin(1)]
        best = self.settled(best, betas, ON_A_CURVE if count > FEW else ALONE, 500)
        rate, relevance = self.information(best, betas)
        _, _, encoder = self.step(best, betas)
        return Solution(betas, rate, relevance, np.moveaxis(encoder, 0, 2).copy())

    def _other_starts(
        self, betas: np.ndarray, restarts: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return an annealed start and some random ones for each β, and the β of each."""
        starts = [self.annealed(betas, rng), self.drawn(len(betas) * restarts, rng)]
        return np.concatenate(starts, 1), np.tile(betas, restarts + 1)

    def step(self, state: np.ndarray, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the next p(t, y), the free energy of this state, which never rises, and its encoder."""
        log_t = np.log(_times(np.exp(state), self.ones))[..., None]
        encoder = _times((state - log_t) / beta[:, None] + log_t, self.conditional)
        top = np.maximum.reduce(encoder)
        encoder -= top
        np.exp(_floored(encoder), out=encoder)
        normaliser = 1 / np.add.reduce(encoder)
        encoder *= normaliser
        energy = beta * ((np.log(normaliser) - top) @ self.px)
        return _times(encoder, self.joint) + TINY, energy, encoder

    def own(self, runs: int) -> np.ndarray:
        """Give clusters the labels of single values of x, the commonest first."""
        present = np.flatnonzero(self.px)
        chosen = np.resize(present[np.argsort(-self.px[present])], self.clusters)[:, None]
        return _shifted(self._labels(chosen) + np.log(self.px[chosen, None])).repeat(runs, 1)

    def drawn(self, runs: int, rng: np.random.Generator) -> np.ndarray:
        """Give clusters the labels of drawn values of x, and random sizes."""
        chosen = rng.choice(len(self.px), (self.clusters, runs), p=self.px)
        return _shifted(self._labels(chosen) + rng.normal(size=(self.clusters, runs, 1)))

    def annealed(self, betas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Lower β from 1, with a small push at each stage so that clusters can split."""
        state = np.tile(np.log(self.py / self.clusters), (self.clusters, len(betas), 1))
        for share in np.linspace(0.125, 1, 8):
            state = self.settled(_shifted(state + 0.1 * rng.normal(size=state.shape)), betas**share, 1e-5, 2)
        return state

    def settled(self, states: np.ndarray, betas: np.ndarray, tolerance: float, cycles: int) -> np.ndarray:
        """Advance each run until a cycle gains less than ``tolerance`` nats."""
        states = states.copy()
        for going in self._blocks(len(betas)):
            state, beta = states.take(going, 1), betas[going]
            before, reach = np.full(len(going), np.inf), np.full(len(going), 4.0)
            for _ in range(cycles):
                state, energy, reach = self._cycle(state, beta, reach)
                moving, before = before - energy > tolerance, energy
                if not moving.all():
                    states[:, going], state = state, state.compress(moving, 1)
                    going, beta, before, reach = (each[moving] for each in (going, beta, before, reach))
                if not len(going):
                    break
            states[:, going] = state
        return states

    def information(self, states: np.ndarray, betas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rate and the relevance of each run's encoder."""
        rate, relevance = np.empty((2, len(betas)))
        for runs in self._blocks(len(betas)):
            pty, _, encoder = self.step(states.take(runs, 1), betas[runs])
            pt = pty.sum(-1, keepdims=True)
            rate[runs] = (encoder * np.log(encoder / pt)).sum(0) @ self.px
            relevance[runs] = (pty * np.log(pty / pt / self.py)).sum(0).sum(1)
        return rate, relevance

    def _cycle(self, state: np.ndarray, beta: np.ndarray, reach: np.ndarray) -> tuple[np.ndarray, ...]:
        """Take two plain steps, and extrapolate along them by at most ``reach`` if that lowers the energy."""
        first = np.log(self.step(state, beta)[0])
        pty, plain_energy, _ = self.step(first, beta)
        second = np.log(pty)
        move = first - state
        bend = second - first - move
        squared_move, squared_bend = (np.add.reduce(pty * each * each) @ self.ones for each in (move, bend))
        length = np.maximum(np.minimum(np.sqrt(squared_move / (squared_bend + TINY)), reach), 1)
        extrapolated = _shifted(state + (2 * move + bend * length[:, None]) * length[:, None])
        stepped, energy, _ = self.step(extrapolated, beta)

        better = energy <= plain_energy
        reach = np.maximum(np.where(better, np.minimum(2 * reach, 1e6), length / 2), 2)
        return np.where(better[:, None], np.log(stepped), second), np.minimum(energy, plain_energy), reach

    def _labels(self, chosen: np.ndarray) -> np.ndarray:
        return np.log(0.999 * self.conditional.T[chosen] + 0.001 * self.py)

    def _blocks(self, runs: int) -> list[np.ndarray]:
        size = max(1, BLOCK // (len(self.px) * self.clusters))
        return np.split(np.arange(runs), range(size, runs, size))


def _times(stack: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return np.dot(stack.reshape(-1, stack.shape[2]), matrix).reshape(*stack.shape[:2], *matrix.shape[1:])


def _floored(logs: np.ndarray) -> np.ndarray:
    """Keep their exponentials above 0. To look is five times as quick as to clip, which is seldom needed."""
    return logs if logs.min(initial=0) > -500 else logs.clip(-500, None)


def _shifted(state: np.ndarray) -> np.ndarray:
    """Make each run's table sum to 1."""
    state = _floored(state - state.max(0).max(1)[:, None])
    return state - np.log(np.exp(state).sum(0).sum(1))[:, None]
