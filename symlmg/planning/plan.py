"""``plan``: the affine feedback policy with the least exact expected cost.

A linear-quadratic stand-in, which keeps the polynomial costs and pulls towards the wells, gives a direct route and
the natural ways of bending it. Searches start from random bends, descend a smoothed cost and then the true one,
and the best results are bent again.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr

from ..algebra.bounds import heights, whitened
from ..algebra.gausspoly import GaussPoly
from ..algebra.terms import derivatives
from ..codegen.routine import Pattern
from ..codegen.threads import in_pieces
from ..errors import IllPosedError, InputError
from ..fields import FLOAT, Array
from ..fields.matrices import float_definiteness, read_covariance, read_symmetric
from ..fields.reading import read_count
from ..games.problem import read_cost, read_costs
from ..lq.recursion import Stages, backward
from ..models.criteria import FiniteHorizon, check_steps, varying
from ..models.linear import read_linear
from ..models.policies import GaussianPolicy, read_limits
from . import descent_loop as loop
from .differentiable import joined_rows, linear_rows
from .ilqr import refusal, run
from .moments import moments_of
from .stages import term_tables
from .trajectory import Trajectory, read_guess, read_horizon, read_start

#: The spread, in widths of the terms, of the smoothing in each stage of a search.
SMOOTHING = (0.7, 0.0)
#: The range of the bends' sizes, in the same unit.
BENDS = (1.0, 8.0)
ROUNDS, ELITE = 3, 4
#: The weight of a control's excess over its limits, relative to its other curvature, in each final stage.
PENALTIES = (30.0, 1e3, 1e4)


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Trajectory):
    """``states`` and ``controls`` are means, ``covariances`` are the state's, and ``cost`` is the exact expectation."""

    covariances: Array

    @cached_property
    def saturation(self) -> float:
        """The largest chance, over steps and controls, that feedback passes a limit by 1% of the largest control."""
        if self.limits is None:
            return 0.0
        deviations = np.sqrt(np.maximum(np.diagonal(self.K @ self.covariances[:-1] @ self.K.mT, axis1=1, axis2=2), 0))
        gaps = np.array([self.controls - self.limits[0], self.limits[1] - self.controls])
        gaps += 0.01 * abs(self.controls).max(axis=0)
        return float(np.where(deviations > 1e-9, ndtr(-gaps / np.maximum(deviations, 1e-9)), 0).sum(axis=0).max())

    def exploring(self, cov: Any) -> GaussianPolicy:
        """The policy with Gaussian exploration added, which gives ``solve_lmg`` room to improve on it."""
        return GaussianPolicy(cov, K=self.K, k=self.policy.k, limits=self.limits)


@dataclass
class _Search:
    states: Array
    controls: Array
    gains: Array
    cost: float = np.inf
    status: int = loop.RUNNING
    iterations: int = 0


