"""The ``parameters`` of a planner, which may be keyed by symbol or by name, and may change in time."""

from dataclasses import replace
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, symbols_in
from symlmg.fields.symbols import names_of, require_numbers
from symlmg.inputs.reading import read_array
from symlmg.inputs.substitution import ASSUMPTIONS, Matched, read_values, substitute
from symlmg.models.criteria import FiniteHorizon


class Parameters:
    """Hands out values, and keeps track of the keys that were asked for."""

    def __init__(self, given: Any) -> None:
        try:
            self.given = {} if given is None else dict(given)
        except (TypeError, ValueError):
            raise InputError(f"parameters is {given!r}; give a dictionary such as {{a: 1}}.") from None
        #: The values that the system already holds.
        self.defaults: dict[Any, Any] = {}
        self.served: dict[Any, Any] = {}
        self.used_default = False

    def _keys(self, symbol: Any) -> list[Any]:
        name = str(symbol) if len(self.given) > (symbol in self.given) else None
        if symbol in self.given:
            return [symbol, name] if name in self.given else [symbol]
        return [key for key in self.given if str(key) == name]

    def _value(self, symbol: Any) -> Array:
        keys = self._keys(symbol)
        if not keys and symbol not in self.defaults:
            raise InputError(
                f"The symbol {symbol} is unknown: it is not in the state or the control. Give it a value with "
                f"parameters={{{symbol}: ...}}, or for a LinearSystem name the symbols with x= and u=."
            )
        if any(self.served.setdefault(key, symbol) != symbol for key in keys):
            raise InputError(f"Different symbols are all named {symbol}; give each a value under the symbol itself.")
        self.used_default |= not keys
        given = [self.given[key] for key in keys] or [self.defaults[symbol]]
        first, *others = (read_array(value, f"The value of {symbol}") for value in given)
        if not all(np.array_equal(first, other) for other in others):
            raise InputError(f"parameters gives {symbol} two different values; give it one.")
        return first

    def are_constant(self, symbols: frozenset[Any]) -> bool:
        return all(self._value(symbol).size == 1 for symbol in symbols)

    def numbers(self, symbols: frozenset[Any]) -> Matched:
        """One value for each of these symbols."""
        return read_values({symbol: self._value(symbol) for symbol in symbols}, symbols)

    def into(self, model: Any) -> Any:
        """An array or a model with values for its symbols."""
        if not (symbols := symbols_in(model) if isinstance(model, np.ndarray) else model.free_symbols):
            return model
        return substitute(model, self.numbers(symbols))

    def in_discount(self, criterion: FiniteHorizon) -> FiniteHorizon:
        if isinstance(criterion, FiniteHorizon) and criterion.discount.dtype == object:
            return replace(criterion, discount=self.into(criterion.discount))
        return criterion

    def column(self, symbol: Any, steps: int, final: Any) -> Array:
        """One row for all times, or one for each."""
        value = self._value(symbol)
        require_numbers(f"The value of {symbol}", value)
        if value.size != max(value.shape, default=1) or value.size not in (1, steps, steps + 1):
            raise InputError(
                f"The value of {symbol} has shape {value.shape}; give one number, or one for each of the {steps + 1} "
                "times."
            )
        if value.size == steps > 1 and final.has(symbol):
            raise InputError(
                f"The value of {symbol} has {steps} entries, but final needs one too; give {steps + 1} of them."
            )
        if any(getattr(symbol, f"is_{fact}") for fact in ASSUMPTIONS):
            for entry in np.unique(FLOAT.array(value)) if symbol.is_integer else (value.min(), value.max()):
                read_values({symbol: entry}, frozenset([symbol]))
        return FLOAT.array(value).reshape(-1, 1)

    def check_spare_keys(self, variables: tuple[Any, ...]) -> None:
        """One dictionary may serve several problems, so spare keys pass if it has given every symbol its value."""
        if not (spare := [key for key in self.given if key not in self.served]):
            return
        if clash := set(map(str, spare)).intersection(map(str, variables)):
            raise InputError(f"parameters names {names_of(clash)}, of the state or the control; leave that key out.")
        if self.used_default or not self.served:
            raise InputError(
                f"parameters names {names_of(spare)}, which the problem does not contain. Correct the name, or leave "
                "that key out."
            )
