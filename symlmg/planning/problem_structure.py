"""A user's planning problem, split into a structure and its numbers.

The structure is traced and compiled once. Parameters, matrices, limits and Gaussian terms are data, with one
row for all steps or one for each.
"""

from collections.abc import Hashable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy

from symlmg.algebra.constructors import quadratic
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.symbolic.parsing import read_expression, read_variables
from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array, symbols_in
from symlmg.fields.symbols import names_of, require_numbers
from symlmg.inputs.limits import read_limits
from symlmg.inputs.matrices import read_symmetric
from symlmg.inputs.reading import is_function
from symlmg.models.criteria import FiniteHorizon, check_steps, varying
from symlmg.models.linear import LinearSystem, read_linear
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.models.records import Model

from .job_size import require_room
from .parameters import Parameters
from .trajectories.constraints import Relations, read_constraints
from .trajectories.cost_tables import constant_cost, term_tables
from .trajectories.differentiable import Differentiable, model_of
from .trajectories.hard_edges import hard_and_soft
from .trajectories.stages import StageData
from .trajectories.structure import Structure, placeholder
from .trajectory import read_horizon

MOST_FORMS = 64
#: The problems that are kept for a repeated call, and the most numbers in one.
KEPT, LARGEST_KEPT = 16, 100_000


class TermConstants(NamedTuple):
    """The constants among the Gaussian terms: those of the first step, and the discounted sum of all."""

    first: float = 0.0
    total: float = 0.0


class Bound(NamedTuple):
    model: Differentiable
    numbers: StageData
    limits: Array | None
    steps: int
    #: The part of the total cost that the model leaves out, as no control changes it.
    constant: float
    term_constants: TermConstants = TermConstants()

    def within(self, limits: Array) -> "Bound":
        """The same problem with other limits."""
        data = self.numbers.data.copy()
        data[:, : limits.size] = limits.ravel()
        model = self.model if self.model.limited else self.model.with_limits()
        return self._replace(model=model, numbers=self.numbers._replace(data=data), limits=limits)


_kept: dict[Hashable, Bound] = {}


def _frozen(value: Any) -> Any:
    """A key that is equal only for arguments that mean the same. ``TypeError`` for what may change unseen."""
    if value is None or isinstance(value, Model | GaussPoly | sympy.Basic):
        return value
    kind = type(value)
    if kind in (bool, int, float, str):
        return kind, value
    if kind in (tuple, list):
        return kind, *map(_frozen, value)
    if kind is dict:
        return kind, *map(_frozen, value.items())
    if isinstance(value, np.generic) or (kind is np.ndarray and value.dtype != object and value.size < LARGEST_KEPT):
        return value.dtype, value.shape, value.flags.writeable, value.tobytes()
    raise TypeError


def bind(system: Any, cost: Any, criterion: FiniteHorizon, **options: Any) -> Bound:
    """The arguments are those of ``ilqr``. A control loop repeats them, and has them read once."""
    given = {name: value for name, value in options.items() if value is not None}
    try:
        key = _frozen(system), _frozen(cost), _frozen(criterion), _frozen(given) if given else None
        bound = _kept.get(key)
    except TypeError:
        return _bound(system, cost, criterion, **given)
    if bound is None:
        bound = _bound(system, cost, criterion, **given)
        if bound.numbers.data.size + sum(table.size for table in bound.numbers.tables) <= LARGEST_KEPT:
            if len(_kept) >= KEPT:
                _kept.clear()
            _kept[key] = bound
    return bound


