"""The value and the gains ``k`` steps from the end, for any problem, through a power of its optimality conditions.

With ``w = [x, S x, u]``, the conditions are ``now @ w = following @ w+``. So ``(now^-1 following)^k`` carries the last
``w`` back by ``k`` steps, and the result ``[X, Y]`` has the *slope* ``Y X^-1 = [S, -K]``.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import sympy
from flint import fmpq, fmpq_mat

from symlmg.algebra.symbolic.step_ranges import is_whole
from symlmg.errors import LimitError
from symlmg.fields import Array
from symlmg.fields.exact import EXACT

#: With more steps, a formula that still has symbols or roots in it is left as a power.
MOST_WRITTEN_STEPS = 8
MOST_STEPS = 20_000


class PowerEntry(sympy.Expr):
    """``PowerEntry(now, following, last, k, i, j)``: an entry of the slope. It evaluates itself once ``k`` is known."""

    is_commutative = True

    def __new__(cls, *args: Any) -> Any:
        *matrices, k, i, j = map(sympy.sympify, args)
        is_plain = all(entry.is_Number for matrix in matrices for entry in matrix)
        if is_whole(k) and k >= 0 and (is_plain or k <= MOST_WRITTEN_STEPS):
            return _entry(tuple(matrices), int(k), i, j)
        return super().__new__(cls, *matrices, k, i, j)

    @property
    def is_number(self) -> bool:
        return not self.free_symbols

    def _eval_evalf(self, prec: int) -> Any:
        *matrices, k, i, j = self.args
        if not self.is_number or not is_whole(k) or k < 0:
            return None
        return _entry(tuple(matrix.evalf(prec // 3 + 20) for matrix in matrices), int(k), i, j)

    def _sympystr(self, printer: Any) -> str:
        return "slope(({0}**-1*{1})**({3})*{2})[{4}, {5}]".format(*map(printer._print, self.args))

    def _latex(self, printer: Any) -> str:
        now, following, last, k, i, j = map(printer._print, self.args)
        return rf"\operatorname{{slope}}\left(\left({now}^{{-1}} {following}\right)^{{{k}}} {last}\right)_{{{i}, {j}}}"


def _entry(matrices: tuple[Any, ...], k: int, i: int, j: int) -> Any:
    if (slope := _slope(matrices, k)) is None:
        return sympy.nan
    bits = [number._prec for matrix in matrices for number in matrix.atoms(sympy.Float)]
    entry = EXACT.to_sympy(slope[i, j])
    return entry.evalf(max(15, min(bits) * 3 // 10)) if bits else entry


@lru_cache(maxsize=256)
def _slope(matrices: tuple[Any, ...], k: int) -> Array | None:
    """In exact numbers, since the power's columns turn parallel. A shift spares ``now`` from being inverted."""
    if k > MOST_STEPS:
        raise LimitError(f"{k:,} steps pass the limit of {MOST_STEPS:,} for a formula; call subs on the solution.")
    now, following, last = (EXACT.array(np.array(matrix)) for matrix in matrices)
    n = last.shape[1]
    for shift in range(len(now) + 1):
        try:
            early, late = (_power(EXACT.solve(now - following * shift, part), k) for part in (now, following))
        except np.linalg.LinAlgError:
            continue
        try:
            return -EXACT.solve(np.hstack([early[:, n:], late @ last]), early[:, :n])[: len(now) - n]
        except np.linalg.LinAlgError:
            break
    return None


def _power(matrix: Array, k: int) -> Array:
    if all(isinstance(entry, fmpq) for entry in matrix.flat):
        return np.array((fmpq_mat(matrix.tolist()) ** k).tolist(), dtype=object)
    return np.linalg.matrix_power(matrix, k) + EXACT.zero
