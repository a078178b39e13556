"""What ``gaussian``, ``quadratic`` and ``GaussPoly.from_sympy`` return for a state of symbolic size."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sympy
from sympy import Identity, ZeroMatrix

from symlmg.algebra import constructors
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.errors import InputError, LimitError
from symlmg.inputs.any_size import InMatrices, is_unsized
from symlmg.inputs.reading import read_count
from symlmg.inputs.types import Numbers, Values

from .arithmetic import Matrix, is_assumed, minus, plain, plus, rebuilder, symbols_of, times
from .declarations import Known
from .matrix_scalars import OnlyEntry, written_out
from .matrix_terms import (
    Bilinear,
    Bump,
    MatrixTerm,
    State,
    formula,
    gradient_of,
    merged,
    product,
    slope,
    smoothed,
    state,
)
from .matrix_values import Bindable, has_entries, no_formula, read_binding, remaining
from .operands import fresh, read_number, read_operand, read_weight, size_of
from .requirements import Requirements, together

#: The terms of an expectation grow faster than exponentially with the degree.
MOST_DEGREE = 6


@dataclass(frozen=True, eq=False, repr=False)
class MatrixGaussPoly(Bindable):
    """A ``GaussPoly`` of a vector whose size ``dim`` is a symbol. Its values are SymPy scalars in matrices.

    >>> import sympy, symlmg as sl
    >>> n = sympy.Symbol("n")
    >>> sl.quadratic(sl.symmetric("Q", n)).expect(sympy.MatrixSymbol("m", n, 1), sl.symmetric("S", n))
    Trace(Q*S)/2 + (m.T*Q*m)/2
    """

    dim: Any
    terms: tuple[MatrixTerm, ...]
    #: What the formula assumes of its matrices.
    conditions: Requirements = ()

    __array_ufunc__ = None
    _op_priority = 100.0

    def __post_init__(self) -> None:
        if self.degree > MOST_DEGREE:
            raise LimitError(
                f"The polynomial has degree {self.degree}, past the limit of {MOST_DEGREE} for a matrix formula; "
                "give the matrices values with subs before multiplying."
            )

    @property
    def degree(self) -> int:
        """The highest degree of the polynomials."""
        return max((term.degree for term in self.terms), default=0)

    @cached_property
    def free_symbols(self) -> frozenset[Any]:  # type: ignore[override]
        """The parameters and the sizes."""
        parts = [state(self.dim), *self.conditions, *(part for term in self.terms for part in term.expressions)]
        return frozenset(plain(symbol) for symbol in symbols_of(*parts) if not isinstance(symbol, State))

    @property
    def variable(self) -> sympy.MatrixSymbol:
        """The column that the function prints in."""
        return fresh("x", self.dim, 1, self.free_symbols)

    def __call__(self, point: Numbers) -> sympy.Expr:
        """The value at the column ``point``."""
        return self.to_sympy(read_operand(point, "point", self.dim, 1))

    def to_sympy(self, variables: Numbers | None = None) -> sympy.Expr:
        """The formula in the column ``variables``, by default ``x``."""
        moved = rebuilder({state(self.dim): self._column(variables)})
        return plain(formula([term.mapped(moved) for term in self.terms]))

    def gradient(self, point: Numbers) -> Matrix:
        """The gradient at the column ``point``, as a column."""
        moved = rebuilder({state(self.dim): read_operand(point, "point", self.dim, 1)})
        parts = (part for term in self.terms for part in gradient_of(term, self.dim))
        columns = (times(formula([term.mapped(moved)]), moved(column)) for term, column in parts)
        return plain(plus(ZeroMatrix(self.dim, 1), *columns))

    def _column(self, variables: Any) -> Matrix:
        if isinstance(variables, list | tuple) and len(variables) == 1 and is_unsized(variables[0]):
            (variables,) = variables
        return self.variable if variables is None else read_operand(variables, "variables", self.dim, 1)

    def formulas(self) -> dict[str, Any]:
        return {"value": self.to_sympy()}

    def __repr__(self) -> str:
        return str(self.to_sympy()) + (f"  if {' and '.join(map(str, self.conditions))}" if self.conditions else "")

    def _latex(self, printer: Any) -> str:
        stated = r",\; ".join(map(printer._print, self.conditions))
        return printer._print(self.to_sympy()) + (rf" \quad \text{{if }} {stated}" if stated else "")

    def _repr_latex_(self) -> str:
        return rf"$\displaystyle {sympy.latex(self)}$"

    def _operand(self, other: Any) -> "MatrixGaussPoly":
        if isinstance(other, GaussPoly | MatrixGaussPoly):
            if other.dim != self.dim or isinstance(other, GaussPoly):
                raise InputError(
                    f"The two functions have {self.dim} and {other.dim} coordinates; build both from matrices of "
                    "the same symbolic size."
                )
            return other
        if isinstance(other, sympy.MatrixExpr) and other.shape == (1, 1):
            other = OnlyEntry(other)
        number = read_number(other, "The number combined with a GaussPoly")
        return MatrixGaussPoly(self.dim, merged([MatrixTerm(number)]))

    def __add__(self, other: Any) -> "MatrixGaussPoly":
        other = self._operand(other)
        return MatrixGaussPoly(self.dim, merged(self.terms + other.terms), together(self.conditions, other.conditions))

    def __mul__(self, other: Any) -> "MatrixGaussPoly":
        other = self._operand(other)
        terms = merged(product(first, second, self.dim) for first in self.terms for second in other.terms)
        return MatrixGaussPoly(self.dim, terms, together(self.conditions, other.conditions))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "MatrixGaussPoly":
        return self * -1

    def __sub__(self, other: Any) -> "MatrixGaussPoly":
        return self + -self._operand(other)

    def __rsub__(self, other: Any) -> "MatrixGaussPoly":
        return -self + other

    def __truediv__(self, other: Any) -> "MatrixGaussPoly":
        if isinstance(other, InMatrices | GaussPoly) or (divisor := read_number(other, "The divisor")) == 0:
            raise InputError("A GaussPoly can be divided only by a number or a parameter that is not zero.")
        return self * (1 / divisor)

    def __pow__(self, exponent: int) -> "MatrixGaussPoly":
        result = self._operand(1)
        for _ in range(read_count(exponent, "The exponent", most=4 * MOST_DEGREE)):
            result *= self
        return result

    def moved(self, A: Matrix, b: Matrix, cov: Matrix, conditions: Requirements = ()) -> "MatrixGaussPoly":
        """``propagate``, for matrices that have been read."""
        change = rebuilder({state(self.dim): plus(times(A, state(A.cols)), b)})
        terms = merged(after.mapped(change) for term in self.terms for after in smoothed(term, cov))
        return MatrixGaussPoly(A.cols, terms, together(self.conditions, conditions))

    def propagate(
        self, A: Numbers | None = None, b: Numbers | None = None, cov: Numbers | None = None
    ) -> "MatrixGaussPoly":
        """The function ``x -> E f(A x + b + w)`` with ``w ~ N(0, cov)``. ``A`` and ``cov`` may be singular."""
        n = self.dim
        A = Identity(n) if A is None else read_operand(A, "A", n)
        return self.moved(A, read_operand(b, "b", n, 1), *read_weight(cov, "cov", n, Known.SEMIDEFINITE))

    def affine(self, A: Numbers, b: Numbers | None = None) -> "MatrixGaussPoly":
        """The function ``x -> f(A x + b)``. ``A`` may have any number of columns and any rank."""
        return self.propagate(A, b)

    def expect(self, mean: Numbers, cov: Numbers) -> sympy.Expr:
        """``E f(x)`` for ``x ~ N(mean, cov)``. It assumes the function's ``conditions``, and that ``cov`` is one."""
        return self.propagate(cov=cov).to_sympy(read_operand(mean, "mean", self.dim, 1))

    def subs(self, values: Values | Any, value: Any = None) -> "MatrixGaussPoly | GaussPoly":
        """Give matrices, sizes and scalars ``values``. Once every matrix has one, the result is a ``GaussPoly``."""
        found = self.bound(read_binding(values if value is None else {values: value}, self.free_symbols))
        return found.in_entries() if has_entries(found.free_symbols) else found

    def bound(self, binding: dict[Any, Any]) -> "MatrixGaussPoly":
        stand_ins = {s for term in self.terms for s in symbols_of(*term.expressions) if is_assumed(s)}
        change = rebuilder(binding | {s: binding[plain(s)] for s in stand_ins if plain(s) in binding})
        conditions = remaining(self.conditions, change)
        return MatrixGaussPoly(change(sympy.S(self.dim)), merged(t.mapped(change) for t in self.terms), conditions)

    def in_entries(self) -> GaussPoly:
        dim = int(self.dim)
        return sum((_in_entries(term, dim) for term in self.terms), GaussPoly.constant(0, dim))

    def __getattr__(self, name: str) -> Any:
        raise no_formula(self, GaussPoly, name)


