"""Sampling with correlated controls, which follows a valley that lies at a slant to them.

Independent samples must shrink to the valley's width, so they creep along it, and on a kink they stop. Here the whole
covariance is learnt, by the rank-mu update and cumulative step-size adaptation of CMA-ES (Hansen, 2016).
"""

import math

import numpy as np

from symlmg.fields import FLOAT, Array
from symlmg.progress import progress

from .scoring import LANES, Scorer
from .steadying import at_stake

#: A covariance of more numbers than this is not learnt within any search.
MOST_NUMBERS = 400
#: The search ends once its better samples agree to this share of what is at stake.
AGREEMENT = 1e-8
#: How much faster than in CMA-ES the covariance is learnt, which so many samples allow.
HASTE = 3
#: A search that closes in gains this many times less in each quarter of its rounds, and at most this share in its last.
CONTRACTION, LAST_GAIN = 4, 1e-3


def creeps(least: Array) -> bool:
    """Whether the ``least`` cost after each round goes on falling, without closing in on a limit."""
    halfway, later, last = least[[len(least) // 2 - 1, 3 * len(least) // 4 - 1, -1]]
    expected = np.clip((halfway - later) / CONTRACTION, AGREEMENT * at_stake(least), LAST_GAIN * at_stake(least))
    return bool(later - last > expected)


def is_on_kink(score: Scorer, best: Array, reach: Array, lower: Array, upper: Array) -> bool:
    """Whether doubling a move of about ``reach`` raises the cost less than threefold. If smooth, it is fourfold."""
    shapes = np.random.default_rng(0).uniform(-0.5, 0.5, (*best.shape, LANES // 2 - 1))
    is_free = (best - reach > lower) & (best + reach < upper)
    moves = np.concatenate([np.zeros((*best.shape, 1)), (reach * is_free)[..., None] * shapes], axis=-1)
    costs = score(best[..., None] + np.concatenate([moves, -moves, 2 * moves, -2 * moves], axis=-1))[0]
    if not np.isfinite(costs).all():
        return True
    near, far = (costs - costs[0]).reshape(2, -1).sum(axis=1)
    return bool(far < 3 * near and near > 1e3 * FLOAT.epsilon * abs(costs[0]))


class _Normal:
    """Moves are ``step * root @ z``, for standard normal ``z``. The better half of the samples reshapes it."""

    def __init__(self, size: int, samples: int) -> None:
        ranks = np.log((samples + 1) / 2 / np.arange(1, samples // 2 + 1))
        self.weights = ranks / ranks.sum()
        self.effective = 1 / (self.weights @ self.weights)
        self.rate = min(0.5, 2 * HASTE * self.effective / ((size + 2) ** 2 + self.effective))
        self.fading = (self.effective + 2) / (size + self.effective + 5)
        self.step, self.root, self.path = 1.0, np.eye(size), np.zeros(size)

    def adapt(self, ranked: Array) -> Array:
        """Learn from the columns ``z``, best first. Returns the move of the mean."""
        better = ranked[:, : len(self.weights)]
        worse = ranked[:, ::-1][:, : len(self.weights)]
        shift, size = better @ self.weights, len(self.path)
        move = self.step * (self.root @ shift)
        change = self.rate / 4 * ((better * self.weights) @ better.T - (worse * self.weights) @ worse.T)
        # To second order this is the exponential of the change, and it is never singular.
        self.root = self.root @ (np.eye(size) + change + change @ change / 2)
        self.path = (1 - self.fading) * self.path + math.sqrt(self.fading * (2 - self.fading) * self.effective) * shift
        excess = np.linalg.norm(self.path) / math.sqrt(size - 0.5) - 1
        self.step *= math.exp(min(excess, 1) * self.fading / (1 + self.fading))
        return move


def along_valley(
    score: Scorer,
    start: Array,
    spread: Array,
    limits: tuple[Array, Array],
    *,
    samples: int,
    rounds: int,
    stake: float,
    rng: np.random.Generator,
) -> Array:
    """The best sequence that is met from ``start``. ``stake`` is the size of the cost that the controls move."""
    lower, upper, units = (np.broadcast_to(part, start.shape).reshape(-1, 1) for part in (*limits, spread))
    normal, mean = _Normal(start.size, samples), start.reshape(-1, 1)
    best, least = start, math.inf
    for _ in progress(range(rounds), "rounds", rounds):
        z = rng.standard_normal((start.size, samples))
        z[:, 0] = 0
        wanted = mean + units * (normal.step * normal.root @ z)
        tried = np.clip(wanted, lower, upper)
        costs = score(tried.reshape(*start.shape, samples))[0]
        costs = np.where(np.isfinite(costs), costs, np.inf)
        if costs.min() < least:
            least, best = costs.min(), tried[:, costs.argmin()].reshape(start.shape)
        finite = np.sort(costs[costs < np.inf])
        if len(finite) < samples / 2:
            normal.step /= 2
            continue
        gap = finite[len(finite) // 2] - finite[0]
        if gap <= AGREEMENT * stake:
            break
        # Past a limit the cost is level, so a charge keeps the mean from drifting away there.
        deviations = units * normal.step * np.linalg.norm(normal.root, axis=1, keepdims=True)
        outside = (wanted - tried) * FLOAT.reciprocal(deviations)
        mean = mean + units * normal.adapt(z[:, np.argsort(costs + gap * (outside**2).mean(axis=0))])[:, None]
    return best
