"""A user's planning problem, split into a structure and its numbers.

The structure is traced and compiled once. Parameters, matrices, limits and Gaussian terms are data, with one
row for all steps or one for each.
"""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy

from ..algebra.gausspoly import GaussPoly
from ..algebra.parsing import read_expression, read_variables
from ..algebra.shapes import quadratic
from ..errors import InputError
from ..fields import FLOAT, Array
from ..fields.choice import names_of, require_numbers
from ..fields.matrices import read_symmetric
from ..fields.reading import is_function, read_array
from ..models.criteria import FiniteHorizon, check_steps, varying
from ..models.linear import LinearSystem, read_linear
from ..models.nonlinear import NonlinearSystem
from ..models.policies import read_limits
from .differentiable import Differentiable, Structure, model_of, placeholder
from .stages import Numbers, term_tables
from .trajectory import read_horizon

MOST_FORMS = 64


class Bound(NamedTuple):
    model: Differentiable
    numbers: Numbers
    limits: Array | None
    steps: int


def bind(
    system: Any, cost: Any, criterion: FiniteHorizon, *, limits: Any = None, parameters: Any, R: Any, x: Any, u: Any
) -> Bound:
    """The arguments are those of ``ilqr``."""
    steps, values = read_horizon(criterion), dict(parameters or {})
    if isinstance(system, NonlinearSystem):
        x, u, formulas, matrices = system.x, system.u, system.formulas, []
        values = dict(system.values or ()) | values
    else:
        system, formulas = read_linear(system).subs(values), None
        matrices = [linear_rows(system, criterion)]
        x, u = _read_symbols(x, "x", system.dim), _read_symbols(u, "u", system.control_dim)
    n, m = len(x), len(u)
    if R is not None:
        R = read_symmetric(R, "R", m, varying=True)
        check_steps(criterion, varying(R=(R, 2)))
        matrices.append(FLOAT.array(R).reshape(-1, m * m))

    if listed := isinstance(cost, list | tuple):
        check_steps(criterion, {"cost": len(cost)})
    running, terms = zip(*(_split(item, n, m, values, "cost") for item in (cost if listed else [cost])))
    final, final_terms = _split(criterion.final, n, m, values, "final")
    layouts: tuple[Any, ...] = ()
    tables: tuple[Array, ...] = ()
    if final_terms or any(terms):
        layouts, tables = term_tables([*(terms if listed else terms * steps), final_terms])
    forms, placeholders, changing = _templates(running) if len(set(running)) > 1 else (running[:1], 0, [])

    bounds = None if limits is None else read_limits(limits, m)
    model = model_of(Structure(x, u, formulas, forms, final, placeholders, R is not None, bounds is not None, layouts))
    columns = [np.zeros((1, 2 * m)) if bounds is None else bounds.reshape(1, -1)]
    columns += [_column(parameter, values, steps) for parameter in model.parameters]
    data = joined_rows(columns + changing + matrices, steps)
    return Bound(model, Numbers(data, tables, float(criterion.discount)), bounds, steps)


def _read_symbols(given: Any, name: str, count: int) -> tuple[Any, ...]:
    symbols = _stand_ins(name, count) if given is None else read_variables(given, name)
    if len(symbols) != count:
        what = "states" if name == "x" else "controls"
        raise InputError(f"{name} has {len(symbols)} symbols; give one for each of the system's {count} {what}.")
    return symbols


@cache
def _stand_ins(stem: str, count: int) -> tuple[Any, ...]:
    return sympy.symbols(f"{stem}:{count}", cls=sympy.Dummy)


def _split(cost: Any, n: int, m: int, parameters: dict[Any, Any], name: str) -> tuple[Any, GaussPoly | None]:
    """A cost as an expression and as Gaussian terms in ``[x, u]``, one of which is empty."""
    if isinstance(cost, sympy.Expr) and not cost.is_Matrix:
        return cost, None
    if isinstance(cost, np.ndarray) and cost.shape == (n, n):
        cost = quadratic(cost)
    if isinstance(cost, GaussPoly):
        if cost.dim != n and (cost.dim != n + m or name == "final"):
            raise InputError(
                f"{name} has {cost.dim} coordinates; give it the {n} of the state, or for a running cost also the "
                f"control's {m}."
            )
        return sympy.S.Zero, _widened(cost.subs(parameters) if cost.free_symbols else cost, n + m)
    if isinstance(cost, np.ndarray) and not cost.ndim:
        return _split(cost.item(), n, m, parameters, name)
    if is_function(cost):
        raise InputError(f"{name} is a Python function, which has no derivatives; give a SymPy expression, or use cem.")
    return read_expression(0 if cost is None else cost, name), None


