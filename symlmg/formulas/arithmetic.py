"""Sums, products and inverses of SymPy's matrix expressions, in its own normal form.

SymPy's operators rework both operands to their leaves, and spread an inverse over factors. These look only at the top
of each operand, multiply nothing out, and invert only what they are asked to.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import sympy
from sympy import Identity, ImmutableMatrix, Inverse, MatAdd, MatMul, MatPow, MatrixSymbol, Transpose, ZeroMatrix

from symlmg.errors import IllPosedError

from .declarations import Known, SymmetricSymbol

Matrix: TypeAlias = sympy.MatrixExpr
ONE = sympy.S.One


def is_nil(matrix: Matrix) -> bool:
    return isinstance(matrix, ZeroMatrix) or (is_explicit(matrix) and all(entry == 0 for entry in matrix))


def is_explicit(matrix: Matrix) -> bool:
    return isinstance(matrix, sympy.MatrixBase)


def split(matrix: Matrix) -> tuple[Any, tuple[Matrix, ...]]:
    """The scalar factor, and the matrix factors."""
    if not isinstance(matrix, MatMul):
        return ONE, (matrix,)
    scalars = [arg for arg in matrix.args if not arg.is_Matrix]
    return sympy.Mul(*scalars), tuple(arg for arg in matrix.args if arg.is_Matrix)


def summands(matrix: Matrix) -> tuple[Matrix, ...]:
    return matrix.args if isinstance(matrix, MatAdd) else (matrix,)


def _as_power(matrix: Matrix) -> tuple[Matrix, Any]:
    return (matrix.base, matrix.exp) if isinstance(matrix, MatPow) else (matrix, ONE)


def power(base: Matrix, exponent: Any) -> Matrix:
    if exponent in (0, 1) or isinstance(base, Identity):
        return base if exponent == 1 else Identity(base.rows)
    if exponent == -1:
        return inverse(base)
    if is_explicit(base) and sympy.sympify(exponent).is_Integer:
        return (inverse(base) if exponent < 0 else base) ** abs(exponent)
    return MatPow(base, exponent)


def times(*factors: Any) -> Matrix:
    """The product of matrices and scalars."""
    scalar, matrices = ONE, list[Matrix]()
    for factor in map(sympy.sympify, factors):
        number, parts = split(factor) if factor.is_Matrix else (factor, ())
        scalar, matrices = scalar * number, [*matrices, *parts]
    rows, columns = matrices[0].rows, matrices[-1].cols
    if scalar == 0 or any(isinstance(matrix, ZeroMatrix) for matrix in matrices):
        return ZeroMatrix(rows, columns)
    kept: list[Matrix] = []
    for matrix in matrices:
        if kept and is_explicit(kept[-1]) and is_explicit(matrix):
            matrix = kept.pop() * matrix
        elif kept and (base := _as_power(matrix)[0]) == _as_power(kept[-1])[0]:
            matrix = power(base, _as_power(kept.pop())[1] + _as_power(matrix)[1])
        if not isinstance(matrix, Identity):
            kept.append(matrix)
    first, *rest = kept or [Identity(rows)]
    if not rest and is_explicit(first):
        return first * scalar
    if not rest and isinstance(first, MatAdd) and scalar.is_Rational:
        return first if scalar == 1 else plus(*(times(scalar, term) for term in first.args))
    scalars = [] if scalar == 1 else sympy.Mul.make_args(scalar)
    return MatMul(*scalars, first, *rest) if scalars or rest else first


def plus(*terms: Matrix) -> Matrix:
    scalars: dict[tuple[Matrix, ...], Any] = {}
    numbers = []
    for term in (part for whole in terms for part in summands(whole)):
        if is_explicit(term):
            numbers.append(term)
        elif not isinstance(term, ZeroMatrix):
            scalar, factors = split(term)
            scalars[factors] = scalars.get(factors, 0) + scalar
    if numbers:
        identities = [factors for factors in scalars if isinstance(factors[0], Identity)]
        numbers += [ImmutableMatrix.eye(numbers[0].rows) * scalars.pop(factors) for factors in identities]
    kept = [times(scalar, *factors) for factors, scalar in scalars.items() if scalar != 0]
    if numbers and not (is_nil(total := sum(numbers[1:], numbers[0])) and kept):
        kept.append(total)
    if len(kept) < 2:
        return kept[0] if kept else ZeroMatrix(*terms[0].shape)
    return MatAdd(*sorted(kept, key=sympy.default_sort_key))


def minus(first: Matrix, second: Matrix) -> Matrix:
    return plus(first, times(-1, second))


def _transposes(total: Matrix) -> int:
    return sum(isinstance(factor, Transpose) for term in summands(total) for factor in split(term)[1])


@lru_cache(maxsize=4096)
def transposed(matrix: Matrix) -> Matrix:
    """A sum stays in its bracket, as in ``(x - z)'``, unless it is plainer without."""
    if isinstance(matrix, MatAdd):
        mirrored = plus(*map(transposed, matrix.args))
        is_plainer = matrix.cols != 1 and _transposes(mirrored) < _transposes(matrix)
        return mirrored if mirrored == matrix or matrix.rows == 1 or is_plainer else Transpose(matrix)
    if isinstance(matrix, MatMul):
        scalar, factors = split(matrix)
        return times(scalar, *map(transposed, reversed(factors)))
    if isinstance(matrix, MatPow):
        return power(transposed(matrix.base), matrix.exp)
    return matrix.T


