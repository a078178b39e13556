"""Reading matrices: their shapes, symmetry and definiteness."""

from typing import Any

import numpy as np

from symlmg.errors import InputError, LimitError
from symlmg.fields.base import Array
from symlmg.fields.choice import Kind, choose_field, kind_of
from symlmg.fields.floats import FLOAT
from symlmg.fields.linalg import definiteness
from symlmg.libraries import is_instance

from .reading import read_array

MOST_ROWS = 5_000
#: Asymmetry or negative variance up to this share of a matrix's size is taken for rounding.
ROUNDING = 1e-6
#: Rounding spreads over a row. A negative variance that stands alone in its row, and is below this, was typed.
LONE_ROUNDING = -1e-12


def read_matrix(
    value: Any, name: str, rows: int | None = None, columns: int | None = None, *, varying: bool = False
) -> Array:
    """A matrix; with ``varying``, also a stack with one matrix for each step.

    A scalar is 1 x 1. A flat array is a column or a row, whichever fits.
    """
    sizes = () if is_instance(value, "sympy", "Indexed") else getattr(value, "shape", ())[-2:]
    if any(type(size) is int and size > MOST_ROWS and size not in (rows, columns) for size in sizes):
        raise LimitError(f"{name} has shape {value.shape}, past the limit of {MOST_ROWS:,} rows or columns.")
    array = read_array(value, name)
    given = array.shape
    if array.ndim < 2:
        array = array.reshape((-1, 1) if array.size == rows and columns in (None, 1) else (1, -1))
    fits = rows in (None, array.shape[-2]) and columns in (None, array.shape[-1])
    if not fits or array.ndim > 2 + varying or not array.size:
        wanted = f"({'any' if rows is None else rows}, {'any' if columns is None else columns})"
        raise InputError(
            f"{name} has shape {given}; give a matrix of shape {wanted}{', or one for each step' * varying}."
        )
    return array


def read_square(value: Any, name: str, size: int | None = None, *, varying: bool = False) -> Array:
    array = read_matrix(value, name, size, size, varying=varying)
    if array.shape[-1] != array.shape[-2]:
        raise InputError(f"{name} has shape {np.shape(value)}; give a square matrix (np.diag makes one).")
    return array


def read_symmetric(value: Any, name: str, size: int | None = None, *, varying: bool = False) -> Array:
    """A symmetric matrix. Asymmetry at the level of rounding is averaged out."""
    array = read_square(value, name, size, varying=varying)
    if (array == array.mT).all():
        return array
    field = choose_field(array, field="exact" if kind_of(array) == Kind.INTEGER else None)
    matrix = field.array(array)
    if field.exact:
        unequal = matrix != matrix.mT
        for index in map(tuple, np.argwhere(unequal)):
            unequal[index] = not _close(matrix[index], matrix.mT[index], field)
    else:
        unequal = abs(matrix - matrix.mT) > ROUNDING * _entry_scales(matrix.astype(float))
    if unequal.any():
        index = tuple(np.argwhere(unequal)[0].tolist())
        raise InputError(
            f"{name} is not symmetric: entry {list(index)} is {array[index]} but its mirror image is "
            f"{array.mT[index]}. Correct it, or pass the average of {name} and its transpose."
        )
    return read_array(field.restore((matrix + matrix.mT) / 2), name)


def _close(first: Any, second: Any, field: Any) -> bool:
    """Whether two exact entries agree up to the rounding of floats typed among symbols."""
    gap = field.to_sympy((first - second) / (first if first != 0 else second))
    return bool(gap.is_number and abs(gap) < 8 * FLOAT.epsilon)


def _entry_scales(matrix: Array) -> Array:
    """The size that each entry is measured against, so that units do not hide a mistake."""
    roots = np.sqrt(abs(np.diagonal(matrix, axis1=-2, axis2=-1)))
    floor = 1e-7 * abs(matrix).max(axis=(-2, -1), keepdims=True)
    return np.maximum(roots[..., None] * roots[..., None, :], abs(matrix)) + floor


def read_covariance(
    value: Any, name: str, size: int | None = None, *, varying: bool = False, definite: bool = False
) -> Array:
    """A symmetric matrix with no negative variance; with ``definite``, no zero variance either.

    One variance stands for all ``size`` directions, and a flat array for a diagonal matrix.
    """
    if size is not None and size > 1 and getattr(value, "ndim", 0) < 2:
        value = read_array(value, name)
        if value.shape in ((), (size,)):
            value = np.diag(np.broadcast_to(value, size))
    array = read_symmetric(value, name, size, varying=varying)
    if array.dtype == object and kind_of(array) != Kind.FLOAT:
        field = choose_field(array)
        sign = min(definiteness(matrix, field)[0] for matrix in field.array(array).reshape(-1, *array.shape[-2:]))
    else:
        sign = float_definiteness(FLOAT.array(array))
    if sign < 0:
        raise InputError(
            f"{name} is not a covariance: it has a direction of negative variance. "
            "Check its signs, and that no correlation exceeds one."
        )
    if sign == 0 and definite:
        raise InputError(f"{name} is singular; give every direction a positive variance.")
    return array


def float_definiteness(matrix: Array) -> int:
    """1, 0 or -1 as symmetric matrices are all definite, semidefinite up to rounding, or neither."""
    diagonal = np.diagonal(matrix, axis1=-2, axis2=-1)
    if np.count_nonzero(matrix) == np.count_nonzero(diagonal) and (least := diagonal.min()) >= 0:
        return int(least > 0)
    if ((diagonal < LONE_ROUNDING) & (np.count_nonzero(matrix, axis=-1) == 1)).any():
        return -1
    scale = np.sqrt(np.maximum(abs(diagonal), 1e-300))
    if diagonal.min() > 0:
        least = np.linalg.eigvalsh(matrix / scale[..., None] / scale[..., None, :]).min()
        if least > 4 * matrix.shape[-1] * FLOAT.epsilon:
            return 1
    scale = np.sqrt(np.maximum(np.diagonal(_entry_scales(matrix), axis1=-2, axis2=-1), 1e-300))
    return 0 if np.linalg.eigvalsh(matrix / scale[..., None] / scale[..., None, :]).min() > -ROUNDING else -1


def covariance_conditions(*matrices: Array | None) -> tuple[Any, ...]:
    """The inequalities on symbols under which these matrices are covariances."""
    found: list[Any] = []
    for array in matrices:
        if array is not None and kind_of(array) == Kind.SYMBOLIC:
            field = choose_field(array)
            for matrix in field.array(array).reshape(-1, *array.shape[-2:]):
                found += [field.result(pivot) >= 0 for pivot in definiteness(matrix, field)[1]]
    return tuple(condition for condition in dict.fromkeys(found) if condition.free_symbols)
