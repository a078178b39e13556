"""Floating point with any number of digits, in an mpmath context of its own."""

from fractions import Fraction
from functools import cache, cached_property
from typing import Any

import mpmath
import numpy as np
from mpmath.libmp import from_man_exp, to_fixed

from symlmg.libraries import is_sympy

from .base import Array, Field, elementwise
from .linalg import solve_pivoted


class Multiprecision(Field):
    name = "multiprecision"

    def __init__(self, digits: int) -> None:
        self.digits = digits
        self.context = mpmath.MPContext()
        self.context.dps = digits
        self.zero, self.one, self.epsilon = self.context.zero, self.context.one, +self.context.eps
        self.bits = self.context.prec

    @cached_property
    def pi(self) -> Any:
        return +self.context.pi

    def __reduce__(self) -> tuple[Any, ...]:
        return with_digits, (self.digits,)

    def element(self, value: Any) -> Any:
        if isinstance(value, Fraction):
            return self.context.mpf(value.numerator) / value.denominator
        if is_sympy(value) and not value.is_Float:
            value = value.evalf(self.digits + 5)
        return self.context.mpf(value)

    def solve(self, matrix: Array, right: Array) -> Array:
        return solve_pivoted(matrix, right, self)

    def restore(self, values: Any) -> Array:
        return elementwise(lambda value: mpmath.mp.make_mpf(self.context.mpf(value)._mpf_), values)

    def matmul(self, left: Array, right: Array) -> Array:
        """Matrices are multiplied as scaled integers on FLINT, which takes ``n^2`` Python operations, not ``n^3``."""
        if left.ndim != 2 or right.ndim != 2 or min(*left.shape, right.shape[1]) < 3:
            return super().matmul(left, right)
        from flint import fmpz_mat

        first, second = self._integers(left), self._integers(right.T)
        if first is None or second is None:
            return super().matmul(left, right)
        (rows, row_scales), (columns, column_scales) = first, second
        product = (fmpz_mat(rows) * fmpz_mat(columns).transpose()).tolist()
        make, bits = self.context.make_mpf, self.bits
        return np.array(
            [
                [make(from_man_exp(int(entry), a + b, bits, "n")) for entry, b in zip(row, column_scales)]
                for row, a in zip(product, row_scales)
            ]
        )

    def _integers(self, matrix: Array) -> tuple[list[list[int]], list[int]] | None:
        """Each row as integers times a power of two; None if one is not finite, or spans too many digits."""
        rows, scales = [], []
        for row in matrix:
            raw = [self.context.convert(entry)._mpf_ for entry in row]
            top = max((exponent + length for _, mantissa, exponent, length in raw if mantissa), default=0)
            lowest = min((exponent for _, mantissa, exponent, _ in raw if mantissa), default=0)
            if top - lowest > 8 * self.bits + 4000 or any(
                exponent and not mantissa for _, mantissa, exponent, _ in raw
            ):
                return None
            scales.append(lowest)
            rows.append([int(to_fixed(entry, -lowest)) for entry in raw])
        return rows, scales

    def exp(self, values: Any) -> Array:
        return elementwise(self.context.exp, values)

    def log(self, values: Any) -> Array:
        return elementwise(self.context.log, values)

    def sqrt(self, values: Any) -> Array:
        return elementwise(self.context.sqrt, values)

    def apply(self, name: str, values: Any) -> Array:
        return elementwise(getattr(self.context, name), values)


@cache
def with_digits(digits: int) -> Multiprecision:
    return Multiprecision(digits)
