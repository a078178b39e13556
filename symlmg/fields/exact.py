"""Rationals and rational functions, read from SymPy and given back to it in factored form."""

import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from operator import methodcaller
from typing import Any

import numpy as np
import sympy
from flint import fmpq, fmpq_mat, fmpq_mpoly_ctx

from symlmg.errors import IllPosedError, InputError, LimitError
from symlmg.libraries import has_binary_digits

from .base import Array, Field, elementwise
from .linalg import solve_pivoted
from .ratio import Ratio, Ring, generator, join

#: Longer polynomials are only split into square-free parts, which is fast at any length.
_LONGEST_FACTORED = 400
#: SymPy is not asked for the sign of a longer formula, which it is slow to find and seldom knows.
_LONGEST_SIGNED = 12
#: A longer sum is the output of some expansion already.
_LONGEST_KEPT_SUM = 6
#: The largest power of two, up or down, in a float that is read as a rational.
_LARGEST_EXPONENT = 10_000_000


class Exact(Field):
    """A float is read as the decimal it prints as; ``sqrt(2)`` or ``exp(a)`` acts as one more symbol."""

    name = "exact"
    exact = True
    rounds = False
    zero = fmpq(0)
    one = fmpq(1)

    def __reduce__(self) -> str:
        return "EXACT"

    def element(self, value: Any) -> Any:
        if isinstance(value, sympy.Basic):
            return self._read(value)
        if isinstance(value, fmpq | Ratio):
            return value
        if isinstance(value, int | np.integer):
            return fmpq(int(value))
        if has_binary_digits(value):
            sign, mantissa, exponent, _ = _in_range(value)._mpf_
            return fmpq(-1 if sign else 1) * int(mantissa) * fmpq(2) ** int(exponent)
        if not isinstance(value, Fraction) and not math.isfinite(value):
            raise InputError(f"Exact work cannot hold {value}; give finite numbers, or work in floats.")
        fraction = value if isinstance(value, Fraction) else Fraction(repr(float(value)))
        return fmpq(fraction.numerator, fraction.denominator)

    def _read(self, expr: Any) -> Any:
        if expr.is_Rational:
            return fmpq(int(expr.p), int(expr.q))
        if expr.is_Float:
            return self.element(_decimal(expr))
        if expr.is_Add:
            return sum(map(self._read, expr.args))
        if expr.is_Mul or isinstance(expr, sympy.UnevaluatedExpr):
            return math.prod(map(self._read, expr.args))
        if expr.is_Pow and expr.exp.is_Integer:
            base = self._read(expr.base)
            if base == 0:
                raise IllPosedError(f"{expr} divides by zero; correct the expression.")
            return base ** int(expr.exp)
        if expr.has(sympy.Float):
            return self._read(rationalised(expr))
        return generator(expr)

    def to_sympy(self, value: Any, leading: Sequence[Any] = ()) -> Any:
        """The factored expression. Signs are chosen so that factors rise with the ``leading`` symbols."""
        factors = self.factors(value, leading)
        return sympy.Mul(*factors) if len(factors) > 1 else factors[0]

    def factors(self, value: Any, leading: Sequence[Any] = ()) -> list[Any]:
        """A rational, then powers of polynomials, whose product is ``value``."""
        if not isinstance(value, Ratio):
            value = fmpq(value)
            return [sympy.Rational(int(value.p), int(value.q))]
        constant, powers = fmpq(1), []
        for polynomial, side in ((value.top, 1), (value.bottom, -1)):
            content, parts = factored_parts(polynomial, value.ring)
            constant *= fmpq(content) ** side
            for part, power in parts:
                sign = _preferred_sign(part, value.ring, leading)
                constant *= sign**power
                powers.append(_in_differences(sign * part, value.ring) ** (side * int(power)))
        return [self.to_sympy(constant), *powers]

    def solve(self, matrix: Array, right: Array) -> Array:
        return solve_pivoted(matrix, right, self)

    def restore(self, values: Any) -> Array:
        return elementwise(self.to_sympy, values)

    def result(self, values: Any) -> Any:
        if np.ndim(values) > 2:
            return tuple(self.result(matrix) for matrix in values)
        restored = self.restore(values)
        return sympy.ImmutableMatrix(restored) if restored.ndim else restored[()]

    def exp(self, values: Any) -> Array:
        return self.array(elementwise(sympy.exp, self.restore(values)))

    def log(self, values: Any) -> Array:
        return self.array(elementwise(sympy.log, self.restore(values)))

    def sqrt(self, values: Any) -> Array:
        return self.array(elementwise(root, self.restore(values)))

    def apply(self, name: str, values: Any) -> Array:
        return self.array(elementwise(getattr(sympy, name), self.restore(values)))

    def polynomial_root(self, value: Any) -> Any:
        """An element in the same atoms whose square is ``value``, or None."""
        constant, *factors = self.factors(value)
        powers = [factor.as_base_exp() for factor in factors]
        if not sympy.sqrt(constant).is_Rational or not all(power.is_even for _, power in powers):
            return None
        return self.element(sympy.Mul(sympy.sqrt(constant), *(base ** (power / 2) for base, power in powers)))

    def split_root(self, radicand: Array) -> tuple[Array, Array]:
        return self.ones(radicand.shape), radicand

    def sign(self, value: Any) -> int | None:
        if not isinstance(value, Ratio):
            return super().sign(value)
        if all(atom.is_positive for atom in value.ring.atoms):
            signs = [{coefficient > 0 for coefficient in part.coeffs()} for part in (value.top, value.bottom)]
            if all(len(found) == 1 for found in signs):
                return 1 if signs[0] == signs[1] else -1
        if len(value.top) + len(value.bottom) > _LONGEST_SIGNED and any(a.free_symbols for a in value.atoms()):
            return None
        expr = self.to_sympy(value)
        if expr.is_number and not expr.is_Rational and expr.equals(0):
            return 0
        return 0 if expr.is_zero else 1 if expr.is_positive else -1 if expr.is_negative else None

    def looks_negative(self, values: Array) -> Array:
        return elementwise(lambda v: (v.top.leading_coefficient() if isinstance(v, Ratio) else v) < 0, values) != 0

    def cancel(self, left: Any, right: Any) -> Array:
        """Roots act as symbols, so a zero such as ``sqrt(2)**2 - 2`` is looked for."""

        def checked(value: Any) -> Any:
            if not isinstance(value, Ratio) or not value.ring.has_roots or len(value.top) > _LONGEST_FACTORED:
                return value
            return self.zero if sympy.expand(_expression(value.top.terms(), value.ring.atoms)) == 0 else value

        return elementwise(checked, super().cancel(left, right))

    def pivot(self, candidates: Array) -> int:
        return next((i for i, value in enumerate(candidates) if self.sign(value) != 0), 0)

    def group(self, keys: Array) -> Array:
        rings = {value.ring for value in keys.flat if isinstance(value, Ratio)}
        ring = reduce(join, rings) if rings else None
        seen: dict[tuple[Any, ...], int] = {}
        spelled = (tuple(str(v.over(ring)) if isinstance(v, Ratio) and ring else v for v in row) for row in keys)
        return np.array([seen.setdefault(row, len(seen)) for row in spelled], dtype=int)

    def derivative(self, values: Array, symbol: Any) -> Array:
        """Differentiate elements in a symbol, through atoms that contain it too."""

        def one(value: Any) -> Any:
            atoms = value.atoms() if isinstance(value, Ratio) else []
            return sum(
                (value.partial(a) * self._read(_real_derivative(a, symbol)) for a in atoms if a.has(symbol)), self.zero
            )

        return elementwise(one, values)


