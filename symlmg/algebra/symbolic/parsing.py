"""A user's SymPy expression and its variables, as the recipe of a function."""

from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import sympy

from symlmg.algebra import operations
from symlmg.algebra.numeric.conversion import convert
from symlmg.algebra.recipes import Recipe, TermSource
from symlmg.algebra.terms import Blocks
from symlmg.errors import InputError
from symlmg.fields import Field, Kind
from symlmg.fields.choice import kind_of_constants
from symlmg.fields.exact import EXACT, UNEXPANDED, Exact, rationalised
from symlmg.inputs.any_size import require_sized
from symlmg.inputs.reading import read_array
from symlmg.inputs.types import Values

from . import switches, trigonometry
from .reader import Functions, Reader

FUNCTIONS: Functions = {**trigonometry.FUNCTIONS, **switches.FUNCTIONS}


def read_variables(variables: Any, name: str = "variables") -> tuple[Any, ...]:
    """Distinct symbols, given singly, as a sequence or as a matrix."""
    require_sized(variables, name)
    if isinstance(variables, sympy.MatrixExpr):
        variables = variables.as_explicit()
    listed = list(variables) if np.iterable(variables) or isinstance(variables, sympy.MatrixBase) else [variables]
    if isinstance(variables, set | frozenset) and len(listed) > 1:
        raise InputError(f"{name} is a set, which has no order; give a list.")
    for symbol in listed:
        require_sized(symbol, name)
        if not getattr(symbol, "_diff_wrt", False) or isinstance(variables, str):
            raise InputError(f"{name} holds {symbol!r}, which is not a symbol; make symbols with sympy.symbols.")
    if len(set(listed)) < len(listed):
        raise InputError(f"{name} is {listed}, with a symbol repeated; list each once.")
    return tuple(listed)


def _as_comparisons(element: Any, members: Any) -> Any:
    if not all(isinstance(part, sympy.Interval) for part in (members.args if members.is_Union else [members])):
        raise InputError(f"Contains({element}, {members}) asks for a set that is not made of intervals; use those.")
    real = sympy.Dummy(real=True)
    return members.as_relational(real).xreplace({real: element})


def read_expression(expr: Any, name: str) -> Any:
    if isinstance(expr, sympy.Poly):
        expr = expr.as_expr()
    if isinstance(expr, sympy.Expr) and expr.has(sympy.Contains):
        expr = expr.replace(sympy.Contains, _as_comparisons)
    array = read_array(expr, name)
    if array.size != 1:
        raise InputError(f"{name} has shape {array.shape}; give a scalar expression.")
    return sympy.sympify(array.item(), strict=True).replace(sympy.UnevaluatedExpr, lambda inner: inner)


