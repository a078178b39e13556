"""``lqr``, and its solution."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from symlmg.algebra import operations
from symlmg.algebra.constructors import quadratic_function
from symlmg.algebra.gausspoly import FieldName, GaussPoly
from symlmg.algebra.recipes import Recipe
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, choose_field
from symlmg.fields.linalg import definiteness
from symlmg.inputs.reading import Values
from symlmg.lq.conditions import Conditions, is_convex, joined, model_conditions, positive
from symlmg.lq.equations.riccati_solution import Derivative, RiccatiSolution
from symlmg.lq.equations.seen_subspace import View
from symlmg.lq.riccati import Unbounded
from symlmg.models.criteria import AverageCost, Criterion, read_step
from symlmg.models.policies import GaussianPolicy
from symlmg.models.records import Record, Timeline

from .centres import Centred, constants_at, recentred, value_view
from .infinite_horizon import Solved, endless_solution
from .lq_problem import LQProblem
from .recursion import backward, explained

#: A symbolic solution with more steps is not derived just to be displayed.
SHOWN_STEPS = 4


@dataclass(frozen=True, eq=False, repr=False)
class LQSolution(Record):
    """The control is ``u = -K x - k`` and the value's Hessian is ``S``.

    For a finite horizon ``S`` and ``value`` are indexed by ``t`` up to ``steps``, and ``K`` and ``k`` up to one less.
    """

    problem: LQProblem
    choice: Any
    _rules: ClassVar[tuple[str, ...]] = ("R + discount B' S B positive definite",)

    @classmethod
    def solve(cls, problem: LQProblem, choice: FieldName = None) -> Self:
        """Formulas swell with the horizon, so with symbols they are derived only when they are asked for."""
        solution = cls(problem, choice)
        if problem.steps is None or not problem.free_symbols:
            solution._solved  # noqa: B018
        return solution

    @cached_property
    def _solved(self) -> Solved:
        problem, field = self.problem, self.field
        stages = problem.stages(field)
        if problem.steps is not None:
            return Solved(*backward(stages, problem.final_form(field), problem.steps, field, mended=True))
        try:
            return endless_solution(stages, isinstance(problem.criterion, AverageCost), field)
        except Unbounded as error:
            raise explained(error, "over an infinite horizon") from None

    @property
    def gains(self) -> Array:
        return self._solved.gains

    @cached_property
    def _summed(self) -> Centred:
        gains, values = self._solved[:2]
        if self.field is FLOAT and (gains[..., 0].any() or values[:, 1:, 0].any()):
            return recentred(self.problem, gains, values)
        return Centred(self.problem.references(self.field)[0], values)

    @cached_property
    def centred(self) -> Centred:
        """The values, about points near which they keep their digits."""
        if not isinstance(self.problem.criterion, AverageCost):
            return self._summed
        forms = self._solved.values.copy()
        forms[0, 0, 0] = self.field.zero
        return Centred(self.problem.references(self.field)[0], forms)

    @cached_property
    def values(self) -> Array:
        """The values' forms about the references."""
        if self._summed.forms is self._solved.values or isinstance(self.problem.criterion, AverageCost):
            return self.centred.forms
        values = self._solved.values.copy()
        values[:, 0, 0] = constants_at(self.centred, self.problem.references(FLOAT)[0])
        return values

    @property
    def stationary(self) -> RiccatiSolution | None:
        return self._solved.stationary if self.problem.steps is None else None

    @property
    def average_cost(self) -> Any:
        """The cost per step under ``AverageCost``, and otherwise None."""
        average = isinstance(self.problem.criterion, AverageCost)
        return self.field.result(self._summed.forms[0, 0, 0] / 2) if average else None

    @cached_property
    def field(self) -> Field:
        return choose_field(self.problem, field=self.choice)

    @property
    def system(self) -> Any:
        return self.problem.system

    @property
    def free_symbols(self) -> frozenset[Any]:
        return self.problem.free_symbols

    @property
    def _is_long(self) -> bool:
        return bool(self.free_symbols) and (self.problem.steps or 0) > SHOWN_STEPS

    def _entries(self) -> list[tuple[str, Any]]:
        """Over a long horizon, the steps' conditions swell as the formulas do, so they print as a rule."""
        if not self._is_long:
            return super()._entries()
        rules = [] if self._has_minima else [f"{rule} at each step" for rule in self._rules]
        stated = [*self._given_conditions, *rules]
        return [*self._shown(), *([("conditions", stated)] if stated else [])]

    def _shown(self) -> list[tuple[str, Any]]:
        if self._is_long:
            return [("steps", self.problem.steps)]
        if self.problem.steps is not None:
            gain = [("K[0]", self.K[0])] if self.problem.steps else []
            return [("steps", self.problem.steps), ("S[0]", self.S[0]), *gain]
        average = [] if self.average_cost is None else [("average_cost", self.average_cost)]
        return [("S", self.S), ("K", self.K), *average]

    def over_time(self, stack: Array) -> Any:
        """A stack of elements as users index it. Formulas are written out only when they are asked for."""
        if self.problem.steps is None:
            return self.field.result(stack[0])
        if self.field.exact:
            return Timeline(partial(_result_at, self.field, stack), len(stack), "formulas")
        return self.field.result(stack)

    def _feedback(self, rows: slice, reference: Any = 0) -> tuple[Array, Array]:
        states = self.problem.references(self.field)[0]
        K = self.gains[:, rows, 1:]
        return K, self.gains[:, rows, 0] - (K @ states[: max(len(K), 1), :, None])[..., 0] - reference

    @cached_property
    def _control(self) -> tuple[Array, Array]:
        return self._feedback(slice(self.problem.adversaries, None), self.problem.references(self.field)[1])

    def _policy(self, K: Array, k: Array) -> GaussianPolicy:
        K, k = (self.field.restore(part[0] if self.problem.steps is None else part) for part in (K, k))
        policy = GaussianPolicy.computed(np.zeros((K.shape[-2],) * 2, dtype=int), K, k, None, self.problem.costs)
        return policy.assuming(self.conditions) if policy.free_symbols else policy

    @cached_property
    def S(self) -> Any:
        return self.over_time(self._solved.values[:, 1:, 1:])

    @cached_property
    def K(self) -> Any:
        return self.over_time(self.gains[:, self.problem.adversaries :, 1:])

    @cached_property
    def k(self) -> Any:
        return self.over_time(self._control[1])

    @cached_property
    def constant(self) -> Any:
        """The value at the reference. With no drift or linear cost, this is what the noise costs."""
        return self.over_time(self.values[:, 0, 0] / 2)

    @cached_property
    def policy(self) -> GaussianPolicy:
        """Call it as ``policy(x, t)``."""
        return self._policy(*self._control)

    @cached_property
    def _view(self) -> View | None:
        return value_view(self.problem, self.gains) if self.field is FLOAT else None

    def value_at(self, t: int) -> GaussPoly:
        count = None if self.problem.steps is None else self.problem.steps + 1
        t = read_step(t + count if count and t in range(-count, 0) else t, count)
        (centres, forms), restore = self.centred, self.field.restore
        form, centre = restore(forms[t]), restore(centres[min(t, len(centres) - 1)])
        if view := self._view:
            back = view.beside(0, FLOAT)
            return quadratic_function(back.T @ form @ back, view.into @ centre).affine(view.into)
        value = quadratic_function(form, centre)
        if not self.conditions:
            return value
        return GaussPoly(Recipe(operations.total, value.dim, (value.recipe,), (), self.conditions))

    @cached_property
    def value(self) -> Any:
        """The cost to go, as a ``GaussPoly``."""
        if self.problem.steps is None:
            return self.value_at(0)
        return Timeline(self.value_at, self.problem.steps + 1, "value functions")

    @cached_property
    def conditions(self) -> Conditions:
        """Inequalities on the parameters under which this is the optimum."""
        if not self.free_symbols:
            return ()
        if self._has_minima:
            return self._given_conditions
        return joined(
            self._given_conditions,
            self.stationary.conditions if self.stationary else (),
            positive(self._solved.positive),
            self._further_conditions(),
        )

    @property
    def _given_conditions(self) -> Conditions:
        criterion = self.problem.criterion
        final = getattr(criterion, "final", None)
        return joined(model_conditions(self.system, criterion), getattr(final, "conditions", ()))

    @cached_property
    def _has_minima(self) -> bool:
        """Whether convex costs and a price on every control give each step a minimum, for all values of the symbols."""
        problem, field, n = self.problem, self.field, self.system.dim
        if problem.steps is None or problem.adversaries:
            return False
        costs = problem.stages(field).H[:, 1:, 1:]
        convex = all(is_convex(form) for form in (*costs, problem.final_form(field)[1:, 1:]))
        return convex and all(definiteness(H[n:, n:], field) == (1, []) for H in costs)

    def _further_conditions(self) -> Conditions:
        return ()

    def subs(self, values: Values) -> Self:
        """The solution with values for its parameters. The recursion runs again, on those numbers."""
        return type(self).solve(self.problem.subs(values), self.choice)

    def _riccati(self) -> RiccatiSolution:
        if self.stationary is None or self.problem.adversaries:
            raise InputError("This needs the stationary solution of lqr; use Discounted or AverageCost.")
        return self.stationary

    @property
    def error_estimate(self) -> float | None:
        """The relative error of a stationary ``S``."""
        return None if self.stationary is None else self.stationary.error_estimate

    def derivative(self, *, A: Any = None, B: Any = None, Q: Any = None, R: Any = None, N: Any = None) -> Derivative:
        """As for ``dare``."""
        return self._riccati().derivative(A=A, B=B, Q=Q, R=R, N=N)

    def jacobian(self, name: str) -> Derivative:
        """As for ``dare``."""
        return self._riccati().jacobian(name)


