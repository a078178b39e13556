"""Comparing formulas in matrices of any size."""

from typing import Any

import numpy as np
import sympy

from symlmg.errors import IllPosedError, InputError
from symlmg.formulas.arithmetic import rebuilder, symbols_of
from symlmg.formulas.declarations import Known, declared
from symlmg.formulas.matrix_scalars import MatrixDeterminant, MatrixTrace, written_out
from symlmg.inputs.types import Symbolic

from .equality import is_zero

TRIALS = 4


def _draw(symbol: Any, sizes: dict[Any, Any], rng: np.random.Generator) -> Any:
    if not symbol.is_Matrix:
        return (
            sympy.Integer(rng.integers(1, 1000))
            * (-1 if symbol.is_nonpositive else 1)
            / (1 if symbol.is_integer else 7)
        )
    value = sympy.ImmutableMatrix(rng.integers(-99, 100, [int(size.xreplace(sizes)) for size in symbol.shape])) / 50
    if declared(symbol) > Known.SYMMETRIC:
        return value * value.T + sympy.eye(value.rows) / 50
    return value + value.T if declared(symbol) else value


def same_formula(first: Symbolic, second: Symbolic) -> bool:
    """Whether the formulas ``first`` and ``second`` in matrices agree exactly, at rational points of sizes 1 to 4.

    Only a matrix that is declared symmetric or definite gets such values.

    >>> import sympy, symlmg as sl
    >>> A, S = sympy.MatrixSymbol("A", *[n := sympy.Symbol("n")] * 2), sl.symmetric("S", n)
    >>> sl.testing.same_formula(sympy.Trace(A * S), sympy.Trace(A.T * S)), sl.testing.same_formula(A * S, S * A)
    (True, False)
    """
    if not isinstance(first, sympy.Expr) or not isinstance(second, sympy.Expr):
        raise InputError("first and second must be SymPy expressions; call a function at a column, or use to_sympy.")
    if (first.is_Matrix and first.shape) != (second.is_Matrix and second.shape):
        return False
    gap = sympy.Tuple(first, second).replace(sympy.Trace, MatrixTrace).replace(sympy.Determinant, MatrixDeterminant)
    symbols, rng = sorted(symbols_of(gap), key=str), np.random.default_rng(0)
    dimensions = sorted(symbols_of(*(size for s in symbols if s.is_Matrix for size in s.shape)), key=str)
    compared = 0
    for trial in range(3 * TRIALS):
        sizes = {size: sympy.Integer(1 + (trial + i) % TRIALS) for i, size in enumerate(dimensions)}
        try:
            left, right = rebuilder({symbol: _draw(symbol, sizes, rng) for symbol in symbols} | sizes)(gap)
        except IllPosedError:  # At these sizes, a product that is inverted has too low a rank.
            continue
        if not is_zero(written_out(left) - written_out(right) if left.is_Matrix else left - right):
            return False
        if (compared := compared + 1) == TRIALS:
            return True
    raise IllPosedError("The formulas invert a matrix that is singular at most sizes; give the sizes values with subs.")
