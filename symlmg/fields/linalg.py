"""Elimination over any field."""

from typing import Any

import numpy as np

from .base import Array, Field
from .tracing import dense


def eliminate(matrix: Array, carried: Array) -> tuple[Array, Array, Array]:
    """Write a symmetric ``matrix`` as ``U diag(d) U'`` with ``U`` unit lower triangular, with no pivoting.

    Returns ``d``, ``U'`` and ``U^-1 carried``. Leading axes are batched. No pivot may be zero.
    """
    if dense.is_large(matrix, carried):
        return dense.eliminate(matrix, carried)
    size = matrix.shape[-1]
    work = np.concatenate([matrix, carried], axis=-1)
    pivots = np.empty(matrix.shape[:-1], dtype=work.dtype)
    for i in range(size):
        pivots[..., i] = work[..., i, i]
        multipliers = work[..., i, i + 1 : size] * (1 / work[..., i, i : i + 1])
        work[..., i + 1 :, i + 1 :] -= multipliers[..., None] * work[..., i : i + 1, i + 1 :]
        work[..., i, i + 1 : size] = multipliers
        work[..., i + 1 :, i] = work[..., i + 1 :, i] * 0
        work[..., i, i] = work[..., i, i] * 0 + 1
    return pivots, work[..., :size], work[..., size:]


def back_substitute(upper: Array, right: Array) -> Array:
    """Solve ``upper x = right`` for a unit upper triangular matrix."""
    if dense.is_large(upper, right):
        return dense.back_substitute(upper, right)
    solution = right.copy()
    for i in reversed(range(1, upper.shape[-1])):
        solution[..., :i, :] -= upper[..., :i, i : i + 1] * solution[..., i : i + 1, :]
    return solution


def solve_pivoted(matrix: Array, right: Array, field: Field) -> Array:
    """Gaussian elimination with row exchanges. A trace cannot look at its numbers, so it makes none."""
    size = len(matrix)
    work = np.concatenate([matrix, right.reshape(size, -1)], axis=1)
    for i in range(size):
        pivot = i + field.pivot(work[i:, i])
        if (field.cancel(work[pivot, i], field.zero) if field.exact else work[pivot, i]) == 0:
            raise np.linalg.LinAlgError("singular matrix")
        work[[i, pivot]] = work[[pivot, i]]
        work[i, i:] = work[i, i:] * (1 / work[i, i : i + 1])
        below = i + 1 + np.flatnonzero(work[i + 1 :, i] != 0)
        work[below, i:] -= work[below, i : i + 1] * work[i, i:]
    return back_substitute(work[:, :size], work[:, size:]).reshape(right.shape)


def independent_columns(matrix: Array, field: Field) -> list[int]:
    """A largest set of columns that are independent beyond rounding. Give rows and columns similar sizes."""
    work, chosen = matrix.copy(), []
    floor = 0 if field.exact or not work.size else 64 * max(work.shape) * field.epsilon * field.largest(work)
    for _ in range(min(work.shape)):
        i, j = np.unravel_index(field.pivot(work.ravel()), work.shape)
        if field.sign(work[i, j]) == 0 or (floor and abs(work[i, j]) <= floor):
            break
        chosen.append(int(j))
        work = work - np.outer(work[:, j], work[i] / work[i, j : j + 1])
        work[i], work[:, j] = field.zero, field.zero
    return sorted(chosen)


def definiteness(matrix: Array, field: Field) -> tuple[int, list[Any]]:
    """1, 0 or -1 for a definite, semidefinite or other symmetric matrix, and the pivots of unknown sign.

    Pivots of unknown sign count as positive.
    """
    work, result = matrix.copy(), 1
    unknown: list[Any] = []
    for i in range(len(work)):
        sign, row = field.sign(work[i, i]), work[i, i + 1 :]
        if sign == -1 or (sign == 0 and any(field.sign(entry) != 0 for entry in row)):
            return -1, unknown
        if sign == 0:
            result = 0
            continue
        if sign is None:
            unknown.append(work[i, i])
        work[i + 1 :, i + 1 :] = field.cancel(work[i + 1 :, i + 1 :], np.outer(row, row / work[i, i : i + 1]))
    return result, unknown


def symmetrised(matrix: Array) -> Array:
    """The upper triangle, mirrored. A trace then computes each pair of entries once."""
    if dense.is_large_buffer(matrix):
        return dense.symmetrised(matrix)
    index = np.arange(matrix.shape[-1])
    return np.where(index[:, None] <= index, matrix, matrix.mT)
