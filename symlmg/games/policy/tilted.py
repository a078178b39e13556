"""The controller's policy ``passive(u | x) exp(-Q(x, u)) / Z(x)``, and the adversary's factor ``exp(+Q)``."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from symlmg.algebra.canonical import merge, quadratic_form
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.numeric.evaluation import read_points
from symlmg.algebra.recipes import Recipe
from symlmg.algebra.terms import Blocks
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, symbols_in
from symlmg.fields.choice import require_numbers
from symlmg.fields.linalg import definiteness
from symlmg.games.values.lazy_values import Solver
from symlmg.games.values.transitions import Dynamics
from symlmg.games.values.value_traces import action_segments, varying_in_control
from symlmg.inputs.limits import read_limits
from symlmg.inputs.reading import read_array, read_flag, read_rng
from symlmg.lq.conditions import Conditions, characteristic, joined, positive
from symlmg.models.costs import Costs, state_cost
from symlmg.models.criteria import read_step
from symlmg.models.linear import LinearSystem, read_pairs
from symlmg.models.policies import GaussianPolicy
from symlmg.models.records import Record, Timeline

from .averages import integrals
from .compiled_objective import Kernels, Landscape
from .global_mode import find_modes, improper
from .importance_sampling import Energy, require_room, sampled, truncated

#: When steps share no terms, tables are made for as many steps at a time as have about this many.
WINDOW_TERMS = 200_000
#: States handled at a time.
BATCH = 4096
SHORT_HORIZON = 4


def _action_terms(
    field: Field, value: Blocks, system: LinearSystem, passive: GaussianPolicy, discount: Array, t: int
) -> Blocks:
    blocks = Dynamics(system, passive, field).action_terms(value, t)
    return merge([block.scaled(field.array(discount)) for block in blocks], field)


def _varying_terms(field: Field, blocks: Blocks, n: int) -> Blocks:
    return tuple(varying_in_control(block, n) for block in blocks)


def _whole(Q: GaussPoly, land: Landscape, v: Array) -> Array:
    """The passive penalty of points ``v`` (states, count, m), plus ``Q`` at their controls held to the limits."""
    u = (land.mean[:, None] + v @ land.scale.T).clip(*land.limits)
    pairs = np.concatenate([land.x[:, None].repeat(v.shape[1], axis=1), u], axis=2)
    return ((v @ land.precision) * v).sum(axis=-1) / 2 + Q(pairs).reshape(v.shape[:2])


@dataclass(frozen=True, eq=False, repr=False)
class _Player(Record):
    solver: Solver

    def _shown(self) -> list[tuple[str, Any]]:
        return [("states", self.dim), ("controls", self.control_dim), ("steps", self.steps)]

    @property
    def steps(self) -> int | None:
        return self.solver.game.steps

    @property
    def dim(self) -> int:
        return self.solver.game.system.dim

    @property
    def control_dim(self) -> int:
        return self.solver.game.system.control_dim

    @property
    def free_symbols(self) -> frozenset[Any]:
        return self.solver.free_symbols

    def _action_value(self, t: int) -> GaussPoly:
        game = self.solver.game
        data = (game.system, game.passive, game.criterion.discount, t)
        return GaussPoly(Recipe(_action_terms, self.dim + self.control_dim, (self.solver.following(t).recipe,), data))

    @cached_property
    def _action_values(self) -> Timeline[GaussPoly]:
        return Timeline(self._action_value, 1 if self.steps is None else self.steps, "action values")

    def action_value(self, t: int | None = None) -> GaussPoly:
        """``Q(x, u) = discount * E v(x+)``, as a function of the state followed by the control."""
        return self._action_values[read_step(t, self.steps)]


class Adversary(_Player):
    """The optimal adversary undoes the controller's tilt, so the control that is applied is a passive one."""

    def log_factor(self, x: Any, u: Any, t: int | None = None) -> Array:
        """The log of the factor by which the adversary multiplies the controller's density."""
        x, u, shape = read_pairs(x, u, self.dim, self.control_dim)
        return self.action_value(t)(np.hstack([x, u])).reshape(shape)[()]

    @cached_property
    def _passive(self) -> GaussianPolicy:
        passive = self.solver.game.passive
        K = np.zeros((self.control_dim, self.dim), int) if passive.K is None else passive.K
        return GaussianPolicy(passive.cov, K=K, k=passive.k, limits=passive.limits)

    def mode(self, x: Any, t: int | None = None, *, limits: Any = None) -> Array:
        return self._passive.mode(x, t, limits=limits)

    __call__ = mode

    def mean(self, x: Any, t: int | None = None, *, limits: Any = None) -> Array:
        return self._passive.mean(x, t, limits=limits)

    def sample(self, x: Any, t: int | None = None, rng: Any = None, *, limits: Any = None) -> Array:
        return self._passive.sample(x, t, rng, limits=limits)


