"""A constant regulator's results as formulas in the number of steps that are left."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from symlmg.algebra.constructors import quadratic_function
from symlmg.algebra.symbolic.assuming import Assuming
from symlmg.algebra.symbolic.step_ranges import AtEachStep, StepSum
from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.base import elementwise
from symlmg.lq.conditions import Conditions, joined, nonzero, positive
from symlmg.lq.equations.closed_forms import Equation
from symlmg.lq.equations.time_domains import DISCRETE
from symlmg.lq.equations.two_states import pencil
from symlmg.lq.regulators.lq_problem import LQProblem
from symlmg.lq.regulators.recursion import backward
from symlmg.lq.riccati import check_saddle, without_idle_controls

from .closed_values import closed_values
from .matrix_powers import PowerEntry
from .sequences import NotClosed, Sequences


class HorizonFormulas:
    """``values`` and ``gains`` hold elements, in the problem's own variables, for ``k`` steps left."""

    def __init__(self, problem: LQProblem, field: Assuming) -> None:
        self.problem, self.field, self.k = problem, field, sympy.Dummy("k", integer=True, nonnegative=True)
        self.stages = _constant_stages(problem, field)
        self.stage, self.discount = self.stages.at(0), self.stages.discount
        self.final, self.forced = problem.final_form(field), problem.forced
        self.family = Sequences(field, self.k, problem.free_symbols)
        game, self._noises = self.stage.as_game(field)
        self._equation = Equation(*without_idle_controls(game.F, game.H, field), self.discount, None, DISCRETE, field)
        self._ending = 1 + np.flatnonzero([] if self.forced is None else self.forced)
        self.last_gains = self._last_gains()
        self._closed = None
        with suppress(NotClosed):
            self._closed = closed_values(self._equation, self.final, self._ending, self.family)

    def _last_gains(self) -> list[Array]:
        """For 1, 2, ... steps left, while those are too few to reach a forced final state from anywhere."""
        if self.forced is None:
            return []
        steps = len(self.final) - 1
        solved = backward(self.stages, self.final, steps, self.field, forced=self.forced, until_met=True)
        return [solved.gains[steps - left] for left in range(1, len(solved.misses))]

    def _slope(self, k: Any) -> Array:
        """The forms of the value and of minus the gain, stacked. A constant that nothing uses is left out."""
        F, H, size = self._equation.F, self._equation.H, len(self.final)
        is_affine = any((column != 0).any() for column in (F[1:, 0], H[0], self.final[0]))
        kept = np.arange(0 if is_affine else 1, len(H))
        states = kept[kept < size]
        last = np.vstack([self.field.eye(size), self.final, self.field.zeros((len(H) - size, size))])
        last[:, self._ending], last[size + self._ending] = self.field.zero, self.field.zero
        last[size + self._ending, self._ending] = self.field.one
        last = last[np.ix_(np.r_[states, size + kept], states)]
        matrices = [self.field.result(part) for part in (*pencil(self._equation.among(kept)), last)]
        slope = self.field.zeros((len(H), size))
        for i, j in np.ndindex(len(kept), len(states)):
            entry = PowerEntry(*matrices, k, *(sorted((i, j)) if i < len(states) else (i, j)))
            slope[kept[i], states[j]] = self.field.name_for(entry)
        return slope

    @cached_property
    def _quiet_values(self) -> Array:
        return self._closed[0] if self._closed else self._slope(self.k)[: len(self.final)]

    @cached_property
    def values(self) -> Array:
        values = self._quiet_values.copy()
        values[0, 0] += self._noise_cost()
        return values

    def _noise_cost(self) -> Any:
        field, k = self.field, self.k
        added = np.asarray(self.stage.without_noise(self._quiet_values * self.discount, field)[2]).item()
        if added == 0:
            return added
        with suppress(NotClosed):
            return self.family.element(self.family.basic(self.discount.item()).convolved(self.family.of_element(added)))
        j = sympy.Dummy("j", integer=True, nonnegative=True)
        term = field.result(self.discount) ** (k - 1 - j) * field.result(added).xreplace({k: j})
        return field.name_for(StepSum(term, (j, 0, k - 1)))

    def _form(self, values: Array) -> tuple[Array, list[Any]]:
        values = values.copy() if self.forced is not None else elementwise(self.field.named, values, 30)
        values[0, 0] = self.field.zero
        return self.stage.checked_form(values * self.discount, self.field)

    @cached_property
    def gains(self) -> Array:
        size = len(self.final)
        if self._closed:
            with suppress(np.linalg.LinAlgError):
                M = self._form(elementwise(self.family.earlier, self._quiet_values))[0]
                return self.field.solve(M[size:, size:], M[size:, :size])
        return -self._slope(self.k)[size + self._noises :]

    def conditions(self, steps: Any, *, is_convex: bool) -> Conditions:
        """For so many ``steps``: that nothing divides by zero, and that each step has its optimum."""
        field, size = self.field, len(self.final)
        shown = [field.result(part) for part in (self.values, self.gains)] if self._closed else []
        powers = {part for matrix in shown for part in matrix.atoms(sympy.Pow) if part.exp.is_negative}
        bases = sorted({part.base for part in powers if not part.has(self.k, sympy.Dummy)}, key=sympy.default_sort_key)
        found = joined(self._closed[1] if self._closed else (), *(nonzero(base, field) for base in bases))
        if is_convex:
            return found
        M, pivots = self._form(self._quiet_values)
        pivots += check_saddle(M, len(M) - size, self.stages.adversaries, field.ones(len(M)), field)
        j, first = sympy.Dummy("j", integer=True), 0 if self.forced is None else len(self.last_gains) + 1
        each = (AtEachStep(part.xreplace({self.k: j}), (j, first, steps - 1)) for part in positive(pivots, field))
        return joined(found, each)

    def at(self, name: str, left: Any) -> Any:
        """A result of the solution, by its ``name``, for ``left`` steps left."""
        if name == "S":
            return self._written(self._quiet_values[1:, 1:], left)
        if name == "constant":
            return self._written(self.values[0, 0] / 2, left)
        if name == "value":
            centre = self.field.restore(self.problem.references(self.field)[0][0])
            return quadratic_function(np.array(self._written(self.values, left)), centre)
        return self._gain(name, left)

    def _written(self, elements: Any, left: Any) -> Any:
        return self.field.result(elements).xreplace({self.k: left})

    def _gain(self, name: str, left: Any) -> Any:
        stack = self.problem.feedback(name, np.array([self.gains, *self.last_gains]), self.field)
        usual, *others = (self._written(gain, left) for gain in stack)
        early = [(gain, sympy.Eq(left, 1 + i)) for i, gain in enumerate(others)]

        def entry(i: int, j: int) -> Any:
            return sympy.Piecewise(*((gain[i, j], when) for gain, when in early), (usual[i, j], True))

        return sympy.ImmutableMatrix(*usual.shape, entry) if early else usual


def _constant_stages(problem: LQProblem, field: Assuming) -> Any:
    remedy = "give FiniteHorizon and t whole numbers"
    if problem.system.scaled_noise:
        raise InputError(f"Under scaled_noise the recursion has no formula for any number of steps; {remedy}.")
    stages = problem.stages(field)
    if not stages.is_constant:
        raise InputError(f"The problem varies in time, so it has no formula for any number of steps; {remedy}.")
    return stages
