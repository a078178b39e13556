"""PILCO's expected saturating cost, for a state N(mu, Sigma) of any size and a precision P that may be singular.

It is compared with the published formula at exact rational points, for one to four states.
"""

import sympy
from sympy import Determinant, Identity, MatrixSymbol, Trace, exp, sqrt

import symlmg as sl
from symlmg.testing import same_formula

n = sympy.Symbol("n", integer=True, positive=True)
x, mu, z = (MatrixSymbol(name, n, 1) for name in ("x", "mu", "z"))
P, Sigma = sl.positive_semidefinite("P", n), sl.positive_semidefinite("Sigma", n)

cost = 1 - sl.GaussPoly.from_sympy(exp(-(x - z).T * P * (x - z) / 2), x)
derived = cost.expect(mu, Sigma)
print(sl.latex(derived, name=r"\mathbb{E}\, c(x)"))

spread = Identity(n) + Sigma * P
assert same_formula(derived, 1 - exp(-Trace((mu - z).T * P * spread.inv() * (mu - z)) / 2) / sqrt(Determinant(spread)))
