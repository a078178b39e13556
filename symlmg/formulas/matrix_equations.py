"""What ``dlyap``, ``lyap``, ``dare`` and ``care`` return for matrices of symbolic size."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import sympy

from symlmg.codegen.ir import from_matrices
from symlmg.codegen.ir.from_matrices import TraceableMatrix
from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.trace import TRACE, call, less
from symlmg.lq.equations.dare import care, dare
from symlmg.lq.equations.lyapunov import dlyap, lyap
from symlmg.lq.equations.riccati_solution import RiccatiSolution
from symlmg.models.criteria import AverageCost

from .arithmetic import Matrix, congruent, inverse, minus, plain, plus, times, transposed
from .declarations import AssumedSymmetric, Known
from .matrix_models import MatrixSystem, matrix_system, read_controlled
from .matrix_regulator import matrix_regulator
from .matrix_scalars import written_out
from .matrix_values import MatrixRecord, Origin
from .operands import fresh, read_operand, read_weight, size_of
from .requirements import IsHurwitz, IsStable, Requirements, required, together

#: Exported code sums two to this power of terms, and gives NaN unless the last of them is negligible.
DOUBLINGS = 48


def _enclosed(text: str, printer: Any) -> str:
    return text if printer._print_level == 1 else rf"\left({text}\right)"


class LyapunovSum(TraceableMatrix):
    """The sum of ``discount^k A^k Q A'^k`` over all ``k``. It is worked out once both matrices have entries."""

    solver: ClassVar[Callable[..., Any]] = staticmethod(dlyap)
    convergence: ClassVar[type] = IsStable

    def __new__(cls, A: Matrix, Q: Matrix, discount: Any = 1) -> Any:
        dynamics, weight = written_out(A), written_out(Q)
        if dynamics is None or weight is None:
            return sympy.Basic.__new__(cls, A, Q, sympy.S(discount))
        return sympy.ImmutableMatrix(cls.solver(dynamics * sympy.sqrt(discount), weight))

    @property
    def shape(self) -> tuple[Any, Any]:
        return self.args[0].shape

    @property
    def conditions(self) -> Requirements:
        """Enough for it to be finite."""
        A, Q, discount = self.args
        return together(read_weight(Q, "Q", Q.rows)[1], [self.convergence(A, *{discount} - {1})])

    @property
    def equation(self) -> sympy.Eq:
        """The equation that it solves, in an unknown ``X``."""
        X = fresh("X", *self.shape, self.free_symbols)
        return sympy.Eq(*self._sides(X), evaluate=False)

    def _sides(self, X: Matrix) -> tuple[Matrix, Matrix]:
        return X, plus(times(self.args[2], congruent(self.args[0], X)), self.args[1])

    def traced(self, *arguments: Any) -> Array:
        A, total, discount = arguments
        A = A * call("sqrt", discount)
        for _ in range(DOUBLINGS):
            total, A = total + A @ total @ A.T, A @ A
        return TRACE.where(less((A * A).sum(), 1e-18), total, np.nan)

    def _eval_transpose(self) -> "LyapunovSum":
        return self

    def _entry(self, i: Any, j: Any, **hints: Any) -> Any:
        return sympy.matrices.expressions.matexpr.MatrixElement(self, i, j)

    def doit(self, **hints: Any) -> Any:
        return self.func(*(arg.doit(**hints) for arg in self.args))

    def _sympystr(self, printer: Any) -> str:
        A, Q, discount = map(printer._print, self.args)
        return f"{self.solver.__name__}({A}, {Q}{'' if discount == '1' else f', discount={discount}'})"

    def _latex(self, printer: Any) -> str:
        (A, Q, discount), k = self.args, sympy.Symbol("j" if "k" in map(str, self.free_symbols) else "k")
        term = times(discount**k, sympy.MatPow(A, k), Q, sympy.MatPow(transposed(A), k))
        return _enclosed(rf"\sum_{{{k}=0}}^{{\infty}} {printer._print(term)}", printer)


