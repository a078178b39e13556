"""The closed-form solution of a game."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from symlmg.algebra.gausspoly import read_factor
from symlmg.algebra.numeric.evaluation import read_points
from symlmg.fields import FLOAT, Kind
from symlmg.fields.choice import require_numbers
from symlmg.inputs.reading import Values, read_values
from symlmg.models.composition import Composable, require_same_dynamics
from symlmg.models.criteria import AverageCost, Criterion
from symlmg.models.linear import LinearSystem
from symlmg.models.policies import GaussianPolicy
from symlmg.models.records import Record, Timeline

from .policy.tilted import Adversary, GamePolicy
from .values.lazy_values import Solver, WeightedSum

if TYPE_CHECKING:
    from .values.recurrence import Recurrence


@dataclass(frozen=True, eq=False, repr=False)
class GameSolution(Record, Composable):
    """What ``solve_lmg`` returns for a ``LinearSystem``. Solutions with the same dynamics add and scale."""

    solver: Solver

    def _shown(self) -> list[tuple[str, Any]]:
        if (steps := self.solver.game.steps) is not None:
            return [("steps", steps), ("value[0]", self.value[0])]
        known = isinstance(self.criterion, AverageCost) and not (self.free_symbols and self.solver.is_series)
        return [("value", self.value), *([("average_cost", self.average_cost)] if known else [])]

    @cached_property
    def value(self) -> Any:
        """A ``GaussPoly``; for a finite horizon, one for each ``t`` from 0 to ``steps``."""
        steps = self.solver.game.steps
        return self.solver.value(0) if steps is None else Timeline(self.solver.value, steps + 1, "value functions")

    @cached_property
    def average_cost(self) -> Any:
        """The cost per step under ``AverageCost``, and otherwise None."""
        return self.solver.average_cost()

    @cached_property
    def policy(self) -> GamePolicy:
        return GamePolicy(self.solver)

    @cached_property
    def adversary(self) -> Adversary:
        return Adversary(self.solver)

    def error_bound(self, points: Any) -> Any:
        """A proven bound on what cutting the series leaves out of the value; zero where there is no series."""
        rows, shape = read_points(points, self.system.dim)
        if not self.solver.is_series:
            return np.zeros(shape)[()]
        require_numbers("error_bound", self, rows)
        return self.solver.error_bound(FLOAT.array(rows)).reshape(shape)[()]

    @property
    def kind(self) -> Kind:
        return self.solver.kind

    def _combined(self, weights: tuple[Any, ...], others: tuple[Any, ...]) -> "GameSolution":
        for other in others:
            require_same_dynamics(self.solver.game, other.solver.game)
        return GameSolution(WeightedSum(tuple(map(read_factor, weights)), tuple(s.solver for s in (self, *others))))

    @property
    def system(self) -> LinearSystem:
        return self.solver.game.system

    @property
    def cost(self) -> Any:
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

    def subs(self, values: Values) -> "GameSolution":
        """The solution with values for its parameters. The recursion runs again, on those numbers."""
        matched = read_values(values, self.free_symbols)
        return GameSolution(self.solver.subs(matched)) if matched else self

    def recurrence(self, *, rank: int = 1, degree: int = 0, t: int | None = None) -> "Recurrence":
        """How one step changes a term with ``rank`` squares in its exponent and a polynomial of ``degree``."""
        from .values.recurrence import recurrence

        return recurrence(self.solver.game, rank, degree, t)
