"""Reading a SymPy expression in a column of symbolic size as Gaussians times polynomials."""

from dataclasses import replace
from functools import reduce
from operator import mul
from typing import Any

import sympy
from sympy import Identity, MatrixSymbol, ZeroMatrix
from sympy.matrices.expressions.matexpr import MatrixElement

from symlmg.errors import InputError

from .arithmetic import Matrix, inverse, is_assumed, is_nil, minus, plain, rebuilder, split, summands, times, transposed
from .declarations import Known
from .matrix_function import MatrixGaussPoly
from .matrix_scalars import MatrixTrace, inner
from .matrix_terms import Bilinear, Bump, MatrixTerm, State, merged, quadratic_parts, state, varies
from .operands import read_weight
from .requirements import together


def from_matrices(expr: Any, variables: Any) -> MatrixGaussPoly:
    column = variables[0] if isinstance(variables, list | tuple) and len(variables) == 1 else variables
    if not isinstance(column, MatrixSymbol) or column.cols != 1:
        raise InputError(f"variables is {variables}; with matrices of any size, give one MatrixSymbol of shape (n, 1).")
    try:
        expr = sympy.sympify(expr, strict=True)
    except sympy.SympifyError:
        raise InputError(f"expr is {expr!r}; give a SymPy expression.") from None
    expr = expr.replace(lambda part: isinstance(part, sympy.Sum), _as_product)
    return _function(expr.xreplace({column: state(column.rows)}), column.rows)


def _as_product(total: sympy.Sum) -> Any:
    """SymPy writes ``(x.T * Q * x)[0, 0]`` as a sum over entries."""
    if isinstance(total.function, sympy.Add):
        return sympy.Add(*(_as_product(sympy.Sum(term, *total.limits)) for term in total.function.args))
    if (expanded := sympy.expand_mul(total.function)) != total.function:
        return _as_product(sympy.Sum(expanded, *total.limits))
    scalar, rest = total.function.as_independent(*total.variables, as_Add=False)
    powers = (factor.as_base_exp() for factor in sympy.Mul.make_args(rest))
    entries = [
        base for base, count in powers for base in ([base] * count if count.is_Integer and count > 0 else [rest])
    ]
    ranges = {index: (low, high + 1) for index, low, high in total.limits}
    index, chain = sympy.S.Zero, list[Matrix]()
    while all(isinstance(entry, MatrixElement) for entry in entries) and (index != 0 or not chain):
        if (entry := next((entry for entry in entries if index in (entry.i, entry.j)), None)) is None:
            break
        entries.remove(entry)
        factor, index = (entry.parent, entry.j) if entry.i == index else (entry.parent.T, entry.i)
        if (ranges.pop(index, None) if index != 0 else (0, 1)) != (0, factor.cols):
            return total
        chain.append(factor)
    is_whole = chain and not entries and not ranges and index == 0 and chain[0].rows == 1
    return scalar * sympy.Trace(sympy.MatMul(*chain)) if is_whole else total


def _outside(expr: Any) -> InputError:
    return InputError(
        f"expr holds {expr}, which has no matrix formula. Use sums and products of a.T * x, x.T * Q * x and "
        "exp(-(x - z).T * P * (x - z) / 2), in which x may be any A * x + b."
    )


def _function(expr: Any, dim: Any) -> MatrixGaussPoly:
    if expr.is_Matrix:
        if expr.shape != (1, 1):
            raise InputError(f"expr holds a matrix of shape {expr.shape}; give a scalar, or a 1 x 1 product.")
        return _trace(rebuilder({})(expr), dim)
    if isinstance(expr, sympy.Trace):
        return _trace(rebuilder({})(expr.arg), dim)
    if not varies(expr) and not (expr.is_Add or expr.is_Mul):
        return MatrixGaussPoly(dim, merged([MatrixTerm(expr)]))
    if isinstance(expr, MatrixElement) and expr.parent.shape == (1, 1):
        return _function(expr.parent, dim)
    if expr.is_Add or expr.is_Mul:
        parts = [_function(arg, dim) for arg in expr.args]
        return sum(parts[1:], parts[0]) if expr.is_Add else reduce(mul, parts)
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
        return _function(expr.base, dim) ** int(expr.exp)
    if isinstance(expr, sympy.exp):
        return _exponential(expr, dim)
    raise _outside(expr)


