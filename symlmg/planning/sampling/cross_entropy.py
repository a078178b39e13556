"""The cross-entropy method: sample control sequences, keep the best, and refit the sampling distribution."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.staging import staged
from symlmg.planning.trajectory import Trajectory
from symlmg.progress import progress

from .calibration import RUNAWAY, calibrated
from .scoring import BatchScorer, EnvironmentScorer, Scorer, alone
from .steadying import FEW_ROUNDS, at_stake, needs_feedback, steadied
from .valleys import MOST_NUMBERS, along_valley, creeps, is_on_kink

#: Normal numbers are drawn once, and each control of each step takes a random window of them.
POOL = 16_384
#: Rounds after which feedback is turned towards the best path so far.
ROUNDS_PER_PATH = 25
#: A search along a valley may take this many times the rounds of the first.
VALLEY_LENGTHS = 5


class _Normals(NamedTuple):
    """Independent normal controls, and the best sequence so far. Each array is flat, by step and then by control."""

    mean: Array
    spread: Array
    best: Array
    lower: Array
    upper: Array


@staged
def _draw(field: Field, normals: _Normals, pool: Array, places: Array, tried: Array) -> None:
    """Each row of ``tried`` takes a window of the pool. The best sequence and the mean are always among the samples."""
    samples = tried.shape[1]
    for row in range(len(tried)):
        first = int(places[row] * (len(pool) - samples))
        mean = normals.mean[row]
        spread = normals.spread[row]
        lower = normals.lower[row]
        upper = normals.upper[row]
        tried[row] = field.minimum(field.maximum(mean + spread * pool[first : first + samples], lower), upper)
        tried[row, 0] = normals.best[row]
        tried[row, 1] = min(max(mean, lower), upper)


@staged
def _refit(field: Field, normals: _Normals, tried: Array, elite: Array) -> float:
    """Returns the widest spread. Measuring that from the old mean keeps it from collapsing while the mean moves."""
    widest = 0.0
    for row in range(len(tried)):
        mean, total, squares = normals.mean[row], 0.0, 0.0
        for rank in range(len(elite)):
            gap = tried[row, elite[rank]] - mean
            total += gap
            squares += gap * gap
        normals.best[row] = tried[row, elite[0]]
        normals.mean[row] = mean + total / len(elite)
        normals.spread[row] = field.sqrt(squares / len(elite))
        widest = max(widest, normals.spread[row])
    return widest


_DRAW = Kernel(_draw, lengths=["normals", "pool", "places", "tried"], fused=False)
_REFIT = Kernel(_refit, lengths=["normals", "tried", "elite"], fused=False)


class _Sampler:
    def __init__(self, search: "CrossEntropy", score: Scorer, mean: Array) -> None:
        self.search, self.shape = search, mean.shape
        spread = calibrated(score, mean, search.spread, search.bounds) if search.calibrates else search.spread
        lower, upper = (-np.inf, np.inf) if search.bounds is None else search.bounds
        mean = np.clip(mean, lower, upper)
        parts = np.broadcast_arrays(mean, spread, mean, lower, upper)
        self.normals = _Normals(*np.array(parts, float).reshape(len(parts), -1))
        self.first_spread = self.normals.spread.reshape(self.shape).copy()
        half = search.rng.standard_normal(max(POOL, 4 * search.samples) // 2)
        self.pool = np.concatenate([half, -half[::-1]])

    @property
    def best(self) -> Array:
        return self.normals.best.reshape(self.shape)

    def move_to(self, controls: Array) -> None:
        self.normals.mean[:] = self.normals.best[:] = controls.ravel()

    def improve(self, score: Scorer, rounds: int) -> Array:
        """Returns the least cost after each round."""
        search, least = self.search, np.empty(rounds)
        tried = np.empty((len(self.normals.mean), search.samples))
        runaway = RUNAWAY * search.spread.max() / 100
        for count in progress(range(rounds), "rounds", rounds):
            _DRAW(FLOAT, self.normals, self.pool, search.rng.random(len(tried)), tried)
            costs = score(tried.reshape(*self.shape, -1))[0]
            elite = _cheapest(costs, search.kept)
            least[count] = costs[elite[0]]
            if _REFIT(FLOAT, self.normals, tried, elite) > runaway:
                raise IllPosedError("The cost is unbounded below. Add a control cost, or give limits.")
        return least


def _cheapest(costs: Array, count: int) -> Array:
    """The indices of the least finite costs, best first."""
    order = costs.argsort()[:count]
    if not math.isfinite(costs[order[0]]):
        raise IllPosedError(
            "No rollout has a finite cost: the plant overflows, the model gives NaN, or the cost is unbounded. "
            "Give limits or controls=."
        )
    return order if math.isfinite(costs[order[-1]]) else order[np.isfinite(costs[order])]


@dataclass(frozen=True)
class CrossEntropy:
    """``spread`` is that of the first samples, unless the search ``calibrates`` it. ``kept`` counts the elite."""

    spread: Array
    calibrates: bool
    bounds: Array | None
    samples: int
    kept: int
    rounds: int
    rng: np.random.Generator

    def _replayed(self, score: Scorer, controls: Array) -> Trajectory:
        totals, states = score(alone(controls), keep_states=True)
        no_feedback = np.zeros((*controls.shape, states.shape[1]))
        cost = float(totals[0]) + score.constant
        return Trajectory(states, controls.copy(), cost, no_feedback, self.rounds, self.bounds)

    def best(self, score: Scorer, guess: Array, stepwise: Callable[[], Scorer]) -> Trajectory:
        """``stepwise`` makes a scorer of the same problem, which may take feedback."""
        sampler = _Sampler(self, score, guess)
        least = sampler.improve(score, self.rounds)
        found = self._under_feedback(score, guess, stepwise, least, self._replayed(score, sampler.best))
        if self.rounds < FEW_ROUNDS or guess.size > MOST_NUMBERS or found.K.any():
            return found
        try:
            better = self._along_valley(score, sampler, least, found)
        except InputError:
            return found  # The model is undefined beside the path.
        return better if better.cost < found.cost else found

    def _along_valley(self, score: Scorer, sampler: _Sampler, least: Array, found: Trajectory) -> Trajectory:
        """A search with correlated samples, if the independent ones are still creeping or have stopped on a kink."""
        normals = sampler.normals
        lower, upper, spread = (part.reshape(sampler.shape) for part in (normals.lower, normals.upper, normals.spread))
        reach = np.maximum(10 * spread, 1e-5 * sampler.first_spread)
        if not (creeps(least) or is_on_kink(score, sampler.best, reach, lower, upper)):
            return found
        controls = along_valley(
            score,
            found.controls,
            sampler.first_spread / 100,
            (lower, upper),
            samples=self.samples,
            rounds=VALLEY_LENGTHS * self.rounds,
            stake=at_stake(least),
            rng=self.rng,
        )
        return self._replayed(score, controls)

    def _under_feedback(
        self, score: Scorer, guess: Array, stepwise: Callable[[], Scorer], least: Array, found: Trajectory
    ) -> Trajectory:
        """What was ``found``, unless the search needs feedback and does better with it."""
        if isinstance(score, EnvironmentScorer) or not self.spread.all():
            return found  # Feedback cannot see an environment's state, and would move controls that are meant to stay.
        if not needs_feedback(score, least, guess, np.broadcast_to(self.spread, guess.shape), self.bounds):
            return found
        plant = stepwise()
        assert isinstance(plant, BatchScorer)
        try:
            better = self._steadied(plant, guess, found)
        except (InputError, IllPosedError):
            return found  # The model is undefined where feedback leads.
        return better if better.cost < found.cost else found

    def _steadied(self, plant: BatchScorer, guess: Array, found: Trajectory) -> Trajectory:
        """A search under feedback from what was ``found``, or from holding the first state if that costs less."""
        spread = np.broadcast_to(self.spread, guess.shape)
        held = np.broadcast_to(plant.x0, found.states.shape)
        holding, states, controls = steadied(plant, held, guess, spread, self.bounds).run(alone(guess))
        if not holding[0] < found.cost:
            states, controls = found.states, found.controls
        sampler = None
        for done in range(0, self.rounds, ROUNDS_PER_PATH):
            score = steadied(plant, states, controls, spread, self.bounds)
            sampler = sampler or _Sampler(self, score, controls)
            sampler.move_to(controls)
            sampler.improve(score, min(ROUNDS_PER_PATH, self.rounds - done))
            totals, states, controls = score.run(alone(sampler.best))
        replayed = self._replayed(plant, controls)
        if abs(replayed.cost - totals[0]) <= 1e-9 * abs(totals[0]):
            return replayed
        # Rounding alone throws these controls off their path, so the policy keeps its feedback.
        return Trajectory(states, controls, float(totals[0]), score.gains, self.rounds, self.bounds)
