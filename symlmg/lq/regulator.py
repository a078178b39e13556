"""``lqr``, and its solution."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from ..algebra import operations
from ..algebra.gausspoly import FieldName, GaussPoly
from ..algebra.recipes import Recipe
from ..algebra.shapes import quadratic_function
from ..errors import InputError
from ..fields import Array, Field, choose_field, symbols_in
from ..fields.linalg import definiteness
from ..fields.reading import Values
from ..models.criteria import AverageCost, Criterion, read_step
from ..models.policies import GaussianPolicy
from ..models.records import Record, Timeline
from .conditions import Conditions, joined, model_conditions, positive
from .dare import Derivative, RiccatiSolution, solve_stationary
from .modes import is_stable, seen_states
from .problem import LQProblem
from .recursion import Stages, backward, explained, noisy_form
from .riccati import Unbounded, check_saddle, control_sizes, minimise_singular
from .units import solve_refined

#: A symbolic solution with more steps is not derived just to be displayed.
SHOWN_STEPS = 4


class Solved(NamedTuple):
    """Field elements in the problem's own variables, with a leading axis for time even when stationary."""

    gains: Array
    values: Array
    positive: list[Any]
    stationary: RiccatiSolution | None = None
    average_cost: Any = None


@dataclass(frozen=True, eq=False, repr=False)
class LQSolution(Record):
    """The control is ``u = -K x - k`` and the value's Hessian is ``S``.

    For a finite horizon ``S`` and ``value`` are indexed by ``t`` up to ``steps``, and ``K`` and ``k`` up to one less.
    """

    problem: LQProblem
    choice: Any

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
            return _stationary(stages, isinstance(problem.criterion, AverageCost), field)
        except Unbounded as error:
            raise explained(error, "over an infinite horizon") from None

    @property
    def gains(self) -> Array:
        return self._solved.gains

    @property
    def values(self) -> Array:
        return self._solved.values

    @property
    def stationary(self) -> RiccatiSolution | None:
        return self._solved.stationary if self.problem.steps is None else None

    @property
    def average_cost(self) -> Any:
        """The cost per step under ``AverageCost``, and otherwise None."""
        return self._solved.average_cost if self.problem.steps is None else None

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
        """The conditions are derived with the formulas, and are shown when those are."""
        return self._shown() if self._is_long else super()._entries()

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
        return GaussianPolicy.computed(np.zeros((K.shape[-2],) * 2, dtype=int), K, k, None, self.problem.costs)

    @cached_property
    def S(self) -> Any:
        return self.over_time(self.values[:, 1:, 1:])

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

    def value_at(self, t: int) -> GaussPoly:
        count = None if self.problem.steps is None else self.problem.steps + 1
        t = read_step(t + count if count and t in range(-count, 0) else t, count)
        states, restore = self.problem.references(self.field)[0], self.field.restore
        value = quadratic_function(restore(self.values[t]), restore(states[min(t, len(states) - 1)]))
        if not self.conditions:
            return value
        return GaussPoly(Recipe(operations.total, value.dim, (value.recipe,), (), self.conditions))

    @cached_property
    def value(self) -> Any:
        """The cost to go, as a ``GaussPoly``."""
        if self.problem.steps is None:
            return self.value_at(0)
        return Timeline(self.value_at, len(self.values), "value functions")

    @cached_property
    def conditions(self) -> Conditions:
        """Inequalities on the parameters under which this is the optimum."""
        if not self.free_symbols:
            return ()
        problem, stationary = self.problem, self.stationary
        return joined(
            model_conditions(problem.system, problem.criterion),
            getattr(getattr(problem.criterion, "final", None), "conditions", ()),
            stationary.conditions if stationary else (),
            positive(self._solved.positive),
            self._further_conditions(),
        )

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


def _stationary(stages: Stages, average: bool, field: Field) -> Solved:
    (F, H, W), discount = stages.at(0), stages.discount
    riccati = solve_stationary(F[1:, 1:].copy(), H[1:, 1:].copy(), field, discount, stages.adversaries)
    n, m = len(W), F.shape[1] - len(F)
    V = field.zeros((1 + n, 1 + n))
    V[1:, 1:], K = field.array(riccati.S), field.array(riccati.K)
    M, sizes = noisy_form(F, H, W, V * discount, field), control_sizes(F, H, V * discount, field)
    pivots = check_saddle(M, m, stages.adversaries, sizes, field)
    if field.exact and (m == 1 or definiteness(H[1:, 1:], field) == (1, [])):
        pivots = []  # The conditions on the root say the same, with no radical.
    gain, value = minimise_singular(M, m, sizes, field)
    if (value[1:, 0] != 0).any():
        # The step is affine in the value's slope, and moves it by the closed loop's transpose.
        closed = (F[1:, 1 : 1 + n] - F[1:, 1 + n :] @ K) * discount
        V[0, 1:] = V[1:, 0] = _summed_slope(closed, value[1:, 0], field)
        gain, value = minimise_singular(noisy_form(F, H, W, V * discount, field), m, sizes, field)
    gain[:, 1:] = K
    if not average:
        V[0, 0] = (value[0, :1] / (1 - discount))[0]
    return Solved(gain[None], V[None], pivots, riccati, field.result(value[0, 0] / 2) if average else None)


def _summed_slope(closed: Array, slope: Array, field: Field) -> Array:
    """``sum_k closed'^k slope``. Modes that the slope never sees need not settle."""
    seen = seen_states(closed, slope != 0)
    loop, total = closed[np.ix_(seen, seen)], field.zeros(len(slope))
    if not symbols_in(field.restore(loop)) and not is_stable(loop, field):
        raise Unbounded("a linear cost acts on a mode that never settles")
    total[seen] = solve_refined(field.eye(len(loop)) - loop.T, slope[seen], field)
    return total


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
    last reference or a quadratic ``GaussPoly``. An infinite horizon gives the best *stabilising* control.

    >>> import symlmg as sl
    >>> solution = sl.lqr(sl.LinearSystem(0.9, 1, noise=1), 1, 1, sl.AverageCost())
    >>> solution.K, round(float(solution.average_cost), 4)
    (array([[0.53766656]]), 0.7419)
    """
    problem = LQProblem(
        system, Q, R, criterion, N=N, q=q, r=r, reference=reference, control_reference=control_reference
    )
    return LQSolution.solve(problem, field)
