"""A problem that is solved at every step: its numbers are compiled in, and its symbols are read at run time."""

from dataclasses import replace
from typing import Any

import numpy as np
import sympy

from symlmg.algebra.constructors import quadratic
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.fields import FLOAT, Array, symbols_in
from symlmg.models.criteria import FiniteHorizon
from symlmg.models.linear import read_linear
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.planning.parameters import Parameters
from symlmg.planning.problem_structure import Bound, symbols_of
from symlmg.planning.trajectories.rounded_kinks import rounded
from symlmg.planning.trajectories.stages import MOST_UNROLLED


class RunTimeParameters(Parameters):
    """Leaves the symbols of formulas in place, and their values to each step."""

    def are_constant(self, symbols: frozenset[Any]) -> bool:
        return False

    def column(self, symbol: Any, steps: int, final: Any) -> Array:
        return np.ones((steps + 1, 1))

    def check_spare_keys(self, variables: tuple[Any, ...]) -> None:
        """The controller does so, as at each step."""


def _as_formula(cost: Any, variables: tuple[Any, ...], n: int) -> Any:
    if isinstance(cost, np.ndarray) and cost.shape == (n, n) and symbols_in(cost).isdisjoint(variables):
        cost = quadratic(cost)
    if not isinstance(cost, GaussPoly) or cost.free_symbols or cost.dim not in (n, len(variables)):
        return cost
    if all(block.is_polynomial for block in cost.blocks(FLOAT)):
        return cost.to_sympy(variables[: cost.dim])
    return cost


def folded(
    system: Any, cost: Any, criterion: FiniteHorizon, x: Any, u: Any
) -> tuple[Any, Any, FiniteHorizon, Any, Any]:
    """The same arguments with small matrices and polynomials as formulas, whose zeros cost nothing."""
    system = system if isinstance(system, NonlinearSystem) else read_linear(system)
    x, u = symbols_of(system, x, u, system.dim, system.control_dim)
    is_small = len(x + u) <= MOST_UNROLLED
    if not isinstance(system, NonlinearSystem) and u and not system.lengths and (is_small or system.free_symbols):
        following = system.A @ np.array(x) + system.B @ np.array(u)
        if system.drift is not None:
            following = following + system.drift
        if system.is_gaussian:
            system = NonlinearSystem([sympy.nfloat(row) for row in following], x, u)
    if is_small:
        cost, final = _as_formula(cost, x + u, len(x)), _as_formula(criterion.final, x, len(x))
        criterion = criterion if final is criterion.final else replace(criterion, final=final)
    return system, cost, criterion, x, u


def with_kinks_rounded(problem: Bound) -> Bound:
    if problem.model.is_smooth or not (model := rounded(problem.model)).widths:
        return problem
    return problem._replace(
        model=model, numbers=model.widened(problem.numbers, np.zeros(len(model.widths)), ramps=True)
    )
