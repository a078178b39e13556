"""Choosing the field from the numbers that the user gave."""

from enum import IntEnum
from fractions import Fraction
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from symlmg.errors import InputError
from symlmg.libraries import is_sympy

from .base import Field
from .floats import FLOAT
from .symbols import require_numbers, symbols_in

if TYPE_CHECKING:
    from .exact import Exact

DEFAULT_DIGITS = 50
MOST_DIGITS = 100_000


class Kind(IntEnum):
    """What an input holds. Of several inputs, the highest decides."""

    INTEGER = 0
    EXACT = 1
    MULTIPRECISION = 2
    FLOAT = 3
    SYMBOLIC = 4


def kind_of(*values: Any) -> Kind:
    """The kind of some arrays, numbers, None, or objects that have a ``kind`` of their own."""
    return max(map(_kind, values), default=Kind.INTEGER)


def _kind(value: Any) -> Kind:
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return kind_of(*value.flat)
        return Kind.FLOAT if value.dtype.kind == "f" else Kind.INTEGER
    if isinstance(value, float):
        return Kind.FLOAT
    if value is None or isinstance(value, int):
        return Kind.INTEGER
    if isinstance(value, Fraction):
        return Kind.EXACT
    if isinstance(getattr(value, "kind", None), Kind):
        return value.kind
    if isinstance(value, tuple | list):
        return kind_of(*value)
    if symbols_in(value):
        return Kind.SYMBOLIC
    return kind_of_constants(value) if is_sympy(value) else Kind.MULTIPRECISION


def kind_of_constants(expr: Any) -> Kind:
    """The kind of the numbers in a SymPy expression, whatever its symbols."""
    bits = [atom._prec for atom in expr.atoms() if atom.is_Float]
    return Kind.EXACT if not bits else Kind.FLOAT if min(bits) <= 53 else Kind.MULTIPRECISION


def exact_field() -> "Exact":
    """The exact field. Asking for it loads SymPy and FLINT."""
    from .exact import EXACT

    return EXACT


def choose_field(*values: Any, field: Field | str | int | None = None) -> Field:
    """The field for a computation on ``values``, unless ``field`` names one or gives a count of digits."""
    if field is None:
        kind = kind_of(*values)
        if kind in (Kind.INTEGER, Kind.FLOAT):
            return FLOAT
        field = "multiprecision" if kind == Kind.MULTIPRECISION else "exact"
    if isinstance(field, Field):
        return field
    if not isinstance(field, str | Integral):
        raise _unknown(field)
    if field == "exact":
        return exact_field()
    if field == "float64":
        require_numbers("field='float64'", *values)
        return FLOAT
    if field == "multiprecision" or (isinstance(field, Integral) and 1 < int(field) <= MOST_DIGITS):
        import mpmath

        from .multiprecision import with_digits

        require_numbers("Multiprecision", *values)
        return with_digits(max(DEFAULT_DIGITS, mpmath.mp.dps) if isinstance(field, str) else int(field))
    raise _unknown(field)


def _unknown(field: Any) -> InputError:
    return InputError(
        f"field is {field!r}; use 'float64', 'exact', 'multiprecision', or a number of digits up to {MOST_DIGITS}."
    )
