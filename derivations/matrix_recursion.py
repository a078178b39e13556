"""Equation (4), corrected, in matrices: one step of exp(-(x-mu)'P(x-mu)/2) ((x-m)'S(x-m)/2 + s) under x+ = A x + B u.

Derived for any size, with no inverse of A. The paper's form needs one; the two are compared at exact rational points.
"""

import numpy as np
import sympy
from sympy import MatrixSymbol, exp, sqrt

import symlmg as sl

n, k = sympy.symbols("n k", integer=True, positive=True)
A, B, s = MatrixSymbol("A", n, n), MatrixSymbol("B", n, k), sympy.Symbol("s")
x, mu, m = (MatrixSymbol(name, n, 1) for name in ("x", "mu", "m"))
P, S = sl.positive_definite("P", n), sl.symmetric("S", n)

final = sl.gaussian(mu, cov=P.inv()) * (sl.quadratic(S, center=m) + s)
derived = sl.solve_lmg(sl.LinearSystem(A, B), 0, sl.FiniteHorizon(1, final=final)).value[0](x)
print(sl.latex(derived, name="v_t(x)"))


def published(A, B, P, S, x, mu, m, s):
    M, W = P.inv() + B * B.T, sympy.eye(B.cols) + B.T * P * B
    G = P.inv() * M.inv()
    e, z = x - A.inv() * mu, x - A.inv() * (m + (G.inv() - sympy.eye(A.rows)) * (m - mu))
    polynomial = (z.T * A.T * G.T * S * G * A * z)[0] / 2 + s + (W.inv() * B.T * S * B).trace() / 2
    return exp(-(e.T * A.T * M.inv() * A * e)[0] / 2) * polynomial / sqrt(W.det())


rng = np.random.default_rng(0)
for states, controls in ((1, 1), (2, 1), (3, 2)):
    a, p, c, *columns = (
        sympy.Matrix(rng.integers(1, 9, (states, size))) for size in [states] * 3 + [controls, 1, 1, 1]
    )
    values = [a, columns[0], p * p.T + sympy.eye(states), c + c.T, *columns[1:], sympy.Rational(1, 3)]
    assert derived.xreplace(dict(zip((A, B, P, S, x, mu, m, s), map(sympy.sympify, values)))) == published(*values)
