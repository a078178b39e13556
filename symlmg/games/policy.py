"""The controller's policy ``passive(u | x) exp(-Q(x, u)) / Z(x)``, and the adversary's factor ``exp(+Q)``."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..algebra.canonical import merge, quadratic_form
from ..algebra.evaluation import read_points
from ..algebra.gausspoly import GaussPoly
from ..algebra.recipes import Recipe
from ..algebra.terms import Blocks
from ..errors import InputError
from ..fields import FLOAT, Array, Field, symbols_in
from ..fields.choice import require_numbers
from ..fields.matrices import float_definiteness
from ..fields.reading import read_array
from ..models.costs import Costs, state_cost
from ..models.criteria import read_step
from ..models.linear import LinearSystem, read_pairs
from ..models.policies import GaussianPolicy, read_limits
from ..models.records import Record, Timeline
from .averages import integrals
from .dynamics import Dynamics
from .landscape import Kernels, Landscape
from .modes import find_modes, improper
from .sampling import Proposal
from .tracing import action_segments
from .values import Solver

#: When steps share no terms, tables are made for as many steps at a time as have about this many.
WINDOW_TERMS = 200_000
#: States handled at a time.
BATCH = 4096


def _action_terms(
    field: Field, value: Blocks, system: LinearSystem, passive: GaussianPolicy, discount: Array, t: int
) -> Blocks:
    blocks = Dynamics(system, passive, field).action_terms(value, t)
    return merge([block.scaled(field.array(discount)) for block in blocks], field)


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
    """Every method takes states ``(..., n)``. With ``limits``, the density is cut off at them and normalised again."""

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether all costs are quadratic, so that ``gaussian``, ``K``, ``k`` and ``cov`` exist."""
        game = self.solver.game
        functions = (*game.costs, game.final) if self.steps is not None else (getattr(self.solver, "known", game.cost),)
        return all(block.is_polynomial and block.basis.degree <= 2 for f in functions for block in f.blocks())

    def _gaussian_at(self, t: int) -> tuple[Array, Array, Array]:
        """Completing the square, with no inverse of the passive covariance."""
        if not self.is_gaussian:
            raise InputError("The cost is not quadratic, so the policy has no gain; use mode, mean or sample.")
        field, n, m = self.solver.field, self.dim, self.control_dim
        form = quadratic_form(self._action_value(t).blocks(field), field.zeros(n + m), field)
        assert form is not None
        cov, K, k = self.solver.game.passive.at(t, field, n)
        stiffness = field.eye(m) + cov @ form[1 + n :, 1 + n :]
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
        return GaussianPolicy.computed(cov, K, k)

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
        return self.is_gaussian and limits is None and self.solver.game.passive.limits is None

    def _landscape(self, x: Array, t: int, bounds: Array | None) -> Landscape:
        require_numbers("A policy", self)
        cov, K, k = self.solver.game.passive.at(t, FLOAT, self.dim)
        window, step = divmod(t, self._window)
        return Landscape.of(self._kernels[window], step, cov, x, -x @ K.T - k, bounds)

    def _controls(self, x: Any, t: int | None, limits: Any, choose: Callable[[Landscape], Array]) -> Array:
        t = read_step(t, self.steps)
        x, shape = read_points(read_array(x, "x", copy=False), self.dim, "x")
        u, bounds = np.empty((len(x), self.control_dim)), self.bounds(limits)
        for start in range(0, len(x), BATCH):
            land = self._landscape(FLOAT.array(x[start : start + BATCH]), t, bounds)
            u[start : start + BATCH] = land.controls(choose(land))
        return u.clip(*bounds).reshape(*shape, self.control_dim)

    def mode(self, x: Any, t: int | None = None, *, limits: Any = None) -> Array:
        """The most probable control ``(..., m)``: the global mode, never a mere stationary point."""
        if self._has_formula(limits):
            return self.gaussian.mode(x, t)
        return self._controls(x, t, limits, lambda land: find_modes(land).points[:, 0])

    __call__ = mode

    def mean(self, x: Any, t: int | None = None, *, limits: Any = None) -> Array:
        """The mean control. Dead ahead of an obstacle it lies between the two ways round, so prefer the mode there."""
        if self._has_formula(limits):
            return self.gaussian.mode(x, t)
        return self._controls(x, t, limits, lambda land: integrals(land)[1])

    def sample(self, x: Any, t: int | None = None, rng: Any = None, *, limits: Any = None) -> Array:
        """One random control for each state."""
        if self._has_formula(limits):
            return self.gaussian.sample(x, t, rng)
        generator = np.random.default_rng(rng)
        return self._controls(x, t, limits, lambda land: Proposal(land).sample(generator))

    def log_normaliser(self, x: Any, t: int | None = None, *, limits: Any = None) -> Array:
        """``log Z(x) = log E exp(-Q(x, u))`` under the passive policy, over the controls within the limits."""
        t = read_step(t, self.steps)
        x, shape = read_points(read_array(x, "x", copy=False), self.dim, "x")
        x, repeats = np.unique(FLOAT.array(x), axis=0, return_inverse=True)
        land = self._landscape(x, t, self.bounds(limits))
        if self._has_formula(limits):
            self._gaussian_at(t)
            origin = np.zeros((len(x), 1, self.control_dim))
            gradient, hessian = (part[:, 0] for part in land.curvature(origin))
            drop = (gradient * np.linalg.solve(hessian, gradient[..., None])[..., 0]).sum(axis=1)
            logs = (drop - np.linalg.slogdet(hessian / (2 * np.pi))[1]) / 2 - land.value(origin)[:, 0]
        else:
            logs = np.concatenate([integrals(land[at : at + BATCH])[0] for at in range(0, len(x), BATCH)])
        return (logs + np.linalg.slogdet(land.precision / (2 * np.pi))[1] / 2)[repeats.ravel()].reshape(shape)[()]

    def _log_derivative(self, x: Any, u: Any, t: int | None, order: int) -> Array:
        x, u, shape = read_pairs(x, u, self.dim, self.control_dim)
        land = self._landscape(x, read_step(t, self.steps), None)
        if float_definiteness(land.scale @ land.scale.T) < 1:
            raise InputError("The passive covariance is singular, so the policy has no density; use sample or mode.")
        deviations = np.diagonal(land.scale)
        v = ((u - land.mean) / deviations)[:, None]
        if order == 0:
            constant = np.linalg.slogdet(land.precision / (2 * np.pi))[1] / 2 - np.log(deviations).sum()
            return (constant - land.value(v)).reshape(shape)
        found = land.curvature(v)[order - 1][:, 0] / (deviations if order == 1 else np.outer(deviations, deviations))
        return -found.reshape(shape + found.shape[1:])

    def log_density(self, x: Any, u: Any, t: int | None = None, *, limits: Any = None, normalise: bool = True) -> Array:
        """The log-density of controls ``u``. Without ``normalise``, the costly ``log_normaliser(x)`` stays in it."""
        found = self._log_derivative(x, u, t, 0) - (self.log_normaliser(x, t, limits=limits) if normalise else 0)
        rows, shape = read_points(u, self.control_dim, "u")
        lower, upper = self.bounds(limits)
        return np.where(((lower <= rows) & (rows <= upper)).all(axis=1).reshape(shape), found, -np.inf)[()]

    def log_density_gradient(self, x: Any, u: Any, t: int | None = None) -> Array:
        """The gradient in ``u``."""
        return self._log_derivative(x, u, t, 1)

    def log_density_hessian(self, x: Any, u: Any, t: int | None = None) -> Array:
        """The Hessian in ``u``."""
        return self._log_derivative(x, u, t, 2)

    def _divergence(self, x: Array, u: Array, t: int) -> Array:
        """``KL(passive || policy) = E Q + log Z``."""
        game, t = self.solver.game, read_step(t, self.steps)
        choice = Dynamics(game.system, game.passive, FLOAT).choice(t)
        mean, cov = x @ choice.matrix[1:, 1:].T + choice.matrix[1:, 0], choice.columns @ choice.columns.T
        return self.action_value(t).expect(mean, cov) + self.log_normaliser(x, t)

    @property
    def costs(self) -> Costs:
        game = self.solver.game
        return Costs(partial(state_cost, game.cost), self._divergence, game.final, self.steps, game.criterion.discount)
