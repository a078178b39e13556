"""``solve_lmg``: one entry point for every kind of system and criterion."""

from typing import Any

from ..algebra.gausspoly import FieldName
from ..fields import FLOAT
from ..models.criteria import Criterion, read_criterion
from ..models.linear import read_linear
from .problem import Game
from .solution import GameSolution
from .values import Solver


def solve_lmg(
    system: Any, cost: Any, criterion: Criterion, *, passive: Any = None, field: FieldName = None
) -> Any:
    """Solve the linearly solvable Markov game, whose value obeys ``v = cost + E v(x+)`` under the passive policy."""
    solver = Solver(Game(read_linear(system), cost, read_criterion(criterion), passive), field)
    solution = GameSolution(solver)
    if solver.field is FLOAT:
        solution.value[0].blocks()
    return solution
