"""Tracing SymPy's matrix expressions. Products and inverses are computed in turn, and never multiplied out."""

from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy
from sympy.matrices.expressions.matexpr import MatrixElement

from symlmg.errors import InputError
from symlmg.fields import Array, symbols_in
from symlmg.fields.linalg import back_substitute
from symlmg.fields.trace import TRACE, call, detached, less, negate

if TYPE_CHECKING:
    from .from_sympy import Tracer


def _eliminated(rows: Array) -> Any:
    """Eliminate in place, on rows scaled to one size, and return the determinant. Pivots are chosen at run time."""
    n = len(rows)
    product: Any = TRACE.one
    for row in rows:
        size = detached(TRACE.largest(row[:n]))
        row /= size
        product = product * size
    for k in range(n):
        for i in range(k + 1, n):
            better = less(call("fabs", rows[k, k]), call("fabs", rows[i, k]))
            rows[[k, i]] = TRACE.where(better, rows[[i, k]], rows[[k, i]])
            product = TRACE.where(better, -product, product)[()]
        product = product * rows[k, k]
        rows[k, k + 1 :] /= rows[k, k]
        rows[k + 1 :, k + 1 :] -= np.outer(rows[k + 1 :, k], rows[k, k + 1 :])
    return product


def inverse(matrix: Array) -> Array:
    _eliminated(rows := np.hstack([matrix, TRACE.eye(n := len(matrix))]))
    return back_substitute(rows[:, :n], rows[:, n:])


def determinant(matrix: Array) -> Any:
    """A zero pivot makes what follows it NaN, and the determinant zero."""
    try:
        product = _eliminated(matrix.copy())
    except ZeroDivisionError:
        return TRACE.zero
    is_finite = less(sum(call("fabs", entry) for entry in matrix.flat), np.inf)
    return TRACE.where(is_finite & negate(less(-1, call("fabs", product))), 0.0, product)[()]


def reads_computed(expr: Any) -> bool:
    """Whether this is a fixed entry of a matrix that is not just a symbol."""
    return isinstance(expr, MatrixElement) and not expr.parent.is_symbol and expr.i.is_Integer and expr.j.is_Integer


def fixed_shape(matrix: Any) -> tuple[int, ...]:
    if symbols_in(matrix.shape):
        raise InputError(
            f"The matrix {matrix} has the shape {matrix.shape}; code needs whole numbers for sizes, so use subs."
        )
    return tuple(map(int, matrix.shape))


def _power(tracer: "Tracer", expr: Any) -> Array:
    if not expr.exp.is_Integer:
        raise InputError(f"{tracer.name} contains a matrix to the power {expr.exp}; only whole powers become code.")
    base = tracer.matrix(expr.base)
    try:
        return np.linalg.matrix_power(inverse(base) if expr.exp < 0 else base, abs(int(expr.exp)))
    except ZeroDivisionError:
        raise InputError(f"{tracer.name} contains the inverse of a singular matrix; correct that matrix.") from None


class TraceableMatrix(sympy.MatrixExpr):
    """A matrix function of the library's own, which says how it is traced."""

    def traced(self, *arguments: Any) -> Array:
        raise NotImplementedError


def traced_matrix(tracer: "Tracer", expr: Any) -> Array:
    shape = fixed_shape(expr)
    if isinstance(expr, TraceableMatrix):
        return expr.traced(*(tracer.matrix(arg) if arg.is_Matrix else tracer.number(arg) for arg in expr.args))
    if isinstance(expr, sympy.MatPow):
        return _power(tracer, expr)
    if isinstance(expr, sympy.MatMul):
        scalar, factors = expr.as_coeff_matrices()
        return reduce(np.matmul, map(tracer.matrix, factors)) * tracer.number(scalar)
    # SymPy knows the entries of all else, once each product and power within it is a matrix of plain symbols.
    stand_ins, walk = {}, sympy.preorder_traversal(expr)
    for part in walk:
        if isinstance(part, sympy.MatMul | sympy.MatPow | TraceableMatrix):
            stand_ins[part] = sympy.ImmutableMatrix(*fixed_shape(part), lambda *_: sympy.Dummy())
            tracer.known.update(zip(stand_ins[part], tracer.matrix(part).flat))
        if part in stand_ins or isinstance(part, sympy.Lambda):
            walk.skip()
    return tracer.array(expr.xreplace(stand_ins).as_explicit().tolist()).reshape(shape)