class _Problem:
    def __init__(
        self,
        system: Any,
        costs: list[GaussPoly],
        criterion: FiniteHorizon,
        x0: Array,
        cov: Array,
        R: Array,
        limits: Array | None,
        headroom: bool,
    ) -> None:
        self.costs = costs
        self.x0 = x0
        self.cov = cov
        self.limits = limits
        self.discount = float(criterion.discount)
        self.n, self.m, self.steps = n, m, steps = system.dim, system.control_dim, criterion.steps
        W = system.noise_moments(FLOAT)[1]
        rows = joined_rows([linear_rows(system, criterion), W.reshape(-1, n * n), R.reshape(-1, m * m)], steps)
        rows = np.broadcast_to(rows, (steps + 1, rows.shape[1]))
        self.matrices = rows[:steps, : n * (1 + n + m)].reshape(steps, n, -1)
        self.R = rows[:steps, -m * m :].reshape(steps, m, m)
        pattern = Pattern(np.zeros(rows.shape[1]), (rows != 0).any(axis=0))
        layouts, self.tables = term_tables(costs)
        self.model = moments_of(n, m, pattern, layouts, limits is not None, bool(W.any() or cov.any()))
        bounds = np.zeros(2 * m) if limits is None else limits.ravel()
        self.rows = np.hstack([np.tile(bounds, (steps + 1, 1)), rows[:, pattern.varying]])
        self.route, self.curvatures = self._direct_route()
        self.stiffness = headroom * np.diagonal(self.curvatures, axis1=1, axis2=2).max(axis=0)
        self.bends = np.linalg.cholesky(np.linalg.inv(self.curvatures))
        self.spreads = self._spreads()

    def _stand_in(self, cost: GaussPoly) -> Array:
        """A convex form in ``[1, x - x0]``: the smooth terms' expansion, and a spring to each well."""
        form = np.zeros((1 + self.n,) * 2)
        for block in cost.blocks(FLOAT):
            if block.rank:
                rows = whitened(block)
                rows[..., 0] += rows[..., 1:] @ self.x0
                depths = np.where(block.basis.degree == 0, np.maximum(-block.coefficients[:, 0], 0), 0)
                form += np.einsum("j,jab,jac->bc", depths, rows, rows)
            else:
                _, gradient, hessian = (part.sum(axis=(0, 1)) for part in derivatives(block, self.x0[None], 2, FLOAT))
                curvatures, axes = np.linalg.eigh(hessian)
                form[1:, 1:] += (axes * np.maximum(curvatures, 0)) @ axes.T
                form[0, 1:] += gradient
                form[1:, 0] += gradient
        return form

    def _direct_route(self) -> tuple[Array, Array]:
        """The stand-in's gains on ``[1, x - x0]``, and its curvature in each step's control."""
        n, m, steps = self.n, self.m, self.steps
        forms = {cost: self._stand_in(cost) for cost in set(self.costs)}
        F, H = np.zeros((steps, 1 + n, 1 + n + m)), np.zeros((steps, 1 + n + m, 1 + n + m))
        F[:, 0, 0], F[:, 1:] = 1, self.matrices
        F[:, 1:, 0] += self.matrices[:, :, 1 : 1 + n] @ self.x0 - self.x0
        H[:, : 1 + n, : 1 + n], H[:, 1 + n :, 1 + n :] = [forms[cost] for cost in self.costs[:-1]], self.R
        gains, values, _ = backward(
            Stages(F, H, np.zeros((1, n, n)), np.array(self.discount)), forms[self.costs[-1]], steps, FLOAT
        )
        return gains, self.R + self.discount * F[:, :, 1 + n :].mT @ values[1:] @ F[:, :, 1 + n :]

    def _spreads(self) -> Array:
        """The covariances of random bends, scaled, with the bends, so that they reach one typical width of the
        terms.
        """
        n, covs = self.n, np.zeros((self.steps + 1, self.n, self.n))
        closed = self.matrices[:, :, 1 : 1 + n] - self.matrices[:, :, 1 + n :] @ self.route[:, :, 1:]
        kicks = self.matrices[:, :, 1 + n :] @ self.bends
        for t in range(self.steps):
            covs[t + 1] = closed[t] @ covs[t] @ closed[t].T + kicks[t] @ kicks[t].T
        reaches = [np.ones(0)]
        for block in (block for cost in dict.fromkeys(self.costs) for block in cost.blocks(FLOAT) if block.rank):
            slopes = whitened(block)[heights(block)[0] > 0, :, 1:]
            reaches.append(np.tensordot(slopes.mT @ slopes, covs, ([1, 2], [1, 2])).max(axis=1) / block.rank)
        reach = np.concatenate(reaches)
        scale = 1 / np.median(reach[reach > 0]) if (reach > 0).any() else 1.0
        self.bends *= np.sqrt(scale)
        return covs * scale

    def start(self, kicks: Array, parent: _Search | None = None) -> _Search:
        """The direct route or an earlier result, to be bent by kicks to the controls under the stand-in's feedback."""
        n, m, model = self.n, self.m, self.model
        states = np.zeros((self.steps + 1, model.state_size))
        controls = np.zeros((self.steps, model.control_size))
        states[:, :n], controls[:, :m] = (
            (self.x0, -self.route[:, :, 0]) if parent is None else (parent.states[:, :n], parent.controls[:, :m])
        )
        controls[:, :m] += kicks
        if model.noisy:
            states[0, n:], controls[:, m:] = self.cov.ravel(), self.route[:, :, 1:].reshape(self.steps, -1)
        return _Search(states, controls, self.route.copy())

    def descend(
        self, search: _Search, smoothing: float, penalty: float, iterations: int, tolerance: float, free: bool = False
    ) -> None:
        weights = penalty * np.tile(self.stiffness, (self.steps + 1, 1))
        data = np.hstack([self.rows, weights, smoothing**2 * self.spreads.reshape(self.steps + 1, -1)])
        if free:
            data[:, : 2 * self.m] = np.repeat([-np.inf, np.inf], self.m)
        numbers = (data, self.tables, self.discount)
        path = (search.states, search.controls)
        search.status, progress = run(self.model, numbers, path, search.gains, iterations, tolerance, False, eager=True)
        search.cost = np.inf if np.isnan(progress[0]) else float(progress[0])
        search.iterations += int(progress[3])

    def explore(self, searches: list[_Search], stages: list[tuple[float, ...]]) -> None:
        def work(first: int, end: int) -> None:
            for i, search, smoothings in zip(range(first, end), searches[first:end], stages[first:end]):
                if self.limits is not None and i % 4 < 2:
                    # Tight limits can clip a start until it never feels the wells, so half set out without them.
                    self.descend(search, smoothings[0], 0, 25, 1e-3, free=True)
                for smoothing in smoothings:
                    self.descend(search, smoothing, PENALTIES[0], 25 if smoothing else 60, 1e-3 if smoothing else 1e-4)

        self.model.compiled  # noqa: B018 (made once, before the threads start)
        in_pieces(work, len(searches), 2e-8 * len(searches) * self.steps * self.model.operations)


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
    problem = _Problem(
        system,
        costs,
        criterion,
        read_start(x0, n),
        cov,
        R,
        None if limits is None else read_limits(limits, m),
        headroom,
    )
    starts = read_count(starts, "starts", least=1, most=100_000)
    generator = np.random.default_rng(0 if rng is None else rng)

    done: list[_Search] = []
    for numbers in np.array_split(
        np.arange(starts), [starts // 2 + starts * k // (2 * ROUNDS - 2) for k in range(ROUNDS - 1)]
    ):
        sizes = BENDS[0] * (BENDS[1] / BENDS[0]) ** generator.random(len(numbers)) * (numbers > 0)
        kicks = sizes[:, None, None] * (problem.bends @ generator.standard_normal((len(numbers), steps, m, 1)))[..., 0]
        parents = [s for i, s in enumerate(done) if not i or s.cost > done[i - 1].cost + 1e-3 * abs(s.cost)][:ELITE]
        searches = [
            problem.start(kick / 2, parents[i % len(parents)]) if parents else problem.start(kick)
            for i, kick in enumerate(kicks)
        ]
        if not done:
            # One search starts from the guess, or from doing nothing, in case the wells are not worth the trip.
            searches.append(problem.start(np.zeros((steps, m))))
            searches[-1].controls[:, :m], searches[-1].gains[:] = read_guess(controls, steps, m), 0
        problem.explore(searches, [SMOOTHING[i % 2 :] for i in range(len(searches))])
        done = sorted(done + searches, key=lambda search: search.cost)
    return _finished(problem, done[0])


def _finished(problem: _Problem, best: _Search) -> Plan:
    n, m, model = problem.n, problem.m, problem.model
    if best.status not in (loop.BAD_START, loop.UNBOUNDED):
        for penalty in PENALTIES if model.noisy and model.limited else PENALTIES[:1]:
            problem.descend(best, 0, penalty, 3000, 1e-7 if model.noisy and model.limited else 1e-10)
    status = best.status
    if model.noisy and model.limited:
        problem.descend(best, 0, 0, 0, 1)
    K = best.controls[:, m:].reshape(-1, m, n) if model.noisy else best.gains[:, :, 1:]
    covariances = best.states[:, n:].reshape(-1, n, n) if model.noisy else np.zeros((problem.steps + 1, n, n))
    result = Plan(best.states[:, :n], best.controls[:, :m], best.cost, K, best.iterations, problem.limits, covariances)
    if status not in (loop.CONVERGED, loop.STALLED):
        raise refusal(status, result, 3000)
    return result
