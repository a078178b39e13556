"""What users' functions return for a batch of states, judged by its shape and never by its size alone."""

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
