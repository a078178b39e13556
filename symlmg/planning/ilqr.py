"""iLQR and DDP: a Riccati sweep on an expansion about the trajectory, then a line search."""

from typing import Any

import numpy as np

from ..fields import FLOAT, Array
from ..fields.reading import read_count, read_float
from ..games.problem import read_passive
from ..models.criteria import FiniteHorizon
from ..models.policies import GaussianPolicy
from .binding import Bound, bind
from .search import Search
from .trajectory import Trajectory, read_guess, read_start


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


def _solve(
    problem: Bound, x0: Any, controls: Any, tolerance: float, max_iterations: int, *, second_order: bool
) -> Trajectory:
    model = problem.model
    search = _first_search(controls, read_start(x0, model.n), problem.steps, model.m)
    max_iterations = read_count(max_iterations, "max_iterations", least=1)
    tolerance = read_float(tolerance, "tolerance", above=0)
    search.improve(model, problem.numbers, max_iterations, tolerance, second_order=second_order)
    K = search.gains[:, :, 1:]
    result = Trajectory(search.states, search.controls, search.cost, K, search.iterations, problem.limits)
    if not search.converged:
        raise search.refusal(result, max_iterations)
    return result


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
    """A locally optimal trajectory and its feedback gains. Noise is ignored; ``plan`` accounts for it.

    A stationary point that is not a minimum is escaped. A solve that stops short raises ``ConvergenceError``,
    whose ``last`` is the best trajectory.

    Parameters
    ----------
    system : a ``NonlinearSystem``, or a ``LinearSystem``
    cost : a SymPy expression in the state and the control; a ``GaussPoly`` of the state, or of both; or a list with
        one for each step. ``criterion.final`` is one of the state, or a matrix
    controls : the first guess: an array, an earlier result (see ``shifted``), or an affine policy
    limits : ``(lower, upper)`` for the controls
    parameters : ``{symbol: value}``, with one number or one for each time. Changing them never recompiles
    R : adds the cost ``u'Ru/2``
    x, u : for a ``LinearSystem``, the symbols that the cost is written in
    tolerance : stop when the cost is expected to fall by less than this share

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
