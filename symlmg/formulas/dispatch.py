"""Which matrix formula stands in for each usual call."""

import inspect
from collections.abc import Callable
from typing import Any

from symlmg.errors import InputError

from .matrix_equations import matrix_care, matrix_dare, matrix_dlyap, matrix_lyap
from .matrix_filters import matrix_belief, matrix_dual, matrix_filter, matrix_smoother, matrix_steady_filter
from .matrix_function import matrix_gaussian, matrix_quadratic
from .matrix_game import matrix_game
from .matrix_models import matrix_policy, matrix_system
from .matrix_parsing import from_matrices
from .matrix_regulator import matrix_lq_game, matrix_regulator

FORMULAS: dict[str, Callable[..., Any]] = {
    "gaussian": matrix_gaussian,
    "quadratic": matrix_quadratic,
    "from_sympy": from_matrices,
    "LinearSystem": matrix_system,
    "GaussianPolicy": matrix_policy,
    "solve_lmg": matrix_game,
    "lqr": matrix_regulator,
    "lq_game": matrix_lq_game,
    "dare": matrix_dare,
    "care": matrix_care,
    "dlyap": matrix_dlyap,
    "lyap": matrix_lyap,
    "kalman_filter": matrix_filter,
    "kalman_smoother": matrix_smoother,
    "kalman_belief": matrix_belief,
    "steady_kalman": matrix_steady_filter,
    "kalman_dual": matrix_dual,
}


def formula_for(call: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """An argument that the formula does not take is refused, unless it has its default."""
    formula, usual = FORMULAS[call.__name__], inspect.signature(call)
    taken, given = inspect.signature(formula).parameters, usual.bind(*arguments, **options)
    given.apply_defaults()
    for name, value in given.arguments.items():
        default = usual.parameters[name].default
        is_default = value is default or (isinstance(value, str | float | tuple) and value == default)
        is_exact = name == "field" and isinstance(value, str) and value == "exact"
        if name not in taken and name != "cls" and not (is_default or is_exact):
            raise InputError(
                f"{call.__name__} has no formula with {name} in matrices of any size; leave {name} out, or give the "
                "matrices entries."
            )
    return formula(**{name: value for name, value in given.arguments.items() if name in taken})