def plain_symbols(expr: Any, variables: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Stand plain symbols in for variables such as ``x[0]`` or ``x(t)``, and refuse namesakes."""
    stand_ins = {v: sympy.Dummy(str(v), real=True) for v in variables if not v.is_Symbol}
    if stand_ins:
        expr, variables = expr.xreplace(stand_ins), tuple(stand_ins.get(v, v) for v in variables)
    check_namesakes(expr.free_symbols, variables)
    return expr, variables


def check_namesakes(symbols: Any, variables: tuple[Any, ...]) -> None:
    names = {v.name for v in variables if v.is_Symbol}
    for symbol in set(symbols).difference(variables):
        if getattr(symbol, "name", None) in names:
            raise InputError(
                f"Two different symbols are both named {symbol}: they were made with different assumptions. "
                "Use the same symbol object in the expression and in the list of variables."
            )


@dataclass(frozen=True, eq=False)
class Formula(TermSource):
    """An expression in some variables, as the data of a recipe."""

    expr: Any
    variables: tuple[Any, ...]
    #: The variables as they were typed, and the kind of the numbers that were typed or put in since.
    namings: tuple[tuple[Any, ...], ...]
    constants: Kind

    def __post_init__(self) -> None:
        if self.expr.has(sympy.I) or any(
            part.is_number and part.is_real is False for part in self.expr.atoms(sympy.Pow)
        ):
            raise InputError(f"The expression {self.expr} holds a number that is not real; give real ones.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.expr, self.variables, self.namings, self.constants)

    @cached_property
    def free_symbols(self) -> frozenset[Any]:
        return frozenset(self.expr.free_symbols.difference(self.variables))

    @property
    def kind(self) -> Kind:
        return Kind.SYMBOLIC if self.free_symbols else self.constants

    @cached_property
    def _readings(self) -> dict[Field, tuple[Blocks, tuple[Any, ...]]]:
        return {}

    @property
    def blocks(self) -> Blocks:  # type: ignore[override]
        return self.read(UNEXPANDED if self.kind == Kind.FLOAT else EXACT)[0]

    @cached_property
    def is_rewritten(self) -> bool:  # type: ignore[override]
        return any(call.has(*self.variables) for call in self.expr.atoms(sympy.sinh))

    def written(self) -> Recipe | None:
        reader, dim = Reader(self.variables, UNEXPANDED, FUNCTIONS), len(self.variables)

        def curved(expr: Any) -> int:
            """How many curved sums and waves are multiplied at once, anywhere in an expression."""
            if expr.is_Add:
                return max(map(curved, expr.args)) or int(reader.affine(expr) is None)
            if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
                return curved(expr.base) * int(expr.exp)
            if expr.is_Mul:
                return sum(map(curved, expr.args))
            return int(isinstance(expr, sympy.sin | sympy.cos) and reader.varies(expr))

        def leaf(expr: Any) -> Recipe:
            return Recipe(_formula_terms, dim, data=(replace(self, expr=expr),))

        def built(expr: Any) -> Recipe:
            if curved(expr) < 2:
                return leaf(expr)
            if expr.is_Pow:
                return Recipe(partial(operations.power, exponent=int(expr.exp), dim=dim), dim, (built(expr.base),))
            plain, apart = sympy.sift(expr.args, lambda arg: curved(arg) < (2 if expr.is_Add else 1), binary=True)
            parts = [*map(built, apart), *([leaf(expr.func(*plain))] if plain else [])]
            if expr.is_Add:
                return Recipe(operations.total, dim, tuple(parts))
            return reduce(lambda first, second: Recipe(operations.product, dim, (first, second)), parts)

        return built(self.expr) if curved(self.expr) > 1 else None

    def read(self, field: Exact) -> tuple[Blocks, tuple[Any, ...]]:
        """The exact terms, and the conditions under which they decay."""
        if field not in self._readings:
            reader = Reader(self.variables, field, FUNCTIONS, rounded=self.constants == Kind.FLOAT)
            self._readings[field] = reader.read(self.expr), tuple(reader.conditions)
        return self._readings[field]

    def subs(self, values: Values) -> "Formula":
        """Floats go in as their decimals, or SymPy would round what it computes from them."""
        # New variables cannot be captured by a value that mentions the old ones.
        fresh = {v: sympy.Dummy(v.name, real=True) for v in self.variables}
        exact = {symbol: rationalised(value) for symbol, value in values.items()}
        expr = read_expression(rationalised(self.expr).xreplace(exact | fresh), "With these values, the expression")
        constants = max([self.constants, *map(kind_of_constants, values.values())])
        return Formula(expr, tuple(fresh.values()), self.namings, constants)


def _formula_terms(field: Field, formula: Formula) -> Blocks:
    if isinstance(field, Exact):
        return formula.read(field)[0]
    return convert(tuple(block.map(EXACT.restore) for block in formula.read(UNEXPANDED)[0]), field.array, field)


def recipe_of(expr: Any, variables: Any) -> Recipe:
    typed = read_variables(variables)
    if not typed:
        raise InputError("variables is empty; list the symbols that make up the state.")
    expr, variables = plain_symbols(read_expression(expr, "expr"), typed)
    formula = Formula(expr, variables, (typed,), kind_of_constants(expr))
    conditions = formula.read(UNEXPANDED if formula.kind == Kind.FLOAT else EXACT)[1]
    return Recipe(_formula_terms, len(typed), data=(formula,), conditions=conditions)
