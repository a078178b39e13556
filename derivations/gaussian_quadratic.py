"""Equation (4), corrected: one step keeps exp(-(x-mu)'P(x-mu)/2) ((x-m)'S(x-m)/2 + s) in its form.

Symbolic for one state; checked at one exact rational point for two states and one control.
"""

from sympy import Matrix, Rational, exp, eye, sqrt, symbols

import symlmg as sl
from symlmg.testing import same_function


def term(x, mu, P, m, S, s):
    return exp(-((x - mu).T * P * (x - mu))[0] / 2) * (((x - m).T * S * (x - m))[0] / 2 + s)


def prove(A, B, mu, P, m, S, s):
    x = Matrix(symbols(f"x:{A.rows}"))
    final = sl.gaussian(mu, cov=P.inv()) * (sl.quadratic(S, center=m) + s)
    derived = sl.solve_lmg(sl.LinearSystem(A, B), 0, sl.FiniteHorizon(1, final=final)).value[0]

    M, W = P.inv() + B * B.T, eye(B.cols) + B.T * P * B
    G, root = P.inv() * M.inv(), sqrt(W.det())
    center = A.inv() * (m + (G.inv() - eye(A.rows)) * (m - mu))
    claimed = term(
        x, A.inv() * mu, A.T * M.inv() * A, center, A.T * G.T * S * G * A, s + (W.inv() * B.T * S * B).trace() / 2
    )
    assert same_function(derived, claimed / root, x)
    return derived


*matrices, s = symbols("A B mu P m S s", positive=True)
print(prove(*(Matrix([entry]) for entry in matrices), s))
prove(
    Matrix([[1, 2], [-1, 3]]),
    Matrix([1, 2]),
    Matrix([1, 0]),
    Matrix([[2, 1], [1, 3]]),
    Matrix([0, 2]),
    Matrix([[1, 4], [4, -1]]),
    Rational(1, 3),
)
