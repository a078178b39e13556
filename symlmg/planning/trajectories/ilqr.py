"""iLQR and DDP: a Riccati sweep on an expansion about the trajectory, then a line search."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from symlmg.codegen.ir.from_sympy import described
from symlmg.errors import IllPosedError, LimitError
from symlmg.fields import FLOAT, Array
from symlmg.games.game_problem import read_passive
from symlmg.inputs.limits import read_limits
from symlmg.inputs.reading import read_count, read_float
from symlmg.inputs.types import Limits, Numbers, Values, Variables
from symlmg.models.criteria import FiniteHorizon
from symlmg.models.linear import LinearSystem
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.models.policies import GaussianPolicy
from symlmg.models.protocols import ForeignSystem, HasPolicy
from symlmg.planning.job_size import require_room, within_memory
from symlmg.planning.problem_structure import Bound, bind
from symlmg.planning.trajectory import Cost, Trajectory, read_guess, read_start

from .constraints import Relations
from .descent import BAD_DERIVATIVES, BAD_START, INFEASIBLE, ROLLOUT
from .descent_run import Search
from .kinks import Descent
from .stiff_endings import STIFF, STIFFEST, approached

NO_START = BAD_START, BAD_DERIVATIVES
#: A path has run away if its second half grows to this many times its first.
RUNAWAY = 30.0
#: The shares of the controls' sizes by which a guess is moved before a problem is called infeasible.
NUDGES = (0.01, -0.3)
#: A sweep's matrices are on the stack.
MOST_COORDINATES = 128

Dynamics: TypeAlias = NonlinearSystem | LinearSystem | ForeignSystem
Guess: TypeAlias = Numbers | Trajectory | GaussianPolicy | HasPolicy | None


def first_search(controls: Any, x0: Array, steps: int, m: int) -> Search:
    n = len(x0)
    states, gains = np.zeros((steps + 1, n)), np.zeros((steps, m, 1 + n))
    states[0] = x0
    if controls is None:
        return Search(states, np.zeros((steps, m)), gains)
    if type(controls) is Trajectory and controls.K.shape == (steps, m, n):
        states[1:], gains[:, :, 1:], guess = controls.states[1:], controls.K, controls.controls.copy()
        guess[0] -= controls.K[0] @ (x0 - controls.states[0])
        return Search(states, guess, gains)
    controls = controls.policy if isinstance(controls, HasPolicy) else controls
    if isinstance(controls, GaussianPolicy):
        # A first rollout under feedback stays bounded where one of fixed controls would not.
        times = np.minimum(np.arange(steps), (controls.steps or 1) - 1)
        _, K, k = read_passive(controls, n, m).matrices(FLOAT, n)
        gains[:, :, 1:] = K[times] if K.ndim == 3 else K
        controls = -(k[times] if k.ndim == 2 else k)
    guess = read_guess(controls, steps, m)
    guess[0] -= gains[0, :, 1:] @ x0
    return Search(states, guess, gains)


def check_size(problem: Bound) -> None:
    n, m = problem.model.n, problem.model.m
    require_room(problem.steps * (2 * m + 3) * (n + 2), "The trajectory and its gains")
    if n + m > MOST_COORDINATES:
        raise LimitError(
            f"system has {n + m} states and controls, past the limit of {MOST_COORDINATES}; reduce it, or use lqr."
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
    search = first_search(None, x0, min(4, steps), m)
    while (length := len(search.controls)) < steps:
        search = replace(descent, numbers=problem.numbers._replace(data=data[: length + 1]), spent=0).run(search)
        if search.status in NO_START:
            break
        search = _lengthened(search, min(2 * length, steps))
    else:
        yield search
    limits = read_limits(None, m) if problem.limits is None else problem.limits
    for share in 0.1 ** np.arange(7):
        yield first_search(_inside(limits, share), x0, steps, m)


def _runs_away(problem: Bound, first: Search) -> bool:
    (run := first.copy()).improve(problem.model, problem.numbers, ROLLOUT)
    sizes = abs(run.states).max(axis=1)
    return bool(sizes[-1] > RUNAWAY * sizes[: len(sizes) // 2 + 1].max() > 0)


def _nudged(first: Search, found: Search) -> Iterator[Search]:
    sizes, rng = abs(found.controls).max(axis=0), np.random.default_rng(0)
    for share in NUDGES:
        nudge = share * np.where(sizes > 0, sizes, 1.0) * rng.uniform(0.5, 1, first.controls.shape)
        yield replace(first.copy(), controls=first.controls + nudge)


def _second_opinion(problem: Bound, descent: Descent, first: Search, found: Search) -> Search:
    """Where the first path misleads: it runs away, and so spoils every scale; or it is exactly between two ways out."""
    if _runs_away(problem, first):
        other = replace(descent, spent=0).run(next(_other_starts(problem, descent, first.states[0])))
        if other.converged and not (found.converged and found.cost < other.cost):
            return other
    if found.status == INFEASIBLE and problem.model.curves:
        others = (replace(descent, spent=0).run(other) for other in _nudged(first, found))
        return next((other for other in others if other.converged), found)
    return found


def infeasibility(problem: Bound, search: Search) -> IllPosedError:
    _, t, index, amount = search.breach
    name = "constraints" if index < len(problem.model.structure.constraints) else "final_constraints"
    relation = described(problem.model.constraints[index].relation)
    return IllPosedError(
        f"The problem is infeasible: {relation}, in {name}, is still broken by {amount:.3g} at step {t}, and no nearby "
        "trajectory does better. Relax it or the limits, lengthen the horizon, or pass controls= that meet it."
    )


def solve_bound(
    problem: Bound,
    x0: Numbers,
    controls: Guess,
    tolerances: tuple[float, float],
    iterations: int,
    *,
    second_order: bool,
) -> Trajectory:
    check_size(problem)
    model, start = problem.model, read_start(x0, problem.model.n)
    iterations = min(read_count(iterations, "max_iterations", least=1), 2**31 - 1)
    tolerance = read_float(tolerances[0], "tolerance", above=0)
    constraint_tolerance = read_float(tolerances[1], "constraint_tolerance", above=0)
    descent = Descent(model, problem.numbers, iterations, tolerance, second_order, constraint_tolerance)
    search = descent.run(first_search(controls, start, problem.steps, model.m))
    if search.status in NO_START and controls is None:
        others = (replace(descent, spent=0).run(other) for other in _other_starts(problem, descent, start))
        search = next((other for other in others if other.status not in NO_START), search)
    elif model.constraint_count or not search.converged:
        search = _second_opinion(problem, descent, first_search(controls, start, problem.steps, model.m), search)
    if search.stiffness > (STIFFEST if search.converged else STIFF):
        search = approached(descent, first_search(controls, start, problem.steps, model.m), search)
    if search.status == INFEASIBLE:
        raise infeasibility(problem, search)
    cost, K, violation = search.cost + problem.constant, search.gains[:, :, 1:], search.breach.violation
    result = Trajectory(search.states, search.controls, cost, K, search.iterations, problem.limits, violation=violation)
    if not search.converged:
        raise search.refusal(result, iterations)
    return result


@within_memory
def ilqr(
    system: Dynamics,
    cost: Cost,
    criterion: FiniteHorizon,
    x0: Numbers,
    *,
    controls: Guess = None,
    limits: Limits | None = None,
    constraints: Relations = None,
    final_constraints: Relations = None,
    parameters: Values | None = None,
    R: Numbers | None = None,
    x: Variables | None = None,
    u: Variables | None = None,
    tolerance: float = 1e-9,
    constraint_tolerance: float = 1e-8,
    max_iterations: int = 1000,
) -> Trajectory:
    """A locally optimal trajectory and its feedback gains.

    The trajectory and its cost are those with the noise at its mean; ``plan`` minimises an expected cost.
    A stationary point that is not a minimum is escaped, and the minimum may lie on a kink, as of ``Abs`` or ``Max``.
    A solve that stops short raises ``ConvergenceError``, whose ``last`` is the best trajectory. Constraints that
    cannot be met raise ``IllPosedError``, which names one and its step.

    Parameters
    ----------
    system : a ``NonlinearSystem``, or a ``LinearSystem``, with n states and m controls
    cost : a SymPy expression in the state and the control; a ``GaussPoly`` of the state, or of both; their sum; or a
        list with one for each step
    criterion : a ``FiniteHorizon``. Its ``final`` is a cost of the state, or a matrix
    x0 : the first state (n,)
    controls : the first guess: an array (steps, m), an earlier result (see ``shifted``), or an affine policy
    limits : ``(lower, upper)`` for the controls. They hold exactly, in the policy too
    constraints : SymPy equalities and inequalities in the state and the control, which hold at every step. Those in
        the state alone hold for the first and the last state too
    final_constraints : the same for the last state only
    parameters : ``{symbol or name: value}``, with one number or one for each time. Changing them never recompiles
    R : (m, m), or one for each step; adds the cost ``u'Ru/2``
    x, u : for a ``LinearSystem``, the symbols that the cost and the constraints are written in
    tolerance : stop when the cost would fall by less than this share of the part that the controls can change
    constraint_tolerance : the most by which a relation's sides may miss, in their own units. Where the sides stay
        below one it is a share of their size, and it is never less than their rounding error
    max_iterations : the most sweeps

    Returns
    -------
    A ``Trajectory``: ``states`` (steps + 1, n), ``controls`` (steps, m), ``cost``, ``K``, ``policy``, ``violation``

    Examples
    --------
    >>> import sympy, symlmg as sl
    >>> x, u = sympy.symbols("x u")
    >>> line = sl.NonlinearSystem([x + u], [x], [u])
    >>> round(sl.ilqr(line, u**2 / 2, sl.FiniteHorizon(1, final=4 * sympy.exp(-x**2 / 2)), [0]).cost, 6)
    2.386294
    >>> result = sl.ilqr(line, x, sl.FiniteHorizon(3), 0, constraints=[abs(u) <= 1], final_constraints=[x >= 2])
    >>> result.states.ravel().round(6) + 0, result.violation < 1e-8
    (array([0., 0., 1., 2.]), True)
    """
    options = {"constraints": constraints, "final_constraints": final_constraints, "shows_edges": True}
    problem = bind(system, cost, criterion, limits=limits, parameters=parameters, R=R, x=x, u=u, **options)
    return solve_bound(problem, x0, controls, (tolerance, constraint_tolerance), max_iterations, second_order=False)


@within_memory
def ddp(
    system: Dynamics,
    cost: Cost,
    criterion: FiniteHorizon,
    x0: Numbers,
    *,
    controls: Guess = None,
    limits: Limits | None = None,
    constraints: Relations = None,
    final_constraints: Relations = None,
    parameters: Values | None = None,
    R: Numbers | None = None,
    x: Variables | None = None,
    u: Variables | None = None,
    tolerance: float = 1e-9,
    constraint_tolerance: float = 1e-8,
    max_iterations: int = 1000,
) -> Trajectory:
    """``ilqr`` with the dynamics expanded to second order: fewer iterations near the optimum, each of them dearer.

    Parameters
    ----------
    system, cost, criterion, x0, controls, limits, constraints, final_constraints, parameters, R, x, u : as for ``ilqr``
    tolerance, constraint_tolerance, max_iterations : likewise

    Returns
    -------
    A ``Trajectory``, whose ``K`` (steps, m, n) is the slope of the optimal control in the state

    Examples
    --------
    >>> import sympy, symlmg as sl
    >>> x, u = sympy.symbols("x u")
    >>> round(sl.ddp(sl.NonlinearSystem([x - u**2], [x], [u]), u**2, sl.FiniteHorizon(1, final=x**2), 3).cost, 6)
    2.75
    """
    options = {"constraints": constraints, "final_constraints": final_constraints, "shows_edges": True}
    problem = bind(system, cost, criterion, limits=limits, parameters=parameters, R=R, x=x, u=u, **options)
    return solve_bound(problem, x0, controls, (tolerance, constraint_tolerance), max_iterations, second_order=True)
