"""iLQR and DDP: a Riccati sweep on an expansion about the trajectory, then a line search."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from symlmg.errors import LimitError
from symlmg.fields import FLOAT, Array
from symlmg.fields.trace import MOST_NODES
from symlmg.games.game_problem import read_passive
from symlmg.inputs.limits import read_limits
from symlmg.inputs.reading import read_count, read_float
from symlmg.models.criteria import FiniteHorizon
from symlmg.models.policies import GaussianPolicy
from symlmg.planning.job_size import require_room, within_memory
from symlmg.planning.problem_structure import Bound, bind
from symlmg.planning.trajectory import Trajectory, read_guess, read_start

from .descent_loop import BAD_DERIVATIVES, BAD_START
from .descent_run import Search
from .kinks import Descent

NO_START = BAD_START, BAD_DERIVATIVES


def _first_search(controls: Any, x0: Array, steps: int, m: int) -> Search:
    n = len(x0)
    states, gains = np.zeros((steps + 1, n)), np.zeros((steps, m, 1 + n))
    controls = getattr(controls, "policy", controls)
    if isinstance(controls, GaussianPolicy):
        # A first rollout under feedback stays bounded where one of fixed controls would not.
        times = np.minimum(np.arange(steps), (controls.steps or 1) - 1)
        _, K, k = read_passive(controls, n, m).matrices(FLOAT, n)
        gains[:, :, 1:] = K[times] if K.ndim == 3 else K
        controls = -(k[times] if k.ndim == 2 else k)
    guess, states[0] = read_guess(controls, steps, m), x0
    guess[0] -= gains[0, :, 1:] @ x0
    return Search(states, guess, gains)


def _check_size(problem: Bound) -> None:
    n, m = problem.model.n, problem.model.m
    require_room(problem.steps * (m + 2) * (n + 2), f"{problem.steps:,} steps of {n} states and {m} controls")
    if problem.model.system is None and 2 * n * (n + m) * (2 * n + m) > MOST_NODES:
        raise LimitError(
            f"A sweep over {n} states and {m} controls would pass the limit of {MOST_NODES:,} operations; use a "
            "smaller model, or lqr."
        )


def _inside(limits: Array, share: float) -> Array:
    """Controls this far off their limits, in halves of a range that is finite."""
    lower, upper = np.nan_to_num(limits, posinf=0, neginf=0)
    has_lower, has_upper = np.isfinite(limits)
    return np.select(
        [has_lower & has_upper, has_upper], [lower + share * (upper - lower) / 2, upper - share], lower + share
    )


def _lengthened(search: Search, steps: int) -> Search:
    """With its middle step repeated, whose feedback holds the plant where neither end of the horizon matters."""
    own = len(search.controls)
    times = np.insert(np.arange(own + 1), own // 2, np.full(steps - own, own // 2))
    return Search(search.states[times], search.controls[times[:-1]], search.gains[times[:-1]])


def _other_starts(problem: Bound, descent: Descent, x0: Array) -> Iterator[Search]:
    """For when controls of zero give no finite cost: the plant may be unstable, or the cost infinite at zero."""
    steps, m, data = problem.steps, problem.model.m, problem.numbers.data
    search = _first_search(None, x0, min(4, steps), m)
    while (length := len(search.controls)) < steps:
        search = replace(descent, numbers=problem.numbers._replace(data=data[: length + 1]), spent=0).run(search)
        if search.status in NO_START:
            break
        search = _lengthened(search, min(2 * length, steps))
    else:
        yield search
    limits = read_limits(None, m) if problem.limits is None else problem.limits
    for share in 0.1 ** np.arange(7):
        yield _first_search(_inside(limits, share), x0, steps, m)


def _solve(
    problem: Bound, x0: Any, controls: Any, tolerance: float, max_iterations: int, *, second_order: bool
) -> Trajectory:
    _check_size(problem)
    model, start = problem.model, read_start(x0, problem.model.n)
    max_iterations = read_count(max_iterations, "max_iterations", least=1)
    tolerance = read_float(tolerance, "tolerance", above=0)
    descent = Descent(model, problem.numbers, max_iterations, tolerance, second_order)
    search = descent.run(_first_search(controls, start, problem.steps, model.m))
    if search.status in NO_START and controls is None:
        others = (replace(descent, spent=0).run(other) for other in _other_starts(problem, descent, start))
        search = next((other for other in others if other.status not in NO_START), search)
    cost, K = search.cost + problem.constant, search.gains[:, :, 1:]
    result = Trajectory(search.states, search.controls, cost, K, search.iterations, problem.limits)
    if not search.converged:
        raise search.refusal(result, max_iterations)
    return result


@within_memory
def ilqr(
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
    tolerance: float = 1e-9,
    max_iterations: int = 1000,
) -> Trajectory:
    """A locally optimal trajectory and its feedback gains.

    The trajectory and its cost are those with the noise at its mean; ``plan`` minimises an expected cost.
    A stationary point that is not a minimum is escaped, and the minimum may lie on a kink, as of ``Abs`` or ``Max``.
    A solve that stops short raises ``ConvergenceError``, whose ``last`` is the best trajectory.

    Parameters
    ----------
    system : a ``NonlinearSystem``, or a ``LinearSystem``
    cost : a SymPy expression in the state and the control; a ``GaussPoly`` of the state, or of both; their sum; or a
        list with one for each step. ``criterion.final`` is one of the state, or a matrix
    controls : the first guess: an array, an earlier result (see ``shifted``), or an affine policy
    limits : ``(lower, upper)`` for the controls
    parameters : ``{symbol or name: value}``, with one number or one for each time. Changing them never recompiles
    R : adds the cost ``u'Ru/2``
    x, u : for a ``LinearSystem``, the symbols that the cost is written in
    tolerance : stop when the cost would fall by less than this share of the part that the controls can change

    Examples
    --------
    >>> import sympy, symlmg as sl
    >>> x, u = sympy.symbols("x u")
    >>> bump = sl.FiniteHorizon(1, final=4 * sympy.exp(-x**2 / 2))
    >>> round(sl.ilqr(sl.NonlinearSystem([x + u], [x], [u]), u**2 / 2, bump, [0]).cost, 6)
    2.386294
    """
    problem = bind(system, cost, criterion, limits=limits, parameters=parameters, R=R, x=x, u=u)
    return _solve(problem, x0, controls, tolerance, max_iterations, second_order=False)


@within_memory
def ddp(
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
    tolerance: float = 1e-9,
    max_iterations: int = 1000,
) -> Trajectory:
    """``ilqr`` with the dynamics expanded to second order: fewer iterations near the optimum, each of them dearer."""
    problem = bind(system, cost, criterion, limits=limits, parameters=parameters, R=R, x=x, u=u)
    return _solve(problem, x0, controls, tolerance, max_iterations, second_order=True)
