"""One step of the Riccati recursion in whole matrices. No ``A``, ``S`` or noise is inverted."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
from sympy import Identity, MatrixSymbol, ZeroMatrix

from symlmg.inputs.reading import read_flag
from symlmg.inputs.types import Scalar
from symlmg.models.records import Record

from .arithmetic import Matrix, congruent, inverse, is_nil, minus, plain, plus, times, transposed
from .declarations import AssumedSymmetric, Known, read_size
from .matrix_models import MatrixPlant
from .matrix_scalars import MatrixDeterminant, inner, trace
from .requirements import HasPositiveEigenvalues, Requirements, required


class ValueForm(NamedTuple):
    """The value ``x' S x / 2 + s' x + c``."""

    S: Matrix
    s: Matrix
    c: Any


class Stepped(NamedTuple):
    """The value one step earlier, the control ``-K x - k``, the adversary's reply likewise, and what they need."""

    value: ValueForm
    K: Matrix
    k: Matrix
    adversary_K: Matrix | None
    adversary_k: Matrix | None
    conditions: Requirements


class MatrixStage(NamedTuple):
    """The dynamics, and the cost ``(x'Qx + u'Ru - gamma^2 w'w)/2 + x'Nu + q'x + r'u + c``."""

    plant: MatrixPlant
    Q: Matrix
    R: Matrix
    N: Matrix
    q: Matrix
    r: Matrix
    c: Any = 0
    discount: Any = 1
    risk: Any = 0
    D: Matrix | None = None
    gamma: Any = None

    @property
    def is_affine(self) -> bool:
        return not all(map(is_nil, (self.plant.b, self.q, self.r)))

    def _averaged(self, value: ValueForm, risk: Any) -> tuple[ValueForm, Requirements]:
        """The value before the noise."""
        (S, s, c), W = value, self.plant.W
        if risk == 0 or is_nil(W):
            return ValueForm(S, s, c + trace(times(S, W)) / 2), ()
        room = minus(Identity(S.rows), times(risk, S, W))
        tilted = times(inverse(room), s)
        c += risk * inner(s, W, tilted) / 2 - sympy.log(MatrixDeterminant(room)) / (2 * risk)
        return ValueForm(times(inverse(room), S), tilted, c), (HasPositiveEigenvalues(plain(room)),)

    def step(self, following: ValueForm, t: Any = None) -> Stepped:
        """The aversion to risk fades with the discount, so the step ``t`` matters."""
        (A, B, b, _), D, discount = self.plant, self.D, self.discount
        discounted = ValueForm(times(discount, following.S), times(discount, following.s), discount * following.c)
        (S, s, c), conditions = self._averaged(discounted, self.risk * discount ** (t or 0))
        if D is not None:
            price = minus(times(self.gamma**2, Identity(D.cols)), congruent(transposed(D), S))
            reply = times(inverse(price), transposed(D))
            reply_K, reply_k = times(reply, S), times(reply, s)
            S, s, c = plus(S, times(S, D, reply_K)), plus(s, times(S, D, reply_k)), c + inner(s, D, reply_k) / 2
            conditions += required(price, Known.DEFINITE)
        At, Bt, pull = transposed(A), transposed(B), plus(s, times(S, b))
        curvature, slope = plus(self.R, times(Bt, S, B)), plus(self.r, times(Bt, pull))
        cross = plus(times(At, S, B), self.N)
        K = times(inverse(curvature), times(Bt, S, A) if is_nil(self.N) else transposed(cross))
        k = times(inverse(curvature), slope)
        value = ValueForm(
            minus(plus(self.Q, times(At, S, A)), times(cross, K)),
            minus(plus(self.q, times(At, pull)), times(cross, k)),
            self.c + c + inner(b, S, b) / 2 + inner(s, b) - inner(slope, k) / 2,
        )
        conditions += required(curvature, Known.DEFINITE)
        if D is None:
            return Stepped(value, K, k, None, None, conditions)
        offset = plus(times(reply_K, minus(b, times(B, k))), reply_k)
        return Stepped(value, K, k, times(-1, reply_K, minus(A, times(B, K))), times(-1, offset), conditions)


@dataclass(frozen=True, eq=False, repr=False)
class RiccatiFormula(Record):
    """``K`` and ``S`` as matrix expressions in ``A``, ``B``, ``Q``, ``R``, ``N`` and ``S_next``."""

    A: MatrixSymbol
    B: MatrixSymbol
    Q: MatrixSymbol
    R: MatrixSymbol
    N: sympy.MatrixExpr
    S_next: MatrixSymbol
    K: sympy.MatrixExpr
    S: sympy.MatrixExpr

    def _shown(self) -> list[tuple[str, Any]]:
        return [("K", self.K), ("S", self.S)]


def riccati_formula(n: Scalar | None = None, m: Scalar | None = None, *, cross_term: bool = False) -> RiccatiFormula:
    """The step of ``lqr`` in ready-made ``MatrixSymbol``s, for ``n`` states and ``m`` controls; by default, any number.

    With ``cross_term`` the cost has ``x'Nu`` too. The result's ``K`` and ``S`` are SymPy matrix expressions.

    >>> import symlmg as sl
    >>> sl.riccati_formula().K
    (R + B.T*S*B)**(-1)*B.T*S*A
    """
    states, controls = (
        sympy.Symbol(name, integer=True, positive=True) if size is None else read_size(size, name)
        for name, size in (("n", n), ("m", m))
    )
    A, B = MatrixSymbol("A", states, states), MatrixSymbol("B", states, controls)
    Q, R, S = (AssumedSymmetric(name, size, size) for name, size in zip("QRS", (states, controls, states)))
    N = MatrixSymbol("N", *B.shape) if read_flag(cross_term, "cross_term") else ZeroMatrix(*B.shape)
    nothing = ZeroMatrix(states, 1)
    stage = MatrixStage(MatrixPlant(A, B, nothing, ZeroMatrix(*A.shape)), Q, R, N, nothing, ZeroMatrix(controls, 1))
    found = stage.step(ValueForm(S, nothing, 0))
    return RiccatiFormula(*map(plain, (A, B, Q, R, N, S, found.K, found.value.S)))
