"""Reading a SymPy expression as a sum of Gaussians times polynomials, keeping the centres as typed."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import sympy

from ..errors import InputError
from ..fields import Array, Field, Kind
from ..fields.choice import kind_of_constants
from ..fields.exact import EXACT
from ..fields.linalg import definiteness
from ..fields.reading import Values, read_array
from . import operations, polynomials
from .canonical import fewest_rows, merge, quadratic_form, tidy
from .recipes import Recipe, convert
from .terms import Blocks, term

#: Completing the square may not move more than this into the constant, which floats would have to cancel.
LARGEST_COMPLETION = 500


def read_variables(variables: Any, name: str = "variables") -> tuple[Any, ...]:
    """Distinct symbols, given singly, as a sequence or as a matrix."""
    if hasattr(variables, "as_explicit"):
        variables = variables.as_explicit()
    listed = list(variables) if np.iterable(variables) or hasattr(variables, "tolist") else [variables]
    if isinstance(variables, set | frozenset) and len(listed) > 1:
        raise InputError(f"{name} is a set, which has no order; give a list.")
    for symbol in listed:
        if not getattr(symbol, "_diff_wrt", False) or isinstance(variables, str):
            raise InputError(f"{name} holds {symbol!r}, which is not a symbol; make symbols with sympy.symbols.")
    if len(set(listed)) < len(listed):
        raise InputError(f"{name} is {listed}, with a symbol repeated; list each once.")
    return tuple(listed)


def read_expression(expr: Any, name: str) -> Any:
    if isinstance(expr, sympy.Poly):
        expr = expr.as_expr()
    array = read_array(expr, name)
    if array.size != 1:
        raise InputError(f"{name} has shape {array.shape}; give a scalar expression.")
    return sympy.sympify(array.item(), strict=True)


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
class Formula:
    """An expression in some variables, as the data of a recipe."""

    expr: Any
    variables: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.expr, self.variables)

    @cached_property
    def free_symbols(self) -> frozenset[Any]:
        return frozenset(self.expr.free_symbols.difference(self.variables))

    @cached_property
    def kind(self) -> Kind:
        return Kind.SYMBOLIC if self.free_symbols else kind_of_constants(self.expr)

    @cached_property
    def read(self) -> tuple[Blocks, tuple[Any, ...]]:
        """The exact terms, and the conditions under which they decay."""
        reader = _Reader(self.variables)
        return reader.read(self.expr), tuple(reader.conditions)

    def subs(self, values: Values) -> "Formula":
        # New variables cannot be captured by a value that mentions the old ones.
        fresh = {v: sympy.Dummy(v.name, real=True) for v in self.variables}
        expr = read_expression(self.expr.xreplace({**values, **fresh}), "With these values, the expression")
        return Formula(expr, tuple(fresh.values()))


def _formula_terms(field: Field, formula: Formula) -> Blocks:
    blocks = formula.read[0]
    return blocks if field.exact else convert(blocks, lambda part: field.array(EXACT.restore(part)), field)


def recipe_of(expr: Any, variables: Any) -> Recipe:
    formula = Formula(*plain_symbols(read_expression(expr, "expr"), read_variables(variables)))
    if not formula.variables:
        raise InputError("variables is empty; list the symbols that make up the state.")
    return Recipe(_formula_terms, len(formula.variables), data=(formula,), conditions=formula.read[1])


class _Reader:
    def __init__(self, variables: tuple[Any, ...]) -> None:
        self.index = {variable: 1 + i for i, variable in enumerate(variables)}
        self.dim = len(variables)
        self.conditions: list[Any] = []

    def varies(self, expr: Any) -> bool:
        return not expr.free_symbols.isdisjoint(self.index)

    def refuse(self, expr: Any, cause: str) -> InputError:
        return InputError(
            f"expr contains {expr}, which {cause}. A GaussPoly is a sum of polynomials times exp(quadratic): "
            "approximate this part by such terms, or pass the cost as a function to a grid solve."
        )

    def affine(self, expr: Any) -> Array | None:
        """The coefficients of ``[1, x]`` in an expression that is plainly affine."""
        form = EXACT.zeros(1 + self.dim)
        if expr in self.index:
            form[self.index[expr]] = EXACT.one
        elif not self.varies(expr):
            form[0] = EXACT.element(expr)
        elif expr.is_Add:
            for part in map(self.affine, expr.args):
                if part is None:
                    return None
                form += part
        else:
            factor, rest = self.split(expr)
            inner = self.affine(rest[0]) if expr.is_Mul and len(rest) == 1 else None
            return None if inner is None else inner * factor
        return form

    def split(self, expr: Any) -> tuple[Array, list[Any]]:
        """The constant factor of a product, and its other factors."""
        factor, rest = EXACT.ones(1), []
        for arg in sympy.Mul.make_args(expr):
            if self.varies(arg):
                rest.append(arg)
            else:
                factor = factor * EXACT.array([arg])
        return factor, rest

    def read(self, expr: Any) -> Blocks:
        if expr.is_Add and (self.affine(expr) is None or not self.varies(expr)):
            return merge([block for arg in expr.args for block in self.read(arg)], EXACT)
        factor, rest = self.split(expr)
        exponents, monomial, others = [], [], []
        forms: list[Array] = []
        for arg in rest:
            base, power = arg.as_base_exp()
            if (exponent := self.logarithm(arg)) is not None:
                exponents.append(exponent)
            elif isinstance(arg, sympy.sinh | sympy.cosh):
                others.append(self.read(arg.rewrite(sympy.exp)))
            elif (count := self.whole(arg, base, power)) and (form := self.affine(base)) is not None:
                monomial += [len(forms)] * count
                forms.append(form)
            elif base.is_Add or count > 1:
                others.append(operations.power(EXACT, self.read(base), exponent=count, dim=self.dim))
            else:
                raise self.refuse(arg, "is not a polynomial or an exponential")
        basis = polynomials.basis_of(len(forms), [tuple(monomial)])
        features = np.array(forms, dtype=object).reshape(-1, 1 + self.dim)
        exponential = self.exponential(sympy.Add(*exponents)) if exponents else {}
        block = term(self.dim, EXACT, basis, features=features, coefficients=factor, **exponential)
        blocks = tuple(part for b in tidy(block) for part in (fewest_rows(b, EXACT) if b.rank > 1 else [b]))
        return reduce(lambda a, b: operations.product(EXACT, a, b), others, blocks)

    def whole(self, arg: Any, base: Any, power: Any) -> int:
        if isinstance(base, sympy.Abs) or not power.is_number or not power.is_positive or power % 1 > 0:
            raise self.refuse(arg, "is not a polynomial or an exponential")
        polynomials.check_size(1, int(power))
        return int(power)

    def logarithm(self, expr: Any) -> Any:
        """The exponent of a power or product of exponentials; None for anything else."""
        if isinstance(expr, sympy.exp):
            return expr.args[0]
        if not self.varies(expr):
            return sympy.log(expr) if expr.is_positive else None
        if expr.is_Pow and (inner := self.logarithm(expr.base)) is not None:
            return inner * expr.exp
        if expr.is_Mul and None not in (parts := [self.logarithm(arg) for arg in expr.args]):
            return sympy.Add(*parts)
        return None

    def summands(self, expr: Any, factor: Array) -> list[tuple[Array, Any]]:
        """A sum, with constant factors carried inside its brackets."""
        own, rest = self.split(expr)
        if len(rest) == 1 and rest[0].is_Add:
            return [item for arg in rest[0].args for item in self.summands(arg, factor * own)]
        return [(factor * own, sympy.Mul(*rest))]

    def exponential(self, exponent: Any) -> dict[str, Array]:
        """Rows, weights and growth: as typed for a sum of squares, and otherwise by completing squares."""
        rows, weights, growth = [], [], EXACT.zeros(1 + self.dim)
        for factor, body in self.summands(exponent, EXACT.ones(1)):
            base, power = body.as_base_exp()
            if (form := self.affine(body)) is not None:
                growth += factor * form
            elif power.is_number and (power - 2).is_zero and (form := self.affine(base)) is not None:
                rows.append(form)
                weights.append(-2 * factor[0])
            else:
                return self.completed(exponent)
        signs = [EXACT.sign(weight) for weight in weights]
        if -1 in signs or (rows and (growth[1:] != 0).any()) or (None in signs and len(rows) > self.dim):
            return self.completed(exponent)
        self.conditions += [EXACT.to_sympy(w) >= 0 for w, sign in zip(weights, signs) if sign is None]
        return self.parts(rows, weights, growth)

    def completed(self, exponent: Any) -> dict[str, Array]:
        matrix = quadratic_form(self.read(-exponent), EXACT.zeros(self.dim), EXACT)
        if matrix is None:
            raise self.refuse(sympy.exp(exponent, evaluate=False), "has an exponent that is not quadratic")
        sign, unknown = definiteness(matrix[1:, 1:], EXACT)
        if sign < 0:
            raise InputError(
                f"expr contains exp({exponent}), which grows faster than any exponential in some direction, so its "
                "expectation can be infinite. Check the signs: the quadratic part must be negative semidefinite."
            )
        self.conditions += [EXACT.to_sympy(pivot) >= 0 for pivot in unknown]
        rows, weights = [], []
        for i in range(1, 1 + self.dim):
            if EXACT.sign(weight := matrix[i, i]) != 0:
                row = matrix[i] / matrix[i : i + 1, i]
                added, held = (EXACT.to_sympy(value / 2) for value in (weight * row[0] ** 2, matrix[0, 0]))
                if added.is_number and held.is_number and abs(added - held) > LARGEST_COMPLETION + abs(held):
                    row[0] = EXACT.zero
                matrix = matrix - np.outer(row, row * matrix[i : i + 1, i])
                rows.append(row)
                weights.append(weight)
        growth = -matrix[0]
        growth[0] /= 2
        return self.parts(rows, weights, growth)

    def parts(self, rows: list[Array], weights: list[Any], growth: Array) -> dict[str, Array]:
        matrix = np.array(rows, dtype=object).reshape(-1, 1 + self.dim)
        return {"rows": matrix, "weights": np.array(weights, dtype=object), "growth": growth[None]}
