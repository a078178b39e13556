"""Inverse control is convex: along any line of weights, the curvature of minus the log-likelihood is a variance.

Symbolic for three actions, and for a Gaussian policy. A line through the weights is one feature and one offset.
"""

import numpy as np
from sympy import log, pi, symbols

import symlmg as sl
from symlmg.testing import is_zero

theta = symbols("theta", real=True)
psi = np.array(symbols("psi:3", real=True))
p = np.array(symbols("p:3", positive=True))
jump = sl.FiniteSystem([[row] * 3 for row in np.eye(3, dtype=int)])
policy = np.ravel(
    sl.solve_lmg(jump, 0, sl.FiniteHorizon(1, final=theta * psi), passive=p / p.sum()).policy.formula(0)[0, :]
)

loss = -log(policy[0])
assert is_zero(loss.diff(theta) - (psi[0] - policy @ psi))
assert is_zero(loss.diff(theta, 2) - policy @ (psi - policy @ psi) ** 2)

# With the feature y^2 / 2 and the passive policy N(0, 1), at x = 0, the same holds for the density of u.
u, theta = symbols("u theta", positive=True)
(variance,) = sl.solve_lmg(sl.LinearSystem(1, 1), 0, sl.FiniteHorizon(1, final=theta * sl.quadratic(1))).policy.cov[0]
curvature = (u**2 / (2 * variance) + log(2 * pi * variance) / 2).diff(theta, 2)
feature = sl.quadratic(1)
assert is_zero(curvature - ((feature**2).expect(0, variance) - feature.expect(0, variance) ** 2))
print("curvature:", curvature.factor())
