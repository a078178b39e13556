"""The plan for a linear system and costs in the closed class, whose expectations are exact until a control clips."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from symlmg.algebra.chances.normal import tail
from symlmg.errors import ConvergenceError, IllPosedError, LimitError
from symlmg.estimation.feedback import OutputFeedback
from symlmg.fields import FLOAT, Array
from symlmg.fields.covariances import propagated
from symlmg.fields.symbols import require_numbers
from symlmg.games.game_problem import read_cost, read_costs
from symlmg.inputs.limits import read_limits
from symlmg.inputs.matrices import float_definiteness, read_covariance, read_symmetric
from symlmg.inputs.types import Numbers
from symlmg.models.costs import Costs, effort, state_cost
from symlmg.models.criteria import FiniteHorizon, check_steps, varying
from symlmg.models.linear import LinearSystem
from symlmg.models.policies import GaussianPolicy
from symlmg.planning.problem_structure import linear_rows
from symlmg.planning.trajectories.descent import BAD_START, CONVERGED, UNBOUNDED
from symlmg.planning.trajectories.descent_run import Search
from symlmg.planning.trajectory import read_guess, read_horizon, read_start

from .beliefs import AffineLaw, BeliefProblem, Outcome
from .clipped_descent import best_law
from .hazards import watching
from .multistart import FINAL_ITERATIONS, PENALTY, Planner
from .plan_result import Plan
from .sampled_runs import FEWEST_RUNS, Sampler

#: The compiled sweep grows as the cube of the states and controls, to gigabytes at this many.
MOST_COORDINATES = 64
MOST_NUMBERS = 1_000_000_000
#: With fewer clipped controls than this in an average run, the cost is taken to be that without clipping.
NEVER_CLIPPED = 1e-10
#: With fewer than this, sampled runs would show no way to improve a law.
RARELY_CLIPPED = 1e-4
#: Clipping often favours the high gains that this share of the control cost would give.
CHEAP = 0.01
#: For ``headroom``, the later weights of a control's excess over its limits.
STIFF_PENALTIES = (1e3, 1e4)


@dataclass(frozen=True)
class _Solver:
    """Its methods return an outcome, and the search whose status says if that can be trusted."""

    problem: BeliefProblem
    guess: Array
    starts: int
    rng: np.random.Generator

    def solve(self, headroom: bool) -> tuple[Outcome, Search]:
        limits = self.problem.limits
        if limits is None or not self.problem.scatter[:-1].any():
            return self._exact(self.problem)
        sampler = Sampler(self.problem, limits, self.rng)
        return self._held_back(sampler) if headroom else self._clipped(sampler)

    def _exact(self, problem: BeliefProblem) -> tuple[Outcome, Search]:
        """For a problem in which no control that depends on noise has limits."""
        planner, penalty = Planner(problem), None if problem.limits is None else 0
        search = planner.best_of(self.starts, self.guess, self.rng, penalty)
        search = planner.continued(search, penalty, FINAL_ITERATIONS, 1e-10)
        return planner.outcome(search), search

    def _clipped(self, sampler: Sampler) -> tuple[Outcome, Search]:
        free, search = self._exact(replace(self.problem, limits=None))
        if search.converged and self._clips(free) < RARELY_CLIPPED:
            watcher = watching(sampler, [free.law])
            if not watcher.clips_hazards(free.law):
                return self._as_it_runs(free, watcher), search
        eager = Planner(replace(self.problem, R=CHEAP * self.problem.R, limits=None))
        hard = eager.outcome(eager.continued(search, None, 30, 1e-4)).law
        planner = Planner(self.problem)
        search = planner.continued(planner.best_of(self.starts, self.guess, self.rng, PENALTY), PENALTY, 60, 1e-7)
        held, bolder = planner.outcome(search), planner.outcome(planner.continued(search, 1, 30, 1e-4))
        firm = AffineLaw.of(held.law.centers, held.controls, free.law.K)
        law = best_law(sampler, [free.law, held.law, bolder.law, firm, hard])
        return watching(sampler, [law]).outcome(law), self._as_a_start(search)

    def _held_back(self, sampler: Sampler) -> tuple[Outcome, Search]:
        planner = Planner(self.problem)
        search = planner.best_of(self.starts, self.guess, self.rng, PENALTY)
        for penalty in (PENALTY, *STIFF_PENALTIES):
            search = planner.continued(search, penalty, FINAL_ITERATIONS, 1e-7)
        outcome = planner.outcome(planner.continued(search, 0, 0, 1))
        return self._as_it_runs(outcome, watching(sampler, [outcome.law])), self._as_a_start(search)

    def _as_a_start(self, search: Search) -> Search:
        """A penalised search only proposes a law, so it need not converge. Finite limits bound the true cost."""
        unbounded = search.status == UNBOUNDED and not np.isfinite(np.asarray(self.problem.limits)).all()
        return search if unbounded or search.status == BAD_START else replace(search, status=CONVERGED)

    def _as_it_runs(self, unclipped: Outcome, sampler: Sampler) -> Outcome:
        exact = self._clips(unclipped) < NEVER_CLIPPED and not sampler.clips_hazards(unclipped.law)
        return unclipped if exact else sampler.outcome(unclipped.law)

    def _clips(self, unclipped: Outcome) -> float:
        """How many controls pass a limit in an average run without clipping."""
        K, covariances = unclipped.law.K, (unclipped.covariances - self.problem.errors)[:-1]
        deviations = np.sqrt(abs(np.diagonal(propagated(K, covariances), axis1=1, axis2=2)))
        lower, upper = np.asarray(self.problem.limits)
        excess = np.array([lower - unclipped.controls, unclipped.controls - upper])
        return float(np.where(deviations == 0, excess > 0, tail(-excess / deviations, FLOAT)).sum())


def _check_size(steps: int, n: int, m: int, starts: int, *, sampled: bool) -> None:
    if n + m > MOST_COORDINATES:
        raise LimitError(
            f"system has {n + m} states and controls, past plan's limit of {MOST_COORDINATES}; reduce the model, "
            "or use lqr or lqg."
        )
    searched, simulated = (8 + starts) * (1 + n) * (n + 2 * m), 8 * FEWEST_RUNS * (1 + n) * (1 + m)
    if steps * max(searched, simulated * sampled) > MOST_NUMBERS:
        raise LimitError(
            f"A plan of {steps:,} steps from {starts:,} starts passes the limit of {MOST_NUMBERS:,} numbers; "
            "use fewer steps or starts."
        )


def _read_problem(
    system: LinearSystem, cost: Any, criterion: FiniteHorizon, x0: Any, *, R: Any, limits: Array | None, cov: Any
) -> BeliefProblem:
    steps, n, m = criterion.steps, system.dim, system.control_dim
    matrices = linear_rows(system, criterion).reshape(-1, n, 1 + n + m)
    running, R = read_costs(cost, n), read_symmetric(R, "R", m, varying=True)
    check_steps(criterion, varying(R=(R, 2)) | ({"cost": len(running)} if isinstance(running, tuple) else {}))
    costs = [*(running if isinstance(running, tuple) else [running] * steps), read_cost(criterion.final, n, "final")]
    cov = np.zeros((n, n)) if cov is None else read_covariance(cov, "cov", n)
    require_numbers("A planner", R, cov, *set(costs))
    if float_definiteness(R := FLOAT.array(R)) < 0:
        raise IllPosedError(
            "R is not positive semidefinite, so the cost may be unbounded; give no control a negative cost."
        )
    scatter = np.empty((steps + 1, n, n))
    scatter[0], scatter[1:] = cov, system.noise_moments(FLOAT)[1]
    return BeliefProblem(
        matrices=np.broadcast_to(matrices, (steps, n, 1 + n + m)),
        R=np.broadcast_to(R, (steps, m, m)),
        costs=costs,
        discount=float(criterion.discount),
        x0=read_start(x0, n),
        scatter=scatter,
        errors=np.broadcast_to(0.0, scatter.shape),
        limits=limits,
    )


def _policy(law: AffineLaw, problem: BeliefProblem) -> GaussianPolicy:
    (steps, _, m), (*running, final) = problem.sizes, problem.costs
    costs = Costs(partial(state_cost, tuple(running)), partial(effort, problem.R), final, steps, problem.discount)
    return GaussianPolicy.computed(np.zeros((m, m)), law.K, law.k, problem.limits, costs)


def _refusal(search: Search, result: Plan) -> Exception:
    if search.status == UNBOUNDED:
        return search.refusal(result, FINAL_ITERATIONS)
    if not np.isfinite(result.cost):
        return IllPosedError(
            "The expected cost overflows float64, as it does when an unstable plant escapes its controls for long. "
            "Shorten the horizon, or widen the limits."
        )
    return ConvergenceError(
        "plan stopped short of a minimum, as it can where rounding hides the cost's slope. Its best plan is "
        "error.last; continue with controls=error.last, or widen the narrowest terms.",
        result,
    )


def linear_plan(
    system: LinearSystem,
    cost: Any,
    criterion: FiniteHorizon,
    x0: Numbers,
    starts: int,
    rng: np.random.Generator,
    *,
    headroom: bool,
    R: Any,
    limits: Any,
    cov: Any,
    controls: Any,
) -> Plan:
    steps, n, m = read_horizon(criterion), system.dim, system.control_dim
    bounds = None if limits is None else read_limits(limits, m)
    _check_size(steps, n, m, starts, sampled=bounds is not None and not (system.noise is None and cov is None))
    stated = _read_problem(system, cost, criterion, x0, R=R, limits=bounds, cov=cov)
    problem, constant = stated.without_constants()
    if estimates := system.C is not None and problem.noisy:
        problem, estimator = problem.observed_by(system)
    solver = _Solver(problem, read_guess(controls, steps, m), starts, rng)
    with np.errstate(all="ignore"):
        found, search = solver.solve(headroom)
        policy = _policy(found.law, stated)
    result = Plan(
        states=found.states,
        controls=found.controls,
        cost=found.cost + constant,
        K=found.law.K,
        iterations=search.iterations,
        limits=bounds,
        covariances=found.covariances,
        standard_error=found.standard_error,
        saturation=found.saturation,
        controller=OutputFeedback(system, policy, *estimator) if estimates else policy,
    )
    if not (search.converged and np.isfinite(result.cost)):
        raise _refusal(search, result)
    return result
