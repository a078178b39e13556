"""Theorem 2: quadratic costs give V_t = Q + A'VA and c_t = c + tr((BB' + CC')V) / 2, and a Gaussian policy.

Symbolic for two states and one control. One step from any quadratic value is the induction step.
"""

from sympy import Matrix, eye, symbols

import symlmg as sl
from symlmg.testing import is_zero, same_function

A = Matrix(2, 2, symbols("a:4"))
B = Matrix(symbols("b:2"))
C = Matrix(symbols("c:2"))
x = Matrix(symbols("x:2"))
Q, V = (Matrix([[a, b], [b, c]]) for a, b, c in (symbols("q:3"), symbols("v:3")))

solution = sl.solve_lmg(
    sl.LinearSystem(A, B, noise=C * C.T), sl.quadratic(Q), sl.FiniteHorizon(1, final=sl.quadratic(V))
)
print("constant:", solution.value[0](0 * x), "\ngain:", solution.policy.K[0])

assert same_function(solution.value[0], (x.T * (Q + A.T * V * A) * x)[0] / 2 + ((B * B.T + C * C.T) * V).trace() / 2, x)
assert is_zero(solution.policy.K[0] - (eye(1) + B.T * V * B).inv() * B.T * V * A)
assert is_zero(solution.policy.cov[0] - (eye(1) + B.T * V * B).inv())
