"""Solutions of games add and scale, because the value is linear in the costs."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Kind, exact_field, kind_of
from symlmg.inputs.reading import read_scalar
from symlmg.libraries import is_sparse

from .records import Record


class Composable(ABC):
    """``+``, ``-``, and ``*`` and ``/`` by a number or a symbol, from one weighted sum."""

    __array_ufunc__ = None
    _op_priority = 100.0

    @abstractmethod
    def _combined(self, weights: tuple[Any, ...], others: tuple[Any, ...]) -> Any: ...

    def _plus(self, other: Any, sign: int) -> Self:
        if type(other) is int and other == 0:
            return self
        if type(other) is not type(self):
            raise InputError(f"A solution adds only to a solution on the same system, not to a {type(other).__name__}.")
        return self._combined((1, sign), (other,))

    def __add__(self, other: Any) -> Self:
        return self._plus(other, 1)

    def __sub__(self, other: Any) -> Self:
        return self._plus(other, -1)

    def __mul__(self, factor: Any) -> Self:
        return self._combined((factor,), ())

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, divisor: Any) -> Self:
        if isinstance(divisor, Composable) or not np.all(read_scalar(divisor, "The divisor") != 0):
            raise InputError("A solution can be divided only by a number or a parameter that is not zero.")
        exact = type(divisor) is int and kind_of(self) in (Kind.EXACT, Kind.SYMBOLIC)
        return self * (exact_field().result(exact_field().one / divisor) if exact else 1 / divisor)

    def __neg__(self) -> Self:
        return self * -1


def require_same_dynamics(first: Any, second: Any) -> None:
    """Refuse two games that differ in more than their costs."""
    for name in ("system", "passive", "criterion"):
        if not same(getattr(first, name), getattr(second, name)):
            raise InputError(
                f"The two solutions differ in their {name}; only solutions with the same system, passive policy, "
                "horizon, discount and terminal states add. Solve the summed cost instead."
            )


def same(first: Any, second: Any) -> bool:
    """Equality of models by content, final costs aside. A part that was left out equals zeros."""
    if first is second:
        return True
    if isinstance(first, Record):
        if (getattr(first, "limits", None) is None) != (getattr(second, "limits", None) is None):
            return False
        return type(first) is type(second) and all(
            name in ("final", "C", "sensor_noise", "cross_noise", "costs", "assumed")
            or same(value, getattr(second, name))
            for name, value in first._items()
        )
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if is_sparse(first) or is_sparse(second):
        return type(first) is type(second) and first.shape == second.shape and not (first != second).nnz
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        if first is None or second is None:
            return not np.any((second if first is None else first) != 0)
        if np.shape(first) != np.shape(second) or not isinstance(second, type(first)):
            return False
        if object in (first.dtype, second.dtype):
            first, second = exact_field().array(first), exact_field().array(second)
        return bool((first == second).all())
    return bool(first == second)
