"""``plan``: the affine feedback policy, clipped to its limits, with the least expected cost."""

from typing import Any

import numpy as np
import sympy

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.errors import IllPosedError
from symlmg.estimation.feedback import OutputFeedback
from symlmg.inputs.reading import read_count, read_flag, read_rng
from symlmg.inputs.types import Limits, Numbers, Seed, Values, Variables
from symlmg.models.criteria import FiniteHorizon
from symlmg.models.linear import read_linear
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.models.policies import GaussianPolicy

from .feedback.linear_plan import linear_plan
from .feedback.plan_result import Plan
from .job_size import within_memory
from .risk.flights import Bill
from .risk.obstacles import Regions
from .risk.task import RiskTask, read_task
from .risk.tuning import Tuner
from .trajectories.constraints import Relations
from .trajectories.ilqr import Dynamics, Guess, first_search
from .trajectory import Cost, read_horizon, read_start


def _is_of_the_state(cost: Any, n: int) -> bool:
    if isinstance(cost, list | tuple):
        return all(_is_of_the_state(item, n) for item in cost)
    if isinstance(cost, GaussPoly):
        return cost.dim <= n
    return not (isinstance(cost, sympy.Expr) and cost.free_symbols)


def _sampled_plan(task: RiskTask, x0: Numbers, controls: Guess, starts: int, rng: np.random.Generator) -> Plan:
    problem = task.plain
    start, m = read_start(x0, problem.model.n), problem.model.m
    first = first_search(controls, start, problem.steps, m)
    with np.errstate(all="ignore"):
        candidate, tally = Tuner(task, start, rng).solve(first, starts, is_guessed=controls is not None)
        found, score, search, estimator = tally.outcome(), tally.score, candidate.search, tally.pilot.estimator
    if not np.isfinite(score.cost):
        raise IllPosedError(
            "The expected cost is not finite: some runs overflow, or leave the domain of the formulas. Shorten the "
            "horizon, widen the limits, or avoid= the states that cause it."
        )
    bill = Bill(problem.model.structure.without_constraints(), problem.numbers, problem.steps, problem.constant)
    policy = GaussianPolicy.computed(np.zeros((m, m)), found.law.K, found.law.k, problem.limits, bill.costs)
    is_constrained = search.duals is not None
    return Plan(
        states=search.states if is_constrained else found.states,
        controls=search.controls if is_constrained else found.controls,
        cost=found.cost + problem.constant,
        K=found.law.K,
        iterations=search.iterations,
        limits=problem.limits,
        violation=search.breach.violation,
        covariances=found.covariances,
        standard_error=found.standard_error,
        saturation=found.saturation,
        risk=score.risk,
        risk_bound=score.bound,
        controller=OutputFeedback(task.system, policy, estimator.gains, estimator.innovation_covs)
        if estimator
        else policy,
    )


@within_memory
def plan(
    system: Dynamics,
    cost: Cost,
    criterion: FiniteHorizon,
    x0: Numbers,
    *,
    R: Numbers | None = None,
    limits: Limits | None = None,
    avoid: Regions = None,
    risk: float | None = None,
    constraints: Relations = None,
    final_constraints: Relations = None,
    parameters: Values | None = None,
    x: Variables | None = None,
    u: Variables | None = None,
    rng: Seed = None,
    cov: Numbers | None = None,
    controls: Guess = None,
    starts: int = 48,
    headroom: bool = False,
) -> Plan:
    """Minimise ``E sum(cost + u'Ru/2) + E final`` over affine feedback policies, within a risk of touching regions.

    The path and the gains are optimised together. The result's ``cost`` and ``risk`` are those of the policy as it
    runs, with its clipping, its estimator and the true dynamics. Where they have no closed form, they are measured on
    runs that took no part in choosing it. A risk that cannot be met raises ``IllPosedError``, with the least found.

    Parameters
    ----------
    system : a ``LinearSystem`` or a ``NonlinearSystem``, with Gaussian noise. If it has sensors, the policy acts on a
        Kalman estimate, as in ``lqg``
    cost : a ``GaussPoly`` or a SymPy expression, as for ``ilqr``, or a list with one for each step
    criterion : a ``FiniteHorizon``, whose ``final`` is a cost of the state
    x0, cov : the mean (n,) and the covariance (n, n) of the first state
    R : (m, m), or one for each step. It may be singular
    limits : ``(lower, upper)``, to which the controls are clipped
    avoid : a list of regions, such as ``box`` and ``polygon`` make. One that moves has symbols with a value for each
        time in ``parameters``, or is a list with a region for each time. Its ``softness`` is the deviation of its place
    risk : the most chance that a run touches any of them, at a step or on the line between two. The default is 0.01
    constraints, final_constraints : SymPy relations, as for ``ilqr``, which the planned means obey
    parameters, x, u : values for other symbols, and the symbols of a ``LinearSystem``, as for ``ilqr``
    rng : for the random starts and the sampled runs. By default they are the same each time
    controls : a guess to search from: an array (steps, m) or an earlier result
    starts : the most searches to run. A convex quadratic cost needs only one
    headroom : under noise, hold back means and gains so that clipping is rare, even though that costs more

    Returns
    -------
    A ``Plan``: the mean ``states`` (steps + 1, n) and ``controls`` (steps, m), ``cost``, ``risk`` and ``policy``

    Examples
    --------
    >>> import symlmg as sl
    >>> cost = sl.quadratic(1)
    >>> result = sl.plan(sl.LinearSystem(1, 1, noise=1), cost, sl.FiniteHorizon(2, final=cost), 1, R=1)
    >>> round(result.cost, 6), result.K.ravel().round(6)
    (2.05, array([0.6, 0.5]))
    """
    starts, headroom = read_count(starts, "starts", least=1, most=100_000), read_flag(headroom, "headroom")
    rng = read_rng(0 if rng is None else rng)
    shared: dict[str, Any] = {"R": R, "limits": limits, "cov": cov, "headroom": headroom}
    others: dict[str, Any] = {"avoid": avoid, "risk": risk, "parameters": parameters, "x": x, "u": u}
    others |= {"constraints": constraints, "final_constraints": final_constraints}
    if not isinstance(system, NonlinearSystem) and R is not None and all(value is None for value in others.values()):
        system, _ = read_linear(system), read_horizon(criterion)
        if system.is_gaussian and _is_of_the_state([cost, criterion.final], system.dim):
            return linear_plan(system, cost, criterion, x0, starts, rng, controls=controls, **shared)
    return _sampled_plan(read_task(system, cost, criterion, **shared, **others), x0, controls, starts, rng)
