"""The policy under quadratic costs, which is Gaussian and has a formula."""

from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from symlmg.algebra.canonical import quadratic_form
from symlmg.errors import InputError
from symlmg.fields import Array, symbols_in
from symlmg.fields.linalg import definiteness
from symlmg.lq.any_horizon.timelines import StepFormulas
from symlmg.lq.conditions import Conditions, characteristic, joined, positive
from symlmg.models.criteria import is_any_horizon, require_known_horizon
from symlmg.models.policies import GaussianPolicy
from symlmg.models.records import Timeline

from .global_mode import improper
from .players import Player

#: The most steps for which the exact condition for a proper policy is derived.
SHORT_HORIZON = 4


class Gains(Player):
    """The part of a game's policy that exists when all costs are quadratic."""

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether all costs are quadratic, so that ``gaussian``, ``K``, ``k`` and ``cov`` exist."""
        game = self.solver.game
        functions = (*game.costs, game.final) if self.steps is not None else (getattr(self.solver, "known", game.cost),)
        return all(block.is_quadratic for f in functions for block in f.blocks())

    def _shown(self) -> list[tuple[str, Any]]:
        """With symbols, the first step's formulas too, if they are short."""
        steps = 1 if self.steps is None else self.steps
        is_open = is_any_horizon(self.solver.game.criterion)
        if self.free_symbols and (self.dim == 1 if is_open else 0 < steps <= SHORT_HORIZON) and self.is_gaussian:
            with suppress(InputError):  # The policy is improper.
                parts = zip(("cov", "K", "k"), map(self.solver.field.result, self._gaussian_at(0)))
                return [*super()._shown(), *((name + "[0]" * bool(self.steps), part) for name, part in parts)]
        return super()._shown()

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
        if is_any_horizon(game.criterion) and min(sign for sign, _ in curvatures) < 0:
            return joined(self.solver.conditions, self._proper_at_each_step())
        is_short = not is_any_horizon(game.criterion) and (self.steps or 1) <= SHORT_HORIZON
        # Convex costs are enough, and over a long horizon nothing weaker is worth deriving.
        if min(sign for sign, _ in curvatures) < 0 or (pivots and is_short):
            pivots = [c for t in range(self.steps or 1) for c in characteristic(-self._stiffness(t)[1])[1:]]
        return joined(self.solver.conditions, positive(pivots))

    def _proper_at_each_step(self) -> Conditions:
        from symlmg.algebra.symbolic.open_sums import index_symbol
        from symlmg.algebra.symbolic.step_ranges import AtEachStep

        t, last = index_symbol("t", self.free_symbols), (self.steps or 1) - 1
        return joined(AtEachStep(part, (t, 0, last)) for part in positive(characteristic(-self._stiffness(t)[1])[1:]))

    def _gaussian_at(self, t: int) -> tuple[Array, Array, Array]:
        """Completing the square, with no inverse of the passive covariance."""
        if not self.is_gaussian:
            raise InputError("The cost is not quadratic, so the policy has no gain; use mode, mean or sample.")
        field, n, m = self.solver.field, self.dim, self.control_dim
        form, stiffness = self._stiffness(t)
        cov, K, k = self.solver.game.passive.at(t, field, n)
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
            part = partial(self._part_at, index)
            is_open = is_any_horizon(self.solver.game.criterion)
            return StepFormulas(None if is_open else Timeline(part, self.steps, "formulas"), part, self.steps - 1)
        return (self.gaussian.cov, self.gaussian.K, self.gaussian.k)[index]

    @cached_property
    def gaussian(self) -> GaussianPolicy:
        """For quadratic costs, the policy itself."""
        require_known_horizon(self.solver.game.criterion, "A policy for every step")
        parts = zip(*map(self._gaussian_at, range(self.steps or 1)))
        cov, K, k = (self.solver.field.restore(part[0] if self.steps is None else np.stack(part)) for part in parts)
        policy = GaussianPolicy.computed(cov, K, k)
        return policy.assuming(self.conditions) if policy.free_symbols else policy

    @property
    def cov(self) -> Array:
        """The covariance ``(m, m)``. Like ``K`` and ``k``, it is indexed by the step first if the horizon is finite."""
        return self._part(0)

    @property
    def K(self) -> Array:
        """The gain ``(m, n)`` of the mean ``-K x - k``."""
        return self._part(1)

    @property
    def k(self) -> Array:
        """The offset ``(m,)`` of that mean."""
        return self._part(2)
