"""The Kalman filter is Bayes' rule: prior times likelihood is the posterior times the evidence.

Symbolic for one state, by integration; and for two states and one sensor, against the gain formula, with a control.
"""

from sympy import Matrix, exp, eye, pi, sqrt, symbols

import symlmg as sl
from symlmg.testing import is_zero, same_function

m, y, c, u = symbols("m y c u", real=True)
p, r = symbols("p r", positive=True)


def density(mean, variance):
    return sl.gaussian(mean, cov=variance) / sqrt(2 * pi * variance)


found = sl.kalman_filter(sl.LinearSystem(1, C=c, sensor_noise=r), [y], mean=m, cov=p)
joint = density(m, p) * density(y, r).affine(c)
assert is_zero(joint.integrate() - exp(found.log_likelihood))
assert same_function(joint, joint.integrate() * density(found.mean[0], found.cov[0][0]))
print("mean:", found.mean[0][0], "\nvariance:", found.cov[0][0])

A = Matrix(2, 2, symbols("a:4"))
B = Matrix(symbols("b:2"))
C = Matrix([symbols("c:2")])
mean = Matrix(symbols("m:2"))
P, W = p * eye(2), Matrix.diag(*symbols("w:2", positive=True))
belief = sl.kalman_belief(sl.LinearSystem(A, B, noise=W, C=C, sensor_noise=r), mean=mean, cov=P).predict(u).update(y)
predicted, spread = A * mean + B * u, A * P * A.T + W
gain = spread * C.T / ((C * spread * C.T)[0] + r)
assert is_zero(belief.mean - predicted - gain * (y - (C * predicted)[0]))
assert is_zero(belief.cov - (eye(2) - gain * C) * spread)
