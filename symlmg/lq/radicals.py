"""Stationary solutions in symbols, and the Riccati update as a matrix formula."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from ..errors import IllPosedError, InputError
from ..fields import Array, symbols_in
from ..fields.exact import EXACT
from ..fields.linalg import eliminate
from ..models.records import Record
from .modes import require_stabilisable
from .riccati import minimise, riccati_step, stage_form


def scalar_solution(F: Array, H: Array) -> tuple[Array, Array]:
    """With one state, the fixed point is a root of a quadratic. With symbols it is the larger root."""
    if len(F) > 1:
        raise InputError(
            f"With {len(F)} states the stationary Riccati equation has no general solution in radicals. Give the "
            "symbols values and pass field='multiprecision' (or a number of digits), or use a FiniteHorizon."
        )
    if not symbols_in(EXACT.restore(F)):
        require_stabilisable(*np.hsplit(EXACT.restore(F).astype(float), [1]))
    unknown = sympy.Dummy("S")
    S = EXACT.array([[unknown]])
    M = stage_form(F, H, S, EXACT)
    try:
        gap = (S - minimise(M, len(M) - 1, EXACT)[1]) * eliminate(M[1:, 1:], M[1:, :0])[0].prod()
    except (np.linalg.LinAlgError, ZeroDivisionError):
        raise IllPosedError("R + B' S B is singular for every S; remove the controls that are redundant.") from None
    slope = EXACT.derivative(gap, unknown)
    curvature = EXACT.derivative(slope, unknown)
    parts = curvature / 2, slope - curvature * S, gap - slope * S + curvature * S * S / 2
    # A trip through SymPy squares the roots that a discount brings in.
    a, b, c = (EXACT.array(EXACT.restore(part)) for part in parts)
    if a == 0:
        roots = [-c / b]
    else:
        discriminant = EXACT.result(b[0, 0]) ** 2 - 4 * EXACT.result((a * c)[0, 0])
        if discriminant.is_negative:
            raise IllPosedError("The Riccati equation has no real solution: the cost is unbounded. Check Q and R.")
        roots = [(sign * EXACT.array([[sympy.sqrt(discriminant)]]) - b) / (2 * a) for sign in (1, -1)]
    for root in roots:
        gain = riccati_step(F, H, root, EXACT)[0]
        pole = EXACT.result((F[:, :1] - F[:, 1:] @ gain)[0, 0])
        if pole.free_symbols or abs(pole.evalf(30)) <= 1:
            break
    if not symbols_in(EXACT.restore(gain)):
        gain = EXACT.array([[sympy.radsimp(entry) for entry in row] for row in EXACT.restore(gain)])
    return root, gain


@dataclass(frozen=True, eq=False, repr=False)
class RiccatiFormula(Record):
    """``K`` and ``S`` as matrix expressions in ``A``, ``B``, ``Q``, ``R``, ``N`` and ``S_next``."""

    A: Any
    B: Any
    Q: Any
    R: Any
    N: Any
    S_next: Any
    K: Any
    S: Any

    def _shown(self) -> list[tuple[str, Any]]:
        return [("K", self.K), ("S", self.S)]


def riccati_formula(n: Any = None, m: Any = None, *, cross_term: bool = False) -> RiccatiFormula:
    """The one-step update in ``MatrixSymbol``s, for ``n`` states and ``m`` controls; by default, of any size.

    >>> import symlmg as sl
    >>> sl.riccati_formula().K
    (R + B.T*S*B)**(-1)*B.T*S*A
    """
    n, m = (
        sympy.Symbol(name, integer=True, positive=True) if size is None else size for name, size in zip("nm", (n, m))
    )
    A, Q, S = (sympy.MatrixSymbol(name, n, n) for name in "AQS")
    B, R = sympy.MatrixSymbol("B", n, m), sympy.MatrixSymbol("R", m, m)
    N = sympy.MatrixSymbol("N", n, m) if cross_term else sympy.ZeroMatrix(n, m)
    K = (R + B.T * S * B).inv() * (B.T * S * A + N.T)
    return RiccatiFormula(A, B, Q, R, N, S, K, Q + A.T * S * A - (A.T * S * B + N) * K)
