"""Numbers that are read off a matrix. Unlike SymPy's own, they are worked out once every matrix has a value."""

from typing import Any

import sympy
from sympy.printing.precedence import PRECEDENCE

from .arithmetic import Matrix, is_explicit, is_nil, minus, parts_of, rebuilder, split, summands, times, transposed


def written_out(matrix: Matrix) -> Any:
    """The matrix with its entries, if no symbol in it stands for a whole matrix; otherwise None."""
    if any(isinstance(part, sympy.MatrixSymbol) for part in parts_of(matrix)):
        return None
    found = rebuilder({})(matrix)
    if not is_explicit(found) and all(sympy.sympify(size).is_Integer for size in found.shape):
        return found.as_explicit()
    return found if is_explicit(found) else None


class MatrixTrace(sympy.Trace):
    def __new__(cls, matrix: Matrix) -> Any:
        entries = written_out(matrix)
        return sympy.Basic.__new__(cls, matrix) if entries is None else entries.trace()

    def doit(self, **hints: Any) -> Any:
        return self.func(self.arg.doit(**hints))

    def _sympystr(self, printer: Any) -> str:
        return f"Trace({printer._print(self.arg)})"

    def _numpycode(self, printer: Any) -> str:
        return f"{printer._module_format(printer._module + '.trace')}({printer._print(self.arg)})"


class OnlyEntry(MatrixTrace):
    """A 1 x 1 product such as ``x' Q x``, as a scalar."""

    #: Printers bracket it as a factor and under a power.
    precedence = PRECEDENCE["Mul"] - 1

    def _sympystr(self, printer: Any) -> str:
        return printer.parenthesize(self.arg, self.precedence, strict=True)

    _latex = _sympystr


class MatrixDeterminant(sympy.Determinant):
    def __new__(cls, matrix: Matrix) -> Any:
        entries = written_out(matrix)
        if entries is None:
            scalar, factors = split(matrix)
            is_multiple = len(factors) == 1 and isinstance(factors[0], sympy.Identity)
            return scalar**matrix.rows if is_multiple else sympy.Basic.__new__(cls, matrix)
        return entries.det(method="lu" if entries.has(sympy.Float) else "bareiss")

    def doit(self, **hints: Any) -> Any:
        return self.func(self.arg.doit(**hints))

    def _sympystr(self, printer: Any) -> str:
        return f"Determinant({printer._print(self.arg)})"

    def _latex(self, printer: Any) -> str:
        return rf"\left|{printer._print(self.arg)}\right|"

    def _numpycode(self, printer: Any) -> str:
        """SymPy cannot print an identity of symbolic size, so it takes that of the rest."""
        det, eye = (printer._module_format(f"{printer._module}.{name}") for name in ("linalg.det", "eye"))
        if (identity := sympy.Identity(self.arg.rows)) not in summands(self.arg):
            return f"{det}({printer._print(self.arg)})"
        rest = printer._print(minus(self.arg, identity))
        return f"{det}({eye}(len({rest})) + {rest})"


def trace(matrix: Matrix) -> Any:
    """In one spelling for all the rotations and reflections of a product, so that like terms merge."""
    if is_nil(matrix):
        return sympy.S.Zero
    scalar, factors = split(matrix)
    if isinstance(factors[0], sympy.Identity):
        return scalar * matrix.rows
    mirrored = tuple(map(transposed, reversed(factors)))
    turns = [times(*order[i:], *order[:i]) for order in (factors, mirrored) for i in range(len(factors))]
    return scalar * MatrixTrace(min(turns, key=_plainness))


def inner(left: Matrix, *rest: Matrix) -> Any:
    """The scalar ``left' rest[0] rest[1] ...``, where ``left`` and the last are columns."""
    product = times(transposed(left), *rest)
    if is_nil(product):
        return sympy.S.Zero
    scalar, factors = split(product)
    product = times(*factors)
    return scalar * OnlyEntry(min(product, transposed(product), key=_plainness))


def _plainness(matrix: Matrix) -> tuple[Any, ...]:
    factors = split(matrix)[1]
    bases = [factor.base if isinstance(factor, sympy.MatPow) else factor for factor in factors]
    return len(factors), sum(isinstance(base, sympy.Transpose) for base in bases), sympy.default_sort_key(matrix)
