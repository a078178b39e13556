"""Durations as numbers."""

from datetime import timedelta
from typing import Any

import numpy as np

from symlmg.errors import InputError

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