class Unexpanded(Exact):
    """Exact numbers that will be rounded later. A sum such as ``c - d`` is one atom, so its powers cancel no digits."""

    rounds = True

    def __reduce__(self) -> str:
        return "UNEXPANDED"

    def _read(self, expr: Any) -> Any:
        if expr.is_Add and len(expr.args) <= _LONGEST_KEPT_SUM and expr.free_symbols and not expr.has(sympy.Float):
            return generator(expr)
        if expr.is_Add and expr.has(sympy.Float):
            return self._read(rationalised(expr))
        return super()._read(expr)


def rationalised(expr: Any) -> Any:
    """An expression with each float replaced by the decimal that it prints as."""
    return expr.xreplace({number: EXACT.to_sympy(EXACT.element(number)) for number in expr.atoms(sympy.Float)})


def _real_derivative(expr: Any, symbol: Any) -> Any:
    """Parameters are real whether or not they are declared so, which SymPy needs to know for ``Abs``."""
    real = {s: sympy.Dummy(real=True) for s in expr.free_symbols if not s.is_real and s.is_Symbol}
    if not expr.atoms(sympy.Function):
        return expr.diff(symbol)
    return expr.xreplace(real).diff(real.get(symbol, symbol)).xreplace({new: old for old, new in real.items()})


