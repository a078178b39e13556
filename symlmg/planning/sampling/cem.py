"""Planning by the cross-entropy method: the public call, and its arguments."""

from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.inputs.limits import read_limits
from symlmg.inputs.reading import read_array, read_count, read_float, read_floats, read_rng
from symlmg.inputs.types import Bounds, Limits, Numbers, Seed, Values, Variables
from symlmg.models.criteria import FiniteHorizon
from symlmg.models.finite import FiniteSystem
from symlmg.models.linear import LinearSystem
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.models.protocols import Dynamics, GymnasiumEnvironment
from symlmg.planning.environments import Environment
from symlmg.planning.functions import CostReader, StageCost, dynamics_of, is_python, with_values
from symlmg.planning.job_size import require_room, within_memory
from symlmg.planning.parameters import Parameters
from symlmg.planning.problem_structure import bind, read_effort, symbols_of
from symlmg.planning.trajectory import Trajectory, read_guess, read_horizon, read_start

from .cross_entropy import CrossEntropy
from .scoring import LANES, AddedCosts, BatchScorer, EnvironmentScorer, FormulaScorer, Scorer

MOST_NUMBERS = 200_000_000
WIDEST_SPACE = 1e4


@within_memory
def cem(
    system: Dynamics | GymnasiumEnvironment,
    cost: StageCost | None,
    criterion: FiniteHorizon,
    x0: Numbers | None,
    *,
    controls: Numbers | Trajectory | None = None,
    limits: Limits | None = None,
    parameters: Values | None = None,
    R: Numbers | None = None,
    x: Variables | None = None,
    u: Variables | None = None,
    samples: int = 512,
    iterations: int = 100,
    elite: float = 0.1,
    deviation: Numbers | None = None,
    rng: Seed = None,
) -> Trajectory:
    """The best control sequence found by sampling. It needs no derivatives, and holds a system's noise at its mean.

    Where samples cannot settle, as on an unstable plant or over a long horizon, the search is run again under
    feedback. Where they creep along a slanted valley or stop on a kink, it goes on with correlated samples, if steps
    times controls is at most 400. The result has no feedback, unless rounding alone would throw it off its path.

    Parameters
    ----------
    system, cost, criterion, x0 : as for ``ilqr``. Or a function ``f(x, u)`` of batches, with costs ``cost(x, u)`` and
        ``final(x)``. Or a Gymnasium environment, with ``cost=None`` and ``x0=None`` for its current state; its
        wrappers, its bounds and its time limit apply, on a copy
    controls, limits, parameters, R, x, u : as for ``ilqr``
    samples, iterations : sequences in each round, and rounds in a search. Fewer than 40 are not meant to settle
    elite : the share of each round that is kept
    deviation : of the first samples, (m,) or (steps, m). By default it is a quarter of the limits' range, or one,
        unless a trial of other powers of ten shows that to be far off
    rng : a seed or a generator

    Returns
    -------
    A ``Trajectory`` with ``states`` (steps + 1, n), ``controls`` (steps, m) and their ``cost``.

    Examples
    --------
    >>> import symlmg as sl
    >>> found = sl.cem(lambda x, u: x + u, lambda x, u: x**2 + u**2, sl.FiniteHorizon(2), 1.0, iterations=20, rng=0)
    >>> round(found.cost, 3)
    1.5
    """
    values, generator = Parameters(parameters), read_rng(rng)
    criterion = values.in_discount(criterion)
    steps = read_horizon(criterion)
    iterations = read_count(iterations, "iterations", least=1)
    samples = -(-read_count(samples, "samples", least=4) // LANES) * LANES
    if (elite := read_float(elite, "elite", above=0)) > 1:
        raise InputError(f"elite is {elite}; give the share of the samples to keep, up to one.")
    if isinstance(system, FiniteSystem):
        raise InputError("A FiniteSystem has discrete actions; use mcts or solve_mdp.")
    environment = Environment(system, generator) if isinstance(system, GymnasiumEnvironment) else None
    is_library = isinstance(system, LinearSystem | NonlinearSystem)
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

    def stepwise() -> Scorer:
        plant = with_values(system, values)
        reader = CostReader(criterion, *symbols_of(plant, x, u, len(start), m), values)
        costs = AddedCosts(read_effort(R, m, criterion, values), reader.final(), float(criterion.discount))
        made: Scorer
        if environment:
            made = EnvironmentScorer(environment, None if cost is None else reader.running(cost), costs, state)
        else:
            dynamics = dynamics_of(plant, criterion, None if is_library else generator)
            made = BatchScorer(dynamics, reader.running(cost), costs, start)
        values.check_spare_keys(reader.x + reader.u)
        return made

    score: Scorer
    if is_library and _are_formulas(cost, criterion.final):
        score = FormulaScorer(bind(system, cost, criterion, parameters=values, R=R, x=x, u=u), start)
    else:
        score = stepwise()
    guess = read_guess(controls, steps, m)
    spread = _first_spread(deviation, bounds, steps, m)
    # An environment is slow, and its bounds give its units unless they only stand for infinity.
    has_units = environment and bounds is not None and np.ptp(bounds, axis=0).max() < WIDEST_SPACE
    kept = int(np.clip(elite * samples, 2, samples - 1))
    search = CrossEntropy(spread, deviation is None and not has_units, bounds, samples, kept, iterations, generator)
    return search.best(score, guess, stepwise)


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
    sides = (limits.lb, limits.ub) if isinstance(limits, Bounds) else limits if np.iterable(limits) else ()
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
