"""Reading the user's numbers into checked, read-only arrays, and substituting for symbols in them.

An array that has been read is float64, int64, or holds objects (SymPy, ``Fraction``, mpmath). It keeps
what the user typed, so that any field can convert it later without loss.
"""

import inspect
import operator
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from fractions import Fraction
from numbers import Integral
from typing import Any

import numpy as np

from symlmg.errors import InputError, LimitError
from symlmg.fields.base import Array, elementwise
from symlmg.fields.floats import FLOAT
from symlmg.fields.symbols import require_numbers
from symlmg.libraries import has_binary_digits, is_instance, is_sparse, is_sympy

from .any_size import require_sized

NUMERAL = r"\s*[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?\s*"


def read_array(value: Any, name: str, *, allow: str = "", copy: bool = True) -> Array:
    """Check ``value``, and copy it. ``allow`` may contain "nan" and "inf"."""
    try:
        if type(value) is not np.ndarray:
            value = _stacked(value)
        array = np.array(value, order="C") if copy else np.asarray(value)
    except (TypeError, ValueError):
        require_sized(value, name)
        raise InputError(f"{name} is not a rectangular array of numbers; give its rows equal lengths.") from None
    if array.dtype != np.float64:
        array = _convert(array, name, allow)
    if array.dtype == np.float64 and allow != "nan inf" and not np.isfinite(array).all():
        bad = ~np.isfinite(array)
        if allow:
            bad &= ~(np.isnan(array) if allow == "nan" else np.isinf(array))
        if bad.any():
            where = f" at index {np.argwhere(bad)[0].tolist()}" if array.ndim else ""
            raise InputError(f"{name} holds {array[bad][0]}{where}; replace it by a finite number.")
    if copy:
        array.flags.writeable = False
    return array


def _stacked(value: Any) -> Array:
    """``np.asarray``, except for what that misreads: masks, other libraries' matrices, and very large integers."""
    if isinstance(value, np.ma.MaskedArray):
        return np.where(value.mask, np.nan, value.data) if value.mask.any() else value.data
    if is_instance(value, "sympy", "MatrixExpr"):
        value = value.as_explicit()
    if is_sparse(value):
        return value.toarray()
    if type(value).__module__ == "mpmath.matrices.matrices":
        value = value.tolist()
    array = np.asarray(value)
    if not isinstance(value, list | tuple):
        return array
    if _has_masked_rows(value, array.ndim):
        return np.array([_stacked(row) for row in value])
    if array.dtype == np.float64 and array.size > 1 and array.max() >= 2.0**63:
        return np.array(value, dtype=object)
    return array


def _has_masked_rows(rows: Any, axes: int) -> bool:
    if axes > 1 and any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, rows))):
        return True
    return axes > 2 and any(isinstance(row, list | tuple) and _has_masked_rows(row, axes - 1) for row in rows)


def _convert(array: Array, name: str, allow: str) -> Array:
    kind = array.dtype.kind
    if kind == "f" or (kind == "c" and not array.imag.any()):
        return array.real.astype(np.float64)
    if kind in "bi" or (kind == "u" and array.max(initial=0) < 2**63):
        return array.astype(np.int64)
    if kind not in "Ou":
        found = {"c": "complex numbers", "U": "text", "S": "text"}.get(kind, f"values of type {array.dtype}")
        raise InputError(f"{name} holds {found}; give real numbers or SymPy expressions.")
    if texts := [entry for entry in array.flat if isinstance(entry, str)]:
        raise _text_refusal(texts, name)
    array = elementwise(lambda entry: _entry(entry, name, allow), array.astype(object))
    if all(isinstance(entry, float) or (type(entry) is int and abs(entry) < 2**53) for entry in array.flat):
        return np.array(array.tolist()).reshape(array.shape)
    return array


def _text_refusal(texts: list[str], name: str) -> InputError:
    """One stray cell makes pandas read a whole column as text, and that cell is the one to name."""
    if strays := [text for text in texts if not re.fullmatch(NUMERAL, text)]:
        return InputError(f"{name} holds the text {strays[0]!r}; give real numbers or SymPy expressions.")
    return InputError(
        f"{name} holds the number {texts[0]!r} as text; convert it. One stray cell makes pandas read a whole column "
        "as text, and pandas.to_numeric finds that cell."
    )