@lru_cache(maxsize=1024)
def _widened(function: GaussPoly, dim: int) -> GaussPoly:
    return function if function.dim == dim else function.affine(np.eye(function.dim, dim, dtype=int))


def _blanked(expr: Any, numbers: list[float]) -> Any:
    """The expression with placeholders for its numbers, which are added to the list."""
    if expr.is_Number:
        numbers.append(float(expr))
        return placeholder(len(numbers) - 1)
    if expr.is_Pow:
        return _blanked(expr.base, numbers) ** expr.exp
    if expr.is_Add or expr.is_Mul or isinstance(expr, sympy.exp | sympy.sin | sympy.cos):
        # SymPy's own order depends on the numbers.
        args = sorted(expr.args, key=lambda arg: (names_of(arg.free_symbols), type(arg).__name__))
        return expr.func(*(_blanked(arg, numbers) for arg in args))
    return expr


@lru_cache(maxsize=16)
def _templates(costs: tuple[Any, ...]) -> tuple[tuple[Any, ...], int, list[Array]]:
    """The distinct forms of the steps' costs, their number of placeholders, and the data that sets each step's."""
    forms: dict[Any, int] = {}
    rows: list[list[float]] = [[] for _ in costs]
    which = [forms.setdefault(_blanked(cost, row), len(forms)) for cost, row in zip(costs, rows)]
    if len(forms) > MOST_FORMS:
        raise InputError(
            f"cost has {len(forms)} different forms; write it once, with symbols for what changes, and pass "
            "parameters=."
        )
    width = max(map(len, rows))
    columns = [np.array([row + [1.0] * (width - len(row)) for row in rows])]
    if len(forms) > 1:
        columns.append(np.array(which, dtype=float)[:, None])
    return tuple(forms), width, columns


def _column(symbol: Any, values: dict[Any, Any], steps: int) -> Array:
    given = values.get(symbol, next((value for key, value in values.items() if str(key) == str(symbol)), None))
    if given is None:
        raise InputError(
            f"The symbol {symbol} is unknown: it is not in the state or the control. Give it a value with "
            f"parameters={{{symbol}: ...}}, or for a LinearSystem name the symbols with x= and u=."
        )
    column = FLOAT.array(read_array(given, f"The value of {symbol}")).reshape(-1, 1)
    if len(column) not in (1, steps, steps + 1):
        raise InputError(
            f"The value of {symbol} has {len(column)} entries; give one, or one for each of the {steps + 1} times."
        )
    return column


def joined_rows(columns: list[Array], steps: int) -> Array:
    """Side by side, with one row if none varies, and otherwise one for each time; the last row fills in."""
    if any(len(column) > 1 for column in columns):
        columns = [column[np.minimum(np.arange(steps + 1), len(column) - 1)] for column in columns]
    return np.ascontiguousarray(np.concatenate(columns, axis=1))


def linear_rows(system: LinearSystem, criterion: FiniteHorizon) -> Array:
    """``[drift, A, B]``, with the noise's mean in the drift, as one row or one for each step."""
    require_numbers("A planner", system)
    check_steps(criterion, system.lengths)
    if not system.control_dim:
        raise InputError("system has no B; a planner needs controls.")
    A, B, drift = system.matrices(FLOAT)
    parts = (drift + system.noise_moments(FLOAT)[0])[..., None], A, B
    lead = max((part.shape[:-2] for part in parts), key=len)
    matrix = np.concatenate([np.broadcast_to(part, (*lead, *part.shape[-2:])) for part in parts], axis=-1)
    return matrix.reshape(-1, system.dim * matrix.shape[-1])
