"""Reading arguments as matrix expressions."""

from typing import Any

import sympy
from sympy import Identity, ImmutableMatrix, MatrixSymbol, ZeroMatrix

from symlmg.errors import InputError
from symlmg.inputs.reading import read_array, read_scalar

from .arithmetic import Matrix, is_nil, known_of, rebuilder, split, summands, times
from .declarations import ASSUMED, Known, declared
from .requirements import REQUIREMENTS, Requirements, required, together


def read_number(value: Any, name: str) -> Any:
    return sympy.sympify(read_scalar(value, name).item(), strict=True)


def read_entries(value: Any, name: str, rows: Any, columns: Any) -> Matrix:
    array = read_array(value, name)
    if array.ndim > 2:
        raise InputError(f"{name} varies in time, which a matrix formula cannot; derive one step at a time.")
    if array.ndim < 2:
        array = array.reshape((1, -1) if rows == 1 or (columns == array.size and rows != columns) else (-1, 1))
    return ImmutableMatrix(array.tolist())


def read_operand(value: Any, name: str, rows: Any = None, columns: Any = None) -> Matrix:
    """A matrix of this shape. None and 0 are zero, and where it is square a scalar multiplies the identity."""
    if isinstance(value, list | tuple) and any(isinstance(part, sympy.MatrixExpr) for part in value):
        raise InputError(f"{name} is a list of matrices; give one matrix, and derive one step at a time.")
    if isinstance(value, sympy.MatrixExpr):
        matrix = rebuilder({})(value)
    elif (rows, columns) != (None, None) and (value is None or read_array(value, name).ndim == 0):
        rows, columns = (columns if rows is None else rows), (rows if columns is None else columns)
        if value is None or (number := read_number(value, name)).is_zero:
            return ZeroMatrix(rows, columns)
        matrix = times(number, Identity(rows)) if rows == columns else read_entries(value, name, rows, columns)
    else:
        matrix = read_entries(value, name, rows, columns)
    if rows not in (None, matrix.rows) or columns not in (None, matrix.cols):
        wanted = ", ".join("any" if size is None else str(size) for size in (rows, columns))
        raise InputError(f"{name} has shape {matrix.shape}; give a matrix of shape ({wanted}), in those very symbols.")
    return matrix


def size_of(*values: Any) -> Any:
    """The rows of the first value that is a matrix expression."""
    return next((value.rows for value in values if isinstance(value, sympy.MatrixExpr)), None)


def _assumed(matrix: Matrix, known: Known) -> Matrix:
    """With symmetric stand-ins for the symbols at the centre of each summand, as for ``P`` in ``A P A' + W``."""
    if isinstance(matrix, MatrixSymbol):
        is_plain = type(matrix) is MatrixSymbol and matrix.rows == matrix.cols
        return ASSUMED[max(known, declared(matrix))](*matrix.args) if is_plain else matrix
    if isinstance(matrix, sympy.Inverse):
        return sympy.Inverse(_assumed(matrix.arg, max(known, Known.SYMMETRIC)))
    if not isinstance(matrix, sympy.MatAdd | sympy.MatMul):
        return matrix
    terms = []
    for scalar, factors in map(split, summands(matrix)):
        half = len(factors) // 2
        centre = [_assumed(factors[half], Known.SYMMETRIC)] if len(factors) % 2 else []
        terms.append(times(scalar, *factors[:half], *centre, *factors[len(factors) - half :]))
    return rebuilder({})(sympy.MatAdd(*terms))


def read_weight(value: Any, name: str, size: Any, needed: Known = Known.SYMMETRIC) -> tuple[Matrix, Requirements]:
    """A symmetric matrix, and what must be required of it for it to be as ``needed``."""
    matrix = read_operand(value, name, size, size)
    if isinstance(matrix, sympy.Inverse) and needed > Known.SYMMETRIC:
        inner, conditions = read_weight(matrix.arg, name, size, Known.DEFINITE)
        return sympy.Inverse(inner), conditions
    if known_of(matrix) >= needed:
        return matrix, ()
    stand_in = _assumed(matrix, Known.SYMMETRIC)
    is_declared = all(declared(s) for s in matrix.free_symbols - stand_in.free_symbols)
    conditions = together(required(stand_in if is_declared else matrix, needed))
    is_negative = known_of(times(-1, matrix)) == Known.DEFINITE
    if sympy.false in conditions or (needed > Known.SYMMETRIC and (is_negative or is_nil(matrix))):
        raise InputError(f"{name} is {matrix}; give a matrix that is {REQUIREMENTS[needed].words}.")
    if known_of(matrix) == Known.NOTHING and known_of(stand_in) == Known.NOTHING:
        return matrix, conditions
    return _assumed(matrix, needed), conditions


def fresh(name: str, rows: Any, columns: Any, taken: Any, kind: Any = MatrixSymbol) -> Any:
    """A symbol whose name is that of none of the ``taken``."""
    names = set(map(str, taken))
    while name in names:
        name = name.replace("_", "'_", 1) if "_" in name else name + "'"
    return kind(name, rows, columns)