def _in_range(number: Any) -> Any:
    if abs(number._mpf_[2]) > _LARGEST_EXPONENT:
        raise LimitError(
            f"The number {sympy.Float(number, 6)!s} is past the limit of 2**{_LARGEST_EXPONENT:,}, up or down, for "
            "exact work. If SymPy split it off an exponential, write the exponent with integers or Rationals."
        )
    return number


def _decimal(number: sympy.Float) -> float | Fraction:
    """The decimal that a float prints as. ``Decimal`` reads any count of digits, which ``int`` does not."""
    if number._prec <= 53 and (not number or 1e-307 < abs(float(number)) < math.inf):
        return float(number)
    return Fraction(Decimal(str(_in_range(number) if number._prec > 53 else sympy.Float(_in_range(number), 17))))


def root(radicand: Any) -> Any:
    """The square root of a positive expression, with no ``Abs`` if it can be written ``1 / (1 + excess)``."""
    powers = [factor.as_base_exp() for factor in sympy.Mul.make_args(radicand)]
    if all(base.is_Atom and base.is_positive and power.is_Rational for base, power in powers):
        return sympy.Mul(*(base ** (power / 2) for base, power in powers))  # The same, with far fewer queries.
    plain = sympy.sqrt(radicand)
    if not plain.has(sympy.Abs) or not isinstance(value := EXACT.element(radicand), Ratio):
        return plain
    # A one that is added only to be cancelled would take the digits of a small sum with it.
    cancels = not set(value.top.monoms()) <= set(value.bottom.monoms())
    return plain if cancels else 1 / sympy.sqrt(1 + EXACT.to_sympy(1 / value - 1))


def factored_parts(polynomial: Any, ring: Ring) -> tuple[Any, list[Any]]:
    method = methodcaller("factor" if len(polynomial) <= _LONGEST_FACTORED else "factor_squarefree")
    try:
        return method(polynomial)
    except OverflowError:  # python-flint cannot sort integer factors with long coefficients, but can rational ones.
        rationals = fmpq_mpoly_ctx.get(("v", len(ring.atoms)))
        content, parts = method(rationals.from_dict(polynomial.to_dict()))
        return content, [(ring.context.from_dict({m: c.p for m, c in part.terms()}), power) for part, power in parts]


def _expression(terms: Iterable[Any], atoms: Sequence[Any]) -> Any:
    return sympy.Add(
        *(
            sympy.Mul(int(coefficient), *(atom ** int(p) for atom, p in zip(atoms, powers) if p))
            for powers, coefficient in terms
        )
    )


def _in_differences(polynomial: Any, ring: Ring) -> Any:
    """The expression, in sums such as ``a - b`` where it depends on no more than these, so that no powers cancel."""
    curved = [index for index, degree in enumerate(polynomial.degrees()) if degree > 1]
    if len(curved) < 2 or len(polynomial) > _LONGEST_FACTORED:
        return _expression(polynomial.terms(), ring.atoms)
    slopes = [polynomial.derivative(index).to_dict() for index in curved]
    mixing, rank = fmpq_mat([[slope.get(m, 0) for slope in slopes] for m in set().union(*slopes)]).rref()
    atoms, spare = list(ring.atoms), set(curved)
    for row in range(rank):
        shares = {index: mixing[row, column] for column, index in enumerate(curved) if mixing[row, column]}
        spare.remove(min(shares))
        atoms[min(shares)] = sympy.Add(*(EXACT.to_sympy(share) * ring.atoms[i] for i, share in shares.items()))
    return _expression((term for term in polynomial.terms() if not any(term[0][i] for i in spare)), atoms)


def _preferred_sign(polynomial: Any, ring: Ring, leading: Sequence[Any]) -> int:
    degrees = polynomial.degrees()
    for symbol in leading:
        if symbol in ring.atoms and degrees[index := ring.atoms.index(symbol)] > 0:
            return 1 if polynomial.derivative(index).leading_coefficient() > 0 else -1
    return 1


EXACT = Exact()
UNEXPANDED = Unexpanded()
