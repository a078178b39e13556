"""Symmetric Gauss-Seidel in Eisenstat's form, as compiled loops over sparse rows.

Scale ``I - discount P`` to ``diag(d) - L - U``, with ``d = 1`` except at absorbing states. The preconditioned matrix
``(I - L)^-1 (diag(d) - L - U) (I - U)^-1`` is then applied by one sweep each way, with no further product.
"""

from functools import cache
from typing import Any

import numpy as np

from ..fields import Array

Triangle = tuple[Array, Array, Array]


def _split(
    starts: Array, columns: Array, chances: Array, discount: float, lower: Triangle, upper: Triangle, diagonal: Array
) -> None:
    """``upper`` is stored last row first, so that both sweeps read memory forwards."""
    size, filled = len(diagonal), 0
    for i in range(size):
        diagonal[i] = 1.0
        first = filled
        for at in range(starts[i], starts[i + 1]):
            if columns[at] == i:
                diagonal[i] -= discount * chances[at]
            elif columns[at] < i:
                lower[1][filled], lower[2][filled] = columns[at], chances[at]
                filled += 1
        lower[0][i + 1] = filled
        for at in range(first, filled):
            lower[2][at] *= discount / max(diagonal[i], 1e-300)
    filled = 0
    for row in range(size):
        i = size - 1 - row
        scale = discount / max(diagonal[i], 1e-300)
        for at in range(starts[i + 1] - 1, starts[i] - 1, -1):
            if columns[at] > i:
                upper[1][filled], upper[2][filled] = columns[at], scale * chances[at]
                filled += 1
        upper[0][row + 1] = filled


def _sweep(triangle: Triangle, values: Array, backwards: bool) -> None:
    """Solve with ``I - triangle`` in place. Two running sums halve the wait for each addition."""
    starts, columns, weights = triangle
    one, two = np.uint64(1), np.uint64(2)
    for row in range(len(values)):
        i = len(values) - 1 - row if backwards else row
        at, end, even, odd = starts[row], starts[row + 1], values[i], 0.0
        while at + one < end:
            even += weights[at] * values[columns[at]]
            odd += weights[at + one] * values[columns[at + one]]
            at += two
        if at < end:
            even += weights[at] * values[columns[at]]
        values[i] = even + odd


def _apply(lower: Triangle, upper: Triangle, scales: Array, vector: Array, ones: Array, inner: Array) -> Array:
    result, total = np.empty(len(vector)), 0.0
    for i in range(len(vector)):
        inner[i] = vector[i]
        total += vector[i]
    _sweep(upper, inner, True)
    for i in range(len(vector)):
        result[i] = vector[i] - scales[i] * inner[i]
    _sweep(lower, result, False)
    for i in range(len(vector)):
        result[i] += inner[i] + total * ones[i]
    return result


@cache
def _kernels() -> tuple[Any, Any, Any]:
    from ..codegen.numba_loops import compiled

    return compiled(_split), compiled(_sweep), compiled(_apply)


class GaussSeidel:
    def __init__(self, chain: Any, discount: float) -> None:
        split, self.sweep, self.product = _kernels()
        size = chain.shape[0]
        self.lower, self.upper = (
            (np.zeros(size + 1, np.uint64), np.empty(chain.nnz, np.uint32), np.empty(chain.nnz)) for _ in "LU"
        )
        diagonal, self.scratch = np.empty((2, size))
        split(chain.indptr, chain.indices, chain.data, discount, self.lower, self.upper, diagonal)
        absorbing = diagonal <= 0
        self.scale, self.twice_less_diagonal = np.where(absorbing, 1, diagonal), 1.0 + absorbing

    def right_side(self, vector: Array) -> Array:
        result = vector / self.scale
        self.sweep(self.lower, result, False)
        return result

    def solution(self, vector: Array) -> Array:
        result = vector.copy()
        self.sweep(self.upper, result, True)
        return result

    def apply(self, vector: Array, ones: Array) -> Array:
        """The preconditioned matrix times ``vector``, plus ``ones`` times the vector's sum."""
        return self.product(self.lower, self.upper, self.twice_less_diagonal, vector, ones, self.scratch)
