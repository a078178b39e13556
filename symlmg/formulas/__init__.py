"""Formulas in matrices of any size, which the usual calls return for ``MatrixSymbol``s of symbolic size."""
