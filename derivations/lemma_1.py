"""Lemma 1: the most that E_r[f] - KL(r || p) can be is log E_p[exp f], reached at r = p exp(f) / Z.

Symbolic for three outcomes, with any p, f and r.
"""

import numpy as np
from sympy import log, symbols

import symlmg as sl
from symlmg.testing import is_zero

p, r, w = (np.array(symbols(f"{name}:3", positive=True)) for name in "prw")
p, r, f = p / p.sum(), r / r.sum(), np.array([log(weight) for weight in w])


def kl(first, second):
    return sum(a * log(a / b) for a, b in zip(first, second))


# The library's policy tilts p by exp(-cost), so the cost -f gives the claimed maximiser.
jump = sl.FiniteSystem([[row] * 3 for row in np.eye(3, dtype=int)])
best = np.ravel(sl.solve_lmg(jump, 0, sl.FiniteHorizon(1, final=-f), passive=p).policy.formula(0)[0, :])
print("maximiser:", best)

# Any other r falls short by a divergence, which is zero only at the maximiser.
assert is_zero(r @ f - kl(r, p) - (log(p @ w) - kl(r, best)))
