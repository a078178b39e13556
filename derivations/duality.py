"""Duality: the filter's predicted covariance is the S of the regulator for (A', C'), with time reversed.

Symbolic for two states and one sensor, from any covariance, which is the induction step.
"""

from sympy import Matrix, symbols

import symlmg as sl
from symlmg.testing import is_zero

A, C, r = Matrix(2, 2, symbols("a:4")), Matrix([symbols("c:2")]), symbols("r")
W, P = (Matrix([[a, b], [b, c]]) for a, b, c in (symbols("w:3"), symbols("p:3")))
system = sl.LinearSystem(A, noise=W, C=C, sensor_noise=r)

belief = sl.kalman_belief(system, mean=[0, 0], cov=P).update(1).predict()
dual = sl.lqr(*sl.kalman_dual(system), sl.FiniteHorizon(1, final=P))
assert is_zero(belief.cov - dual.S[0])

# From a zero mean, a reading of one moves the prediction by the predictor gain.
assert is_zero(belief.mean - dual.K[0].T)
print("predictor gain:", dual.K[0].T)
