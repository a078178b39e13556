"""Separation: of all linear feedback on the readings, the regulator on the Kalman estimate costs least.

Symbolic for one state and two steps. The cost is convex in the three coefficients, written on the readings that
the plant would give with no control, so a stationary point is the optimum.
"""

from sympy import Matrix, diag, symbols

import symlmg as sl
from symlmg.testing import is_zero

a, q, r, p, w, v = symbols("a q r p w v", positive=True)
gains = g0, g10, g11 = symbols("g0 g10 g11")
x0, w0, w1, v0, v1 = sl.coordinates(5)

y0, free_y1 = x0 + v0, a * x0 + w0 + v1
u0, u1 = g0 * y0, g10 * y0 + g11 * free_y1
x1 = a * x0 + u0 + w0
x2 = a * x1 + u1 + w1
cost = (q * (x0**2 + x1**2 + x2**2) + r * (u0**2 + u1**2)).expect([0] * 5, diag(p, w, w, v, v)) / 2

solution = sl.lqg(sl.LinearSystem(a, 1, noise=w, C=1, sensor_noise=v), q, r, sl.FiniteHorizon(2, final=q), cov=p)
(K0,), (K1,), (G0,), (G1,) = *solution.K, *solution.filter_gain
best = {g0: -K0 * G0, g10: -K1 * ((1 - G1) * a * G0 - K0 * G0), g11: -K1 * G1}
assert is_zero(Matrix([cost]).jacobian(gains).subs(best))
assert is_zero(cost.subs(best) - solution.expected_cost())
assert not (K0.has(p, w, v) or G1.has(q, r))
print("K_0 =", K0, "\nfilter gain at step 1 =", G1)
