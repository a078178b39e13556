"""Readings and controls, matched to a system's sensors and steps."""

from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

from symlmg.errors import InputError, LimitError
from symlmg.fields import Array, Field
from symlmg.fields.choice import require_numbers
from symlmg.inputs.reading import read_array, read_float, read_floats, read_vector
from symlmg.models.criteria import MOST_STEPS
from symlmg.models.linear import LinearSystem, read_linear

SECOND = np.timedelta64(1, "s")


class Stacks(NamedTuple):
    """Each has a leading axis of length one, or one entry for each step."""

    A: Array
    W: Array
    shift: Array
    C: Array
    V: Array

    @classmethod
    def constant(cls, A: Array, W: Array, shift: Array, C: Array, V: Array) -> "Stacks":
        return cls(*[part[None].copy() for part in (A, W, shift, C, V)])

    def since(self, t: int) -> "Stacks":
        return Stacks(*(stack[min(t, len(stack) - 1) :] for stack in self))


def read_observed(system: Any) -> LinearSystem:
    system = read_linear(system)
    if system.C is None:
        raise InputError("system has no C; give LinearSystem(..., C=..., sensor_noise=...).")
    if not system.is_gaussian:
        raise InputError("A Kalman filter needs one additive Gaussian noise; give system a covariance as its noise.")
    return system


def read_series(value: Any, name: str, width: int, *, allow: str = "") -> Array:
    """One row for each step. With one column a flat array will do."""
    array = read_array(value, name, allow=allow, copy=False)
    if array.ndim == 2 and array.shape[1] == width:
        return array
    if array.ndim < 2 and (width == 1 or array.size in (0, width)):
        return array.reshape(-1, width)
    raise InputError(f"{name} has shape {array.shape}; give one row of {width} numbers for each step.")


def given(y: Array) -> Array:
    """What decides the field: NaN marks a gap, and does not make the work inexact."""
    return y if y.dtype != object else y[y == y]


def split_missing(y: Array, field: Field) -> tuple[Array, Array]:
    """Readings with zero for NaN, and a mask of those that are there."""
    present = np.asarray(y == y)
    return np.array(field.array(np.where(present, y, 0)), order="C"), np.ascontiguousarray(present)


def model_stacks(system: LinearSystem, steps: int, controls: Array | None, field: Field) -> Stacks:
    """Dynamics lead from each reading to the next, so their last step may be left out."""
    n, p = system.dim, system.C.shape[-2]
    for name, length in (system.lengths | ({} if controls is None else {"controls": len(controls)})).items():
        if length not in (steps - 1, steps):
            raise InputError(f"{name} has {length} time steps for {steps} readings; give {steps - 1} or {steps}.")
    V = field.zeros((p, p)) if system.sensor_noise is None else system.sensor_noise
    for name, matrix in (("C", system.C), ("sensor_noise", V)):
        if matrix.ndim == 3 and len(matrix) != steps:
            raise InputError(f"{name} has {len(matrix)} time steps; give one for each of the {steps} readings.")
    A, B, shift = system.matrices(field)
    used = slice(max(steps - 1, 1))
    A = A.reshape(-1, n, n)
    W = system.noise_moments(field)[1].reshape(-1, n, n)
    B = B[None] if B.ndim == 2 else B
    shift = shift.reshape(-1, n)
    if controls is not None and len(controls):
        shift = shift[used] + (B[used] @ field.array(controls[used])[..., None])[..., 0]
    stacks = A, W, shift, field.array(system.C).reshape(-1, p, n), field.array(V).reshape(-1, p, p)
    return Stacks(*(np.array(stack, order="C") for stack in stacks))


def read_controls(controls: Any, system: LinearSystem) -> Array | None:
    if controls is not None and not system.control_dim:
        raise InputError("controls is given, but system has no B.")
    return None if controls is None else read_series(controls, "controls", system.control_dim)


def resampled(times: Any, values: Any, dt: Any) -> Array:
    """Time-stamped readings as one row for every ``dt`` from the first time on, with NaN where there is none.

    Rows may come in any order, and times may jitter by up to a quarter of a step. A ``dt`` that the times
    steadily run away from is refused. With dates or durations, ``dt`` is a duration or a number of seconds.

    >>> import symlmg as sl
    >>> sl.resampled([0.3, 0.0, 0.1], [7, 5, 6], 0.1)
    array([ 5.,  6., nan,  7.])
    """
    if getattr(getattr(times, "dtype", None), "kind", "") in ("M", "m") and len(times):
        times = (times - times.min()) / SECOND
        dt = dt / SECOND if isinstance(dt, timedelta | np.timedelta64) else dt
    times, dt = read_vector(times, "times"), read_float(dt, "dt", above=0)
    values = read_floats(values, "values", allow="nan")
    if values.shape[:1] != times.shape or not len(times):
        raise InputError(f"values has shape {values.shape}; give one row for each of the {len(times)} times.")
    if np.isnan(values).all():
        raise InputError("values holds no readings, only NaN; check the column, or leave this trial out.")
    require_numbers("times", times)
    # Whole numbers, such as nanoseconds since 1970, are subtracted before they are rounded.
    with np.errstate(over="ignore"):
        steps = (times - times.min()).astype(float) / dt
    if not 0 <= steps.min() <= steps.max() <= MOST_STEPS:
        raise LimitError(f"times span more than the limit of {MOST_STEPS:,} steps of dt = {dt}; use a larger dt.")
    rows = np.rint(steps).astype(int)
    if abs(steps - rows).max() > 0.25:
        raise InputError(
            f"times holds {times[abs(steps - rows).argmax()]}, which is no multiple of dt = {dt} from the first; "
            "correct dt."
        )
    _require_no_drift(steps, rows, dt)
    if (counts := np.bincount(rows)).max() > 1:
        first, second = times[rows == counts.argmax()][:2]
        if first != second:
            raise InputError(
                f"times holds {first} and {second}, which fall on one step of dt = {dt}; use a smaller dt."
            )
        raise InputError(f"times holds {first} more than once; resample each trial separately.")
    result = np.full((len(counts), *values.shape[1:]), np.nan)
    result[rows] = values
    return result


def _require_no_drift(steps: Array, rows: Array, dt: float) -> None:
    """A short recording stays within the allowed jitter even if ``dt`` is wrong by several percent."""
    if len(rows) > 2 and rows.max():
        last = rows.argmax()
        ratio = steps[last] / rows[last]
        if abs(ratio - 1) > 0.005 and abs(steps - ratio * rows).max() < abs(steps[last] - rows[last]) / 100:
            raise InputError(f"times are multiples of {ratio * dt:.6g}, but dt is {dt}; correct dt.")
