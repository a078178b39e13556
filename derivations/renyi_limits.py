"""The Renyi family's backup is log E[exp((alpha - 1) v)] / (alpha - 1): the LMDP at alpha = 0, the game as alpha -> 1.

Symbolic for three successors. The library's float solver is then compared at one point, to rounding.
"""

import numpy as np
from sympy import exp, log, symbols

import symlmg as sl
from symlmg.testing import is_zero

alpha = symbols("alpha", real=True)
p = np.array(symbols("p:3", positive=True))
v = np.array(symbols("v:3", real=True))
weights, p = p, p / p.sum()
numerator = log(sum(chance * exp((alpha - 1) * value) for chance, value in zip(p, v)))

jump = sl.FiniteSystem([[row] * 3 for row in np.eye(3, dtype=int)])
game = sl.solve_lmg(jump, 0, sl.FiniteHorizon(1, final=v), passive=p)

# Numerator and denominator both vanish at alpha = 1, so the limit is the numerator's slope.
assert is_zero(numerator.subs(alpha, 1)) and is_zero(numerator.diff(alpha).subs(alpha, 1) - game.value[0][0])
print("limit at alpha = 1:", game.value[0][0])

# At alpha = 0 it is the LMDP's cost, KL(policy || p) + E v, under the game's own policy.
w = np.array(symbols("w:3", positive=True))
costs = dict(zip(v, map(log, w)))
policy = np.ravel(game.subs(costs).policy.formula(0)[0, :])
assert is_zero(
    -numerator.subs(alpha, 0).subs(costs) - sum(q * log(q * weight / chance) for q, weight, chance in zip(policy, w, p))
)

point = {alpha: -2, **dict(zip(weights, (1, 2, 5))), **dict(zip(v, (0, 3, 1)))}
solved = sl.solve_lmdp(jump, 0, sl.FiniteHorizon(1, final=[0, 3, 1]), passive=np.array([1, 2, 5]) / 8, alpha=-2)
assert abs(solved.value[0, 0] - (numerator / (alpha - 1)).subs(point)) < 1e-15
