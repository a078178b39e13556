"""The cross-entropy method: sample control sequences, keep the best, and refit the sampling distribution."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..algebra.gausspoly import GaussPoly
from ..errors import IllPosedError, InputError
from ..fields import FLOAT, Array
from ..fields.matrices import read_symmetric
from ..fields.reading import is_function, read_array, read_count, read_float
from ..models.criteria import FiniteHorizon, check_steps
from ..models.limits import read_limits
from ..progress import progress
from .binding import bind
from .scoring import LANES, BatchScorer, EnvironmentScorer, FormulaScorer, Scorer
from .simulators import Simulator
from .trajectory import Trajectory, read_guess, read_horizon, read_start

#: Normal numbers are drawn once, and each control of each step takes a random window of them.
POOL = 16_384
MOST_NUMBERS = 200_000_000


def cem(
    system: Any,
    cost: Any,
    criterion: FiniteHorizon,
    x0: Any,
    *,
    controls: Any = None,
    limits: Any = None,
    parameters: Any = None,
    R: Any = None,
    x: Any = None,
    u: Any = None,
    samples: int = 512,
    iterations: int = 100,
    elite: float = 0.1,
    deviation: Any = None,
    rng: Any = None,
) -> Trajectory:
    """The best control sequence found by sampling. It needs no derivatives, and its policy has no feedback.

    The first arguments are those of ``ilqr``. The system may also be a function ``f(x, u)`` of batches, with costs
    ``cost(x, u)`` and ``final(x)``; or a Gymnasium environment, with ``cost=None`` and ``x0=None`` for its
    current state.

    Parameters
    ----------
    samples, iterations : sequences in each round, and rounds
    elite : the share of each round that is kept
    deviation : of the first samples; by default a quarter of the limits' range, or one
    """
    steps, generator = read_horizon(criterion), np.random.default_rng(rng)
    environment = Simulator(system, cost, None, generator) if hasattr(system, "unwrapped") else None
    if environment:
        x0, limits = environment.start(x0), environment.system.limits if limits is None else limits
        if limits is None:
            raise InputError("The environment has discrete actions; use mcts.")
    if isinstance(cost, list | tuple):
        check_steps(criterion, {"cost": len(cost)})
    start = read_start(x0, getattr(system, "dim", None))
    m = getattr(system, "control_dim", None) or _count_controls(controls, limits, deviation)
    R = None if R is None else read_symmetric(R, "R", m, varying=True)
    score: Scorer
    if environment:
        score = EnvironmentScorer(environment, criterion, start, R)
    elif hasattr(system, "control_dim") and _are_formulas(cost, criterion.final):
        score = FormulaScorer(bind(system, cost, criterion, parameters=parameters, R=R, x=x, u=u), start)
    else:
        score = BatchScorer(system, cost, criterion, start, R)

    samples = -(-read_count(samples, "samples", least=4) // LANES) * LANES
    read_count(samples * steps * m, "samples times steps times controls", most=MOST_NUMBERS)
    kept = int(np.clip(read_float(elite, "elite", above=0) * samples, 2, samples - 1))
    iterations = read_count(iterations, "iterations", least=1)
    bounds = None if limits is None else read_limits(limits, m)
    sampler = _Sampler(read_guess(controls, steps, m), _first_spread(deviation, bounds), bounds, samples, generator)
    for _ in progress(range(iterations), "rounds", iterations):
        tried = sampler.draw()
        sampler.refit(tried[..., _cheapest(score(tried)[0], kept)])
    totals, states = score(np.repeat(sampler.best[..., None], LANES, axis=-1), keep_states=True)
    no_feedback = np.zeros((steps, m, len(start)))
    return Trajectory(states, sampler.best.copy(), float(totals[0]) + score.constant, no_feedback, iterations, bounds)


def _are_formulas(cost: Any, final: Any) -> bool:
    costs = cost if isinstance(cost, list | tuple) else [cost]
    return all(isinstance(item, GaussPoly) or not is_function(item) for item in (*costs, final))


def _count_controls(controls: Any, limits: Any, deviation: Any) -> int:
    """A plain function does not say how many controls it takes, but these arguments may."""
    guess = getattr(controls, "controls", controls)
    if np.ndim(guess) == 2:
        return np.shape(guess)[1]
    return max(map(np.size, (deviation, *(() if limits is None else limits))))


def _first_spread(deviation: Any, bounds: Array | None) -> Any:
    if deviation is not None:
        return FLOAT.array(read_array(deviation, "deviation"))
    width = np.inf if bounds is None else bounds[1] - bounds[0]
    return np.where(np.isfinite(width), width / 4, 1)


def _cheapest(costs: Array, count: int) -> Array:
    """The indices of the least finite costs, best first."""
    order = np.argsort(costs)[:count]
    if not -1e100 <= costs[order[0]] < np.inf:
        raise IllPosedError(
            "No rollout has a finite cost: the plant overflows, the model gives NaN, or the cost is unbounded. "
            "Give limits or controls=."
        )
    return order[np.isfinite(costs[order])]


class _Sampler:
    """Independent normal controls (steps, m, samples). The best sequence so far and the mean are always among them."""

    def __init__(self, mean: Array, spread: Any, bounds: Array | None, samples: int, rng: np.random.Generator) -> None:
        self.mean, self.best, self.spread = mean, mean, np.broadcast_to(spread, mean.shape)
        self.bounds, self.rng = bounds, rng
        pool = rng.standard_normal(max(POOL, 4 * samples) // 2)
        self.windows = sliding_window_view(np.concatenate([pool, -pool[::-1]]), samples)

    def draw(self) -> Array:
        tried = self.windows[self.rng.integers(len(self.windows), size=self.mean.shape)]
        tried *= self.spread[..., None]
        tried += self.mean[..., None]
        tried[..., 0], tried[..., 1] = self.best, self.mean
        return tried if self.bounds is None else np.clip(tried, *self.bounds[..., None], out=tried)

    def refit(self, elites: Array) -> None:
        # Measuring the spread from the old mean keeps it from collapsing while the mean is still moving.
        gaps = elites - self.mean[..., None]
        self.best, self.mean = elites[..., 0], self.mean + gaps.mean(axis=-1)
        self.spread = np.sqrt(np.einsum("tis,tis->ti", gaps, gaps) / gaps.shape[-1])
