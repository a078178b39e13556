"""Readings and controls, matched to a system's sensors and steps."""

from typing import Any, NamedTuple

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array, Field
from symlmg.inputs.reading import read_array, read_vector
from symlmg.models.linear import LinearSystem, read_linear


class Stacks(NamedTuple):
    """Each has a leading axis of length one, or one entry for each step. The next axis of ``shift`` is for series."""

    A: Array
    W: Array
    shift: Array
    C: Array
    V: Array

    @classmethod
    def constant(cls, A: Array, W: Array, shift: Array, C: Array, V: Array) -> "Stacks":
        return cls(*[part[None].copy() for part in (A, W, shift[None], C, V)])


def read_observed(given: Any, *, correlated: bool = False) -> LinearSystem:
    """A system with sensors and Gaussian noises, which may be ``correlated`` only where that is honoured."""
    system = read_linear(given)
    if system.C is None:
        if system is not given and np.any(getattr(given, "D", True)):
            raise InputError("system has a feedthrough D; subtract D u from the readings, and set D to zero.")
        raise InputError("system has no C; give LinearSystem(..., C=..., sensor_noise=...).")
    if not system.is_gaussian:
        raise InputError("A Kalman filter needs one additive Gaussian noise; give system a covariance as its noise.")
    if not correlated:
        system.require_independent_noises()
    return system


def read_series(value: Any, name: str, width: int, *, batch: bool = False) -> Array:
    """One row for each step, and in a ``batch`` for each series. With one column a flat array will do."""
    array = read_array(value, name, allow="nan")
    if 2 <= array.ndim <= 2 + batch and array.shape[-1] == width and 0 not in array.shape[1:]:
        return array
    if array.ndim < 2 and (width == 1 or array.size in (0, width)):
        return array.reshape(-1, width)
    more = f", or the shape (steps, series, {width}) for a batch" * batch
    raise InputError(f"{name} has shape {array.shape}; give one row of {width} numbers for each step{more}.")


def read_means(mean: Any, n: int, series: int | None) -> Array:
    """One row for all series, or one for each."""
    array = read_array(mean, "mean")
    if series is not None and array.ndim == 2 and array.shape == (series, n):
        return array
    return read_vector(array, "mean", n)[None]


def read_controls(controls: Any, system: LinearSystem, steps: int, series: int | None) -> Array | None:
    """The controls between ``steps`` readings, as ``(steps - 1, 1 or series, m)``. A last row is never used."""
    if controls is None:
        return None
    if not system.control_dim:
        raise InputError("controls is given, but system has no B.")
    array = read_series(controls, "controls", system.control_dim, batch=series is not None)
    require_steps("controls", len(array), steps)
    if array.ndim == 3 and array.shape[1] not in (1, series):
        raise InputError(f"controls has {array.shape[1]} series and y has {series}; give one for each, or one for all.")
    used = read_array(array[: max(steps - 1, 0)], "controls")
    return used if used.ndim == 3 else used[:, None]


def given(y: Array) -> Array:
    """What decides the field: NaN marks a gap, and does not make the work inexact."""
    return y if y.dtype != object else y[y == y]


def require_steps(name: str, length: int, steps: int) -> None:
    if length not in (steps - 1, steps):
        remedy = f"give {steps - 1} or {steps}" if steps else "check that y was read"
        raise InputError(f"{name} has {length} time steps for {steps} readings; {remedy}.")


def misaligned(steps: int) -> InputError:
    """For lengths such as those of ``times.diff().fillna(0)``."""
    return InputError(
        f"system has {steps} steps, the first of length zero, as if each led up to its reading; but step t follows "
        f"reading t. Give the {steps - 1} lengths between the readings, as time_steps(times) does."
    )


def _stands_still(system: LinearSystem, step: int) -> bool:
    """Whether a step is one of no time."""
    others = [getattr(system, name)[step] for name in system.lengths.keys() & {"B", "noise", "drift"}]
    return bool(others) and (system.A[step] == np.eye(system.dim, dtype=int)).all() and not any(map(np.any, others))


def require_lengths(system: LinearSystem, steps: int) -> None:
    """Dynamics lead from each reading to the next, so their last step may be left out."""
    for name, length in system.lengths.items():
        require_steps(name, length, steps)
    if system.lengths.get("A") == steps and _stands_still(system, 0) and not _stands_still(system, -1):
        raise misaligned(steps)
    for name, matrix in (("C", system.C), ("sensor_noise", system.sensor_noise)):
        if np.ndim(matrix) == 3 and len(matrix) != steps:
            raise InputError(f"{name} has {len(matrix)} time steps; give one for each of the {steps} readings.")


def model_stacks(system: LinearSystem, steps: int, controls: Array | None, field: Field) -> Stacks:
    require_lengths(system, steps)
    p, n = system.C.shape[-2:]
    A, B, drift = system.matrices(field)
    W = system.noise_moments(field)[1]
    V = field.zeros((p, p)) if system.sensor_noise is None else field.array(system.sensor_noise)
    shift = drift.reshape(-1, 1, n)
    if controls is not None and len(controls):
        shift = shift[: steps - 1] + field.array(controls) @ (B[: steps - 1] if B.ndim == 3 else B).mT
    C = np.array(field.array(system.C).reshape(-1, p, n), order="C")
    return Stacks(A.reshape(-1, n, n), W.reshape(-1, n, n), shift, C, V.reshape(-1, p, p))
