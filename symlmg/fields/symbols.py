"""The free symbols of any input, and the refusal of them where numbers are needed."""

from typing import Any

import numpy as np

from symlmg.errors import InputError


def symbols_in(*values: Any) -> frozenset[Any]:
    """The free symbols of some arrays, expressions, or objects that have ``free_symbols``."""
    found: set[Any] = set()
    for value in values:
        if isinstance(value, np.ndarray):
            found |= symbols_in(*value.flat) if value.dtype == object else set()
        elif isinstance(value, tuple | list):
            found |= symbols_in(*value)
        else:
            found.update(getattr(value, "free_symbols", ()))
    return frozenset(found)


def names_of(symbols: Any) -> str:
    return ", ".join(sorted(map(str, symbols)))


def require_numbers(what: str, *values: Any) -> None:
    if symbols := symbols_in(*values):
        raise InputError(
            f"{what} needs numbers, but these symbols are free: {names_of(symbols)}. "
            "Give them values with .subs({symbol: value}) first."
        )
