"""What a kernel may ask of its numbers.

A kernel takes NumPy arrays and a field. It uses ``+ - * / @``, indexing and integer literals on the
arrays, and the methods below for everything else, so one routine serves every kind of number.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
State = tuple[Any, ...]


def elementwise(function: Callable[..., Any], *arrays: Any) -> Array:
    """Apply a scalar function across broadcast arrays, giving an array of objects."""
    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=object)


class Field(ABC):
    """A kind of number, with its conversions from and to what users hold."""

    name: str
    dtype: Any = object
    zero: Any
    one: Any
    exact = False
    #: Whether results are to be rounded, now or later, so that it matters how they are written.
    rounds = True
    #: Relative rounding error of one operation.
    epsilon: Any = 0
    #: A field that rounds keeps this many binary digits, and has this value of pi.
    bits: int
    pi: Any

    @property
    def overflows(self) -> bool:
        """Whether the numbers are, or stand for, machine floats, whose exponents are bounded."""
        return isinstance(self.zero, float)

    def __repr__(self) -> str:
        return f"<{self.name} field>"

    @abstractmethod
    def element(self, value: Any) -> Any:
        """Convert one of the user's numbers."""

    @abstractmethod
    def exp(self, values: Any) -> Array: ...

    @abstractmethod
    def log(self, values: Any) -> Array: ...

    @abstractmethod
    def sqrt(self, values: Any) -> Array: ...

    @abstractmethod
    def apply(self, name: str, values: Any) -> Array:
        """An elementary function by its usual name, such as ``sin``."""

    def decay(self, values: Any) -> Array:
        """``exp`` of numbers that are never positive, for which generated code has a faster way."""
        return self.exp(values)

    def array(self, values: Any) -> Array:
        """Convert an array of the user's numbers."""
        return elementwise(self.element, np.asarray(values, dtype=object))

    def restore(self, values: Any) -> Array:
        """The user's numbers for an array of elements."""
        return np.asarray(values, dtype=self.dtype)

    def result(self, values: Any) -> Any:
        """A scalar, vector, matrix or stack of them, in the form that users of this field expect."""
        restored = self.restore(values)
        if restored.ndim == 0:
            return restored[()]
        restored = restored.view()
        restored.flags.writeable = False
        return restored

    def zeros(self, shape: int | tuple[int, ...]) -> Array:
        return np.full(shape, self.zero, dtype=self.dtype)

    def ones(self, shape: int | tuple[int, ...]) -> Array:
        return np.full(shape, self.one, dtype=self.dtype)

    def eye(self, size: int) -> Array:
        identity = self.zeros((size, size))
        np.fill_diagonal(identity, self.one)
        return identity

    def matmul(self, left: Array, right: Array) -> Array:
        """``left @ right`` where the inner size may be zero, for which NumPy gives plain integers."""
        return left @ right if left.shape[-1] else left @ right + self.zero

    def less(self, left: Any, right: Any) -> Array:
        return np.less(left, right)

    def where(self, condition: Any, then: Any, otherwise: Any) -> Array:
        return np.where(condition, then, otherwise)

    def minimum(self, left: Any, right: Any) -> Array:
        """NaN in ``left`` is passed on."""
        return self.where(self.less(right, left), right, left)

    def maximum(self, left: Any, right: Any) -> Array:
        """NaN in ``left`` is passed on."""
        return self.where(self.less(left, right), right, left)

    def is_nan(self, values: Any) -> Array:
        return np.not_equal(values, values)

    def is_finite(self, values: Any) -> Array:
        return np.full(np.shape(values), True) if self.exact else np.less(abs(values), np.inf)

    def buffer(self, shape: int | tuple[int, ...], dtype: type = float) -> Array:
        """Zeros that a staged function may change in place, and index by run-time integers."""
        return self.zeros(shape) if dtype is float else np.zeros(shape, dtype)

    def range(self, *bounds: Any) -> Iterable[int]:
        """A ``range`` that a trace never unrolls."""
        return range(*bounds)

    def lanes(self, count: Any, width: int = 8) -> Iterable[int]:
        """A ``range`` whose passes are independent, so that machine code runs ``width`` of them at once."""
        return range(count)

    def reciprocal(self, values: Array) -> Array:
        """``1 / values``, and zero for zero."""
        nonzero = values != 0
        return np.where(nonzero, self.one, self.zero) / np.where(nonzero, values, self.one)

    def largest(self, values: Array) -> Any:
        """The largest absolute value."""
        return abs(values).max()

    def pivot(self, candidates: Array) -> int:
        """The index of the best entry to divide by."""
        return int(np.argmax(abs(candidates)))

    @abstractmethod
    def solve(self, matrix: Array, right: Array) -> Array:
        """Solve a square system. Raises ``LinAlgError`` if it is singular."""

    def iterate(self, name: str, count: int, state: State, body: Callable[..., tuple[State, Any]]) -> State:
        """Apply ``state, done = body(*state)`` until ``done``, at most ``count`` times."""
        for _ in range(count):
            state, done = body(*state)
            if np.all(done):
                break
        return state

    def label(self, values: Array, name: str) -> Array:
        """Name intermediate values, for generated code."""
        return values

    def sign(self, value: Any) -> int | None:
        """-1, 0 or 1; None where symbols leave it open."""
        return int(value > 0) - int(value < 0)

    def looks_negative(self, values: Array) -> Array:
        """True for exactly one of a nonzero value and its negative, even where symbols leave the sign open."""
        return values < 0

    def cancel(self, left: Any, right: Any) -> Array:
        """``left - right``, made exactly zero where only rounding error is left. This decides ranks."""
        difference = np.asarray(left - right, dtype=self.dtype)
        if not self.epsilon:
            return difference
        return np.where(abs(difference) < 16 * self.epsilon * abs(left), self.zero, difference)

    def split_root(self, radicand: Array) -> tuple[Array, Array]:
        """``(a, b)`` with ``a * sqrt(b) = sqrt(radicand)``: the root is taken where the field has roots."""
        return self.sqrt(radicand), self.ones(radicand.shape)

    def factor_covariance(self, columns: Array, weights: Array) -> tuple[Array, Array]:
        """A pair ``(C, W)`` with no more columns than rows and ``C W C' = columns weights columns'``."""
        return self.eye(len(columns)), self.matmul(self.matmul(columns, weights), columns.T)

    def group(self, keys: Array) -> Array:
        """One integer for each row of ``keys``, the same for rows that differ only by rounding."""
        if (keys == keys[:1]).all():
            return np.ones(len(keys), dtype=int)
        spread = np.cbrt(np.cbrt(keys.astype(float)))
        order = np.argsort((spread * (2 + np.cos(np.arange(keys.shape[1])))).sum(axis=1), kind="stable")
        ranked = keys[order]
        starts = np.ones(len(keys), dtype=int)
        starts[1:] = (self.cancel(ranked[1:], ranked[:-1]) != 0).any(axis=1)
        labels = np.empty(len(keys), dtype=int)
        labels[order] = starts.cumsum()
        return labels
