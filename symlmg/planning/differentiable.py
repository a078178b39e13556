"""Dynamics and costs from SymPy expressions and ``GaussPoly``s, split into a structure and its numbers.

The structure is traced and compiled once. Parameters, matrices, limits and Gaussian terms are data, with one
row for all steps or one for each.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy

from ..algebra.gausspoly import GaussPoly
from ..algebra.parsing import check_namesakes, read_expression, read_variables
from ..algebra.shapes import quadratic
from ..algebra.tables import Layout, flat_derivatives
from ..codegen.differentiation import gradient, jacobian
from ..codegen.expressions import Tracer
from ..errors import InputError
from ..fields import FLOAT, Array, symbols_in
from ..fields.choice import names_of, require_numbers
from ..fields.linalg import symmetrised
from ..fields.matrices import read_symmetric
from ..fields.reading import read_array
from ..fields.trace import TRACE, equal, where
from ..models.criteria import FiniteHorizon, check_steps, varying
from ..models.linear import LinearSystem, read_linear
from ..models.nonlinear import NonlinearSystem, other_symbols, sorted_symbols
from ..models.policies import read_limits
from .stages import Model, Stage, term_tables, with_constant

MOST_FORMS = 64


class Structure(NamedTuple):
    x: tuple[Any, ...]
    u: tuple[Any, ...]
    #: ``NonlinearSystem.formulas``, or None when ``[drift, A, B]`` is data.
    formulas: Any
    #: The forms that the running cost takes, with placeholders for the numbers that differ between steps.
    running: tuple[Any, ...]
    final: Any
    placeholders: int
    has_effort: bool
    limited: bool
    layouts: tuple[Layout, ...]


class Differentiable(Model):
    def __init__(self, structure: Structure) -> None:
        self.structure, self.layouts, self.limited = structure, structure.layouts, structure.limited
        self.n, self.m = self.state_size, self.control_size = n, m = len(structure.x), len(structure.u)
        self.curves, self.system = structure.formulas is not None, None
        variables, expressions = structure.x + structure.u, [*structure.running, structure.final]
        check_namesakes(symbols_in(expressions), variables)
        if used := symbols_in(structure.final).intersection(structure.u):
            raise InputError(f"final depends on the control {names_of(used)}; write it in the state alone.")
        holders = [_placeholder(i) for i in range(structure.placeholders)]
        symbols = other_symbols(expressions, variables).difference(holders)
        if structure.formulas is not None:
            rate, x, u, method, dt = structure.formulas
            self.system = NonlinearSystem(rate, x, u, method=method, dt=dt)
            symbols |= set(self.system.parameters)
        self.parameters = sorted_symbols(symbols)
        self.symbols = (*self.parameters, *holders)
        self.ends = np.cumsum(
            [
                len(self.symbols),
                len(structure.running) > 1,
                n * (1 + n + m) * (not self.curves),
                m * m * structure.has_effort,
            ]
        )
        self.width = 2 * m + int(self.ends[-1])

    def _parts(self, stage: Stage, x: Array, u: Array) -> tuple[Array, Any, Any]:
        """The next state, and the running and final costs without their Gaussian terms."""
        values, which, matrix, R, _ = np.split(stage.data, self.ends)
        known, structure = dict(zip(self.symbols, values)), self.structure
        if self.system is None:
            following = matrix.reshape(self.n, -1) @ np.concatenate([[1.0], x, u])
        else:
            following = self.system.traced(x, u, known)
        tracer = Tracer({**known, **dict(zip(structure.x + structure.u, [*x, *u]))}, "cost")
        cost = tracer.number(structure.running[0])
        for i, form in enumerate(structure.running[1:], 1):
            cost = where(equal(which[0], i), tracer.number(form), cost)
        return (following, cost + (u @ R.reshape(self.m, -1) @ u / 2 if len(R) else 0), tracer.number(structure.final))

    def _terms(self, stage: Stage, point: Array, orders: tuple[int, ...]) -> Array:
        return stage.sum(
            lambda term: flat_derivatives(term, point, orders), sum(len(point) ** order for order in orders)
        )

    def costs(self, stage: Stage, x: Array, u: Array) -> tuple[Array, Any, Any]:
        following, running, final = self._parts(stage, x, u)
        terms = self._terms(stage, np.concatenate([x, u]), (0,))[0]
        return following, running + terms, final + terms

    def advance(
        self, stage: Stage, state: Array, u: Array, old_control: Array, gain: Array, blend: Any
    ) -> tuple[Array, Array, Any]:
        return u, *self.costs(stage, state, u)[:2]

    def _form(self, stage: Stage, point: Array, cost: Any, curving: Any = 0.0) -> Array:
        size, terms, slope = len(point), self._terms(stage, point, (0, 1, 2)), gradient(cost, point)
        hessian = symmetrised(jacobian(slope + gradient(curving, point), point)) + terms[1 + size :].reshape(size, size)
        return with_constant(cost + terms[0], slope + terms[1 : 1 + size], hessian)

    def expand(self, stage: Stage, state: Array, control: Array, slope: Array | None) -> tuple[Array, Array]:
        point = np.concatenate([state, control])
        following, cost, _ = self._parts(stage, state, control)
        return jacobian(following, point), self._form(stage, point, cost, 0.0 if slope is None else slope @ following)

    def expand_final(self, stage: Stage, state: Array) -> Array:
        u = TRACE.zeros(self.m)
        return self._form(stage, np.concatenate([state, u]), self._parts(stage, state, u)[2])[
            : 1 + self.n, : 1 + self.n
        ]


model_of: Callable[[Structure], Differentiable] = lru_cache(maxsize=64)(Differentiable)


@cache
def _placeholder(index: int) -> Any:
    return sympy.Dummy(f"c{index}", dummy_index=index)


@lru_cache(maxsize=16)
def _templates(costs: tuple[Any, ...]) -> tuple[tuple[Any, ...], Array, Array]:
    """The distinct forms of a list of expressions, each step's numbers, and each step's form."""
    forms: dict[Any, int] = {}
    rows: list[list[float]] = []
    which = []

    def blank(expr: Any, numbers: list[float]) -> Any:
        if expr.is_Number:
            numbers.append(float(expr))
            return _placeholder(len(numbers) - 1)
        if expr.is_Pow:
            return blank(expr.base, numbers) ** expr.exp
        if expr.is_Add or expr.is_Mul or isinstance(expr, sympy.exp | sympy.sin | sympy.cos):
            return expr.func(
                *(
                    blank(arg, numbers)
                    for arg in sorted(expr.args, key=lambda arg: (names_of(arg.free_symbols), type(arg).__name__))
                )
            )
        return expr

    for cost in costs:
        rows.append([])
        which.append(forms.setdefault(blank(cost, rows[-1]), len(forms)))
    if len(forms) > MOST_FORMS:
        raise InputError(
            f"cost has {len(forms)} different forms; write it once, with symbols for what changes, and pass "
            "parameters=."
        )
    width = max(map(len, rows))
    return (
        tuple(forms),
        np.array([row + [1.0] * (width - len(row)) for row in rows]),
        np.array(which, dtype=float)[:, None],
    )


def _split(cost: Any, n: int, m: int, parameters: dict[Any, Any], name: str) -> tuple[Any, GaussPoly | None]:
    """A cost as an expression and as Gaussian terms in ``[x, u]``, one of which is empty."""
    if isinstance(cost, np.ndarray) and cost.ndim == 2 and cost.shape == (n, n):
        cost = quadratic(cost)
    if not isinstance(cost, GaussPoly):
        cost = cost.item() if isinstance(cost, np.ndarray) and not cost.ndim else cost
        if callable(cost) and not isinstance(cost, sympy.Basic):
            raise InputError(
                f"{name} is a Python function, which has no derivatives; give a SymPy expression, or use cem."
            )
        return cost if isinstance(cost, sympy.Expr) and not cost.is_Matrix else read_expression(
            0 if cost is None else cost, name
        ), None
    if cost.dim not in (n, n + m * (name != "final")):
        raise InputError(
            f"{name} has {cost.dim} coordinates; give it the {n} of the state, or for a running cost also the "
            f"control's {m}."
        )
    return sympy.S.Zero, _widened(cost.subs(parameters) if cost.free_symbols else cost, n + m)


@lru_cache(maxsize=1024)
def _widened(function: GaussPoly, dim: int) -> GaussPoly:
    return function if function.dim == dim else function.affine(np.eye(function.dim, dim, dtype=int))


@cache
def _stand_ins(stem: str, count: int) -> tuple[Any, ...]:
    return sympy.symbols(f"{stem}:{count}", cls=sympy.Dummy)


def _column(symbol: Any, values: dict[Any, Any], steps: int) -> Array:
    given = values.get(symbol, next((v for key, v in values.items() if str(key) == str(symbol)), None))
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
    if all(len(column) == 1 for column in columns):
        return np.concatenate(columns, axis=1)
    return np.concatenate([column[np.minimum(np.arange(steps + 1), len(column) - 1)] for column in columns], axis=1)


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


class Bound(NamedTuple):
    model: Differentiable
    data: Array
    tables: tuple[Array, ...]
    limits: Array | None


def bind(
    system: Any, cost: Any, criterion: FiniteHorizon, limits: Any, parameters: Any, R: Any, x: Any, u: Any
) -> Bound:
    steps, values, columns = criterion.steps, dict(parameters or {}), []
    if isinstance(system, NonlinearSystem):
        x = system.x
        u = system.u
        formulas = system.formulas
        values = dict(system.values or ()) | values
    else:
        system, formulas = read_linear(system).subs(values), None
        columns.append(linear_rows(system, criterion))
        x = _stand_ins("x", system.dim) if x is None else read_variables(x, "x")
        u = _stand_ins("u", system.control_dim) if u is None else read_variables(u, "u")
        if (len(x), len(u)) != (system.dim, system.control_dim):
            raise InputError(
                f"x and u have {len(x)} and {len(u)} symbols; the system has {system.dim} states and "
                f"{system.control_dim} controls."
            )
    n, m, listed = len(x), len(u), isinstance(cost, list | tuple)
    if listed:
        check_steps(criterion, {"cost": len(cost)})
    running, functions = zip(*(_split(item, n, m, values, "cost") for item in (cost if listed else [cost])))
    final, last = _split(criterion.final, n, m, values, "final")
    layouts, tables = term_tables([*functions * (1 if listed else steps), last]) if last or any(functions) else ((), ())
    placeholders = 0
    if len(set(running)) > 1:
        running, numbers, which = _templates(running)
        placeholders, columns = numbers.shape[1], [numbers, *[which] * (len(running) > 1), *columns]
    if R is not None:
        R = read_symmetric(R, "R", m, varying=True)
        check_steps(criterion, varying(R=(R, 2)))
        columns.append(FLOAT.array(R).reshape(-1, m * m))
    bounds = None if limits is None else read_limits(limits, m)
    model = model_of(
        Structure(
            x,
            u,
            formulas,
            tuple(dict.fromkeys(running)),
            final,
            placeholders,
            R is not None,
            limits is not None,
            layouts,
        )
    )
    columns = [
        np.zeros((1, 2 * m)) if bounds is None else bounds.reshape(1, -1),
        *(_column(p, values, steps) for p in model.parameters),
        *columns,
    ]
    return Bound(model, joined_rows(columns, steps), tables, bounds)