def inverse(matrix: Matrix) -> Matrix:
    scalar, factors = split(matrix)
    if scalar != 1:
        return times(1 / scalar, inverse(times(*factors)))
    if isinstance(matrix, MatPow):
        return power(matrix.base, -matrix.exp)
    if isinstance(matrix, Identity):
        return matrix
    try:
        if isinstance(matrix, ZeroMatrix) or is_explicit(matrix):
            return matrix.inv()
    except ValueError:
        raise IllPosedError(f"The formula inverts {matrix}, which is singular; make that matrix definite.") from None
    return Inverse(matrix)


def congruent(outer: Matrix, inner: Matrix) -> Matrix:
    """``outer inner outer'``."""
    return times(outer, inner, transposed(outer))


@lru_cache(maxsize=4096)
def known_of(matrix: Matrix) -> Known:
    """What follows from the form of a square matrix, and from the declarations of its symbols."""
    if isinstance(matrix, SymmetricSymbol):
        return matrix.known
    if isinstance(matrix, Identity | ZeroMatrix):
        return Known.DEFINITE if isinstance(matrix, Identity) else Known.SEMIDEFINITE
    if transposed(matrix) != matrix:
        return Known.NOTHING
    if is_explicit(matrix):
        signs = (matrix.is_positive_definite, matrix.is_positive_semidefinite) if not matrix.free_symbols else ()
        return Known(Known.SYMMETRIC + sum(sign is True for sign in signs))
    if isinstance(matrix, MatPow):
        return max(known_of(matrix.base), Known.SYMMETRIC)
    if isinstance(matrix, MatAdd):
        parts = list(map(known_of, matrix.args))
        return max(parts) if min(parts) >= Known.SEMIDEFINITE else Known.SYMMETRIC
    if not isinstance(matrix, MatMul):
        return Known.SYMMETRIC
    scalar, factors = split(matrix)
    middle = known_of(factors[len(factors) // 2]) if len(factors) % 2 else Known.SEMIDEFINITE
    real = scalar.xreplace({s: sympy.Dummy(real=True) for s in scalar.free_symbols if s.is_real is None})
    most = Known.SEMIDEFINITE if real.is_nonnegative else Known.SYMMETRIC
    return min(middle, Known.DEFINITE if real.is_positive and len(factors) == 1 else most)


def rebuilder(values: Mapping[Any, Any], leaf: Callable[[Any], Any] = lambda symbol: symbol) -> Callable[[Any], Any]:
    """A function that puts in ``values``, or else ``leaf`` of each matrix symbol, and visits shared parts once."""
    done = dict(values)

    def rebuilt(expr: Any) -> Any:
        if expr not in done:
            done[expr] = anew(expr)
        return done[expr]

    def anew(expr: Any) -> Any:
        if is_explicit(expr):
            return expr.applyfunc(rebuilt) if expr.free_symbols else expr
        args = list(map(rebuilt, expr.args))
        if isinstance(expr, MatrixSymbol):
            return leaf(expr.func(*args))
        for kind, make in ((MatAdd, plus), (MatMul, times), (MatPow, power), (Transpose, transposed)):
            if isinstance(expr, kind):
                return inverse(args[0]) if isinstance(expr, Inverse) else make(*args)
        if isinstance(expr, sympy.Eq):
            return sympy.Eq(*args, evaluate=False)
        return expr.func(*args) if args != list(expr.args) else expr

    return rebuilt


def is_assumed(symbol: Any) -> bool:
    return isinstance(symbol, SymmetricSymbol) and symbol.is_assumed


def plain(expr: Any) -> Any:
    """The same in the user's own symbols."""
    return rebuilder({}, lambda symbol: MatrixSymbol(*symbol.args) if is_assumed(symbol) else symbol)(expr)


def parts_of(*exprs: Any) -> dict[Any, int]:
    """Every distinct part, with the number of nodes that it has when written out."""
    counts: dict[Any, int] = {}

    def count(expr: Any) -> int:
        if expr not in counts:
            counts[expr] = 1 if isinstance(expr, MatrixSymbol) else 1 + sum(map(count, expr.args))
        return counts[expr]

    for expr in exprs:
        count(expr)
    return counts


def symbols_of(*exprs: Any) -> frozenset[Any]:
    """The free symbols, and those in the sizes, which SymPy leaves out."""
    found = {part for part in parts_of(*exprs) if isinstance(part, MatrixSymbol | sympy.Symbol)}
    return frozenset(found.union(*(size.free_symbols for part in found if part.is_Matrix for size in part.shape)))
