"""The controller's policy ``passive(u | x) exp(-Q(x, u)) / Z(x)``."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.recipes import Recipe
from symlmg.algebra.terms import Blocks
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.symbols import require_numbers
from symlmg.games.values.transitions import Dynamics
from symlmg.games.values.value_traces import action_segments, varying_in_control
from symlmg.inputs.limits import read_limits
from symlmg.inputs.points import read_pairs, read_points
from symlmg.inputs.reading import read_array, read_flag, read_rng
from symlmg.inputs.types import Limits, Numbers, Seed
from symlmg.models.costs import Costs, state_cost
from symlmg.models.records import Timeline

from .averages import integrals, samples
from .gains import Gains
from .global_mode import find_modes
from .importance_sampling import Energy, require_free_controls, truncated
from .objective_batches import ObjectiveBatch, Setting, Window
from .peak_cover import CHUNK, in_chunks

#: When steps share no terms, tables are made for as many steps at a time as have about this many.
WINDOW_TERMS = 200_000
#: States handled at a time.
BATCH = 4096


def _varying_terms(field: Field, blocks: Blocks, n: int) -> Blocks:
    return tuple(varying_in_control(block, n) for block in blocks)


def _whole(Q: GaussPoly, batch: ObjectiveBatch, v: Array) -> Array:
    """The passive penalty of points ``v`` (states, count, m), plus ``Q`` at their controls held to the limits."""
    u = (batch.mean[:, None] + v @ batch.scale.T).clip(*batch.limits)
    pairs = np.concatenate([batch.x[:, None].repeat(v.shape[1], axis=1), u], axis=2)
    return ((v @ batch.precision) * v).sum(axis=-1) / 2 + Q(pairs).reshape(v.shape[:2])


class GamePolicy(Gains):
    """The controller's optimal policy. Calling it gives its ``mode``.

    Every method takes states ``x`` (..., n), and the step ``t`` if the horizon is finite. Controls ``u`` are (..., m).
    With ``limits``, which are ``(lower, upper)``, the density is cut off at them and normalised again.

    Without them, a passive policy that clips its controls is tilted as it is: some of the probability then lies on its
    limits, and ``log_density`` describes the rest. The mode is the best control within the limits in both cases.

    >>> import symlmg as sl
    >>> well = -4 * sl.gaussian(2, cov=0.25)
    >>> policy = sl.solve_lmg(sl.LinearSystem(1, 1), 0, sl.FiniteHorizon(1, final=well)).policy
    >>> print(policy(0.0, 0).round(3), policy.mean(0.0, 0).round(3), policy(0.0, 0, limits=(-1, 1.5)))
    [1.879] [1.263] [1.5]
    """

    @cached_property
    def _window_size(self) -> int:
        if self.solver.shares_terms:
            return self.steps or 1
        return 1 + WINDOW_TERMS // (1 + sum(map(len, self.solver.following(0).blocks(FLOAT))))

    def _window_of(self, window: int) -> Window:
        times = range(self.steps or 1)[window * self._window_size :][: self._window_size]
        return Window(action_segments(self.solver, times), self.dim, self.control_dim)

    @cached_property
    def _windows(self) -> Timeline[Window]:
        require_numbers("A policy", self)
        return Timeline(self._window_of, -(-(self.steps or 1) // self._window_size), "tables")

    @cached_property
    def _passive_bounds(self) -> Array:
        return read_limits(self.solver.game.passive.limits, self.control_dim)

    def bounds(self, limits: Limits | None = None) -> Array:
        """These ``limits``, or else the passive policy's, as rows of lower and upper bounds."""
        return self._passive_bounds if limits is None else read_limits(limits, self.control_dim)

    def _has_formula(self, limits: Limits | None) -> bool:
        return self.is_gaussian and not np.isfinite(self.bounds(limits)).any()

    def setting(self, t: int, bounds: Array) -> Setting:
        """What the searches at all states share, at step ``t`` and within these ``bounds``."""
        windows = self._windows
        window, step = divmod(t, self._window_size)
        return windows[window].setting(step, bounds, lambda: self.solver.game.passive.at(t, FLOAT, self.dim))

    def _objective_batch(self, x: Array, t: int, bounds: Array) -> ObjectiveBatch:
        require_numbers("A policy", self, x)
        return self.setting(t, bounds).at(x)

    def _states(self, x: Numbers) -> tuple[Array, tuple[int, ...]]:
        return read_points(read_array(x, "x", copy=False), self.dim, "x")

    def _controls(
        self, x: Numbers, t: int | None, limits: Limits | None, choose: Callable[[ObjectiveBatch], Array]
    ) -> Array:
        t, (x, shape) = self._step(t), self._states(x)
        u, bounds = np.empty((len(x), self.control_dim)), self.bounds(limits)
        for start in range(0, len(x), BATCH):
            u[start : start + BATCH] = choose(self._objective_batch(x[start : start + BATCH], t, bounds))
        return u.clip(*bounds).reshape(*shape, self.control_dim)

    def mode(self, x: Numbers, t: int | None = None, *, limits: Limits | None = None) -> Array:
        """The most probable control ``(..., m)``: the global mode, never a mere stationary point."""
        if self._has_formula(limits):
            return self.gaussian.mode(x, t)
        if type(x) is not np.ndarray or x.dtype != float:
            x = read_array(x, "x", copy=False)
            require_numbers("A policy", self, x)
            x = FLOAT.array(x)
        rows, shape = read_points(x, self.dim, "x")
        setting, m = self.setting(self._step(t), self.bounds(limits)), self.control_dim
        quick = setting.quick_search(rows)
        u = quick[:, :m].copy()
        if math.isnan(u.sum()):
            unsettled = np.flatnonzero(np.isnan(u).any(axis=1))
            for some in in_chunks(unsettled, CHUNK // BATCH):
                batch = setting.at(read_array(rows[some], "x"))
                u[some] = batch.controls(find_modes(batch, quick[some])[0]).clip(*setting.limits)
        return u.reshape(*shape, m)

    __call__ = mode

    def _energy(self, batch: ObjectiveBatch, t: int | None, limits: Limits | None) -> Energy:
        """Minus the log-density of ``v``: cut off at ``limits``, or else with ``Q`` taken at the clipped control."""
        if limits is not None or not np.isfinite(batch.limits).any():
            require_free_controls(batch)
            return truncated
        Q = self._varying_values[self._step(t)]
        return lambda part, v: _whole(Q, part, v)

    def mean(self, x: Numbers, t: int | None = None, *, limits: Limits | None = None) -> Array:
        """The mean control ``(..., m)``. Dead ahead of an obstacle it lies between the two ways round."""
        if self._has_formula(limits):
            return self.gaussian.mode(x, t)
        return self._controls(x, t, limits, lambda batch: integrals(batch, self._energy(batch, t, limits))[1])

    def sample(self, x: Numbers, t: int | None = None, rng: Seed = None, *, limits: Limits | None = None) -> Array:
        """One random control ``(..., m)`` for each state, drawn with the seed or generator ``rng``."""
        if self._has_formula(limits):
            return self.gaussian.sample(x, t, rng)
        generator = read_rng(rng)

        def choose(batch: ObjectiveBatch) -> Array:
            return batch.controls(samples(batch, generator, self._energy(batch, t, limits)))

        return self._controls(x, t, limits, choose)

    @cached_property
    def _varying_values(self) -> Timeline[GaussPoly]:
        """``Q`` without what is the same for all controls."""
        return Timeline(self._varying_value, self.steps or 1, "action values")

    def _varying_value(self, t: int) -> GaussPoly:
        whole = self.action_value(t).recipe
        return GaussPoly(Recipe(_varying_terms, whole.dim, (whole,), (self.dim,)))

    def _normalisers(self, x: Array, t: int, limits: Limits | None) -> tuple[Array, Array]:
        """For each state, the mode as a ``v``, and the log-density of ``v`` there."""
        x, repeats = np.unique(x, axis=0, return_inverse=True)
        points, logs = np.zeros((len(x), 1, self.control_dim)), np.zeros(len(x))
        for start in range(0, len(x), BATCH):
            some = slice(start, start + BATCH)
            batch = self._objective_batch(x[some], t, self.bounds(limits))
            if self._has_formula(limits):
                self._gaussian_at(t)
                center, hessian = batch.bowl()
                points[some, 0], logs[some] = center, np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2
            else:
                energy = self._energy(batch, t, limits)
                points[some, 0] = find_modes(batch)[0]
                level = batch.value(points[some]) if energy is truncated else energy(batch, points[some])
                logs[some] = -level[:, 0] - integrals(batch, energy)[0]
        return points[repeats.ravel()], logs[repeats.ravel()]

    def _log_normaliser(self, Q: GaussPoly, x: Array, t: int, limits: Limits | None) -> Array:
        batch = self._objective_batch(x, t, self.bounds(limits))
        points, logs = self._normalisers(batch.x, t, limits)
        return np.linalg.slogdet(batch.precision / (2 * np.pi))[1] / 2 - _whole(Q, batch, points)[:, 0] - logs

    def log_normaliser(self, x: Numbers, t: int | None = None, *, limits: Limits | None = None) -> Array:
        """``log Z(x) = log E exp(-Q(x, u))`` under the passive policy, within ``limits``; shape ``(...)``."""
        t, (x, shape) = self._step(t), self._states(x)
        return self._log_normaliser(self.action_value(t), x, t, limits).reshape(shape)[()]

    def _scaled(self, x: Numbers, u: Numbers, t: int, limits: Array) -> tuple[ObjectiveBatch, Array, tuple[int, ...]]:
        """The objective for pairs of states and controls, each control as a ``v``, and the shape of the pairs."""
        x, u, shape = read_pairs(x, u, self.dim, self.control_dim)
        require_numbers("A policy's density", u)
        batch = self._objective_batch(x, t, limits)
        if not np.diagonal(batch.scale).all():
            raise InputError("The passive covariance is singular, so the policy has no density; use sample or mode.")
        return batch, ((FLOAT.array(u) - batch.mean) / np.diagonal(batch.scale))[:, None], shape

    def log_density(
        self, x: Numbers, u: Numbers, t: int | None = None, *, limits: Limits | None = None, normalise: bool = True
    ) -> Array:
        """The log-density ``(...)`` of ``u``. Unless ``normalise``, the costly ``log_normaliser`` stays in it."""
        t, bounds = self._step(t), self.bounds(limits)
        batch, v, shape = self._scaled(x, u, t, bounds)
        if read_flag(normalise, "normalise"):
            points, logs = self._normalisers(batch.x, t, limits)
            found = logs - np.diff(batch.value(np.concatenate([points, v], axis=1)))[:, 0]
        else:
            found = (
                np.linalg.slogdet(batch.precision / (2 * np.pi))[1] / 2 - _whole(self.action_value(t), batch, v)[:, 0]
            )
        rows = FLOAT.array(read_pairs(x, u, self.dim, self.control_dim)[1])
        inside = ((bounds[0] <= rows) & (rows <= bounds[1])).all(axis=1)
        return np.where(inside, found - np.log(np.diagonal(batch.scale)).sum(), -np.inf).reshape(shape)[()]

    def _log_derivative(self, x: Numbers, u: Numbers, t: int | None, order: int) -> Array:
        batch, v, shape = self._scaled(x, u, self._step(t), read_limits(None, self.control_dim))
        deviations = np.diagonal(batch.scale)
        found = batch.curvature(v)[order - 1][:, 0] / (deviations if order == 1 else np.outer(deviations, deviations))
        return -found.reshape(shape + found.shape[1:])

    def log_density_gradient(self, x: Numbers, u: Numbers, t: int | None = None) -> Array:
        """The log-density's gradient ``(..., m)`` in ``u``."""
        return self._log_derivative(x, u, t, 1)

    def log_density_hessian(self, x: Numbers, u: Numbers, t: int | None = None) -> Array:
        """The log-density's Hessian ``(..., m, m)`` in ``u``."""
        return self._log_derivative(x, u, t, 2)

    def _divergence(self, x: Array, u: Array, t: int) -> Array:
        """``KL(passive || policy) = E Q + log Z``, in which what is the same for all controls cancels."""
        game, t = self.solver.game, self._step(t)
        choice = Dynamics(game.system, game.passive, FLOAT).choice(t)
        Q = self._varying_values[t]
        mean = x @ choice.matrix[1:, 1:].T + choice.matrix[1:, 0]
        cov = choice.columns @ choice.columns.T
        rows, shape = self._states(x)
        return Q.expect(mean, cov) + self._log_normaliser(Q, rows, t, None).reshape(shape)

    @property
    def costs(self) -> Costs:
        game = self.solver.game
        return Costs(partial(state_cost, game.cost), self._divergence, game.final, self.steps, game.criterion.discount)
