"""Durations as numbers, and the indices of steps."""

from datetime import timedelta
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array

from .reading import read_count, read_float, read_scalar

SECOND = np.timedelta64(1, "s")


def in_seconds(value: Any) -> Any:
    """A duration, or a sequence of them, in seconds. Anything else is returned as it is."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        return [in_seconds(item) for item in value]
    if isinstance(value, timedelta):
        # The durations of pandas hold nanoseconds, which NumPy would drop from them.
        return np.timedelta64(getattr(value, "asm8", value)) / SECOND
    if getattr(getattr(value, "dtype", None), "kind", None) == "m":
        if value.dtype in ("m8[M]", "m8[Y]"):
            raise InputError("Months and years have no fixed length in seconds; give dates, or plain numbers.")
        return np.asarray(value) / SECOND
    return value


def read_duration(dt: Any) -> Array:
    """The length of a time step: a positive number, or a symbol that may be one."""
    dt = read_scalar(dt, "dt")
    if not getattr(dt.item(), "free_symbols", None):
        read_float(dt, "dt", above=0)
    elif dt.item().is_positive is False:
        raise InputError(f"dt is {dt}; give a positive length of time.")
    return dt


def read_step(t: Any, steps: int | None) -> int:
    """A time index, which may be left out when nothing varies in time."""
    if steps is None:
        if t is not None and type(t) is not int:
            read_float(t, "t")
        return 0
    if t is None:
        raise InputError(f"t is missing, but this varies in time; give a step from 0 to {steps - 1}.")
    if (t := read_count(t, "t")) >= steps:
        raise InputError(f"t is {t}, past the horizon; give a step from 0 to {steps - 1}.")
    return t
