"""A constant regulator's results as formulas in the number of steps that are left."""

from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from symlmg.algebra.constructors import quadratic_function
from symlmg.algebra.symbolic.assuming import Assuming
from symlmg.algebra.symbolic.root_arithmetic import atoms_of, fraction, length, reduced
from symlmg.algebra.symbolic.shortening import size as ink
from symlmg.algebra.symbolic.step_ranges import AtEachStep, StepSum
from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.base import elementwise
from symlmg.lq.conditions import Conditions, joined, nonzero, positive
from symlmg.lq.equations.closed_forms import ExactEquation
from symlmg.lq.equations.exact_structure import controlled_states
from symlmg.lq.equations.time_domains import DISCRETE
from symlmg.lq.equations.two_states import pencil
from symlmg.lq.regulators.lq_problem import LQProblem
from symlmg.lq.regulators.recursion import backward
from symlmg.lq.riccati import check_saddle, without_idle_controls

from .closed_values import closed_values
from .matrix_powers import PowerEntry
from .sequences import NotClosed, Sequences

#: An entry with more terms, or more ink, is given as an entry of a matrix's power.
MOST_TERMS = 500
LARGEST = 1500
REMEDY = "give FiniteHorizon and t whole numbers"


class HorizonFormulas:
    """``values`` and ``gains`` hold elements in ``k``, the steps that are left, and in the problem's own variables."""

    def __init__(self, problem: LQProblem, field: Assuming) -> None:
        self.problem, self.field, self.k = problem, field, sympy.Dummy("k", integer=True, nonnegative=True)
        self._next = sympy.Dummy("k", integer=True, positive=True)
        self._index = sympy.Dummy("j", integer=True, nonnegative=True)
        self._results: dict[str, list[Any]] = {}
        self.stages = _constant_stages(problem, field)
        self.stage, self.discount = self.stages.at(0), self.stages.discount
        self.final, self.forced = problem.final_form(field), problem.forced
        self.family = Sequences(field, self.k, problem.free_symbols)
        game, self._noises = self.stage.as_game(field)
        self._equation = ExactEquation(
            *without_idle_controls(game.F, game.H, field), self.discount, None, DISCRETE, field
        )
        # A forced state that no control reaches must vanish by itself, so it constrains nothing.
        self._ending = 1 + np.flatnonzero(
            [] if self.forced is None else self.forced & controlled_states(self.stage.F)[1:]
        )
        self.last_gains = self._last_gains()

    @cached_property
    def _closed(self) -> tuple[Array, Conditions] | None:
        with suppress(NotClosed):
            return closed_values(self._equation, self.final, self._ending, self.family)
        return None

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
        return self._readable(self._closed[0] if self._closed else None, self._slope(self.k)[: len(self.final)])

    def _readable(self, closed: Array | None, general: Array) -> Array:
        """Entry by entry, the closed form unless it would fill pages."""

        def chosen(entry: Any, power: Any) -> Any:
            is_short = length(entry) <= MOST_TERMS
            entry = self.family.linear_in_impulses(min(entry, reduced(entry), key=length)) if is_short else entry
            return entry if is_short and ink(self.field.to_sympy(entry)) <= LARGEST else power

        return general if closed is None else elementwise(chosen, closed, general)

    @cached_property
    def values(self) -> Array:
        values = self._quiet_values.copy()
        values[0, 0] += self._noise_cost()
        return values

    def _noise_cost(self) -> Any:
        field, k = self.field, self.k

        def apart(entry: Any) -> Any:
            """Fractions in the step are not brought over one denominator."""
            is_fraction = any(field.spelled(atom).has(k) for atom in atoms_of(fraction(entry)[1]))
            return field.named(entry, longest=3) if is_fraction and length(fraction(entry)[1]) > 1 else entry

        if not (self.stage.W != 0).any():
            return field.zero
        values = elementwise(apart, self._quiet_values)
        added = np.asarray(self.stage.without_noise(values * self.discount, field)[2]).item()
        if added == 0:
            return added
        with suppress(NotClosed):
            return self.family.element(self.family.basic(self.discount.item()).convolved(self.family.of_element(added)))
        j = self._index
        term = field.result(self.discount) ** (k - 1 - j) * field.result(added).xreplace({k: j})
        return field.name_for(StepSum(term, (j, 0, k - 1)))

    def _form(self, values: Array) -> tuple[Array, list[Any]]:
        values = values.copy() if self.forced is not None else elementwise(self.field.named, values, 30)
        values[0, 0] = self.field.zero
        return self.stage.checked_form(values * self.discount, self.field)

    def _closed_gains(self) -> Array:
        size, M = len(self.final), self._form(self._quiet_values)[0]
        return elementwise(self.family.in_next_step, self.field.solve(M[size:, size:], M[size:, :size]), self._next)

    @cached_property
    def gains(self) -> Array:
        """For one step more than ``k``."""
        size, closed = len(self.final), None
        if self._closed:
            with suppress(np.linalg.LinAlgError):
                closed = self._closed_gains()
        return self._readable(closed, -self._slope(self._next)[size + self._noises :])

    @cached_property
    def _defined(self) -> Conditions:
        if not self._closed:
            return ()
        self.values  # noqa: B018  Summing the noise's cost finds more divisors.
        shown = (self._result(name)[0] for name in ("S", "K"))
        powers = {part for matrix in shown for part in matrix.atoms(sympy.Pow) if part.exp.is_negative}
        bases = sorted({part.base for part in powers if not part.has(sympy.Dummy)}, key=sympy.default_sort_key)
        divisors = dict.fromkeys([*bases, *map(self.field.result, self.family.divisors())])
        return joined(self._closed[1], *(nonzero(divisor, self.field) for divisor in divisors))

    @cached_property
    def _optimal(self) -> Conditions:
        M, pivots = self._form(self._quiet_values)
        controls, sizes = len(M) - len(self.final), self.field.ones(len(M))
        return positive(pivots + check_saddle(M, controls, self.stages.adversaries, sizes, self.field), self.field)

    def conditions(self, steps: Any, *, is_convex: bool) -> Conditions:
        """For so many ``steps``: that nothing divides by zero, and that each step has its optimum."""
        j, first = self._index, 0 if self.forced is None else len(self.last_gains) + 1
        each = () if is_convex else self._optimal
        return joined(self._defined, (AtEachStep(part.xreplace({self.k: j}), (j, first, steps - 1)) for part in each))

    def _result(self, name: str) -> list[Any]:
        """In ``k``. A gain is followed by its own formulas for the last steps."""
        if name not in self._results:
            if name == "S":
                parts = [self._quiet_values[1:, 1:]]
            elif name in ("value", "constant"):
                parts = [self.values if name == "value" else self.values[0, 0] / 2]
            else:
                parts = list(self.problem.feedback(name, np.array([self.gains, *self.last_gains]), self.field))
            self._results[name] = list(map(self.field.result, parts))
        return self._results[name]

    def at(self, name: str, left: Any) -> Any:
        """A result of the solution, by its ``name``, for ``left`` steps left."""
        usual, *early = self._result(name)
        is_value = name in ("S", "value", "constant")
        usual = _joined_powers(usual.xreplace({self.k: left if is_value else left - 1, self._next: left}))
        if name == "value":
            return quadratic_function(np.array(usual), self.field.restore(self.problem.references(self.field)[0][0]))

        def entry(i: int, j: int) -> Any:
            last = ((gain[i, j], sympy.Eq(left, 1 + step)) for step, gain in enumerate(early))
            return sympy.Piecewise(*last, (usual[i, j], True))

        return sympy.ImmutableMatrix(*usual.shape, entry) if early else usual


def _joined_powers(expr: Any) -> Any:
    """``a a^(k - 1)`` as ``a^k``, where the formula is short enough for that to be seen."""
    if expr.is_Matrix:
        return expr.applyfunc(_joined_powers)
    if ink(expr) > 200 or not (expr.is_Add or expr.is_Mul or expr.is_Pow):
        return expr
    parts = list(map(_joined_powers, expr.args))
    if not expr.is_Mul:
        return expr.func(*parts)
    exponents: dict[Any, Any] = defaultdict(int)
    for base, exponent in (part.args if part.is_Pow else (part, 1) for part in parts):
        exponents[base] += exponent
    return sympy.Mul(*(base**exponent for base, exponent in exponents.items()))


def _constant_stages(problem: LQProblem, field: Assuming) -> Any:
    stages = problem.stages(field)
    if not stages.is_constant:
        raise InputError(f"The problem varies in time, so it has no formula for any number of steps; {REMEDY}.")
    return stages
