"""Turning a SymPy expression into exact terms, keeping the centres as typed."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import sympy

from symlmg.algebra import operations, polynomials
from symlmg.algebra.canonical import fewest_rows, merge, quadratic_form, tidy
from symlmg.algebra.factors.growing import Growing
from symlmg.algebra.terms import Block, Blocks, term
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.exact import EXACT, Exact
from symlmg.fields.linalg import definiteness

#: Completing the square may not move more than this into the constant, which floats would have to cancel.
LARGEST_COMPLETION = 60

#: Functions that are one expression on one side of an edge, and another on the other.
SWITCHES = (sympy.Abs, sympy.sign, sympy.Heaviside, sympy.Max, sympy.Min, sympy.Piecewise)

#: For each class of SymPy function, what reads a call of it that depends on the state.
Functions = Mapping[type, Callable[["Reader", Any], Blocks]]


def _without_residue(matrix: Array) -> Array:
    """The matrix of a quadratic typed in floats, made exactly singular where it is so up to their rounding."""
    matrix, rest = matrix.copy(), matrix.copy()
    for i in range(1, len(matrix)):
        if EXACT.sign(rest[i, i]) != 0:
            rest = rest - np.outer(rest[i], rest[i] / rest[i : i + 1, i])
        for place in map(tuple, np.argwhere((rest != 0) & (matrix != 0))):
            share = EXACT.to_sympy(rest[place] / matrix[place])
            if any(place) and share.is_number and abs(share) < 64 * FLOAT.epsilon:
                matrix[place], rest[place] = matrix[place] - rest[place], EXACT.zero
    return matrix


def _squares(matrix: Array, *, shifted: bool) -> tuple[list[Array], list[Any], Array]:
    """Rows, weights and growth for the exponent ``-X' matrix X / 2``. Only ``shifted`` rows have constants."""
    rows, weights = [], []
    for i in range(1, len(matrix)):
        if EXACT.sign(weight := matrix[i, i]) != 0:
            row = matrix[i] / matrix[i : i + 1, i]
            row[0] = row[0] if shifted else EXACT.zero
            matrix = matrix - np.outer(row, row * matrix[i : i + 1, i])
            rows.append(row)
            weights.append(weight)
    # A square that a later one left behind, and products such as x y, which is ((x + y)^2 - (x - y)^2) / 4.
    unit = EXACT.eye(len(matrix))
    for i, j in itertools.combinations_with_replacement(range(1, len(matrix)), 2):
        if i == j and EXACT.sign(matrix[i, i]) != 0:
            rows.append(unit[i])
            weights.append(matrix[i, i])
        elif EXACT.sign(matrix[i, j]) != 0:
            rows += [unit[i] + unit[j], unit[i] - unit[j]]
            weights += [matrix[i, j] / 2, -matrix[i, j] / 2]
    growth = -matrix[0]
    growth[0] /= 2
    return rows, weights, growth


def _cancels(completed: Any, typed: Any, scale: Any) -> bool:
    """Whether completing squares leaves a constant in the exponent that is no worse than the one typed.

    ``scale`` is the logarithm of the number before the exponential, of which the constant is really a part.
    """
    if completed.is_number and typed.is_number:
        return bool(abs(completed + scale) <= LARGEST_COMPLETION + abs(typed + scale))
    if (completed - typed).is_number:
        return bool(abs(completed - typed + scale) <= LARGEST_COMPLETION + abs(scale))
    before, after = (set(sympy.expand(constant).as_coefficients_dict()) - {1} for constant in (typed, completed))
    return after < before


