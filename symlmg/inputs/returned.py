"""What users' functions return for a batch of states, judged by its shape and never by its size alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array

from .reading import read_floats


def read_batch(returned: Any, source: str, count: int, width: int) -> Array:
    """A read-only (count, width) array of floats, from a row for each state or from one row or number for all."""
    if type(returned) is not np.ndarray or returned.dtype != np.float64:
        returned = read_floats(returned, f"What {source} returned", allow="nan inf")
    long_axes = tuple(size for size in returned.shape if size != 1)
    if long_axes == tuple(size for size in (count, width) if size != 1):
        return np.broadcast_to(returned.reshape(count, width), (count, width))
    if not long_axes or (long_axes == (width,) and returned.shape != (count, 1)):
        return np.broadcast_to(returned.ravel(), (count, width))
    hint = " It looks transposed: the states come first." if long_axes == (width, count) else ""
    raise InputError(f"{source} returned shape {returned.shape} for {count} states; return ({count}, {width}).{hint}")


def checked_call(function: Callable[..., Any], source: str, x: Array, *others: Any) -> Any:
    """``function(x, *others)``, unless it was written for one state.

    On a square batch, ``K @ x`` and ``x[0]`` give the right shape and mix the states up. A function that does either
    there is tried again with one more state, where only a function of batches still works.
    """
    if x.ndim != 2 or not 1 < len(x) == x.shape[1]:
        return function(x, *others)
    doubts: list[bool] = []
    returned = function(_watched(x, doubts), *others)
    if doubts and not _takes_one_more(function, x, others):
        raise InputError(
            f"{source} is given {len(x)} states of {len(x)} numbers each, one in each row, but seems to read them as "
            "one state. Write x @ K.T in place of K @ x, and x[..., 0] in place of x[0]."
        )
    return np.asarray(returned) if isinstance(returned, np.ndarray) and not np.ma.is_masked(returned) else returned


def _watched(x: Array, doubts: list[bool]) -> Array:
    """A view that notes each use of its first axis as if that held coordinates."""

    class Watched(np.ndarray):
        __array_priority__ = 1

        def __getitem__(self, index: Any) -> Any:
            if self.shape == x.shape and not isinstance(index, tuple):
                doubts.append(True)
            return np.asarray(self)[index]

        def __rmatmul__(self, matrix: Any) -> Any:
            doubts.append(True)
            return matrix @ np.asarray(self)

        def __array_finalize__(self, parent: Any) -> None:
            if self.base is None:  # As in the result of ``dot``, which this priority makes a Watched.
                doubts.append(True)

    return x.view(Watched)


def _takes_one_more(function: Callable[..., Any], x: Array, others: tuple[Any, ...]) -> bool:
    longer = [np.vstack([part, part[:1]]) if isinstance(part, np.ndarray) else part for part in (x, *others)]
    try:
        return len(x) + 1 in np.shape(function(*longer))[:1]
    except (ValueError, IndexError, TypeError):
        return False
