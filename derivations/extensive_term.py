"""The extensive term: 2 J_0(0) = sum_t tr(Q Sf_t) + tr(S_{t+1} (Sp_{t+1} - Sf_{t+1})), plus tr(Q_f Sf_T).

Sf and Sp are the filtered and predicted covariances. Symbolic for one state and three steps; the per-step limit is
checked at one exact point.
"""

from sympy import Integer, symbols

import symlmg as sl
from symlmg.testing import is_zero

a, q, r, p, w, v = symbols("a q r p w v", positive=True)
system, T = sl.LinearSystem(a, 1, noise=w, C=1, sensor_noise=v), 3
solution = sl.lqg(system, q, r, sl.FiniteHorizon(T, final=q), cov=p)

filtered = [cov[0] for cov in sl.kalman_filter(system, [0] * (T + 1), mean=0, cov=p).cov]
steps = [q * filtered[t] + solution.S[t + 1][0] * (a**2 * filtered[t] + w - filtered[t + 1]) for t in range(T)]
assert is_zero(2 * solution.extensive_term[0] - sum(steps) - q * filtered[T])

one = Integer(1)
limit = sl.lqg(system.subs({a: one, w: one, v: one}), one, one, sl.AverageCost())
assert is_zero(2 * limit.average_cost - limit.cov[0] - limit.S[0] * (limit.cov[0] + 1 - limit.cov[0]))
print("cost per step:", limit.average_cost)