class Reader:
    def __init__(
        self, variables: tuple[Any, ...], field: Exact, functions: Functions, *, rounded: bool = False
    ) -> None:
        self.functions = functions
        self.field, self.variables, self.rounded = field, variables, rounded
        self.index = {variable: 1 + i for i, variable in enumerate(variables)}
        self.dim = len(variables)
        self.conditions: list[Any] = []

    def varies(self, expr: Any) -> bool:
        return not expr.free_symbols.isdisjoint(self.index)

    def refuse(self, expr: Any, cause: str) -> InputError:
        return InputError(
            f"expr contains {expr}, which {cause}. A GaussPoly is a sum of polynomials times exp(quadratic), "
            "waves and gates: approximate this part by such terms, or pass the cost as a function to a grid."
        )

    def affine(self, expr: Any) -> Array | None:
        """The coefficients of ``[1, x]`` in an expression that is plainly affine."""
        form = self.field.zeros(1 + self.dim)
        if expr in self.index:
            form[self.index[expr]] = self.field.one
        elif not self.varies(expr):
            form[0] = self.field.element(expr)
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
        factor, rest = self.field.ones(1), []
        for arg in sympy.Mul.make_args(expr):
            if self.varies(arg):
                rest.append(arg)
            else:
                factor = factor * self.field.array([arg])
        return factor, rest

    def read(self, expr: Any) -> Blocks:
        if expr.is_Add and (self.affine(expr) is None or not self.varies(expr)):
            return self.functions[sympy.Add](self, expr)
        factor, rest = self.split(expr)
        exponents, monomial, others = [], [], []
        if not rest:
            return tuple(tidy(term(self.dim, self.field, coefficients=factor)))
        forms: list[Array] = []
        for arg in rest:
            base, power = arg.args if arg.is_Pow else (arg, sympy.S.One)
            exponent = self.logarithm(arg)
            if self.hides_a_switch(arg, exponent):
                others.append(self.functions[sympy.Piecewise](self, arg))
            elif exponent is not None:
                exponents.append(exponent)
            elif isinstance(arg, sympy.Piecewise) and len(arg.args) == 1 and not self.varies(arg.args[0].cond):
                self.conditions += sympy.And.make_args(arg.args[0].cond)
                others.append(self.read(arg.args[0].expr))
            elif type(arg) in self.functions:
                others.append(self.functions[type(arg)](self, arg))
            elif power.is_zero:
                continue
            elif (count := self.whole(arg, base, power)) and (form := self.affine(base)) is not None:
                monomial += [len(forms)] * count
                forms.append(form)
            elif base.is_Add or base.is_Mul or arg.is_Pow:
                others.append(operations.power(self.field, self.read(base), exponent=count, dim=self.dim))
            else:
                raise self.refuse(arg, "is not a polynomial or an exponential")
        basis = polynomials.basis_of(len(forms), [tuple(monomial)])
        features = np.array(forms, dtype=object).reshape(-1, 1 + self.dim)
        parts = self.exponential(sympy.Add(*exponents), expr) if exponents else {}
        block = term(self.dim, self.field, basis, **{"features": features, "coefficients": factor, **parts})
        blocks = self.by_sign(block)
        return reduce(lambda a, b: operations.product(self.field, a, b), others, blocks)

    def hides_a_switch(self, factor: Any, exponent: Any) -> bool:
        """Whether an exponential or another smooth function has a switch in its argument."""
        is_smooth_call = exponent is not None or (factor.is_Function and not isinstance(factor, SWITCHES))
        return is_smooth_call and any(map(self.varies, factor.atoms(*SWITCHES)))

    def by_sign(self, block: Block) -> Blocks:
        """One term, with its squares sorted into those that decay and those that grow."""
        grows = np.array([self.grows(weight) for weight in block.weights[0]], bool)
        # Of two open weights with opposite signs, as in exp(a x y), one must grow.
        open_weights = [weight for weight in block.weights[0] if self.field.sign(weight) is None]
        is_saddle = any(self.field.sign(a / b) == -1 for a, b in itertools.combinations(open_weights, 2))
        if not grows.any() and not is_saddle:
            self.require(list(block.weights[0]))
            return tuple(part for b in tidy(block) for part in (fewest_rows(b, self.field) if b.rank > 1 else [b]))
        # A growing exponent holds a weight of either sign, so there the open ones need no condition.
        grows |= np.array([self.field.sign(weight) is None for weight in block.weights[0]])
        decaying = replace(block, rows=block.rows[:, ~grows], weights=block.weights[:, ~grows])
        return merge([decaying.times_factor(Growing(block.rows[:, grows], -block.weights[:, grows]))], self.field)

    def grows(self, weight: Any) -> bool:
        """Where symbols leave it open, ``exp(-a x**2)`` is taken to decay, on a condition, and ``exp(a x**2)`` not."""
        if (sign := self.field.sign(weight)) is not None:
            return sign < 0
        written = self.field.to_sympy(weight)
        return bool(not written.is_nonnegative and (written.is_nonpositive or written.as_coeff_Mul()[0] < 0))

    def whole(self, arg: Any, base: Any, power: Any) -> int:
        if not power.is_number or not power.is_positive or power % 1 > 0:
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

    def exponential(self, exponent: Any, product: Any) -> dict[str, Array]:
        """Rows, weights and growth: as typed for a sum of squares, and otherwise by completing squares."""
        field = self.field
        rows, weights, growth = [], [], field.zeros(1 + self.dim)
        for factor, body in self.summands(exponent, field.ones(1)):
            base, power = body.as_base_exp()
            if (form := self.affine(body)) is not None:
                growth += factor * form
            elif power.is_number and (power - 2).is_zero and (form := self.affine(base)) is not None:
                rows.append(form)
                weights.append(-2 * factor[0])
            else:
                return self.completed(exponent, product)
        signs = [field.sign(weight) for weight in weights]
        if len(rows) > self.dim and (None in signs or (-1 in signs and self.decays(exponent))):
            return self.completed(exponent, product)
        if (growth[1:] != 0).any():
            return self.completed(exponent, product, (rows, weights, growth))
        return self.parts(rows, weights, growth)

    def require(self, weights: list[Any]) -> None:
        self.conditions += [self.field.to_sympy(w) >= 0 for w in weights if self.field.sign(w) is None]

    def completed(self, exponent: Any, product: Any, typed: tuple[Any, ...] | None = None) -> dict[str, Array]:
        """Squares take up the linear part only where the constant that this leaves cancels, or is small.

        Constant exponentials in the ``product`` join the exponent, because SymPy splits them off when it expands.
        """
        constants = [arg for arg in sympy.Mul.make_args(product) if not self.varies(arg)]
        split_off = sympy.Add(*(arg.args[0] for arg in constants if isinstance(arg, sympy.exp)))
        others = [arg for arg in constants if not isinstance(arg, sympy.exp)]
        scale = sympy.Add(*(sympy.log(abs(arg.evalf())) for arg in others if arg.is_number and not arg.is_zero))
        matrix = self.quadratic(exponent)
        matrix[0, 0] -= 2 * EXACT.element(split_off)
        rows, weights, growth = _squares(matrix, shifted=True)
        if not _cancels(EXACT.to_sympy(growth[0]), EXACT.to_sympy(-matrix[0, 0] / 2), scale):
            rows, weights, growth = _squares(matrix, shifted=False)
        else:
            typed = None
        if typed is not None:
            rows, weights, growth = typed
            growth[0] += self.field.element(split_off)
        parts = self.parts(rows, weights, growth)
        return parts | {"coefficients": self.field.array(others).prod(keepdims=True) * self.field.ones(1)}

    def quadratic(self, exponent: Any) -> Array:
        """The matrix of minus twice the exponent."""
        matrix = quadratic_form(
            Reader(self.variables, EXACT, self.functions).read(exponent), EXACT.zeros(self.dim), EXACT
        )
        if matrix is None:
            raise self.refuse(sympy.exp(exponent, evaluate=False), "has an exponent that is not quadratic")
        return -(_without_residue(matrix) if self.rounded else matrix)

    def decays(self, exponent: Any) -> bool:
        return definiteness(self.quadratic(exponent)[1:, 1:], EXACT)[0] >= 0

    def parts(self, rows: list[Array], weights: list[Any], growth: Array) -> dict[str, Array]:
        matrix = np.array(rows, dtype=object).reshape(-1, 1 + self.dim)
        return {"rows": matrix, "weights": np.array(weights, dtype=object), "growth": growth[None]}
