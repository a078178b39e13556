"""The Woodbury form: S_t = Q + A' S (I + B R^-1 B' S)^-1 A, which is Q + A' (S^-1 + B R^-1 B')^-1 A if S is invertible.

Symbolic for two states and one control, and for a singular S.
"""

from sympy import Matrix, eye, symbols

import symlmg as sl
from symlmg.testing import is_zero

A, B, r = Matrix(2, 2, symbols("a:4")), Matrix(symbols("b:2")), symbols("r")
Q, S = (Matrix([[a, b], [b, c]]) for a, b, c in (symbols("q:3"), symbols("s:3")))


def inverse(M):
    return M.adjugate() / (M[0, 0] * M[1, 1] - M[0, 1] * M[1, 0])


def earlier(S):
    return sl.lqr(sl.LinearSystem(A, B), Q, r, sl.FiniteHorizon(1, final=S)).S[0]


assert is_zero(earlier(S) - Q - A.T * inverse(inverse(S) + B * B.T / r) * A)
for later in (S, S[:, 0] * S[0, :]):
    assert is_zero(earlier(later) - Q - A.T * later * inverse(eye(2) + B * B.T * later / r) * A)
print("S_t[0, 0] =", earlier(S)[0, 0])