def _in_entries(term: MatrixTerm, dim: int) -> GaussPoly:
    def affine(*columns: Matrix) -> list[Any]:
        parts = [(slope(c, dim), rebuilder({state(dim): ZeroMatrix(dim, 1)})(c)) for c in columns]
        return [np.vstack([np.array(written_out(pair[i])) for pair in parts]) for i in (0, 1)]

    found = GaussPoly.constant(term.coefficient, dim)
    for bump in term.bumps:
        if bump.is_precision:
            e = sympy.ImmutableMatrix(sympy.symbols(f"e:{bump.width.rows}", cls=sympy.Dummy))
            centred = GaussPoly.from_sympy(sympy.exp(bump._replace(residual=e).exponent), list(e))
        else:
            centred = constructors.gaussian([0] * bump.width.rows, cov=written_out(plus(bump.width, bump.blur)))
        found *= centred.affine(*affine(bump.residual)) * bump.height
    for left, middle, right in term.factors:
        M = written_out(middle)
        if left == right:
            found *= constructors.quadratic(M + M.T).affine(*affine(left))
        else:
            pair = sympy.Matrix([[sympy.zeros(M.rows), M], [M.T, sympy.zeros(M.cols)]])
            found *= constructors.quadratic(pair).affine(*affine(left, right))
    return found


def matrix_gaussian(center: Any, cov: Any) -> MatrixGaussPoly:
    n = size_of(center, cov)
    residual = minus(state(n), read_operand(center, "center", n, 1))
    width, conditions = read_weight(cov, "cov", n, Known.DEFINITE)
    return MatrixGaussPoly(n, (MatrixTerm(sympy.S.One, (Bump(residual, width, ZeroMatrix(n, n)),)),), conditions)


def matrix_quadratic(Q: Any, center: Any = None) -> MatrixGaussPoly:
    n = size_of(Q, center)
    residual, (Q, conditions) = minus(state(n), read_operand(center, "center", n, 1)), read_weight(Q, "Q", n)
    return MatrixGaussPoly(n, merged([MatrixTerm(sympy.S.Half, (), (Bilinear(residual, Q, residual),))]), conditions)
