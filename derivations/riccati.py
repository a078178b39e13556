"""The Riccati equation: the stage cost plus the next value is x'Sx/2 plus a square that u = -Kx makes zero.

Symbolic for two states and one control, with a cross term. The matrix formula is stated for any size.
"""

from sympy import Matrix, symbols

import symlmg as sl
from symlmg.testing import is_zero

A = Matrix(2, 2, symbols("a:4"))
B = Matrix(symbols("b:2"))
N = Matrix(symbols("n:2"))
x = Matrix(symbols("x:2"))
Q, V = (Matrix([[a, b], [b, c]]) for a, b, c in (symbols("q:3"), symbols("v:3")))
R, u = Matrix([symbols("r")]), Matrix([symbols("u")])

solution = sl.lqr(sl.LinearSystem(A, B), Q, R, sl.FiniteHorizon(1, final=V), N=N)
S, K, following = solution.S[0], solution.K[0], A * x + B * u
total = (x.T * Q * x + u.T * R * u + following.T * V * following) / 2 + x.T * N * u
assert is_zero(total - (x.T * S * x + (u + K * x).T * (R + B.T * V * B) * (u + K * x)) / 2)

formula = sl.riccati_formula(2, 1, cross_term=True)
given = zip((formula.A, formula.B, formula.Q, formula.R, formula.N, formula.S_next), (A, B, Q, R, N, V))
assert is_zero(formula.S.xreplace({symbol: matrix.as_immutable() for symbol, matrix in given}).doit() - S)
print(sl.riccati_formula(cross_term=True), "\nwhere", solution.conditions[0])