class LyapunovIntegral(LyapunovSum):
    """The integral of ``exp(A t) Q exp(A t)'`` over all ``t > 0``."""

    solver = staticmethod(lyap)
    convergence = IsHurwitz

    def traced(self, *arguments: Any) -> Array:
        """As the series of the bilinear map."""
        A, Q, _ = arguments
        shift = TRACE.eye(len(A)) * (rate := call("sqrt", (A * A).sum()))
        back = from_matrices.inverse(shift - A)
        return super().traced(back @ (shift + A), back @ Q @ back.T * (2 * rate), 1.0)

    def _sides(self, X: Matrix) -> tuple[Matrix, Matrix]:
        A, Q, _ = self.args
        return plus(times(A, X), times(X, transposed(A)), Q), sympy.ZeroMatrix(*self.shape)

    def _latex(self, printer: Any) -> str:
        (A, Q, _), t = self.args, sympy.Symbol("tau")
        left, right = (printer._print(times(t, matrix)) for matrix in (A, transposed(A)))
        middle = printer.parenthesize(Q, sympy.printing.precedence.PRECEDENCE["Mul"], strict=True)
        return _enclosed(rf"\int_0^{{\infty}} e^{{{left}}} {middle} e^{{{right}}} \, d\tau", printer)


def matrix_dlyap(A: Any, Q: Any, kind: type[LyapunovSum] = LyapunovSum) -> LyapunovSum:
    n = size_of(A, Q)
    return kind(read_operand(A, "A", n, n), plain(read_weight(Q, "Q", n)[0]))


def matrix_lyap(A: Any, Q: Any) -> LyapunovSum:
    return matrix_dlyap(A, Q, LyapunovIntegral)


@dataclass(frozen=True, eq=False, repr=False)
class MatrixRiccati(MatrixRecord):
    """The symbol ``S`` is the solution of the ``equation`` that meets the ``conditions``, and ``K`` is its gain."""

    S: Matrix
    K: Matrix
    equation: sympy.Eq

    usual = RiccatiSolution

    def _shown(self) -> list[tuple[str, Any]]:
        left, right = self.equation.args
        return [(str(left), right), ("K", self.K)]


def matrix_dare(A: Any, B: Any = None, Q: Any = None, R: Any = None, N: Any = None) -> MatrixRiccati:
    if isinstance(A, MatrixSystem):
        if len(weights := [weight for weight in (B, Q, R) if weight is not None]) != 2:
            raise InputError("A is a system, which has its own B; give only Q and R after it.")
        A, B, (Q, R) = A.A, read_controlled(A).B, weights
    if missing := [name for name, matrix in zip("BQR", (B, Q, R)) if matrix is None]:
        raise InputError(f"{missing[0]} is missing; give A, B, Q and R, or a system with controls, Q and R.")
    found = matrix_regulator(system := matrix_system(A, B), Q, R, AverageCost(), N)
    arguments = {"A": system.A, "B": system.B} | {name: found.origin.arguments.get(name) for name in "QRN"}
    origin = Origin(matrix_dare, dare, arguments)
    return MatrixRiccati(found.S, found.K, found.equations[0], origin=origin, conditions=found.conditions)


def matrix_care(A: Any, B: Any = None, Q: Any = None, R: Any = None, N: Any = None) -> MatrixRiccati:
    if isinstance(A, MatrixSystem):
        raise InputError("A is a system in discrete time; give care the matrices A and B of the rates, or use dare.")
    discrete = matrix_dare(A, B, Q, R, N)
    A, B, Q, R, N = (arguments := discrete.origin.arguments).values()
    (Q, of_Q), (R, of_R) = read_weight(Q, "Q", A.rows), read_weight(R, "R", B.cols, Known.DEFINITE)
    S = AssumedSymmetric(*discrete.S.args)
    cross = plus(times(S, B), read_operand(N, "N", *B.shape))
    K = times(inverse(R), transposed(cross))
    residual = minus(plus(Q, times(transposed(A), S), times(S, A)), times(cross, K))
    equation = sympy.Eq(sympy.ZeroMatrix(*A.shape), plain(residual), evaluate=False)
    conditions = together(of_Q, of_R, required(R, Known.DEFINITE), [IsHurwitz(plain(minus(A, times(B, K))))])
    return MatrixRiccati(
        discrete.S, plain(K), equation, origin=Origin(matrix_care, care, arguments), conditions=conditions
    )
