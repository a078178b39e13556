"""``solve_lmg``: one entry point for every kind of system and criterion."""

from typing import Any

from symlmg.algebra.gausspoly import FieldName
from symlmg.errors import InputError
from symlmg.fields import FLOAT
from symlmg.inputs.reading import read_float
from symlmg.models.criteria import Criterion, FirstExit, read_criterion
from symlmg.models.linear import read_linear

from .game_problem import Game
from .solution import GameSolution
from .values.lazy_values import TOLERANCE, Solver

ON_A_GRID = "Solve it on a grid: solve_lmg(Grid(system, [(low, high, count), ...]), cost, {})."


def solve_lmg(
    system: Any,
    cost: Any,
    criterion: Criterion,
    *,
    passive: Any = None,
    field: FieldName = None,
    tolerance: float = TOLERANCE,
) -> Any:
    """Solve the linearly solvable Markov game.

    The value obeys ``v = cost + E v(x+)`` under the passive policy, and the controller's policy is the passive
    one times ``exp(-E v(x+))``. The result has ``value``, ``policy``, ``adversary`` and ``average_cost``.

    Parameters
    ----------
    system : a ``LinearSystem`` for a closed form; a ``FiniteSystem`` or a ``Grid`` for a table
    cost : a ``GaussPoly``; for a table, one number for each state or a function. A list gives one for each step
    passive : a ``GaussianPolicy``, by default ``N(0, I)``; on a ``FiniteSystem``, probabilities (states, actions),
        by default uniform. Limits clip it; that has a closed form for polynomial costs if the limited controls have
        no gain and are uncorrelated
    field : "float64", "exact", "multiprecision" or a number of digits, to override the choice from the input
    tolerance : for Gaussian terms over an infinite horizon, the bound on the series' tail near the terms, as a
        share of their height

    Examples
    --------
    >>> import sympy, symlmg as sl
    >>> (x,) = sl.coordinates(1)
    >>> solution = sl.solve_lmg(sl.LinearSystem(sympy.Rational(1, 2), 1), x**4, sl.AverageCost())
    >>> solution.value, solution.average_cost
    (16*x**4/15 + 32*x**2/15, 16/3)
    """
    tolerance = read_float(tolerance, "tolerance", above=0)
    if hasattr(type(system), "actions"):
        if tolerance != TOLERANCE:
            raise InputError("tolerance cuts a series, and a table has none; leave it out.")
        from symlmg.tabular.finite_games import solve_game
        from symlmg.tabular.finite_problem import TabularGame

        return solve_game(TabularGame(system, cost, criterion, passive), field)
    if isinstance(read_criterion(criterion), FirstExit):
        raise InputError(
            "First exit has no closed form on a continuous system. "
            + ON_A_GRID.format("FirstExit(lambda x: abs(x[:, 0]) > 1)")
        )
    if hasattr(system, "law") or (callable(system) and not hasattr(system, "dt")):
        raise InputError("Nonlinear dynamics have no closed form. " + ON_A_GRID.format("criterion"))
    solver = Solver(Game(read_linear(system), cost, criterion, passive), field, tolerance)
    if solver.field is FLOAT:
        solver.value(0).blocks()
    solver.require_finite()
    return GameSolution(solver)