def _entry(entry: Any, name: str, allow: str) -> Any:
    if isinstance(entry, np.generic):
        entry = entry.item()
    if "nan" in allow and (entry is None or type(entry).__name__ == "NAType"):
        return np.nan
    if is_instance(entry, "sympy", "Expr") and not entry.is_Matrix:
        import sympy

        if not entry.has(sympy.nan, sympy.oo, -sympy.oo, sympy.zoo):
            if (entry.is_number or entry.has(sympy.I)) and entry.is_real is False:
                raise InputError(f"{name} holds {entry}, which is not real; give a real number.")
            return entry
        entry = float(entry) if entry in (sympy.oo, -sympy.oo) else np.nan
    if isinstance(entry, int | Fraction):
        return entry + 0
    if not isinstance(entry, float | Decimal) and not has_binary_digits(entry):
        require_sized(entry, name)
        raise InputError(f"{name} holds {entry!r}; give real numbers or SymPy expressions.")
    if entry != entry or abs(entry) == np.inf:
        if ("nan" if entry != entry else "inf") not in allow:
            raise InputError(f"{name} holds {entry}; replace it by a finite number.")
        return float(entry)
    return Fraction(entry) if isinstance(entry, Decimal) else entry


def read_floats(value: Any, name: str, *, allow: str = "") -> Array:
    """As float64, for work that has no use for symbols or for more digits."""
    array = read_array(value, name, allow=allow)
    require_numbers(name, array)
    return FLOAT.array(array)


def is_function(value: Any) -> bool:
    """Whether ``value`` is to be called. Some SymPy expressions are callable, but they stand for numbers."""
    return callable(value) and not is_sympy(value)


def read_scalar(value: Any, name: str) -> Array:
    array = read_array(value, name)
    if array.size != 1:
        raise InputError(f"{name} has shape {array.shape}; give a single number.")
    return array.reshape(())


def read_vector(value: Any, name: str, size: int | None = None, *, varying: bool = False) -> Array:
    """A vector, given flat or as one row or column. With ``varying``, a (steps, size) array is kept."""
    array = read_array(value, name)
    if array.ndim == 1 and size in (None, len(array)):
        return array
    rows_are_vectors = array.ndim >= 1 and max(array.shape[1:], default=1) == size
    if varying and rows_are_vectors and size != array.size == len(array) * (size or 0) > 0:
        return array.reshape(len(array), -1)
    if array.size != max(array.shape, default=1) or size not in (None, array.size):
        wanted = "a vector" if size is None else f"a vector of length {size}"
        raise InputError(f"{name} has shape {array.shape}; give {wanted}{', or one for each step' * varying}.")
    return array.reshape(-1)


def read_indices(value: Any, name: str, count: int) -> Array:
    array = read_array(value, name, copy=False)
    if array.dtype == object or (array.dtype == float and (array % 1).any()) or ((array < 0) | (array >= count)).any():
        raise InputError(f"{name} must hold whole numbers from 0 to {count - 1}.")
    return array.astype(np.int64, copy=False)


def read_count(value: Any, name: str, *, least: int = 0, most: float = np.inf) -> int:
    """A whole number, which may be typed as 1e3."""
    try:
        count = int(value) if isinstance(value, float | np.floating) and value.is_integer() else operator.index(value)
    except TypeError:
        raise InputError(f"{name} is {value!r}; give a whole number.") from None
    if count < least:
        raise InputError(f"{name} is {count}; give at least {least}.")
    if count > most:
        raise LimitError(f"{name} is {count:,}, past the limit of {int(most):,}; use a smaller one.")
    return count


def read_float(value: Any, name: str, *, above: float = -np.inf) -> float:
    """A plain number, for settings such as tolerances."""
    try:
        number = value if type(value) is float else float(read_scalar(value, name)[()])
    except (TypeError, OverflowError):
        raise InputError(f"{name} is {value}; give a number that float64 can hold.") from None
    if not above < number < np.inf:
        raise InputError(f"{name} is {number}; give a finite number above {above}.")
    return number


def read_flag(value: Any, name: str) -> bool:
    if not (isinstance(value, Integral | np.bool) and value in (0, 1)):
        raise InputError(f"{name} is {value!r}; give True or False.")
    return bool(value)


def read_choice(value: Any, name: str, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} is {value!r}; give one of {', '.join(map(repr, choices))}.")
    return value


def read_function(value: Any, name: str, *arguments: str) -> Callable[..., Any]:
    """A user's function, which is to be called with these arguments."""
    wanted = f"give a function of ({', '.join(arguments)})"
    if not is_function(value):
        raise InputError(f"{name} is a {type(value).__name__}; {wanted}.")
    try:
        inspect.signature(value).bind(*arguments)
    except TypeError:
        raise InputError(f"{name} takes {inspect.signature(value)}; {wanted}.") from None
    except ValueError:  # Some built-in functions do not say what they take.
        pass
    return value


def read_rng(rng: Any) -> np.random.Generator:
    """A seed, a generator, or None for fresh randomness."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise InputError(f"rng is {rng!r}; give a whole number from 0 up, or a NumPy generator.") from None
