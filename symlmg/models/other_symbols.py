"""The symbols of a model that are neither states nor controls."""

from typing import Any

import sympy

from symlmg.fields import symbols_in


def other_symbols(expressions: list[Any], variables: tuple[Any, ...]) -> frozenset[Any]:
    """The free symbols besides the variables, which may be such things as ``x[0]`` or ``x(t)``."""
    compound = {variable: sympy.Dummy() for variable in variables if not variable.is_Symbol}
    found = symbols_in([e.xreplace(compound) if compound and isinstance(e, sympy.Basic) else e for e in expressions])
    return found.difference(variables, compound.values())


def sorted_symbols(symbols: Any) -> tuple[Any, ...]:
    return tuple(sorted(symbols, key=lambda symbol: (str(symbol), sympy.srepr(symbol))))
