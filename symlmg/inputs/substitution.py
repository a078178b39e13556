"""Matching the values that users give to symbols, and putting them in."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields.base import elementwise
from symlmg.fields.symbols import names_of
from symlmg.libraries import has_binary_digits, is_sympy

from .reading import read_array, read_scalar
from .types import TakesValues, Values

ASSUMPTIONS = ("positive", "negative", "nonnegative", "nonpositive", "nonzero", "integer", "even", "odd")
SPARE_DIGITS = 60


class Matched(dict[Any, Any]):
    """Checked values, keyed by the symbols themselves. A part of an object takes those that it holds."""

    def among(self, symbols: Collection[Any]) -> "Matched":
        return Matched({symbol: value for symbol, value in self.items() if symbol in symbols})


def read_values(values: Values, symbols: frozenset[Any], free: frozenset[Any] | None = None) -> Matched:
    """Match ``{symbol or name: value}`` to the symbols of an object, all of which are ``free`` by default.

    One dictionary may serve several objects, so spare keys pass when every symbol has its value. While a symbol is
    left without one, a spare key may have been meant for it, and is refused.
    """
    if isinstance(values, Matched):
        return values.among(symbols)
    try:
        pairs = dict(values).items()
    except (TypeError, ValueError):
        raise InputError(f"values is {values!r}; give a dictionary such as {{a: 1}}.") from None
    matched, spare = Matched(), []
    for key, given in pairs:
        namesakes = [key] if key in symbols else [symbol for symbol in symbols if str(symbol) == str(key)]
        if len(namesakes) > 1:
            raise InputError(f"Different symbols are all named {key}; use the symbols themselves as keys.")
        if not namesakes:
            spare.append(key)
            continue
        value = _assignable(namesakes[0], given)
        if matched.setdefault(namesakes[0], value) != value:
            raise InputError(f"values gives {key} both {matched[namesakes[0]]} and {value}; give it one value.")
    if spare and (left := (symbols if free is None else free).difference(matched)):
        raise InputError(
            f"values names {names_of(spare)}, which this does not contain, and leaves {names_of(left)} free. "
            "Correct the name, or leave that key out."
        )
    return matched


def _assignable(symbol: Any, given: Any) -> Any:
    import sympy

    value = read_scalar(given, f"The value of {symbol}").item()
    if has_binary_digits(value) and not isinstance(value, sympy.Basic):
        value = sympy.Float(value, precision=max(value._mpf_[3], 180))
    value = sympy.sympify(value, strict=True)
    exact = sympy.Rational(value) if value.is_Float else value
    for fact in ASSUMPTIONS:
        if getattr(symbol, f"is_{fact}") and getattr(exact, f"is_{fact}") is False:
            raise InputError(f"{symbol} was declared {fact}, so it cannot be {given}; give a value that is {fact}.")
    return value


def substitute(value: Any, values: Values) -> Any:
    """Put matched values into an array, a model or a tuple of them."""
    if isinstance(value, tuple):
        return tuple(substitute(item, values) for item in value)
    if not isinstance(value, np.ndarray):
        if not isinstance(value, TakesValues):
            return value
        return value.subs(Matched(values).among(getattr(value, "free_symbols", values)))
    if value.dtype != object:
        return value
    replaced = elementwise(lambda entry: _replaced(entry, values), value)
    return read_array(replaced, f"With these values of {names_of(values)}, the model")


def _replaced(entry: Any, values: Mapping[Any, Any]) -> Any:
    """Floats go in with digits to spare and are rounded afterwards, so ``(exp(a) - 1) / a`` survives a tiny ``a``."""
    if not is_sympy(entry):
        return entry
    import sympy

    floats = {symbol: value for symbol, value in values.items() if getattr(value, "_prec", None) == 53}
    if entry.is_Atom or not entry.has(*floats):
        return entry.xreplace(values)
    widened = {symbol: sympy.Float(repr(float(value)), SPARE_DIGITS) for symbol, value in floats.items()}
    found = entry.xreplace({**values, **widened})
    if found.is_number and found.has(sympy.Float):
        found = found.evalf(SPARE_DIGITS)
    return found.xreplace({number: sympy.Float(number, precision=53) for number in found.atoms(sympy.Float)})
