"""The game with the cost l - KL(p || pi) has the value and the policy of the LMDP with the cost l.

Symbolic for two states with deterministic moves and an average cost. Any positive z is the LMDP's exp(-v) for the
cost l = c + v + log E[z], so the proof starts from z.
"""

import numpy as np
from sympy import log, symbols

import symlmg as sl
from symlmg.testing import is_zero

c = symbols("c")
z = np.array(symbols("z:2", positive=True))
p = np.reshape(symbols("p:4", positive=True), (2, 2))
p, v = p / p.sum(axis=1, keepdims=True), np.array([-log(entry) for entry in z])
lmdp_cost, lmdp_policy = c + v + [log(entry) for entry in p @ z], p * z / (p @ z)[:, None]
converted = lmdp_cost - [sum(a * log(a / b) for a, b in zip(*rows)) for rows in zip(p, lmdp_policy)]

jump = sl.FiniteSystem([[row] * 2 for row in np.eye(2, dtype=int)])
game = sl.solve_lmg(jump, converted, sl.AverageCost(), passive=p)
assert is_zero(game.average_cost - c) and is_zero(game.value[0] - game.value[1] - (v[0] - v[1]))

# The policy depends on the value only through that difference.
policy = sl.solve_lmg(jump, 0, sl.FiniteHorizon(1, final=v), passive=p).policy.formula(0)
assert is_zero(np.array(policy) - lmdp_policy)
print("both policies:", policy)