class GamePolicy(_Player):
    """Every method takes states ``(..., n)``. With ``limits``, the density is cut off at them and normalised again.

    Without them, a passive policy that clips its controls is tilted as it is: some of the probability then lies on its
    limits, and ``log_density`` describes the rest. The mode is the best control within the limits in both cases.
    """

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether all costs are quadratic, so that ``gaussian``, ``K``, ``k`` and ``cov`` exist."""
        game = self.solver.game
        functions = (*game.costs, game.final) if self.steps is not None else (getattr(self.solver, "known", game.cost),)
        return all(block.is_polynomial and block.basis.degree <= 2 for f in functions for block in f.blocks())

    def _stiffness(self, t: int) -> tuple[Array, Array]:
        """``Q`` as a quadratic form, and a matrix whose eigenvalues are all positive if the policy is proper."""
        field, n, m = self.solver.field, self.dim, self.control_dim
        form = quadratic_form(self._action_value(t).blocks(field), field.zeros(n + m), field)
        assert form is not None
        return form, field.eye(m) + self.solver.game.passive.at(t, field, n)[0] @ form[1 + n :, 1 + n :]

    @cached_property
    def conditions(self) -> Conditions:
        """Inequalities under which the value is finite and, for quadratic costs, the policy is proper."""
        if not self.free_symbols or not self.is_gaussian:
            return self.solver.conditions
        game, field, curvatures = self.solver.game, self.solver.field, []
        for cost in (*game.costs, game.final):
            form = quadratic_form(cost.blocks(field), field.zeros(self.dim), field)
            curvatures.append((-1, []) if form is None else definiteness(form[1:, 1:], field))
        pivots = [pivot for _, unknown in curvatures for pivot in unknown]
        # Convex costs are enough, and over a long horizon nothing weaker is worth deriving.
        if min(sign for sign, _ in curvatures) < 0 or (pivots and (self.steps or 1) <= SHORT_HORIZON):
            pivots = [c for t in range(self.steps or 1) for c in characteristic(-self._stiffness(t)[1])[1:]]
        return joined(self.solver.conditions, positive(pivots))

    def _gaussian_at(self, t: int) -> tuple[Array, Array, Array]:
        """Completing the square, with no inverse of the passive covariance."""
        if not self.is_gaussian:
            raise InputError("The cost is not quadratic, so the policy has no gain; use mode, mean or sample.")
        field, n, m = self.solver.field, self.dim, self.control_dim
        (form, stiffness), (cov, K, k) = self._stiffness(t), self.solver.game.passive.at(t, field, n)
        numbers = field.restore(stiffness)
        if not symbols_in(numbers) and np.linalg.eigvals(numbers.astype(float)).real.min() <= 0:
            raise improper()
        solved = field.solve(stiffness, np.hstack([cov, np.column_stack([k, K]) + cov @ form[1 + n :, : 1 + n]]))
        return (solved[:, :m] + solved[:, :m].T) / 2, solved[:, m + 1 :], solved[:, m]

    def _part_at(self, index: int, t: int) -> Any:
        return self.solver.field.result(self._gaussian_at(t)[index])

    def _part(self, index: int) -> Any:
        if self.steps is None or not self.is_gaussian:
            return self._part_at(index, 0)
        if self.solver.field.exact:
            return Timeline(partial(self._part_at, index), self.steps, "formulas")
        return (self.gaussian.cov, self.gaussian.K, self.gaussian.k)[index]

    @cached_property
    def gaussian(self) -> GaussianPolicy:
        """For quadratic costs, the policy itself."""
        parts = zip(*map(self._gaussian_at, range(self.steps or 1)))
        cov, K, k = (self.solver.field.restore(part[0] if self.steps is None else np.stack(part)) for part in parts)
        policy = GaussianPolicy.computed(cov, K, k)
        return policy.assuming(self.conditions) if policy.free_symbols else policy

    @property
    def cov(self) -> Any:
        return self._part(0)

    @property
    def K(self) -> Any:
        """The gain of the mean ``-K x - k``."""
        return self._part(1)

    @property
    def k(self) -> Any:
        return self._part(2)

    @cached_property
    def _window(self) -> int:
        if self.solver.shares_terms:
            return self.steps or 1
        return 1 + WINDOW_TERMS // (1 + sum(map(len, self.solver.following(0).blocks(FLOAT))))

    def _kernels_of(self, window: int) -> Kernels:
        times = range(self.steps or 1)[window * self._window :][: self._window]
        return Kernels(action_segments(self.solver, times), self.dim, self.control_dim)

    @cached_property
    def _kernels(self) -> Timeline[Kernels]:
        return Timeline(self._kernels_of, -(-(self.steps or 1) // self._window), "tables")

    def bounds(self, limits: Any = None) -> Array:
        """These limits, or else the passive policy's, as rows of lower and upper bounds."""
        return read_limits(self.solver.game.passive.limits if limits is None else limits, self.control_dim)

    def _has_formula(self, limits: Any) -> bool:
        return self.is_gaussian and not np.isfinite(self.bounds(limits)).any()

    def _landscape(self, x: Array, t: int, bounds: Array) -> Landscape:
        require_numbers("A policy", self, x)
        cov, K, k = self.solver.game.passive.at(t, FLOAT, self.dim)
        window, step = divmod(t, self._window)
        x = FLOAT.array(x)
        return Landscape.of(self._kernels[window], step, cov, x, -x @ K.T - k, bounds)

    def face_normals(self, t: int) -> Array | None:
        """How the search for the mode slants its boxes at this step, if it does."""
        land = self._landscape(np.zeros((0, self.dim)), t, read_limits(None, self.control_dim))
        return land.kernels.normals(land.step, land.scale)

    def _states(self, x: Any) -> tuple[Array, tuple[int, ...]]:
        return read_points(read_array(x, "x", copy=False), self.dim, "x")

    def _controls(self, x: Any, t: int | None, limits: Any, choose: Callable[[Landscape], Array]) -> Array:
        t, (x, shape) = read_step(t, self.steps), self._states(x)
        u, bounds = np.empty((len(x), self.control_dim)), self.bounds(limits)
        for start in range(0, len(x), BATCH):
            u[start : start + BATCH] = choose(self._landscape(x[start : start + BATCH], t, bounds))
        return u.clip(*bounds).reshape(*shape, self.control_dim)

    def mode(self, x: Any, t: int | None = None, *, limits: Any = None) -> Array:
        """The most probable control ``(..., m)``: the global mode, never a mere stationary point."""
        if self._has_formula(limits):
            return self.gaussian.mode(x, t)
        return self._controls(x, t, limits, lambda land: land.controls(find_modes(land)[0]))

    __call__ = mode

    def _energy(self, land: Landscape, t: int | None, limits: Any) -> Energy:
        """Minus the log-density of ``v``: cut off at ``limits``, or else with ``Q`` taken at the clipped control."""
        if limits is not None or not np.isfinite(land.limits).any():
            require_room(land)
            return truncated
        Q = self._varying_values[read_step(t, self.steps)]
        return lambda part, v: _whole(Q, part, v)

    def mean(self, x: Any, t: int | None = None, *, limits: Any = None) -> Array:
        """The mean control. Dead ahead of an obstacle it lies between the two ways round, so prefer the mode there."""
        if self._has_formula(limits):
            return self.gaussian.mode(x, t)
        return self._controls(x, t, limits, lambda land: integrals(land, self._energy(land, t, limits))[1])

    def sample(self, x: Any, t: int | None = None, rng: Any = None, *, limits: Any = None) -> Array:
        """One random control for each state."""
        if self._has_formula(limits):
            return self.gaussian.sample(x, t, rng)
        generator = read_rng(rng)

        def choose(land: Landscape) -> Array:
            return land.controls(sampled(land, generator, self._energy(land, t, limits)))

        return self._controls(x, t, limits, choose)

    @cached_property
    def _varying_values(self) -> Timeline[GaussPoly]:
        """``Q`` without what is the same for all controls."""
        return Timeline(self._varying_value, self.steps or 1, "action values")

    def _varying_value(self, t: int) -> GaussPoly:
        whole = self.action_value(t).recipe
        return GaussPoly(Recipe(_varying_terms, whole.dim, (whole,), (self.dim,)))

    def _normalisers(self, x: Array, t: int, limits: Any) -> tuple[Array, Array]:
        """For each state, the mode as a ``v``, and the log-density of ``v`` there."""
        x, repeats = np.unique(x, axis=0, return_inverse=True)
        points, logs = np.zeros((len(x), 1, self.control_dim)), np.zeros(len(x))
        for start in range(0, len(x), BATCH):
            some = slice(start, start + BATCH)
            land = self._landscape(x[some], t, self.bounds(limits))
            if self._has_formula(limits):
                self._gaussian_at(t)
                center, hessian = land.bowl()
                points[some, 0], logs[some] = center, np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2
            else:
                energy = self._energy(land, t, limits)
                points[some, 0] = find_modes(land)[0]
                level = land.value(points[some]) if energy is truncated else energy(land, points[some])
                logs[some] = -level[:, 0] - integrals(land, energy)[0]
        return points[repeats.ravel()], logs[repeats.ravel()]

    def _log_normaliser(self, Q: GaussPoly, x: Array, t: int, limits: Any) -> Array:
        land = self._landscape(x, t, self.bounds(limits))
        points, logs = self._normalisers(land.x, t, limits)
        return np.linalg.slogdet(land.precision / (2 * np.pi))[1] / 2 - _whole(Q, land, points)[:, 0] - logs

    def log_normaliser(self, x: Any, t: int | None = None, *, limits: Any = None) -> Array:
        """``log Z(x) = log E exp(-Q(x, u))`` under the passive policy, over the controls within ``limits``."""
        t, (x, shape) = read_step(t, self.steps), self._states(x)
        return self._log_normaliser(self.action_value(t), x, t, limits).reshape(shape)[()]

    def _scaled(self, x: Any, u: Any, t: int, limits: Array) -> tuple[Landscape, Array, tuple[int, ...]]:
        """The landscape of pairs of states and controls, each control as a ``v``, and the shape of the batch."""
        x, u, shape = read_pairs(x, u, self.dim, self.control_dim)
        require_numbers("A policy's density", u)
        land = self._landscape(x, t, limits)
        if not np.diagonal(land.scale).all():
            raise InputError("The passive covariance is singular, so the policy has no density; use sample or mode.")
        return land, ((FLOAT.array(u) - land.mean) / np.diagonal(land.scale))[:, None], shape

    def log_density(self, x: Any, u: Any, t: int | None = None, *, limits: Any = None, normalise: bool = True) -> Array:
        """The log-density of controls ``u``. Without ``normalise``, the costly ``log_normaliser(x)`` stays in it."""
        t, bounds = read_step(t, self.steps), self.bounds(limits)
        land, v, shape = self._scaled(x, u, t, bounds)
        if read_flag(normalise, "normalise"):
            points, logs = self._normalisers(land.x, t, limits)
            found = logs - np.diff(land.value(np.concatenate([points, v], axis=1)))[:, 0]
        else:
            found = np.linalg.slogdet(land.precision / (2 * np.pi))[1] / 2 - _whole(self.action_value(t), land, v)[:, 0]
        rows = FLOAT.array(read_pairs(x, u, self.dim, self.control_dim)[1])
        inside = ((bounds[0] <= rows) & (rows <= bounds[1])).all(axis=1)
        return np.where(inside, found - np.log(np.diagonal(land.scale)).sum(), -np.inf).reshape(shape)[()]

    def _log_derivative(self, x: Any, u: Any, t: int | None, order: int) -> Array:
        land, v, shape = self._scaled(x, u, read_step(t, self.steps), read_limits(None, self.control_dim))
        deviations = np.diagonal(land.scale)
        found = land.curvature(v)[order - 1][:, 0] / (deviations if order == 1 else np.outer(deviations, deviations))
        return -found.reshape(shape + found.shape[1:])

    def log_density_gradient(self, x: Any, u: Any, t: int | None = None) -> Array:
        """The gradient in ``u``."""
        return self._log_derivative(x, u, t, 1)

    def log_density_hessian(self, x: Any, u: Any, t: int | None = None) -> Array:
        """The Hessian in ``u``."""
        return self._log_derivative(x, u, t, 2)

    def _divergence(self, x: Array, u: Array, t: int) -> Array:
        """``KL(passive || policy) = E Q + log Z``, in which what is the same for all controls cancels."""
        game, t = self.solver.game, read_step(t, self.steps)
        choice, Q = Dynamics(game.system, game.passive, FLOAT).choice(t), self._varying_values[t]
        mean, cov = x @ choice.matrix[1:, 1:].T + choice.matrix[1:, 0], choice.columns @ choice.columns.T
        rows, shape = self._states(x)
        return Q.expect(mean, cov) + self._log_normaliser(Q, rows, t, None).reshape(shape)

    @property
    def costs(self) -> Costs:
        game = self.solver.game
        return Costs(partial(state_cost, game.cost), self._divergence, game.final, self.steps, game.criterion.discount)