def _bound(
    system: Any,
    cost: Any,
    criterion: FiniteHorizon,
    *,
    limits: Any = None,
    parameters: Any = None,
    R: Any = None,
    x: Any = None,
    u: Any = None,
    constraints: Relations = None,
    final_constraints: Relations = None,
    others: tuple[Any, ...] = (),
    shows_edges: bool = False,
) -> Bound:
    values = parameters if isinstance(parameters, Parameters) else Parameters(parameters)
    criterion = values.in_discount(criterion)
    steps = read_horizon(criterion)
    if isinstance(system, NonlinearSystem):
        formulas, matrices = system.formulas, []
        values.defaults = dict(system.values or ())
    else:
        system, formulas = values.into(read_linear(system)), None
        matrices = [linear_rows(system, criterion)]
    x, u = symbols_of(system, x, u, system.dim, system.control_dim)
    if not (m := len(u)):
        raise InputError("system has no controls; a planner needs some.")
    if (R := read_effort(R, m, criterion, values)) is not None:
        matrices.append(R.reshape(-1, m * m))

    if listed := isinstance(cost, list | tuple):
        check_steps(criterion, {"cost": len(cost)})
    parts = [split_cost(item, x, u, values, "cost") for item in (cost if listed else [cost])]
    parts.append(split_cost(criterion.final, x, u, values, "final"))
    if shows_edges:
        parts = [part if part[1] is None else _with_edges_shown(part[1], x + u) for part in parts]
    (running, terms), (final, final_terms) = zip(*parts[:-1]), parts[-1]
    layouts: tuple[Any, ...] = ()
    tables: tuple[Array, ...] = ()
    left_out, discount = TermConstants(), float(criterion.discount)
    if final_terms or any(terms):
        functions = [*(terms if listed else terms * steps), final_terms]
        layouts, tables = term_tables(functions, constants=False)
        left_out = TermConstants(constant_cost(functions[:1], discount), constant_cost(functions, discount))
    forms, placeholders, changing = _templates(running) if len(set(running)) > 1 else (running[:1], 0, [])

    bounds = None if limits is None else read_limits(limits, m)
    relations = read_constraints(constraints, "constraints"), read_constraints(final_constraints, "final_constraints")
    options = R is not None, bounds is not None
    structure = Structure(x, u, formulas, forms, final, placeholders, *options, layouts, *relations, others)
    model = model_of(_with_names_adopted(structure, values) if x[0].is_Dummy or u[0].is_Dummy else structure)
    at_the_end = sympy.Tuple(final, *model.final_excesses) if model.constraints else final
    columns = [np.zeros((1, 2 * m)) if bounds is None else bounds.reshape(1, -1)]
    columns += [values.column(parameter, steps, at_the_end) for parameter in model.parameters]
    values.check_spare_keys(x + u)
    data = joined_rows(columns + changing + matrices, steps)
    constant = left_out.total + model.constant_cost(data, steps, discount)
    if not np.isfinite(constant):
        raise IllPosedError(f"The constant terms of the cost sum to {constant}; check them and their parameters.")
    return Bound(model, StageData(data, tables, discount), bounds, steps, constant, left_out)


def read_effort(R: Any, m: int, criterion: FiniteHorizon, values: Parameters) -> Array | None:
    if R is None:
        return None
    R = values.into(read_symmetric(R, "R", m, varying=True))
    require_numbers("A planner", R)
    check_steps(criterion, varying(R=(R, 2)))
    return FLOAT.array(R)


