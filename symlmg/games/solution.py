"""The closed-form solution of a game."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly, read_factor
from symlmg.fields import FLOAT, Array, Kind
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.points import read_points
from symlmg.inputs.substitution import read_values
from symlmg.inputs.types import Numbers, Scalar, Values
from symlmg.lq.any_horizon.timelines import StepFormulas, time_symbol
from symlmg.models.composition import Composable, require_same_dynamics
from symlmg.models.criteria import AverageCost, Criterion, is_any_horizon
from symlmg.models.linear import LinearSystem
from symlmg.models.policies import GaussianPolicy
from symlmg.models.records import Record, Timeline

from .policy.players import Adversary
from .policy.tilted import GamePolicy
from .values.lazy_values import Solver, WeightedSum

if TYPE_CHECKING:
    from .values.recurrence import Recurrence

#: A ``GaussPoly``, or over a finite horizon a ``Timeline`` of them.
Value = TypeVar("Value", covariant=True)


@dataclass(frozen=True, eq=False, repr=False)
class GameSolution(Record, Composable, Generic[Value]):
    """What ``solve_lmg`` returns for a ``LinearSystem``. Solutions with the same dynamics add and scale.

    >>> import symlmg as sl
    >>> solution = sl.solve_lmg(sl.LinearSystem(1, 1), sl.quadratic(2), sl.FiniteHorizon(3))
    >>> print(solution.value[0](1.0), (2 * solution).value[0](1.0), solution.policy(1.0, 0))
    6.0 12.0 [-0.8]
    """

    solver: Solver

    def _shown(self) -> list[tuple[str, Any]]:
        if is_any_horizon(self.criterion):
            t = time_symbol(self.free_symbols)
            return [("steps", self.solver.game.steps), (f"value[{t}]", self.solver.value(t))]
        if (steps := self.solver.game.steps) is not None:
            return [("steps", steps), ("value[0]", self.solver.value(0))]
        known = isinstance(self.criterion, AverageCost) and (
            not self.solver.is_series or not self.free_symbols or self.solver.is_brief
        )
        return [("value", self.value), *([("average_cost", self.average_cost)] if known else [])]

    @cached_property
    def value(self) -> Value:
        """A ``GaussPoly``; for a finite horizon, one for each ``t`` from 0 to ``steps``, and ``t`` may be a symbol."""
        steps = self.solver.game.steps
        if steps is None:
            return cast(Value, self.solver.value(0))
        known = None if is_any_horizon(self.criterion) else Timeline(self.solver.value, steps + 1, "value functions")
        return cast(Value, StepFormulas(known, self.solver.value, steps))

    @cached_property
    def average_cost(self) -> Scalar | None:
        """The cost per step under ``AverageCost``, and otherwise None."""
        return self.solver.average_cost()

    @cached_property
    def policy(self) -> GamePolicy:
        """The controller's optimal policy. Calling it gives the most probable control."""
        return GamePolicy(self.solver)

    @cached_property
    def adversary(self) -> Adversary:
        """The optimal adversary, who turns the controller's policy back into the passive one."""
        return Adversary(self.solver)

    def error_bound(self, points: Numbers) -> Array:
        """A proven bound on what cutting the series leaves out of the value; zero where there is no series.

        ``points`` has the shape ``(..., n)``, and the result ``(...)``.
        """
        rows, shape = read_points(points, self.system.dim)
        if not self.solver.is_series:
            return np.zeros(shape)[()]
        require_numbers("error_bound", self, rows)
        return self.solver.error_bound(FLOAT.array(rows)).reshape(shape)[()]

    @property
    def kind(self) -> Kind:
        return self.solver.kind

    def _combined(self, weights: tuple[Any, ...], others: tuple[Any, ...]) -> "GameSolution[Value]":
        for other in others:
            require_same_dynamics(self.solver.game, other.solver.game)
        return GameSolution(WeightedSum(tuple(map(read_factor, weights)), tuple(s.solver for s in (self, *others))))

    @property
    def system(self) -> LinearSystem:
        return self.solver.game.system

    @property
    def cost(self) -> GaussPoly | tuple[GaussPoly, ...]:
        """The running cost, or one for each step."""
        return self.solver.game.cost

    @property
    def criterion(self) -> Criterion:
        return self.solver.game.criterion

    @property
    def passive(self) -> GaussianPolicy:
        return self.solver.game.passive

    @property
    def free_symbols(self) -> frozenset[Any]:
        return self.solver.free_symbols

    @property
    def conditions(self) -> tuple[Any, ...]:
        """Inequalities on the parameters under which the formulas hold, and the value is finite."""
        return self.solver.conditions

    def subs(self, values: Values) -> Self:
        """The solution with ``values`` for its parameters. The recursion runs again, on those numbers."""
        matched = read_values(values, self.free_symbols)
        return type(self)(self.solver.subs(matched)) if matched else self

    def recurrence(self, *, rank: int = 1, degree: int = 0, t: int | None = None) -> "Recurrence":
        """How one step changes a term with ``rank`` squares in its exponent and a polynomial of ``degree``.

        ``t`` chooses the step of a problem that varies in time.
        """
        from .values.recurrence import recurrence

        return recurrence(self.solver.game, rank, degree, t)
