"""The cross-entropy method: sample control sequences, keep the best, and refit the sampling distribution."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from symlmg.errors import IllPosedError, InputError
from symlmg.fields import Array
from symlmg.inputs.limits import read_limits
from symlmg.inputs.reading import read_array, read_count, read_float, read_floats, read_rng
from symlmg.models.criteria import FiniteHorizon
from symlmg.models.finite import FiniteSystem
from symlmg.models.linear import LinearSystem
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.planning.environments import Environment
from symlmg.planning.functions import CostReader, dynamics_of, is_python, with_values
from symlmg.planning.job_size import require_room, within_memory
from symlmg.planning.parameters import Parameters
from symlmg.planning.problem_structure import bind, read_effort, symbols_of
from symlmg.planning.trajectory import Trajectory, read_guess, read_horizon, read_start
from symlmg.progress import progress

from .calibration import RUNAWAY, calibrated
from .scoring import LANES, BatchScorer, Costs, EnvironmentScorer, FormulaScorer, Scorer

#: Normal numbers are drawn once, and each control of each step takes a random window of them.
POOL = 16_384
MOST_NUMBERS = 200_000_000
WIDEST_SPACE = 1e4


@within_memory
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

    The first arguments are those of ``ilqr``, and as there a system's noise is held at its mean.
    The system may also be a function ``f(x, u)`` of batches, with costs
    ``cost(x, u)`` and ``final(x)``; or a Gymnasium environment, with ``cost=None`` and ``x0=None`` for its
    current state. Its wrappers, its bounds and its time limit apply, on a copy.

    Parameters
    ----------
    samples, iterations : sequences in each round, and rounds
    elite : the share of each round that is kept
    deviation : of the first samples, for all steps or for each. By default it is a quarter of the limits' range, or
        one, unless a trial of other powers of ten shows that to be far off
    """
    values, generator = Parameters(parameters), read_rng(rng)
    criterion = values.in_discount(criterion)
    steps, iterations = read_horizon(criterion), read_count(iterations, "iterations", least=1)
    samples = -(-read_count(samples, "samples", least=4) // LANES) * LANES
    if (elite := read_float(elite, "elite", above=0)) > 1:
        raise InputError(f"elite is {elite}; give the share of the samples to keep, up to one.")
    if isinstance(system, FiniteSystem):
        raise InputError("A FiniteSystem has discrete actions; use mcts or solve_mdp.")
    environment = Environment(system, generator) if hasattr(system, "unwrapped") else None
    bounds: Array | None
    if environment:
        bounds = _within_space(limits, environment)
        state = environment.state if x0 is None else environment.read_state(x0)
        start, m = read_start(np.ravel(state), None), bounds.shape[1]
    else:
        start = read_start(x0, getattr(system, "dim", None))
        m = getattr(system, "control_dim", None) or _count_controls(controls, limits, deviation, steps)
        bounds = None if limits is None else read_limits(limits, m)
    read_count(samples * steps * m, "samples times steps times controls", most=MOST_NUMBERS)
    require_room((samples + steps * m) * len(start), "The states of the samples, and the gains,")

    score: Scorer
    if isinstance(system, LinearSystem | NonlinearSystem) and _are_formulas(cost, criterion.final):
        score = FormulaScorer(bind(system, cost, criterion, parameters=values, R=R, x=x, u=u), start)
    else:
        system = with_values(system, values)
        reader = CostReader(criterion, *symbols_of(system, x, u, len(start), m), values)
        costs = Costs(read_effort(R, m, criterion, values), reader.final(), float(criterion.discount))
        if environment:
            score = EnvironmentScorer(environment, None if cost is None else reader.running(cost), costs, state)
        else:
            dynamics = dynamics_of(system, criterion, None if hasattr(system, "control_dim") else generator)
            score = BatchScorer(dynamics, reader.running(cost), costs, start)
        values.check_spare_keys(reader.x + reader.u)

    guess, spread = read_guess(controls, steps, m), _first_spread(deviation, bounds, steps, m)
    widest = RUNAWAY * spread.max() / 100
    # An environment is slow, and its bounds give its units unless they only stand for infinity.
    if deviation is None and not (environment and bounds is not None and np.ptp(bounds, axis=0).max() < WIDEST_SPACE):
        spread = calibrated(score, guess, spread, bounds)
    sampler, kept = _Sampler(guess, spread, bounds, samples, generator), int(np.clip(elite * samples, 2, samples - 1))
    for _ in progress(range(iterations), "rounds", iterations):
        tried = sampler.draw()
        sampler.refit(tried[..., _cheapest(score(tried)[0], kept)])
        if sampler.spread.max() > widest:
            raise IllPosedError("The cost is unbounded below. Add a control cost, or give limits.")
    totals, states = score(np.repeat(sampler.best[..., None], LANES, axis=-1), keep_states=True)
    no_feedback = np.zeros((steps, m, len(start)))
    return Trajectory(states, sampler.best.copy(), float(totals[0]) + score.constant, no_feedback, iterations, bounds)


def _are_formulas(cost: Any, final: Any) -> bool:
    return not any(map(is_python, (*(cost if isinstance(cost, list | tuple) else [cost]), final)))


def _within_space(limits: Any, environment: Environment) -> Array:
    if (space := environment.limits) is None:
        raise InputError("The environment has discrete actions; use mcts.")
    lower, upper = read_limits(limits, space.shape[1])
    if (lower > space[1]).any() or (upper < space[0]).any():
        raise InputError(f"limits lie outside the environment's {environment.space}; widen them.")
    return np.array([np.maximum(lower, space[0]), np.minimum(upper, space[1])])


def _count_controls(controls: Any, limits: Any, deviation: Any, steps: int) -> int:
    """A plain function does not say how many controls it takes, but these arguments may."""
    guess = getattr(controls, "controls", controls)
    shapes = [read_array(1 if part is None else part, "controls or deviation").shape for part in (guess, deviation)]
    if tables := [shape[1] for shape in shapes if len(shape) == 2]:
        return tables[0]
    sides = (limits.lb, limits.ub) if hasattr(limits, "lb") else limits if np.iterable(limits) else ()
    return max([1, *map(np.size, sides), *shapes[1], *(size for size in shapes[0] if size != steps)])


def _first_spread(deviation: Any, bounds: Array | None, steps: int, m: int) -> Array:
    if deviation is None:
        quarter = np.full(m, np.inf) if bounds is None else bounds[1] / 4 - bounds[0] / 4
        return np.where(np.isfinite(quarter), quarter, 1)
    spread = read_floats(deviation, "deviation")
    if m == 1 and spread.shape == (steps,):
        spread = spread[:, None]
    if spread.shape not in ((), (1,), (m,), (1, m), (steps, 1), (steps, m)) or (spread < 0).any():
        raise InputError(
            f"deviation has shape {spread.shape}, or a negative entry; give one number from zero up, one for each of "
            f"the {m} controls, or ({steps}, {m}) of them."
        )
    return spread


def _cheapest(costs: Array, count: int) -> Array:
    """The indices of the least finite costs, best first."""
    order = np.argsort(costs)[:count]
    if not np.isfinite(costs[order[0]]):
        raise IllPosedError(
            "No rollout has a finite cost: the plant overflows, the model gives NaN, or the cost is unbounded. "
            "Give limits or controls=."
        )
    return order[np.isfinite(costs[order])]


class _Sampler:
    """Independent normal controls (steps, m, samples). The best sequence so far and the mean are always among them."""

    def __init__(self, mean: Array, spread: Any, bounds: Array | None, samples: int, rng: np.random.Generator) -> None:
        mean = mean if bounds is None else np.clip(mean, *bounds)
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