def symbols_of(system: Any, x: Any, u: Any, n: int, m: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The symbols of the state and of the control: the system's own, those given, or stand-ins."""
    if not isinstance(system, NonlinearSystem):
        named, x, u = x is not None and u is not None, _read_symbols(x, "x", n), _read_symbols(u, "u", m)
        if named:
            read_variables(x + u, "x and u together")
        return x, u
    for name, given, own in (("x", x, system.x), ("u", u, system.u)):
        if given is not None and read_variables(given, name) != own:
            raise InputError(
                f"{name} is {given}, but the system's is {list(own)}; write the cost in those, and leave {name} out."
            )
    return system.x, system.u


def _read_symbols(given: Any, name: str, count: int) -> tuple[Any, ...]:
    symbols = _stand_ins(name, count) if given is None else read_variables(given, name)
    if len(symbols) != count:
        what = "states" if name == "x" else "controls"
        raise InputError(f"{name} has {len(symbols)} symbols; give one for each of the system's {count} {what}.")
    return symbols


@cache
def _stand_ins(stem: str, count: int) -> tuple[Any, ...]:
    return sympy.symbols(f"{stem}:{count}", cls=sympy.Dummy)


def _with_names_adopted(structure: Structure, values: Parameters) -> Structure:
    """Where no symbols were named, constraints may be written in ``x0`` or ``u1``, and then so may the costs."""
    taken = set(map(str, values.given))
    stand_ins = {own.name: own for own in structure.x + structure.u if own.is_Dummy and own.name not in taken}
    written = symbols_in([constraint.excess for constraint in structure.constraints + structure.final_constraints])
    if stand_ins.keys().isdisjoint(map(str, written)):
        return structure
    written |= symbols_in([*structure.running, structure.final])
    names = {symbol: stand_ins[str(symbol)] for symbol in written if str(symbol) in stand_ins}
    along, at_the_end = (
        tuple(constraint._replace(excess=constraint.excess.xreplace(names)) for constraint in constraints)
        for constraints in (structure.constraints, structure.final_constraints)
    )
    running, final = tuple(form.xreplace(names) for form in structure.running), structure.final.xreplace(names)
    return structure._replace(running=running, final=final, constraints=along, final_constraints=at_the_end)


def split_cost(
    cost: Any, x: tuple[Any, ...], u: tuple[Any, ...], values: Parameters, name: str
) -> tuple[Any, GaussPoly | None]:
    """A cost as an expression and as Gaussian terms in ``[x, u]``, one of which is empty."""
    if isinstance(cost, sympy.Expr) and not cost.is_Matrix:
        return cost, None
    n, m = len(x), len(u)
    if isinstance(cost, np.ndarray) and cost.shape == (n, n) and (n > 1 or symbols_in(cost).isdisjoint(x + u)):
        cost = quadratic(cost)
    if isinstance(cost, GaussPoly):
        if cost.dim != n and (cost.dim != n + m or name == "final"):
            raise InputError(
                f"{name} has {cost.dim} coordinates; give it the {n} of the state, or for a running cost also the "
                f"control's {m}."
            )
        if not cost.free_symbols:
            return sympy.S.Zero, _widened(cost, n + m)
        if cost.free_symbols.isdisjoint(x + u) and values.are_constant(cost.free_symbols):
            return sympy.S.Zero, _widened(values.into(cost), n + m)
        return _formula(cost, (x + u)[: cost.dim]), None
    if isinstance(cost, np.ndarray) and not cost.ndim:
        return split_cost(cost.item(), x, u, values, name)
    if is_function(cost):
        raise InputError(f"{name} is a Python function, which has no derivatives; give a SymPy expression, or use cem.")
    return read_expression(0 if cost is None else cost, name), None


@lru_cache(maxsize=1024)
def _formula(function: GaussPoly, variables: tuple[Any, ...]) -> Any:
    """For a function such as ``gaussian(...) + u**2``, whose coefficients hold variables or change in time."""
    coordinates = _stand_ins("z", function.dim)
    return function.to_sympy(coordinates).xreplace(dict(zip(coordinates, variables)))


def _with_edges_shown(function: GaussPoly, variables: tuple[Any, ...]) -> tuple[Any, GaussPoly | None]:
    hard, soft = hard_and_soft(function)
    return sympy.S.Zero if hard is None else _formula(hard, variables), soft


@lru_cache(maxsize=1024)
def _widened(function: GaussPoly, dim: int) -> GaussPoly:
    return function if function.dim == dim else function.affine(np.eye(function.dim, dim, dtype=int))


def _blanked(expr: Any, numbers: list[float]) -> Any:
    """The expression with placeholders for its numbers, which are added to the list."""
    if expr.is_Number:
        numbers.append(float(expr))
        return placeholder(len(numbers) - 1)
    if isinstance(expr, sympy.Heaviside):
        return expr.func(_blanked(expr.args[0], numbers), *expr.args[1:])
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


def joined_rows(columns: list[Array], steps: int) -> Array:
    """Side by side, with one row if none varies, and otherwise one for each time; the last row fills in."""
    if any(len(column) > 1 for column in columns):
        require_room(steps * sum(column.shape[1] for column in columns), "The data of all steps")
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
