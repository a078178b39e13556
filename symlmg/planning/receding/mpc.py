"""``mpc``: a controller that solves a planning problem at every step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from symlmg.fields import Array
from symlmg.inputs.limits import read_limits, read_safe
from symlmg.inputs.reading import read_count, read_flag, read_float
from symlmg.inputs.types import Limits, Numbers, Variables
from symlmg.models.criteria import FiniteHorizon
from symlmg.planning.problem_structure import Bound, bind
from symlmg.planning.risk.obstacles import Regions
from symlmg.planning.risk.task import read_task
from symlmg.planning.trajectories.constraints import Relations
from symlmg.planning.trajectories.ilqr import Dynamics, check_size
from symlmg.planning.trajectory import Cost, Trajectory, read_guess, read_horizon

from .control_bounds import with_bounds_as_limits
from .control_step import Fixed
from .controller import RecedingController
from .problem import RunTimeParameters, folded, with_kinks_rounded
from .references import Reference, References
from .warm_descent import Budget


def _ranges(symbols: tuple[Any, ...]) -> Array:
    """What their declared signs allow."""
    sides = [(0.0 if s.is_nonnegative else -np.inf, 0.0 if s.is_nonpositive else np.inf) for s in symbols]
    return np.array(sides or [(-np.inf, np.inf)])


def _references(problem: Bound, values: RunTimeParameters) -> References:
    references = References(problem)
    references.update({key: value for key, value in values.defaults.items() if key in references.places}, {})
    compiled_in = [key for key in values.served if str(key) not in map(str, references.symbols)]
    references.update({key: value for key, value in values.given.items() if key not in compiled_in}, {})
    return references


def mpc(
    system: Dynamics,
    cost: Cost,
    criterion: FiniteHorizon,
    *,
    controls: Numbers | Trajectory | None = None,
    limits: Limits | None = None,
    constraints: Relations = None,
    final_constraints: Relations = None,
    parameters: Mapping[Any, Reference] | None = None,
    R: Numbers | None = None,
    x: Variables | None = None,
    u: Variables | None = None,
    avoid: Regions = None,
    risk: float | None = None,
    cov: Numbers | None = None,
    headroom: bool = False,
    safe: Numbers | None = None,
    tolerance: float = 1e-9,
    constraint_tolerance: float = 1e-6,
    max_iterations: int = 100,
) -> RecedingController:
    """A receding-horizon controller: ``u = controller(x)`` plans from ``x``, and returns the plan's first control.

    It is compiled here, and never later. Each step starts from the last plan and does bounded work. It raises no error
    for a hard or a bad state: the control is always finite and within the limits, and ``status`` says where it is from.

    Parameters
    ----------
    system, cost, criterion, limits, final_constraints, R, x, u, tolerance, constraint_tolerance : as for ``ilqr``
    constraints : likewise, but those in the state alone are waived for the measured state, which no plan can change
    parameters : first values for the symbols, which any step may change: ``controller(x, parameters={goal: 2})``. A
        value is a number, one for each time of the horizon, or a function of an array of step numbers
    avoid, risk, headroom : as for ``plan``, and the regions' symbols are parameters. Nothing is sampled: a step is
        ``SOLVED`` if its plan's Gaussian chances of touching, summed over its horizon, are within ``risk``
    cov : (n, n), the covariance of the error in each state that it is given
    controls : the guess for a step that has no plan to start from: (m,), (steps, m), or an earlier result
    safe : the control (m,) when steps fail and the last plan has run out; by default the one nearest to zero
    max_iterations : the most in one step. The next step goes on from where they end

    Returns
    -------
    A ``RecedingController``, with ``status``, ``last`` and ``reset()``. ``simulate`` runs it; ``export`` writes it as C

    Examples
    --------
    >>> import sympy, symlmg as sl
    >>> x, u, goal = sympy.symbols("x u goal")
    >>> line = sl.NonlinearSystem([x + u], [x], [u])
    >>> controller = sl.mpc(line, (x - goal) ** 2, sl.FiniteHorizon(5), limits=(-1, 1), constraints=[x <= 2.5])
    >>> controller(0, goal=3), controller.status.name
    (array([1.]), 'SOLVED')
    >>> sl.simulate(line, controller, 0, steps=4).states.ravel().round(4)
    array([0. , 1. , 2. , 2.5, 2.5])
    """
    values = RunTimeParameters(parameters)
    read_horizon(criterion := values.in_discount(criterion))
    options: dict[str, Any] = {"constraints": constraints, "final_constraints": final_constraints}
    options |= {"limits": limits, "parameters": values, "R": R}
    if read_flag(headroom, "headroom") or any(option is not None for option in (avoid, risk, cov)):
        options |= {"avoid": avoid, "risk": risk, "cov": cov, "headroom": headroom}
        problem = read_task(system, cost, criterion, keep_symbols=True, x=x, u=u, **options).from_estimates()
    else:
        system, cost, criterion, x, u = folded(system, cost, criterion, x, u)
        problem = with_kinks_rounded(bind(system, cost, criterion, x=x, u=u, shows_edges=True, **options))
    check_size(problem := with_bounds_as_limits(problem))
    budget = Budget(
        min(read_count(max_iterations, "max_iterations", least=1), 2**31 - 1),
        read_float(tolerance, "tolerance", above=0),
        read_float(constraint_tolerance, "constraint_tolerance", above=0),
    )
    m = problem.model.m
    bounds, guess = read_limits(problem.limits, m), read_guess(controls, problem.steps, m)
    guess = guess[:1] if (guess == guess[0]).all() else guess
    fixed = Fixed(budget, read_safe(safe, bounds), guess, _ranges(problem.model.parameters), bounds)
    return RecedingController(problem, fixed, _references(problem, values))