def _is_affine(column: Matrix) -> bool:
    def is_linear(scalar: Any, factors: tuple[Matrix, ...]) -> bool:
        *left, last = factors
        ends_well = isinstance(last, State) or not varies(last) or (last.is_MatAdd and _is_affine(last))
        return ends_well and not any(map(varies, (scalar, *left)))

    return column.cols == 1 and all(is_linear(*split(term)) for term in summands(column))


def _trace(matrix: Matrix, dim: Any) -> MatrixGaussPoly:
    """A product is cut wherever its inner size is one, into forms ``u' M v``."""
    if not varies(matrix):
        number = inner(Identity(1), matrix) if matrix.rows == 1 else MatrixTrace(matrix)
        return MatrixGaussPoly(dim, merged([MatrixTerm(number)]))
    if isinstance(matrix, sympy.MatAdd):
        return sum(_trace(term, dim) for term in matrix.args)  # type: ignore[return-value]
    if isinstance(matrix, sympy.MatPow) and matrix.rows == 1 and matrix.exp.is_Integer and matrix.exp > 0:
        return _trace(matrix.base, dim) ** int(matrix.exp)
    scalar, factors = split(matrix)
    cuts = [i for i, factor in enumerate(factors) if factor.rows == 1]
    if not cuts:
        raise _outside(matrix)
    found = _function(scalar, dim)
    for start, stop in zip(cuts, [*cuts[1:], cuts[0] + len(factors)]):
        first, *rest = (factors * 2)[start:stop]
        if not rest and first == matrix:
            raise _outside(matrix)
        found *= _form(transposed(first), rest, dim) if rest else _trace(first, dim)
    return found


def _form(left: Matrix, rest: list[Matrix], dim: Any) -> MatrixGaussPoly:
    *middle, right = rest
    if any(map(varies, middle)) or not (_is_affine(left) and _is_affine(right)):
        raise _outside(times(transposed(left), *rest))
    factor = Bilinear(left, times(Identity(left.rows), *middle), right)
    return MatrixGaussPoly(dim, merged([MatrixTerm(sympy.S.One, (), (factor,))]))


def _bump(residual: Matrix, weight: Matrix, needed: Known = Known.SEMIDEFINITE) -> MatrixGaussPoly:
    """``exp(-e' weight e / 2)``. A weight that is not typed as an inverse may be singular."""
    size, is_precision = weight.rows, not isinstance(times(*split(weight)[1]), sympy.Inverse)
    width, needed = (weight, needed) if is_precision else (inverse(weight), Known.DEFINITE)
    width, conditions = read_weight(width, "The matrix in the exponent", size, needed)
    bump = Bump(residual, width, ZeroMatrix(size, size), is_precision)
    (x,) = (symbol for symbol in residual.free_symbols if isinstance(symbol, State))
    return MatrixGaussPoly(x.rows, (MatrixTerm(sympy.S.One, (bump,)),), conditions)


def _exponential(expr: Any, dim: Any) -> MatrixGaussPoly:
    """Each square in the exponent is a bump. Otherwise the square is completed."""
    terms = _function(expr.args[0], dim).terms
    if any(term.bumps or term.degree > 2 or len(term.factors) > 1 for term in terms):
        raise _outside(expr)
    found = _function(sympy.S.One, dim) * sympy.exp(sum(term.coefficient for term in terms if not term.factors))
    forms = [(term.coefficient, *term.factors[0]) for term in terms if term.factors]
    if all(left in (right, times(-1, right)) for _, left, _, right in forms):
        squares = [(right, times(-2 if left == right else 2, c, middle)) for c, left, middle, right in forms]
        if any(split(weight)[0].is_negative for _, weight in squares):
            raise _outside(expr)
        return reduce(mul, (_bump(*square) for square in squares), found)
    weights = [read_weight(m, "The matrix in the exponent", m.rows) for _, u, m, v in forms if varies(u) and u == v]
    stand_ins = rebuilder({plain(s): s for weight, _ in weights for s in weight.free_symbols if is_assumed(s)})
    curvature, pull, constant = quadratic_parts([term.mapped(stand_ins) for term in terms], dim)  # type: ignore[misc]
    if is_nil(curvature) or split(curvature)[0].is_positive:
        raise _outside(expr)
    weight = times(-1, curvature)
    centre = times(inverse(weight), pull)
    needed = Known.DEFINITE if centre.has(*split(inverse(weight))[1]) else Known.SEMIDEFINITE
    bump = _bump(minus(state(dim), centre), plain(weight), needed) * sympy.exp(constant + inner(pull, centre) / 2)
    return replace(bump, conditions=together(bump.conditions, *(conditions for _, conditions in weights)))
