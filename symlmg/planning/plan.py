"""``plan``: the affine feedback policy with the least exact expected cost.

Searches start from random bends of a direct route. They descend a smoothed cost and then the true one, and the best
results are bent again.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..algebra.gausspoly import GaussPoly
from ..codegen.routine import Pattern
from ..codegen.threads import in_pieces
from ..errors import IllPosedError, InputError
from ..fields import FLOAT, Array
from ..fields.matrices import float_definiteness, read_covariance, read_symmetric
from ..fields.reading import read_count
from ..games.problem import read_cost, read_costs
from ..models.criteria import FiniteHorizon, check_steps, varying
from ..models.linear import LinearSystem, read_linear
from ..models.policies import GaussianPolicy, read_limits
from . import descent_loop as loop
from .bends import Route
from .binding import joined_rows, linear_rows
from .moments import moments_of
from .search import Search
from .stages import Numbers, term_tables
from .trajectory import Trajectory, read_guess, read_horizon, read_start

#: The spread, in widths of the terms, of the smoothing.
SMOOTHING = 0.7
#: The range of the bends' sizes, in the same unit.
BENDS = (1.0, 8.0)
ROUNDS, ELITE = 3, 4
#: The weight of a control's excess over its limits, relative to its other curvature, in each final stage.
PENALTIES = (30.0, 1e3, 1e4)
FINAL_ITERATIONS = 3000


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Trajectory):
    """``states`` and ``controls`` are means, ``covariances`` are the state's, and ``cost`` is the exact expectation."""

    covariances: Array

    @cached_property
    def saturation(self) -> float:
        """The largest chance, over steps and controls, that feedback passes a limit by 1% of the largest control."""
        from scipy.special import ndtr

        if self.limits is None:
            return 0.0
        deviations = np.sqrt(np.maximum(np.diagonal(self.K @ self.covariances[:-1] @ self.K.mT, axis1=1, axis2=2), 0))
        gaps = np.array([self.controls - self.limits[0], self.limits[1] - self.controls])
        gaps += 0.01 * abs(self.controls).max(axis=0)
        return float(np.where(deviations > 1e-9, ndtr(-gaps / np.maximum(deviations, 1e-9)), 0).sum(axis=0).max())

    def exploring(self, cov: Any) -> GaussianPolicy:
        """The policy with Gaussian exploration added, which gives ``solve_lmg`` room to improve on it."""
        return GaussianPolicy(cov, K=self.K, k=self.policy.k, limits=self.limits)


