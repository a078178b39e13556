"""Symmetric Gauss-Seidel in Eisenstat's form, as compiled loops over sparse rows.

Scale ``I - discount P`` to ``diag(d) - L - U``, with ``d = 1`` except at absorbing states. The preconditioned matrix
``(I - L)^-1 (diag(d) - L - U) (I - U)^-1`` is then applied by one sweep each way, with no further product.

A triangle is stored as blocks of neighbouring columns. The rows of a grid come in runs, so there a block is eight
weights, taken in one vector instruction. Those are rounded to float32, which halves the traffic to memory, and the
caller removes the rounding by iterative refinement. Otherwise a block is one float64 weight.
"""

from functools import cache
from typing import Any

import numpy as np

from symlmg.fields import Array

#: For each row, the end of its blocks; for each block, its first column; and the blocks' weights.
Triangle = tuple[Array, Array, Array]
WIDE = 8

# Bound for each width by `_kernels`.
WIDTH: Any = None
dot: Any = None


def _pack(starts: Array, columns: Array, chances: Array, scales: Array, triangle: Triangle, upper: bool) -> None:
    """The upper triangle is stored last row first, so that both sweeps read memory forwards."""
    ends, firsts, weights = triangle
    size, count = len(scales), 0
    for row in range(size):
        i, first = size - 1 - row if upper else row, -WIDTH
        for at in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
            column = columns[at]
            if column > i if upper else column < i:
                if not first <= column < first + WIDTH:
                    first = firsts[count] = min(column, size - WIDTH)
                    count += 1
                weights[np.uint64((count - 1) * WIDTH + column - first)] += scales[i] * chances[at]
        ends[row + 1] = count


def _sweep(triangle: Triangle, values: Array, upper: bool) -> None:
    """Solve with ``I - triangle`` in place."""
    ends, firsts, weights = triangle
    for row in range(len(values)):
        i = len(values) - 1 - row if upper else row
        total = values[i]
        for block in range(ends[row], ends[row + 1]):
            total += dot(weights, block * WIDTH, values, firsts[block])
        values[i] = total


def _apply(
    lower: Triangle, upper: Triangle, scales: Array, inner: Array, ones: Array, total: float, vector: Array, out: Array
) -> None:
    for i in range(len(vector)):
        inner[i] = vector[i]
    _sweep(upper, inner, True)
    for i in range(len(vector)):
        out[i] = vector[i] - scales[i] * inner[i]
    _sweep(lower, out, False)
    for i in range(len(vector)):
        out[i] += inner[i] + total * ones[i]


@cache
def _kernels(width: int) -> list[Any]:
    from symlmg.codegen.numba_loops import Dot, compiled

    return [compiled(loop, WIDTH=width, dot=Dot(width)) for loop in (_pack, _sweep, _apply)]


def count_runs(chain: Any) -> int:
    """How many runs of consecutive columns the entries form."""
    return 1 + int(np.count_nonzero(np.diff(chain.indices) != 1))


class GaussSeidel:
    """With the number of ``runs``, the blocks are wide and rounded."""

    def __init__(self, chain: Any, discount: float, runs: int | None = None) -> None:
        size, diagonal = chain.shape[0], 1 - discount * chain.diagonal()
        absorbing = diagonal <= 0
        self.scale, self.twice_less_diagonal = np.where(absorbing, 1, diagonal), 1.0 + absorbing
        self.scratch = np.empty(size)
        width, dtype = (1, "float64") if runs is None else (WIDE, "float32")
        blocks = chain.nnz if runs is None else runs + size + chain.nnz // WIDE
        pack, self.sweep, self.product = _kernels(width)

        def triangle(upper: bool) -> Triangle:
            parts = np.zeros(size + 1, np.uint32), np.empty(blocks, np.uint32), np.zeros(blocks * width, dtype)
            pack(chain.indptr, chain.indices, chain.data, discount / self.scale, parts, upper)
            return parts

        self.lower, self.upper = triangle(upper=False), triangle(upper=True)

    def right_side(self, vector: Array) -> Array:
        result = vector / self.scale
        self.sweep(self.lower, result, False)
        return result

    def solution(self, vector: Array) -> Array:
        result = vector.copy()
        self.sweep(self.upper, result, True)
        return result

    def apply(self, ones: Array, vector: Array, out: Array) -> None:
        """The preconditioned matrix times ``vector``, plus ``ones`` times the vector's sum."""
        self.product(self.lower, self.upper, self.twice_less_diagonal, self.scratch, ones, vector.sum(), vector, out)