def _result_at(field: Field, stack: Array, t: int) -> Any:
    return field.result(stack[t])


def lqr(
    system: Any,
    Q: Any,
    R: Any,
    criterion: Criterion,
    *,
    N: Any = None,
    q: Any = None,
    r: Any = None,
    reference: Any = None,
    control_reference: Any = None,
    field: FieldName = None,
) -> LQSolution:
    """Minimise the stage cost ``(e'Qe + v'Rv)/2 + e'Nv + q'x + r'u`` under a criterion.

    Here ``e = x - reference`` and ``v = u - control_reference``. For a finite horizon any argument may have a
    leading axis for time, ``reference`` with one row more than the steps, and ``final`` is a matrix about the
    last reference or a quadratic ``GaussPoly``. An infinite horizon gives the best *stabilising* control; where
    there is none, the best that stabilises all that the cost sees.

    >>> import symlmg as sl
    >>> solution = sl.lqr(sl.LinearSystem(0.9, 1, noise=1), 1, 1, sl.AverageCost())
    >>> solution.K, round(float(solution.average_cost), 4)
    (array([[0.53766656]]), 0.7419)
    """
    problem = LQProblem(
        system, Q, R, criterion, N=N, q=q, r=r, reference=reference, control_reference=control_reference
    )
    return LQSolution.solve(problem, field)