class _Planner:
    def __init__(
        self,
        system: LinearSystem,
        costs: list[GaussPoly],
        criterion: FiniteHorizon,
        x0: Array,
        *,
        cov: Array,
        R: Array,
        limits: Array | None,
        headroom: bool,
    ) -> None:
        self.x0, self.cov, self.limits, self.discount = x0, cov, limits, float(criterion.discount)
        self.n, self.m, self.steps = n, m, steps = system.dim, system.control_dim, criterion.steps
        W = system.noise_moments(FLOAT)[1]
        rows = joined_rows([linear_rows(system, criterion), W.reshape(-1, n * n), R.reshape(-1, m * m)], steps)
        rows = np.broadcast_to(rows, (steps + 1, rows.shape[1]))
        pattern = Pattern(np.zeros(rows.shape[1]), (rows != 0).any(axis=0))
        layouts, self.tables = term_tables(costs)
        self.model = moments_of(n, m, pattern, layouts, limits is not None, bool(W.any() or cov.any()))
        bounds = np.zeros(2 * m) if limits is None else limits.ravel()
        self.rows = np.hstack([np.tile(bounds, (steps + 1, 1)), rows[:, pattern.varying]])

        matrices = rows[:steps, : n * (1 + n + m)].reshape(steps, n, -1)
        self.route = Route(costs, matrices, np.broadcast_to(R, (steps, m, m)), self.discount, x0)
        curvatures = np.diagonal(self.route.curvatures, axis1=1, axis2=2)
        self.stiffness = curvatures.max(axis=0) if headroom else np.zeros(m)

    def start(self, kicks: Array, parent: Search | None = None) -> Search:
        """The direct route or an earlier result, to be bent by kicks to the controls under the route's feedback."""
        n, m, model, gains = self.n, self.m, self.model, self.route.gains
        states, controls = np.zeros((self.steps + 1, model.state_size)), np.zeros((self.steps, model.control_size))
        states[:, :n] = self.x0 if parent is None else parent.states[:, :n]
        controls[:, :m] = kicks + (-gains[:, :, 0] if parent is None else parent.controls[:, :m])
        if model.noisy:
            states[0, n:], controls[:, m:] = self.cov.ravel(), gains[:, :, 1:].reshape(self.steps, -1)
        return Search(states, controls, gains.copy())

    def start_at(self, guess: Array) -> Search:
        search = self.start(np.zeros(guess.shape))
        search.controls[:, : self.m], search.gains[:] = guess, 0
        return search

    def numbers(self, smoothing: float, penalty: float, *, unlimited: bool = False) -> Numbers:
        weights = penalty * np.tile(self.stiffness, (self.steps + 1, 1))
        data = np.hstack([self.rows, weights, smoothing**2 * self.route.spreads.reshape(self.steps + 1, -1)])
        if unlimited:
            data[:, : 2 * self.m] = np.repeat([-np.inf, np.inf], self.m)
        return Numbers(np.ascontiguousarray(data), self.tables, self.discount)

    def explore(self, searches: list[Search]) -> None:
        """Every other search begins on the smoothed cost."""
        smoothed, true = self.numbers(SMOOTHING, PENALTIES[0]), self.numbers(0, PENALTIES[0])
        unlimited = [self.numbers(smoothing, 0, unlimited=True) for smoothing in (SMOOTHING, 0)]
        model = self.model

        def work(first: int, end: int) -> None:
            for i in range(first, end):
                if self.limits is not None and i % 4 < 2:
                    # Tight limits can clip a start until it never feels the wells, so half set out without them.
                    searches[i].improve(model, unlimited[i % 2], 25, 1e-3)
                if i % 2 == 0:
                    searches[i].improve(model, smoothed, 25, 1e-3)
                searches[i].improve(model, true, 60, 1e-4)

        seconds = 2e-8 * len(searches) * self.steps * model.operations
        in_pieces(work, len(searches), seconds, threaded=model.loop.is_compiled)

    def best_of(self, starts: int, guess: Array, rng: np.random.Generator) -> Search:
        """Half of the starts bend the direct route, and the others the best results of the rounds before."""
        done: list[Search] = []
        ends = [starts // 2 + starts * k // (2 * ROUNDS - 2) for k in range(ROUNDS - 1)]
        for indices in np.array_split(np.arange(starts), ends):
            sizes = BENDS[0] * (BENDS[1] / BENDS[0]) ** rng.random(len(indices))
            kicks = self.route.kicks(np.where(indices == 0, 0, sizes), rng)
            if parents := _distinct(done)[:ELITE]:
                searches = [self.start(kick / 2, parents[i % len(parents)]) for i, kick in enumerate(kicks)]
            else:
                # One search starts from the guess, or from doing nothing, in case the wells are not worth the trip.
                searches = [*map(self.start, kicks), self.start_at(guess)]
            self.explore(searches)
            done = sorted(done + searches, key=lambda search: search.cost)
        return done[0]

    def finished(self, best: Search) -> Plan:
        n, m, model = self.n, self.m, self.model
        penalised = model.noisy and model.limited
        if best.status not in (loop.BAD_START, loop.UNBOUNDED):
            for penalty in PENALTIES if penalised else PENALTIES[:1]:
                best.improve(model, self.numbers(0, penalty), FINAL_ITERATIONS, 1e-7 if penalised else 1e-10)
        if penalised:
            best = replace(best, cost=self._cost_without_penalty(best))
        K = best.controls[:, m:].reshape(-1, m, n) if model.noisy else best.gains[:, :, 1:]
        covariances = best.states[:, n:].reshape(-1, n, n) if model.noisy else np.zeros((self.steps + 1, n, n))
        result = Plan(best.states[:, :n], best.controls[:, :m], best.cost, K, best.iterations, self.limits, covariances)
        if best.status not in (loop.CONVERGED, loop.STALLED):
            raise best.refusal(result, FINAL_ITERATIONS)
        return result

    def _cost_without_penalty(self, search: Search) -> float:
        rollout = replace(search)
        rollout.improve(self.model, self.numbers(0, 0), 0, 1.0)
        return rollout.cost


def _distinct(ranked: list[Search]) -> list[Search]:
    """Without those that ended at about the cost of the one before."""
    later = [b for a, b in itertools.pairwise(ranked) if b.cost > a.cost + 1e-3 * abs(b.cost)]
    return ranked[:1] + later


def plan(
    system: Any,
    cost: Any,
    criterion: FiniteHorizon,
    x0: Any,
    *,
    R: Any,
    limits: Any = None,
    rng: Any = None,
    cov: Any = None,
    controls: Any = None,
    starts: int = 48,
    headroom: bool = True,
) -> Plan:
    """Minimise ``E sum(cost(x) + u'Ru/2) + E final(x)`` over affine feedback policies, with no sampling of the noise.

    Parameters
    ----------
    system : a ``LinearSystem``
    cost : a ``GaussPoly`` of the state, or a list with one for each step
    limits : ``(lower, upper)``. Mean controls obey them, and the policy clips. The cost is that of the unclipped
        policy, so it is exact to the extent that the result's ``saturation`` is small
    headroom : under noise, hold back means and gains so that clipping is rare. Without it only the means are
        limited, which often does better under heavy noise, but the cost is then too low
    rng : for the random starts. By default they are the same each time
    cov : the covariance of the first state
    controls : a guess to search from as well: an array or an earlier result
    starts : how many searches to run

    Examples
    --------
    >>> import symlmg as sl
    >>> cost = sl.quadratic(1)
    >>> result = sl.plan(sl.LinearSystem(1, 1, noise=1), cost, sl.FiniteHorizon(2, final=cost), 1, R=1)
    >>> round(result.cost, 6), result.K.ravel().round(6)
    (2.05, array([0.6, 0.5]))
    """
    if hasattr(system, "next_state") or not (system := read_linear(system)).is_gaussian:
        raise InputError(
            "plan needs linear dynamics and Gaussian noise, under which expectations are exact; use ilqr or cem."
        )
    steps, n, m = read_horizon(criterion), system.dim, system.control_dim
    running, R = read_costs(cost, n), read_symmetric(R, "R", m or None, varying=True)
    check_steps(criterion, varying(R=(R, 2)) | ({"cost": len(running)} if isinstance(running, tuple) else {}))
    if float_definiteness(R := FLOAT.array(R)) < 1:
        raise IllPosedError(
            "R is not positive definite, so the cost may be unbounded; give every control a positive cost."
        )
    costs = [*(running if isinstance(running, tuple) else [running] * steps), read_cost(criterion.final, n, "final")]
    cov = np.zeros((n, n)) if cov is None else FLOAT.array(read_covariance(cov, "cov", n))
    bounds = None if limits is None else read_limits(limits, m)
    planner = _Planner(system, costs, criterion, read_start(x0, n), cov=cov, R=R, limits=bounds, headroom=headroom)
    starts = read_count(starts, "starts", least=1, most=100_000)
    generator = np.random.default_rng(0 if rng is None else rng)
    return planner.finished(planner.best_of(starts, read_guess(controls, steps, m), generator))
