"""The closed-form solution of a game."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..fields.reading import Values, read_values
from ..models.criteria import Criterion
from ..models.linear import LinearSystem
from ..models.policies import GaussianPolicy
from ..models.records import Record, Timeline
from .values import Solver

if TYPE_CHECKING:
    from .recurrence import Recurrence


@dataclass(frozen=True, eq=False, repr=False)
class GameSolution(Record):
    """What ``solve_lmg`` returns for a ``LinearSystem``."""

    solver: Solver

    def _shown(self) -> list[tuple[str, Any]]:
        steps = self.solver.game.steps
        return [("steps", steps), ("value[0]", self.value[0])]

    @cached_property
    def value(self) -> Any:
        """A ``GaussPoly``; for a finite horizon, one for each ``t`` from 0 to ``steps``."""
        return Timeline(self.solver.value, self.solver.game.steps + 1, "value functions")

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
        """Inequalities on the parameters that the formulas assume."""
        return self.solver.game.conditions

    def subs(self, values: Values) -> "GameSolution":
        """The solution with values for its parameters. The recursion runs again, on those numbers."""
        matched = read_values(values, self.free_symbols)
        return GameSolution(self.solver.subs(matched)) if matched else self

    def recurrence(self, *, rank: int = 1, degree: int = 0, t: int | None = None) -> "Recurrence":
        """How one step changes a term with ``rank`` squares in its exponent and a polynomial of ``degree``."""
        from .recurrence import recurrence

        return recurrence(self.solver.game, rank, degree, t)
