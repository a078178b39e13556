"""The optimal pair is a saddle point, so the upper and lower values are equal. The paper says that they differ.

Symbolic for three actions, with any passive policy, costs to go and deviations.
"""

import numpy as np
from sympy import log, symbols

import symlmg as sl
from symlmg.testing import is_zero

p, w, mine, theirs = (np.array(symbols(f"{name}:3", positive=True)) for name in "pwfg")
p, Q = p / p.sum(), np.array([log(weight) for weight in w])


def kl(first, second):
    return sum(a * log(a / b) for a, b in zip(first, second))


def tilted(base, factor):
    return base * factor / (base @ factor)


def stage(policy, factor):
    applied = tilted(policy, factor)
    return kl(p, policy) - kl(applied, policy) + applied @ Q


jump = sl.FiniteSystem([[row] * 3 for row in np.eye(3, dtype=int)])
solution = sl.solve_lmg(jump, 0, sl.FiniteHorizon(1, final=Q), passive=p)
value, policy = solution.value[0][0], np.ravel(solution.policy.formula(0)[0, :])
print("value:", value)

# Whoever deviates alone loses a divergence.
assert is_zero(stage(policy, theirs) - (value - kl(tilted(policy, theirs), p)))
assert is_zero(stage(tilted(p, mine), w) - (value + kl(p, tilted(p, mine * w))))
