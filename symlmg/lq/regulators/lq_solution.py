"""What ``lqr`` returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np

from symlmg.algebra import operations
from symlmg.algebra.constructors import quadratic_function
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.recipes import Recipe
from symlmg.errors import IllPosedError, InputError
from symlmg.fields import Array, Field, Kind, symbols_in
from symlmg.inputs.durations import read_step
from symlmg.inputs.substitution import read_values
from symlmg.inputs.types import FieldChoice, Numbers, Values
from symlmg.lq.any_horizon.timelines import StepFormulas, time_symbol
from symlmg.lq.conditions import (
    Conditions,
    field_for,
    joined,
    knowing,
    positive,
    remaining,
    still_open,
)
from symlmg.lq.equations.riccati_solution import Derivative, RiccatiSolution
from symlmg.lq.results import Matrices, Matrix, Number
from symlmg.lq.riccati import Unbounded
from symlmg.models.criteria import AverageCost, FiniteHorizon, is_any_horizon, require_known_horizon
from symlmg.models.linear import LinearSystem
from symlmg.models.policies import GaussianPolicy
from symlmg.models.records import Record, Timeline

from .infinite_horizon import endless_solution
from .lq_problem import LQProblem
from .lq_stages import Solved
from .optimality import has_convex_steps, own_conditions, rules_in_words
from .recursion import backward, explained
from .step_results import as_indexed
from .value_forms import ValueForms

if TYPE_CHECKING:
    from symlmg.lq.any_horizon.horizon_formulas import HorizonFormulas

#: A symbolic solution with more steps is not derived just to be displayed.
SHOWN_STEPS = 4
Value = TypeVar("Value", covariant=True)


@dataclass(frozen=True, eq=False, repr=False)
class LQSolution(Record, Generic[Value]):
    """The control is ``u = -K x - k`` and the value's Hessian is ``S``.

    For a finite horizon ``S`` and ``value`` are indexed by ``t`` up to ``steps``, and ``K`` and ``k`` up to one less.
    In exact work ``t`` may be a symbol, and so may ``steps``.
    """

    problem: LQProblem
    choice: FieldChoice
    #: The inequalities that the user stated.
    assumed: Conditions = ()
    _gain_names: ClassVar[tuple[str, ...]] = ("K", "k")

    @classmethod
    def solve(cls, problem: LQProblem, choice: FieldChoice = None, assumed: Conditions = ()) -> Self:
        """Formulas swell with the horizon, so with symbols they are derived only when they are asked for."""
        solution = cls(problem, choice, assumed)
        if problem.steps is None or problem.kind != Kind.SYMBOLIC:
            solution._solved  # noqa: B018
        elif solution.is_any_horizon:
            solution._formulas  # noqa: B018
        return solution

    @cached_property
    def _solved(self) -> Solved:
        problem, field = self.problem, self.field
        require_known_horizon(problem.criterion, "A policy, or any work on it in numbers,")
        stages = problem.stages(field)
        if problem.steps is not None:
            final = problem.final_form(field)
            return backward(stages, final, problem.steps, field, mended=True, forced=problem.forced)
        try:
            return endless_solution(stages, isinstance(problem.criterion, AverageCost), field)
        except Unbounded as error:
            raise explained(error, "over an infinite horizon") from None

    @property
    def is_any_horizon(self) -> bool:
        """Whether the number of steps is a symbol."""
        return is_any_horizon(self.problem.criterion)

    @property
    def gains(self) -> Array:
        return self._solved.gains

    @property
    def has_mended(self) -> bool:
        """Whether any step lost digits, and was worked again."""
        return self._solved.has_mended

    @property
    def first_infinite(self) -> int | None:
        """The first step from which most states can no longer reach a forced final state."""
        return None if self.problem.forced is None else min(self._solved.misses)

    @cached_property
    def forms(self) -> ValueForms:
        return ValueForms(self.problem, self._solved, self.field)

    @property
    def values(self) -> Array:
        """The values' forms about the references."""
        return self.forms.about_references

    @property
    def average_cost(self) -> "Number | None":
        """The cost per step under ``AverageCost``, and otherwise None."""
        return self.field.result(self.forms.average_cost) if isinstance(self.problem.criterion, AverageCost) else None

    @cached_property
    def field(self) -> Field:
        return field_for(self.choice, self._given_conditions if self.free_symbols else (), self.problem)

    @property
    def system(self) -> LinearSystem:
        return self.problem.system

    @property
    def free_symbols(self) -> frozenset[Any]:
        return self.problem.free_symbols

    @property
    def _is_long(self) -> bool:
        return bool(self.free_symbols) and not self.is_any_horizon and (self.problem.steps or 0) > SHOWN_STEPS

    def _entries(self) -> list[tuple[str, Any]]:
        """Over a long horizon, the steps' conditions swell as the formulas do, so they print as a rule."""
        if not self._is_long:
            return super()._entries()
        rules = [] if self._has_minima else rules_in_words(self.problem)
        stated = [*self._given_conditions, *rules]
        return [*self._shown(), *([("conditions", stated)] if stated else [])]

    def _shown(self) -> list[tuple[str, Any]]:
        if self._is_long:
            return [("steps", self.problem.steps)]
        steps, offsets = self.problem.steps, ("k", "adversary_k")
        t = time_symbol(self.free_symbols) if self.is_any_horizon else 0
        shown = [("steps", steps)]
        for name in ("S", *(() if steps == 0 else self._gain_names)):
            label, value = (name, getattr(self, name)) if steps is None else (f"{name}[{t}]", getattr(self, name)[t])
            if name not in offsets or (np.array(value) != 0).any():
                shown.append((label, value))
        return [*shown, ("average_cost", self.average_cost)]

    def over_time(self, stack: Array, infinite: dict[int, Array] | None = None) -> Any:
        return as_indexed(self.problem, self.field, stack, infinite)

    @property
    def _horizon(self) -> Any:
        """The number of steps of a finite horizon, which may be a symbol."""
        return self.problem.steps

    @cached_property
    def _formulas(self) -> "HorizonFormulas":
        from symlmg.lq.any_horizon.horizon_formulas import HorizonFormulas
        from symlmg.lq.any_horizon.scaled_formulas import ScaledFormulas

        return (ScaledFormulas if self.system.scaled_noise else HorizonFormulas)(self.problem, knowing(self.field))

    def _formula(self, name: str, t: Any) -> Any:
        """The result of this ``name`` at a time ``t``, where that or the horizon is a symbol."""
        left = self._horizon - t
        if not symbols_in(left):
            steps = max(int(left), 0 if self.problem.forced is None else self.system.dim)
            shorter = replace(self.problem, criterion=replace(cast(FiniteHorizon, self.problem.criterion), steps=steps))
            return getattr(self.solve(shorter, "exact", self.assumed), name)[steps - int(left)]
        found = self._formulas.at(name, left)
        return _provided(found, self._formula_conditions(left)) if name == "value" else found

    def _formula_conditions(self, steps: Any) -> Conditions:
        return still_open(self._formulas.conditions(steps, is_convex=self._is_convex), self._formulas.field)

    def _indexed(self, name: str, known: Callable[[], Any], *, at_end: bool) -> Any:
        """Formulas take a time that is a symbol too. ``at_end`` says that there is one after the last step."""
        found = None if self.is_any_horizon else known()
        if found is not None and not isinstance(found, Timeline):
            return found
        return StepFormulas(found, partial(self._formula, name), self._horizon - (0 if at_end else 1))

    def _gain(self, name: str) -> Any:
        return self._indexed(
            name,
            lambda: self.over_time(self.problem.feedback(name, self.gains, self.field)),
            at_end=False,
        )

    def _policy(self, *names: str) -> GaussianPolicy:
        parts = (self.problem.feedback(name, self.gains, self.field) for name in names)
        K, k = (self.field.restore(part[0] if self.problem.steps is None else part) for part in parts)
        policy = GaussianPolicy.computed(np.zeros((K.shape[-2],) * 2, dtype=int), K, k, None, self.problem.costs)
        return policy.assuming(self.conditions) if policy.free_symbols else policy

    def _part_of_values(self, values: Array, part: Any) -> Any:
        misses = {t: miss[part] for t, miss in self._solved.misses.items()}
        return self.over_time(values, misses)

    @cached_property
    def S(self) -> Matrices:
        """The value's Hessian, (n, n) at each step."""
        inner = np.s_[1:, 1:]
        return self._indexed("S", lambda: self._part_of_values(self._solved.values[:, *inner], inner), at_end=True)

    @cached_property
    def K(self) -> Matrices:
        """The gain, (m, n) at each step."""
        return self._gain("K")

    @cached_property
    def k(self) -> Matrices:
        """The control's offset, (m,) at each step."""
        return self._gain("k")

    @cached_property
    def constant(self) -> "Number | Matrices":
        """The value at the reference. With no drift or linear cost, this is what the noise costs."""
        return self._indexed("constant", lambda: self._part_of_values(self.values[:, 0, 0] / 2, (0, 0)), at_end=True)

    @cached_property
    def policy(self) -> GaussianPolicy:
        """Call it as ``policy(x, t)``."""
        return self._policy("K", "k")

    @cached_property
    def recurs_in_code(self) -> bool:
        """Whether exported code runs the recursion on its parameters, and so needs none of the swollen formulas."""
        require_known_horizon((problem := self.problem).criterion, "Exported code")
        plain = bool(problem.free_symbols and problem.steps) and problem.forced is None
        return plain and problem.stages(self.field).is_constant

    def value_at(self, t: int) -> GaussPoly:
        """The cost to go from step ``t``."""
        if self.problem.steps is not None and (self.is_any_horizon or symbols_in(t)):
            return self._values_over_time[t]
        count = None if self.problem.steps is None else self.problem.steps + 1
        t = read_step(t + count if count and t in range(-count, 0) else t, count)
        if t in self._solved.misses:
            raise IllPosedError(
                f"t is {t}, too late for most states to reach the forced final state, so the value is infinite; "
                f"give a step below {self.first_infinite}."
            )
        into, centre, form = self.forms.at(t)
        if into is not None:
            return quadratic_function(form, into @ centre).affine(into)
        return _provided(quadratic_function(form, centre), self.conditions)

    @cached_property
    def value(self) -> Value:
        """The cost to go, as a ``GaussPoly``; over a finite horizon, one for each step."""
        return cast(Value, self.value_at(0) if self.problem.steps is None else self._values_over_time)

    @cached_property
    def _values_over_time(self) -> Timeline[GaussPoly]:
        return self._indexed(
            "value", lambda: Timeline(self.value_at, self._horizon + 1, "value functions"), at_end=True
        )

    @cached_property
    def conditions(self) -> Conditions:
        """Inequalities on the parameters under which this is the optimum."""
        if not self.free_symbols:
            return ()
        if self.is_any_horizon:
            return self._formula_conditions(self.problem.steps)
        if self._has_minima:
            return self._given_conditions
        root = self._solved.root.conditions if self._solved.root else ()
        return still_open(
            joined(root, positive(self._solved.positive, self.field), self._further_conditions()), self.field
        )

    @property
    def _given_conditions(self) -> Conditions:
        return joined(self.assumed, own_conditions(self.problem))

    @property
    def _has_minima(self) -> bool:
        return self.problem.forced is None and self._is_convex

    @cached_property
    def _is_convex(self) -> bool:
        return has_convex_steps(self.problem, self.field)

    def _further_conditions(self) -> Conditions:
        return ()

    def subs(self, values: Values) -> Self:
        """The solution with ``values`` for its parameters. The recursion runs again, on those numbers."""
        problem = self.problem.subs(matched := read_values(values, self.free_symbols))
        return type(self).solve(problem, self.choice, remaining(self.assumed, matched, problem))

    @cached_property
    def _riccati(self) -> RiccatiSolution:
        stages, root = self.problem.stages(self.field), self.problem.steps is None and self._solved.root
        if not root or stages.adversaries:
            raise InputError("This needs the stationary solution of lqr; use Discounted or AverageCost.")
        F, H, discount = map(self.field.restore, (stages.F[0, 1:, 1:], stages.H[0, 1:, 1:], stages.discount))
        return RiccatiSolution(self.S, self.K, root.error, (F, H, discount), self.field, root.conditions)

    @property
    def error_estimate(self) -> float | None:
        """The relative error of a stationary ``S``."""
        return self._solved.root.error if self.problem.steps is None and self._solved.root else None

    @property
    def poles(self) -> Array:
        """The eigenvalues of ``A - B K``, over an infinite horizon."""
        return self._riccati.poles

    def reference_gain(self, outputs: Numbers) -> Matrix:
        """As for ``dare``: adding this times ``r`` to the control moves the steady ``outputs @ x`` by ``r``."""
        return self._riccati.reference_gain(outputs)

    def derivative(
        self,
        *,
        A: Numbers | None = None,
        B: Numbers | None = None,
        Q: Numbers | None = None,
        R: Numbers | None = None,
        N: Numbers | None = None,
    ) -> Derivative:
        """As for ``dare``: the change of ``S`` and ``K`` along the directions ``A``, ``B``, ``Q``, ``R`` and ``N``."""
        return self._plain_riccati().derivative(A=A, B=B, Q=Q, R=R, N=N)

    def jacobian(self, name: str) -> Derivative:
        """As for ``dare``: all derivatives in the matrix of this ``name``."""
        return self._plain_riccati().jacobian(name)

    def _plain_riccati(self) -> RiccatiSolution:
        if self.system.scaled_noise or self.problem.stages(self.field).risks is not None:
            raise InputError(
                "Derivatives leave out scaled_noise and risk_aversion; differentiate a solution in symbols."
            )
        return self._riccati


def _provided(value: GaussPoly, conditions: Conditions) -> GaussPoly:
    return GaussPoly(Recipe(operations.total, value.dim, (value.recipe,), (), conditions)) if conditions else value
