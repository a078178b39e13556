"""``solve_lmg``: one entry point for every kind of system and criterion."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast, overload

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.inputs.any_size import in_any_size
from symlmg.inputs.reading import read_float
from symlmg.inputs.types import FieldChoice
from symlmg.models.criteria import AverageCost, Criterion, Discounted, FiniteHorizon, FirstExit, read_criterion
from symlmg.models.linear import LinearSystem, read_linear
from symlmg.models.policies import GaussianPolicy
from symlmg.models.protocols import ForeignSystem
from symlmg.models.records import Timeline

from .game_problem import Cost, Game
from .solution import GameSolution
from .values.lazy_values import TOLERANCE, Solver

if TYPE_CHECKING:
    from symlmg.models.finite import FiniteSystem, Tabular
    from symlmg.tabular.finite_games import Passive, StateCost, TabularSolution
    from symlmg.tabular.grid import Grid
    from symlmg.tabular.interpolation import GridFunction

ON_A_GRID = "Solve it on a grid: solve_lmg(Grid(system, [(low, high, count), ...]), cost, {})."


@overload
def solve_lmg(
    system: LinearSystem | ForeignSystem,
    cost: Cost | Sequence[Cost],
    criterion: FiniteHorizon,
    *,
    passive: GaussianPolicy | None = None,
    field: FieldChoice = None,
    tolerance: float = TOLERANCE,
) -> GameSolution[Timeline[GaussPoly]]: ...


@overload
def solve_lmg(
    system: LinearSystem | ForeignSystem,
    cost: Cost,
    criterion: Discounted | AverageCost,
    *,
    passive: GaussianPolicy | None = None,
    field: FieldChoice = None,
    tolerance: float = TOLERANCE,
) -> GameSolution[GaussPoly]: ...


@overload
def solve_lmg(
    system: "Grid", cost: "StateCost", criterion: FiniteHorizon, *, passive: "Passive" = None, field: FieldChoice = None
) -> "TabularSolution[tuple[GridFunction, ...]]": ...


@overload
def solve_lmg(
    system: "Grid",
    cost: "StateCost",
    criterion: Discounted | AverageCost | FirstExit,
    *,
    passive: "Passive" = None,
    field: FieldChoice = None,
) -> "TabularSolution[GridFunction]": ...


@overload
def solve_lmg(
    system: "FiniteSystem",
    cost: "StateCost",
    criterion: Criterion,
    *,
    passive: "Passive" = None,
    field: FieldChoice = None,
) -> "TabularSolution[Array]": ...


@in_any_size
def solve_lmg(
    system: "LinearSystem | ForeignSystem | Tabular",
    cost: "Cost | Sequence[Cost] | StateCost",
    criterion: Criterion,
    *,
    passive: "GaussianPolicy | Passive" = None,
    field: FieldChoice = None,
    tolerance: float = TOLERANCE,
) -> "GameSolution[Any] | TabularSolution[Any]":
    """Solve the linearly solvable Markov game.

    The value obeys ``v = cost + E v(x+)`` under the passive policy, and the controller's policy is the passive
    one times ``exp(-E v(x+))``.

    Parameters
    ----------
    system : a ``LinearSystem`` for a closed form; a ``FiniteSystem`` or a ``Grid`` for a table
    cost : a ``GaussPoly``; for a table, one number for each state or a function. A list gives one for each step
    criterion : ``FiniteHorizon``, ``Discounted`` or ``AverageCost``; for a table, also ``FirstExit``
    passive : a ``GaussianPolicy``, by default ``N(0, I)``; on a ``FiniteSystem``, probabilities (states, actions),
        by default uniform. Limits clip it; that has a closed form for polynomial costs if the limited controls have
        no gain and are uncorrelated
    field : "float64", "exact", "multiprecision" or a number of digits, to override the choice from the input
    tolerance : for Gaussian terms over an infinite horizon, the bound on the series' tail near the terms, as a
        share of their height

    Returns
    -------
    A solution with ``value``, ``policy``, ``adversary`` and ``average_cost``. Over a finite horizon, ``value[t]`` is
    the value at step ``t``. The horizon and ``t`` may be integer symbols.

    Examples
    --------
    >>> import sympy, symlmg as sl
    >>> (x,) = sl.coordinates(1)
    >>> solution = sl.solve_lmg(sl.LinearSystem(sympy.Rational(1, 2), 1), x**4, sl.AverageCost())
    >>> solution.value, solution.average_cost
    (16*x**4/15 + 32*x**2/15, 16/3)
    """
    tolerance = read_float(tolerance, "tolerance", above=0)
    if _is_tabular(system):
        if tolerance != TOLERANCE:
            raise InputError("tolerance cuts a series, and a table has none; leave it out.")
        from symlmg.tabular.finite_games import solve_game
        from symlmg.tabular.finite_problem import TabularGame

        return solve_game(TabularGame(system, cost, criterion, passive), field)
    if isinstance(read_criterion(criterion, any_horizon=True), FirstExit):
        raise InputError(
            "First exit has no closed form on a continuous system. "
            + ON_A_GRID.format("FirstExit(lambda x: abs(x[:, 0]) > 1)")
        )
    if _is_nonlinear(system):
        raise InputError("Nonlinear dynamics have no closed form. " + ON_A_GRID.format("criterion"))
    solver = Solver(Game(read_linear(system), cost, criterion, cast(GaussianPolicy, passive)), field, tolerance)
    if solver.field is FLOAT:
        solver.value(0).blocks()
    solver.require_finite()
    return GameSolution(solver)


def _is_tabular(system: object) -> bool:
    if isinstance(system, LinearSystem):  # A closed form does not wait for SciPy to load.
        return False
    from symlmg.models.finite import Tabular

    return isinstance(system, Tabular)


def _is_nonlinear(system: object) -> bool:
    if isinstance(system, LinearSystem):
        return False
    from symlmg.models.nonlinear import NonlinearSystem

    return isinstance(system, NonlinearSystem) or (callable(system) and not isinstance(system, ForeignSystem))
