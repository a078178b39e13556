"""Symmetric Gauss-Seidel in Eisenstat's form, as compiled loops over sparse rows.

Scale ``I - discount P`` to ``diag(d) - L - U``, with ``d = 1`` except at absorbing states. The preconditioned matrix
``(I - L)^-1 (diag(d) - L - U) (I - U)^-1`` is then applied by one sweep each way, with no further product.

A triangle is stored as blocks of neighbouring columns. The rows of a grid come in runs, so there a block is eight
weights, taken in one vector instruction. Those are rounded to float32, which halves the traffic to memory, and the
caller removes the rounding by iterative refinement. Otherwise a block is one float64 weight.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from symlmg.codegen.kernel import Kernel
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.staging import staged

WIDE = 8


class Triangle(NamedTuple):
    """The upper one is stored last row first, so that both sweeps read memory forwards."""

    #: For each row, the end of its blocks.
    ends: Array
    #: For each block, its first column.
    firsts: Array
    #: (blocks, width)
    weights: Array


@staged
def _pack(field: Field, rows: tuple[Array, Array, Array], scales: Array, triangle: Triangle, upper: bool) -> None:
    starts, columns, chances = rows
    size, width, count = len(scales), triangle.weights.shape[1], 0
    for turn in range(size):
        row = size - 1 - turn if upper else turn
        first = -width
        for at in range(starts[row], starts[row + 1]):
            column = columns[at]
            if column > row if upper else column < row:
                if not first <= column < first + width:
                    first = min(column, size - width)
                    triangle.firsts[count] = first
                    count += 1
                triangle.weights[count - 1, column - first] += scales[row] * chances[at]
        triangle.ends[turn + 1] = count


@staged
def _sweep(field: Field, triangle: Triangle, values: Array, upper: bool) -> None:
    """Solve with ``I - triangle`` in place."""
    width = triangle.weights.shape[1]
    for turn in range(len(values)):
        row = len(values) - 1 - turn if upper else turn
        total = values[row]
        for block in range(triangle.ends[turn], triangle.ends[turn + 1]):
            first = triangle.firsts[block]
            total += triangle.weights[block] @ values[first : first + width]
        values[row] = total


@staged
def _apply(
    field: Field, triangles: tuple[Triangle, Triangle], scales: Array, vectors: tuple[Array, ...], total: float
) -> None:
    lower, upper = triangles
    vector, ones, inner, out = vectors
    for i in field.lanes(len(vector)):
        inner[i] = vector[i]
    _sweep(field, upper, inner, True)
    for i in field.lanes(len(vector)):
        out[i] = vector[i] - scales[i] * inner[i]
    _sweep(field, lower, out, False)
    for i in field.lanes(len(vector)):
        out[i] += inner[i] + total * ones[i]


_PACK = Kernel(_pack, lengths=["rows", "scales", "triangle"])
_SWEEP = Kernel(_sweep, lengths=["triangle", "values"])
_APPLY = Kernel(_apply, lengths=["triangles", "scales", "vectors"])


def count_runs(chain: sparse.csr_array) -> int:
    """How many runs of consecutive columns the entries form."""
    return 1 + int(np.count_nonzero(np.diff(chain.indices) != 1))


class GaussSeidel:
    """With the number of ``runs``, the blocks are wide and rounded."""

    def __init__(self, chain: sparse.csr_array, discount: float, runs: int | None = None) -> None:
        size, diagonal = chain.shape[0], 1 - discount * chain.diagonal()
        absorbing = diagonal <= 0
        self.scale = np.where(absorbing, 1, diagonal)
        self.twice_less_diagonal = 1.0 + absorbing
        self.scratch = np.empty(size)
        width, dtype = (1, "float64") if runs is None else (WIDE, "float32")
        blocks = chain.nnz if runs is None else runs + size + chain.nnz // WIDE

        def packed(upper: bool) -> Triangle:
            ends = np.zeros(size + 1, chain.indptr.dtype)
            firsts = np.empty(blocks, chain.indices.dtype)
            triangle = Triangle(ends, firsts, np.zeros((blocks, width), dtype))
            _PACK(FLOAT, (chain.indptr, chain.indices, chain.data), discount / self.scale, triangle, upper)
            return triangle

        self.lower, self.upper = packed(upper=False), packed(upper=True)

    def right_side(self, vector: Array) -> Array:
        result = vector / self.scale
        _SWEEP(FLOAT, self.lower, result, False)
        return result

    def solution(self, vector: Array) -> Array:
        result = vector.copy()
        _SWEEP(FLOAT, self.upper, result, True)
        return result

    def apply(self, ones: Array, vector: Array, out: Array) -> None:
        """The preconditioned matrix times ``vector``, plus ``ones`` times the vector's sum."""
        vectors = vector, ones, self.scratch, out
        _APPLY(FLOAT, (self.lower, self.upper), self.twice_less_diagonal, vectors, float(vector.sum()))
