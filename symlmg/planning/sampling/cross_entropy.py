"""The cross-entropy method: sample control sequences, keep the best, and refit the sampling distribution."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from symlmg.errors import IllPosedError, InputError
from symlmg.fields import Array
from symlmg.planning.trajectory import Trajectory
from symlmg.progress import progress

from .calibration import RUNAWAY, calibrated
from .scoring import BatchScorer, EnvironmentScorer, Scorer, alone
from .steadying import needs_feedback, steadied

#: Normal numbers are drawn once, and each control of each step takes a random window of them.
POOL = 16_384
#: Rounds after which feedback is turned towards the best path so far.
ROUNDS_PER_PATH = 25


class _Sampler:
    """Independent normal controls (steps, m, samples). The best sequence so far and the mean are always among them."""

    def __init__(self, search: "Search", score: Scorer, mean: Array) -> None:
        self.search, bounds = search, search.bounds
        spread = calibrated(score, mean, search.spread, bounds) if search.calibrates else search.spread
        self.mean = self.best = mean if bounds is None else np.clip(mean, *bounds)
        self.spread, self.widest = np.broadcast_to(spread, mean.shape), RUNAWAY * search.spread.max() / 100
        pool = search.rng.standard_normal(max(POOL, 4 * search.samples) // 2)
        self.windows = sliding_window_view(np.concatenate([pool, -pool[::-1]]), search.samples)

    def _draw(self) -> Array:
        tried = self.windows[self.search.rng.integers(len(self.windows), size=self.mean.shape)]
        tried *= self.spread[..., None]
        tried += self.mean[..., None]
        tried[..., 0], tried[..., 1] = self.best, self.mean
        return tried if (bounds := self.search.bounds) is None else np.clip(tried, *bounds[..., None], out=tried)

    def _refit(self, elites: Array) -> None:
        # Measuring the spread from the old mean keeps it from collapsing while the mean is still moving.
        gaps = elites - self.mean[..., None]
        self.best, self.mean = elites[..., 0], self.mean + gaps.mean(axis=-1)
        self.spread = np.sqrt(np.einsum("tis,tis->ti", gaps, gaps) / gaps.shape[-1])

    def improve(self, score: Scorer, rounds: int) -> Array:
        """Returns the least cost after each round."""
        least = np.empty(rounds)
        for count in progress(range(rounds), "rounds", rounds):
            tried = self._draw()
            costs = score(tried)[0]
            elite = _cheapest(costs, self.search.kept)
            least[count] = costs[elite[0]]
            self._refit(tried[..., elite])
            if self.spread.max() > self.widest:
                raise IllPosedError("The cost is unbounded below. Add a control cost, or give limits.")
        return least


def _cheapest(costs: Array, count: int) -> Array:
    """The indices of the least finite costs, best first."""
    order = np.argsort(costs)[:count]
    if not np.isfinite(costs[order[0]]):
        raise IllPosedError(
            "No rollout has a finite cost: the plant overflows, the model gives NaN, or the cost is unbounded. "
            "Give limits or controls=."
        )
    return order[np.isfinite(costs[order])]


@dataclass(frozen=True)
class Search:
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
        found = self._replayed(score, sampler.best)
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
        spread, held = np.broadcast_to(self.spread, guess.shape), np.broadcast_to(plant.x0, found.states.shape)
        holding, states, controls = steadied(plant, held, guess, spread, self.bounds).run(alone(guess))
        if not holding[0] < found.cost:
            states, controls = found.states, found.controls
        sampler = None
        for done in range(0, self.rounds, ROUNDS_PER_PATH):
            score = steadied(plant, states, controls, spread, self.bounds)
            sampler = sampler or _Sampler(self, score, controls)
            sampler.mean = sampler.best = controls
            sampler.improve(score, min(ROUNDS_PER_PATH, self.rounds - done))
            totals, states, controls = score.run(alone(sampler.best))
        replayed = self._replayed(plant, controls)
        if abs(replayed.cost - totals[0]) <= 1e-9 * abs(totals[0]):
            return replayed
        # Rounding alone throws these controls off their path, so the policy keeps its feedback.
        return Trajectory(states, controls, float(totals[0]), score.gains, self.rounds, self.bounds)
