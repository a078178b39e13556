"""Limits on controls: ``(lower, upper)``, which must not be mistaken for one ``(low, high)`` for each control."""

from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.libraries import is_instance

from .reading import read_floats, read_vector

PAIR = "give (lower, upper), each a number or a vector, and not a (low, high) for each control"


def read_limits(limits: Any, size: int) -> Array:
    """``(lower, upper)`` as a read-only (2, size) array. Each is a number, a vector or None; SciPy's Bounds work."""
    if limits is None:
        limits = None, None
    sides = (limits.lb, limits.ub) if is_instance(limits, "scipy.optimize", "Bounds") else limits
    if not isinstance(sides, list | tuple | np.ndarray) or not np.iterable(sides) or len(sides) != 2:
        raise InputError(f"limits is {limits!r}; {PAIR}.")
    bounds = np.array([_read_side(sides[0], "lower", -np.inf, size), _read_side(sides[1], "upper", np.inf, size)])
    if (bounds[0] > bounds[1]).any() or (bounds[0] == np.inf).any() or (bounds[1] == -np.inf).any():
        raise InputError(f"limits are crossed: {bounds[0]} is not below {bounds[1]}; {PAIR}.")
    if size == 2 and _may_be_ranges(limits, bounds):
        raise InputError(
            f"limits has two readings. As (lower, upper), the controls lie in {_ranges(bounds.T)}; as a (low, high) "
            f"for each control, in {_ranges(bounds)}. Say which with scipy.optimize.Bounds(lower, upper)."
        )
    bounds.flags.writeable = False
    return bounds


def _read_side(side: Any, name: str, default: float, size: int) -> Array:
    array = read_floats(default if side is None else side, f"The {name} of limits", allow="inf")
    if array.size not in (1, size) or array.size != max(array.shape, default=1):
        raise InputError(f"The {name} of limits has shape {array.shape}; give one number, or {size}.")
    return np.full(size, array.ravel())


def _may_be_ranges(limits: Any, bounds: Array) -> bool:
    """Whether the rows of a 2 x 2 make other ranges than its columns, and are at least as likely to be meant."""
    (first_low, first_high), (second_low, second_high) = bounds.tolist()
    if first_low >= first_high or second_low >= second_high or first_high == second_low:
        return False
    already_read = isinstance(limits, np.ndarray) and not limits.flags.writeable
    if already_read or is_instance(limits, "scipy.optimize", "Bounds"):
        return False
    rows_are_tuples = isinstance(limits[0], tuple)
    if isinstance(limits, list) and rows_are_tuples:
        return True
    if isinstance(limits, tuple) and not rows_are_tuples:
        return bool((bounds[0] == bounds[1]).any()) and first_high > second_low
    return first_high > second_low


def _ranges(rows: Array) -> str:
    return " and ".join(f"[{low:g}, {high:g}]" for low, high in rows)


def read_safe(safe: Any, limits: Array) -> Array:
    """The control for when there is no answer: by default the one nearest to zero."""
    if safe is None:
        return np.clip(0.0, *limits)
    safe = read_floats(safe, "safe")
    safe = read_vector(safe if safe.ndim else np.full(limits.shape[1], safe), "safe", limits.shape[1])
    if (safe != np.clip(safe, *limits)).any():
        raise InputError(f"safe is {safe}, outside the limits {limits[0]} to {limits[1]}; give a control within them.")
    return safe
