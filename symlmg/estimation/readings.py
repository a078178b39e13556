"""Readings and controls, matched to a system's sensors and steps."""

from typing import Any, NamedTuple

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array, Field
from symlmg.inputs.reading import read_array
from symlmg.models.linear import LinearSystem, read_linear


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
