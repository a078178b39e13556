"""Floating point with any number of digits, in an mpmath context of its own."""

from fractions import Fraction
from functools import cache
from typing import Any

import mpmath

from .base import Array, Field, elementwise


class Multiprecision(Field):
    name = "multiprecision"

    def __init__(self, digits: int) -> None:
        self.digits = digits
        self.context = mpmath.MPContext()
        self.context.dps = digits
        self.zero, self.one, self.epsilon = self.context.zero, self.context.one, +self.context.eps

    def __reduce__(self) -> tuple[Any, ...]:
        return with_digits, (self.digits,)

    def element(self, value: Any) -> Any:
        if isinstance(value, Fraction):
            return self.context.mpf(value.numerator) / value.denominator
        if hasattr(value, "evalf") and not value.is_Float:
            value = value.evalf(self.digits + 5)
        return self.context.mpf(value)

    def restore(self, values: Any) -> Array:
        return elementwise(lambda value: mpmath.mp.make_mpf(self.context.mpf(value)._mpf_), values)

    def exp(self, values: Any) -> Array:
        return elementwise(self.context.exp, values)

    def log(self, values: Any) -> Array:
        return elementwise(self.context.log, values)

    def sqrt(self, values: Any) -> Array:
        return elementwise(self.context.sqrt, values)


@cache
def with_digits(digits: int) -> Multiprecision:
    return Multiprecision(digits)
